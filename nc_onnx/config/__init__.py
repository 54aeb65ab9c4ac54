"""Validated, serialisable configs."""

from nc_onnx.config.base import BaseConfig, ComposableConfig, ConfigLike, as_config, config_class
from nc_onnx.config.builtin import (
    DynamicQuantConfig,
    IntegerConfig,
    LayerConfig,
    RTNConfig,
    StaticQuantConfig,
    WeightOnlyConfig,
)
from nc_onnx.config.enums import (
    CalibrationMethod,
    PowerOfTwo,
    QuantFormat,
    QuantType,
    WeightFormat,
)

__all__ = [
    "BaseConfig",
    "CalibrationMethod",
    "ComposableConfig",
    "ConfigLike",
    "DynamicQuantConfig",
    "IntegerConfig",
    "LayerConfig",
    "PowerOfTwo",
    "QuantFormat",
    "QuantType",
    "RTNConfig",
    "StaticQuantConfig",
    "WeightFormat",
    "WeightOnlyConfig",
    "as_config",
    "config_class",
]
