"""Read a quantized graph: find the scale and zero point of each of its integer tensors.

The graph may come from any quantizer, in the QDQ or the operator format. Where each operator keeps
its parameters is listed in `integer_ops.py`.
"""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import dataclass

import onnx_ir as ir

from nc_onnx.graph.values import array_of, input_at, is_op, sole_consumer
from nc_onnx.numerics.grid import Array
from nc_onnx.ops.integer_ops import INTEGER_OPS, PAIR, integer_op
from nc_onnx.ops.roles import integer_weight_count
from nc_onnx.ops.table import operator_of

_TENSOR_SUFFIX = re.compile(r"(_quantized|_dequantized|_QuantizeInput|_Q\dG\d+)(_\d+)?$")
_NODE_SUFFIX = re.compile(r"(_quant|_Q\d)(_\d+)?$")


@dataclass(frozen=True)
class Encoding:
    """The tensors that turn integers into real numbers: real = (integer - zero point) x scale."""

    scale: ir.Value
    #: None stands for a zero point of 0.
    zero_point: ir.Value | None
    #: The axis of the integers that a per-channel scale runs along.
    axis: int
    #: Whether there is a scale for each block along `axis`, and not one for each channel.
    is_blocked: bool = False
    #: A second factor of the scale. An int32 bias has the input's scale times the weight's.
    factor: ir.Value | None = None

    def constants(self) -> tuple[Array, Array | None] | None:
        """Return the scale and the zero point, or None if either is computed at run time."""
        scale = array_of(self.scale)
        zero_point = array_of(self.zero_point)
        if scale is None or (zero_point is None and self.zero_point is not None):
            return None
        if self.factor is None:
            return scale, zero_point
        factor = array_of(self.factor)
        return None if factor is None else (scale * factor, zero_point)


def per_tensor(encoding: Encoding | None) -> tuple[float, Array | None] | None:
    """Return the scale and the zero point, if they are constant and the whole tensor has one."""
    constants = encoding.constants() if encoding is not None else None
    if constants is None or constants[0].size != 1:
        return None
    scale, zero_point = constants
    return float(scale.item()), zero_point


def input_encoding(node: ir.Node, index: int) -> Encoding | None:
    """Return the encoding with which `node` reads its input `index`, or None if it states none."""
    row = integer_op(node)
    if index in row.scaled:
        return _encoding_at(node, index + 1)
    if index == row.bias:
        input_scale, weight_scale = (input_at(node, operand + 1) for operand in row.scaled)
        return Encoding(input_scale, None, 0, factor=weight_scale) if input_scale else None
    if index == 1 and row.writes_int32 and (scale := _rescaling_factor(node)) is not None:
        return Encoding(scale, input_at(node, 3), channel_axis(node))
    if index == 1 and node.op_type == "MatMulIntegerToFloat" and (scale := input_at(node, 3)):
        return Encoding(scale, input_at(node, 5), channel_axis(node))
    return None


def output_encoding(node: ir.Node | None) -> Encoding | None:
    """Return the encoding with which `node` writes its result, or None if it states none."""
    index = integer_op(node).output_scale
    return None if node is None or index is None else _encoding_at(node, index)


def upstream_encoding(value: ir.Value) -> Encoding | None:
    """Return the encoding that `value` was written with, before any Reshape or similar moved it."""
    producer = value.producer()
    while producer is not None and (
        operator_of(producer).keeps_scale or is_op(producer, "Identity")
    ):
        source = producer.inputs[0]
        producer = source.producer() if source is not None else None
    return output_encoding(producer)


def downstream_encoding(value: ir.Value) -> Encoding | None:
    """Return the encoding of the first reader of `value` that states one."""
    encodings = (input_encoding(node, index) for node, index in value.uses())
    return next(filter(None, encodings), None)


def channel_axis(node: ir.Node) -> int:
    """Return the axis of the node's weight that a per-channel scale runs along."""
    if is_op(node, *PAIR):
        return node.attributes.get_int("axis", 1)
    by_rows = integer_op(node).family == "Conv" or is_op(node, "Gather")
    return 0 if by_rows or node.attributes.get_int("transB") else -1


def _encoding_at(node: ir.Node, index: int) -> Encoding | None:
    """The encoding whose scale is input `index`, and whose zero point is the next input."""
    scale = input_at(node, index)
    if scale is None:
        return None
    is_blocked = bool(node.attributes.get_int("block_size"))
    return Encoding(scale, input_at(node, index + 1), channel_axis(node), is_blocked)


def _rescaling_factor(kernel: ir.Node) -> ir.Value | None:
    """The weight's scale in `Mul(Cast(kernel), Mul(input scale, weight scale))`."""
    node: ir.Node | None = kernel
    for op_type in ("Cast", "Mul"):
        node = sole_consumer(node.outputs[0]) if node is not None else None
        node = node if is_op(node, op_type) else None
    scales = input_at(node, 1) if node is not None else None
    product = scales.producer() if scales is not None else None
    if array_of(scales) is not None and (levels := kernel.inputs[0]) and run_time_source(levels):
        return scales  # The scales of the input's rows follow in a Mul of their own.
    if product is None or not is_op(product, "Mul") or (scale := product.inputs[1]) is None:
        return None
    # A Conv's scales are reshaped, so that they broadcast over its output.
    reshape = scale.producer()
    return reshape.inputs[0] if reshape is not None and is_op(reshape, "Reshape") else scale


def run_time_source(levels: ir.Value) -> ir.Value | None:
    """Return the float tensor that `levels` stands for, if its scales are measured on each run."""
    quantizer = levels.producer()
    # A quantizer along the rows' axis works on a matrix, whose levels then get their shape back.
    is_flattened = is_op(quantizer, "Reshape")
    if is_flattened:
        quantizer = _first_source(quantizer)
    source = input_at(quantizer, 0) if quantizer is not None else None
    before = _first_source(quantizer)
    if is_op(quantizer, "DynamicQuantizeLinear") and not is_flattened:
        return source
    is_quantizer = quantizer is not None and quantizer.op_type == "QuantizeLinear"  # of any domain
    if quantizer is None or not is_quantizer:
        return None
    peaks = quantizer.inputs[1]
    while peaks is not None and is_op(step := peaks.producer(), "Reshape", "Mul") and step:
        peaks = step.inputs[0]
    if _is_row_scale(peaks, levels):
        return input_at(before, 0) if is_flattened and before is not None else source
    if is_flattened:
        return None
    # Otherwise the rows are divided first, and then rounded with a constant scale.
    if before is None or not is_op(before, "Div") or (scales := before.inputs[1]) is None:
        return None
    encoding = per_tensor(output_encoding(quantizer))
    is_plain = is_op(scales.producer(), "Max") and encoding is not None and encoding[0] == 1
    return before.inputs[0] if is_plain or _is_row_scale(scales, levels) else None


def _first_source(node: ir.Node | None) -> ir.Node | None:
    """The node that writes this one's first input."""
    value = input_at(node, 0) if node is not None else None
    return value.producer() if value is not None else None


def _is_row_scale(scales: ir.Value | None, levels: ir.Value) -> bool:
    """Whether `scales` is a maximum that the readers of `levels` read too."""
    if scales is None or not is_op(scales.producer(), "Max", "ReduceMax"):
        return False
    return all(scales in reader.inputs for reader in levels.consumers())


def is_scale(value: ir.Value) -> bool:
    """Whether an integer operator reads `value` as a scale, perhaps after a Reshape."""
    for node, index in value.uses():
        row = integer_op(node)
        if index - 1 in row.scaled or index == row.output_scale or index in row.other_scales:
            return True
        if is_op(node, "Reshape") and index == 0 and is_scale(node.outputs[0]):
            return True
    return False


def has_dynamic_scales(model: ir.Model) -> bool:
    """Whether the model measures a whole tensor's scale on each run, which its rows then share."""
    return any(integer_op(node).is_dynamic for node in model.graph.all_nodes())


def is_quantized(model: ir.Model) -> bool:
    """Whether the model has a quantized operator or a weight that is stored as integers."""
    has_operator = any(node.op_type in INTEGER_OPS for node in model.graph.all_nodes())
    return has_operator or integer_weight_count(model) > 0


def original_node_name(name: str, candidates: Container[str]) -> str:
    """Return the name among `candidates` that a quantizer derived `name` from, or else `name`."""
    stem = _NODE_SUFFIX.sub("", name)
    return stem if name not in candidates and stem in candidates else name


def original_tensor_name(name: str) -> str:
    """Return a tensor's name without the suffix that a quantizer added to it."""
    return _TENSOR_SUFFIX.sub("", name)
