"""Divide a model's outputs into the parts that are judged, each with its readings."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.values import name_of
from nc_onnx.interface.signature import Signature
from nc_onnx.measure.batch_axis import batch_axis, batch_first, rows_per_sample
from nc_onnx.measure.criteria import Criteria
from nc_onnx.measure.declarations import Declaration
from nc_onnx.measure.origins import origins_of
from nc_onnx.measure.readings import (
    ASSUMED,
    STATED,
    Reading,
    StatedKind,
    declaration_for,
    readings_of,
    stated_readings,
)
from nc_onnx.measure.rules import Claim, Output, OutputRule, output_rules, rule_for
from nc_onnx.measure.rules.detections import Detections, channel_axis
from nc_onnx.measure.rules.numbers import State
from nc_onnx.measure.rules.rare import is_quiet
from nc_onnx.measure.rules.sets import Items
from nc_onnx.numerics.grid import Array

#: One batch's inputs, or its outputs, by name.
Tensors = Mapping[str, Any]
#: Some batches, each with the float model's outputs.
Examples = Sequence[tuple[Tensors, Tensors]]
#: The axis, start and end of a run of channels.
_Cut = tuple[int, int, int]
#: From a batch's outputs to one tensor, or None if they do not hold it.
_Take = Callable[[Tensors], Array | None]

_MOST_CUTS = 8
_FEWEST_ROWS_TO_BE_RARE = 64


@dataclass(frozen=True)
class Part:
    """An output, some of its channels, or several outputs that belong together."""

    label: str
    #: The likeliest first.
    readings: Sequence[Reading]
    #: From a batch's outputs to the tensor that the rules take, or None if they do not hold it.
    take: _Take

    @property
    def rule(self) -> OutputRule:
        """The rule of the likeliest reading."""
        return self.readings[0].rule


def tensor_of(output: Any) -> Array | None:
    """Return an output as one array. A sequence's items are laid end to end."""
    if not isinstance(output, list):
        return None if output is None else np.atleast_1d(output)
    items = [tensor.reshape(-1) for item in output if (tensor := tensor_of(item)) is not None]
    return np.concatenate(items or [np.empty(0)])[None]


def find_parts(
    values: Sequence[ir.Value],
    examples: Examples,
    signature: Signature,
    criteria: Criteria,
    *,
    selected: Collection[ir.Value],
    states: Collection[str],
) -> list[Part]:
    """Return the parts that the outputs are judged in.

    Args:
        values: The outputs to judge.
        examples: Some batches, each with the float model's outputs.
        signature: The model's inputs.
        criteria: The stated kinds, the declarations and the tolerance.
        selected: The tensors that list items which the graph picked by their scores.
        states: The outputs that may be state, which only the model itself reads.
    """
    outputs = {}
    takes: dict[str, _Take] = {}
    for value in values:
        name = name_of(value)
        feeds, tensors = _examples_of(name, examples)
        if not tensors:
            continue
        stated = StatedKind.parse(criteria.kinds[name]) if name in criteria.kinds else None
        is_list = stated.kind == Items.kind if stated else value in selected
        output = Output(value, origins_of(value), tensors, feeds, signature, criteria.tolerance)
        axis = 0 if is_list else batch_axis(output)
        arrange = partial(batch_first, axis, rows_per_sample(output))
        takes[name] = partial(_take, name, arrange)
        tensors = list(map(arrange, tensors))
        output = replace(output, examples=tensors, batch_axis=axis, is_selected=value in selected)
        outputs[name] = stated.applied_to(output) if stated else output

    joint = list(_claimed(outputs, takes, examples, criteria.declarations))
    parts = []
    for name, output in outputs.items():
        if output.kind:
            parts.append(Part(name, stated_readings(output), takes[name]))
        elif output.examples[0].size:
            state = [Reading(State(output), ASSUMED)] if name in states else []
            for part in _divided(output, takes[name], criteria.declarations):
                parts.append(replace(part, readings=[*part.readings, *state]))
    return [*parts, *joint]


def _examples_of(name: str, examples: Examples) -> tuple[list[Tensors], list[Array]]:
    """Return the batches that show best what an output is, and the output for each."""
    found = [
        (feed, tensor) for feed, run in examples if (tensor := tensor_of(run[name])) is not None
    ]
    alike = [(feed, t) for feed, t in found if t.size and t.ndim == found[0][1].ndim]
    clean = [(feed, t) for feed, t in alike if t.dtype.kind != "f" or not np.isnan(t.max())]
    best = clean or alike or found
    return [feed for feed, _ in best], [tensor for _, tensor in best]


def _claimed(
    outputs: dict[str, Output],
    takes: Mapping[str, _Take],
    examples: Examples,
    declarations: Sequence[Declaration],
) -> Iterator[Part]:
    """Yield the parts that rules make of several outputs, and remove those from `outputs`."""
    for rule in reversed(list(output_rules.values())):
        bases = {name: STATED for name, output in outputs.items() if output.kind}
        offered = {n: output for n, output in outputs.items() if output.kind in (None, rule.kind)}
        for name, output in offered.items():
            declared = declaration_for(output, declarations)
            if declared and declared.kind == rule.kind and not output.kind:
                offered[name] = replace(output, kind=rule.kind)
                bases[name] = f"from {declared.source}"
        while offered and (answer := rule.claim(list(offered.values()))):
            claim = Claim(*answer)  # A plugin may give a plain pair.
            names = [name_of(output.value) for output in claim.outputs]
            for name in names:
                del offered[name]
                del outputs[name]
            take = partial(_take_joined, [takes[name] for name in names], claim)
            found = [(feed, joined) for feed, run in examples if (joined := take(run)) is not None]
            if found:
                feeds, tensors = map(list, zip(*found, strict=True))
                joined_rule = rule(replace(claim.outputs[0], examples=tensors, feeds=feeds))
                basis = next((bases[name] for name in names if name in bases), ASSUMED)
                yield Part(", ".join(names), [Reading(joined_rule, basis)], take)


def _take_joined(takes: Sequence[_Take], claim: Claim, run: Tensors) -> Array | None:
    tensors = [tensor for take in takes if (tensor := take(run)) is not None]
    return claim.join(tensors) if len(tensors) == len(takes) else None


def _take(name: str, arrange: Callable[[Array], Array], run: Tensors) -> Array | None:
    tensor = tensor_of(run[name])
    return None if tensor is None else arrange(tensor)


def _take_cut(take: _Take, cut: _Cut, run: Tensors) -> Array | None:
    tensor = take(run)
    return None if tensor is None else _cut(tensor, *cut)


def _cut(tensor: Array, axis: int, start: int, end: int) -> Array:
    if tensor.ndim < 2:  # It is not what the float model gave, and is judged so.
        return tensor
    return tensor[:, start:end] if axis == 1 else tensor[..., start:end]


def _divided(output: Output, whole: _Take, declarations: Sequence[Declaration]) -> Iterator[Part]:
    name = name_of(output.value)
    is_plain = output.is_float and output.ndim > 1 and rule_for(output).kind == "numbers"
    cuts = _cuts(output, declarations) if is_plain else []
    if not cuts:
        yield Part(name, readings_of(output, declarations), whole)
    for axis, start, end in cuts:
        piece = replace(output, examples=[_cut(t, axis, start, end) for t in output.examples])
        label = f"{name}[{':' if axis == 1 else '...'}, {start}:{end}]"
        take = partial(_take_cut, whole, (axis, start, end))
        # What is declared speaks of the leading channels.
        yield Part(label, readings_of(piece, () if start else declarations), take)


def _cuts(output: Output, declarations: Sequence[Declaration]) -> list[_Cut]:
    """Return the runs of channels that are of different kinds, if the output has several.

    A detector's boxes and scores may come before further channels, such as key points. Scores of
    rare events may lie beside any other values.
    """
    axis = channel_axis(output.shape)
    channels = output.shape[axis]
    declared = [each.width for each in declarations if each.kind == Detections.kind]
    is_declared = bool(declared) and output.ndim == 3 and axis == 1
    if width := declared[0] if is_declared else Detections.width(output):
        return [(axis, 0, width), (axis, width, channels)] if width < channels else []
    if not output.origins & {"Sigmoid", "Softmax"} or not output.is_fixed(axis):
        return []
    rows = output.rows(axis)
    if len(rows) < _FEWEST_ROWS_TO_BE_RARE:
        return []
    are_rare = [is_quiet(column) for column in rows.T]
    edges = [0, *(np.flatnonzero(np.diff(are_rare)) + 1).tolist(), channels]
    return [(axis, *run) for run in pairwise(edges)] if 2 < len(edges) <= _MOST_CUTS + 1 else []
