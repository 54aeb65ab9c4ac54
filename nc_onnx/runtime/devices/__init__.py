"""The runtimes of the targets that are not this machine's onnxruntime."""
