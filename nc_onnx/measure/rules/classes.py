"""A score for each class: logits, probabilities and log-probabilities."""

from __future__ import annotations

import re
from collections.abc import Iterator
from statistics import NormalDist
from typing import ClassVar

import numpy as np

from nc_onnx.graph.values import name_of
from nc_onnx.measure.closeness import without_fills
from nc_onnx.measure.origins import LINEAR, PRODUCTS
from nc_onnx.measure.rules.base import LOSS_PER_CHANGE, Output, OutputRule, Pair, Tally, rows_of
from nc_onnx.measure.rules.labels import background_of, marked, rare_tally, usual_class
from nc_onnx.numerics.grid import Array

_NAMED_AS_LOGITS = re.compile("logit|class(es|_?scores?)?$", re.IGNORECASE)
_CHUNK = 1 << 17
# A class this far behind the best has no chance, whatever fill value put it there.
_HOPELESS = -60.0
_TIE = 1e-6
_MANY_CLASSES = 2048
_NO_CHANCE = 1e-6
_CONTENDERS = 6
# With margins spread exponentially, noise of deviation s changes 0.4 s / (mean margin) of the
# answers.
_LOSS_PER_MARGIN_NOISE = LOSS_PER_CHANGE * 0.4**2


def axis_of_probabilities(output: Output, *, logs: bool = False) -> int | None:
    """The axis along which the values, or with `logs` their exponentials, add up to 1."""
    if not output.is_float or output.ndim < 2:
        return None
    examples = output.examples
    if not all(e.max() <= 1e-3 if logs else e.min() >= 0 for e in examples):
        return None
    for axis in (-1, 1):
        sums = ((np.exp(e) if logs else e).sum(axis, np.float32) for e in examples)
        if examples[0].shape[axis] > 1 and all(np.abs(each - 1).max() < 5e-3 for each in sums):
            return axis
    return None


def _axis_of_logits(output: Output) -> int:
    shape = output.examples[0].shape
    return 1 if len(shape) > 3 and (shape[1] <= shape[-1] or shape[-1] == 1) else -1


def _is_peaked(rows: Array) -> bool:
    """Whether one class stands out of each row, further than chance would put it."""
    width = rows.shape[1]
    centred = rows - rows.mean(1, keepdims=True)
    if width < 5 or (len(rows) >= 4 and len(set(rows.argmax(1))) == 1):
        return False
    by_chance = NormalDist().inv_cdf((width - 0.375) / (width + 0.25)) * centred.std(1).mean()
    return bool(centred.max(1).mean() > max(2, 1.25 * by_chance, -1.3 * centred.min(1).mean()))


def _is_balanced(rows: Array) -> bool:
    """Whether each row has the same sum, as training through a softmax leaves it."""
    spread = rows.var(0).mean()
    return bool(len(rows) >= 8 and spread > 0.25 and rows.sum(1).var() < 0.1 * rows.var(0).sum())


class Ranking:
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
        picked: Array = matrix[self._rows, columns]
        return picked

    def figures(self) -> dict[str, Array]:
        chances = np.exp(self.want)
        totals = chances.sum(1), np.exp(self.got).sum(1)
        drift = np.einsum("rc,rc->r", chances, self.want - self.got) / totals[0]
        logs = [np.log(total, dtype=np.float64) for total in totals]
        return {
            "kl": np.maximum(drift + logs[1] - logs[0], 0),
            "agrees": self.at(self.want, self.chosen) >= -_TIE,
            "best": self._classes[self.best],
            "chosen": self._classes[self.chosen],
            "want_total": logs[0],
            "got_total": logs[1],
        }


class Logits(OutputRule):
    """The loss is the noise in the best class's lead over its rivals, against the usual lead.

    KL divergence hangs on the few borderline samples, and is small for any model whose logits
    are. This measure hears from every sample, and is blind to offset and scale.
    """

    kind = "logits"
    counts = "top-1 agrees on"
    predicts: ClassVar[float] = 1
    is_divisible = True
    needs_all_classes = False

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self.axis, self._are_chances = self._layout(output)
        # Small probabilities are often rounded away, at no harm.
        self._floor = np.log(0.01) if self._are_chances else -20.0
        rows = output.rows(self.axis)
        rows = self._scores(self._in_play(rows, rows)[0])
        two_best = np.partition(rows, -2, 1)[:, -2:]
        leads = -self._softened(np.nan_to_num(two_best[:, 0] - two_best[:, 1]))
        self._usual_lead = max(float(np.mean(leads + self._softened(0))), _TIE)
        first = output.examples[0]
        is_map = first[:1].size >= 8 * max(2, first.shape[self.axis])
        self._background = background_of(output.rows(self.axis).argmax(1)) if is_map else None
        self._usual = None
        if first.ndim <= 2 and not is_map:
            is_lone = first.ndim == 1 or first.shape[1] == 1
            every = self._scores(output.values()[:, None]) if is_lone else output.rows()
            self._usual = usual_class(every.argmax(1))

    @staticmethod
    def _layout(output: Output) -> tuple[int, bool]:
        """The classes' axis, and whether the values are probabilities."""
        if (axis := axis_of_probabilities(output)) is not None:
            return axis, True
        return axis_of_probabilities(output, logs=True) or _axis_of_logits(output), False

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        if axis_of_probabilities(output, logs=True) is not None:
            return True
        if not output.is_float or output.ndim < 2 or not output.origins:
            return False
        axis = _axis_of_logits(output)
        if (width := output.examples[0].shape[axis]) < 2 or not output.origins <= LINEAR:
            return False
        rows = output.rows(axis)[: max(8, min(256, _CHUNK // width))].astype(np.float64)
        is_masked = without_fills(rows)[0] is not rows
        if is_masked or _NAMED_AS_LOGITS.search(name_of(output.value)):
            return True
        return _is_peaked(rows) or (output.origins <= PRODUCTS and _is_balanced(rows))

    def _scores(self, rows: Array) -> Array:
        rows = rows.astype(np.result_type(rows, np.float32), copy=False)
        if rows.shape[1] == 1:  # one score stands for two classes
            rows = np.hstack([1 - rows if self._are_chances else 0 * rows, rows])
        return np.log(np.maximum(rows, 1e-12)) if self._are_chances else rows

    def _in_play(self, want: Array, got: Array) -> tuple[Array, Array, Array | None]:
        """Of many probabilities, few are ever more than nothing. Gives those, and their classes."""
        if not self._are_chances or want.shape[1] < _MANY_CLASSES or self.needs_all_classes:
            return want, got, None
        is_idle = np.maximum(want.max(0), got.max(0)) < _NO_CHANCE
        is_idle[:_CONTENDERS] = False
        classes = np.flatnonzero(~is_idle)
        return want[:, classes], got[:, classes], classes

    def _softened(self, odds: Array | float) -> Array:
        softened: Array = np.logaddexp(odds, self._floor, dtype=np.float64)
        return softened

    def rankings(self, pair: Pair) -> Iterator[Ranking]:
        """A few rows at a time, so that the arithmetic stays in the processor's cache."""
        axis = self.axis if pair.want.ndim > 1 else 1
        want, got = (rows_of(t if t.ndim > 1 else t[:, None], axis) for t in (pair.want, pair.got))
        want, got, classes = self._in_play(want, got)
        step = max(1, _CHUNK // want.shape[1])
        for start in range(0, len(want), step):
            scores = [self._scores(rows[start : start + step]) for rows in (want, got)]
            yield Ranking(scores[0], scores[1], classes)

    def _lead_noise(self, ranking: Ranking) -> Array:
        count = min(_CONTENDERS, ranking.want.shape[1])
        columns = np.argpartition(ranking.want, -count, 1)[:, -count:]
        columns = np.column_stack([columns, ranking.chosen])
        odds = np.take_along_axis(ranking.want, columns, 1).astype(np.float64)
        want = self._softened(0) - self._softened(odds)
        got = self._softened(ranking.at(ranking.got, ranking.best))[:, None]
        got = got - self._softened(np.take_along_axis(ranking.got, columns, 1))
        gaps = np.where(columns == ranking.best[:, None], np.inf, -odds)
        is_outsider = (columns[:, :-1] != ranking.chosen[:, None]).all(1)
        nearest = gaps[:, :-1].min(1, keepdims=True)
        weights = np.exp((nearest - gaps[:, :-1]) / self._usual_lead)
        weights = np.column_stack([weights / weights.sum(1, keepdims=True), is_outsider])
        # The same noise matters less where the lead is long.
        lead = self._softened(0) - self._softened(-nearest)
        relative = (got - want) / ((lead + self._usual_lead) / 2)
        noise: Array = _LOSS_PER_MARGIN_NOISE * (weights * relative**2).sum(1)
        return noise

    def by_row(self, pair: Pair) -> dict[str, Array]:
        return joined([{**r.figures(), "loss": self._lead_noise(r)} for r in self.rankings(pair)])

    def measure(self, pair: Pair) -> dict[str, Tally]:
        return self.tallies(pair, self.by_row(pair))

    def tallies(self, pair: Pair, rows: dict[str, Array]) -> dict[str, Tally]:
        weights = marked(rows["best"], rows["chosen"], self._background)
        return {
            "loss": pair.mean(rows["loss"]),
            "agreement": pair.mean(rows["agrees"], weights),
            "kl": pair.mean(rows["kl"]),
            **rare_tally(pair, rows["agrees"], rows["best"], rows["chosen"], self._usual),
        }


def joined(pieces: list[dict[str, Array]]) -> dict[str, Array]:
    return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}


class Probabilities(Logits):
    """They add up to 1 along an axis, or are a binary classifier's one probability."""

    kind = "probabilities"
    is_divisible = False

    @staticmethod
    def _layout(output: Output) -> tuple[int, bool]:
        return axis_of_probabilities(output) or _axis_of_logits(output), True

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        if output.origins == {"Sigmoid"} and output.examples[0].shape[1:] == (1,):
            return bool(
                output.is_float and 0 <= output.values().min() <= output.values().max() <= 1
            )
        return axis_of_probabilities(output) is not None
