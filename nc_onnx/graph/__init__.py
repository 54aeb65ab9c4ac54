"""Load, save, normalise and edit ONNX graphs."""
