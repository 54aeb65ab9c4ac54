"""Parse the `extra_options` and the enums that several other quantizers have in common."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from nc_onnx.config import QuantFormat, WeightFormat, coerce
from nc_onnx.errors import ConfigError, suggest
from nc_onnx.ops.table import OPERATORS, Role


def checked(value: Any, hint: Any, name: str) -> Any:
    """Convert `value` to the type `hint`, or raise a ConfigError that names the option `name`."""
    try:
        return coerce(value, hint)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


class Options:
    """A checked copy of `extra_options` that remembers which keys were read."""

    def __init__(self, given: Any, schema: Mapping[str, Any], name: str = "extra_options") -> None:
        """Check and copy options.

        Args:
            given: The user's dict, or None.
            schema: The type of each allowed key, or a further schema if the key holds a dict.
            name: What error messages call the dict.
        """
        self._values: dict[str, Any] = {}
        self._name = name
        self._read = set[str]()
        for key, value in (checked(given, dict | None, name) or {}).items():
            if key not in schema:
                raise ConfigError(f"{name}[{key!r}] is not supported. {suggest(str(key), schema)}")
            if isinstance(schema[key], dict):
                self._values[key] = Options(value, schema[key], key)
            elif value is not None:
                self._values[key] = checked(value, schema[key], f"{name}[{key!r}]")

    def get(self, key: str, default: Any = None) -> Any:
        """Return the value of `key`, or `default`, and record that the key was read."""
        self._read.add(key)
        return self._values.get(key, default)

    def section(self, key: str) -> Options:
        """Return the nested options under `key`, which are empty if it was not given."""
        found: Options = self.get(key, Options({}, {}))
        return found

    def unread(self) -> list[str]:
        """Return the keys that were given but never read, and so had no effect."""
        names = []
        for key, value in self._values.items():
            if key not in self._read:
                names.append(f"{self._name}[{key!r}]")
            elif isinstance(value, Options):
                names.extend(value.unread())
        return names


def movers() -> list[str]:
    """Return the operator types that only move data, which ForceQuantizeNoInputCheck quantizes."""
    return [
        row.op_type for row in OPERATORS.values() if row.role is Role.MOVER and row.outputs != 0
    ]


def weight_format(quant_format: Any) -> WeightFormat:
    """Return the WeightFormat that a weight-only quantizer means by its `quant_format`."""
    is_paired = checked(quant_format, QuantFormat, "quant_format") is QuantFormat.QDQ
    return WeightFormat.DequantizeLinear if is_paired else WeightFormat.MatMulNBits


def refuse_symmetric(activation_symmetric: Any) -> None:
    """Raise ConfigError if symmetric activations were asked of dynamic quantization."""
    if activation_symmetric:
        raise ConfigError(
            "ActivationSymmetric=True cannot be followed: DynamicQuantizeLinear is asymmetric. "
            "Turn it off, or quantize statically."
        )


def check_unpaired_outputs(op_types: Iterable[str]) -> None:
    """Raise ConfigError unless OpTypesToExcludeOutputQuantization holds by itself for these types.

    It does for products, whose output gets a pair only for an integer node that reads it.
    """
    if others := sorted(set(op_types) - {"MatMul", "Gemm"}):
        raise ConfigError(
            f"OpTypesToExcludeOutputQuantization takes MatMul and Gemm, and not {others[0]}, whose "
            "integer kernel needs a quantized output. Exclude those nodes to keep them in float."
        )


def refuse_ratios(ratios: Mapping[str, float] | None) -> None:
    """Raise ConfigError if `ratios`, the share of each weight's range to keep, clips any."""
    if any(ratio != 1 for ratio in (checked(ratios, dict | None, "ratios") or {}).values()):
        raise ConfigError("ratios is not supported. AWQ and GPTQ's mse search the clipping.")
