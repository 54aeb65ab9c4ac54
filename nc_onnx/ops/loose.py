"""Find the large float constants that are no layer's weight, and that 8 bits can hold.

Stacks of experts, sliced tables and the operands of unlisted operators are such constants.
"""

from __future__ import annotations

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.traversal import reachable
from nc_onnx.graph.values import MASK_LEVEL, constant_of, is_op, subgraphs_of
from nc_onnx.ops.fragile import fragile_nodes
from nc_onnx.ops.integer_ops import INTEGER_OPS
from nc_onnx.ops.layers import LOOSE, find_layers, needs_exact_values
from nc_onnx.ops.table import operator_of

_SMALLEST = 1 << 12
# Below this share of the model's float constants, they are not worth their error.
_SMALLEST_SHARE = 0.05
# Learnt values hardly repeat. Coordinates, counts and codes do.
_DISTINCT_SHARE = 1 / 8
_PICKERS = (
    *("Gather", "GatherND", "GatherElements", "Slice", "Split", "Concat", "Expand", "Tile"),
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast"),
)
# These magnify an operand's rounding, or decide by it.
_SENSITIVE = (
    *("Div", "Reciprocal", "Pow", "Sqrt", "Log", "Exp", "BatchNormalization", "GridSample"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "NonMaxSuppression", "Shape", "Size"),
    *("RotaryEmbedding", "GroupQueryAttention", "STFT", "DFT", "Sin", "Cos"),
)


def mark_loose_weights(model: ir.Model) -> None:
    """From now on, `layers_of` gives these constants as the weights of the nodes that read them."""
    weights = {layer.source for layer in find_layers(model)}
    sizes = {
        value: tensor.size
        for value in model.graph.initializers.values()
        if (tensor := constant_of(value)) is not None and tensor.dtype == ir.DataType.FLOAT
    }
    large = [v for v, size in sizes.items() if size >= _SMALLEST and v not in weights]
    least = _SMALLEST_SHARE * sum(sizes.values())
    if sum(map(sizes.__getitem__, large)) < least:
        return
    fragile = fragile_nodes(model)
    loose = [value for value in large if _may_round(value, fragile) and _looks_learnt(value)]
    if sum(map(sizes.__getitem__, loose)) >= least:
        for value in loose:
            value.meta[LOOSE] = True


def _may_round(value: ir.Value, fragile: Container[ir.Node]) -> bool:
    direct = value.consumers()
    if value.is_graph_output() or any(
        operator_of(n).weights and not is_op(n, "Gather") for n in direct
    ):
        return False
    readers = reachable(direct, lambda node: node.successors() if is_op(node, *_PICKERS) else ())
    ends = [node for node in readers if not is_op(node, *_PICKERS, "Shape")]
    # Picked rows that only ever multiply are rotary sines and cosines, or a decoder's scales.
    if ends and all(is_op(node, "Mul") and node not in direct for node in ends):
        return False
    return not any(
        node in fragile
        or node.op_type in INTEGER_OPS
        or (node.op_type in _SENSITIVE and (node in direct or not is_op(node, "Shape")))
        or needs_exact_values(node)
        or subgraphs_of(node)
        for node in readers
    )


def _looks_learnt(value: ir.Value) -> bool:
    assert value.const_value is not None
    array = value.const_value.numpy()
    if not MASK_LEVEL < array.min() <= array.max() < -MASK_LEVEL:
        return False
    rng = np.random.default_rng(0)
    some = array.flat[rng.choice(array.size, _SMALLEST, replace=False)]
    some = some[some != 0]  # pruning and padding leave many
    return len(np.unique(some)) > max(_DISTINCT_SHARE * len(some), 256)
