"""Compute only the token that a head reads.

The pick of one token moves up through the nodes that keep rows apart, and through the queries of
an Attention. For the other tokens, the last block then computes only keys and values.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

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
    input_at,
    is_op,
)

from ._attention import Attention, find_attentions, options_of
from ._rows import Region, Rows, is_product, picked_token
from ._writing import Writer, become_copy

_PICKS = ("Gather", "Slice", "GatherND")


@dataclass(frozen=True, kw_only=True)
class Tail(Match):
    """The nodes of whose results only one token's row is read, by `pick` in the end."""

    pick: ir.Node
    #: Its place, or a tensor of [batch, 1] that has one for each sample.
    token: int | ir.Value
    rows: Rows
    #: In the graph's order. They keep rows apart, or are one of the `attentions`.
    nodes: list[ir.Node]
    attentions: list[Attention]


class SkipUnreadRows(RewriteRule[Tail]):
    """Run the nodes before the pick of one token on that token alone."""

    name = "skip_unread_rows"
    stage = Stage.FINISH

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[Tail]:
        for pick in filter(_may_pick_a_token, context.model.graph):
            if (token := _token_of(pick, context.probe())) is not None:
                yield _tail(pick, token, context.probe())

    def check(self, context: Context, match: Tail) -> str | None:
        if not any(map(is_product, match.nodes)) or match.rows.leading[1] == (1, 1):
            return "no layer would be spared any work"
        if match.rows.source_of_sizes(match.nodes) is None:
            return "no tensor before the layers is [batch, tokens, width]"
        return None

    def replace(self, context: Context, editor: GraphEditor, match: Tail) -> None:
        rows = match.rows
        write = Writer(editor, "one_token")
        region = Region(write, rows, match.nodes)

        def row_of(value: ir.Value | None) -> ir.Value:
            """The token's row of a tensor, as [batch, width]."""
            assert value is not None
            if value in region.tensors:
                return value
            if rows.is_flat(value):
                width = rows.width(value) or 0
                value = write("Reshape", value, region.by_token(width))
                rows.probe.record(value, (*rows.leading, (width, width)))
            if isinstance(match.token, ir.Value):
                return write("GatherND", value, match.token, batch_dims=1)
            return write("Gather", value, match.token, axis=1)

        region.answer_shape_readers()
        region.rewrite(row_of)
        for attention in match.attentions:
            assert isinstance(match.token, int)
            query = write("Unsqueeze", row_of(attention.query), [1])
            mask = _mask_of_token(write, attention, match.token, rows.probe)
            operands = query, attention.key, attention.value, mask
            result = write("Attention", *operands, **options_of(attention))
            rows.probe.record(query, (rows.leading[0], (1, 1), (0, 0)))
            become_copy(attention.nodes[0], write("Squeeze", result, [1]))
        picked = row_of(match.pick.inputs[0])
        keeps_axis = len(rows.probe.sizes(match.pick.outputs[0]) or ()) == 3
        become_copy(match.pick, write("Unsqueeze", picked, [1]) if keeps_axis else picked)
        region.finish(rows.leading[0])


def _mask_of_token(
    write: Writer, attention: Attention, token: int, probe: Probe
) -> ir.Value | None:
    """The part of the attention's mask that applies to one query."""
    if not attention.masks:
        return None
    mask = attention.masks[0].tensor
    sizes = probe.sizes(mask) or ()
    if sizes[-2] == (1, 1):
        return mask
    row = write("Gather", mask, [token], axis=-2)
    row.type = mask.type
    probe.record(row, (*sizes[:-2], (1, 1), sizes[-1]))
    return row


def _may_pick_a_token(node: ir.Node) -> bool:
    """Whether the node is worth the runs that find the shapes."""
    source = input_at(node, 0)
    producer = None if source is None else source.producer()
    if not is_op(node, *_PICKS) or producer is None or is_op(producer, "Shape"):
        return False
    if source is None or (source.shape is not None and len(source.shape) != 3):
        return False
    first = array_of(node.inputs[1])
    is_only_reader = all(each is node or is_op(each, "Shape") for each in source.consumers())
    return is_only_reader and (is_op(node, "GatherND") or (first is not None and first.size <= 3))


def _token_of(pick: ir.Node, probe: Probe) -> int | ir.Value | None:
    """The place that the node takes from [batch, tokens, width], if it is one for each sample."""
    if not is_op(pick, "GatherND"):
        return picked_token(pick, probe)
    sizes = probe.sizes(pick.inputs[0]) or ()
    places = pick.inputs[1]
    is_one_each = len(sizes) == 3 and probe.sizes(places) == (sizes[0], (1, 1))
    return places if is_one_each and attribute(pick, "batch_dims") == 1 else None


def _tail(pick: ir.Node, token: int | ir.Value, probe: Probe) -> Tail:
    """Go back from the pick, as long as nothing else reads the other rows."""
    assert pick.graph is not None
    rows = Rows(probe, (probe.sizes(pick.inputs[0]) or ())[:2])
    # The inputs of which only the token's row is read.
    narrow_uses = {(pick, 0)}
    nodes: list[ir.Node] = []
    attentions: list[Attention] = []
    for node in reversed(pick.graph):
        uses = [use for value in node.outputs for use in value.uses()]
        uses = [use for use in uses if not is_op(use.node, "Shape")]
        is_output = any(value.is_graph_output() for value in node.outputs)
        if is_output or not uses or not narrow_uses.issuperset(uses):
            continue
        if indices := rows.inputs_of(node):
            nodes.append(node)
            narrow_uses.update((node, index) for index in indices)
        elif isinstance(token, int) and (attention := _with_separate_queries(node, rows)):
            nodes.append(node)
            attentions.append(attention)
            narrow_uses.add((node, 0))
    return Tail(
        kept=[pick], pick=pick, token=token, rows=rows, nodes=nodes[::-1], attentions=attentions
    )


def _with_separate_queries(node: ir.Node, rows: Rows) -> Attention | None:
    """The node's attention, if it is the operator, and a query's place is of no account to it."""
    if not is_op(node, "Attention") or attribute(node, "is_causal"):
        return None
    attention = next(find_attentions([node], rows.probe), None)
    if attention is None or not rows.width(attention.query):
        return None
    keys = (rows.probe.sizes(attention.key) or ())[1:2]
    shapes = (rows.probe.sizes(mask.tensor) or () for mask in attention.masks)
    return attention if all(len(sizes) > 1 and sizes[-1:] == keys for sizes in shapes) else None
