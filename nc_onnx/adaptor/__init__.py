"""The operations that another framework's tuning loop drives."""
