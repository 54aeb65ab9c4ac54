"""Scores for when the user brings no evaluation function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import DataError
from nc_onnx.graph.loading import load_model
from nc_onnx.measure.judge import Judge
from nc_onnx.measure.runtime import Runtime
from nc_onnx.runtime.data import Samples

Metric = Callable[[str], float]


def closeness(reference: ir.Model, samples: Samples, runtime: Runtime) -> Metric:
    """One minus the judge's loss, so that the float model scores 1."""
    judge = Judge(reference, samples, runtime)
    return lambda path: 1 - judge.verdict(load_model(path, check_weights=False)).loss


def accuracy(reference: ir.Model, samples: Samples, runtime: Runtime) -> Metric:
    """The share of labels that the first output predicts."""

    def score(path: str) -> float:
        session = runtime.open(load_model(path, check_weights=False))
        hits = [
            _hits(session.run(sample, session.output_names[:1])[0], np.asarray(label))
            for sample, label in zip(samples, samples.labels or (), strict=True)
            if label is not None
        ]
        return float(np.concatenate(hits).mean())

    return score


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


METRICS = {"closeness": closeness, "accuracy": accuracy}
