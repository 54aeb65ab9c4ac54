"""Run a config's algorithms on one model, and build quantized models from the result."""
