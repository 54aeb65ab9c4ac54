"""Divide a model's outputs into the parts that one rule each can judge."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import ConfigError
from nc_onnx.graph.values import attribute, direct_source, is_op, name_of
from nc_onnx.interface.signature import Signature
from nc_onnx.measure.closeness import without_fills
from nc_onnx.measure.origins import origins_of
from nc_onnx.measure.rules import Output, OutputRule, output_rules, rule_for
from nc_onnx.measure.rules.numbers import Numbers
from nc_onnx.measure.rules.rare import Detections, channel_axis, is_quiet, is_unit
from nc_onnx.measure.rules.sets import WIDEST_RECORD, Items
from nc_onnx.numerics.grid import Array

#: One batch's inputs, or its outputs, by name.
Tensors = Mapping[str, Any]

_MOST_PARTS = 8
_FEWEST_ROWS = 8
_FEWEST_ROWS_TO_BE_RARE = 64
#: Channels have different units if nothing lies between sizes this many decades apart.
_DECADES_APART = 1.0
#: A few columns of numbers need no such gap, if their sizes span this many decades.
_DECADES_SPANNED = 1.5


@dataclass(frozen=True)
class Part:
    label: str
    rule: OutputRule
    #: From a batch's outputs to the tensor that the rule takes, or None if they do not hold it.
    take: Callable[[Tensors], Array | None]


def tensor_of(output: Any) -> Array | None:
    """An output as one array. A sequence's items are laid end to end."""
    if isinstance(output, list):
        items = [tensor_of(item) for item in output]
        return np.concatenate([i.reshape(-1) for i in items if i is not None] or [np.empty(0)])[
            None
        ]
    return None if output is None else np.atleast_1d(output)


def samples_in(feed: Tensors, signature: Signature) -> int:
    """How many samples a batch holds."""
    lead = signature.lead
    shape = getattr(feed.get(lead.name), "shape", ()) if lead else ()
    return max(1, shape[lead.batch_axis]) if lead and len(shape) > 1 else 1


def find_parts(
    values: Sequence[ir.Value],
    selected: set[ir.Value],
    examples: Sequence[tuple[Tensors, Tensors]],
    signature: Signature,
    kinds: Mapping[str, str],
) -> list[Part]:
    """`examples` pairs some feeds with the float model's outputs. `kinds` are the stated ones."""
    parts = []
    lists = []
    for value in values:
        name = name_of(value)
        stated = output_rules[output_rules.find(kinds[name])] if name in kinds else None
        found = [(feed, t) for feed, run in examples if (t := tensor_of(run[name])) is not None]
        if not found:
            continue
        found = [(feed, t) for feed, t in found if t.size and t.ndim == found[0][1].ndim] or found
        feeds, tensors = map(list, zip(*found, strict=True))
        output = Output(value, origins_of(value), tensors, feeds, signature, bool(stated))
        is_list = value in selected and tensors[0].dtype.kind in "fiu"
        if stated is Items or (is_list and not stated):
            lists.append(output)
        elif stated:
            parts.append(Part(name, _stated(stated, output), partial(_take, name, None)))
        elif tensors[0].size:
            parts.extend(_divided(output))
    return [*parts, *_sets(lists, examples)]


def _stated(rule: type[OutputRule], output: Output) -> OutputRule:
    tensor = output.examples[0]
    try:
        if tensor.dtype.kind not in "fiub" and rule.kind != "labels":
            raise TypeError("it holds no numbers")
        if tensor.ndim < 2 and rule.kind in ("embedding", "tokens", "ctc"):
            raise TypeError("that takes a vector for each sample")
        if rule is Detections and (tensor.ndim < 3 or tensor.shape[channel_axis(tensor.shape)] < 5):
            raise TypeError("that takes a box and at least one score for each anchor")
        return rule(output)
    except (ValueError, TypeError, IndexError) as error:
        raise ConfigError(
            f"Output {name_of(output.value)!r}, of shape {list(tensor.shape)}, cannot be judged as "
            f"{rule.kind!r}: {error}. State another kind, or none."
        ) from error


def _take(name: str, cut: tuple[int, int, int] | None, run: Tensors) -> Array | None:
    tensor = tensor_of(run[name])
    return tensor if tensor is None or cut is None else _cut(tensor, *cut)


def _cut(tensor: Array, axis: int, start: int, end: int) -> Array:
    if tensor.ndim < 2:  # not what the float model gave, and judged so
        return tensor
    return tensor[:, start:end] if axis == 1 else tensor[..., start:end]


def _divided(output: Output) -> Iterator[Part]:
    name = name_of(output.value)
    rule = rule_for(output)
    cuts = _cuts(output) if rule.is_divisible and output.is_float and output.ndim > 1 else []
    if not cuts:
        yield Part(name, rule(output), partial(_take, name, None))
    for cut in cuts:
        piece = replace(output, examples=[_cut(tensor, *cut) for tensor in output.examples])
        label = f"{name}[{':' if cut[0] == 1 else '...'}, {cut[1]}:{cut[2]}]"
        yield Part(label, rule_for(piece)(piece), partial(_take, name, cut))


def _cuts(output: Output) -> list[tuple[int, int, int]]:
    """The axis, start and end of each run of channels with one unit, if there are several."""
    shape = output.examples[0].shape
    axes = [channel_axis(shape), -channel_axis(shape)][: 1 + (len(shape) > 2)]
    if width := Detections.width(output):
        return [(axes[0], 0, width), (axes[0], width, shape[axes[0]])]
    for axis in axes:
        if any(tensor.shape[axis] != shape[axis] for tensor in output.examples):
            continue
        for units in _units(without_fills(output.rows(axis).astype(np.float64))[0], output):
            edges = [0, *(np.flatnonzero(np.diff(units)) + 1).tolist(), len(units)]
            if 2 < len(edges) <= _MOST_PARTS + 1:
                return [(axis, *pair) for pair in pairwise(edges)]
            if len(edges) > 2 and len(units) <= 4 * _MOST_PARTS and output.ndim == 2:
                return [(axis, index, index + 1) for index in range(len(units))]
    return []


def _units(rows: Array, output: Output) -> Iterator[Array]:
    """Guesses at each channel's unit, as a number. The finest guess comes first."""
    counts = np.count_nonzero(rows, 0)
    if len(rows) < _FEWEST_ROWS or not counts.any():
        return
    # A channel that is always zero goes with the one before it.
    live = np.maximum.accumulate(np.where(counts > 0, np.arange(len(counts)), counts.argmax()))
    rows = rows[:, live]
    counts = counts[live]
    is_table = output.ndim == 2 and rows.shape[1] <= 4 * _MOST_PARTS
    sized = _levelled(rows) if is_table else rows
    levels = np.log10(np.einsum("rc,rc->c", sized, sized) / counts + 1e-300) / 2
    are_scores = (rows.min(0) >= 0) & (rows.max(0) <= 1)
    is_squashed = bool(output.origins & {"Sigmoid", "Softmax"})
    if is_squashed or not are_scores.all():
        levels[are_scores] = levels[are_scores].max(initial=-np.inf)
    ordered = np.sort(levels)
    sizes = np.searchsorted(ordered[1:][np.diff(ordered) > _DECADES_APART], levels, "right")
    if is_table and np.ptp(levels) > _DECADES_SPANNED and rule_for(output) is Numbers:
        for size in np.unique(sizes):
            if np.ptp(levels[own := sizes == size]) > _DECADES_SPANNED:
                sizes[own] = len(levels) + np.flatnonzero(own)
    if is_squashed and len(output.origins) > 1:
        sizes[are_scores] = -1
    if is_unit(rows[:, are_scores]) and len(rows) >= _FEWEST_ROWS_TO_BE_RARE and is_squashed:
        are_rare = np.array([is_quiet(column) for column in rows.T])
        yield np.where(are_rare, -2, sizes)
    yield sizes


def _levelled(rows: Array) -> Array:
    """The loudest tenth of the rows, turned down: one outlier must not set the columns' sizes."""
    peaks = np.abs(rows).max(1, keepdims=True)
    limit = np.quantile(peaks[peaks > 0], 0.9, method="lower")
    levelled: Array = rows * (limit / np.maximum(peaks, limit))
    return levelled


def _item_axis(output: Output) -> int:
    node = direct_source(output.value).producer()
    shapes = [t.shape for t in output.examples]
    if node is not None and is_op(node, "TopK", "NonZero"):
        return int(attribute(node, "axis", -1)) % output.ndim
    counts = [samples_in(feed, output.signature) for feed in output.feeds]
    declared = output.value.shape
    is_batched = output.ndim > 1 and [shape[0] for shape in shapes] == counts
    # One item in every example looks like a batch of one, but its axis is free and the next is not.
    if is_batched and output.ndim == 2 and declared is not None and len(declared) == 2:
        is_batched = not (output.signature.batch_size and declared.is_dynamic(0))
    axes = range(is_batched, output.ndim)
    varying = [axis for axis in axes if len({shape[axis] for shape in shapes}) > 1]
    free = [a for a in axes if declared and len(declared) == output.ndim and declared.is_dynamic(a)]
    return [*varying, *free, *(a for a in axes if shapes[0][a] != 1), int(is_batched)][0]


def _items(axes: Mapping[str, int], run: Tensors) -> Array | None:
    """Outputs that describe the same items, side by side as [lists, items, values]."""
    columns = []
    for name, axis in axes.items():
        if (tensor := tensor_of(run[name])) is None or tensor.ndim <= axis:
            return None
        before = math.prod(tensor.shape[:axis])
        after = math.prod(tensor.shape[axis + 1 :])
        columns.append(tensor.reshape(before, tensor.shape[axis], after).astype(np.float64))
    is_aligned = len({column.shape[:2] for column in columns}) == 1
    return np.concatenate(columns, 2) if is_aligned else None


def _sets(lists: list[Output], examples: Sequence[tuple[Tensors, Tensors]]) -> Iterator[Part]:
    groups: dict[object, list[Output]] = {}
    axes = {name_of(output.value): _item_axis(output) for output in lists}
    for output in lists:
        name = name_of(output.value)
        found = [_items({name: axes[name]}, run) for _, run in examples]
        shapes = [items.shape for items in found if items is not None]
        is_record = shapes[0][2] <= WIDEST_RECORD and len(shapes) == len(found)
        groups.setdefault(tuple(s[:2] for s in shapes) if is_record else name, []).append(output)
    for first, *others in groups.values():
        source = direct_source(first.value)
        if not others and is_op(source.producer(), "TopK") and source.index() == 0:
            yield from _divided(first)  # sorted values move smoothly
            continue
        own = {name: axes[name] for name in (name_of(each.value) for each in (first, *others))}
        tensors = [items for _, run in examples if (items := _items(own, run)) is not None]
        yield Part(", ".join(own), Items(replace(first, examples=tensors)), partial(_items, own))
