"""Other quantizers' interfaces, translated to ours: quark, quantize_rs and neural_compressor."""

__all__ = ["neural_compressor", "quantize_rs", "quark"]
