"""Scores that are nearly always close to zero. The few high ones are the result."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from nc_onnx.measure.figures import Figure, Word
from nc_onnx.measure.rules.base import ACCURATE_LOSS, Output, OutputRule, Pair, Tally
from nc_onnx.measure.rules.labels import marked
from nc_onnx.numerics.grid import Array

#: A score from CONFIDENT up is a finding, and holds if it moves by no more than SLACK.
CONFIDENT = 0.3
SLACK = 0.1
_QUIET = 0.05
_QUIET_SHARE = 0.9
# Each sample's signal is at least this, so that an empty background is not magnified.
_LEAST_SIGNAL = 0.01
_SAME_OBJECT = 0.5
_SUPPRESSED = 0.45
_MOST_CANDIDATES = 1000


def is_unit(values: Array) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1)


def is_quiet(values: Array) -> bool:
    return is_unit(values) and bool(np.mean(values < _QUIET) >= _QUIET_SHARE)


def _is_rare(output: Output, values: Array) -> bool:
    is_score = "Sigmoid" in output.origins or values.max(initial=0) >= CONFIDENT
    return output.is_float and is_score and is_quiet(values)


def _score_noise(pair: Pair, want: Array, got: Array) -> Tally:
    """Pooled over samples, since a quiet one holds no result. High scores dominate both sums.

    Scores over 0.5 get no more room than that one, so ACCURATE_LOSS allows at most half the slack.
    """
    power = np.square(want)
    noise = np.square(want - got) * np.maximum(1, 4 * power)
    return pair.total(noise), pair.total(power) + _LEAST_SIGNAL


class Scores(OutputRule):
    kind = "scores"
    counts = f"scores from {CONFIDENT} up hold on"
    needs_whole_ranges = True

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        return output.is_float and _is_rare(output, output.values())

    def measure(self, pair: Pair) -> dict[str, Tally]:
        want = pair.want.astype(np.float32)
        got = pair.got.astype(np.float32)
        weights = marked(want >= CONFIDENT, got >= CONFIDENT, np.array(False))
        held = pair.mean(np.abs(want - got) <= SLACK, weights)
        return {"loss": _score_noise(pair, want, got), "agreement": held}

    def describe(self, figures: Mapping[str, Figure]) -> str:
        if "agreement" in figures:
            return super().describe(figures)
        return f"no sample gives a score of {CONFIDENT} or more"

    def decide(self, figures: Mapping[str, Figure]) -> Word:
        if "agreement" not in figures:
            return "unverified"
        word = super().decide(figures)
        loss = figures["loss"]
        # Findings are rare, so counts are often too few. Scores that hardly move settle it.
        if loss.high <= ACCURATE_LOSS and word != "accurate":
            return "accurate" if figures["agreement"].value >= 1 - self.line else "unverified"
        return "unverified" if word == "accurate" and loss.value > self.loss_limit else word


class Mask(Scores):
    """A map of scores. Its edges are steep, so it is judged by the pixels that it marks."""

    kind = "mask"
    counts = "the marked pixels agree on"

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        return output.ndim >= 4 and super().recognizes(output)

    def measure(self, pair: Pair) -> dict[str, Tally]:
        want = pair.want.astype(np.float32)
        got = pair.got.astype(np.float32)
        noise = pair.total(np.square(want - got)), pair.total(np.square(want)) + _LEAST_SIGNAL
        marks = want >= CONFIDENT, got >= CONFIDENT
        held = pair.mean(marks[0] == marks[1], marked(*marks, np.array(False)))
        return {"loss": noise, "agreement": held}


def channel_axis(shape: tuple[int, ...]) -> int:
    """Of axis 1 and the last, the one that holds what is said of each anchor."""
    return 1 if shape[1] <= shape[-1] else -1


class Detections(Scores):
    """A box and then scores for each anchor, before suppression. Judged by the objects found."""

    kind = "detections"
    counts = "the detections agree (F1) on"

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._axis = channel_axis(output.examples[0].shape)
        rows = output.rows(self._axis)
        self._has_corners = bool(np.mean(rows[:, 2:4] > rows[:, :2]) > 0.99)
        # Then the first score says whether there is an object, and the others which.
        self._has_objectness = rows.shape[1] > 5 and not is_quiet(rows[:, 5:])

    @staticmethod
    def width(output: Output) -> int:
        """How many leading channels are a box and its scores, or 0."""
        if not output.is_float or output.ndim < 3:
            return 0
        rows = output.rows(channel_axis(output.examples[0].shape))
        if rows.shape[1] < 5 or is_quiet(rows[:, :4]) or np.mean(rows[:, 2:4] > 0) < 0.9:
            return 0
        are_scores = (rows[:, 4:].min(0) >= 0) & (rows[:, 4:].max(0) <= 1)
        end = 4 + int(np.argmin([*are_scores, False]))
        is_rare = _is_rare(output, rows[:, 4:end]) or _is_rare(output, rows[:, 4:5])
        return end if is_rare else 0

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        shape = output.examples[0].shape
        return output.ndim >= 3 and cls.width(output) == shape[channel_axis(shape)]

    def _unpacked(self, tensor: Array) -> tuple[Array, Array]:
        """Corners as [images, 4, anchors], and scores as [images, classes, anchors]."""
        tensor = np.moveaxis(tensor, self._axis, 1).astype(np.float32, copy=False)
        tensor = tensor.reshape(*tensor.shape[:2], -1)
        boxes = tensor[:, :4]
        scores = tensor[:, 4:]
        if not self._has_corners:
            half = boxes[:, 2:] / 2
            boxes = np.concatenate([boxes[:, :2] - half, boxes[:, :2] + half], 1)
        return boxes, scores[:, :1] * scores[:, 1:] if self._has_objectness else scores

    def measure(self, pair: Pair) -> dict[str, Tally]:
        (boxes, scores) = self._unpacked(pair.want)
        (moved, changed) = self._unpacked(pair.got)
        noise, signal = _score_noise(pair, scores, changed)
        # A box matters as much as its score, and its error is measured against its own size.
        size = np.square(boxes[:, 2:] - boxes[:, :2]).sum(1) + 1e-12
        shift = np.minimum(np.square(boxes - moved).sum(1) / size, 1)
        noise += pair.total(shift * np.square(scores.max(1))) / 4
        counts = np.array(list(map(_matched, boxes, scores, moved, changed)))
        held = pair.total(counts[:, 0])
        found = pair.total(counts[:, 1])
        return {"loss": (noise, signal), "agreement": (held / 2, found / 2)}


def _overlaps(box: Array, others: Array) -> Array:
    low = np.maximum(box[:2], others[:, :2])
    high = np.minimum(box[2:4], others[:, 2:4])
    shared = np.maximum(high - low, 0).prod(1)
    areas = (box[2:4] - box[:2]).prod() + (others[:, 2:4] - others[:, :2]).prod(1)
    ratios: Array = shared / np.maximum(areas - shared, 1e-12)
    return ratios


def _objects(boxes: Array, scores: Array) -> Array:
    """Rows of corners, the best score and every class's score, after non-maximum suppression."""
    best = scores.max(0)
    anchors = np.flatnonzero(best >= CONFIDENT - SLACK)
    anchors = anchors[np.argsort(-best[anchors], kind="stable")[:_MOST_CANDIDATES]]
    rows = np.column_stack([boxes.T[anchors], best[anchors], scores.T[anchors]])
    kept = []
    while len(rows):
        kept.append(rows[0])
        rows = rows[1:][_overlaps(rows[0], rows[1:]) < _SUPPRESSED]
    return np.reshape(kept, (-1, 5 + len(scores)))


def _is_among(row: Array, others: Array) -> bool:
    """Two classes that are about as likely may change places."""
    is_there = (_overlaps(row, others) >= _SAME_OBJECT) & (np.abs(others[:, 4] - row[4]) <= SLACK)
    is_alike = others[:, 4] - others[:, 5 + row[5:].argmax()] <= SLACK
    return bool((is_there & is_alike).any())


def _matched(boxes: Array, scores: Array, moved: Array, changed: Array) -> tuple[int, int]:
    """How many of both models' confident objects the other has too, and how many there are."""
    want = _objects(boxes, scores)
    got = _objects(moved, changed)
    held = [
        _is_among(row, others)
        for rows, others in ((want, got), (got, want))
        for row in rows[rows[:, 4] >= CONFIDENT]
    ]
    return sum(held), len(held)
