"""Translate onnxruntime's static and dynamic configs into recipes, and run them."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from functools import partial
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from nc_onnx.compat._options import Options, checked, movers
from nc_onnx.compat.onnxruntime._configs import DynamicQuantConfig, StaticQuantConfig
from nc_onnx.compat.onnxruntime._extra_options import (
    check_least_range,
    check_options_of_pairs,
    read_options,
    unsupported,
)
from nc_onnx.compat.onnxruntime._selection import Selection, stated_types
from nc_onnx.compat.onnxruntime.calibrate import feeds_of
from nc_onnx.compat.onnxruntime.quant_utils import QuantType
from nc_onnx.errors import ConfigError, DataError
from nc_onnx.fitting.settings import Arguments
from nc_onnx.graph.values import name_of
from nc_onnx.run.folder import PathLike
from nc_onnx.run.result import QuantizationResult
from nc_onnx.run.run import StatisticsSource

Fields = dict[str, Any]

_FIELDS_OF_PAIRS = {
    "AddQDQPairToWeight": "add_qdq_pair_to_weight",
    "DedicatedQDQPair": "dedicated_qdq_pair",
    "QuantizeBias": "quantize_bias",
}
# Android's NNAPI takes a quantized Sigmoid only with this scale, and with 0 at the lowest level.
_NNAPI_SIGMOID_SCALE = 1 / 256


def run_dynamic(
    selection: Selection, config: DynamicQuantConfig, output: PathLike | None
) -> QuantizationResult | None:
    """Quantize dynamically, and write the model to `output` if there is one."""
    options = read_options(config.extra_options)
    options.get("ForceQuantizeNoInputCheck")  # It concerns pairs, and there are none.
    if options.get("TensorQuantOverrides"):
        raise unsupported("TensorQuantOverrides", "in dynamic quantization")
    types = stated_types(config.op_types_to_quantize, "op_types_to_quantize")
    types += ["Gemm"] * ("MatMul" in types)
    fields = _scope(selection, config, types, options) | _weights(config, options)
    return _run({"dynamic_quant": fields}, selection, config, options, output)


def run_static(
    selection: Selection,
    config: StaticQuantConfig,
    output: PathLike | None,
    statistics: StatisticsSource | None = None,
    *,
    fits_rounding: bool,
) -> QuantizationResult | None:
    """Quantize statically.

    Args:
        selection: The model. It collects the warnings.
        config: The script's settings and samples.
        output: The path to write, or None.
        statistics: Those of an earlier calibration.
        fits_rounding: Whether `gptq` may fit the weights to the samples.
    """
    options = read_options(config.extra_options)
    types = stated_types(config.op_types_to_quantize, "op_types_to_quantize")
    scope = _scope(selection, config, types, options)
    nodes = selection.within(scope)
    fields = scope | _weights(config, options) | _activations(config, options)
    fields |= _calibration(config.calibrate_method, options) | _overrides(options)
    if options.get("ForceQuantizeNoInputCheck") and not types:
        fields["extra_op_types_to_quantize"] = movers()
    if checked(config.quant_format, Literal["QDQ", "QOperator"], "quant_format") == "QDQ":
        check_options_of_pairs(options, nodes, per_channel=bool(config.per_channel))
        fields |= {name: options.get(key) for key, name in _FIELDS_OF_PAIRS.items()}
    else:
        fields["quantize_outputs"] = True
        fields |= _nnapi_sigmoids(fields, nodes) if options.get("extra.Sigmoid.nnapi") else {}

    recipe = {"static_quant": fields}
    if options.get("SmoothQuant"):
        recipe["smooth_quant"] = scope | {
            "alpha": options.get("SmoothQuantAlpha", 0.5),
            "folding": options.get("SmoothQuantFolding", True),
        }
    if fits_rounding and not fields.get("add_qdq_pair_to_weight"):
        recipe["gptq"] = scope
    data = config.calibration_data_reader
    if data is not None and (stride := options.get("CalibStridedMinMax")):
        data = _in_strides(data, stride)
    return _run(recipe, selection, config, options, output, data=data, statistics=statistics)


def _scope(
    selection: Selection,
    config: DynamicQuantConfig | StaticQuantConfig,
    types: list[str],
    options: Options,
) -> Fields:
    subgraphs = options.get("EnableSubgraph", True)
    return selection.fields(
        types, config.nodes_to_quantize, config.nodes_to_exclude, subgraphs=subgraphs
    )


def _name(value: Enum | str) -> str:
    return value.name if isinstance(value, Enum) else str(value)


def _integer_type(given: Enum | str, argument: str) -> Enum | str:
    if _name(given) == QuantType.QFLOAT8E4M3FN.name:
        raise ConfigError(f"{argument}=QFLOAT8E4M3FN is not supported. Use an integer type.")
    return given


def _weights(config: DynamicQuantConfig | StaticQuantConfig, options: Options) -> Fields:
    return {
        "weight_type": _integer_type(config.weight_type, "weight_type"),
        "weight_symmetric": options.get("WeightSymmetric"),
        "per_channel": bool(config.per_channel),
        "reduce_range": bool(config.reduce_range),
        "matmul_const_b_only": options.get("MatMulConstBOnly"),
    }


def _activations(config: StaticQuantConfig, options: Options) -> Fields:
    symmetric = [options.get(key) for key in ("ActivationSymmetric", "CalibTensorRangeSymmetric")]
    if options.get("ActivationRestrictedAsymmetric") and not any(symmetric):
        raise unsupported("ActivationRestrictedAsymmetric", "with asymmetric activations")
    return {
        "quant_format": config.quant_format,
        "activation_type": _integer_type(config.activation_type, "activation_type"),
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
        if options.get("CalibStridedMinMax"):
            raise unsupported("CalibStridedMinMax", "with CalibMovingAverage")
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
        if given:  # onnxruntime wants them as arrays.
            scales[tensor] = {key: np.asarray(value).tolist() for key, value in given.items()}
    return {"tensor_types": types or None, "tensor_scales": scales or None}


def _nnapi_sigmoids(fields: Fields, nodes: list[ir.Node]) -> Fields:
    """The fields that quantize each Sigmoid among `nodes` with the output scale of NNAPI."""
    is_signed = _name(fields["activation_type"]) == QuantType.QInt8.name
    fixed = {"scale": _NNAPI_SIGMOID_SCALE, "zero_point": -128 if is_signed else 0}
    scales = {name_of(node.outputs[0]): fixed for node in nodes if node.op_type == "Sigmoid"}
    if not scales:
        return {}
    return {
        "extra_op_types_to_quantize": [*fields.get("extra_op_types_to_quantize", ()), "Sigmoid"],
        "tensor_scales": scales | (fields["tensor_scales"] or {}),
    }


def _in_strides(reader: Any, stride: int) -> Iterator[Any]:
    """Yield all the feeds of a reader that holds only the range that it was last set to."""
    if not hasattr(reader, "set_range") or not hasattr(reader, "__len__"):
        raise DataError("CalibStridedMinMax needs a reader with set_range and __len__.")
    total = len(reader)
    for start in range(0, total, stride):
        reader.set_range(start_index=start, end_index=min(start + stride, total))
        yield from feeds_of(reader)


def _run(
    recipe: dict[str, Fields],
    selection: Selection,
    config: DynamicQuantConfig | StaticQuantConfig,
    options: Options,
    output: PathLike | None,
    **known: Any,
) -> QuantizationResult | None:
    check = None
    if least := options.get("MinimumRealRange"):
        check = partial(check_least_range, least=least, is_reduced=bool(config.reduce_range))
    selection.notices += [
        f"{name} has no effect with these arguments." for name in options.unread()
    ]
    arguments = Arguments(
        providers=getattr(config, "calibration_providers", None) or None,
        external_data=bool(config.use_external_data_format) or None,
    )
    return selection.quantize(recipe, arguments, output, check, **known)
