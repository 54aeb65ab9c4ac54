"""The searches that choose each layer's form, within a budget of error and size."""
