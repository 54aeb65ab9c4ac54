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
from nc_onnx.report.reference import ReferenceOutputs
from nc_onnx.runtime.data import Samples
from nc_onnx.runtime.session import RuntimeOptions, Session

# A NaN output counts as this many times the signal, so that errors stay finite and sortable.
_WORST = 1e6


def output_error(output: OutputReport) -> float:
    """Noise power over signal power, or the share of unequal elements."""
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
        self._float = ReferenceOutputs(reference, samples, runtime, target)

    def __call__(self, path: str) -> float:
        outputs = self._float.compare(load_model(path, check_weights=False))
        return 1 - max(map(output_error, outputs))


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
