"""Several labels at once: each has a score of its own, and applies if that is high enough."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nc_onnx.measure.origins import head_widths
from nc_onnx.measure.rules import by_class
from nc_onnx.measure.rules.base import Measurements, Output, OutputRule, Pair, Tally, rows_of
from nc_onnx.measure.rules.class_axes import class_axes, sample_rows, share_a_unit
from nc_onnx.measure.rules.classes import LOSS_PER_LEAD_NOISE
from nc_onnx.numerics.grid import Array

# Probabilities are read to about a hundredth, and logits far beyond these are all the same answer.
_SUREST_PROBABILITY = 0.99
_SUREST_LOGIT = 60.0
# A trained model's probabilities mostly lie within this distance of 0 or of 1.
_DECIDED = 0.1
_DECIDED_SHARE = 0.75
# With several labels, most do not apply, and this share of the rows has more than one that does.
_MOST_POSITIVE = 0.35
_ROWS_WITH_SEVERAL = 0.1
# Normal values have 20% within a quarter of their deviation from zero. Logits that have been
# trained to take sides have under this share there, which it takes so many values to tell.
_MOST_NEAR_ZERO = 0.05
_VALUES_FOR_A_GAP = 128


def are_probabilities(output: Output) -> bool:
    """Return whether the output comes from a sigmoid, and was not scaled afterwards."""
    is_unit = all(not (e.min(initial=0) < 0 or e.max(initial=0) > 1) for e in output.examples)
    return output.is_float and is_unit and "Sigmoid" in output.origins


def are_decided(probabilities: Array) -> bool:
    """Return whether most probabilities are near 0 or 1, and some are on either side of a half."""
    is_decided = np.abs(probabilities - 0.5) > 0.5 - _DECIDED
    has_both = probabilities.min() < 0.5 < probabilities.max()
    return bool(has_both and is_decided.mean() >= _DECIDED_SHARE)


def may_be_several_labels(rows: Array) -> bool:
    """Return whether the values may be logits of which any number lie above zero."""
    is_positive = rows > 0
    has_several = np.mean(is_positive.sum(1) > 1) >= _ROWS_WITH_SEVERAL
    take_both_signs = np.mean(is_positive.any(0) & ~is_positive.all(0)) >= 0.5
    if not (has_several and take_both_signs and share_a_unit(rows)):
        return False
    return bool(is_positive.mean() < _MOST_POSITIVE) or _avoid_zero(rows)


def _avoid_zero(rows: Array) -> bool:
    is_near = np.abs(rows) < rows.std(0) / 4
    return bool(rows.size >= _VALUES_FOR_A_GAP and is_near.mean() < _MOST_NEAR_ZERO)


class MultiLabel(OutputRule):
    """A label applies from a probability of a half, or a logit of 0. All labels count alike.

    The loss is the noise in a label's logit near that border, against its usual lead over it.
    """

    kind = "multilabel"
    counts = by_class.IN_WORDS
    predicts = 1
    option = "axis"

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        values = output.values()
        self._are_chances = not (values.min() < 0 or values.max() > 1)
        axis = class_axes(output)[0]
        # Along a free axis lie positions, which all have the same single label.
        self._axis = axis if output.ndim > 1 and output.is_fixed(axis) else None
        self._width = 1 if self._axis is None else output.shape[axis]
        logits = np.nan_to_num(np.concatenate([self._logits(e) for e in output.examples]))
        leads = np.maximum(logits, 0).sum(0)
        counts = np.count_nonzero(logits > 0, 0)
        usual = leads.sum() / counts.sum() if counts.any() else np.abs(logits).mean()
        # A label that the examples hardly show gets the usual lead.
        self._leads = np.maximum((leads + usual) / (counts + 1), 1e-6)

    @property
    def task(self) -> str:
        return "several labels at once" if self._width > 1 else "a yes or no for each position"

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        if output.origins == {"Sigmoid"}:
            return are_probabilities(output) and are_decided(output.values())
        if not output.is_float or output.ndim != 2 or not head_widths(output.value):
            return False
        rows = sample_rows(output, -1)
        if not rows.size or not may_be_several_labels(rows):
            return False
        # Several labels lie far above zero and others far under it, with next to none between.
        # A column that seldom crosses zero avoids it anyway, and shows nothing.
        is_common = np.abs(np.mean(rows > 0, 0) - 0.5) < 0.4
        return _avoid_zero(rows[:, is_common]) and are_decided((1 + np.tanh(rows / 2)) / 2)

    @classmethod
    def layouts(cls, output: Output) -> list[Output]:
        return [replace(output, axis=axis) for axis in class_axes(output)]

    def _logits(self, tensor: Array) -> Array:
        has_labels = self._axis is not None and tensor.shape[self._axis] == self._width
        rows = rows_of(tensor, self._axis or -1) if has_labels else tensor.reshape(-1, 1)
        rows = rows.astype(np.result_type(rows, np.float32))
        if not self._are_chances:
            return np.clip(rows, -_SUREST_LOGIT, _SUREST_LOGIT)
        chances = np.clip(rows, 1 - _SUREST_PROBABILITY, _SUREST_PROBABILITY)
        logits: Array = np.log(chances / (1 - chances))
        return logits

    def measure(self, pair: Pair) -> Measurements:
        want = self._logits(pair.want)
        got = self._logits(pair.got)
        if want.shape[1] != self._width:
            return {}
        # A label that does not apply matters only as far as it comes close to applying.
        nearness = np.exp(np.minimum(np.maximum(want, got), 0) / self._leads)
        relative = (got - want) / ((np.abs(want) + self._leads) / 2)
        noise = LOSS_PER_LEAD_NOISE * nearness * relative**2
        return {
            "wanted": pair.column_totals(want > 0),
            "given": pair.column_totals(got > 0),
            "kept": pair.column_totals((want > 0) & (got > 0)),
            # The rows on both sides of the border tell of the same noise, so each counts half.
            "noise": pair.column_totals(noise / 2),
            "overall_loss": pair.mean(noise, nearness),
        }

    def across(self, records: Mapping[str, Array]) -> dict[str, Tally]:
        tallies = by_class.mean_over_classes(records, has_background=False)
        return {**tallies, **by_class.lost_class(records, self.tolerance)}

    def derive(self, means: dict[str, Array]) -> dict[str, Array]:
        figures = dict(means)
        # Where no label applies to any sample, there is no loss by class.
        figures.setdefault("loss", figures.pop("overall_loss", np.zeros(1)))
        return figures
