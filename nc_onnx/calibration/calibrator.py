"""Calibrator, which collects a model's statistics through ONNXRTAugment and caches them."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.calibration.augment import ONNXRTAugment
from nc_onnx.calibration.cache import SummaryCache
from nc_onnx.calibration.statistics import Key, Need, Summary
from nc_onnx.config.builtin import MOVING_AVERAGE
from nc_onnx.errors import DataError
from nc_onnx.graph.model import ONNXModel
from nc_onnx.numerics.grid import Array
from nc_onnx.numerics.summaries import Range
from nc_onnx.runtime.session import RuntimeOptions

_THINNED = " thinned to "


class Calibrator(SummaryCache):
    """Returns statistics of a model's tensors, and runs the model only for missing ones.

    Args:
        model: The float model. Later edits must be reported with `rescaled` or `changed`.
        samples: The feeds to run, or None if only `summaries` may be used.
        options: The settings of onnxruntime's sessions.
        summaries: Statistics that were collected earlier. New ones are added to this dict.
        sample_choice: Names the subset of the samples in use, whose summaries are kept apart.
    """

    def __init__(
        self,
        model: ir.Model,
        samples: Iterable[Mapping[str, Any]] | None,
        options: RuntimeOptions,
        summaries: dict[Key, Summary] | None = None,
        sample_choice: str = "",
    ) -> None:
        self.model = model
        self.samples = samples
        self.options = options
        known = {} if summaries is None else summaries
        super().__init__(None if samples is None else self._run, known, sample_choice)

    def _augment(self) -> ONNXRTAugment:
        return ONNXRTAugment(ONNXModel(self.model), None, (), backend=self.options)

    def _run(self, needs: list[Need], optional: list[Need]) -> dict[Need, Summary]:
        return self._augment().summarize(needs, optional, self.samples)

    def on_fewer(self, samples: Sequence[Mapping[str, Any]]) -> Calibrator:
        """Return a calibrator of the same model for `samples`, an evenly spaced subset."""
        fewer = copy.copy(self)
        fewer.samples = samples
        fewer._declared = {}
        fewer._summarize = fewer._run
        fewer._sample_choice += f"{_THINNED}{len(samples)}"
        return fewer

    def as_saved_on_fewer(self) -> Calibrator:
        """Return a calibrator of the saved statistics that `on_fewer` made, if it made any."""
        start = self._sample_choice + _THINNED
        choices = {key.samples for key in self.summaries if key.samples.startswith(start)}
        fewer = copy.copy(self)
        fewer._sample_choice = max(choices, default=self._sample_choice)
        return fewer

    def averaged_ranges(self, tensors: Collection[str]) -> dict[str, Range]:
        """Return the mean of the batches' minima and maxima, for each of the named tensors.

        This always runs the model, since stored statistics do not tell the batches apart.
        """
        if self.samples is None:
            raise DataError(f"{MOVING_AVERAGE} needs the samples themselves: pass data= (--data).")
        totals: dict[str, Array] = defaultdict(lambda: np.zeros(3))
        for readings in self._augment().read_tensors(tensors, self.samples):
            for name, arrays in readings.items():
                totals[name] += sum(np.array([a.min(), a.max(), 1.0]) for a in arrays if a.size)
        return {name: Range(low / n, high / n) for name, (low, high, n) in totals.items() if n}
