"""Read what an evaluation returns, and score models for a user who brings none."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.data import Samples
from nc_onnx.errors import DataError, PluginError
from nc_onnx.graph.loading import load_model
from nc_onnx.measure.criteria import Criteria
from nc_onnx.measure.judge import Judge
from nc_onnx.runtime.emulation import Runtime

Metric = Callable[[str], float]
Evaluate = Callable[[str], Any]
Figures = dict[str, float | None]
Scored = tuple[float, Figures]


@dataclass(frozen=True)
class Evaluation:
    """A function that gives a model's score, or named figures of which `score` is that."""

    function: Evaluate
    score: str | None = None

    def __call__(self, path: str) -> Scored:
        result = self.function(path)
        name = self.score
        figures = {}
        if isinstance(result, Mapping):
            figures = {str(key): _finite(value) for key, value in result.items()}
            name = next(iter(figures)) if name is None and len(figures) == 1 else name
            if name is None or name not in figures:
                raise PluginError(
                    f"The evaluation returned the figures {list(figures)}. Say which of them is "
                    f"the score with score= (--score){f', in place of {name!r}' if name else ''}."
                )
        elif name is not None:
            raise PluginError(
                f"The evaluation returned {result!r}, and not a dict with the score {name!r}."
            )
        if (score := _finite(result) if name is None else figures[name]) is None:
            raise PluginError(f"The evaluation returned {result!r}. It must be a finite number.")
        return score, figures


def _finite(value: Any) -> float | None:
    try:
        number = math.nan if isinstance(value, str) else float(np.asarray(value).item())
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None


def closeness(
    reference: ir.Model, samples: Samples, runtime: Runtime, criteria: Criteria
) -> Metric:
    """One minus the judge's loss, so that the float model scores 1."""
    judge = Judge(reference, samples, runtime, criteria)
    return lambda path: 1 - judge.verdict(load_model(path, check_weights=False)).loss


def accuracy(reference: ir.Model, samples: Samples, runtime: Runtime, criteria: Criteria) -> Metric:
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
