"""Neural Compressor's `quantize` and `_quantize`, and the meaning of `optimization_level`."""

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
# No level runs onnxruntime's fusions, because they would tie the file to one provider.
_PREPARATION: dict[Any, dict[str, bool]] = {
    _Level.ORT_DISABLE_ALL: {"fold_batch_norm": False},
    _Level.ORT_ENABLE_BASIC: {},
    _Level.ORT_ENABLE_EXTENDED: {"merge_duplicate_nodes": True},
    _Level.ORT_ENABLE_ALL: {"merge_duplicate_nodes": True},
}


def at_level(config: ConfigLike, level: Any) -> BaseConfig:
    """Return `config`, with the fields set that stand for the `optimization_level` `level`."""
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
    """Quantize a model, and write it to a file.

    Args:
        model_input: A path, a ModelProto or an ONNXModel. It is not changed.
        model_output: The path to write.
        quant_config: The config. Its `calibration_data_reader` gives the samples.
        optimization_level: One of onnxruntime's levels. ORT_DISABLE_ALL keeps BatchNorm unfolded,
            and the levels above basic also merge duplicate nodes.
    """
    with guarded():
        nc_onnx.quantize(model_input, model_output, at_level(quant_config, optimization_level))


def _quantize(
    model_input: ModelSource | ONNXModel,
    quant_config: ConfigLike,
    calibration_data_reader: Any = None,
) -> onnx.ModelProto:
    """Run each algorithm of a config, without verifying the result.

    Args:
        model_input: A path, a ModelProto or an ONNXModel. It is not changed.
        quant_config: The config, or its dict form.
        calibration_data_reader: The samples.

    Returns:
        The quantized model.
    """
    data = calibration_data_reader
    return nc_onnx.quantize(model_input, None, quant_config, data=data, verify=False).model
