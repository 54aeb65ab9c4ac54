"""Note what a program passes to onnxruntime, and read that back as samples and as a chain."""
