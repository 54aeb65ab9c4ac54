"""Find where a layer begins and ends in a quantized graph, with its Q/DQ pairs and rescaling."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.gates import gated_bounds
from nc_onnx.graph.values import (
    clamp_bounds,
    input_at,
    is_op,
    sole_consumer,
    stored_constant,
)
from nc_onnx.numerics.grid import Array
from nc_onnx.ops.integer_ops import DECODING, PAIR, integer_op
from nc_onnx.ops.layers import Layer, LayerKind
from nc_onnx.ops.quantized import (
    Encoding,
    downstream_encoding,
    input_encoding,
    output_encoding,
    per_tensor,
    run_time_source,
    upstream_encoding,
)

# The operators that can scale or shift a layer's result.
_AFFINE = ("Add", "Sub", "Mul", "Div", "BatchNormalization")
_LONGEST_TAIL = 16


@dataclass(frozen=True)
class Endpoint:
    """A tensor at which a layer is measured. With a scale, it holds quantized integers.

    Reading the integers, and not a DequantizeLinear's result, leaves the runtime's fusions as they
    are.
    """

    value: ir.Value
    scale: float | None = None
    zero_point: int = 0
    dtype: ir.DataType = ir.DataType.UINT8

    def real(self, tensor: Array) -> Array:
        """Dequantize a value of this tensor, if it holds integers."""
        if self.scale is None:
            return tensor
        return (tensor.astype(np.float32) - self.zero_point) * np.float32(self.scale)

    def levels(self, tensor: Array) -> Array:
        """Quantize real numbers with this tensor's scale."""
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
    """The part of the quantized graph that does the work of one float layer."""

    layer: Layer
    #: The input as the kernel sees it.
    input: Endpoint
    #: The tensor to feed in order to run the layer alone.
    entry: ir.Value
    output: Endpoint
    #: The tensor of the float model that `output` corresponds to.
    expected: ir.Value
    #: The bounds of a Relu, Clip or gate that follows. The quantized range may end at them, so both
    #: models' outputs are clamped before they are compared.
    clamp: tuple[float, float] | None


def find_span(layer: Layer, kernel: ir.Node) -> Span | None:
    """Return the span of a float layer around its quantized `kernel`, or None if it is unclear."""
    if not layer.output.name:
        # This is a recurrent layer that gives only its last state.
        index = next(i for i, value in enumerate(layer.node.outputs) if value.name)
        if (start := _start(layer, kernel)) is None or index >= len(kernel.outputs):
            return None
        return Span(layer, *start, Endpoint(kernel.outputs[index]), layer.node.outputs[index], None)
    follower = sole_consumer(layer.output)
    clamp = clamp_bounds(follower) if follower is not None else None
    start = _start(layer, kernel)
    end = _end(layer, kernel, clamp is not None)
    if start is None or end is None:
        return None
    return Span(layer, *start, end, layer.output, clamp or gated_bounds(layer.output))


def _integers(value: ir.Value, encoding: Encoding | None) -> Endpoint | None:
    """`value` as integers, if `encoding` gives it one constant scale and an integer zero point."""
    if (parameters := per_tensor(encoding)) is None:
        return None
    scale, zero = parameters
    if zero is None:
        return Endpoint(value, scale, 0, value.dtype or ir.DataType.UINT8)
    if zero.dtype.kind not in "iu":
        return None
    return Endpoint(value, scale, int(zero.item()), ir.DataType.from_numpy(zero.dtype))


def _start(layer: Layer, kernel: ir.Node) -> tuple[Endpoint, ir.Value] | None:
    """The kernel's input, and the tensor before its Q, DQ and Cast nodes at which to feed it."""
    has_scales = bool(integer_op(kernel).scaled)
    index = 0 if layer.index else 3 if has_scales else 1
    if (value := input_at(kernel, index)) is None:
        return None
    if layer.kind is LayerKind.TABLE:
        return Endpoint(value), value
    endpoint = _integers(value, input_encoding(kernel, index)) if has_scales else None
    transposes = layer.input_axis == 0 and not kernel.attributes.get_int("transA", 0)
    is_rearranged = _reads_blocks(layer, kernel)
    while (node := value.producer()) is not None and node.inputs and node.inputs[0] is not None:
        source = node.inputs[0]
        if (measured := run_time_source(value)) is not None:
            return Endpoint(measured), measured
        if node.op_type == "QuantizeLinear":
            endpoint = _integers(value, output_encoding(node))
            return endpoint or Endpoint(source), source
        if node.op_type == "DequantizeLinear":
            endpoint = _integers(source, input_encoding(node, 0))
        elif is_rearranged and is_op(node, "Transpose", "Reshape", "Pad"):
            is_rearranged = not is_op(node, "Pad")
            endpoint = endpoint and replace(endpoint, value=source)
        elif transposes and node.op_type == "Transpose":
            transposes = False
        elif node.op_type != "Cast" or layer.input.name == value.name:
            break
        value = source
    if endpoint is None and integer_op(kernel).writes_int32:
        endpoint = _integers(value, upstream_encoding(value))
        if endpoint is None:
            return None
    return endpoint if endpoint is not None and endpoint.value is value else Endpoint(value), value


def _reads_blocks(layer: Layer, kernel: ir.Node) -> bool:
    """Whether a Conv has lost its stride, because its picture is padded and cut into blocks."""
    has_stride = (
        is_op(layer.node, "Conv") and max(layer.node.attributes.get_ints("strides", [1])) > 1
    )
    return has_stride and "strides" not in kernel.attributes


def _tail(value: ir.Value) -> Iterator[ir.Node]:
    """The nodes after `value`, for as long as each result has one reader or only copies of one."""
    for _ in range(_LONGEST_TAIL):
        readers = [node for node in value.consumers() if not is_op(node, "Shape", "Size")]
        kinds = {node.op_type for node in readers}
        are_copies = len(kinds) == 1 and kinds <= set(PAIR)
        if value.is_graph_output() or not (len(readers) == 1 or are_copies):
            return
        if _changes_scale(value, readers[0]):
            return
        yield readers[0]
        value = readers[0].outputs[0]


def _changes_scale(value: ir.Value, reader: ir.Node) -> bool:
    """Whether integers are read with another scale than their own, as a HardSigmoid's are."""
    own = _integers(value, output_encoding(value.producer()))
    read = _integers(value, input_encoding(reader, reader.inputs.index(value)))
    return own is not None and read is not None and own.scale != read.scale


def _endpoint_after(node: ir.Node) -> Endpoint:
    value = node.outputs[0]
    if node.op_type == "DequantizeLinear" and (source := node.inputs[0]) is not None:
        return _integers(source, input_encoding(node, 0)) or Endpoint(value)
    return _integers(value, output_encoding(node)) or Endpoint(value)


def _affine_steps(nodes: list[ir.Node], is_unscaled: bool = False) -> list[int]:
    """The indices of the leading `nodes` that add a bias, normalise or rescale int32 sums."""
    steps = []
    for index, node in enumerate(nodes):
        row = integer_op(node)
        is_affine = (row.family or node.op_type) in _AFFINE
        operands = [node.inputs[i] for i in row.scaled or (0, 1)] if is_affine else []
        if operands and (is_unscaled or any(stored_constant(v, DECODING) for v in operands)):
            steps.append(index)
            is_unscaled &= node.op_type != "Mul"
        elif node.op_type not in (*PAIR, "Cast"):
            break
    return steps


def _end(layer: Layer, kernel: ir.Node, has_clamp: bool) -> Endpoint | None:
    """The tensor that holds the layer's result, after its bias, rescaling and Q node."""
    chain = [kernel, *_tail(kernel.outputs[0])]
    named = next((i for i, n in enumerate(chain) if n.outputs[0].name == layer.output.name), 0)
    last = chain[named]
    rest = chain[named + 1 :]
    # Steps that the float model lacks were folded into its layer, so they belong to this one.
    steps = _affine_steps(rest, integer_op(last).writes_int32)
    if (extra := len(steps) - len(_affine_steps(list(_tail(layer.output))))) > 0:
        last = rest[steps[extra - 1]]
        rest = rest[steps[extra - 1] + 1 :]
    if integer_op(last).writes_int32:
        return None
    endpoint = _endpoint_after(last)
    if last.op_type == "Gather" and not _gathers_floats(last):
        return _scale_downstream(endpoint.value)
    for node in rest:
        is_pair = node.op_type == "QuantizeLinear" and _endpoint_after(node).scale is not None
        if endpoint.scale is not None or not (
            is_pair or (has_clamp and is_op(node, "Relu", "Clip"))
        ):
            break
        endpoint = _endpoint_after(node)
    return endpoint


def _gathers_floats(node: ir.Node) -> bool:
    table = node.inputs[0]
    return table is None or table.dtype is None or table.dtype.is_floating_point()


def _scale_downstream(value: ir.Value) -> Endpoint | None:
    """`value` as integers, with the scale that one of its readers applies."""
    for node in value.consumers():
        if node.op_type == "DequantizeLinear":
            return _endpoint_after(node)
    return _integers(value, downstream_encoding(value))
