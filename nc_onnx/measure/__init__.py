"""How close a quantized model is to its float original."""
