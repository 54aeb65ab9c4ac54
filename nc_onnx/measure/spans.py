"""Where a layer begins and ends in a quantized graph, its Q/DQ pairs and rescaling included."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.gates import gated_bounds
from nc_onnx.graph.values import (
    array_of,
    clamp_bounds,
    input_at,
    is_op,
    sole_consumer,
    stored_constant,
)
from nc_onnx.numerics.grid import Array
from nc_onnx.ops.integer_ops import DECODING, integer_op
from nc_onnx.ops.layers import Layer, LayerKind

# The operands of each operator that can scale or shift a layer's result.
_AFFINE = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "BatchNormalization"), (0, 1)),
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), (0, 3)),
}
_UNSCALED = ("MatMulInteger", "ConvInteger")
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")
_LONGEST_TAIL = 16


@dataclass(frozen=True)
class Tap:
    """A tensor to read. With a scale, it holds integers that stand for real numbers.

    Reading the integers, and not a DequantizeLinear's result, leaves fusions as they are.
    """

    value: ir.Value
    scale: float | None = None
    zero_point: int = 0
    dtype: ir.DataType = ir.DataType.UINT8

    def real(self, tensor: Array) -> Array:
        if self.scale is None:
            return tensor
        return (tensor.astype(np.float32) - self.zero_point) * np.float32(self.scale)

    def levels(self, tensor: Array) -> Array:
        levels = np.rint(tensor / np.float32(self.scale)) + self.zero_point
        result: Array = np.clip(levels, self.dtype.min, self.dtype.max).astype(self.dtype.numpy())
        return result

    @property
    def limits(self) -> tuple[float, float] | None:
        """The real interval that the integers cover."""
        if self.scale is None:
            return None
        low = self.dtype.min - self.zero_point
        high = self.dtype.max - self.zero_point
        return low * self.scale, high * self.scale


@dataclass(frozen=True)
class Span:
    """A layer's extent in the quantized graph."""

    layer: Layer
    #: The input as the kernel sees it, and the tensor to replace in order to feed it.
    input: Tap
    entry: ir.Value
    output: Tap
    #: The float model's tensor for `output`.
    expected: ir.Value
    #: The bounds of a Relu, Clip or gate that follows. The range may end there, so both outputs
    #: are clamped.
    clamp: tuple[float, float] | None


def find_span(layer: Layer, kernel: ir.Node) -> Span | None:
    if not layer.output.name:  # a recurrent layer that gives only its last state
        index = next(i for i, value in enumerate(layer.node.outputs) if value.name)
        if (start := _start(layer, kernel)) is None or index >= len(kernel.outputs):
            return None
        return Span(layer, *start, Tap(kernel.outputs[index]), layer.node.outputs[index], None)
    follower = sole_consumer(layer.output)
    clamp = clamp_bounds(follower) if follower is not None else None
    start = _start(layer, kernel)
    end = _end(layer, kernel, clamp is not None)
    if start is None or end is None:
        return None
    return Span(layer, *start, end, layer.output, clamp or gated_bounds(layer.output))


def _integers(value: ir.Value, node: ir.Node, index: int | None) -> Tap | None:
    """`value` with the one fixed scale at `node`'s input `index`, if there is such a scale."""
    if index is None or (scale := array_of(input_at(node, index))) is None or scale.size != 1:
        return None
    if input_at(node, index + 1) is None:
        return Tap(value, float(scale.item()), 0, value.dtype or ir.DataType.UINT8)
    zero = array_of(node.inputs[index + 1])
    if zero is None or zero.dtype.kind not in "iu":
        return None
    return Tap(value, float(scale.item()), int(zero.item()), ir.DataType.from_numpy(zero.dtype))


def _start(layer: Layer, kernel: ir.Node) -> tuple[Tap, ir.Value] | None:
    has_scales = bool(integer_op(kernel).scaled)
    index = 0 if layer.index else 3 if has_scales else 1
    if (value := input_at(kernel, index)) is None:
        return None
    if layer.kind is LayerKind.TABLE:
        return Tap(value), value
    tap = _integers(value, kernel, index + 1) if has_scales else None
    transposes = layer.input_axis == 0 and not kernel.attributes.get_int("transA", 0)
    while (node := value.producer()) is not None and node.inputs and node.inputs[0] is not None:
        source = node.inputs[0]
        if node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear"):
            tap = _integers(value, node, 1)
            return tap or Tap(source), source
        if node.op_type == "DequantizeLinear":
            tap = _integers(source, node, 1)
        elif transposes and node.op_type == "Transpose":
            transposes = False
        elif node.op_type != "Cast" or layer.input.name == value.name:
            break
        value = source
    if tap is None and kernel.op_type in _UNSCALED and (tap := _scale_upstream(value)) is None:
        return None
    return tap if tap is not None and tap.value is value else Tap(value), value


def _tail(value: ir.Value) -> Iterator[ir.Node]:
    """The nodes that follow `value` in single file."""
    for _ in range(_LONGEST_TAIL):
        readers = [node for node in value.consumers() if not is_op(node, "Shape", "Size")]
        kinds = {node.op_type for node in readers}
        are_copies = len(kinds) == 1 and kinds <= set(_CONVERSIONS)
        if value.is_graph_output() or not (len(readers) == 1 or are_copies):
            return
        if _changes_scale(value, readers[0]):
            return
        yield readers[0]
        value = readers[0].outputs[0]


def _changes_scale(value: ir.Value, reader: ir.Node) -> bool:
    """Whether integers are read with another scale than their own, as a HardSigmoid's are."""
    writer = value.producer()
    index = reader.inputs.index(value)
    if writer is None or index not in integer_op(reader).scaled:
        return False
    own = _integers(value, writer, integer_op(writer).output_scale)
    read = _integers(value, reader, index + 1)
    return own is not None and read is not None and own.scale != read.scale


def _tap_after(node: ir.Node) -> Tap:
    value = node.outputs[0]
    if node.op_type == "DequantizeLinear" and (source := node.inputs[0]) is not None:
        return _integers(source, node, 1) or Tap(value)
    return _integers(value, node, integer_op(node).output_scale) or Tap(value)


def _affine_steps(nodes: list[ir.Node], is_unscaled: bool = False) -> list[int]:
    """Which of the leading `nodes` scale or shift: a bias, a BatchNorm or a kernel's rescaling."""
    steps = []
    for index, node in enumerate(nodes):
        operands = [node.inputs[i] for i in _AFFINE.get(node.op_type, ())]
        if operands and (is_unscaled or any(stored_constant(v, DECODING) for v in operands)):
            steps.append(index)
            is_unscaled &= node.op_type != "Mul"
        elif node.op_type not in (*_CONVERSIONS, "Cast"):
            break
    return steps


def _end(layer: Layer, kernel: ir.Node, has_clamp: bool) -> Tap | None:
    chain = [kernel, *_tail(kernel.outputs[0])]
    named = next((i for i, n in enumerate(chain) if n.outputs[0].name == layer.output.name), 0)
    last = chain[named]
    rest = chain[named + 1 :]
    # Steps that the float model lacks were folded into its layer, so they belong to this one.
    steps = _affine_steps(rest, last.op_type in _UNSCALED)
    if (extra := len(steps) - len(_affine_steps(list(_tail(layer.output))))) > 0:
        last = rest[steps[extra - 1]]
        rest = rest[steps[extra - 1] + 1 :]
    if last.op_type in _UNSCALED:
        return None
    tap = _tap_after(last)
    if last.op_type == "Gather" and not _gathers_floats(last):
        return _scale_downstream(tap.value)
    for node in rest:
        is_pair = node.op_type == "QuantizeLinear" and _tap_after(node).scale is not None
        if tap.scale is not None or not (is_pair or (has_clamp and is_op(node, "Relu", "Clip"))):
            break
        tap = _tap_after(node)
    return tap


def _gathers_floats(node: ir.Node) -> bool:
    table = node.inputs[0]
    return table is None or table.dtype is None or table.dtype.is_floating_point()


def _scale_downstream(value: ir.Value) -> Tap | None:
    """Integers, with the scale that one of their readers gives them."""
    for node, index in value.uses():
        if node.op_type == "DequantizeLinear":
            return _tap_after(node)
        if node.op_type.startswith("QLinear"):
            return _integers(value, node, index + 1)
    return None


def _scale_upstream(value: ir.Value) -> Tap | None:
    """Integers, with the scale of the operator that made them before they were moved about."""
    node = value.producer()
    while node is not None and node.inputs and integer_op(node).output_scale is None:
        node = source.producer() if (source := node.inputs[0]) is not None else None
    return None if node is None else _integers(value, node, integer_op(node).output_scale)
