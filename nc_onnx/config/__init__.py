"""The configs of algorithms, which are validated when made and can be stored as JSON."""

from nc_onnx.config._fields import coerce, fields_of, to_plain
from nc_onnx.config.base import FALLBACKS, BaseConfig, ComposableConfig, config_class
from nc_onnx.config.builtin import (
    DynamicQuantConfig,
    IntegerConfig,
    LayerConfig,
    RTNConfig,
    StaticQuantConfig,
    WeightOnlyConfig,
)
from nc_onnx.config.enums import CalibrationMethod, PowerOfTwo, QuantFormat, QuantType, WeightFormat
from nc_onnx.config.recipes import ConfigLike, as_config, compose
