"""The entry points of ONNX Neural Compressor and Intel Neural Compressor that differ from ours.

Their other names, such as RTNConfig and register_algo, are `nc_onnx`'s own and can be imported
from here too.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

import onnx
import onnxruntime

import nc_onnx
from nc_onnx.config import (
    ComposableConfig,
    ConfigLike,
    LayerConfig,
    QuantFormat,
    as_config,
    builtin,
)
from nc_onnx.errors import ConfigError
from nc_onnx.files import guarded
from nc_onnx.graph.loading import ModelSource
from nc_onnx.graph.model import ONNXModel

__all__ = ["DynamicQuantConfig", "StaticQuantConfig", "quantize"]

_Level = onnxruntime.GraphOptimizationLevel
# The runtime's own fusions are left to the runtime: they would tie the file to one provider.
_PREPARATION: dict[Any, dict[str, bool]] = {
    _Level.ORT_DISABLE_ALL: {"fold_batch_norm": False},
    _Level.ORT_ENABLE_BASIC: {},
    _Level.ORT_ENABLE_EXTENDED: {"merge_duplicate_nodes": True},
    _Level.ORT_ENABLE_ALL: {"merge_duplicate_nodes": True},
}


@dataclass(eq=False)
class StaticQuantConfig(builtin.StaticQuantConfig):
    """Ours, with Neural Compressor's defaults: integer operators, per-tensor, 100 batches."""

    quant_format: QuantFormat = QuantFormat.QOperator
    calibration_sampling_size: int | None = 100
    per_channel: bool | None = field(default=False, kw_only=True)


@dataclass(eq=False, kw_only=True)
class DynamicQuantConfig(builtin.DynamicQuantConfig):
    """Ours, with Neural Compressor's default of one scale per weight."""

    per_channel: bool | None = False


def quantize(
    model_input: ModelSource | ONNXModel,
    model_output: str | os.PathLike[str],
    quant_config: ConfigLike,
    optimization_level: Any = _Level.ORT_ENABLE_BASIC,
) -> None:
    """Quantize a model into a file. The samples are the config's `calibration_data_reader`."""
    if not isinstance(optimization_level, _Level) or optimization_level not in _PREPARATION:
        raise ConfigError(
            "optimization_level must be onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, "
            f"ORT_ENABLE_BASIC, ORT_ENABLE_EXTENDED or ORT_ENABLE_ALL, not {optimization_level!r}."
        )
    with guarded():
        parts, fields = as_config(quant_config).parts, _PREPARATION[optimization_level]
        first = next((i for i, part in enumerate(parts) if isinstance(part, LayerConfig)), None)
        if first is not None:
            parts[first] = parts[first].replace(**fields)
        elif fields:
            raise ConfigError("optimization_level needs a quantizing config in quant_config.")
        nc_onnx.quantize(model_input, model_output, ComposableConfig(parts))


def _quantize(
    model_input: ModelSource | ONNXModel,
    quant_config: ConfigLike,
    calibration_data_reader: Any = None,
) -> onnx.ModelProto:
    """Run each algorithm of a config, or of its dict form, and return the model."""
    data = calibration_data_reader
    return nc_onnx.quantize(model_input, None, quant_config, data=data, verify=False).model


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(nc_onnx, name)
