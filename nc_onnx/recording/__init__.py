"""Record the calls that a program makes to onnxruntime, and read them back.

docs/recording.md describes the behaviour and the format.
"""
