"""onnxruntime's config classes, which hold the arguments of its two quantizing functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import onnx

from nc_onnx.compat._options import Options
from nc_onnx.compat.onnxruntime._selection import listed
from nc_onnx.compat.onnxruntime.quant_utils import QuantFormat, QuantType
from nc_onnx.graph.loading import ModelSource, read_model
from nc_onnx.graph.normalize import inline_functions, name_everything
from nc_onnx.graph.skeleton import make_skeleton
from nc_onnx.graph.values import name_of
from nc_onnx.runtime.session import Provider

# Each key of `calibrate_args`, with the key of `extra_options` that it stands for, and its type.
_CALIBRATE_ARGS = {
    "symmetric": ("CalibTensorRangeSymmetric", bool),
    "moving_average": ("CalibMovingAverage", bool),
    "averaging_constant": ("CalibMovingAverageConstant", float),
    "max_intermediate_outputs": ("CalibMaxIntermediateOutputs", int),
    "percentile": ("CalibPercentile", float),
}
_NEVER_QUANTIZED = {"Cast", "QuantizeLinear", "DequantizeLinear"}


@dataclass
class _Collections:
    """Makes a config's lists and options its own, and empty if unset, since scripts add to them."""

    def __post_init__(self) -> None:
        fields = vars(self)
        for name in ("op_types_to_quantize", "nodes_to_quantize", "nodes_to_exclude"):
            fields[name] = listed(fields[name], name)
        if isinstance(fields["extra_options"], Mapping | None):
            fields["extra_options"] = dict(fields["extra_options"] or {})


@dataclass
class DynamicQuantConfig(_Collections):
    """The arguments of `quantize_dynamic`, for `quantize`."""

    weight_type: Enum | str = QuantType.QInt8
    op_types_to_quantize: Sequence[str] | None = None
    nodes_to_quantize: Sequence[str] | None = None
    nodes_to_exclude: Sequence[str] | None = None
    per_channel: bool = False
    reduce_range: bool = False
    use_external_data_format: bool = False
    extra_options: Mapping[str, Any] | None = None


@dataclass
class StaticQuantConfig(_Collections):
    """The arguments of `quantize_static`, for `quantize`."""

    calibration_data_reader: Any
    calibrate_method: Enum | str | None = None
    quant_format: Enum | str = QuantFormat.QDQ
    activation_type: Enum | str = QuantType.QInt8
    weight_type: Enum | str = QuantType.QInt8
    op_types_to_quantize: Sequence[str] | None = None
    nodes_to_quantize: Sequence[str] | None = None
    nodes_to_exclude: Sequence[str] | None = None
    per_channel: bool = False
    reduce_range: bool = False
    use_external_data_format: bool = False
    calibration_providers: Sequence[Provider] | None = None
    extra_options: Mapping[str, Any] | None = None


def get_qdq_config(
    model_input: ModelSource,
    calibration_data_reader: Any,
    calibrate_method: Enum | str | None = None,
    calibrate_args: Mapping[str, Any] | None = None,
    activation_type: Enum | str = QuantType.QUInt8,
    weight_type: Enum | str = QuantType.QInt8,
    activation_symmetric: bool = False,
    weight_symmetric: bool | None = None,
    per_channel: bool = False,
    reduce_range: bool = False,
    keep_removable_activations: bool = False,
    min_real_range: float | None = None,
    tensor_quant_overrides: Mapping[str, Any] | None = None,
    calibration_providers: Sequence[Provider] | None = None,
    op_types_to_quantize: Sequence[str] | None = None,
    nodes_to_exclude: Sequence[str]
    | Callable[[onnx.ModelProto, onnx.NodeProto], bool]
    | None = None,
    extra_options: Mapping[str, Any] | None = None,
) -> StaticQuantConfig:
    """Return a config that puts Q/DQ pairs around every operator, as accelerators want.

    The arguments that are not listed here become the config's fields of the same names, or the
    keys of its `extra_options` that docs/migration.md lists.

    Args:
        model_input: The float model, whose operator types are read.
        calibration_data_reader: The samples.
        calibrate_args: Options of the calibration, under the names that `create_calibrator` has.
        op_types_to_quantize: The operator types to quantize. By default all of the model's are.
        nodes_to_exclude: The names of the nodes that stay float, or a function of the model and a
            node that says whether that node does. It sees the model without its large weights.
        extra_options: Further options, which take the place of those that the arguments give.
    """
    model, source = read_model(model_input)
    inline_functions(model)
    name_everything(model)
    if callable(nodes_to_exclude):
        proto = make_skeleton(model).proto
        nodes_to_exclude = [node.name for node in proto.graph.node if nodes_to_exclude(proto, node)]
    excluded = set(listed(nodes_to_exclude, "nodes_to_exclude"))
    present = {node.op_type for node in model.graph.all_nodes() if name_of(node) not in excluded}

    schema = {name: hint for name, (_, hint) in _CALIBRATE_ARGS.items()}
    calibration = Options(calibrate_args, schema, "calibrate_args")
    options = {key: calibration.get(name) for name, (key, _) in _CALIBRATE_ARGS.items()}
    options = {key: value for key, value in options.items() if value is not None}
    options |= {
        "ActivationSymmetric": activation_symmetric,
        "WeightSymmetric": weight_symmetric,
        "QDQKeepRemovableActivations": keep_removable_activations,
        "MinimumRealRange": min_real_range,
        "TensorQuantOverrides": dict(tensor_quant_overrides or {}),
        "ForceQuantizeNoInputCheck": True,
    }
    return StaticQuantConfig(
        calibration_data_reader,
        calibrate_method=calibrate_method,
        activation_type=activation_type,
        weight_type=weight_type,
        op_types_to_quantize=op_types_to_quantize or sorted(present - _NEVER_QUANTIZED),
        nodes_to_exclude=sorted(excluded),
        per_channel=per_channel,
        reduce_range=reduce_range,
        use_external_data_format=len(source.files) > 1,
        calibration_providers=calibration_providers,
        extra_options=options | dict(extra_options or {}),
    )
