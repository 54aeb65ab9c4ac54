"""Read Quark's untyped options and its enums."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from typing import Any

from nc_onnx.compat.quark._config import ExtendedQuantType
from nc_onnx.config import QuantType, coerce
from nc_onnx.errors import ConfigError, suggest

_HALF_TYPES = {"QFloat16": "fp16", "QBFloat16": "bf16"}
_SWITCHES = (
    *("ActivationSymmetric", "WeightSymmetric", "QuantizeBias", "Int32Bias", "SimplifyModel"),
    *("RemoveQDQConvRelu", "RemoveQDQConvClip", "AddQDQPairToWeight", "DedicatedQDQPair"),
    *("ForceQuantizeNoInputCheck", "QuantizeAllOpTypes", "CalibMovingAverage", "UseRandomData"),
    *("BiasCorrection", "UseMatMulNBits", "MatMulConstBOnly", "BF16QDQToCast"),
)
#: Each key's type, or the keys of the dict that it holds.
_SCHEMA: dict[str, Any] = {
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


def checked(value: Any, hint: Any, name: str) -> Any:
    """A copy of `value` as the type `hint`, or an error that names it."""
    try:
        return coerce(value, hint)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


class Options:
    """A checked copy of `extra_options` that remembers which keys were read."""

    def __init__(
        self, given: Any, schema: Mapping[str, Any] = _SCHEMA, name: str = "extra_options"
    ) -> None:
        self._values: dict[str, Any] = {}
        self._name, self._read = name, set[str]()
        for key, value in (checked(given, dict | None, name) or {}).items():
            if key not in schema:
                raise ConfigError(f"{name}[{key!r}] is not supported. {suggest(str(key), schema)}")
            if isinstance(schema[key], dict):
                self._values[key] = Options(value, schema[key], key)
            elif value is not None:
                self._values[key] = checked(value, schema[key], f"{name}[{key!r}]")

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._values.get(key, default)

    def section(self, key: str) -> Options:
        found: Options = self.get(key, Options({}))
        return found

    def unread(self) -> list[str]:
        """The keys that were given, and that nothing asked for."""
        names = []
        for key, value in self._values.items():
            if key not in self._read:
                names.append(f"{self._name}[{key!r}]")
            elif isinstance(value, Options):
                names.extend(value.unread())
        return names


def tensor_type(given: Any, name: str) -> QuantType | str:
    """An integer type of ours, or "fp16" or "bf16"."""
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
