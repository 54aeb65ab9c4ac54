"""Check a tuning problem, run a strategy on it, and say how it ended."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nc_onnx.config import BaseConfig
from nc_onnx.errors import ConfigError, DataError, check_choice, check_positive
from nc_onnx.graph.loading import ModelSource, model_fingerprint
from nc_onnx.graph.model import ONNXModel, read_any
from nc_onnx.ops.targets import get_target
from nc_onnx.pipeline.result import PathLike
from nc_onnx.runtime.data import Samples, load_samples
from nc_onnx.runtime.session import Provider, private_folder
from nc_onnx.tuning.cluster import Cluster, connected
from nc_onnx.tuning.ending import DrivenSearch, Ending
from nc_onnx.tuning.goal import Goal
from nc_onnx.tuning.journal import Journal
from nc_onnx.tuning.recipes import key_of, without_readers
from nc_onnx.tuning.runner import Evaluate, Executor, Runner
from nc_onnx.tuning.strategies import Strategy, strategies
from nc_onnx.tuning.workload import Workload


class Problem:
    """The checked arguments of a run, with the model and the data read."""

    def __init__(
        self,
        model: ModelSource | ONNXModel,
        configs: list[BaseConfig] | None,
        goal: Goal,
        *,
        data: Any,
        eval_fn: Evaluate | None,
        strategy: str | Strategy,
        max_trials: int,
        eval_data: Any = None,
        metric: str | None = None,
        time_budget: float | None = None,
        target: str = "cpu",
        providers: Sequence[Provider] | None = None,
        custom_op_libraries: Sequence[PathLike] = (),
        external_data: bool | None = None,
    ) -> None:
        check_positive("max_trials", max_trials)
        if time_budget is not None:
            check_positive("time_budget", time_budget, numbers.Real)
        self.goal, self.max_trials = goal, max_trials
        self.deadline = time.monotonic() + (time_budget or math.inf)
        self.strategy = (
            strategy if callable(strategy) else strategies[strategies.find(str(strategy))]
        )
        _check_evaluation(eval_fn, metric, eval_data, goal)
        self.configs, data = _take_data(configs, data)
        _check_same_interface(self.configs or [])
        loaded, self.source = read_any(model)
        self.path = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        samples = None if data is None else load_samples(data, loaded)
        scored = None
        if eval_fn is None:
            scored = samples if eval_data is None else load_samples(eval_data, loaded)
        self.workload = Workload(
            loaded, samples, target, providers, custom_op_libraries, external_data, scored
        )
        # A wrong target or provider is refused now, and not once for every trial.
        get_target(target)
        self.workload.runtime()
        self.evaluate = _metric(metric, scored) if eval_fn is None else eval_fn

    def identity(self) -> dict[str, str]:
        """All that a stored score depends on, as far as it can be known."""
        work, judged = self.workload, self.workload.eval_samples
        labels = judged.labels if judged and self.evaluate == "accuracy" else None
        return {
            "model": model_fingerprint(work.model),
            "data": work.samples.fingerprint() if work.samples else "",
            "evaluation data": judged.fingerprint() if judged else "",
            "labels": Samples([{"label": x} for x in labels]).fingerprint() if labels else "",
            "metric": self.evaluate if isinstance(self.evaluate, str) else "eval_fn",
            "target": work.target,
            "providers": repr(work.runtime().providers),
            "external_data": repr(work.external_data),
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


def _take_data(configs: list[BaseConfig] | None, data: Any) -> tuple[list[BaseConfig] | None, Any]:
    pairs = [without_readers(config) for config in configs or ()]
    sources = {id(s): s for s in (data, *(r for _, rs in pairs for r in rs)) if s is not None}
    if len(sources) > 1:
        raise ConfigError("All trials share one set of samples, but several are given. Give one.")
    distinct = {key_of(config): config for config, _ in pairs}
    return None if configs is None else list(distinct.values()), next(iter(sources.values()), None)


def _metric(metric: str | None, samples: Samples | None) -> str:
    if samples is None:
        raise DataError("Tuning needs a way to score a model: pass data= (--data), or eval_fn.")
    if metric == "accuracy" and samples.labels is None:
        raise DataError("Accuracy needs labels: give (inputs, label) pairs, or a 'labels' array.")
    return "accuracy" if metric in ("accuracy", "auto") and samples.labels else "closeness"


@contextlib.contextmanager
def explore(
    problem: Problem, work_dir: PathLike | None = None, cluster: Any = None, *, confirm: bool
) -> Iterator[Ending]:
    """Run the search. The best model's file lasts until the context is left."""
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(private_folder())
        journal = (
            Journal(None, scratch, {})
            if work_dir is None
            else Journal(Path(work_dir), scratch, problem.identity())
        )
        workload = problem.workload
        runner = Runner(workload, problem.evaluate, scratch, problem.path)
        executor: Executor = runner
        if cluster is not None:
            executor = Cluster(stack.enter_context(connected(cluster)), runner)
        search = DrivenSearch(
            workload,
            executor,
            journal,
            problem.goal,
            problem.configs,
            problem.max_trials,
            problem.deadline,
        )
        yield search.drive(problem.strategy, confirm=confirm)
