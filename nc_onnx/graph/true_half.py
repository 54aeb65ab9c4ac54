"""Make onnxruntime's CPU provider round to float16 wherever a model says so.

It runs float16 nodes in float32, and drops the conversions between them. An overflow then goes
unnoticed until the model runs on a GPU.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.edits import Rewriter
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.normalize import convert_opset, infer_shapes, inline_functions, name_everything
from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import attribute, graph_of, is_op, is_used

_HALF = ir.DataType.FLOAT16
_SEQUENCE_OPSET = 11


def computes_in_half(model: ir.Model) -> bool:
    """Whether some node computes on float16 values, and does not just store or convert them."""

    def is_half(value: ir.Value | None) -> bool:
        producer = value.producer() if value is not None else None
        if producer is not None and is_op(producer, "Cast"):
            return bool(attribute(producer, "to") == _HALF)
        return value is not None and value.dtype == _HALF

    return any(not is_op(n, "Cast") and any(map(is_half, n.inputs)) for n in all_nodes(model))


def with_true_half(model: ir.Model) -> ir.Model:
    """Return a copy in which each float16 result is really rounded to float16.

    Each result passes through a sequence, which the runtime has to store in the declared type.
    """
    model = copy_model(model)
    inline_functions(model)
    name_everything(model)
    convert_opset(model, _SEQUENCE_OPSET)
    infer_shapes(model)
    rewriter = Rewriter(model)
    for node in all_nodes(model):
        for value in [v for v in node.outputs if v.type == ir.TensorType(_HALF) and is_used(v)]:
            first = rewriter.constant(graph_of(node), "first", np.array(0, np.int64))
            unpacked = rewriter.after(value, "SequenceAt", first)
            unpacked.replace_input_with(0, rewriter.before(unpacked, "SequenceConstruct", [value]))
    return model
