"""quantize, and its optimization levels."""

from __future__ import annotations

import os
from typing import Any

import onnx
import onnxruntime

import nc_onnx
from nc_onnx.config import BaseConfig, ComposableConfig, ConfigLike, LayerConfig, as_config
from nc_onnx.errors import ConfigError
from nc_onnx.files import guarded
from nc_onnx.graph.loading import ModelSource
from nc_onnx.graph.model import ONNXModel

_Level = onnxruntime.GraphOptimizationLevel
BASIC = _Level.ORT_ENABLE_BASIC
# The runtime's own fusions are left to the runtime: they would tie the file to one provider.
_PREPARATION: dict[Any, dict[str, bool]] = {
    _Level.ORT_DISABLE_ALL: {"fold_batch_norm": False},
    _Level.ORT_ENABLE_BASIC: {},
    _Level.ORT_ENABLE_EXTENDED: {"merge_duplicate_nodes": True},
    _Level.ORT_ENABLE_ALL: {"merge_duplicate_nodes": True},
}


def at_level(config: ConfigLike, level: Any) -> BaseConfig:
    """The config, with the fields that stand for an `optimization_level`."""
    if not isinstance(level, _Level) or level not in _PREPARATION:
        raise ConfigError(
            "optimization_level must be onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, "
            f"ORT_ENABLE_BASIC, ORT_ENABLE_EXTENDED or ORT_ENABLE_ALL, not {level!r}."
        )
    parts = as_config(config).parts
    fields = _PREPARATION[level]
    first = next((i for i, part in enumerate(parts) if isinstance(part, LayerConfig)), None)
    if first is not None:
        parts[first] = parts[first].replace(**fields)
    elif fields:
        raise ConfigError("optimization_level needs a quantizing config in quant_config.")
    return ComposableConfig(parts)


def quantize(
    model_input: ModelSource | ONNXModel,
    model_output: str | os.PathLike[str],
    quant_config: ConfigLike,
    optimization_level: Any = BASIC,
) -> None:
    """Quantize a model into a file. The samples are the config's `calibration_data_reader`."""
    with guarded():
        nc_onnx.quantize(model_input, model_output, at_level(quant_config, optimization_level))


def _quantize(
    model_input: ModelSource | ONNXModel,
    quant_config: ConfigLike,
    calibration_data_reader: Any = None,
) -> onnx.ModelProto:
    """Run each algorithm of a config, or of its dict form, and return the model."""
    data = calibration_data_reader
    return nc_onnx.quantize(model_input, None, quant_config, data=data, verify=False).model
