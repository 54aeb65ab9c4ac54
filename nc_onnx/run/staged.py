"""Register the steps of a staged algorithm, as one callable entry of `algos_mapping`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import onnx
import onnx_ir as ir

from nc_onnx.calibration.statistics import Need
from nc_onnx.config import BaseConfig, as_config, config_class
from nc_onnx.errors import ConfigError
from nc_onnx.files import guarded
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.settings import Arguments, Settings
from nc_onnx.fitting.stages import Stage, StageStep
from nc_onnx.graph.loading import ModelSource
from nc_onnx.graph.saving import to_proto
from nc_onnx.registry import algos_mapping, load_before_registering
from nc_onnx.run.application import Application

_Function = TypeVar("_Function", bound=Callable[..., Any])


class StagedAlgorithm:
    """An entry of `algos_mapping` made of steps. Like any entry, it can be called on a model."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.__name__ = name
        self.stage_steps: dict[Stage, StageStep] = {}

    def __call__(
        self,
        model: ModelSource,
        quant_config: BaseConfig | Mapping[str, Any] | None = None,
        calibration_data_reader: Any = None,
    ) -> onnx.ModelProto:
        """Run this algorithm alone, without verification.

        Args:
            model: One model: a path, a ModelProto or its bytes. It is never changed.
            quant_config: The algorithm's config or its fields, or a sum that has its config.
            calibration_data_reader: Samples, in any form that `quantize` takes.
        """
        expected = config_class(self.name)
        config = {} if quant_config is None else quant_config
        if isinstance(config, Mapping) and self.name not in config:
            config = expected.from_dict(config)
        own = next((part for part in as_config(config).parts if isinstance(part, expected)), None)
        if own is None:
            raise ConfigError(f"{self.name} takes a {expected.__name__}, not {quant_config!r}.")
        with guarded():
            app = Application.open(model, Arguments(), configs=own, data=calibration_data_reader)
            return to_proto(app.only_run(self.name).quantize([(self, own)], last=True).model)


def register_stage(
    name: str,
    stage: Stage,
    *,
    needs: Callable[[Context, Any], Iterable[Need]] | None = None,
    check: Callable[[ir.Model, Settings, Any], None] | None = None,
) -> Callable[[_Function], _Function]:
    """Register `step(context, config)` as what an algorithm does in one stage.

    For example, this rounds each weight with scales that minimise its squared error:

        @register_stage("clip", Stage.ROUND)
        def clip(context, config):
            for layer, _ in context.select(config):
                if spec := context.plan.weight_spec(layer):
                    matrix = layer.matrix()
                    scales = fit_scales(matrix, spec, importance=np.ones(layer.columns))
                    context.set_weight(layer, round_weight(matrix, spec, scales))

        nc_onnx.quantize("model.onnx", config={"rtn": {}, "clip": {}})

    Args:
        name: The algorithm's name in configs. Its first step creates its entry in `algos_mapping`.
        stage: When the step runs. A second step for the same stage replaces the first.
        needs: `needs(context, config)` lists the statistics that the step will ask for, so that
            one run of the model collects them for all algorithms.
        check: `check(model, settings, config)` may refuse the user's model with a ConfigError,
            before any samples are read or generated.
    """
    # The algorithm belongs to the module that registers it, even if the step is one of ours.
    module = sys._getframe(1).f_globals.get("__name__", "__main__")

    def register(function: _Function) -> _Function:
        load_before_registering()
        algorithm = dict.get(algos_mapping, name)
        if not isinstance(algorithm, StagedAlgorithm):
            algorithm = StagedAlgorithm(name)
            algorithm.__doc__ = function.__doc__
            algorithm.__module__ = module
            algos_mapping[name] = algorithm
        algorithm.stage_steps[Stage(stage)] = StageStep(function, needs, check)
        return function

    return register
