"""Write an attention as ONNX's Attention operator, which reads the heads where they lie.

Four Transposes go, and the passes that scale and mask the scores.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nc_onnx.plugin import (
    Context,
    GraphEditor,
    Match,
    Probe,
    RewriteRule,
    Stage,
    array_of,
    attribute,
    can_raise_opset,
    input_at,
    is_op,
    raise_opset,
)

from ._attention import (
    VIEWS,
    Attention,
    Mask,
    above_least,
    added_mask,
    find_attentions,
    for_every_query,
    mask_sizes,
    may_be_attention,
    only_reader,
    options_of,
    scaled_operand,
    unless_empty,
)
from ._rows import is_product, worked_axes
from ._writing import Writer, become_copy

_OPSET = 23
# The orders of [batch, tokens, heads, width] in which the two products read their operands.
_BY_HEAD = (0, 2, 1, 3)
_TOKENS_LAST = (0, 2, 3, 1)


@dataclass(frozen=True)
class Place:
    """An attention, with its operands and its result as [batch, tokens, heads * width]."""

    attention: Attention
    query: _Split
    key: _Split
    value: _Split
    result: ir.Value
    heads: int
    #: The factors on the way from `query` and `key` to the attention.
    factor: float


@dataclass(frozen=True, kw_only=True)
class Places(Match):
    """All attentions of a model, which share their masks."""

    places: Sequence[Place]


class FuseAttention(RewriteRule[Places]):
    """Replace each attention whose heads are only split off and merged again."""

    name = "fuse_attention"
    stage = Stage.FINISH

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[Places]:
        graph = context.model.graph
        candidates = [node for node in graph if node in nodes and may_be_attention(node)]
        if not candidates or not can_raise_opset(context.model, context.target, _OPSET):
            return
        probe = context.probe()
        found = (_place(attention, probe) for attention in find_attentions(candidates, probe))
        places = [x for x in found if x and all(node in nodes for node in x.attention.nodes)]
        if places:
            yield Places(places=places, count=len(places))

    def replace(self, context: Context, editor: GraphEditor, match: Places) -> None:
        raise_opset(context.model, context.target, _OPSET)
        editor.attach(context.model)
        write = Writer(editor, "attention")
        fusing = _Fusing(write, context.probe())
        for place in match.places:
            fusing.fuse(place)
        write.finish()


class _Fusing:
    """Writes the operators, and each mask once."""

    def __init__(self, write: Writer, probe: Probe) -> None:
        self._write = write
        self._probe = probe
        self._masks: dict[tuple[Mask, ...], tuple[ir.Value, ir.Value]] = {}

    def fuse(self, place: Place) -> None:
        write = self._write
        attention = place.attention
        query, key, value = map(self._operand, (place.query, place.key, place.value))
        inputs = query, key, self._of_known_width(value)
        options = {"q_num_heads": place.heads, "kv_num_heads": place.heads}
        if attention.is_operator:
            given = options_of(attention)
            result = write("Attention", *inputs, *attention.nodes[0].inputs[3:4], **given | options)
        else:
            mask = None
            if attention.masks:
                limited = self._sums(attention.masks)[1]
                mask = for_every_query(write, limited, query, self._probe)
            scale = attention.scale * place.factor
            result = write("Attention", *inputs, mask, scale=scale, **options)
        self._probe.record(result, self._probe.sizes(place.result))
        if attention.guards_nan and attention.masks:
            result = self._zero_blind_queries(result, place)
        merge = place.result.producer()
        assert merge is not None
        become_copy(merge, result)

    def _operand(self, split: _Split) -> ir.Value:
        """The source, or the operand's part of it, if one product gives several operands."""
        *leading, width = self._probe.sizes(split.source) or ()
        start, end = split.channels
        if end - start == width[0]:
            return split.source
        part = self._write("Slice", split.source, [start], [end], [2])
        self._probe.record(part, (*leading, (end - start,) * 2))
        return part

    def _of_known_width(self, value: ir.Value) -> ir.Value:
        """The values in a form whose width onnx can infer. Else it takes the result's to be 0."""
        source = value.producer()
        if source is not None and is_op(source, "Add"):
            source = next(iter(source.predecessors()), None)
        if source is not None and is_product(source):
            return value
        sizes = self._probe.sizes(value) or ()
        reshaped = self._write("Reshape", value, [0, 0, sizes[-1][0]])
        self._probe.record(reshaped, sizes)
        return reshaped

    def _sums(self, masks: tuple[Mask, ...]) -> tuple[ir.Value, ir.Value]:
        """The masks' sum as it is, and as the operator gets it."""
        if masks not in self._masks:
            total = added_mask(self._write, masks)
            limited = above_least(self._write, total)
            self._probe.record(limited, mask_sizes(masks, self._probe))
            self._masks[masks] = total, limited
        return self._masks[masks]

    def _zero_blind_queries(self, result: ir.Value, place: Place) -> ir.Value:
        """Give zeros to the queries for which every score is minus infinity."""
        write = self._write
        highest = write.reduce("ReduceMax", self._sums(place.attention.masks)[0], [1, 3])
        sees = write("Cast", write("Greater", highest, np.float32(-np.inf)), to=ir.DataType.FLOAT)
        factors = write("Unsqueeze", sees, [2])
        zeroed = write("Mul", result, factors)
        sizes = mask_sizes(place.attention.masks, self._probe)
        assert sizes is not None
        self._probe.record(factors, (sizes[0], sizes[2], (1, 1)))
        self._probe.record(zeroed, self._probe.sizes(result))
        return zeroed


def _place(attention: Attention, probe: Probe) -> Place | None:
    key_order = _BY_HEAD if attention.is_operator else _TOKENS_LAST
    query = _split_from(attention.query, _BY_HEAD, probe)
    key = _split_from(attention.key, key_order, probe)
    value = _split_from(attention.value, _BY_HEAD, probe)
    if query is None or key is None or value is None or value.factor != 1:
        return None
    if not (query.heads == key.heads == value.heads and query.batch == key.batch == value.batch):
        return None
    factor = query.factor * key.factor
    if attention.is_operator:
        # An operator with operands of three axes reads the heads where they lie already.
        is_supported = factor == 1 and len(probe.sizes(attention.query) or ()) == 4
    else:
        # onnxruntime takes a scale of 0 for none, and reads a mask's keys as they lie.
        is_supported = attention.scale * factor > 0 and _has_plain_mask(attention, probe)
    result = _merged_into(attention.result, query.heads, probe)
    if result is None or not is_supported:
        return None
    return Place(attention, query, key, value, result, query.heads, factor)


def _has_plain_mask(attention: Attention, probe: Probe) -> bool:
    """Whether the mask, if any, has four axes, of which the last is as long as the keys."""
    if not attention.masks:
        return True
    sizes = mask_sizes(attention.masks, probe)
    keys = (probe.sizes(attention.key) or ())[-1:]
    if sizes is None or sizes[-1:] != keys:
        return False
    return not attention.guards_nan or sizes[1] == (1, 1)


@dataclass(frozen=True)
class _Split:
    """A tensor of [batch, tokens, channels], some of whose channels an operand only rearranges."""

    source: ir.Value
    #: The first of those channels, and the one after the last.
    channels: tuple[int, int]
    batch: tuple[int, int]
    heads: int
    factor: float


def _split_from(operand: ir.Value, order: tuple[int, ...], probe: Probe) -> _Split | None:
    """The earliest tensor from which moves and factors lead to `operand`, in this order of axes."""
    shape = probe.sizes(operand) or ()
    if len(shape) < 3:
        return None
    width = shape[-1 if order == _BY_HEAD else -2]
    moves: list[ir.Value] = []
    factor = 1.0
    source = operand
    found = None
    while (node := source.producer()) is not None:
        # One product may give the queries, keys and values, which are parted after their heads.
        is_part = found is None and is_op(node, "Gather", "Slice", "Split")
        if (scaled := scaled_operand(node, probe)) is not None:
            source = scaled[0]
            factor *= scaled[1]
        elif (is_part or is_op(node, "Transpose", *VIEWS)) and node.inputs[0] is not None:
            moves.insert(0, source)
            source = node.inputs[0]
        else:
            break
        sizes = probe.sizes(source) or ()
        if len(sizes) != 3 or sizes[2][0] != sizes[2][1] or not 0 < width[0] == width[1]:
            continue
        channels, other = (_splits(sizes, moves, width[0], order, probe, run) for run in (0, 1))
        if channels is not None and channels == other:
            heads = (channels[1] - channels[0]) // width[0]
            found = _Split(source, channels, sizes[0], heads, factor)
    return found


def _merged_into(result: ir.Value, heads: int, probe: Probe) -> ir.Value | None:
    """The first tensor after `result` that has its values as [batch, tokens, heads * width]."""
    moves: list[ir.Value] = []
    by_head = probe.sizes(result) or ()
    merged = result
    while (node := only_reader(merged)) is not None and is_op(node, "Transpose", *VIEWS):
        merged = node.outputs[0]
        moves.append(merged)
        sizes = probe.sizes(merged) or ()
        if len(sizes) != 3 or sizes[1:2] != by_head[-2:-1] or sizes[2][0] != heads * by_head[-1][0]:
            continue
        if all(_merges(by_head, moves, sizes, heads, probe, run) for run in (0, 1)):
            return merged
    return None


Sizes = tuple[tuple[int, int], ...]


def _numbered(sizes: Sizes, heads: int, run: int) -> np.ndarray:
    """The place of each value of a [batch, tokens, heads * width] tensor, with the heads apart."""
    batch, tokens, channels = (size[run] for size in sizes)
    places = np.arange(batch * tokens * channels, dtype=np.int32)
    return places.reshape(batch, tokens, heads, channels // heads)


def _moved(array: np.ndarray, moves: list[ir.Value], probe: Probe, run: int) -> np.ndarray | None:
    """What the nodes that give `moves` make of an array in one of the probe's runs."""
    for value in moves:
        node = value.producer()
        sizes = probe.sizes(value)
        if node is None or sizes is None:
            return None
        if is_op(node, "Transpose"):
            array = array.transpose(attribute(node, "perm"))
        elif not is_op(node, *VIEWS):
            if (part := _part(array, node, value, probe, run)) is None:
                return None
            array = part
        shape = [size[run] for size in sizes]
        if array.size != math.prod(shape):
            return None
        array = array.reshape(shape)
    return array


def _part(
    array: np.ndarray, node: ir.Node, result: ir.Value, probe: Probe, run: int
) -> np.ndarray | None:
    """The `result` of a Gather, Slice or Split, if that takes a fixed range along a fixed axis."""
    axes = worked_axes(node, probe) or ()
    if len(axes) != 1:
        return None
    [axis] = axes
    first, second = (probe.sizes(node.inputs[0]) or ())[axis]
    if is_op(node, "Split"):
        parts = [probe.sizes(value) for value in node.outputs]
        ends = np.cumsum([sizes[axis][run] if sizes else 0 for sizes in parts])
        part = np.split(array, ends[:-1], axis)[node.outputs.index(result)]
        return part if first == second and all(parts) else None
    bounds = [array_of(value) for value in node.inputs[1:3]]
    numbers = [int(bound.item()) for bound in bounds if bound is not None and bound.size == 1]
    steps = input_at(node, 4)
    has_steps = steps is not None and probe.number(steps) != 1
    if first != second or len(numbers) < len(bounds) or has_steps:
        return None
    return array.take(numbers if is_op(node, "Gather") else range(first)[slice(*numbers)], axis)


def _splits(
    sizes: Sizes, moves: list[ir.Value], width: int, order: tuple[int, ...], probe: Probe, run: int
) -> tuple[int, int] | None:
    """The range of channels that the moves split into heads, if that is all they do.

    Exporters spell that in many ways, so this tries.
    """
    places = _numbered(sizes, 1, run)[:, :, 0]
    moved = _moved(places, moves, probe, run)
    batch, tokens, channels = places.shape
    if moved is None or not moved.size:
        return None
    heads = moved.size // (batch * tokens * width)
    start = int(moved.flat[0])
    end = start + heads * width
    if not start < end <= channels:
        return None
    wanted = places[..., start:end].reshape(batch, tokens, heads, width).transpose(order)
    # The batch and the heads may share an axis.
    shapes = wanted.shape, (batch * heads, *wanted.shape[2:])
    is_split = moved.shape in shapes and np.array_equal(moved.ravel(), wanted.ravel())
    return (start, end) if is_split else None


def _merges(
    by_head: Sizes, moves: list[ir.Value], sizes: Sizes, heads: int, probe: Probe, run: int
) -> bool:
    """Whether the moves put the heads of a tensor of the sizes `by_head` side by side."""
    places = _numbered(sizes, heads, run)
    start = places.transpose(_BY_HEAD).reshape([size[run] for size in by_head])
    moved = _moved(start, moves, probe, run)
    return moved is not None and np.array_equal(moved.ravel(), places.ravel())


def allow_empty_batches(context: Context) -> None:
    """Have each Attention whose batch may be empty step aside then, since it would refuse that.

    The If takes about a microsecond. It hides the operator from other rules, so this comes last.

    Args:
        context: The run, after `FuseAttention` has acted.
    """
    probe = context.probe()
    excluded = context.excluded()
    operators = [node for node in context.model.graph if is_op(node, "Attention")]
    with context.editing() as editor:
        write = Writer(editor, "attention")
        for attention in find_attentions(operators, probe):
            [node] = attention.nodes
            sizes = probe.sizes(attention.query) or ()
            if len(sizes) == 3 and sizes[0][0] != sizes[0][1] and node.name not in excluded:
                become_copy(node, unless_empty(write, node.inputs, options_of(attention)))
        write.finish()
