"""The keys of onnxruntime's `extra_options`, and the checks of those that we cannot follow.

Such a key is refused only where it could change the given model.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx
import onnx_ir as ir

from nc_onnx.compat._options import Options, check_unpaired_outputs
from nc_onnx.errors import ConfigError
from nc_onnx.graph.values import constant_of, input_at, is_op, name_of
from nc_onnx.ops.quantized import input_encoding
from nc_onnx.ops.table import operator_of

_SWITCHES = (
    *("EnableSubgraph", "MatMulConstBOnly", "DisableShapeInference", "ForceQuantizeNoInputCheck"),
    *("ActivationSymmetric", "WeightSymmetric", "ForceSymmetric", "ActivationRestrictedAsymmetric"),
    *("CalibMovingAverage", "CalibTensorRangeSymmetric", "SmoothQuant", "SmoothQuantFolding"),
    *("AddQDQPairToWeight", "DedicatedQDQPair", "QuantizeBias", "QDQKeepRemovableActivations"),
    *("UseQDQContribOps", "QDQDisableWeightAdjustForInt32Bias", "extra.Sigmoid.nnapi"),
)
_SCHEMA: dict[str, Any] = {
    **dict.fromkeys(_SWITCHES, bool),
    "BlockSize": int,
    "CalibMaxIntermediateOutputs": int,
    "CalibMovingAverageConstant": float,
    "CalibPercentile": float,
    "CalibStridedMinMax": int,
    "DefaultTensorType": int,
    "MinimumRealRange": float,
    "OpTypesToExcludeOutputQuantization": list[str],
    "QDQOpTypePerChannelSupportToAxis": dict[str, int],
    "SmoothQuantAlpha": float,
    "TensorQuantOverrides": dict[str, list[dict[str, Any]]],
}
# Where these keys have no effect, that is worth no warning.
_QUIET = (
    # These work around failures of shape inference and lack of memory, which a run here is spared.
    *("DisableShapeInference", "DefaultTensorType", "CalibMaxIntermediateOutputs"),
    # optimum passes these in every mode. onnxruntime does not read the first at all.
    *("ForceSymmetric", "QDQOpTypePerChannelSupportToAxis"),
    # This weighs only the strides of CalibStridedMinMax against each other.
    "CalibMovingAverageConstant",
)


def read_options(given: Mapping[str, Any] | None) -> Options:
    """Check `extra_options`. A key that is switched off never counts as having had no effect."""
    options = Options(given, _SCHEMA)
    floats = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
    if options.get("DefaultTensorType", floats[0]) not in floats:
        raise ConfigError("DefaultTensorType must be onnx.TensorProto.FLOAT or FLOAT16.")
    for key in (*_QUIET, *(key for key, value in (given or {}).items() if not value)):
        options.get(key)
    return options


def unsupported(key: str, case: str, remedy: str = "Leave it out.") -> ConfigError:
    """Return the error for an option that could change this model, and that we cannot follow."""
    return ConfigError(f"extra_options[{key!r}] is not supported {case}. {remedy}")


def check_options_of_pairs(options: Options, nodes: list[ir.Node], *, per_channel: bool) -> None:
    """Refuse the options of the QDQ format that could change `nodes`, the selected ones."""
    if options.get("UseQDQContribOps"):
        remedy = (
            "Leave it out: for 4- and 16-bit types, the model is converted to an opset whose "
            "standard operators take them."
        )
        raise unsupported("UseQDQContribOps", "for Q/DQ pairs", remedy)
    if options.get("BlockSize"):
        raise unsupported("BlockSize", "for Q/DQ pairs", "MatMulNBitsQuantizer stores blocks.")
    excluded = set(options.get("OpTypesToExcludeOutputQuantization", ()))
    check_unpaired_outputs(excluded & {node.op_type for node in nodes})

    has_bias = any(is_op(node, "Conv", "Gemm") and input_at(node, 2) for node in nodes)
    is_rigid = options.get("QDQDisableWeightAdjustForInt32Bias")
    if is_rigid and has_bias and options.get("QuantizeBias", True):
        remedy = "Leave it out: a weight's scale grows only where its bias would overflow."
        raise unsupported("QDQDisableWeightAdjustForInt32Bias", "for layers with a bias", remedy)

    axes = options.get("QDQOpTypePerChannelSupportToAxis", {}) if per_channel else {}
    for node in nodes:
        if node.op_type in axes and not _has_channel_axis(node, axes[node.op_type]):
            case = f"with the axis {axes[node.op_type]} for {name_of(node)!r}"
            remedy = "Leave that type out: scales run along the output channels."
            raise unsupported("QDQOpTypePerChannelSupportToAxis", case, remedy)


def _has_channel_axis(node: ir.Node, axis: int) -> bool:
    """Whether each constant weight of the node has its output channels along `axis`."""
    operator = operator_of(node)
    for index in operator.weights:
        value = input_at(node, index)
        tensor = None if value is None else ir.convenience.get_const_tensor(value)
        if tensor is not None and (rank := len(tensor.shape)) > 1:
            own = [each % rank for each in operator.channel_axes(node, index)]
            if own != [axis % rank]:
                return False
    return True


def check_least_range(model: ir.Model, least: float, *, is_reduced: bool) -> None:
    """Refuse a quantized model in which MinimumRealRange would have widened a range.

    Args:
        model: The quantized model.
        least: The value of the option.
        is_reduced: Whether weights use only half of their type's levels.
    """
    for node in model.graph.all_nodes():
        for index, value in enumerate(node.inputs):
            encoding = input_encoding(node, index)
            if value is None or encoding is None or (constants := encoding.constants()) is None:
                continue
            levels = constant_of(encoding.zero_point or value)
            if levels is None or levels.dtype == ir.DataType.INT32:  # A bias has no range.
                continue
            steps = 2**levels.dtype.bitwidth - 1
            is_halved = is_reduced and value.is_initializer()
            width = float(constants[0].min()) * (steps / 2 if is_halved else steps)
            if width < least:
                case = f"where it would widen a range, as that of {name_of(value)!r} ({width:.3g})"
                remedy = "Leave it out: no scale is 0 here, and no bias overflows."
                raise unsupported("MinimumRealRange", case, remedy)
