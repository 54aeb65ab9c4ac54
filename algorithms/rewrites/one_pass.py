"""Have a QuantizeLinear divide each row by its scale, in place of a Div before it.

The Div takes about three times as long as the rounding. Where onnxruntime has no quantizer with
blocks, one along the rows' axis does the same on a single thread. That is still faster on up to
three threads.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from nc_onnx.plugin import (
    Array,
    Context,
    GraphEditor,
    Match,
    Probe,
    RewriteRule,
    Stage,
    array_of,
    costs_of,
    has_standard_quantizer,
    is_language_model,
    is_op,
    product,
    sole_consumer,
)

from ._padding import inputs_behind
from ._rows import row_sources
from ._writing import Writer

_BLOCKS_OPSET = 21
# About this many more nodes run. A tensor that must be flattened and restored takes the second.
_MORE_NODES = 1
_MORE_NODES_TO_FLATTEN = 4


class _Rounding(NamedTuple):
    """QuantizeLinear(Div(tensor, peaks), step, zero_point), with one peak for each row."""

    quantizer: ir.Node
    tensor: ir.Value
    peaks: ir.Value
    step: Array
    zero_point: Array


@dataclass(frozen=True, kw_only=True)
class Roundings(Match):
    """All roundings of a model, in order. Those of the same rows share their zero points."""

    roundings: Sequence[_Rounding]
    in_blocks: bool


class RoundInOnePass(RewriteRule[Roundings]):
    """Give the QuantizeLinear of a large tensor a scale and a zero point for each row."""

    name = "round_in_one_pass"
    stage = Stage.FINISH

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[Roundings]:
        model = context.model
        found = list(filter(None, (_rounding(node) for node in model.graph if node in nodes)))
        # A decoder's steps have one row, whatever the samples have.
        if not found or model.opset_imports[""] < _BLOCKS_OPSET or is_language_model(model):
            return
        in_blocks = has_standard_quantizer(model, context.target)
        if paying := [each for each in found if _pays(context, each, in_blocks)]:
            yield Roundings(roundings=paying, in_blocks=in_blocks, count=len(paying))

    def replace(self, context: Context, editor: GraphEditor, match: Roundings) -> None:
        probe = context.probe()
        groups = _groups_of_rows(context.model.graph, probe)
        write = Writer(editor, "rows")
        shared: dict[tuple[ir.Value, int], ir.Value] = {}
        for quantizer, tensor, peaks, step, zero_point in match.roundings:
            sizes = probe.sizes(tensor) or ()
            scales = write("Mul", peaks, step)
            if not match.in_blocks:
                scales = write("Reshape", scales, [-1])
            key = groups.get(tensor, tensor), int(zero_point)
            if key not in shared:
                level = ir.tensor(zero_point[None])
                shared[key] = write("ConstantOfShape", write("Shape", scales), value=level)
            for index, value in enumerate((tensor, scales, shared[key])):
                quantizer.replace_input_with(index, value)
            if match.in_blocks:
                quantizer.domain = ""
                quantizer.attributes["axis"] = ir.AttrInt64("axis", -1)
                quantizer.attributes["block_size"] = ir.AttrInt64("block_size", sizes[-1][0])
                continue
            quantizer.attributes["axis"] = ir.AttrInt64("axis", 0)
            if len(sizes) > 2:
                _round_as_matrix(write, quantizer, tensor)
        write.finish()


def _rounding(quantizer: ir.Node) -> _Rounding | None:
    if quantizer.op_type != "QuantizeLinear" or len(quantizer.inputs) != 3:
        return None
    divided = quantizer.inputs[0]
    division = None if divided is None or sole_consumer(divided) is None else divided.producer()
    if division is None or not is_op(division, "Div"):
        return None
    tensor, peaks = division.inputs
    step, zero_point = map(array_of, quantizer.inputs[1:])
    if tensor is None or peaks is None or step is None or zero_point is None or zero_point.ndim:
        return None
    uses = quantizer.outputs[0].uses()
    is_for_rows = all(
        node.op_type == "MatMulIntegerToFloat" and node.inputs[2] is peaks and index == 0
        for node, index in uses
    )
    is_found_here = is_op(peaks.producer(), "Max", "ReduceMax")
    if not uses or not is_for_rows or not is_found_here:
        return None
    return _Rounding(quantizer, tensor, peaks, np.asarray(step), np.asarray(zero_point))


def _pays(context: Context, rounding: _Rounding, in_blocks: bool) -> bool:
    """Whether the division takes longer than the nodes that come in its place."""
    sizes = context.probe().sizes(rounding.tensor) or ()
    if len(sizes) < 2:
        return False
    costs = costs_of(context.target)
    nodes = _MORE_NODES if in_blocks or len(sizes) == 2 else _MORE_NODES_TO_FLATTEN
    return min(product(sizes)) * costs["float_elementwise"] > nodes * costs["float_call"]


def _groups_of_rows(graph: ir.Graph, probe: Probe) -> dict[ir.Value, ir.Value]:
    """For each tensor, one that stands for all which have the same rows.

    Equal sizes in the probe's runs may be chance, so row-wise nodes must link the tensors too.
    The probe resizes all inputs alike, so it cannot tell whether one is broadcast over another.
    """
    behind = inputs_behind(graph, with_shapes=True)
    groups: dict[ir.Value, list[ir.Value]] = {}
    for node in graph:
        for source in row_sources(node, probe):
            if behind[source] != behind[node.outputs[0]]:
                continue
            pair = (groups.setdefault(value, [value]) for value in (source, node.outputs[0]))
            smaller, larger = sorted(pair, key=len)
            if smaller is not larger:
                larger.extend(smaller)
                groups.update(dict.fromkeys(smaller, larger))
    return {value: group[0] for value, group in groups.items()}


def _round_as_matrix(write: Writer, quantizer: ir.Node, tensor: ir.Value) -> None:
    """Flatten the quantizer's input, and give its readers the levels in the shape they had."""
    levels = quantizer.outputs[0]
    readers = levels.consumers()
    levels.shape = None
    quantizer.replace_input_with(0, write("Flatten", tensor, axis=-1))
    restored = write("Reshape", levels, write("Shape", tensor), allowzero=1)
    for reader in readers:
        reader.replace_input_with(0, restored)
