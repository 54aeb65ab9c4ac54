"""Check a tuning problem, run a strategy on it, and say how it ended."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nc_onnx.config import BaseConfig
from nc_onnx.data import Samples, load_samples
from nc_onnx.errors import ConfigError, DataError, check_choice, check_positive
from nc_onnx.files import cleaning_up, expanded
from nc_onnx.fitting.inputs import data_source
from nc_onnx.fitting.settings import Arguments
from nc_onnx.graph.loading import ModelSource, model_fingerprint
from nc_onnx.graph.model import ONNXModel, read_any
from nc_onnx.run.result import PathLike
from nc_onnx.runtime.session import private_folder
from nc_onnx.tuning.cluster import Cluster, connected
from nc_onnx.tuning.ending import Ending
from nc_onnx.tuning.goal import Goal
from nc_onnx.tuning.journal import Journal
from nc_onnx.tuning.metrics import Evaluate, Evaluation
from nc_onnx.tuning.recipes import key_of, without_readers
from nc_onnx.tuning.runner import Runner
from nc_onnx.tuning.speed import timer_for
from nc_onnx.tuning.strategies import Strategy, strategies
from nc_onnx.tuning.workload import Workload


@dataclass
class Problem:
    """The checked arguments of a run, with the model and the data read."""

    model: ModelSource | ONNXModel
    configs: list[BaseConfig] | None
    goal: Goal
    data: Any
    eval_fn: Evaluate | None
    strategy: str | Strategy
    max_trials: int
    eval_data: Any = None
    metric: str | None = None
    time_budget: float | None = None
    arguments: Arguments = field(default_factory=Arguments)
    score: str | None = None

    def __post_init__(self) -> None:
        check_positive("max_trials", self.max_trials)
        if self.time_budget is not None:
            check_positive("time_budget", self.time_budget, numbers.Real)
        self.deadline = time.monotonic() + (self.time_budget or math.inf)
        known = self.strategy
        self.drive = known if callable(known) else strategies[strategies.find(str(known))]
        _check_evaluation(self.eval_fn, self.metric, self.eval_data, self.goal)
        if self.score is not None and not (self.eval_fn and isinstance(self.score, str)):
            raise ConfigError("score is the name of a figure that eval_fn (--eval) returns.")
        _check_same_interface(self.configs or [])
        data = data_source([part for c in self.configs or () for part in c.parts], self.data)
        if self.configs is not None:
            self.configs = list({key_of(c): without_readers(c) for c in self.configs}.values())
        loaded, source = read_any(self.model)
        samples = scored = None if data is None else load_samples(data, loaded, source=source)
        if self.eval_data is not None:
            scored = load_samples(self.eval_data, loaded, source=source)
        self.evaluate = (
            _metric(self.metric, scored)
            if self.eval_fn is None
            else Evaluation(self.eval_fn, self.score)
        )
        self.workload = Workload(
            loaded, source, self.arguments, samples, scored if self.eval_fn is None else None
        )
        # A wrong target or provider is refused now, and not once for every trial.
        self.settings = self.workload.settings()
        self.settings.criteria.check_names(loaded)
        self.settings.criteria.check_samples(self.workload.real_samples)

    def identity(self) -> dict[str, str]:
        """All that a stored score depends on, as far as it can be known."""
        work = self.workload
        judged = self.workload.eval_samples
        labels = judged.labels if judged and self.evaluate == "accuracy" else None
        own = f"eval_fn[{self.score!r}]" if self.score else "eval_fn"
        criteria = self.settings.criteria
        stated = " by agreement_fn" if criteria.function else ""
        stated += "".join(f" {name}={kind}" for name, kind in sorted(criteria.kinds.items()))
        return {
            "model": model_fingerprint(work.model),
            "data": work.samples.fingerprint() if work.samples else "",
            "evaluation data": judged.fingerprint() if judged else "",
            "labels": Samples([{"label": x} for x in labels]).fingerprint() if labels else "",
            "metric": (self.evaluate if isinstance(self.evaluate, str) else own) + stated,
            "target": self.settings.target.name,
            "providers": repr(self.settings.options.providers),
            "external_data": repr(work.arguments.external_data),
        }


def _check_evaluation(eval_fn: Any, metric: str | None, eval_data: Any, goal: Goal) -> None:
    if eval_fn is None:
        check_choice("metric", metric or "closeness", ("closeness", "accuracy", "auto"))
        if not goal.higher_is_better:
            raise ConfigError("Lower is better only for an eval_fn (--eval), and there is none.")
    elif not callable(eval_fn):
        raise ConfigError(f"eval_fn must be a function of a model's path, not {eval_fn!r}.")
    elif metric is not None or eval_data is not None:
        raise ConfigError("eval_fn takes the place of metric and eval_data. Give one or the other.")


def _check_same_interface(configs: list[BaseConfig]) -> None:
    for name in ("convert_nchw_to_nhwc", "convert_fp16_to_fp32"):
        if any(getattr(part, name, False) for config in configs for part in config.parts):
            raise ConfigError(
                f"{name} changes the model's inputs, so one evaluation cannot score both it and "
                "the float model. Tune without it, and add it to the saved recipe."
            )


def _metric(metric: str | None, samples: Samples | None) -> str:
    if samples is None:
        raise DataError("Tuning needs a way to score a model: pass data= (--data), or eval_fn.")
    if metric == "accuracy" and samples.labels is None:
        raise DataError("Accuracy needs labels: give (inputs, label) pairs, or a 'labels' array.")
    return "accuracy" if metric in ("accuracy", "auto") and samples.labels else "closeness"


@contextlib.contextmanager
def explore(
    problem: Problem, work_dir: PathLike | None = None, cluster: Any = None, *, thorough: bool
) -> Iterator[Ending]:
    """Run the search. The best model's file lasts until the context is left.

    If `thorough`, trials are timed, and the best model is the one that its recipe alone gives.
    """
    with cleaning_up(), contextlib.ExitStack() as stack:
        scratch = stack.enter_context(private_folder())
        journal = (
            Journal(None, scratch, {})
            if work_dir is None
            else Journal(expanded(work_dir), scratch, problem.identity())
        )
        path = (
            str(expanded(problem.model)) if isinstance(problem.model, str | os.PathLike) else None
        )
        runner = Runner(problem.workload, problem.evaluate, scratch, path)
        if cluster is not None:
            runner = Cluster(stack.enter_context(connected(cluster)), runner)
        limits = problem.max_trials, problem.deadline
        timer = (
            timer_for(problem.workload, problem.goal, problem.settings.runtime)
            if thorough
            else None
        )
        search = Ending(runner, journal, problem.goal, problem.configs, *limits, timer)
        search.drive(problem.drive, confirm=thorough)
        yield search
