"""The operator table and the target profiles."""
