"""The ways of scoring one model: by the user's function, by closeness, or by accuracy."""

from __future__ import annotations

import abc
import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.config import BaseConfig
from nc_onnx.errors import DataError, PluginError
from nc_onnx.graph.saving import save_model
from nc_onnx.runtime.session import private_folder
from nc_onnx.tuning.workload import Workload

#: The user's `eval_fn`, which takes a path.
Evaluate = Callable[[str], Any]
#: Named figures. One that is not finite is None.
Figures = dict[str, float | None]
#: A score, and any figures that came with it.
Scored = tuple[float, Figures]
MODEL_FILE = "model.onnx"
_LOADER_CONFIG = "config.json"


@dataclass(frozen=True)
class Evaluation:
    """The user's function, which returns a score, or named figures of which `score` is one."""

    function: Evaluate
    score: str | None = None

    @property
    def name(self) -> str:
        return f"eval_fn[{self.score!r}]" if self.score else "eval_fn"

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


class Scorer(abc.ABC):
    """Scores the models of one search. `configs` may name the providers to run them on."""

    #: What a work folder notes as the metric of its scores.
    name: str
    #: The user's function behind the scores, if there is one.
    function: Evaluate | None = None
    #: Whether it scores on the workload's own samples.
    uses_samples = False
    #: Hashes of the other quantized models that a score depends on.
    others = ""

    @abc.abstractmethod
    def score(self, workload: Workload, model: ir.Model, configs: Sequence[BaseConfig]) -> Scored:
        """The score of a quantized model that has the float model's inputs and outputs."""

    def baseline(self, workload: Workload, configs: Sequence[BaseConfig]) -> Scored:
        """The score of the float model."""
        return self.score(workload, workload.run.model, configs)


class ByFunction(Scorer):
    """The user's function, called on a temporary file that holds the model.

    The float model's config.json is copied beside that file, for the loaders that open its folder.
    """

    def __init__(self, evaluation: Evaluation) -> None:
        self._evaluation = evaluation
        self.name = evaluation.name
        self.function = evaluation.function

    def score(self, workload: Workload, model: ir.Model, configs: Sequence[BaseConfig]) -> Scored:
        run = workload.run
        with private_folder() as folder:
            external_data = run.settings(*configs).external_data
            save_model(model, folder / MODEL_FILE, run.source, external_data=external_data)
            config = Path(run.source.path).parent / _LOADER_CONFIG
            if run.source.path and config.is_file():
                shutil.copyfile(config, folder / _LOADER_CONFIG)
            return self._evaluation(str(folder / MODEL_FILE))

    def baseline(self, workload: Workload, configs: Sequence[BaseConfig]) -> Scored:
        if workload.float_path is None:
            return super().baseline(workload, configs)
        return self._evaluation(workload.float_path)


class ByCloseness(Scorer):
    """One minus the judge's loss, so that the float model scores 1."""

    name = "closeness"
    uses_samples = True

    def score(self, workload: Workload, model: ir.Model, configs: Sequence[BaseConfig]) -> Scored:
        return 1 - workload.judge(configs).verdict(model).loss, {}

    def baseline(self, workload: Workload, configs: Sequence[BaseConfig]) -> Scored:
        return 1.0, {}


class ByAccuracy(Scorer):
    """The share of the samples' labels that the model's first output predicts."""

    name = "accuracy"
    uses_samples = True

    def score(self, workload: Workload, model: ir.Model, configs: Sequence[BaseConfig]) -> Scored:
        samples = workload.scored_samples
        assert samples is not None and samples.labels is not None
        session = workload.run.settings(*configs).runtime.open(model)
        hits = [
            _hits(session.run(sample, session.output_names[:1])[0], np.asarray(label))
            for sample, label in zip(samples, samples.labels, strict=True)
            if label is not None
        ]
        return float(np.concatenate(hits).mean()), {}


def _hits(output: Any, labels: Any) -> Any:
    """For each label, whether the output predicts it."""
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
