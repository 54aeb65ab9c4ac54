"""Find the parts of a graph that must not be quantized, and the weights that already are."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.pieces import constant_nodes, upstream
from nc_onnx.graph.traversal import all_nodes, nodes_of, reachable
from nc_onnx.graph.values import is_op, sole_consumer, stored_constant
from nc_onnx.ops.integer_ops import integer_op
from nc_onnx.ops.layers import Layer, LayerKind, find_layers
from nc_onnx.ops.table import Role, operator_of

_MASK_OPS = (
    *("Add", "Sum", "Sub", "Mul", "Div", "Where", "Cast"),
    *("Max", "Min", "Expand", "Slice", "Concat"),
)
_DECODING_OPS = (
    *("Cast", "Gather", "Reshape", "Pad", "Sub"),
    *("Transpose", "Expand", "Unsqueeze", "Identity"),
)
_LONGEST_DECODING = 8
# With channels this far apart, one scale leaves the smallest of them 8 levels or fewer.
_CHANNEL_SPREAD = 32


def shape_arithmetic(model: ir.Model) -> set[ir.Node]:
    """Find the nodes that compute from shapes and constants, and never from the inputs' values.

    Args:
        model: The model, whose subgraphs are searched too.

    Returns:
        Those nodes. Their results are often sizes or positions, which have to stay exact.
    """
    return constant_nodes(all_nodes(model), "Shape", "Size")


def mask_arithmetic(model: ir.Model) -> set[ir.Node]:
    """Find the nodes that prepare a Softmax's input, where masks of -inf or -10000 are added.

    Args:
        model: The model, whose subgraphs are searched too.

    Returns:
        Those nodes. A scale that covers a mask would leave no levels for the scores.
    """

    def preparing(node: ir.Node) -> list[ir.Node]:
        return [n for n in node.predecessors() if is_op(n, *_MASK_OPS) or _is_mover(n)]

    return reachable(filter(preparing, nodes_of(model, "Softmax", "LogSoftmax")), preparing)


def _is_mover(node: ir.Node) -> bool:
    return operator_of(node).role is Role.MOVER


def before_last_layer(model: ir.Model) -> set[ir.Node]:
    """Find the nodes that lead to some weighted layer.

    Args:
        model: The float model.

    Returns:
        Those nodes, and the layers' own. All other nodes are post-processing.
    """
    return set(upstream([layer.output for layer in find_layers(model)], ())[0])


def becomes_float_gemm(node: ir.Node) -> bool:
    """Whether onnxruntime fuses this MatMul and an Add of an activation into a float Gemm."""
    add = sole_consumer(node.outputs[0]) if is_op(node, "MatMul") else None
    if add is None or not is_op(add, "Add") or _constants(add.inputs):
        return False
    operands = (*node.inputs, *add.inputs)
    return all(v is not None and v.shape is not None and len(v.shape) <= 2 for v in operands)


def mixed_scale_heads(model: ir.Model) -> set[ir.Node]:
    """Find the final Convs whose channels differ widely in size, such as pixels beside scores.

    Args:
        model: The float model.

    Returns:
        Those Convs whose output is later split up. One scale would ruin its small channels.
    """
    convs = [layer for layer in find_layers(model) if layer.kind is LayerKind.CONV]
    inner = before_last_layer(model) if convs else set()
    return {
        layer.node
        for layer in convs
        if inner.isdisjoint(layer.output.consumers())
        and _channels_differ(layer)
        and _is_taken_apart(layer.output)
    }


def _channels_differ(layer: Layer) -> bool:
    sizes = np.linalg.norm(layer.matrix(), axis=1)
    return bool((sizes[sizes > 0] < sizes.max() / _CHANNEL_SPREAD).any())


def _is_taken_apart(value: ir.Value) -> bool:
    def onward(node: ir.Node) -> Iterable[ir.Node]:
        return node.successors() if _is_mover(node) or is_op(node, "Concat") else ()

    return any(is_op(n, "Split", "Slice", "Gather") for n in reachable(value.consumers(), onward))


def integer_weight_count(model: ir.Model) -> int:
    """Count the weights that are already stored as integers, or fake-quantized."""
    weights: set[ir.Value] = set()
    for node in all_nodes(model):
        if is_op(node, "QuantizeLinear"):
            weights.update(_constants(node.inputs[:1]))
        elif integer_op(node).weights or is_op(node, *_DECODING_OPS):
            weights.update(
                value
                for value in _constants(node.inputs)
                if value.const_value is not None
                and value.const_value.dtype.is_integer()
                and value.const_value.dtype.bitwidth <= 16
                and len(value.const_value.shape) > 1
                and (integer_op(node).weights or _is_scaled(node))
            )
    return sum(value.const_value.size for value in weights if value.const_value is not None)


def _is_scaled(node: ir.Node) -> bool:
    """Whether stored integers are later multiplied by a stored scale, as masks and ids are not."""
    steps = {node}
    for _ in range(_LONGEST_DECODING):
        readers = {reader for step in steps for reader in step.successors()}
        for reader in readers:
            others = (value for value in reader.inputs if value and value.producer() not in steps)
            scales = is_op(reader, "Mul") and any(stored_constant(v, _DECODING_OPS) for v in others)
            if scales or integer_op(reader).weights:
                return True
        steps = {reader for reader in readers if is_op(reader, *_DECODING_OPS)}
    return False


def _constants(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [value for value in values if value is not None and value.const_value is not None]
