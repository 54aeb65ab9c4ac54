"""Bring a float model into the one form that the quantizer expects, and tidy it afterwards.

Every function works in place and keeps the model's inputs, outputs and metadata.
"""

from nc_onnx.graph.normalize._finalize import finalize
from nc_onnx.graph.normalize._names import name_everything
from nc_onnx.graph.normalize._normalize import normalize
from nc_onnx.graph.normalize._opset import convert_opset

__all__ = ["convert_opset", "finalize", "name_everything", "normalize"]
