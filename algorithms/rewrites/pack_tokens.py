"""Leave a batch's padding out: pack its real tokens into one matrix for the row-wise layers.

Which tokens are real is read off the attentions' own masks at run time, so left padding, holes and
rows of nothing but padding all give the results that they gave before. An attention runs on
sequences of one length at a time, without a mask, whenever its mask only hides the padding.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache, partial, reduce

import numpy as np
import onnx_ir as ir

from nc_onnx import BaseConfig
from nc_onnx.plugin import (
    MASK_LEVEL,
    Context,
    GraphEditor,
    Match,
    RewriteRule,
    Stage,
    apply_rules,
    constants,
    costs_of,
    product,
)

from ._attention import (
    Attention,
    Mask,
    added_mask,
    find_attentions,
    for_every_query,
    mask_sizes,
    may_be_attention,
    options_of,
    unless_empty,
)
from ._padding import PaddingFlow, inputs_behind
from ._rows import Region, is_product
from ._writing import Writer, become_copy, hand_over

# A key is hidden if its mask is this much lower than another's. No scores differ by as much.
_HIDING_GAP = np.float32(-MASK_LEVEL / 2)
# About this many nodes run once to find the real tokens, and this many more for each attention.
_NODES_ONCE = 40
_NODES_PER_ATTENTION = 8


@dataclass(frozen=True, kw_only=True)
class Padded(Match):
    """The layers that a padded batch goes through. The `kept` nodes are their attentions."""

    flow: PaddingFlow


class PackTokens(RewriteRule[Padded]):
    """Run the row-wise nodes on the real tokens alone, and unpack for any other node.

    Args:
        is_stated: Whether the user says that nothing reads the outputs' padded positions.
    """

    name = "pack_tokens"
    stage = Stage.FINISH

    def __init__(self, is_stated: bool = False) -> None:
        self._is_stated = is_stated

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[Padded]:
        graph = context.model.graph
        candidates = [node for node in graph if may_be_attention(node)]
        if not candidates:
            return
        attentions = list(find_attentions(candidates, context.probe()))
        behind = inputs_behind(graph)
        masked = [each for each in attentions if any(behind[mask.tensor] for mask in each.masks)]
        if masked:
            flow = PaddingFlow(graph, context.probe(), attentions, masked[0])
            yield Padded(kept=[each.nodes[-1] for each in masked], flow=flow)

    def check(self, context: Context, match: Padded) -> str | None:
        flow = match.flow
        if flow.obstacle or flow.rows.source_of_sizes(flow.packed) is None:
            return flow.obstacle or "no tensor before the layers is [batch, tokens, width]"
        if self._is_stated:
            return None
        if not _pays(context, match):
            return "the model is too small to gain by it"
        if shown := [value for value in flow.shown if not _declared_pooling(context, value)]:
            return f"the output {shown[0].name!r} shows the padded positions"
        return None

    def replace(self, context: Context, editor: GraphEditor, match: Padded) -> None:
        flow = match.flow
        if any(_declared_pooling(context, value) == "first" for value in flow.shown):
            flow.tokens.add(0)
        if flow.shown:
            names = ", ".join(repr(value.name) for value in flow.shown)
            context.notes.append(f"The padded positions of {names} are not computed.")
        _Packing(Writer(editor, "packed"), flow).rewrite()


def _declared_pooling(context: Context, output: ir.Value) -> str | None:
    """How the model's folder says that an output's tokens become one vector, with the mask."""
    shape = tuple(size for size, _ in context.probe().sizes(output) or ())
    declared = context.settings.criteria.declarations
    return next((each.pooling for each in declared if each.fits(shape) and each.pooling), None)


def _pays(context: Context, match: Padded) -> bool:
    """Whether packing costs a batch without padding no more than a few tokens do."""
    costs = costs_of(context.target)
    rows = match.flow.rows
    layers = filter(is_product, match.flow.packed)
    weights = sum((rows.width(x.inputs[0]) or 0) * (rows.width(x.outputs[0]) or 0) for x in layers)
    nodes = _NODES_ONCE + _NODES_PER_ATTENTION * len(match.kept)
    allowed = constants.PACKING_COST_IN_TOKENS * weights * costs["static_product"]
    return nodes * costs["float_call"] <= allowed


class _Packing:
    """Writes the nodes that find the real tokens, and moves the layers onto them."""

    def __init__(self, write: Writer, flow: PaddingFlow) -> None:
        self._write = write
        self._flow = flow
        self._rows = flow.rows
        self._region = Region(write, flow.rows, flow.packed)
        self._sums = {masks: added_mask(write, masks) for masks in flow.masks}
        #: For each mask, the highest value that it adds to each key's scores: [batch, tokens].
        self._highest = {
            masks: write.reduce("ReduceMax", total, [1, 2]) for masks, total in self._sums.items()
        }
        either = partial(write, "Or")
        visible = reduce(either, map(self._visible, self._highest.values()))
        by_query = [masks for masks in flow.masks if self._varies_by_query(masks)]
        blind = [self._has_blind_query(masks, visible) for masks in by_query]
        self._is_real = reduce(either, blind, visible)
        ones = write("Cast", self._is_real, to=ir.DataType.INT64)
        flat = write("Reshape", ones, [-1])
        self._ones = ones
        #: Where each packed row lies in the flattened batch.
        self._sources = write("Reshape", write("NonZero", flat), [-1])
        counts = write("Reshape", write("CumSum", flat, 0), self._region.leading)
        #: For each position, the number of its packed row from 1 on, or 0 if it is padding.
        self._places = write("Mul", counts, ones)
        self._has_no_padding = write("Equal", write("Size", self._sources), write("Size", flat))
        self._conditions = cache(self._ways_to_attend)

    def rewrite(self) -> None:
        write = self._write
        region = self._region
        region.answer_shape_readers()
        for reader, axis in self._flow.shape_readers.items():
            region.answer(reader, self._shape_with_tokens(reader.inputs[0], axis))
        inside = set(self._flow.packed)
        outside = {value: set(value.consumers()) - inside for value in region.tensors}
        region.rewrite(self._packed)
        for attention in self._flow.by_sequence:
            become_copy(attention.nodes[0], self._attended(attention))
        for value, readers in outside.items():
            if readers or value.is_graph_output():
                unpacked = self._unpacked(write, value)
                if self._rows.is_flat(value):
                    unpacked = write("Flatten", unpacked, axis=2)
                hand_over(value, unpacked, readers)
        region.finish(product(self._rows.leading))

    def _shape_with_tokens(self, value: ir.Value | None, axis: int) -> ir.Value:
        """The shape of a tensor with the batch first, the tokens at `axis`, and fixed sizes."""
        fixed = [size for size, _ in self._rows.probe.sizes(value) or ()]
        places = [{0: 0, axis: 1}.get(index, index + 2) for index in range(len(fixed))]
        known = self._write("Concat", self._region.leading, fixed, axis=0)
        return self._write("Gather", known, places)

    def _visible(self, highest: ir.Value) -> ir.Value:
        """The keys that a mask leaves visible, as [batch, tokens].

        Every key of a sequence counts if all are hidden, or if a hidden token is read: a query
        that sees nothing gets the mean of all values.
        """
        write = self._write
        levels = [write.reduce("ReduceMax", highest, [1], keepdims=1)]
        levels += [write("Gather", highest, [token], axis=1) for token in sorted(self._flow.tokens)]
        for tensor, axis, is_inverted in self._flow.weightings:
            chosen = write("Cast", tensor, to=ir.DataType.BOOL)
            chosen = write("Not", chosen) if is_inverted else chosen
            counts = write.reduce("ReduceMax", write("Cast", chosen, to=ir.DataType.FLOAT), [axis])
            is_read = write("Cast", counts, to=ir.DataType.BOOL)
            of_read = write("Where", is_read, highest, levels[0])
            levels.append(write.reduce("ReduceMin", of_read, [1], keepdims=1))
        level = levels[0] if len(levels) == 1 else write("Min", *levels)
        return write("Not", write("Less", highest, write("Sub", level, _HIDING_GAP)))

    def _varies_by_query(self, masks: tuple[Mask, ...]) -> bool:
        return (mask_sizes(masks, self._rows.probe) or ())[2:3] != ((1, 1),)

    def _has_blind_query(self, masks: tuple[Mask, ...], visible: ir.Value) -> ir.Value:
        """Whether a query whose result is read sees no key, for each sequence, as [batch, 1].

        Such a query gets the mean of hidden values, so none of these may be left out.
        """
        write = self._write
        top = write.reduce("ReduceMax", self._highest[masks], [1], keepdims=1)
        best = write.reduce("ReduceMin", write.reduce("ReduceMax", self._sums[masks], [3]), [1])
        if not self._flow.masks[masks]:
            best = write("Where", visible, best, top)
        worst = write.reduce("ReduceMin", best, [1], keepdims=1)
        return write("Less", worst, write("Sub", top, _HIDING_GAP))

    def _packed(self, value: ir.Value) -> ir.Value:
        matrix = value if self._rows.is_flat(value) else self._write("Flatten", value, axis=2)
        return self._write("Gather", matrix, self._sources)

    def _unpacked(self, write: Writer, matrix: ir.Value) -> ir.Value:
        """The rows as [batch, tokens, width], with zeros at the padded positions."""
        return write("Gather", write("Pad", matrix, [1, 0, 0, 0]), self._places)

    def _ways_to_attend(self, masks: tuple[Mask, ...]) -> tuple[ir.Value, ir.Value]:
        """Whether the batch needs no mask at all, and whether each sequence alone needs none."""
        write = self._write
        lowest = write.reduce("ReduceMin", self._sums[masks], [1, 2])
        largest = write("Max", self._highest[masks], write("Neg", lowest))
        on_real = write("Where", self._is_real, largest, np.float32(0))
        only_hides = write("Equal", write.reduce("ReduceMax", on_real, [0, 1]), np.float32(0))
        return write("And", only_hides, self._has_no_padding), only_hides

    def _attended(self, attention: Attention) -> ir.Value:
        """Write the attention of packed operands, which chooses its way at run time."""
        operands = attention.query, attention.key, attention.value
        options = options_of(attention)
        shapes = [self._region.by_token(self._rows.width(value)) for value in operands]
        # With Flatten, onnx would infer a width of 0, and onnxruntime would warn on every run.
        as_matrix = [-1, self._rows.width(attention.result) or 0]

        def with_width(write: Writer, values: ir.Value) -> ir.Value:
            """Without the values' width, onnx would take the result's to be 0."""
            return write("Reshape", values, [0, 0, self._rows.width(attention.value) or 0])

        def all_at_once(write: Writer) -> ir.Value:
            inputs = [write("Reshape", *pair) for pair in zip(operands, shapes, strict=True)]
            inputs[2] = with_width(write, inputs[2])
            return write("Attention", *inputs, **options)

        def by_sequence(write: Writer) -> ir.Value:
            starts, ends, lengths = self._runs_of_one_length(write)
            widths = [self._rows.width(value) or 0 for value in operands]
            by_run = {
                width: write("Add", write("Pad", lengths, [0, 1, 0, 1]), [-1, 0, width])
                for width in widths
            }

            def attend(body: Writer, index: ir.Value) -> ir.Value:
                bounds = body("Gather", starts, index), body("Gather", ends, index)
                shape = {width: body("Gather", each, index) for width, each in by_run.items()}
                inputs = [
                    body("Reshape", body("Slice", value, *bounds, [0]), shape[width])
                    for value, width in zip(operands, widths, strict=True)
                ]
                inputs[2] = with_width(body, inputs[2])
                return body("Reshape", body("Attention", *inputs, **options), as_matrix)

            results = write.collect(write("Size", lengths), attend)
            return write("ConcatFromSequence", results, axis=0)

        def with_mask(write: Writer) -> ir.Value:
            inputs = [self._unpacked(write, value) for value in operands]
            mask = for_every_query(write, attention.masks[0].tensor, inputs[0], self._rows.probe)
            result = unless_empty(write, [*inputs, mask], options)
            return write("Gather", write("Reshape", result, as_matrix), self._sources)

        is_whole, only_hides = self._conditions(attention.masks)
        result = self._write.branch(
            is_whole, all_at_once, lambda write: write.branch(only_hides, by_sequence, with_mask)
        )
        # At the end of a branch, the Reshape would copy the result.
        return self._write("Reshape", result, as_matrix)

    def _runs_of_one_length(self, write: Writer) -> tuple[ir.Value, ir.Value, ir.Value]:
        """Group neighbouring sequences of equal length, of which a sorted batch has only a few.

        Returns:
            Each group's first packed row, the row after its last, and its length, as [groups, 1].
        """
        lengths = write.reduce("ReduceSum", self._ones, [1])
        # No sequence is empty, so the last one differs from the 0 after it.
        following = write("Slice", write("Pad", lengths, [0, 1]), [1], [np.iinfo(np.int64).max])
        lasts = write("Transpose", write("NonZero", write("Sub", lengths, following)))
        ends = write("Gather", write("CumSum", lengths, 0), lasts)
        starts = write("Slice", write("Pad", ends, [1, 0, 0, 0]), [0], [-1])
        return starts, ends, write("Gather", lengths, lasts)


def account_for_padding(
    context: Context, config: BaseConfig, is_stated: bool, finish: Callable[[Context], None]
) -> None:
    """Say why the padding was not left out, if the user asked for that or could.

    Args:
        context: The run, right after `PackTokens` has not acted.
        config: Selects the nodes that may be rewritten.
        is_stated: Whether the user has said that nothing reads the outputs' padded positions.
        finish: Applies the rules that come after `PackTokens`.
    """
    rule = PackTokens(is_stated=True)
    match = next(rule.find(context, ()), None)
    reason = "no attention of the usual form, softmax(Q K + mask) V, has a mask from an input"
    if match is not None:
        reason = rule.check(context, match) or "a config excludes one of the attentions"
    if is_stated:
        context.warnings.append(f"skip_padding could not be followed: {reason}.")
    elif match is not None and _pays(context, match) and rule.matches(context, config):
        names = " and ".join(repr(value.name) for value in match.flow.shown[:2])
        # The rules that follow write nodes through which the padding cannot be followed.
        unfinished = context.model.clone()

        def pack(other: Context) -> None:
            other.model = unfinished.clone()
            apply_rules(other, config, [rule])
            finish(other)

        context.offer(
            f"If nothing reads the padded positions of {names}, as with a masked mean, set "
            "skip_padding (--skip-padding) to leave them out",
            pack,
        )
