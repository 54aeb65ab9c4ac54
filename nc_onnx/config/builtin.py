"""The configs of static, dynamic and weight-only quantization.

A field that defaults to None is decided by the target.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from nc_onnx.config._fields import coerce
from nc_onnx.config.base import BaseConfig
from nc_onnx.config.enums import (
    CalibrationMethod,
    PowerOfTwo,
    QuantFormat,
    QuantType,
    WeightFormat,
)
from nc_onnx.config.selectors import select
from nc_onnx.errors import ConfigError, suggest
from nc_onnx.registry import PRIORITY_RTN, observers, register_config

# Neural Compressor's untyped options that have a field here.
_EXTRA_OPTIONS = {
    "ActivationSymmetric": "activation_symmetric",
    "WeightSymmetric": "weight_symmetric",
    "AddQDQPairToWeight": "add_qdq_pair_to_weight",
    "DedicatedQDQPair": "dedicated_qdq_pair",
    "QuantizeBias": "quantize_bias",
}


@dataclass(kw_only=True)
class LayerConfig(BaseConfig):
    """The base of configs that choose which nodes to quantize."""

    model_level_fields: ClassVar[tuple[str, ...]] = (
        "white_list",
        "op_types_to_quantize",
        "nodes_to_quantize",
        "nodes_to_exclude",
        "quant_last_matmul",
        "providers",
        "execution_provider",
        "use_external_data_format",
        "calibration_sampling_size",
        "dedicated_qdq_pair",
        "tensor_types",
    )

    op_types_to_quantize: Sequence[str] | None = None
    nodes_to_quantize: Sequence[str] | None = None
    nodes_to_exclude: Sequence[str] | None = None
    quant_last_matmul: bool = True

    def resolve(self, nodes: Mapping[str, str]) -> dict[str, Self | str]:
        chosen = super().resolve(nodes)
        if self.op_types_to_quantize:
            chosen = {n: c for n, c in chosen.items() if nodes[n] in self.op_types_to_quantize}
        if self.nodes_to_quantize:
            named = {n for s in self.nodes_to_quantize for n in select(s, nodes, whole=True)}
            chosen = {name: config for name, config in chosen.items() if name in named}
        for selector in self.nodes_to_exclude or ():
            chosen.update(dict.fromkeys(select(selector, nodes, whole=True), "fp32"))
        return chosen


@dataclass(kw_only=True)
class IntegerConfig(LayerConfig):
    """What static and dynamic quantization share."""

    weight_type: QuantType = QuantType.QInt8
    weight_symmetric: bool | None = None
    per_channel: bool | None = None
    reduce_range: bool | None = None
    power_of_two: PowerOfTwo | None = None
    execution_provider: str | None = None
    use_external_data_format: bool | None = None
    extra_options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        known = {key: name for key, name in _EXTRA_OPTIONS.items() if hasattr(self, name)}
        for key, value in (coerce(self.extra_options, dict | None) or {}).items():
            if key not in known:
                raise ConfigError(f"extra_options has no key {key!r}. {suggest(key, known)}")
            setattr(self, known[key], value)
        self.extra_options = None
        super().__post_init__()

    def validate(self) -> None:
        self.require(self.weight_type.bits >= 4, "weight_type", "a 4-, 8- or 16-bit type")
        eight_bits = self.weight_type.bits == 8
        self.require(eight_bits or not self.reduce_range, "reduce_range", "off unless 8-bit")


@register_config(algo_name="static_quant", priority=40)
@dataclass(kw_only=False)
class StaticQuantConfig(IntegerConfig):
    """Integer weights, and integer activations with ranges fixed by calibration."""

    transient_fields: ClassVar[tuple[str, ...]] = ("calibration_data_reader",)

    calibration_data_reader: Any = None
    calibrate_method: str = CalibrationMethod.MinMax
    quant_format: QuantFormat = QuantFormat.QDQ
    activation_type: QuantType | None = None
    activation_symmetric: bool | None = None
    percentile: float | None = None
    calibration_sampling_size: int | None = None
    quantize_bias: bool | None = None
    quantize_all: bool | None = None
    fold_activations: bool = True
    dedicated_qdq_pair: bool | None = None
    add_qdq_pair_to_weight: bool | None = None
    tensor_types: Mapping[str, QuantType] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        methods: Any = self.calibrate_method
        is_list = isinstance(methods, list)
        named: Any = [_observer_name(method) for method in (methods if is_list else [methods])]
        self.calibrate_method = named if is_list else named[0]

    def validate(self) -> None:
        super().validate()
        if self.percentile is not None:
            self.require(50 < self.percentile <= 100, "percentile", "above 50 and at most 100")
            is_used = _observer_name(self.calibrate_method) == CalibrationMethod.Percentile
            self.require(is_used, "calibrate_method", "'percentile' when percentile is set")
        size = self.calibration_sampling_size
        self.require(size is None or size > 0, "calibration_sampling_size", "positive")
        activations = [
            self.activation_type or QuantType.QUInt8,
            *(self.tensor_types or {}).values(),
        ]
        self.require(all(t.bits >= 4 for t in activations), "activation_type", "4 bits or wider")
        if self.quant_format is QuantFormat.QOperator:
            self._validate_operator_format(activations)

    def _validate_operator_format(self, activations: list[QuantType]) -> None:
        all_bytes = all(dtype.bits == 8 for dtype in (self.weight_type, *activations))
        self.require(all_bytes, "quant_format", "'qdq' for 4- and 16-bit types")
        for name in ("add_qdq_pair_to_weight", "dedicated_qdq_pair"):
            self.require(not getattr(self, name), name, "off in the QOperator format")
        self.require(self.quantize_bias is not False, "quantize_bias", "on in the QOperator format")
        has_kernel = self.weight_type.signed or not activations[0].signed
        self.require(has_kernel, "weight_type", "int8 for integer operators on int8 activations")


def _observer_name(method: str) -> str:
    spelling = "entropy" if method.lower() == "kl" else method
    if spelling.lower() in set(CalibrationMethod):
        return CalibrationMethod(spelling.lower())
    if spelling not in observers:
        choices = dict.fromkeys([*map(str, CalibrationMethod), *observers])
        raise ConfigError(f"Unknown calibrate_method {method!r}. {suggest(method, choices)}")
    return spelling


@register_config(algo_name="dynamic_quant", priority=30)
@dataclass(kw_only=True)
class DynamicQuantConfig(IntegerConfig):
    """Integer weights, and uint8 activations whose range is measured on every run."""

    def validate(self) -> None:
        super().validate()
        self.require(self.weight_type.bits == 8, "weight_type", "int8 or uint8 (see rtn for less)")


@dataclass
class WeightOnlyConfig(LayerConfig):
    """The base of configs that store weights as integers and leave activations in float."""

    weight_dtype: Literal["int", "fp32"] = "int"
    weight_bits: Literal[2, 4, 8] = 4
    weight_group_size: int = 32
    weight_sym: bool = True
    act_dtype: Literal["fp32"] = "fp32"
    accuracy_level: Literal[0, 1, 2, 3, 4] | None = None
    providers: Sequence[str] | None = None
    layer_wise_quant: bool = False
    per_channel: bool = True
    weight_format: WeightFormat = WeightFormat.Auto
    tied_bits: Literal[2, 4, 8] = 8

    def validate(self) -> None:
        size = self.weight_group_size
        self.require(size == -1 or size > 1, "weight_group_size", "-1 (no groups) or above 1")
        ungrouped = size in (-1, WeightOnlyConfig.weight_group_size)
        self.require(self.per_channel or ungrouped, "weight_group_size", "-1 for per-tensor scales")
        if self.weight_format is WeightFormat.MatMulNBits:
            fits = size == -1 or size in (16, 32, 64, 128, 256)
            self.require(fits, "weight_group_size", "-1, 16, 32, 64, 128 or 256 for MatMulNBits")
        elif self.weight_format is not WeightFormat.Auto:
            self.require(not self.accuracy_level, "accuracy_level", "unset without MatMulNBits")


@register_config(algo_name="rtn", priority=PRIORITY_RTN)
@dataclass
class RTNConfig(WeightOnlyConfig):
    """Weight-only quantization by rounding to the nearest level. Needs no data."""
