"""The part that runs inside the recorded program.

That may be another Python, from 3.9, without nc_onnx or onnx. So these modules import only numpy,
the standard library and, by relative imports, each other.
"""
