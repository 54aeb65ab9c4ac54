"""Compare a quantized model with its float original."""
