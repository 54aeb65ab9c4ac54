"""Neural Compressor's `autotune` and `TuningConfig`, on the same search as `tune`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import onnx

from nc_onnx.config import ConfigLike
from nc_onnx.errors import ConfigError, NcOnnxWarning, check_positive
from nc_onnx.graph.loading import ModelSource, load_model
from nc_onnx.graph.model import ONNXModel
from nc_onnx.graph.saving import to_proto
from nc_onnx.tuning.goal import Goal
from nc_onnx.tuning.recipes import given_configs
from nc_onnx.tuning.session import Problem, explore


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
) -> onnx.ModelProto | None:
    """The first model whose score is within the tolerable loss. Higher scores are better.

    A missed goal always warns. The result is then the best model if `max_trials` was reached, and
    None if the configs ran out first. `tune` returns the best model and the history in any case.
    """
    if not isinstance(tune_config, TuningConfig):
        raise ConfigError(f"tune_config must be a TuningConfig, not {tune_config!r}.")
    if not callable(eval_fn):
        raise ConfigError(f"eval_fn must be a function of a model's path, not {eval_fn!r}.")
    arguments = eval_args if isinstance(eval_args, tuple | list) else (eval_args,)
    configs = None
    if tune_config.config_set is not None:
        expanded = given_configs(tune_config.config_set)
        configs = [expanded[position] for position in tune_config.sampler(expanded)]
    problem = Problem(
        model_input,
        configs,
        Goal(tune_config.tolerable_loss),
        data=calibration_data_reader,
        eval_fn=eval_fn if eval_args is None else lambda path: eval_fn(path, *arguments),
        strategy="mixed_precision" if configs is None else "grid",
        max_trials=tune_config.max_trials,
    )
    with explore(problem, thorough=False) as ending:
        if ending.interrupted:  # a ModelProto could not say so
            raise KeyboardInterrupt
        for message in ending.warnings:
            warnings.warn(message, NcOnnxWarning, stacklevel=2)
        if ending.winner.met or len(ending.trials) >= tune_config.max_trials:
            return to_proto(load_model(ending.path, check_weights=False))
    return None
