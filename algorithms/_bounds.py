"""What a graph's structure guarantees about a tensor's values, whatever the model is fed."""

from __future__ import annotations

import onnx_ir as ir

from nc_onnx.plugin import array_of, clamp_bounds, is_op, layers_of

_SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
_SPREADING = (
    *("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
    *("EmbedLayerNormalization", *_SKIP_NORMS),
)
_PARTIAL = ("Log", "Sqrt", "Asin", "Acos", "Acosh", "Atanh")
_VIEWS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_SELECTIONS = ("Slice", "Gather", "MaxPool", "GlobalMaxPool", "GlobalAveragePool", "ReduceMean")
_NEVER_NEGATIVE = ("Sigmoid", "HardSigmoid", "Softmax", "Softplus", "Exp", "Abs")


def _variables(node: ir.Node) -> list[ir.Value]:
    """The node's inputs that are not constant."""
    return [value for value in node.inputs if value is not None and array_of(value) is None]


def is_never_negative(value: ir.Value) -> bool:
    """Whether the tensor comes from a Relu or the like, through nodes that keep its sign."""
    while (node := value.producer()) is not None:
        if is_op(node, "Relu", "Clip"):
            bounds = clamp_bounds(node)
            return bounds is not None and min(bounds) >= 0
        if is_op(node, "Transpose", *_VIEWS, *_SELECTIONS) and node.inputs[0] is not None:
            value = node.inputs[0]
        elif is_op(node, "Mul") and len(variables := _variables(node)) == 1:
            if any((factor := array_of(v)) is not None and factor.min() < 0 for v in node.inputs):
                return False
            value = variables[0]
        else:
            return is_op(node, *_NEVER_NEGATIVE)
    return False


def may_hold_lone_nan(model: ir.Model) -> set[ir.Value]:
    """Return the tensors in which a row may have a NaN among ordinary values.

    A caller can put one into a float input, and an operator such as Log can make one. A layer or
    a norm then spreads it over the whole row.
    """
    graphs = (model.graph, *model.graph.subgraphs())
    found = {value for graph in graphs for value in graph.inputs if _may_be_float(value)}
    for node in model.graph.all_nodes():
        is_layer = any(not layer.loose for layer in layers_of(node))
        if is_layer or node.op_type in _SPREADING:
            # A fused norm of a sum also gives that sum, as its fourth output.
            results = node.outputs[3:] if node.op_type in _SKIP_NORMS else ()
        else:
            results = node.outputs
        if _can_make_nan(node) or not found.isdisjoint(node.inputs):
            found.update(filter(_may_be_float, results))
    return found


def _can_make_nan(node: ir.Node) -> bool:
    """Whether the node can give NaN for some finite values of a row, and not for the others."""
    if not is_op(node, *_PARTIAL, "Pow", "Div") or _is_one_per_row(node.inputs[-1], node):
        return False
    constant = array_of(node.inputs[-1])
    if is_op(node, "Pow"):
        return constant is None or bool((constant != constant.round()).any())
    return constant is None


def _is_one_per_row(operand: ir.Value | None, node: ir.Node) -> bool:
    """Whether the node's result, or its divisor, is a single value for a row, as in a norm."""
    value = operand if is_op(node, "Div") else node.outputs[0]
    shape = None if value is None else value.shape
    return shape is not None and (not len(shape) or shape[-1] == 1)


def _may_be_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()
