"""Object detectors, judged by the objects that they find."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from nc_onnx.measure.rules.base import Claim, Measurements, Output, Pair, Tally
from nc_onnx.measure.rules.class_axes import axis_of_probabilities, is_series
from nc_onnx.measure.rules.rare import SLACK, Scores, is_quiet, is_rare, is_unit, score_noise
from nc_onnx.numerics.grid import Array

#: Corners as [images, 4, anchors], and scores as [images, classes, anchors].
_Anchors = tuple[Array, Array]

BOX_VALUES = 4
#: Two boxes show one object if they overlap by this much.
SAME_OBJECT = 0.5
_MOST_CANDIDATES = 1000
# Most boxes reach further than this share of the picture from its corner, along both axes.
_INSIDE_THE_PICTURE = 0.15
# A box that moves by a third of its width overlaps its old place by a half.
_SHIFT_OF_A_MISS = 1 / 9
# On DETR, F1 starts to fall once the rows have used a sixth of their room, and then falls ever
# faster. With this factor the loss is there what a search aims for.
_LOSS_PER_ROOM_USED = 0.06


def channel_axis(shape: tuple[int, ...]) -> int:
    """Return axis 1 or the last: the one that holds what is said of each anchor."""
    return 1 if shape[1] <= shape[-1] else -1


def are_corners(rows: Array) -> bool:
    """Return whether the boxes are given by two corners, and not by a centre and a size."""
    return bool(np.mean(rows[:, 2:4] > rows[:, :2]) > 0.99)


def _may_be_boxes(rows: Array) -> bool:
    """Return whether rows of four values could be boxes, and not the scores of four classes.

    Even in shares of the picture, the usual box has two values well above zero: its centre, or its
    far corner. The usual anchor has no two such scores.
    """
    if np.mean(rows[:, 2:] > 0) < 0.9:
        return False
    return not is_unit(rows) or bool(np.median(np.sort(rows, 1)[:, -2]) >= _INSIDE_THE_PICTURE)


def corners_of(rows: Array, start: int, has_corners: bool) -> Array:
    """Return the corners of the boxes whose four values begin at `start` along axis 1."""
    boxes = rows[:, start : start + BOX_VALUES]
    if has_corners:
        return boxes
    half = boxes[:, 2:] / 2
    return np.concatenate([boxes[:, :2] - half, boxes[:, :2] + half], 1)


class Detections(Scores):
    """A box and then scores for each anchor, before suppression. Judged by the objects found."""

    kind = "detections"
    counts = "the objects found agree (F1) for"
    option: ClassVar[str | None] = "axis"
    #: Of two boxes that overlap by this much, the less confident is dropped.
    suppressed = 0.45

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._axis = output.axis or (channel_axis(output.shape) if output.ndim >= 3 else -1)
        if output.ndim < 3 or output.shape[self._axis] < 5:
            raise TypeError("that takes a box and at least one score for each anchor")
        rows = output.rows(self._axis)
        self._has_corners = are_corners(rows)
        # Then the first score says whether there is an object, and the others which.
        self._has_objectness = self._may_have_objectness(rows[:, 4:])

    @staticmethod
    def _may_have_objectness(scores: Array) -> bool:
        return scores.shape[1] > 1 and not is_quiet(scores[:, 1:])

    @property
    def task(self) -> str:
        return "a detector"

    @staticmethod
    def width(output: Output) -> int:
        """Return how many leading channels are a box and its scores, or 0."""
        if not output.is_float or output.ndim < 3:
            return 0
        rows = output.rows(channel_axis(output.shape))
        if rows.shape[1] < 5 or not _may_be_boxes(rows[:, :BOX_VALUES]):
            return 0
        are_scores = (rows[:, 4:].min(0) >= 0) & (rows[:, 4:].max(0) <= 1)
        end = 4 + int(np.argmin([*are_scores, False]))
        are_rare = is_rare(output, rows[:, 4:end]) or is_rare(output, rows[:, 4:5])
        return end if are_rare else 0

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        shape = output.shape
        return output.ndim >= 3 and cls.width(output) == shape[channel_axis(shape)]

    def _unpacked(self, tensor: Array) -> _Anchors:
        tensor = np.moveaxis(tensor, self._axis, 1).astype(np.float32, copy=False)
        tensor = tensor.reshape(*tensor.shape[:2], -1)
        boxes = corners_of(tensor, 0, self._has_corners)
        scores = tensor[:, BOX_VALUES:]
        return boxes, scores[:, :1] * scores[:, 1:] if self._has_objectness else scores

    def measure(self, pair: Pair) -> Measurements:
        boxes, scores = self._unpacked(pair.want)
        moved, changed = self._unpacked(pair.got)
        loss = self._loss(pair, (boxes, scores), (moved, changed))
        counts = np.array(list(map(self._matched, boxes, scores, moved, changed)))
        held = pair.total(counts[:, 0])
        found = pair.total(counts[:, 1])
        return {"loss": loss, "agreement": (held / 2, found / 2)}

    def _loss(self, pair: Pair, want: _Anchors, got: _Anchors) -> Tally:
        """Return the noise in the scores and boxes. A box matters as much as its score."""
        noise, signal = score_noise(pair, want[1], got[1])
        shifts = np.minimum(_shift(want[0], got[0]), 1)
        return noise + pair.total(shifts * np.square(want[1].max(1))) / 4, signal

    def _objects(self, boxes: Array, scores: Array) -> Array:
        """Return rows of corners, the best score and every class's score, after suppression."""
        best = scores.max(0)
        anchors = np.flatnonzero(best >= self.confident - SLACK)
        anchors = anchors[np.argsort(-best[anchors], kind="stable")[:_MOST_CANDIDATES]]
        rows = np.column_stack([boxes.T[anchors], best[anchors], scores.T[anchors]])
        kept = []
        while len(rows):
            kept.append(rows[0])
            rows = rows[1:][overlaps(rows[0], rows[1:]) < self.suppressed]
        return np.reshape(kept, (-1, 5 + len(scores)))

    def _matched(self, boxes: Array, scores: Array, moved: Array, changed: Array) -> list[int]:
        """Return how many of both models' confident objects the other has too, and their number."""
        want = self._objects(boxes, scores)
        got = self._objects(moved, changed)
        held = [
            _is_among(row, others)
            for rows, others in ((want, got), (got, want))
            for row in rows[rows[:, 4] >= self.confident]
        ]
        return [sum(held), len(held)]


class Objects(Detections):
    """A set detector such as DETR, which has one output of boxes and one of their classes.

    Most of its rows find nothing, and those do not count.
    """

    kind = "objects"
    option = None
    # As in the post-processing of transformers. Each object has one row, so none is suppressed.
    confident = 0.5
    suppressed = math.inf

    def __init__(self, output: Output) -> None:
        if output.axis is None:
            raise TypeError("that takes an output of boxes, and one with the classes of each box")
        super().__init__(output)

    @staticmethod
    def _may_have_objectness(scores: Array) -> bool:
        return False

    @property
    def task(self) -> str:
        return "a set detector"

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        return False

    def _loss(self, pair: Pair, want: _Anchors, got: _Anchors) -> Tally:
        """Return the share of their room for error that both models' confident rows use."""
        forth = np.array(list(map(self._room_used, *want, *got)))
        back = np.array(list(map(self._room_used, *got, *want)))
        used, weights = (forth + back).T
        # NaN is never confident, and must not pass for an empty row.
        is_finite = np.isfinite(np.concatenate(got, 1)).all((1, 2))
        return pair.total(np.where(is_finite, used, np.nan)), pair.total(weights)

    def _room_used(self, boxes: Array, scores: Array, moved: Array, changed: Array) -> list[float]:
        """Return the weighted sum of the room that one picture's rows use, and of their weights.

        Rows compete for objects and may change places, so each is held against its nearest.
        """
        weights = np.clip((scores.max(0) - self.confident + SLACK) / (2 * SLACK), 0, 1)
        used = 0.0
        for row in np.flatnonzero(weights > 0)[:_MOST_CANDIDATES]:
            change = np.square((scores[:, row, None] - changed) / SLACK).max(0)
            shift = _shift(boxes[None, :, row, None], moved[None])[0] / _SHIFT_OF_A_MISS
            used += weights[row] * min(1, (change + shift).min())
        return [used, weights.sum()]

    def derive(self, means: dict[str, Array]) -> dict[str, Array]:
        used = means.get("loss", np.zeros(1))
        return {**means, "loss": _LOSS_PER_ROOM_USED * used / np.square(1 - 0.99 * used)}

    @classmethod
    def claim(cls, outputs: Sequence[Output]) -> Claim | None:
        tables = [each for each in outputs if each.is_float and each.ndim == 3]
        tables = [each for each in tables if not each.is_selected or each.kind]
        for boxes, classes in itertools.permutations(tables, 2):
            if boxes.shape != (*classes.shape[:2], 4) or np.mean(boxes.rows()[:, 2:] > 0) < 0.99:
                continue
            is_known = cls.kind in (boxes.kind, classes.kind)
            if (scoring := _scoring(classes, is_known=is_known)) is None:
                continue
            join = partial(_joined, *scoring)
            if is_known or cls._shows_objects(boxes, classes, join):
                return Claim([replace(boxes, axis=-1), classes], join)
        return None

    @classmethod
    def _shows_objects(
        cls, boxes: Output, classes: Output, join: Callable[[Sequence[Array]], Array | None]
    ) -> bool:
        """Return whether the values are those of boxes, and some row finds an object.

        A forecast's four quantiles are positive too, but they rise and fall together.
        """
        rows = boxes.rows()
        if is_series(rows) or not (is_unit(rows) or are_corners(rows)):
            return False
        joined = (join(pair) for pair in zip(boxes.examples, classes.examples, strict=False))
        return any(t is not None and t[..., 4:].max(initial=0) >= cls.confident for t in joined)


_Squash = Callable[[Array], Array]


def _softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    probabilities: Array = weights / weights.sum(-1, keepdims=True)
    return probabilities


def _sigmoid(logits: Array) -> Array:
    probabilities: Array = (1 + np.tanh(logits / 2)) / 2
    return probabilities


def _scoring(classes: Output, *, is_known: bool) -> tuple[_Squash, list[int]] | None:
    """Return what makes probabilities of the classes' output, and its class for "no object".

    Returns None if most rows would not be empty, unless the model `is_known` to be a detector.
    """
    rows = classes.rows()
    wins = np.bincount(rows.argmax(1), minlength=rows.shape[1]) / len(rows)
    empty = 0 if wins[0] > wins[-1] else rows.shape[1] - 1
    has_empty_class = rows.shape[1] > 1 and wins[empty] >= 0.5
    if axis_of_probabilities(classes) == -1:
        return (np.asarray, [empty]) if has_empty_class or is_known else None
    if is_unit(rows):
        return (np.asarray, []) if is_quiet(rows) or is_known else None
    # A model with a sigmoid for each class says no to all of them in an empty row.
    says_no = np.mean(rows.max(1) < 0) >= 0.5 and is_quiet(_sigmoid(rows))
    if says_no or (is_known and rows.shape[1] == 1):
        return _sigmoid, []
    return (_softmax, [empty]) if has_empty_class or is_known else None


def _joined(squash: _Squash, empty: list[int], tensors: Sequence[Array]) -> Array | None:
    """Return each row's box and then its classes' probabilities, as a detector's anchors have."""
    boxes, classes = (tensor.astype(np.float32) for tensor in tensors)
    if boxes.ndim != 3 or classes.ndim != 3 or boxes.shape[:2] != classes.shape[:2]:
        return None
    return np.concatenate([boxes, np.delete(squash(classes), empty, -1)], -1)


def _shift(boxes: Array, moved: Array) -> Array:
    """Return the squared distance that the corners moved, against the box's squared diagonal."""
    sizes = np.square(boxes[:, 2:] - boxes[:, :2]).sum(1) + 1e-12
    shifts: Array = np.square(boxes - moved).sum(1) / sizes
    return shifts


def overlaps(box: Array, others: Array) -> Array:
    """Return the intersection over union of a box with each of the others, all by their corners."""
    low = np.maximum(box[:2], others[:, :2])
    high = np.minimum(box[2:4], others[:, 2:4])
    shared = np.maximum(high - low, 0).prod(1)
    areas = (box[2:4] - box[:2]).prod() + (others[:, 2:4] - others[:, :2]).prod(1)
    ratios: Array = shared / np.maximum(areas - shared, 1e-12)
    return ratios


def _is_among(row: Array, others: Array) -> bool:
    """Return whether the others hold this object. Classes about as likely may change places."""
    is_there = (overlaps(row, others) >= SAME_OBJECT) & (np.abs(others[:, 4] - row[4]) <= SLACK)
    is_alike = others[:, 4] - others[:, 5 + row[5:].argmax()] <= SLACK
    return bool((is_there & is_alike).any())
