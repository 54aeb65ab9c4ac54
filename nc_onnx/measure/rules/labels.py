"""Decisions that the model has already made: classes, comparisons and strings."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from nc_onnx.measure.origins import LINEAR, may_be_chosen
from nc_onnx.measure.rules import by_class
from nc_onnx.measure.rules.base import (
    LOSS_PER_CHANGE,
    Measurements,
    Output,
    OutputRule,
    Pair,
    Tally,
)
from nc_onnx.numerics.grid import Array

_SMALLEST_MAP = 8
_FEW_LABELS = 8
_MANY_LABELS = 64
_COMPARISONS = frozenset(
    ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "And", "Or", "Not")
)
_DECISIONS = _COMPARISONS | {"ArgMax", "ArgMin", "Hardmax"}
_ARITHMETIC = LINEAR | {"Sigmoid", "Tanh", "Exp", "Softplus", "Relu"}


class Labels(OutputRule):
    """Labels, which are equal or not. Where a sample has many, all classes count alike."""

    kind = "labels"

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._classes = np.unique(output.values())
        is_yes_or_no = output.examples[0].dtype == bool or bool(output.origins & _COMPARISONS)
        is_table = output.ndim == 2 and output.is_fixed(1) and output.shape[1] > 1
        #: Whether each column says yes or no to a label of its own.
        self._has_columns = is_yes_or_no and is_table
        self._has_records = len(self._classes) <= by_class.MOST_CLASSES
        is_map = output.examples[0][:1].size >= _SMALLEST_MAP
        # Tokens are many, and a text is not as wrong as its rarest word.
        self._is_by_class = self._has_columns or (is_map and len(self._classes) <= _MANY_LABELS)
        self._usual = None if self._is_by_class else by_class.usual_class(output.values())
        self.counts = by_class.IN_WORDS if self._is_by_class else "the label is the same for"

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
        is_arithmetic = output.origins <= ops or not may_be_chosen(output.value)
        is_computed = distinct > _FEW_LABELS and bool(output.origins) and is_arithmetic
        return not (is_narrow or is_rounded or is_computed)

    def class_name(self, index: int) -> str:
        return str(index) if self._has_columns else repr(self._classes.tolist()[index])

    def _indices(self, labels: Array) -> Array:
        """Return each label's place among the examples' classes. All others share the next one."""
        labels = labels.reshape(-1)
        places = np.searchsorted(self._classes, labels).clip(max=len(self._classes) - 1)
        return np.where(self._classes[places] == labels, places, len(self._classes))

    def _records(self, pair: Pair) -> dict[str, Array]:
        if self._has_columns:
            if pair.want.shape[1:] != self.output.shape[1:]:
                return {}
            want = pair.want != 0
            got = pair.got != 0
            marks = {"wanted": want, "given": got, "kept": want & got}
            return {name: pair.column_totals(rows) for name, rows in marks.items()}
        if not self._has_records:
            return {}
        width = len(self._classes) + 1
        want = self._indices(pair.want)
        records = by_class.class_records(pair, want, self._indices(pair.got), width)
        # Two labels that the examples lack share a place, and may still differ.
        is_equal = (pair.want == pair.got).reshape(-1)
        return {**records, "kept": by_class.class_totals(pair, want, width, is_equal)}

    def measure(self, pair: Pair) -> Measurements:
        name = "overall_agreement" if self._is_by_class else "agreement"
        rare = by_class.rare_tally(pair, pair.want, pair.got, self._usual)
        return {name: pair.mean(pair.want == pair.got), **rare, **self._records(pair)}

    def across(self, records: Mapping[str, Array]) -> dict[str, Tally]:
        known = slice(None if self._has_columns else -1)
        lost = by_class.lost_class({k: v[:, known] for k, v in records.items()}, self.tolerance)
        if not self._is_by_class:
            return lost
        return {**by_class.mean_over_classes(records, has_background=not self._has_columns), **lost}

    def derive(self, means: dict[str, Array]) -> dict[str, Array]:
        agreement = means.get("agreement", means.get("overall_agreement", np.ones(1)))
        return {**means, "agreement": agreement, "loss": LOSS_PER_CHANGE * (1 - agreement) ** 2}
