"""Scores for when the user brings no evaluation function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import DataError
from nc_onnx.graph.loading import load_model
from nc_onnx.report.closeness import EXACT_DB
from nc_onnx.report.emulation import faithful_optimization
from nc_onnx.report.model import OutputReport
from nc_onnx.report.outputs import OutputComparison
from nc_onnx.runtime.data import Samples
from nc_onnx.runtime.session import RuntimeOptions, Session
from nc_onnx.runtime.spool import Spool

# A NaN output counts as this many times the signal, so that errors stay finite and sortable.
_WORST = 1e6


class OutputDistance:
    """Measures how far a model's outputs are from those of a reference, which runs only once."""

    def __init__(
        self, reference: ir.Model, samples: Samples, runtime: RuntimeOptions, target: str
    ) -> None:
        session = Session(reference, runtime)
        self._reference, self._samples, self._runtime = reference, samples, runtime
        self._level = faithful_optimization(target, runtime)
        self._names = OutputComparison(reference).names
        self._expected = Spool(in_memory=runtime.in_memory)
        for sample in samples:
            outputs = map(_comparable, session.run(sample, self._names))
            self._expected.append(dict(zip(self._names, outputs, strict=True)))

    def __call__(self, model: ir.Model) -> list[float]:
        """For each output: noise power over signal power, or the share of unequal elements."""
        session = Session(model, self._runtime, optimization=self._level)
        comparison = OutputComparison(self._reference)
        for sample, expected in zip(self._samples, self._expected, strict=True):
            found = [_comparable(output) for output in session.run(sample, self._names)]
            comparison.update(sample, [expected[name] for name in self._names], found)
        return [_error(output) for output in comparison.reports()]


def _comparable(output: Any) -> Any:
    if isinstance(output, dict):
        return np.array(list(output.values()))
    return [_comparable(item) for item in output] if isinstance(output, list) else output


def _error(output: OutputReport) -> float:
    wanted, found = output.float_length or 0, output.quantized_length or 0
    if output.sqnr_db is not None:
        error = 0.0 if output.sqnr_db >= EXACT_DB else 10 ** (-output.sqnr_db / 10)
    else:
        error = float(wanted > 0) if output.agreement is None else 1 - output.agreement
    # A detector's outputs are also wrong by the items that they lose or gain.
    return min(max(error, abs(found - wanted) / max(wanted, 1)), _WORST)


class ClosenessMetric:
    """One minus the error of the worst output, so that the float model scores 1."""

    def __init__(
        self, reference: ir.Model, samples: Samples, runtime: RuntimeOptions, target: str
    ) -> None:
        self._errors = OutputDistance(reference, samples, runtime, target)

    def __call__(self, path: str) -> float:
        return 1 - max(self._errors(load_model(path, check_weights=False)))


class AccuracyMetric:
    """The share of labels that the first output predicts."""

    def __init__(
        self, reference: ir.Model, samples: Samples, runtime: RuntimeOptions, target: str
    ) -> None:
        self._samples, self._runtime = samples, runtime
        self._level = faithful_optimization(target, runtime)
        self._labels: Sequence[Any] = samples.labels or ()

    def __call__(self, path: str) -> float:
        model = load_model(path, check_weights=False)
        session = Session(model, self._runtime, optimization=self._level)
        right = total = 0
        for sample, label in zip(self._samples, self._labels, strict=True):
            if label is not None:
                hits = _hits(session.run(sample, session.output_names[:1])[0], np.asarray(label))
                right, total = right + int(hits.sum()), total + hits.size
        return right / total


def _hits(output: Any, labels: Any) -> Any:
    predicted = np.asarray(output)
    if predicted.dtype.kind == "f":
        if predicted.size == labels.size or np.any(labels != np.round(labels)):
            raise DataError(
                "Accuracy needs whole-number labels, and a first output with a score for each "
                f"class; found an output {list(predicted.shape)} and {labels.dtype} labels "
                f"{list(labels.shape)}. Use the closeness metric, or an evaluation function."
            )
        # Classes lie on the last axis, except in a segmentation map [N, C, H, W].
        is_map = predicted.ndim > 2 and predicted.shape[:-1] != labels.shape
        is_map = is_map and (*predicted.shape[:1], *predicted.shape[2:]) == labels.shape
        predicted = predicted.argmax(1 if is_map else -1)
    if predicted.size != labels.size:
        raise DataError(
            f"The first output gives {predicted.size} predictions for {labels.size} labels. "
            "Give one class index for each, or use an evaluation function."
        )
    return predicted.reshape(-1) == labels.reshape(-1)


METRICS: dict[str, Any] = {"closeness": ClosenessMetric, "accuracy": AccuracyMetric}
