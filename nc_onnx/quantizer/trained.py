"""Reuse the Q/DQ pairs that a model already has, as after quantization-aware training."""

from __future__ import annotations

import onnx_ir as ir

from nc_onnx.graph.values import (
    clamp_bounds,
    constant_of,
    input_at,
    is_op,
    name_of,
    sole_consumer,
    stored_constant,
)
from nc_onnx.numerics.grid import Grid, TensorScale
from nc_onnx.ops.integer_ops import DECODING
from nc_onnx.ops.layers import layers_of
from nc_onnx.ops.quantized import input_encoding, output_encoding, per_tensor


def has_integer_weight(node: ir.Node) -> bool:
    """Whether one of the node's inputs is a dequantized constant."""
    for value in node.inputs:
        producer = value.producer() if value is not None else None
        if producer is not None and is_op(producer, "DequantizeLinear", "Transpose"):
            stored = stored_constant(value, DECODING)
            if stored is not None and stored.dtype not in (None, ir.DataType.FLOAT):
                return True
    return False


def lacks_input_pair(node: ir.Node) -> bool:
    """Whether a layer with dequantized 8-bit weights needs only its activations to be quantized."""
    weight = input_at(node, 1) if is_op(node, "Conv", "MatMul", "Gemm") else None
    decoder = weight.producer() if weight is not None else None
    if decoder is None or not is_op(decoder, "DequantizeLinear"):
        return False
    levels = constant_of(decoder.inputs[0])
    has_bytes = levels is not None and levels.dtype in (ir.DataType.INT8, ir.DataType.UINT8)
    source = node.inputs[0]
    is_paired = source is not None and is_op(source.producer(), "DequantizeLinear")
    return has_bytes and not decoder.attributes.get_int("block_size") and not is_paired


def trained_scales(node: ir.Node, grid: Grid) -> dict[str, TensorScale]:
    """Return the scales of the existing pairs at a node's inputs and output, by tensor name.

    Only pairs of the type of `grid` count. If the node's new pairs take these scales, they merge
    with the existing ones.
    """
    pairs = {v: v.producer() for v in node.inputs if v and is_op(v.producer(), "DequantizeLinear")}
    for value in [layer.output for layer in layers_of(node)[:1]] or node.outputs[:1]:
        after = sole_consumer(value)
        if after is not None and clamp_bounds(after):
            after = sole_consumer(after.outputs[0])
        if is_op(after, "QuantizeLinear"):
            pairs[value] = after
    found = {}
    for value, pair in pairs.items():
        assert pair is not None
        parameters = per_tensor(input_encoding(pair, 0) or output_encoding(pair))
        if parameters is None:
            continue
        scale, zero_point = parameters
        if zero_point is not None and zero_point.dtype.name == grid.dtype.value:
            found[name_of(value)] = TensorScale(grid, scale, int(zero_point.item()))
    return found
