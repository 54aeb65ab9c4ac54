"""Classifiers, taggers and segmentation: a score for each class, of which the best one counts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

import numpy as np

from nc_onnx.measure.origins import head_widths
from nc_onnx.measure.rules import by_class
from nc_onnx.measure.rules.base import (
    LOSS_PER_CHANGE,
    Measurements,
    Output,
    OutputRule,
    Pair,
    Tally,
    rows_of,
)
from nc_onnx.measure.rules.class_axes import (
    axis_of_probabilities,
    class_axes,
    sample_rows,
    shows_classes,
)
from nc_onnx.numerics.grid import Array

#: With leads spread exponentially, noise of deviation s changes 0.4 s / (mean lead) of the answers.
LOSS_PER_LEAD_NOISE = LOSS_PER_CHANGE * 0.4**2

_CHUNK = 1 << 17
# A class this far behind the best has no chance, whatever fill value put it there.
_HOPELESS = -60.0
_TIE = 1e-6
# In tolerances of the usual lead: under this lead, the float model's answer is a near tie.
_NEAR_TIE = 0.4
_MANY_CLASSES = 2048
_NO_CHANCE = 1e-6
_CONTENDERS = 6


class Odds:
    """Both models' log-odds against their best class, for some rows."""

    def __init__(self, want: Array, got: Array, classes: Array | None) -> None:
        self._classes = np.arange(want.shape[1]) if classes is None else classes
        self.best = want.argmax(1)
        self.chosen = got.argmax(1)
        self._rows = np.arange(len(want))
        self.want = want - self.at(want, self.best)[:, None]
        self.got = got - self.at(got, self.chosen)[:, None]
        for odds in (self.want, self.got):
            np.maximum(odds, _HOPELESS, out=odds)
        # A row that is all -inf has no answer.
        self.want[np.isnan(self.want[:, 0])] = 0
        self.got[np.isneginf(self.at(want, self.best))] = 0

    def at(self, matrix: Array, columns: Array) -> Array:
        """Return the value of each row of `matrix` in that row's column."""
        picked: Array = matrix[self._rows, columns]
        return picked

    def figures(self) -> dict[str, Array]:
        """Return for each row both models' classes, and the KL divergence with its terms."""
        chances = np.exp(self.want)
        totals = chances.sum(1), np.exp(self.got).sum(1)
        drift = np.einsum("rc,rc->r", chances, self.want - self.got) / totals[0]
        logs = [np.log(total, dtype=np.float64) for total in totals]
        behind = -self.at(self.want, self.chosen)
        return {
            "kl": np.maximum(drift + logs[1] - logs[0], 0),
            "best": self._classes[self.best],
            # A tie in the float model may go either way.
            "chosen": self._classes[np.where(behind <= _TIE, self.best, self.chosen)],
            "behind": behind,
            "want_total": logs[0],
            "got_total": logs[1],
        }


class Logits(OutputRule):
    """Scores of classes. Where each position of a sample has a class, all classes count alike.

    The loss is the noise in the best class's lead over its rivals, against the usual lead. KL
    divergence would hang on the few borderline samples, and is small for any model whose logits
    are. This measure hears from every sample, and is blind to offset and scale.
    """

    kind = "logits"
    predicts: ClassVar[float] = 1
    option: ClassVar[str | None] = "axis"
    #: Whether the figures need the classes that never have a chance.
    needs_all_classes = False
    #: Whether the classes are the answers, and not steps towards a text.
    counts_classes = True

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self.axis = class_axes(output)[0]
        self._are_chances = self._holds_chances()
        # Small probabilities are often rounded away, at no harm.
        self._floor = np.log(0.01) if self._are_chances else -20.0
        rows = self._rows(output.examples)
        self._width = max(2, rows.shape[1])
        self._has_records = self.counts_classes and self._width <= by_class.MOST_CLASSES
        self._has_records &= output.ndim < 2 or output.is_fixed(self.axis)
        self._is_by_class = self._has_records and output.ndim > 2
        scores = self._scores(self._in_play(rows, rows)[0])
        two_best = np.partition(scores, -2, 1)[:, -2:]
        behind = np.nan_to_num(two_best[:, 0] - two_best[:, 1])
        leads = self._softened(0) - self._softened(behind)
        self._usual_lead = max(float(leads.mean()), _TIE)
        best = scores.argmax(1)
        self._usual_class = by_class.usual_class(best) if output.ndim <= 2 else None
        self.counts = by_class.IN_WORDS if self._is_by_class else "the top class is the same for"
        if self._is_by_class:
            # A rare class wins by less. One that the examples hardly show gets the usual lead.
            sums = np.bincount(best, leads, self._width) + self._usual_lead
            self._class_leads = sums / (np.bincount(best, minlength=self._width) + 1)

    def _holds_chances(self) -> bool:
        return axis_of_probabilities(self.output) is not None

    @property
    def task(self) -> str:
        if self.output.ndim <= 2:
            return "a classifier"
        axis = self.output.model_axis(self.axis)
        return f"{'tagging' if self.output.ndim == 3 else 'segmentation'} along axis {axis}"

    @property
    def keeps_padding(self) -> bool:
        # Where tokens are the classes, as in extractive question answering, rows stay whole.
        return self.output.ndim == 2

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        if axis_of_probabilities(output, logs=True) is not None:
            return True
        if not output.is_float or output.ndim < 2 or not head_widths(output.value):
            return False
        return shows_classes(sample_rows(output, class_axes(output)[0]))

    @classmethod
    def layouts(cls, output: Output) -> list[Output]:
        return [replace(output, axis=axis) for axis in class_axes(output)]

    def _rows(self, tensors: list[Array]) -> Array:
        matrices = [rows_of(t, self.axis) if t.ndim > 1 else t[:, None] for t in tensors]
        alike = [matrix for matrix in matrices if matrix.shape[1] == matrices[0].shape[1]]
        return alike[0] if len(alike) == 1 else np.concatenate(alike)

    def _scores(self, rows: Array) -> Array:
        rows = rows.astype(np.result_type(rows, np.float32), copy=False)
        if rows.shape[1] == 1:  # One score stands for two classes.
            rows = np.hstack([1 - rows if self._are_chances else 0 * rows, rows])
        return np.log(np.maximum(rows, 1e-12)) if self._are_chances else rows

    def _in_play(self, want: Array, got: Array) -> tuple[Array, Array, Array | None]:
        """Return the few of many probabilities that are ever above nothing, and their places."""
        if not self._are_chances or want.shape[1] < _MANY_CLASSES or self.needs_all_classes:
            return want, got, None
        is_idle = np.maximum(want.max(0), got.max(0)) < _NO_CHANCE
        is_idle[:_CONTENDERS] = False
        classes = np.flatnonzero(~is_idle)
        return want[:, classes], got[:, classes], classes

    def _softened(self, odds: Array | float) -> Array:
        softened: Array = np.logaddexp(odds, self._floor, dtype=np.float64)
        return softened

    def odds(self, pair: Pair) -> Iterator[Odds]:
        """Yield a few rows at a time, so that the arithmetic stays in the processor's cache."""
        want, got, classes = self._in_play(self._rows([pair.want]), self._rows([pair.got]))
        step = max(1, _CHUNK // want.shape[1])
        for start in range(0, len(want), step):
            scores = [self._scores(rows[start : start + step]) for rows in (want, got)]
            yield Odds(scores[0], scores[1], classes)

    def _lead_noise(self, odds: Odds) -> Array:
        usual: Array | float = self._usual_lead
        if self._is_by_class and odds.want.shape[1] == self._width:
            usual = self._class_leads[odds.best, None]
        count = min(_CONTENDERS, odds.want.shape[1])
        columns = np.argpartition(odds.want, -count, 1)[:, -count:]
        columns = np.column_stack([columns, odds.chosen])
        rivals = np.take_along_axis(odds.want, columns, 1).astype(np.float64)
        want = self._softened(0) - self._softened(rivals)
        got = self._softened(odds.at(odds.got, odds.best))[:, None]
        got = got - self._softened(np.take_along_axis(odds.got, columns, 1))
        gaps = np.where(columns == odds.best[:, None], np.inf, -rivals)
        is_outsider = (columns[:, :-1] != odds.chosen[:, None]).all(1)
        nearest = gaps[:, :-1].min(1, keepdims=True)
        weights = np.exp((nearest - gaps[:, :-1]) / usual)
        weights = np.column_stack([weights / weights.sum(1, keepdims=True), is_outsider])
        # The same noise matters less where the lead is long.
        lead = self._softened(0) - self._softened(-nearest)
        relative = (got - want) / ((lead + usual) / 2)
        noise: Array = LOSS_PER_LEAD_NOISE * (weights * relative**2).sum(1)
        return noise

    def by_row(self, pair: Pair) -> dict[str, Array]:
        """Return the figures of `Odds` and the loss, for each row."""
        return joined([{**o.figures(), "loss": self._lead_noise(o)} for o in self.odds(pair)])

    def tallies(self, pair: Pair, rows: Mapping[str, Array]) -> dict[str, Tally]:
        """Return the tallies in which every row counts alike."""
        return {
            "loss": pair.mean(rows["loss"]),
            "agreement": pair.mean(rows["best"] == rows["chosen"]),
            "kl": pair.mean(rows["kl"]),
            **by_class.rare_tally(pair, rows["best"], rows["chosen"], self._usual_class),
        }

    def measure(self, pair: Pair) -> Measurements:
        rows = self.by_row(pair)
        tallies = self.tallies(pair, rows)
        best = rows["best"]
        if not self._has_records or max(best.max(), rows["chosen"].max()) >= self._width:
            return tallies
        records = by_class.class_records(pair, best, rows["chosen"], self._width)
        is_near = rows["behind"] < _NEAR_TIE * self.tolerance * self._usual_lead
        is_excused = is_near & (best != rows["chosen"])
        records["near_ties"] = by_class.class_totals(pair, best, self._width, is_excused)
        if not self._is_by_class:
            return {**tallies, **records}
        records["noise"] = by_class.class_totals(pair, best, self._width, rows["loss"])
        return {"overall_agreement": tallies["agreement"], "kl": tallies["kl"], **records}

    def across(self, records: Mapping[str, Array]) -> dict[str, Tally]:
        lost = by_class.lost_class(records, self.tolerance)
        if not self._is_by_class:
            return lost
        return {**by_class.mean_over_classes(records, has_background=True), **lost}


def joined(pieces: list[dict[str, Array]]) -> dict[str, Array]:
    """Return the pieces' arrays of the same name, laid end to end."""
    return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}


class Probabilities(Logits):
    """Probabilities that add up to 1 along an axis, or a binary classifier's single one."""

    kind = "probabilities"

    def _holds_chances(self) -> bool:
        return True

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        if output.origins == {"Sigmoid"} and output.shape[1:] == (1,):
            values = output.values()
            return bool(output.is_float and 0 <= values.min() <= values.max() <= 1)
        return axis_of_probabilities(output) is not None
