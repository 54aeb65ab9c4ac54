"""The nc-onnx command."""
