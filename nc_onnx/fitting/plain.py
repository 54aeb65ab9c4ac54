"""Run an algorithm that is a plain function, `function(model, quant_config) -> ModelProto`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir

from nc_onnx.config import BaseConfig
from nc_onnx.data import CalibrationDataReader, Samples
from nc_onnx.errors import PluginError
from nc_onnx.fitting.context import Context
from nc_onnx.graph.loading import load_model
from nc_onnx.graph.saving import to_proto


class _Reader(CalibrationDataReader):
    """The samples, as the rewindable reader that such functions expect."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self.rewind()

    def get_next(self) -> dict[str, Any] | None:
        return next(self._remaining, None)

    def rewind(self) -> None:
        self._remaining = iter(self._samples)


def run_function(
    context: Context, model: ir.Model, function: Callable[..., Any], config: BaseConfig
) -> ir.Model:
    """Call a plain algorithm on a copy of a model.

    Args:
        context: Gives the samples, for a function that takes `calibration_data_reader`.
        model: The model, which is not changed.
        function: The algorithm. It returns a ModelProto, or an object with one as `model`.
        config: The algorithm's config.

    Returns:
        The model that the function returned.
    """
    parameters = inspect.signature(function).parameters
    reader = parameters.get("calibration_data_reader")
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    options: dict[str, Any] = {}
    if (reader is not None and reader.default is reader.empty) or (
        context.samples is not None and (reader is not None or takes_any)
    ):
        options["calibration_data_reader"] = _Reader(context.require_samples(config.name))
    context.resolve(config)
    result = function(to_proto(model), config, **options)
    result = getattr(result, "model", result)
    if not isinstance(result, onnx.ModelProto):
        raise PluginError(
            f"The algorithm {config.name!r} returned {type(result).__name__}. "
            "It must return an onnx.ModelProto."
        )
    return load_model(result, check_weights=False)
