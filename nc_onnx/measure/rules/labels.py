"""Decisions: classes, comparisons and strings."""

from __future__ import annotations

import numpy as np

from nc_onnx.measure.origins import LINEAR
from nc_onnx.measure.rules.base import (
    LOSS_PER_CHANGE,
    RARE_AGREEMENT,
    Output,
    OutputRule,
    Pair,
    Tally,
)
from nc_onnx.numerics.grid import Array

_SMALLEST_MAP = 8
_FEW_LABELS = 8
_MANY_LABELS = 64
_USUAL_CLASS_SHARE = 0.85
_BACKGROUND_SHARE = (0.75, 0.999)
_DECISIONS = frozenset(
    ("ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "Hardmax")
) | {"And", "Or", "Not"}
_ARITHMETIC = LINEAR | {"Sigmoid", "Tanh", "Exp", "Softplus", "Relu"}


def background_of(labels: Array) -> Array | None:
    """The label that nearly everything has, if there is one. The others are then the result."""
    found, counts = np.unique(labels, return_counts=True)
    is_dominant = _BACKGROUND_SHARE[0] < counts.max() / labels.size
    is_all = counts.max() / labels.size > _BACKGROUND_SHARE[1] and found[counts.argmax()] != 0
    return found[counts.argmax()] if is_dominant and not is_all else None


def marked(want: Array, got: Array, background: Array | None) -> Array | None:
    """Weights under which the share of equal labels is Dice's coefficient."""
    return None if background is None else (want != background) * 0.5 + (got != background) * 0.5


def usual_class(labels: Array) -> Array | None:
    """The class of nearly all samples, as with fraud or faults. Always giving it scores well."""
    found, counts = np.unique(labels, return_counts=True)
    is_usual = labels.size and counts.max() > _USUAL_CLASS_SHARE * labels.size
    return found[counts.argmax()] if is_usual else None


def rare_tally(
    pair: Pair, agrees: Array, want: Array, got: Array, usual: Array | None
) -> dict[str, Tally]:
    if usual is None:
        return {}
    return {RARE_AGREEMENT: pair.mean(agrees, marked(want, np.where(agrees, want, got), usual))}


class Labels(OutputRule):
    """Decisions, which are equal or not."""

    kind = "labels"
    counts = "the labels agree on"

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        first = output.examples[0]
        is_map = first.dtype.kind in "fiu" and first[:1].size >= _SMALLEST_MAP
        self._background = background_of(output.values()) if is_map or first.dtype == bool else None
        self._usual = None if is_map or first.dtype == bool else usual_class(output.values())

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        dtype = output.examples[0].dtype
        is_decided = bool(output.origins & _DECISIONS)
        if dtype.kind == "f":
            return is_decided and output.origins <= _DECISIONS
        if dtype.kind not in "iu" or is_decided:
            return True
        # Pixels and audio are narrow integers. Counts are numbers too.
        distinct = len(np.unique(output.values()))
        is_narrow = dtype.itemsize <= 2 and distinct > 2
        is_rounded = bool(output.origins & {"Round", "Floor", "Ceil", "Shape", "Size", "ReduceSum"})
        # Labels are clipped too, but then there are few of them.
        ops = _ARITHMETIC | {"Clip"} if distinct > _MANY_LABELS else _ARITHMETIC
        is_computed = distinct > _FEW_LABELS and bool(output.origins) and output.origins <= ops
        return not (is_narrow or is_rounded or is_computed)

    def measure(self, pair: Pair) -> dict[str, Tally]:
        weights = marked(pair.want, pair.got, self._background)
        agrees = pair.want == pair.got
        rare = rare_tally(pair, agrees, pair.want, pair.got, self._usual)
        return {"agreement": pair.mean(agrees, weights), **rare}

    def derive(self, means: dict[str, Array]) -> dict[str, Array]:
        return {**means, "loss": LOSS_PER_CHANGE * (1 - means.get("agreement", np.ones(1))) ** 2}
