"""The config fields that stand for Neural Compressor's `optimization_level`."""

from __future__ import annotations

from typing import Any

import onnxruntime

from nc_onnx.config import BaseConfig, ComposableConfig, ConfigLike, LayerConfig, as_config
from nc_onnx.errors import ConfigError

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
    if not (fields := _PREPARATION[level]):
        return as_config(config)
    parts = as_config(config).parts
    first = next((i for i, part in enumerate(parts) if isinstance(part, LayerConfig)), None)
    if first is None:
        raise ConfigError("optimization_level needs a quantizing config, such as static_quant.")
    parts[first] = parts[first].replace(**fields)
    return parts[0] if len(parts) == 1 else ComposableConfig(parts)
