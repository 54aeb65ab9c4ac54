"""Find a normalised transformer's residual stream, and everything that reads or writes it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from nc_onnx.plugin import Layer, LayerKind, array_of, is_op, layers_of, sole_consumer

from ._norms import addends, gain_and_shift, is_norm, is_skip_norm, sum_of
from ._regions import owns_weight, private_layer

_ROW_FUNCTIONS = ("Sqrt", "Reciprocal", "Add", "Mul", "Div", "Pow", "Max", "Clip", "Cast")
#: A node and the position of one of its inputs.
Slot = tuple[ir.Node, int]


@dataclass
class Exit:
    """A place where a norm reads the stream: its gain and shift, and the layers after it."""

    gain: Slot
    shift: Slot | None
    readers: list[Layer]


@dataclass
class Stream:
    """The tensors of a residual stream, and the nodes that must change when it is rotated.

    `writers` and `readers` are the layers that take the rotation into their weights, and
    `constants` are the biases and other constants that are added to the stream.
    """

    tensors: dict[ir.Value, None] = field(default_factory=dict)
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    constants: list[Slot] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    #: Uses that would need a matrix product of their own, to rotate in or back out.
    foreign_sources: list[Slot] = field(default_factory=list)
    foreign_readers: list[Slot] = field(default_factory=list)


def _reduces_last_axis(node: ir.Node | None) -> bool:
    """Whether the node reduces each row to one number, as a written-out norm does."""
    if node is None or not is_op(node, "ReduceMean", "ReduceSum", "ReduceL2"):
        return False
    listed = array_of(node.inputs[1]) if len(node.inputs) > 1 else None
    axes = list(node.attributes.get_ints("axes", [])) if listed is None else listed.tolist()
    return (
        bool(node.attributes.get_int("keepdims", 1)) and len(axes) == 1 and _is_last(node, axes[0])
    )


def _is_last(node: ir.Node, axis: int) -> bool:
    shape = node.inputs[0].shape if node.inputs[0] is not None else None
    return axis == -1 or (shape is not None and axis == len(shape) - 1)


def _is_per_row(value: ir.Value | None, depth: int = 5) -> bool:
    """Whether the tensor has one number for each row, which a rotation leaves as it is."""
    if value is None:
        return True
    constant = array_of(value)
    node = value.producer()
    dims = value.shape if constant is None else constant.shape
    if dims is not None and isinstance(last := (1, *dims)[-1], int):
        return last == 1
    if node is None or _reduces_last_axis(node):
        return node is not None
    is_function = depth > 0 and is_op(node, *_ROW_FUNCTIONS)
    return is_function and all(_is_per_row(operand, depth - 1) for operand in node.inputs)


def _squares_into_mean(node: ir.Node) -> bool:
    """Whether the node squares a tensor for the mean square of a written-out norm."""
    power = array_of(node.inputs[1]) if is_op(node, "Pow") else None
    is_square = (power is not None and power.size == 1 and power.item() == 2) or (
        is_op(node, "Mul") and node.inputs[0] is node.inputs[1]
    )
    after = sole_consumer(node.outputs[0])
    return (
        is_square
        and after is not None
        and _reduces_last_axis(after)
        and after.op_type != "ReduceL2"
    )


def _is_norm(node: ir.Node) -> bool:
    return is_norm(node) and _is_last(node, node.attributes.get_int("axis", -1))


def _keeps_rows(node: ir.Node) -> bool:
    """Whether the node only regroups whole rows, as exports do around a Gemm."""
    if not is_op(node, "Reshape"):
        return False
    ends = node.inputs[0], node.outputs[0]
    before, after = (v.shape[-1] if v is not None and v.shape else None for v in ends)
    return isinstance(before, int) and before == after


def _carried(node: ir.Node) -> list[int]:
    """The inputs to rotate so that the node's output is rotated. Empty if none would do."""
    if _keeps_rows(node):
        return [0]
    if not is_op(node, "Add", "Sub", "Mul", "Div"):
        return []
    full = [index for index, value in enumerate(node.inputs) if not _is_per_row(value)]
    is_sum = node.op_type in ("Add", "Sub")
    return full if is_sum or full == [0] or (full == [1] and node.op_type == "Mul") else []


def _linear(node: ir.Node) -> Layer | None:
    layer = private_layer(node)
    return layer if layer is not None and layer.kind is LayerKind.LINEAR else None


def _row_uses(value: ir.Value) -> Iterator[Slot]:
    """The uses that read a tensor's rows, however those are regrouped on the way."""
    for node, index in value.uses():
        if _keeps_rows(node) and not node.outputs[0].is_graph_output():
            yield from _row_uses(node.outputs[0])
        elif not is_op(node, "Shape"):
            yield node, index


def _exit(node: ir.Node, index: int) -> Exit | None:
    """The exit that starts at this input of a norm or of its gain's Mul, if there is one."""
    shift: Slot | None = None
    result = node.outputs[0]
    if _is_norm(node) and index == 0:
        gain_at, shift_at = gain_and_shift(node)
        gain = (node, gain_at)
        shift = (node, shift_at) if shift_at else None
    elif is_op(node, "Mul"):
        gain = node, 1 - index
        if (add := sole_consumer(result)) is not None and is_op(add, "Add"):
            shift = (add, int(add.inputs[0] is result))
            result = add.outputs[0]
    else:
        return None
    arrays = [array_of(slot[0].inputs[slot[1]]) for slot in (gain, shift) if slot]
    if any(array is None or array.ndim != 1 for array in arrays) or result.is_graph_output():
        return None
    if shift and np.abs(np.asarray(arrays[0])).min() < 1e-4 * np.abs(np.asarray(arrays[1])).max():
        return None  # the shift is divided by the gain
    uses = list(_row_uses(result))
    readers = [layer for reader, index in uses if index == 0 and (layer := _linear(reader))]
    return Exit(gain, shift, readers) if readers and len(readers) == len(uses) else None


def _writer(value: ir.Value) -> Layer | None:
    """The layer that writes `value`, if its weight can take a rotation of that tensor."""
    node = value.producer()
    if node is None or value.is_graph_output():
        return None
    tables = [t for t in layers_of(node) if t.kind is LayerKind.TABLE and owns_weight(t)]
    if tables:
        return tables[0]
    has_computed_bias = len(node.inputs) > 2 and node.inputs[2] and array_of(node.inputs[2]) is None
    return None if has_computed_bias else _linear(node)


def _fused_exit(node: ir.Node) -> Exit | None:
    """The exit of a skip norm, if it has one.

    Such a node is a sum and a norm in one, so it takes the rotation as both or not at all.
    """
    has_moments = any(value.uses() or value.is_graph_output() for value in node.outputs[1:3])
    return _exit(node, 0) if is_skip_norm(node) and not has_moments else None


def _can_join(value: ir.Value) -> bool:
    """Whether the producer of `value` can write it rotated, with no node added."""
    node = value.producer()
    if node is not None and is_skip_norm(node):
        return value is sum_of(node) and _fused_exit(node) is not None
    return node is not None and bool(_carried(node) or _writer(value))


def _grow(seed: ir.Value) -> Stream:
    """Collect the stream that `seed` belongs to."""
    stream = Stream()
    stack = [seed]
    fused = set[ir.Node]()

    def take_operands(node: ir.Node, indices: list[int]) -> None:
        for index in indices:
            operand = node.inputs[index]
            assert operand is not None
            if array_of(operand) is not None:
                stream.constants.append((node, index))
            elif _can_join(operand):
                stack.append(operand)
            else:
                stream.foreign_sources.append((node, index))

    def take_skip_norm(node: ir.Node) -> bool:
        if node not in fused and (found := _fused_exit(node)) is not None:
            fused.add(node)
            stream.exits.append(found)
            take_operands(node, addends(node))
            stack.extend(filter(None, [sum_of(node)]))
        return node in fused

    while stack:
        value = stack.pop()
        producer = value.producer()
        if value in stream.tensors or producer is None:
            continue
        stream.tensors[value] = None
        if (writer := _writer(value)) is not None:
            stream.writers.append(writer)
            if len(producer.inputs) > 2 and not _is_per_row(producer.inputs[2]):
                stream.constants.append((producer, 2))
        take_operands(producer, _carried(producer))
        take_skip_norm(producer)
        for node, index in value.uses():
            if is_skip_norm(node):
                if index not in addends(node) or not take_skip_norm(node):
                    stream.foreign_readers.append((node, index))
            elif index in _carried(node):
                stack.append(node.outputs[0])
            elif index == 0 and (reader := _linear(node)):
                stream.readers.append(reader)
            elif (found := _exit(node, index)) is not None:
                stream.exits.append(found)
            elif not (is_op(node, "Shape") or _reduces_last_axis(node) or _squares_into_mean(node)):
                stream.foreign_readers.append((node, index))
    return stream


def find_streams(model: ir.Model) -> list[Stream]:
    """The residual streams that the model's norms read."""
    streams: list[Stream] = []
    covered: set[ir.Value] = set()
    for node in model.graph.all_nodes():
        if not (_is_norm(node) or _squares_into_mean(node)):
            continue
        for seed in node.inputs[: 1 + is_skip_norm(node)]:
            if seed is not None and seed not in covered and _can_join(seed):
                streams.append(_grow(seed))
                covered.update(streams[-1].tensors)
    return streams
