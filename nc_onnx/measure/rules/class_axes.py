"""Which axis of an output may hold classes, and whether its values look like their scores."""

from __future__ import annotations

from statistics import NormalDist

import numpy as np

from nc_onnx.measure.closeness import without_fills
from nc_onnx.measure.origins import head_widths
from nc_onnx.measure.rules.base import Output, some_rows
from nc_onnx.numerics.grid import Array

_ROWS = (8, 256)
_VALUES = 1 << 17
# Neighbouring columns that correlate more than this are steps in time or space, and not classes.
_SERIES_CORRELATION = 0.5
# The mean lead over its root mean square is 0.80 for normal values and 0.87 for uniform ones. A
# trained classifier has few leads near zero, and so has more.
_DECISIVE_LEADS = 0.88
# By chance, the largest value leads by twice as much as the second largest, or less. Beyond the
# first ratio a class stands out, and beyond the second it does so if the row has a peak as well.
# It takes so many rows to tell.
_FAR_AHEAD = 3.0
_AHEAD = 2.4
_ROWS_FOR_LEADS = 64
# Among this many classes some are alike and come close to each other, so a peak has to do.
_MANY_CLASSES = 100
# Training leaves logits around zero or under it. Counts and prices have peaks too, but no signs.
_FEWEST_NEGATIVE = 0.25
_MOST_SPREAD_BETWEEN_CLASSES = 10.0


def axis_of_probabilities(output: Output, *, logs: bool = False) -> int | None:
    """Return the axis along which the values, or with `logs` their exponentials, add up to 1."""
    if not output.is_float or output.ndim < 2:
        return None
    examples = output.examples
    if not all(e.max() <= 1e-3 if logs else e.min() >= 0 for e in examples):
        return None
    for axis in (-1, 1) if output.axis is None else (output.axis,):
        sums = ((np.exp(e) if logs else e).sum(axis, np.float32) for e in examples)
        if output.shape[axis] > 1 and all(np.abs(each - 1).max() < 5e-3 for each in sums):
            return axis
    return None


def class_axes(output: Output) -> list[int]:
    """Return each axis that the graph and the values allow to hold classes, the likeliest first."""
    summed = axis_of_probabilities(output) or axis_of_probabilities(output, logs=True)
    if (known := output.axis or summed) is not None:
        return [known]
    if output.ndim <= 2:
        return [-1]
    fixed = [axis for axis in (-1, 1) if output.is_fixed(axis)] or [-1]
    unordered = [axis for axis in fixed if not is_series(sample_rows(output, axis))]
    widths = head_widths(output.value, through_sigmoid=True)
    by_graph = [axis for axis in fixed if output.shape[axis] in widths]
    if len(by_graph) > 1:
        by_graph = [axis for axis in by_graph if axis in unordered] or by_graph
    allowed = list(dict.fromkeys([*by_graph, *unordered])) or fixed
    shown = [axis for axis in allowed if shows_classes(sample_rows(output, axis))]
    if agreed := [axis for axis in by_graph if axis in shown]:
        return agreed
    # An axis of size 1 would hold one score for two classes, which other evidence rules out.
    others = by_graph or [axis for axis in allowed if output.shape[axis] > 1 or not shown]
    return list(dict.fromkeys([*shown, *others]))


def sample_rows(output: Output, axis: int) -> Array:
    """Return some of the float model's rows along `axis`, without those that hold NaN."""
    rows = output.rows(axis) if output.ndim > 1 else output.values()[:, None]
    count = int(np.clip(_VALUES // rows.shape[1], *_ROWS))
    rows = some_rows(rows, count).astype(np.float64)
    real: Array = rows[(rows < np.inf).all(1)]
    return real


def is_masked(rows: Array) -> bool:
    """Return whether some scores hold a mask's fill value, which only a softmax can use."""
    return without_fills(rows)[0] is not rows


def is_series(rows: Array) -> bool:
    """Return whether neighbouring columns rise and fall together, as in a forecast or a picture."""
    if rows.shape[1] < 3 or len(rows) < 2:
        return False
    centred = rows - rows.mean(0)
    scaled = centred / np.maximum(centred.std(0), 1e-30)
    return bool(np.mean(scaled[:, 1:] * scaled[:, :-1]) > _SERIES_CORRELATION)


def shows_classes(rows: Array) -> bool:
    """Return whether the rows look like a trained classifier's logits, and unlike a regression."""
    if rows.shape[1] < 2 or not len(rows):
        return False
    if is_masked(rows):
        return True
    if np.mean(rows < 0) < _FEWEST_NEGATIVE or not _is_confident(rows):
        return False
    return (_stands_out(rows) or _is_decisive(rows)) and share_a_unit(rows) and _take_turns(rows)


def share_a_unit(rows: Array) -> bool:
    """Return whether the columns vary about equally, as the logits of one layer's classes do."""
    low, high = np.quantile(rows.std(0), [0.1, 0.9], method="nearest")
    return bool(len(rows) < _ROWS[0] or high <= _MOST_SPREAD_BETWEEN_CLASSES * low)


def _take_turns(rows: Array) -> bool:
    """Return whether the winners stand out only where they win. A large column does so always."""
    if len(rows) < 4:
        return True
    best = rows.argmax(1)
    is_unusual = best != np.bincount(best).argmax()
    rises = (rows.max(1) - rows.min(0)[best])[is_unusual]
    return bool(rises.size and np.median(rises) > rows.std(1).mean())


def _is_peaked(rows: Array) -> bool:
    """Return whether one class stands out of each row, further than chance would put it."""
    width = rows.shape[1]
    if width < 5:
        return False
    centred = rows - rows.mean(1, keepdims=True)
    by_chance = NormalDist().inv_cdf((width - 0.375) / (width + 0.25)) * centred.std(1).mean()
    return bool(centred.max(1).mean() > max(2, 1.25 * by_chance, -1.3 * centred.min(1).mean()))


def _is_confident(rows: Array) -> bool:
    """Return whether a softmax gives the best class over a half, in a quarter of the rows."""
    chances = 1 / np.exp(rows - rows.max(1, keepdims=True)).sum(1)
    return bool(np.quantile(chances, 0.75) > 0.5)


def _stands_out(rows: Array) -> bool:
    """Return whether the best class is further ahead than skewed numbers would put it."""
    if rows.shape[1] < 3 or len(rows) < _ROWS_FOR_LEADS or rows.shape[1] >= _MANY_CLASSES:
        return _is_peaked(rows)
    second, first = np.median(np.diff(np.sort(rows, 1)[:, -3:]), 0)
    return bool(first > max(2, second * (_AHEAD if _is_peaked(rows) else _FAR_AHEAD)))


def _is_decisive(rows: Array) -> bool:
    """Return whether few rows are close calls, and all have the sum that a softmax trains in."""
    leads = np.diff(np.partition(rows, -2, 1)[:, -2:])
    is_clear = leads.mean() > max(1, _DECISIVE_LEADS * np.sqrt(np.mean(leads**2)))
    is_balanced = rows.sum(1).var() < 0.25 * rows.var(0).sum()
    return bool(len(rows) >= _ROWS[0] and is_clear and is_balanced)
