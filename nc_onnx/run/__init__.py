"""Open models and their data, verify the quantized ones, and save them."""
