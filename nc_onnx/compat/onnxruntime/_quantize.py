"""quantize_dynamic and quantize_static."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, Literal

import numpy as np
import onnx

from nc_onnx.compat._options import Options, checked, movers, refuse_symmetric
from nc_onnx.compat.onnxruntime._selection import Selection, listed
from nc_onnx.compat.onnxruntime.quant_utils import QuantFormat, QuantType
from nc_onnx.errors import ConfigError, DataError
from nc_onnx.files import expanded, guarded
from nc_onnx.fitting.settings import Arguments
from nc_onnx.graph.loading import ModelSource
from nc_onnx.run.folder import PathLike
from nc_onnx.run.result import QuantizationResult
from nc_onnx.runtime.session import Provider

Fields = dict[str, Any]

_STATIC_FIELDS = {
    "AddQDQPairToWeight": "add_qdq_pair_to_weight",
    "DedicatedQDQPair": "dedicated_qdq_pair",
    "QuantizeBias": "quantize_bias",
}
_SWITCHES = (
    *("EnableSubgraph", "MatMulConstBOnly", "DisableShapeInference", "ForceQuantizeNoInputCheck"),
    *("ActivationSymmetric", "WeightSymmetric", "CalibMovingAverage", "CalibTensorRangeSymmetric"),
    *("QDQKeepRemovableActivations", "UseQDQContribOps", "SmoothQuant", "SmoothQuantFolding"),
    *_STATIC_FIELDS,
)
_SCHEMA: dict[str, Any] = {
    **dict.fromkeys(_SWITCHES, bool),
    "CalibPercentile": float,
    "CalibMaxIntermediateOutputs": int,
    "DefaultTensorType": int,
    "OpTypesToExcludeOutputQuantization": list[Literal["MatMul", "Gemm"]],
    "SmoothQuantAlpha": float,
    "TensorQuantOverrides": dict[str, list[dict[str, Any]]],
}
# These work around failures of shape inference and lack of memory, which a run here is spared.
_WORKAROUNDS = ("DisableShapeInference", "DefaultTensorType", "CalibMaxIntermediateOutputs")


def quantize_dynamic(
    model_input: ModelSource,
    model_output: PathLike,
    op_types_to_quantize: Sequence[str] | None = None,
    per_channel: bool = False,
    reduce_range: bool = False,
    weight_type: Enum | str = QuantType.QInt8,
    nodes_to_quantize: Sequence[str] | None = None,
    nodes_to_exclude: Sequence[str] | None = None,
    use_external_data_format: bool = False,
    extra_options: Mapping[str, Any] | None = None,
) -> None:
    """Write a model with integer weights, whose activations get their scales at run time."""
    options = _options(extra_options)
    selection = Selection(model_input)
    refuse_symmetric(options.get("ActivationSymmetric"))
    options.get("ForceQuantizeNoInputCheck")  # it concerns pairs, and there are none
    types = listed(op_types_to_quantize, "op_types_to_quantize")
    types += ["Gemm"] * ("MatMul" in types)
    fields = selection.fields(
        types, nodes_to_quantize, nodes_to_exclude, subgraphs=options.get("EnableSubgraph", True)
    )
    fields |= _weights(weight_type, per_channel, reduce_range, options)
    arguments = Arguments(external_data=bool(use_external_data_format) or None)
    _write({"dynamic_quant": fields}, selection, model_output, arguments, options)
    selection.warn()


def quantize_static(
    model_input: ModelSource,
    model_output: PathLike,
    calibration_data_reader: Any = None,
    quant_format: Enum | str = QuantFormat.QDQ,
    op_types_to_quantize: Sequence[str] | None = None,
    per_channel: bool = False,
    reduce_range: bool = False,
    activation_type: Enum | str = QuantType.QInt8,
    weight_type: Enum | str = QuantType.QInt8,
    nodes_to_quantize: Sequence[str] | None = None,
    nodes_to_exclude: Sequence[str] | None = None,
    use_external_data_format: bool = False,
    calibrate_method: Enum | str | None = None,
    calibration_providers: Sequence[Provider] | None = None,
    extra_options: Mapping[str, Any] | None = None,
    calibration_cache_path: PathLike | None = None,
) -> None:
    """Write a model with integer weights and calibrated activations.

    Unless `calibrate_method` is given, each range is the one of least squared error.
    """
    options = _options(extra_options)
    selection = Selection(model_input)
    cache = calibration_cache_path
    is_cached = cache is not None and expanded(cache).exists()
    if calibration_data_reader is None and not is_cached:
        raise DataError("Pass calibration_data_reader, or a calibration_cache_path that exists.")
    types = listed(op_types_to_quantize, "op_types_to_quantize")
    scope = selection.fields(
        types, nodes_to_quantize, nodes_to_exclude, subgraphs=options.get("EnableSubgraph", True)
    )
    fields = scope | _weights(weight_type, per_channel, reduce_range, options)
    fields |= _activations(activation_type, quant_format, options)
    fields |= _calibration(calibrate_method, options) | _overrides(options)
    if options.get("ForceQuantizeNoInputCheck") and not types:
        fields["extra_op_types_to_quantize"] = movers()
    recipe = {"static_quant": fields}
    if options.get("SmoothQuant"):
        recipe["smooth_quant"] = scope | {
            "alpha": options.get("SmoothQuantAlpha", 0.5),
            "folding": options.get("SmoothQuantFolding", True),
        }
    # A cache holds ranges only, and must give the model that the samples gave.
    if cache is None and not fields["add_qdq_pair_to_weight"]:
        recipe["gptq"] = scope
    external = bool(use_external_data_format) or None
    arguments = Arguments(providers=calibration_providers or None, external_data=external)
    known = {"data": calibration_data_reader, "statistics": cache if is_cached else None}
    with guarded(statistics=None if is_cached else cache):
        result = _write(recipe, selection, model_output, arguments, options, **known)
    if result is not None and cache is not None and not is_cached:
        result.statistics.save(cache)
    selection.warn()


def _options(given: Mapping[str, Any] | None) -> Options:
    options = Options(given, _SCHEMA)
    if options.get("UseQDQContribOps"):
        raise ConfigError(
            "UseQDQContribOps=True is not supported. Leave it out: for 4- and 16-bit types, the "
            "model is converted to an opset whose standard operators take them."
        )
    floats = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
    if options.get("DefaultTensorType", floats[0]) not in floats:
        raise ConfigError("DefaultTensorType must be onnx.TensorProto.FLOAT or FLOAT16.")
    for key in _WORKAROUNDS:
        options.get(key)
    return options


def _name(value: Enum | str) -> str:
    return value.name if isinstance(value, Enum) else str(value)


def _integer_type(given: Enum | str, argument: str) -> Enum | str:
    if _name(given) == QuantType.QFLOAT8E4M3FN.name:
        raise ConfigError(f"{argument}=QFLOAT8E4M3FN is not supported. Use an integer type.")
    return given


def _weights(dtype: Enum | str, per_channel: bool, reduce_range: bool, options: Options) -> Fields:
    return {
        "weight_type": _integer_type(dtype, "weight_type"),
        "weight_symmetric": options.get("WeightSymmetric"),
        "per_channel": bool(per_channel),
        "reduce_range": bool(reduce_range),
        "matmul_const_b_only": options.get("MatMulConstBOnly"),
    }


def _activations(dtype: Enum | str, quant_format: Enum | str, options: Options) -> Fields:
    symmetric = [options.get(key) for key in ("ActivationSymmetric", "CalibTensorRangeSymmetric")]
    fields = {name: options.get(key) for key, name in _STATIC_FIELDS.items()}
    if checked(quant_format, Literal["QDQ", "QOperator"], "quant_format") == "QOperator":
        fields["quantize_outputs"] = True
    else:  # a product's output gets a pair only for an integer node that reads it
        options.get("OpTypesToExcludeOutputQuantization")
    return fields | {
        "quant_format": quant_format,
        "activation_type": _integer_type(dtype, "activation_type"),
        "activation_symmetric": any(symmetric),
        "fold_activations": not options.get("QDQKeepRemovableActivations"),
    }


def _calibration(method: Enum | str | None, options: Options) -> Fields:
    name = "" if method is None else _name(method).lower()
    if name == "distribution":
        raise ConfigError("calibrate_method=Distribution is for float8, which is not supported.")
    if name == "percentile":
        return {"calibrate_method": name, "percentile": options.get("CalibPercentile")}
    if name in ("", "minmax") and options.get("CalibMovingAverage"):
        name = "moving_average"
    return {"calibrate_method": name or "mse"}


def _overrides(options: Options) -> Fields:
    types = {}
    scales = {}
    for tensor, entries in options.get("TensorQuantOverrides", {}).items():
        given = dict(entries[0]) if len(entries) == 1 else None
        if given is None or given.keys() - {"quant_type", "scale", "zero_point"}:
            raise ConfigError(
                f"TensorQuantOverrides[{tensor!r}] takes one dict, with quant_type, or an "
                "activation's scale and zero_point."
            )
        if "quant_type" in given:
            types[tensor] = _integer_type(given.pop("quant_type"), "quant_type")
        if given:  # onnxruntime wants arrays
            scales[tensor] = {key: np.asarray(value).tolist() for key, value in given.items()}
    return {"tensor_types": types or None, "tensor_scales": scales or None}


def _write(
    recipe: dict[str, Fields],
    selection: Selection,
    output: PathLike,
    arguments: Arguments,
    options: Options,
    **known: Any,
) -> QuantizationResult | None:
    if not isinstance(output, str | os.PathLike):
        raise ConfigError(f"model_output must be a path, not {output!r}.")
    selection.notices += [
        f"{name} has no effect with these arguments." for name in options.unread()
    ]
    return selection.quantize(recipe, arguments, output, **known)
