"""The arithmetic of quantization: scales, rounding and observers. It knows no graphs."""
