"""The configs of static, dynamic and weight-only quantization.

A field that defaults to None is decided by the target.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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
from nc_onnx.config.scales import read_scales
from nc_onnx.config.selectors import select
from nc_onnx.errors import ConfigError, suggest
from nc_onnx.registry import PRIORITY_RTN, observers, register_config

MOVING_AVERAGE = "moving_average"
HalfType = Literal["fp16", "bf16"]

# The keys of Neural Compressor's `extra_options`, each with the field that it sets.
_EXTRA_OPTIONS = {
    "ActivationSymmetric": "activation_symmetric",
    "WeightSymmetric": "weight_symmetric",
    "AddQDQPairToWeight": "add_qdq_pair_to_weight",
    "DedicatedQDQPair": "dedicated_qdq_pair",
    "QuantizeBias": "quantize_bias",
    "MatMulConstBOnly": "matmul_const_b_only",
}


@dataclass(kw_only=True)
class LayerConfig(BaseConfig):
    """The base of configs that choose which nodes to quantize.

    Its fields narrow the selection, and say how the float model is prepared. Of combined
    configs, one says the latter for all.
    """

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
        "tensor_scales",
        "extra_op_types_to_quantize",
        "input_nodes",
        "output_nodes",
        "subgraphs_to_exclude",
        "min_elements",
        "fold_batch_norm",
        "merge_duplicate_nodes",
        "convert_fp16_to_fp32",
        "convert_nchw_to_nhwc",
    )

    #: Only nodes of these types are quantized.
    op_types_to_quantize: Sequence[str] | None = None
    #: Only these nodes are quantized. An expression must match the whole name.
    nodes_to_quantize: Sequence[str] | None = None
    #: These nodes stay float. An expression must match the whole name.
    nodes_to_exclude: Sequence[str] | None = None
    #: Whether the last linear layer is quantized.
    quant_last_matmul: bool = True
    #: Only the nodes on a path from one of `input_nodes` to one of `output_nodes` are quantized.
    input_nodes: Sequence[str] | None = None
    #: See `input_nodes`.
    output_nodes: Sequence[str] | None = None
    #: Regions that stay float, each as a pair of ([start nodes], [end nodes]).
    subgraphs_to_exclude: tuple[Sequence[Sequence[str]], ...] | None = None
    #: Layers with fewer weights stay float.
    min_elements: int = 0
    #: Whether each BatchNormalization is folded into the layer before it.
    fold_batch_norm: bool | None = None
    #: Whether nodes that compute the same are merged.
    merge_duplicate_nodes: bool | None = None
    #: Whether float16 inputs, outputs and constants become float32.
    convert_fp16_to_fp32: bool | None = None
    #: Whether inputs and outputs of four axes get their channels last.
    convert_nchw_to_nhwc: bool | None = None

    def __post_init__(self) -> None:
        # A list would be taken for a list of alternatives.
        if isinstance(self.subgraphs_to_exclude, list):
            self.subgraphs_to_exclude = tuple(self.subgraphs_to_exclude)
        super().__post_init__()
        paired = all(len(pair) == 2 and all(pair) for pair in self.subgraphs_to_exclude or ())
        self.require(paired, "subgraphs_to_exclude", "pairs of ([start nodes], [end nodes])")
        sizes = self.min_elements if isinstance(self.min_elements, list) else [self.min_elements]
        self.require(min(sizes) >= 0, "min_elements", "0 or more")

    def resolve(self, nodes: Mapping[str, str]) -> dict[str, Self | str]:
        chosen = super().resolve(nodes)
        extra = getattr(self, "extra_op_types_to_quantize", None) or ()
        if self.op_types_to_quantize and "*" not in extra:
            types = {*self.op_types_to_quantize, *extra}
            chosen = {name: config for name, config in chosen.items() if nodes[name] in types}
        if self.nodes_to_quantize:
            named = {n for s in self.nodes_to_quantize for n in select(s, nodes, whole=True)}
            chosen = {name: config for name, config in chosen.items() if name in named}
        for selector in self.nodes_to_exclude or ():
            chosen.update(dict.fromkeys(select(selector, nodes, whole=True), "fp32"))
        return chosen


@dataclass(kw_only=True)
class IntegerConfig(LayerConfig):
    """The base of the configs whose layers compute on integers, statically or dynamically.

    Its fields describe the weights. The target decides those that are left at None.
    """

    #: int8 or uint8. Static Q/DQ also takes 4- and 16-bit types, and on `tensorrt` float8.
    weight_type: QuantType = QuantType.QInt8
    #: Whether the range is centred on zero. On `cpu` it is for signed types and per-channel Convs.
    weight_symmetric: bool | None = None
    #: Use only the levels of this many bits, within `weight_type`.
    weight_range_bits: Literal[2, 4] | None = None
    #: Whether products of two activations stay float. By default they do, unless they are selected
    #: by name or by type.
    matmul_const_b_only: bool | None = None
    #: Whether each output channel has a scale of its own, as it has on `cpu`.
    per_channel: bool | None = None
    #: Whether int8 weights stay within ±64, as they do wherever a kernel could saturate.
    reduce_range: bool | None = None
    #: Whether scales are powers of two, and how they are chosen.
    power_of_two: PowerOfTwo | None = None
    #: As `providers` of `quantize`.
    execution_provider: str | None = None
    #: As `external_data` of `quantize`.
    use_external_data_format: bool | None = None
    #: Neural Compressor's keys for the fields of this class. Any other key is an error.
    extra_options: Mapping[str, Any] | None = None
    #: Where the target limits weights to ±64, limit each adjacent pair's sum to ±128 instead. x86
    #: kernels without VNNI add just those two products in 16 bits, so on onnxruntime this is as
    #: safe, and about 3 dB finer.
    safe_pairs: bool = False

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
        narrowed = self.weight_range_bits is not None
        self.require(not (narrowed and self.reduce_range), "reduce_range", "off for fewer bits")
        chosen = (self.reduce_range, self.power_of_two, self.weight_range_bits)
        is_plain = self.weight_type is QuantType.QInt8 and False not in (
            self.per_channel,
            self.weight_symmetric,
        )
        usable = is_plain and all(value is None for value in chosen)
        self.require(
            usable or not self.safe_pairs, "safe_pairs", "off unless weights are the default kind"
        )


@register_config(algo_name="static_quant", priority=40)
@dataclass(kw_only=False)
class StaticQuantConfig(IntegerConfig):
    """Integer weights, and integer activations with ranges fixed by calibration."""

    transient_fields: ClassVar[tuple[str, ...]] = ("calibration_data_reader",)

    #: The samples, in place of `data`. They are not stored with the config.
    calibration_data_reader: Any = None
    #: "minmax", "percentile", "entropy", "mse", "moving_average" or the name of a registered
    #: observer. `{name: {setting: value}}` gives it settings.
    calibrate_method: str | Mapping[str, Mapping[str, Any]] = CalibrationMethod.MinMax
    #: Q/DQ pairs, or for 8-bit types also integer operators.
    quant_format: QuantFormat = QuantFormat.QDQ
    #: Any 4-, 8- or 16-bit type, and uint8 on `cpu`. Only 8 bits get integer kernels.
    activation_type: QuantType | None = None
    #: Whether the range is centred on zero. On `cpu` it is for signed types.
    activation_symmetric: bool | None = None
    #: For the method of that name. It is 99.999 unless it is set.
    percentile: float | None = None
    #: How many of the samples are used. By default all are.
    calibration_sampling_size: int | None = None
    #: Whether biases are quantized, as they are on `cpu`.
    quantize_bias: bool | None = None
    #: Whether every supported operator is quantized, even where no integer kernel results.
    quantize_all: bool | None = None
    #: Quantize a layer's output even where no integer node reads it, so a MatMul is QLinearMatMul.
    quantize_outputs: bool = field(default=False, kw_only=True)
    #: Whether Relu and Clip, or which of the two, share the scale of the operator before them.
    fold_activations: bool | Sequence[Literal["Relu", "Clip"]] = True
    #: Whether each consumer of a tensor gets a Q/DQ pair of its own.
    dedicated_qdq_pair: bool | None = None
    #: Whether weights stay float, behind a Q/DQ pair.
    add_qdq_pair_to_weight: bool | None = None
    #: Another type for some tensors, by name.
    tensor_types: Mapping[str, QuantType | HalfType] | None = None
    #: If False, a quantized bias has the weight's type and a scale of its own.
    int32_bias: bool | None = None
    #: Operator types to quantize even where no integer kernel results. "*" is every supported type.
    extra_op_types_to_quantize: Sequence[str] | None = None
    #: Scales to use in place of calibrated ones: a dict by tensor name, or the path of a file that
    #: `save_scales` wrote.
    tensor_scales: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.tensor_scales is not None:
            self.tensor_scales = read_scales(self.tensor_scales)
        super().__post_init__()
        methods: Any = self.calibrate_method
        is_list = isinstance(methods, list)
        named: Any = [_observer(method) for method in (methods if is_list else [methods])]
        self.calibrate_method = named if is_list else named[0]

    def validate(self) -> None:
        super().validate()
        if self.percentile is not None:
            self.require(50 < self.percentile <= 100, "percentile", "above 50 and at most 100")
            is_used = _observer(self.calibrate_method) == CalibrationMethod.Percentile
            self.require(is_used, "calibrate_method", "'percentile' when percentile is set")
        size = self.calibration_sampling_size
        self.require(size is None or size > 0, "calibration_sampling_size", "positive")
        activations = [
            self.activation_type or QuantType.QUInt8,
            *(t for t in (self.tensor_types or {}).values() if isinstance(t, QuantType)),
        ]
        self.require(all(t.bits >= 4 for t in activations), "activation_type", "4 bits or wider")
        if QuantType.QFloat8 in (self.weight_type, *activations):
            self._validate_float8(activations)
        if self.quant_format is QuantFormat.QOperator:
            self._validate_operator_format(activations)

    def _validate_float8(self, activations: list[QuantType]) -> None:
        is_alone = {self.weight_type, *activations} == {QuantType.QFloat8}
        self.require(is_alone, "weight_type", "float8 together with activation_type, or neither")
        self.require(self.quant_format is QuantFormat.QDQ, "quant_format", "'qdq' for float8")
        for name in ("reduce_range", "weight_range_bits", "quantize_bias"):
            self.require(not getattr(self, name), name, "off for float8")
        for name in ("weight_symmetric", "activation_symmetric"):
            self.require(getattr(self, name) is not False, name, "on for float8")

    def _validate_operator_format(self, activations: list[QuantType]) -> None:
        all_bytes = all(dtype.bits == 8 for dtype in (self.weight_type, *activations))
        self.require(all_bytes, "quant_format", "'qdq' for 4- and 16-bit types")
        for name in ("add_qdq_pair_to_weight", "dedicated_qdq_pair"):
            self.require(not getattr(self, name), name, "off in the QOperator format")
        for name in ("quantize_bias", "int32_bias"):
            self.require(getattr(self, name) is not False, name, "on in the QOperator format")
        has_kernel = self.weight_type.signed or not activations[0].signed
        self.require(has_kernel, "weight_type", "int8 for integer operators on int8 activations")


def _observer(method: str | Mapping[str, Mapping[str, Any]]) -> Any:
    """Check a `calibrate_method` and its settings, and spell its name as it is registered."""
    if isinstance(method, str):
        return _observer_name(method)
    if len(method) != 1:
        raise ConfigError(f"calibrate_method takes one observer with its settings, not {method!r}.")
    ((spelling, settings),) = method.items()
    name = _observer_name(str(spelling))
    if name in (*CalibrationMethod, MOVING_AVERAGE):
        if settings:
            raise ConfigError(f"The built-in observer {name} takes no settings, only fields.")
        return name
    signature = inspect.signature(observers[name])
    try:
        signature.bind(None, None, **settings)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[2:]) or "none"
        raise ConfigError(f"The observer {name!r} {error}. Its settings: {known}.") from None
    return {str(name): dict(settings)} if settings else name


def _observer_name(method: str) -> str:
    spelling = "entropy" if method.strip().lower() == "kl" else method.strip()
    if spelling.lower() in set(CalibrationMethod):
        return CalibrationMethod(spelling.lower())
    if spelling.lower() == MOVING_AVERAGE:
        return MOVING_AVERAGE
    if spelling not in observers:
        choices = dict.fromkeys([*map(str, CalibrationMethod), *observers])
        raise ConfigError(f"Unknown calibrate_method {method!r}. {suggest(method, choices)}")
    return spelling


@register_config(algo_name="dynamic_quant", priority=30)
@dataclass(kw_only=True)
class DynamicQuantConfig(IntegerConfig):
    """Integer weights, and uint8 activations whose range is measured on every run."""

    #: Give each row of an input its own scale, so that a batch's rows do not share one. A layer
    #: whose integer kernel takes no such scales computes in float.
    row_scales: bool = False
    #: Only store the weights of a product that the target's costs predict to be faster in float.
    float_where_faster: bool = False

    def validate(self) -> None:
        super().validate()
        has_weights = not self.row_scales or self.matmul_const_b_only is not False
        self.require(has_weights, "matmul_const_b_only", "on or unset with row_scales")
        self.require(
            self.weight_type in ("int8", "uint8"), "weight_type", "int8 or uint8 (see rtn for less)"
        )


@dataclass
class WeightOnlyConfig(LayerConfig):
    """The base of configs that store weights as integers and leave activations in float.

    Its fields describe how the weights are stored.
    """

    #: "fp32" leaves the node as it is.
    weight_dtype: Literal["int", "fp32"] = "int"
    #: A width other than 2, 4 or 8 is stored in the next wider type, and uses fewer of its levels.
    weight_bits: Literal[2, 3, 4, 5, 6, 7, 8] = 4
    #: How many weights share a scale. It need not divide the row, and -1 is a whole channel.
    weight_group_size: int = 32
    #: If False, each group has a zero point.
    weight_sym: bool = True
    #: Activations stay float. Neural Compressor has this field.
    act_dtype: Literal["fp32"] = "fp32"
    #: How MatMulNBits computes: 4 in int8, as on `cpu`, and 1 in float32. onnxruntime has no fast
    #: kernel for 8-bit weights at the lower levels.
    accuracy_level: Literal[0, 1, 2, 3, 4] | None = None
    #: As `providers` of `quantize`.
    providers: Sequence[str] | None = None
    #: Keep each layer's result in a temporary file, whatever the model's size. GPTQ then also holds
    #: one Hessian at a time. The output is the same.
    layer_wise_quant: bool = False
    #: If False, the whole tensor has one scale.
    per_channel: bool = True
    #: MatMulNBits, DequantizeLinear, or a Cast that onnxruntime folds as it loads the model. "auto"
    #: is MatMulNBits where the target and the layer allow it, and otherwise the Cast.
    weight_format: WeightFormat = WeightFormat.Auto
    #: The least bits of an embedding table that is also the output layer.
    tied_bits: Literal[2, 4, 8] = 8
    #: The type that holds the levels. By default it has `weight_bits`, and is signed if symmetric.
    storage_type: Literal["int8", "uint8", "int4", "uint4"] | None = None

    def validate(self) -> None:
        if self.storage_type is not None:
            is_wide = QuantType(self.storage_type).bits >= self.weight_bits
            self.require(is_wide, "storage_type", "as wide as weight_bits")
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

    #: Search the scale of each symmetric group below 8 bits, which may then be negative.
    scale_search: bool = False

    def validate(self) -> None:
        super().validate()
        is_stored = self.weight_format is not WeightFormat.DequantizeLinear
        has_groups = self.per_channel and self.weight_group_size > 0
        suits = self.weight_sym and self.weight_bits < 8 and has_groups and is_stored
        self.require(
            suits or not self.scale_search,
            "scale_search",
            "off unless weights are symmetric, below 8 bits, in groups and not dequantize_linear",
        )
