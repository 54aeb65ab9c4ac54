"""AMD Quark's ONNX interface. docs/migration.md maps each field to ours."""

from nc_onnx.compat.quark._config import (
    Config,
    ExtendedQuantFormat,
    ExtendedQuantType,
    PowerOfTwoMethod,
    QuantizationConfig,
)
from nc_onnx.compat.quark._quantizer import ModelQuantizer
from nc_onnx.config import CalibrationMethod, QuantFormat, QuantType
from nc_onnx.data import CalibrationDataReader

__all__ = [
    "CalibrationDataReader",
    "CalibrationMethod",
    "Config",
    "ExtendedQuantFormat",
    "ExtendedQuantType",
    "ModelQuantizer",
    "PowerOfTwoMethod",
    "QuantFormat",
    "QuantType",
    "QuantizationConfig",
]
