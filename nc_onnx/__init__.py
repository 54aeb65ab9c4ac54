"""Post-training quantization of ONNX models.

Names are imported on first use, so that `nc-onnx --help` does not wait for onnxruntime.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import nc_onnx.telemetry as _telemetry  # noqa: F401  (it must precede onnxruntime)

if TYPE_CHECKING:
    from nc_onnx.adaptor._adaptor import ONNXRTAdaptor
    from nc_onnx.calibration.augment import ONNXRTAugment
    from nc_onnx.calibration.statistics import Statistics
    from nc_onnx.config import (
        BaseConfig,
        CalibrationMethod,
        ComposableConfig,
        DynamicQuantConfig,
        PowerOfTwo,
        QuantFormat,
        QuantType,
        RTNConfig,
        StaticQuantConfig,
        WeightFormat,
    )
    from nc_onnx.data import AudioFolder, CalibrationDataReader, ImageFolder, RandomData, TextFile
    from nc_onnx.errors import (
        AccuracyError,
        AlreadyQuantizedError,
        ConfigError,
        DataError,
        HubError,
        MissingExtraError,
        MissingFileError,
        ModelError,
        NcOnnxError,
        NcOnnxWarning,
        NothingToQuantizeError,
        OutputError,
        PluginError,
    )
    from nc_onnx.graph.model import ONNXModel
    from nc_onnx.quantizer.q_config import QuantizationMode
    from nc_onnx.quantizer.quantizer import Quantizer
    from nc_onnx.recording.starting import record
    from nc_onnx.registry import (
        algos_mapping,
        load_plugins,
        register_algo,
        register_config,
        register_observer,
        registered_configs,
    )
    from nc_onnx.report.model import Report
    from nc_onnx.run.entry import compare, quantize
    from nc_onnx.run.result import QuantizationResult
    from nc_onnx.tuning import (
        TuningConfig,
        TuningError,
        TuningResult,
        autotune,
        rank_layers,
        register_strategy,
        tune,
    )

__version__ = "0.2.0"

__all__ = [
    "AccuracyError",
    "AlreadyQuantizedError",
    "AudioFolder",
    "BaseConfig",
    "CalibrationDataReader",
    "CalibrationMethod",
    "ComposableConfig",
    "ConfigError",
    "DataError",
    "DynamicQuantConfig",
    "HubError",
    "ImageFolder",
    "MissingExtraError",
    "MissingFileError",
    "ModelError",
    "NcOnnxError",
    "NcOnnxWarning",
    "NothingToQuantizeError",
    "ONNXModel",
    "ONNXRTAdaptor",
    "ONNXRTAugment",
    "OutputError",
    "PluginError",
    "PowerOfTwo",
    "QuantFormat",
    "QuantType",
    "QuantizationMode",
    "QuantizationResult",
    "Quantizer",
    "RTNConfig",
    "RandomData",
    "Report",
    "StaticQuantConfig",
    "Statistics",
    "TextFile",
    "TuningConfig",
    "TuningError",
    "TuningResult",
    "WeightFormat",
    "algos_mapping",
    "autotune",
    "compare",
    "load_plugins",
    "quantize",
    "rank_layers",
    "record",
    "register_algo",
    "register_config",
    "register_observer",
    "register_strategy",
    "registered_configs",
    "tune",
]

_PUBLIC_MODULES = ("compat", "plugin", "tuning", "utility")
# Searched in order, the light ones first.
_MODULES = (
    "errors",
    "registry",
    "config",
    "recording.starting",
    "run.entry",
    "calibration.augment",
    "quantizer.q_config",
    "quantizer.quantizer",
    "data",
    "tuning",
    "adaptor._adaptor",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        modules = (importlib.import_module(f"nc_onnx.{module}") for module in _MODULES)
        return next(getattr(module, name) for module in modules if hasattr(module, name))
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"nc_onnx.{name}")
    if name.endswith("Config"):
        # The config classes of installed algorithms, such as GPTQConfig, come from the registry.
        for cls in importlib.import_module("nc_onnx.registry").config_classes.values():
            if name == cls.__name__:
                return cls
    raise AttributeError(f"module 'nc_onnx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PUBLIC_MODULES, "__version__"]
