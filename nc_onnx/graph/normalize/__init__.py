"""Bring a float model into the one form that the quantizer expects, and tidy it afterwards.

Every function works in place and keeps the model's inputs, outputs and metadata.
"""

from nc_onnx.graph.normalize._constant_folding import store_trained_integers
from nc_onnx.graph.normalize._finalize import finalize
from nc_onnx.graph.normalize._functions import inline_functions
from nc_onnx.graph.normalize._halves import storable_as_float16
from nc_onnx.graph.normalize._initializers import lift_constants
from nc_onnx.graph.normalize._names import name_everything
from nc_onnx.graph.normalize._normalize import normalize
from nc_onnx.graph.normalize._opset import LAST_AT_21, convert_opset
from nc_onnx.graph.normalize._precision import FROM_FLOAT16, Float32View
from nc_onnx.graph.normalize._shapes import infer_shapes

__all__ = [
    "FROM_FLOAT16",
    "LAST_AT_21",
    "Float32View",
    "convert_opset",
    "finalize",
    "infer_shapes",
    "inline_functions",
    "lift_constants",
    "name_everything",
    "normalize",
    "storable_as_float16",
    "store_trained_integers",
]
