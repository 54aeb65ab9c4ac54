"""Find a graph's attentions, whether they are written out or one operator."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from nc_onnx.plugin import MASK_LEVEL, Probe, array_of, attribute, input_at, is_op

from ._writing import Writer

#: This absorbs any score, as float32's least value does. onnxruntime gives that value a meaning
#: of its own from 1.28 on: a query that sees nothing else gets zeros, and not the values' mean.
HIDDEN = np.float32(-1e30)
# A value this low absorbs the scores that it is added to.
_ABSORBING = -1e9
VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")


class Mask(NamedTuple):
    """A tensor that is added to the scores, or else one that says which of them to hide."""

    tensor: ir.Value
    #: The truth value that hides a score, or None if the tensor is added.
    hides: bool | None = None
    #: What a hidden score becomes.
    fill: float = float(HIDDEN)


@dataclass(frozen=True, kw_only=True)
class Attention:
    """softmax(query * key * scale + masks) * value.

    Attributes:
        nodes: The operator, or the nodes from the first product to the second.
        key: If the attention is written out, its tokens lie along the last axis.
        scale: The factor that the nodes apply between the first product and the masks.
        guards_nan: Whether a query that sees only infinitely low scores gets zeros.
    """

    nodes: tuple[ir.Node, ...]
    query: ir.Value
    key: ir.Value
    value: ir.Value
    masks: tuple[Mask, ...]
    scale: float = 1.0
    guards_nan: bool = False

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def is_operator(self) -> bool:
        return len(self.nodes) == 1


def find_attentions(nodes: Iterable[ir.Node], probe: Probe) -> Iterator[Attention]:
    """The attentions without a cache whose Softmax or operator is among `nodes`, in order."""
    for node in nodes:
        read = _operator if is_op(node, "Attention") else _written_out
        if is_op(node, "Attention", "Softmax") and (found := read(node, probe)):
            yield found


def may_be_attention(node: ir.Node) -> bool:
    """Whether the node is worth the runs that find the shapes."""
    readers = (reader.op_type for reader in node.successors())
    is_read = not {"MatMul", "Cast", "Where", *VIEWS}.isdisjoint(readers)
    return is_op(node, "Attention") or (is_op(node, "Softmax") and is_read)


def options_of(attention: Attention) -> dict[str, Any]:
    """The attributes of an attention that is one operator."""
    return {name: each.value for name, each in attention.nodes[0].attributes.items()}


def for_every_query(write: Writer, mask: ir.Value, query: ir.Value, probe: Probe) -> ir.Value:
    """The mask with a row for each query, since onnxruntime does not broadcast along those."""
    if (probe.sizes(mask) or ())[-2:-1] != ((1, 1),):
        return mask
    return write("Expand", mask, write("Concat", write.sizes(query, 1, 2), [1], axis=0))


def unless_empty(
    write: Writer, inputs: Sequence[ir.Value | None], options: dict[str, Any]
) -> ir.Value:
    """Write an Attention of three-axis operands in an If, since it refuses an empty batch."""
    query, _, value = inputs[:3]
    assert query is not None and value is not None

    def nothing(write: Writer) -> ir.Value:
        shape = write("Concat", write.sizes(query, 0, 2), write.sizes(value, 2, 3), axis=0)
        return write("ConstantOfShape", shape)

    has_values = write("Cast", write("Size", query), to=ir.DataType.BOOL)
    return write.branch(has_values, lambda write: write("Attention", *inputs, **options), nothing)


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads the tensor's values. Others may read its shape."""
    readers = [use.node for use in value.uses() if not is_op(use.node, "Shape")]
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def scaled_operand(node: ir.Node | None, probe: Probe) -> tuple[ir.Value, float] | None:
    """The tensor and the factor, if the node only multiplies by a number or casts to float32."""
    if node is None or not node.inputs or node.inputs[0] is None:
        return None
    if is_op(node, "Cast"):
        return (node.inputs[0], 1.0) if _is_float(node.inputs[0], node.outputs[0]) else None
    for index in (0, 1) if is_op(node, "Mul") else (0,) if is_op(node, "Div") else ():
        tensor = node.inputs[index]
        number = probe.number(node.inputs[1 - index])
        if tensor is not None and number and probe.sizes(tensor) == probe.sizes(node.outputs[0]):
            return tensor, number if is_op(node, "Mul") else 1 / number
    return None


def added_mask(write: Writer, masks: tuple[Mask, ...]) -> ir.Value:
    """Write what the masks do in turn, as one tensor to add to the scores."""
    total: ir.Value | None = None
    for tensor, hides, fill in masks:
        if hides is None:
            total = tensor if total is None else write("Add", total, tensor)
            continue
        # A score that is replaced must leave no trace. Beside other masks, the level matters too.
        level = np.float32(fill if len(masks) > 1 else min(fill, float(HIDDEN)))
        levels = level, np.float32(0) if total is None else total
        condition = write("Cast", tensor, to=ir.DataType.BOOL)
        total = write("Where", condition, *(levels if hides else levels[::-1]))
    assert total is not None
    return total


def above_least(write: Writer, mask: ir.Value) -> ir.Value:
    """Write an added mask with its lowest values raised above float32's least, in the same order.

    A query that sees no key gets the mean of those that are hidden least. Where a causal mask and a
    padding mask are added, these are not all of them.
    """
    halved = write("Add", write("Mul", mask, np.float32(0.5)), HIDDEN)
    return write("Max", mask, halved, np.finfo(np.float32).min * np.float32(0.75))


def mask_sizes(masks: tuple[Mask, ...], probe: Probe) -> tuple[tuple[int, int], ...] | None:
    """The sizes of the masks' sum, if that has the axes [batch, heads, queries, keys]."""
    known = [sizes for mask in masks if (sizes := probe.sizes(mask.tensor)) is not None]
    if len(known) < len(masks) or max(map(len, known), default=0) != 4:
        return None
    runs = (np.broadcast_shapes(*([size[run] for size in x] for x in known)) for run in (0, 1))
    return tuple(zip(*runs, strict=True))


def _is_float(*values: ir.Value) -> bool:
    return all(value.dtype == ir.DataType.FLOAT for value in values)


def _operator(node: ir.Node, probe: Probe) -> Attention | None:
    query, key, value = node.inputs[:3]
    if query is None or key is None or value is None or any(node.inputs[4:]):
        return None
    if any(output.name for output in node.outputs[1:]):
        return None
    if not all(each.dtype in (None, ir.DataType.FLOAT) for each in (query, node.outputs[0])):
        return None
    mask = input_at(node, 3)
    hides = False if mask is not None and mask.dtype == ir.DataType.BOOL else None
    masks = () if mask is None else (Mask(_unexpanded(mask, probe), hides),)
    return Attention(nodes=(node,), query=query, key=key, value=value, masks=masks)


def _written_out(softmax: ir.Node, probe: Probe) -> Attention | None:
    sizes = probe.sizes(softmax.outputs[0]) or ()
    is_float = softmax.outputs[0].dtype in (None, ir.DataType.FLOAT)
    if len(sizes) < 3 or attribute(softmax, "axis", -1) not in (-1, len(sizes) - 1) or not is_float:
        return None
    found = _scores(softmax.inputs[0], probe)
    if found is None or not _can_be_summed(found.masks):
        return None
    nodes = [*found.nodes, softmax]
    weights = softmax.outputs[0]
    guard = _nan_guard(weights)
    nodes += guard
    while (node := only_reader(nodes[-1].outputs[0])) is not None:
        weights = nodes[-1].outputs[0]
        nodes.append(node)
        if is_op(node, "MatMul") and node.inputs[0] is weights and node.inputs[1] is not None:
            return replace(found, nodes=tuple(nodes), value=node.inputs[1], guards_nan=bool(guard))
        if scaled_operand(node, probe) != (weights, 1.0) and not _keeps_matrices(node, probe):
            break
    return None


def _can_be_summed(masks: tuple[Mask, ...]) -> bool:
    """Whether one added tensor ranks the keys as the masks do, for a query that sees none too."""
    return len(masks) == 1 or all(mask.fill <= _ABSORBING for mask in masks)


def _nan_guard(weights: ir.Value) -> list[ir.Node]:
    """The nodes of Where(IsNaN(weights), 0, weights), which torch writes after a Softmax."""
    readers = sorted(weights.consumers(), key=lambda node: node.op_type)
    if [node.op_type for node in readers] != ["IsNaN", "Where"] or weights.is_graph_output():
        return []
    test, choice = readers
    zero = array_of(choice.inputs[1])
    is_guard = only_reader(test.outputs[0]) is choice and zero is not None and not zero.any()
    return readers if is_guard else []


def _keeps_matrices(node: ir.Node, probe: Probe) -> bool:
    """Whether the node only merges the batch with the heads, or parts them."""
    before = probe.sizes(input_at(node, 0))
    after = probe.sizes(node.outputs[0])
    return is_op(node, *VIEWS) and bool(before and after and before[-2:] == after[-2:])


def _scores(scores: ir.Value | None, probe: Probe) -> Attention | None:
    """The part of an attention that gives `scores`. Its `value` is not known yet."""
    node = None if scores is None or only_reader(scores) is None else scores.producer()
    if node is None:
        return None
    if is_op(node, "MatMul"):
        query, key = node.inputs
        if query is None or key is None or len(probe.sizes(key) or ()) < 3:
            return None
        return Attention(nodes=(node,), query=query, key=key, value=key, masks=())
    for source, factor, mask in _ways_back(node, probe):
        found = _scores(source, probe)
        # A factor would have to be applied to the masks before it too.
        if found is not None and (factor == 1 or not found.masks):
            masks = (*found.masks, mask) if mask else found.masks
            nodes = (*found.nodes, node)
            return replace(found, nodes=nodes, scale=found.scale * factor, masks=masks)
    return None


def _ways_back(node: ir.Node, probe: Probe) -> Iterator[tuple[ir.Value | None, float, Mask | None]]:
    """Each input that may hold the scores, with the factor or the mask that the node applies."""
    if (scaled := scaled_operand(node, probe)) is not None:
        yield *scaled, None
    elif _keeps_matrices(node, probe):
        yield node.inputs[0], 1.0, None
    elif is_op(node, "Add", "Where"):
        sizes = probe.sizes(node.outputs[0]) or ()
        for scores, other in (node.inputs[-2:], node.inputs[-2:][::-1]):
            if other is None or probe.sizes(scores) != sizes:
                continue
            number = probe.number(other)
            if is_op(node, "Add") and number is not None and abs(number) < 1:
                yield scores, 1.0, None  # Softmax ignores a constant, such as TensorFlow's 1e-9.
            elif is_op(node, "Add") and len(sizes) == 4:
                yield scores, 1.0, Mask(_unexpanded(other, probe))
            elif number is not None and number <= MASK_LEVEL and len(sizes) == 4:
                assert node.inputs[0] is not None
                condition = _unexpanded(node.inputs[0], probe, is_condition=True)
                yield scores, 1.0, Mask(condition, other is node.inputs[1], number)


def _unexpanded(mask: ir.Value, probe: Probe, is_condition: bool = False) -> ir.Value:
    """The mask before it was expanded, which would tie it to the shape of the scores."""
    while (node := mask.producer()) is not None and (source := input_at(node, 0)) is not None:
        is_cast = is_op(node, "Cast") and (is_condition or _is_float(source, mask))
        if not (is_cast or (is_op(node, "Expand") and len(probe.sizes(source) or ()) == 4)):
            break
        mask = source
        # Only the last Cast of a condition is known to keep its truth values.
        is_condition = is_condition and (not is_cast or source.dtype == ir.DataType.BOOL)
    return mask
