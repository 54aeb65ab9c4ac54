"""Check a finished model against its target, whichever algorithm wrote it."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from nc_onnx.config import PowerOfTwo, QuantFormat
from nc_onnx.errors import ConfigError, ModelError
from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import array_of, input_at, is_op, stored_constant
from nc_onnx.ops.integer_ops import INTEGER_OPS, integer_op
from nc_onnx.ops.releases import is_newer, oldest_runtime
from nc_onnx.ops.targets import TARGETS, Target

_STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_WEIGHT_STEPS = ("QuantizeLinear", "Transpose", "Cast", "Gather")
_FLOAT_GPU_PROVIDERS = ("CUDAExecutionProvider", "ROCMExecutionProvider")
_TENSORRT_PROVIDERS = ("TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")
# By provider: its name in messages, and the only operators on quantized values that it has.
_WITHOUT_INTEGERS: dict[str, tuple[str, set[str]]] = {
    "WebGpuExecutionProvider": (
        "WebGPU",
        {"DequantizeLinear", "MatMulNBits", "GatherBlockQuantized"},
    ),
    "CoreMLExecutionProvider": ("CoreML", set()),
}


def custom_operators(model: ir.Model) -> set[str]:
    """Return the operators outside the ONNX standard, as "domain.type"."""
    return {name for node in all_nodes(model) if (name := _custom_name(node))}


def _custom_name(node: ir.Node) -> str:
    return "" if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def check_source(model: ir.Model, target: Target) -> list[str]:
    """Refuse, or return a warning about, a float model's operators that the target may lack."""
    check_release(model, target, "The float model")
    found = "" if target.contrib_ops else ", ".join(sorted(custom_operators(model)))
    if found and not target.has_plugins:
        raise ModelError(
            f"The target {target.name!r} takes standard operators only, and the float model has "
            f"{found}. Export the model without them, or change the target."
        )
    return [f"The target {target.name!r} needs its own kernels for {found}."] if found else []


def check_release(model: ir.Model, target: Target, subject: str = "The result") -> None:
    """Raise unless the target's `min_runtime` loads `model`, which the error calls `subject`."""
    if target.min_runtime is None:
        return
    release, cause = oldest_runtime(model)
    if is_newer(release, target.min_runtime):
        raise ConfigError(
            f"{subject} needs onnxruntime {release} for {cause}, and min_runtime is "
            f"{target.min_runtime}. Raise min_runtime, export the model with an older opset, or "
            "choose other types."
        )


def check_result(model: ir.Model, target: Target, inherited: Container[str] = ()) -> None:
    """Raise unless the target can run `model`. `inherited` operators were the float model's."""
    check_release(model, target)
    if found := list(violations(model, target, inherited)):
        more = f", and {len(found) - 1} more such problems" if len(found) > 1 else ""
        raise ConfigError(
            f"The result contradicts the target {target.name!r}: {found[0]}{more}. Use "
            "static_quant with the target's defaults, or change the target."
        )


def violations(model: ir.Model, target: Target, inherited: Container[str] = ()) -> Iterator[str]:
    """Yield a sentence for each node of `model` that breaks a rule of the target."""
    pairs_only = not target.takes("quant_format", QuantFormat.QOperator)
    if target.contrib_ops and not pairs_only:
        return
    for node in all_nodes(model):
        problem = ""
        if (custom := _custom_name(node)) and not target.contrib_ops and custom not in inherited:
            problem = "is not a standard operator"
        elif pairs_only and not node.domain and integer_op(node).computes:
            problem = "is an integer operator, where Q/DQ pairs are needed"
        elif pairs_only and is_op(node, "QuantizeLinear", "DequantizeLinear"):
            problem = _grid_problem(node, target) or _sharing_problem(node, target)
        if problem:
            yield f"{node.op_type} {node.name!r} {problem}"


def _is_weight(value: ir.Value | None) -> bool:
    return stored_constant(value, _WEIGHT_STEPS) is not None


def _integer_type(node: ir.Node) -> ir.DataType:
    if (zero_point := array_of(input_at(node, 2))) is not None:
        return ir.DataType.from_numpy(zero_point.dtype)
    source = node.inputs[0]
    if node.op_type == "QuantizeLinear" or source is None:
        return ir.DataType(node.attributes.get_int("output_dtype", 0) or ir.DataType.UINT8)
    if (levels := array_of(source)) is not None:
        return ir.DataType.from_numpy(levels.dtype)
    if (producer := source.producer()) is not None and is_op(producer, "QuantizeLinear"):
        return _integer_type(producer)
    return source.dtype or ir.DataType.UNDEFINED


def _grid_problem(node: ir.Node, target: Target) -> str:
    scale = array_of(input_at(node, 1))
    zero_point = array_of(input_at(node, 2))
    if scale is None or (zero_point is None and input_at(node, 2) is not None):
        return "" if target.dynamic else "computes its scale or zero point at run time"
    dtype = _integer_type(node)
    is_weight = _is_weight(node.inputs[0])
    kind = "weight" if is_weight else "activation"
    name = dtype.name.lower()
    if is_weight and dtype == ir.DataType.INT32:
        if not target.takes("quantize_bias", True):
            return "reads an int32 bias, where a float one is needed"
    elif not target.takes("storage_type" if is_weight else "activation_type", name):
        return f"has {kind}s of type {name}"
    centre = 1 << dtype.bitwidth - 1 if name.startswith("uint") else 0
    level = np.zeros(1) if zero_point is None else zero_point.astype(np.float64)
    if not target.takes(f"{kind}_symmetric", False) and (level != centre).any():
        return "has an asymmetric zero point"
    block = node.attributes.get_int("block_size", 0)
    if target.block_sizes and block not in (target.block_sizes if dtype.bitwidth == 4 else (0,)):
        return f"has {name} in blocks of {block}" if block else "has int4 without blocks"
    if scale.size > 1 and not (is_weight and target.takes("per_channel", True)):
        return "has more than one scale"
    scale = scale.astype(np.float64)
    if not (np.isfinite(scale) & (scale > 0)).all():
        return "has a scale that is not positive and finite"
    if not target.takes("power_of_two", PowerOfTwo.Off) and (np.frexp(scale)[0] != 0.5).any():
        return "has a scale that is not a power of two"
    return ""


def _sharing_problem(node: ir.Node, target: Target) -> str:
    if target.takes("dedicated_qdq_pair", False) or _is_weight(node.inputs[0]):
        return ""
    shared = len(node.outputs[0].consumers()) > 1
    return "feeds several nodes, where each needs a Q/DQ pair of its own" if shared else ""


def provider_warnings(model: ir.Model, providers: Sequence[str]) -> list[str]:
    """Warn of what the first of the `providers`, if it is not the CPU's, runs badly."""
    provider = providers[0]
    if provider in _TENSORRT_PROVIDERS:
        problem = next(violations(model, TARGETS["tensorrt"]), None)
        advice = "Quantize with target='tensorrt' to run it there."
        return [f"{provider} cannot take this model: {problem}. {advice}"] if problem else []
    if provider in _WITHOUT_INTEGERS:
        return cpu_fallbacks(model, [provider])
    if provider not in _FLOAT_GPU_PROVIDERS:
        return []
    nodes = all_nodes(model)
    on_cpu = {node.op_type for node in nodes if integer_op(node).computes} - {"QAttention"}
    if on_cpu:
        effect = f"leaves integer operators ({', '.join(sorted(on_cpu))}) to the CPU"
    elif any(is_op(node, "QuantizeLinear") for node in nodes):
        effect = "computes in float between Q/DQ pairs"
    else:
        return []
    return [
        f"{provider} {effect}, so expect this model to be slower there than the float one. For "
        "a GPU use target='tensorrt', or weight-only quantization."
    ]


def cpu_fallbacks(model: ir.Model, providers: Sequence[str]) -> list[str]:
    """Warn of the quantized operators that WebGPU or CoreML hands back to the CPU."""
    used = {node.op_type for node in all_nodes(model) if node.op_type in INTEGER_OPS}
    lacking = [(name, used - has) for name, has in map(_WITHOUT_INTEGERS.__getitem__, providers)]
    if not (left := set().union(*(operators for _, operators in lacking))):
        return []
    names = " and ".join(name for name, operators in lacking if operators)
    return [
        f"On {names}, operators among {', '.join(sorted(left))} fall back to the CPU. To run "
        "there, use half_precision, or rtn with weight_format='cast'."
    ]
