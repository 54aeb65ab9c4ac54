"""Translate Quark's QuantizationConfig to an nc_onnx config and target."""

from __future__ import annotations

import dataclasses
import math
from enum import Enum
from typing import Any, Literal

from nc_onnx.compat._options import Options, checked, movers
from nc_onnx.compat.quark._config import ExtendedQuantFormat, PowerOfTwoMethod, QuantizationConfig
from nc_onnx.compat.quark._options import tensor_type
from nc_onnx.compat.quark._two_precisions import Precision, TwoPrecisions, mean_distance
from nc_onnx.config import BaseConfig, QuantType, as_config
from nc_onnx.errors import ConfigError, suggest
from nc_onnx.measure.judge import Outputs

Fields = dict[str, Any]

_SELECTORS = (
    *("op_types_to_quantize", "nodes_to_quantize", "nodes_to_exclude"),
    *("input_nodes", "output_nodes", "subgraphs_to_exclude"),
)
_STATIC_OPTIONS = {
    "QuantizeBias": "quantize_bias",
    "Int32Bias": "int32_bias",
    "AddQDQPairToWeight": "add_qdq_pair_to_weight",
    "DedicatedQDQPair": "dedicated_qdq_pair",
    "CalibDataSize": "calibration_sampling_size",
}
_NBITS_ALGORITHMS = {"DEFAULT": "rtn", "GPTQ": "gptq", "HQQ": "hqq"}
# Quark's CLESteps=-1 means "until nothing changes". `cle` stops by itself long before this many
# steps.
_UNTIL_SETTLED = 100


@dataclasses.dataclass
class Translation:
    """The nc_onnx config and target for Quark's settings, and any mixed-precision search."""

    config: BaseConfig
    target: str
    search: TwoPrecisions | None


def translate(quark: QuantizationConfig, options: Options) -> Translation:
    """Translate Quark's settings, or raise ConfigError for those that cannot be followed.

    Args:
        quark: The settings.
        options: Its checked `extra_options`, which record the keys that are used.
    """
    for field in dataclasses.fields(quark):
        if isinstance(field.default, bool):
            checked(getattr(quark, field.name), bool, field.name)
    if quark.quant_format is ExtendedQuantFormat.QOperator:
        raise ConfigError("ExtendedQuantFormat.QOperator is not supported. Use QDQ.")
    if not options.get("BF16QDQToCast", True):
        raise ConfigError("BF16QDQToCast=False needs AMD's custom operators. Leave it unset.")
    if quark.enable_npu_cnn and quark.enable_npu_transformer:
        raise ConfigError("Set only one of enable_npu_cnn and enable_npu_transformer.")
    recipe = _quantizing(quark, options)
    search = None
    if "static_quant" not in recipe and quark.specific_tensor_precision:
        raise ConfigError("specific_tensor_precision needs static quantization to integer types.")
    if not quark.use_dynamic_quant:
        recipe.update(_refinements(quark, options))
        if quark.include_auto_mp:
            search = _mix_precisions(quark, options, recipe)
    all_half = "half_precision" in recipe and recipe["half_precision"].get("weights", True)
    if all_half and recipe.keys() - {"half_precision", "cle", "rotation"}:
        raise ConfigError(
            "include_sq, include_fast_ft and BiasCorrection need an integer weight type."
        )
    return Translation(as_config(recipe), "npu" if quark.enable_npu_cnn else "cpu", search)


def _selection(quark: QuantizationConfig, options: Options) -> Fields:
    fields: Fields = {name: getattr(quark, name) or None for name in _SELECTORS}
    if quark.enable_npu_transformer and not quark.op_types_to_quantize:
        fields["op_types_to_quantize"] = ["Gemm", "MatMul"]
    return fields | {
        "fold_batch_norm": quark.optimize_model,
        "merge_duplicate_nodes": options.get("SimplifyModel", True),
        "convert_fp16_to_fp32": quark.convert_fp16_to_fp32,
        "convert_nchw_to_nhwc": quark.convert_nchw_to_nhwc,
    }


def _quantizing(quark: QuantizationConfig, options: Options) -> dict[str, Fields]:
    """The part of the recipe that decides the types of the weights and activations."""
    selection = _selection(quark, options)
    activations = tensor_type(quark.activation_type, "activation_type")
    weights = tensor_type(quark.weight_type, "weight_type")
    extra = checked(quark.extra_op_types_to_quantize or [], list[str], "extra_op_types_to_quantize")
    widened = dict(selection)
    if types := checked(
        selection["op_types_to_quantize"], list[str] | None, "op_types_to_quantize"
    ):
        widened["op_types_to_quantize"] = [*types, *extra]
    if quark.use_dynamic_quant:
        return {"dynamic_quant": widened | _weights(quark, options, weights, const_b_only=True)}
    if options.get("UseMatMulNBits"):
        return _matmul_nbits(widened, options.section("MatMulNBitsParams"))
    if isinstance(activations, QuantType) and isinstance(weights, QuantType):
        fields = _weights(quark, options, weights, quark.enable_npu_transformer)
        return {"static_quant": selection | fields | _static(quark, options, activations, extra)}
    if activations == weights:
        return {"half_precision": widened | {"dtype": weights}}
    if not isinstance(weights, QuantType) or weights.bits > 8:
        raise ConfigError(
            f"No operator takes {weights} weights with {activations} activations. Give both one "
            "float type, or use 4- or 8-bit weights."
        )
    stored = {
        "weight_bits": weights.bits,
        "storage_type": weights.value,
        "weight_sym": options.get("WeightSymmetric", weights.signed),
        "per_channel": quark.per_channel,
        "weight_group_size": -1,
        "weight_format": "dequantize_linear",
    }
    if quark.reduce_range:
        raise ConfigError("reduce_range is for integer activations. Turn it off.")
    rounded = {"dtype": activations, "weights": False}
    return {"rtn": widened | stored, "half_precision": widened | rounded}


def _weights(
    quark: QuantizationConfig, options: Options, dtype: QuantType | str, const_b_only: bool
) -> Fields:
    return {
        "weight_type": dtype,
        "weight_symmetric": options.get("WeightSymmetric"),
        "per_channel": quark.per_channel,
        "reduce_range": quark.reduce_range,
        "matmul_const_b_only": options.get("MatMulConstBOnly", const_b_only),
    }


def _static(
    quark: QuantizationConfig, options: Options, activations: QuantType, extra: list[str]
) -> Fields:
    fields = {name: options.get(key) for key, name in _STATIC_OPTIONS.items()}
    fields |= _calibration(quark, options)
    if options.get("ForceQuantizeNoInputCheck") and not quark.op_types_to_quantize:
        extra += movers()
    if options.get("QuantizeAllOpTypes"):
        extra += ["*"]
    if quark.specific_tensor_precision:
        fields |= {"tensor_types": _tensor_types(options), "quant_format": "qdq"}
    folded = [op for op in ("Relu", "Clip") if options.get(f"RemoveQDQConv{op}", True)]
    return {
        "quant_format": quark.quant_format,
        "activation_type": activations,
        "activation_symmetric": options.get("ActivationSymmetric", "power_of_two" in fields),
        "fold_activations": folded,
        "extra_op_types_to_quantize": extra or None,
        **fields,
    }


def _calibration(quark: QuantizationConfig, options: Options) -> Fields:
    method = quark.calibrate_method
    name = method.name if isinstance(method, Enum) else str(method)
    if name in PowerOfTwoMethod.__members__:
        return {"power_of_two": name}
    fields: Fields = {"power_of_two": "non_overflow"} if quark.enable_npu_cnn else {}
    if name.lower() == "percentile":
        fields["percentile"] = options.get("Percentile")
    is_averaged = name.lower() == "minmax" and options.get("CalibMovingAverage")
    return fields | {"calibrate_method": "moving_average" if is_averaged else name}


def _tensor_types(options: Options) -> dict[str, QuantType | str]:
    by_type = options.get("MixedPrecisionTensor")
    if not by_type:
        raise ConfigError(
            "specific_tensor_precision needs extra_options['MixedPrecisionTensor'], a dict from "
            "types to lists of tensor names."
        )
    return {
        tensor: tensor_type(dtype, "MixedPrecisionTensor")
        for dtype, tensors in by_type.items()
        for tensor in tensors
    }


def _matmul_nbits(selection: Fields, params: Options) -> dict[str, Fields]:
    algorithm = params.get("Algorithm", "DEFAULT")
    if algorithm.upper() not in _NBITS_ALGORITHMS:
        hint = suggest(algorithm, _NBITS_ALGORITHMS)
        raise ConfigError(f"MatMulNBitsParams has the unknown Algorithm {algorithm!r}. {hint}")
    fields = selection | {
        "op_types_to_quantize": selection["op_types_to_quantize"] or ["MatMul"],
        "weight_bits": params.get("Bits", 4),
        "weight_group_size": params.get("GroupSize", 128),
        "weight_sym": params.get("Symmetric", True),
        "weight_format": "matmul_nbits",
    }
    return {_NBITS_ALGORITHMS[algorithm.upper()]: fields}


def _refinements(quark: QuantizationConfig, options: Options) -> dict[str, Fields]:
    """The part of the recipe that improves accuracy: rewrites, fitted rounding and corrections."""
    recipe: dict[str, Fields] = {}
    if quark.include_rotation:
        recipe["rotation"] = {}
    if quark.include_cle and (steps := options.get("CLESteps", 1)):
        recipe["cle"] = {"steps": _UNTIL_SETTLED if steps < 0 else steps}
    if quark.include_sq:
        alpha = options.get("SmoothAlpha", 0.5)
        recipe["smooth_quant"] = {"alpha": alpha, "op_types": ["MatMul", "Gemm"]}
    corrects_bias = options.get("BiasCorrection")
    if quark.include_fast_ft:
        tuning = options.section("FastFinetune")
        algorithm = tuning.get("OptimAlgorithm", "adaround")
        algorithm = checked(algorithm, Literal["adaround", "adaquant"], "OptimAlgorithm")
        corrects_bias = corrects_bias or algorithm == "adaquant"
        recipe["adaround"] = {"iterations": tuning.get("NumIterations", 1000)}
        # AdaQuant's learning rate is in the weights' units, so it does not carry over to AdaRound.
        if algorithm == "adaround":
            recipe["adaround"]["learning_rate"] = tuning.get("LearningRate", 0.1)
    if corrects_bias:
        recipe["bias_correction"] = {}
    return recipe


def _mix_precisions(
    quark: QuantizationConfig, options: Options, recipe: dict[str, Fields]
) -> TwoPrecisions:
    """The search that AutoMixprecision describes. By default it is between 8 and 16 bits."""
    section = options.section("AutoMixprecision")
    base = [quark.activation_type, quark.weight_type]
    other = [section.get("ActTargetQuantType"), section.get("WeightTargetQuantType")]
    is_open = other == [None, None]
    if is_open:
        is_wide = _bits(_precision(*base)) > 16
        other = [QuantType.QInt8 if is_wide else QuantType.QInt16] * 2
    given = _precision(*base)
    wanted = _precision(
        *(old if new is None else new for old, new in zip(base, other, strict=True))
    )
    if "half_precision" in recipe and isinstance(given, str):
        del recipe["half_precision"]
        integers = dataclasses.replace(quark, activation_type="QInt8", weight_type="QInt8")
        recipe.update(_quantizing(integers, options))
    if "static_quant" not in recipe:
        raise ConfigError("AutoMixprecision cannot be combined with UseMatMulNBits.")
    low, high = sorted([wanted, given], key=_bits)
    distance = section.get("L2Target")
    accuracy = section.get("Top1AccTarget")
    if accuracy is None:
        if distance is None and not is_open:
            return TwoPrecisions(wanted, given, mean_distance, math.inf)
        return TwoPrecisions(low, high, mean_distance, distance)
    evaluate = section.get("EvaluateFunction")
    if distance is not None or not callable(evaluate):
        raise ConfigError("Top1AccTarget needs an EvaluateFunction, and no L2Target beside it.")

    def accuracy_lost(reference: Outputs, quantized: Outputs) -> float:
        return float(evaluate(reference) - evaluate(quantized))

    return TwoPrecisions(low, high, accuracy_lost, accuracy)


def _precision(activations: Any, weights: Any) -> Precision:
    types = [tensor_type(given, "AutoMixprecision") for given in (activations, weights)]
    if all(isinstance(dtype, QuantType) for dtype in types):
        return {"activation_type": types[0], "weight_type": types[1]}
    if types[0] != types[1]:
        raise ConfigError("AutoMixprecision takes a float type only for both kinds of tensor.")
    return types[0]


def _bits(precision: Precision) -> int:
    return 32 if isinstance(precision, str) else sum(dtype.bits for dtype in precision.values())
