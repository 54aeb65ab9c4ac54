"""The interfaces of other quantizers, implemented on nc_onnx."""

__all__ = ["neural_compressor", "onnxruntime", "quantize_rs", "quark"]
