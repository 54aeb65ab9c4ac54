"""Other quantizers' interfaces, translated to ours: quark, quantize_rs and neural_compressor."""
