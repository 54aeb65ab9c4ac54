"""The keys of Quark's `extra_options`, and the conversion of its tensor types."""

from __future__ import annotations

from enum import Enum
from typing import Any

from nc_onnx.compat._options import checked
from nc_onnx.compat.quark._config import ExtendedQuantType
from nc_onnx.config import QuantType
from nc_onnx.errors import ConfigError

_HALF_TYPES = {"QFloat16": "fp16", "QBFloat16": "bf16"}
_SWITCHES = (
    *("ActivationSymmetric", "WeightSymmetric", "QuantizeBias", "Int32Bias", "SimplifyModel"),
    *("RemoveQDQConvRelu", "RemoveQDQConvClip", "AddQDQPairToWeight", "DedicatedQDQPair"),
    *("ForceQuantizeNoInputCheck", "QuantizeAllOpTypes", "CalibMovingAverage", "UseRandomData"),
    *("BiasCorrection", "UseMatMulNBits", "MatMulConstBOnly", "BF16QDQToCast"),
)
SCHEMA: dict[str, Any] = {
    **dict.fromkeys(_SWITCHES, bool),
    "Percentile": float,
    "CalibDataSize": int,
    "SmoothAlpha": float,
    "CLESteps": int,
    "RConfigPath": Any,
    "MixedPrecisionTensor": dict[Any, list[str]],
    "MatMulNBitsParams": {"GroupSize": int, "Bits": int, "Symmetric": bool, "Algorithm": str},
    "FastFinetune": {
        "OptimAlgorithm": str,
        "NumIterations": int,
        "LearningRate": float,
        "BatchSize": int,
    },
    "AutoMixprecision": {
        "ActTargetQuantType": Any,
        "WeightTargetQuantType": Any,
        "L2Target": float,
        "Top1AccTarget": float,
        "EvaluateFunction": Any,
    },
}


def tensor_type(given: Any, name: str) -> QuantType | str:
    """Convert one of Quark's types to a QuantType, "fp16" or "bf16". Errors call it `name`."""
    spelling = given.name if isinstance(given, Enum) else str(given)
    if spelling in _HALF_TYPES:
        return _HALF_TYPES[spelling]
    if spelling in ExtendedQuantType.__members__.keys() - QuantType.__members__.keys():
        raise ConfigError(
            f"{name}={spelling} needs AMD's custom operators, which nc_onnx does not write. Use a "
            "4-, 8- or 16-bit integer type, QFloat16 or QBFloat16."
        )
    found: QuantType = checked(spelling, QuantType, name)
    return found
