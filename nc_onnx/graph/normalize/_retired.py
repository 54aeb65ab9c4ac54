"""Write out, in standard operators, the experimental ones that end at opset 9 or earlier."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.edits import Rewriter, pop_attribute, set_attributes, set_input
from nc_onnx.graph.values import graph_of

_END = np.iinfo(np.int64).max


def _floats(rewriter: Rewriter, node: ir.Node, data: Any) -> ir.Value:
    """onnxruntime runs these operators on float32 only."""
    return rewriter.constant(graph_of(node), f"{node.name}_operand", np.array(data, np.float32))


def _scale(rewriter: Rewriter, node: ir.Node, factor: str = "scale") -> None:
    node.op_type = "Mul"
    set_input(node, 1, _floats(rewriter, node, pop_attribute(node, factor, 1.0)))


def _affine(rewriter: Rewriter, node: ir.Node) -> None:
    _scale(rewriter, node, "alpha")
    rewriter.after(node.outputs[0], "Add", _floats(rewriter, node, pop_attribute(node, "beta", 0)))


def _image_scaler(rewriter: Rewriter, node: ir.Node) -> None:
    _scale(rewriter, node)
    bias = np.reshape(pop_attribute(node, "bias", [0]), (-1, 1, 1))
    rewriter.after(node.outputs[0], "Add", _floats(rewriter, node, bias))


def _scaled_activation(rewriter: Rewriter, node: ir.Node) -> None:
    """alpha * f(beta * x)"""
    function = "Tanh" if node.op_type == "ScaledTanh" else "Softplus"
    alpha = _floats(rewriter, node, pop_attribute(node, "alpha", 1.0))
    _scale(rewriter, node, "beta")
    rewriter.after(rewriter.after(node.outputs[0], function).outputs[0], "Mul", alpha)


def _crop(rewriter: Rewriter, node: ir.Node) -> None:
    left, top, right, bottom = pop_attribute(node, "border")
    size = pop_attribute(node, "scale")
    ends = [top + size[0], left + size[1]] if size else [-bottom or _END, -right or _END]
    node.op_type = "Slice"
    for index, bounds in enumerate(([top, left], ends, [2, 3]), 1):
        rewriter.give(node, index, f"{node.name}_bounds", np.array(bounds, np.int64))


def _dynamic_slice(rewriter: Rewriter, node: ir.Node) -> None:
    node.op_type = "Slice"


def adapt_variance_normalization(rewriter: Rewriter, node: ir.Node) -> None:
    """Before opset 9, two flags stood for the axes and for whether to divide."""
    axes = [0, 1, 2, 3] if pop_attribute(node, "across_channels", 0) else [0, 2, 3]
    if pop_attribute(node, "normalize_variance", 1):
        set_attributes(node, axes=axes)
    else:
        set_input(node, 1, rewriter.before(node, "ReduceMean", node.inputs[:1], axes=axes))
        node.op_type = "Sub"


RETIRED_AT_10 = {
    "Affine": _affine,
    "Crop": _crop,
    "DynamicSlice": _dynamic_slice,
    "ImageScaler": _image_scaler,
    "ParametricSoftplus": _scaled_activation,
    "Scale": _scale,
    "ScaledTanh": _scaled_activation,
}
