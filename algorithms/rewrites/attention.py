"""Write an attention as ONNX's Attention operator, which reads the heads where they lie.

Four Transposes go, and the passes that scale and mask the scores.
"""

from __future__ import annotations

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
    attribute,
    can_raise_opset,
    is_op,
    raise_opset,
)

from ._attention import (
    HIDDEN,
    VIEWS,
    Attention,
    Mask,
    added_mask,
    find_attentions,
    for_every_query,
    mask_sizes,
    may_be_attention,
    only_reader,
    options_of,
    scaled_operand,
)
from ._rows import is_product
from ._writing import Writer, become_copy

_OPSET = 23
# The orders of [batch, tokens, heads, width] in which the two products read their operands.
_BY_HEAD = (0, 2, 1, 3)
_TOKENS_LAST = (0, 2, 3, 1)


@dataclass(frozen=True)
class Place:
    """An attention, with its operands and its result as [batch, tokens, heads * width]."""

    attention: Attention
    query: ir.Value
    key: ir.Value
    value: ir.Value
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
        inputs = place.query, place.key, self._of_known_width(place.value)
        options = {"q_num_heads": place.heads, "kv_num_heads": place.heads}
        if attention.is_operator:
            given = options_of(attention)
            result = write("Attention", *inputs, *attention.nodes[0].inputs[3:4], **given | options)
        else:
            mask = None
            if attention.masks:
                limited = self._sums(attention.masks)[1]
                mask = for_every_query(write, limited, place.query, self._probe)
            scale = attention.scale * place.factor
            result = write("Attention", *inputs, mask, scale=scale, **options)
        self._probe.record(result, self._probe.sizes(place.result))
        if attention.guards_nan and attention.masks:
            result = self._zero_blind_queries(result, place)
        merge = place.result.producer()
        assert merge is not None
        become_copy(merge, result)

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
        """The masks' sum as it is, and no lower than HIDDEN."""
        if masks not in self._masks:
            total = added_mask(self._write, masks)
            limited = self._write("Max", total, HIDDEN)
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
        is_supported = factor == 1
    else:
        # onnxruntime takes a scale of 0 for none, and reads a mask's keys as they lie.
        is_supported = attention.scale * factor > 0 and _has_plain_mask(attention, probe)
    result = _merged_into(attention.result, query.heads, probe)
    if result is None or not is_supported:
        return None
    return Place(attention, query.source, key.source, value.source, result, query.heads, factor)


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
    """A tensor of [batch, tokens, heads * width] that an operand is only a rearrangement of."""

    source: ir.Value
    batch: tuple[int, int]
    heads: int
    factor: float


def _split_from(operand: ir.Value, order: tuple[int, ...], probe: Probe) -> _Split | None:
    """The earliest tensor from which moves and factors lead to `operand`, in this order of axes."""
    width = (probe.sizes(operand) or ((0, 0),) * 2)[-1 if order == _BY_HEAD else -2]
    moves: list[ir.Node] = []
    factor = 1.0
    source = operand
    found = None
    while (node := source.producer()) is not None:
        if (scaled := scaled_operand(node, probe)) is not None:
            source = scaled[0]
            factor *= scaled[1]
        elif is_op(node, "Transpose", *VIEWS) and node.inputs[0] is not None:
            source = node.inputs[0]
            moves.insert(0, node)
        else:
            break
        sizes = probe.sizes(source) or ()
        if len(sizes) != 3 or sizes[2][0] != sizes[2][1] or not 0 < width[0] == width[1]:
            continue
        heads, rest = divmod(sizes[2][0], width[0])
        if not rest and all(_splits(sizes, moves, heads, order, probe, run) for run in (0, 1)):
            found = _Split(source, sizes[0], heads, factor)
    return found


def _merged_into(result: ir.Value, heads: int, probe: Probe) -> ir.Value | None:
    """The first tensor after `result` that has its values as [batch, tokens, heads * width]."""
    moves: list[ir.Node] = []
    by_head = probe.sizes(result) or ()
    merged = result
    while (node := only_reader(merged)) is not None and is_op(node, "Transpose", *VIEWS):
        moves.append(node)
        merged = node.outputs[0]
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


def _moved(array: np.ndarray, moves: list[ir.Node], probe: Probe, run: int) -> np.ndarray | None:
    """What Transposes and Reshapes make of an array in one of the probe's runs."""
    for node in moves:
        sizes = probe.sizes(node.outputs[0])
        if sizes is None:
            return None
        if is_op(node, "Transpose"):
            array = array.transpose(attribute(node, "perm"))
        array = array.reshape([size[run] for size in sizes])
    return array


def _splits(
    sizes: Sizes, moves: list[ir.Node], heads: int, order: tuple[int, ...], probe: Probe, run: int
) -> bool:
    """Whether the moves split the heads off. Exporters spell that in many ways, so this tries."""
    places = _numbered(sizes, heads, run)
    moved = _moved(places.reshape([size[run] for size in sizes]), moves, probe, run)
    wanted = places.transpose(order)
    # The batch and the heads may share an axis.
    shapes = wanted.shape, (len(wanted) * heads, *wanted.shape[2:])
    return (
        moved is not None
        and moved.shape in shapes
        and bool((moved.ravel() == wanted.ravel()).all())
    )


def _merges(
    by_head: Sizes, moves: list[ir.Node], sizes: Sizes, heads: int, probe: Probe, run: int
) -> bool:
    """Whether the moves put the heads of a tensor of the sizes `by_head` side by side."""
    places = _numbered(sizes, heads, run)
    start = places.transpose(_BY_HEAD).reshape([size[run] for size in by_head])
    moved = _moved(start, moves, probe, run)
    return moved is not None and np.array_equal(moved.ravel(), places.ravel())
