"""Find the large float constants that are no layer's weight, and that 8 bits can hold.

Stacks of experts or of scanned layers, tables of positions and the operands of unlisted operators
are such constants.
"""

from __future__ import annotations

from collections.abc import Container, Iterator

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.traversal import reachable
from nc_onnx.graph.values import MASK_LEVEL, constant_of, is_op, subgraphs_of
from nc_onnx.ops.fragile import fragile_nodes
from nc_onnx.ops.integer_ops import INTEGER_OPS
from nc_onnx.ops.layers import LOOSE, MINOR, Layer, LayerKind, find_layers, needs_exact_values
from nc_onnx.ops.roles import shape_arithmetic
from nc_onnx.ops.table import operator_of

_SMALLEST = 1 << 12
# Below this share of the result's bytes, they are not worth their error.
_SMALLEST_SHARE = 0.05
# Learnt values hardly repeat. Coordinates, counts and codes do.
_DISTINCT_SHARE = 1 / 8
# Rounding to 8 bits must leave what tells a constant's rows apart 20 dB above its noise.
_MOST_NOISE = 0.01
_ROWS_TESTED = 256
_PICKERS = (
    *("Gather", "GatherND", "GatherElements", "Slice", "Split", "Concat", "Expand", "Tile"),
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast"),
)
_DECIDING = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "NonMaxSuppression")
# These magnify an operand's rounding, or decide by it.
_SENSITIVE = (
    *("Div", "Reciprocal", "Pow", "Sqrt", "Log", "Exp", "BatchNormalization", "GridSample"),
    *(*_DECIDING, "Shape", "Size"),
    *("RotaryEmbedding", "GroupQueryAttention", "STFT", "DFT", "Sin", "Cos"),
)


def mark_loose_weights(model: ir.Model) -> None:
    """Have the large constants that no table lists stored as integers, if they are worth it.

    From now on, `layers_of` gives each as the weight of the nodes that read it. The weights of
    layers that compute from shapes and constants alone are marked too, or they would stay float.

    Args:
        model: A normalised float model.
    """
    layers = find_layers(model)
    from_shapes = shape_arithmetic(model)
    quantized = {x.source for x in layers if not stays_float_among_shapes(x, from_shapes)}
    sizes = {
        value: tensor.size
        for value in model.graph.initializers.values()
        if (tensor := constant_of(value)) is not None and tensor.dtype == ir.DataType.FLOAT
    }
    large = [v for v, size in sizes.items() if size >= _SMALLEST and v not in quantized]
    # In the result, a layer's weight takes one byte for each value, and a float constant four.
    result = sum(size if value in quantized else 4 * size for value, size in sizes.items())
    least = _SMALLEST_SHARE * result / 4
    if sum(map(sizes.__getitem__, large)) < least:
        return
    fragile = fragile_nodes(model)
    weights = {layer.source for layer in layers}
    loose = [
        value
        for value in large
        if (_gives_no_sizes(value, from_shapes) if value in weights else _may_round(value, fragile))
        and _looks_learnt(value)
        and _survives_rounding(value)
    ]
    count = sum(map(sizes.__getitem__, loose))
    if count >= least:
        for value in loose:
            value.meta[LOOSE] = True
            value.meta[MINOR] = count < _SMALLEST_SHARE * sum(sizes.values())


def stays_float_among_shapes(layer: Layer, from_shapes: Container[ir.Node]) -> bool:
    """Whether the layer is one of `from_shapes`, whose results may be sizes or positions."""
    is_stored = layer.kind is LayerKind.TABLE or LOOSE in layer.source.meta
    return layer.node in from_shapes and not is_stored


def _gives_no_sizes(weight: ir.Value, from_shapes: Container[ir.Node]) -> bool:
    """Whether what a weight adds to constants and shapes is never rounded or compared."""

    def onward(node: ir.Node) -> list[ir.Node]:
        return [n for n in node.successors() if n in from_shapes and not is_op(n, "Shape", "Size")]

    nodes = reachable(weight.consumers(), onward)
    return not any(needs_exact_values(n) or is_op(n, *_DECIDING, "Sin", "Cos") for n in nodes)


def _readers(value: ir.Value) -> Iterator[ir.Node]:
    """The nodes that read a value. For a Scan that slices it, those that read the slices."""
    for node, index in value.uses():
        scanned = node.attributes.get_int("num_scan_inputs", 0) if is_op(node, "Scan") else 0
        if index >= len(node.inputs) - scanned:
            yield from _readers(node.attributes["body"].as_graph().inputs[index])
        else:
            yield node


def _may_round(value: ir.Value, fragile: Container[ir.Node]) -> bool:
    """Whether every node that the constant's values reach can bear their rounding."""
    direct = value.consumers()
    if value.is_graph_output() or any(
        operator_of(n).weights and not is_op(n, "Gather") for n in direct
    ):
        return False

    def onward(node: ir.Node) -> Iterator[ir.Node]:
        for picked in node.outputs if is_op(node, *_PICKERS) else ():
            yield from _readers(picked)

    readers = reachable(_readers(value), onward)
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


def _survives_rounding(value: ir.Value) -> bool:
    """Whether 8 bits keep the constant's detail, which an offset or an outlier can take away."""
    matrix = Layer(value.consumers()[0], 0, value, transposed=False, loose=True).matrix()
    rows = matrix[:: -(-len(matrix) // _ROWS_TESTED)].astype(np.float64)
    steps = np.abs(rows).max(axis=1) / 127
    detail = rows.var(axis=0).mean() if len(rows) > 1 else rows.var()
    return bool(np.square(steps).mean() / 12 < _MOST_NOISE * detail)
