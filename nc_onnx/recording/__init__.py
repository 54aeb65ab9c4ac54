"""Record the calls that a program makes to onnxruntime, and read them back.

docs/applications.md describes the behaviour, and docs/formats.md the format.
"""
