"""Neural Compressor's `autotune` and `TuningConfig`, on the same search as `tune`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import onnx

from nc_onnx.config import ConfigLike
from nc_onnx.errors import ConfigError, NcOnnxWarning, check_positive
from nc_onnx.files import guarded
from nc_onnx.fitting.levels import BASIC, at_level
from nc_onnx.fitting.settings import Arguments
from nc_onnx.graph.loading import ModelSource
from nc_onnx.graph.model import ONNXModel
from nc_onnx.graph.saving import to_proto
from nc_onnx.tuning.folders import tune_each
from nc_onnx.tuning.goal import Goal
from nc_onnx.tuning.problem import Problem
from nc_onnx.tuning.recipes import given_configs


class SequentialSampler:
    """Gives the positions of the configs to try: all of them, in order."""

    def __init__(self, config_source: Sized) -> None:
        self.config_source = config_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.config_source)


@dataclass
class TuningConfig:
    """The configs to try, in the order that `sampler(configs)` gives, and when to stop."""

    config_set: ConfigLike | Iterable[ConfigLike] | None = None
    sampler: Callable[[Any], Iterable[int]] = SequentialSampler
    tolerable_loss: float = 0.01
    max_trials: int = 100

    def __post_init__(self) -> None:
        Goal(self.tolerable_loss)
        check_positive("max_trials", self.max_trials)
        if not callable(self.sampler):
            raise ConfigError(f"sampler must be a class like SequentialSampler: {self.sampler!r}.")
        if self.config_set is None and self.sampler is not SequentialSampler:
            raise ConfigError("A sampler orders config_set, which is missing.")


def autotune(
    model_input: ModelSource | ONNXModel,
    tune_config: TuningConfig,
    eval_fn: Callable[..., Any],
    eval_args: Any = None,
    calibration_data_reader: Any = None,
    optimization_level: Any = BASIC,
) -> onnx.ModelProto | None:
    """Return the first model whose score is within the tolerable loss. Higher scores are better.

    A missed goal always warns. The result is then the best model if `max_trials` was reached, and
    None if the configs ran out first. `tune` returns the best model and the history in any case.

    Args:
        model_input: A path or a ModelProto. It is never changed.
        tune_config: The configs to try, and when to stop.
        eval_fn: Takes a model's path, followed by `eval_args`, and returns its score.
        eval_args: One further argument for `eval_fn`, or a tuple of them.
        calibration_data_reader: Samples, in any form that `quantize` takes.
        optimization_level: One of onnxruntime's levels, for the configs of `tune_config`.
            ORT_DISABLE_ALL keeps BatchNorm unfolded, and those above basic merge duplicate nodes.
    """
    if not isinstance(tune_config, TuningConfig):
        raise ConfigError(f"tune_config must be a TuningConfig, not {tune_config!r}.")
    if not callable(eval_fn):
        raise ConfigError(f"eval_fn must be a function of a model's path, not {eval_fn!r}.")
    arguments = eval_args if isinstance(eval_args, tuple | list) else (eval_args,)
    configs = None
    if tune_config.config_set is not None:
        expanded = given_configs(tune_config.config_set)
        configs = [at_level(expanded[i], optimization_level) for i in tune_config.sampler(expanded)]
    elif optimization_level != BASIC:
        raise ConfigError("optimization_level applies to a config_set, which is missing.")
    problem = Problem(
        configs=configs,
        goal=Goal(tune_config.tolerable_loss),
        strategy="mixed_precision" if configs is None else "grid",
        max_trials=tune_config.max_trials,
        eval_fn=eval_fn if eval_args is None else lambda path: eval_fn(path, *arguments),
        thorough=False,
    )
    with guarded():
        app = problem.open(model_input, Arguments(), calibration_data_reader)
        app.only_run("autotune")
        (outcome,) = tune_each(app, problem, model_input)[1].values()
    if outcome.interrupted:  # A ModelProto could not say so.
        raise KeyboardInterrupt
    for message in outcome.warnings:
        warnings.warn(message, NcOnnxWarning, stacklevel=2)
    if outcome.best.met or len(outcome.trials) >= tune_config.max_trials:
        return to_proto(outcome.candidate.model)
    return None
