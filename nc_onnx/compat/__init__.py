"""Other quantizers' interfaces, translated to ours."""

__all__ = ["neural_compressor", "onnxruntime", "quantize_rs", "quark"]
