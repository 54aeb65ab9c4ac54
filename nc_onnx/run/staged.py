"""Register the steps of an algorithm, as one callable entry of `algos_mapping`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import onnx

from nc_onnx.calibration.statistics import Need
from nc_onnx.config import BaseConfig, as_config, config_class
from nc_onnx.errors import ConfigError
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.settings import Arguments
from nc_onnx.fitting.stages import Stage, Staged, Step
from nc_onnx.graph.loading import ModelSource
from nc_onnx.registry import algos_mapping, load_before_registering
from nc_onnx.run.entry import run

_Step = TypeVar("_Step", bound=Callable[..., Any])


class StagedAlgorithm(Staged):
    """An entry of `algos_mapping` made of steps. Like any entry, it can be called on a model."""

    def __call__(
        self,
        model: ModelSource,
        quant_config: BaseConfig | Mapping[str, Any] | None = None,
        calibration_data_reader: Any = None,
    ) -> onnx.ModelProto:
        expected = config_class(self.name)
        config = {} if quant_config is None else quant_config
        if isinstance(config, Mapping) and self.name not in config:
            config = expected.from_dict(config)
        own = next((part for part in as_config(config).parts if isinstance(part, expected)), None)
        if own is None:
            raise ConfigError(f"{self.name} takes a {expected.__name__}, not {quant_config!r}.")
        return run(
            [(self, own)], model, Arguments(), data=calibration_data_reader, verify=False
        ).model


def register_stage(
    name: str, stage: Stage, *, needs: Callable[[Context, Any], Iterable[Need]] | None = None
) -> Callable[[_Step], _Step]:
    """Register `fn(context, config)` as the step of algorithm `name` in one stage.

    `needs(context, config)` lists the statistics that the step will ask for, so that one run of
    the model collects them for all algorithms.
    """
    # The algorithm belongs to the module that registers it, even if the step is one of ours.
    module = sys._getframe(1).f_globals.get("__name__", "__main__")

    def register(function: _Step) -> _Step:
        load_before_registering()
        algorithm = dict.get(algos_mapping, name)
        if not isinstance(algorithm, StagedAlgorithm):
            algorithm = algos_mapping[name] = StagedAlgorithm(name)
            algorithm.__doc__ = function.__doc__
            algorithm.__module__ = module
        algorithm.steps[Stage(stage)] = Step(function, needs)
        return function

    return register
