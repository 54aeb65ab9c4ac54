"""A tuning problem: the checked arguments of `tune` that say what to search for, and how."""

from __future__ import annotations

import math
import numbers
import time
from dataclasses import dataclass, field
from typing import Any

from nc_onnx.config import BaseConfig
from nc_onnx.data import Samples
from nc_onnx.errors import ConfigError, DataError, check_choice, check_positive
from nc_onnx.fitting.settings import Arguments
from nc_onnx.graph.loading import ModelSource
from nc_onnx.graph.model import ONNXModel
from nc_onnx.run.application import Application, data_source
from nc_onnx.run.folder import PathLike
from nc_onnx.tuning.goal import Goal
from nc_onnx.tuning.recipes import check_same_interface, key_of, without_readers
from nc_onnx.tuning.scorers import ByAccuracy, ByCloseness, ByFunction, Evaluate, Evaluation, Scorer
from nc_onnx.tuning.strategies import Strategy, strategies


@dataclass(frozen=True, kw_only=True)
class Problem:
    """`tune` describes the fields, except `thorough`."""

    configs: list[BaseConfig] | None
    goal: Goal
    strategy: str | Strategy
    max_trials: int
    eval_fn: Evaluate | None = None
    score: str | None = None
    metric: str | None = None
    time_budget: float | None = None
    work_dir: PathLike | None = None
    cluster: Any = None
    #: Whether trials are timed, and the best model is the one that its recipe alone gives.
    thorough: bool = True
    started: float = field(default_factory=lambda: time.monotonic())

    def __post_init__(self) -> None:
        check_positive("max_trials", self.max_trials)
        if self.time_budget is not None:
            check_positive("time_budget", self.time_budget, numbers.Real)
        if not callable(self.strategy):
            strategies.find(str(self.strategy))
        if self.eval_fn is None:
            check_choice("metric", self.metric or "closeness", ("closeness", "accuracy", "auto"))
            if not self.goal.higher_is_better:
                raise ConfigError(
                    "Lower is better only for an eval_fn (--eval), and there is none."
                )
        elif not callable(self.eval_fn):
            raise ConfigError(
                f"eval_fn must be a function of a model's path, not {self.eval_fn!r}."
            )
        if self.score is not None and not (self.eval_fn and isinstance(self.score, str)):
            raise ConfigError("score is the name of a figure that eval_fn (--eval) returns.")
        for config in self.configs or ():
            check_same_interface(config)

    @property
    def deadline(self) -> float:
        """The `time.monotonic()` by which trials must end."""
        return self.started + (self.time_budget or math.inf)

    @property
    def drive(self) -> Strategy:
        known = self.strategy
        return known if callable(known) else strategies[strategies.find(known)]

    @property
    def evaluation(self) -> Evaluation | None:
        return None if self.eval_fn is None else Evaluation(self.eval_fn, self.score)

    @property
    def distinct_configs(self) -> list[BaseConfig] | None:
        """The configs without repeats, and without their data, which is read once for all."""
        if self.configs is None:
            return None
        return list({key_of(config): without_readers(config) for config in self.configs}.values())

    def open(
        self,
        model: ModelSource | ONNXModel,
        arguments: Arguments,
        data: Any,
        eval_data: Any = None,
        output: PathLike | None = None,
    ) -> Application:
        """Read the models and the data of this problem. The arguments are those of `tune`."""
        if self.eval_fn is not None and (self.metric is not None or eval_data is not None):
            raise ConfigError(
                "eval_fn takes the place of metric and eval_data. Give one or the other."
            )
        on_disk = {"eval_fn": self.eval_fn, "work_dir": self.work_dir, "cluster": self.cluster}
        for name, value in on_disk.items():
            if arguments.in_memory and value is not None:
                raise ConfigError(
                    f"{name} needs models on disk, which in_memory forbids. Drop one."
                )
        parts = [part for config in self.configs or () for part in config.parts]
        data = data_source(parts, data)
        app = Application.open(
            model, arguments, data=data, eval_data=eval_data, output=output, work_dir=self.work_dir
        )
        app.require_samples_to_judge()
        return app

    def scorer(self, samples: Samples | None) -> Scorer:
        """How to score one model by itself. A built-in metric uses these samples."""
        if (evaluation := self.evaluation) is not None:
            return ByFunction(evaluation)
        if samples is None:
            raise DataError("Tuning needs a way to score a model: pass data= (--data), or eval_fn.")
        if self.metric == "accuracy" and samples.labels is None:
            raise DataError(
                "Accuracy needs labels: give (inputs, label) pairs, or a 'labels' array."
            )
        by_labels = self.metric in ("accuracy", "auto") and samples.labels
        return ByAccuracy() if by_labels else ByCloseness()
