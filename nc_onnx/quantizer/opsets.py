"""The opset that a quantized model needs."""

from __future__ import annotations

from collections.abc import Iterable

import onnx
import onnx_ir as ir

from nc_onnx.config import QuantType, WeightFormat
from nc_onnx.errors import ModelError
from nc_onnx.graph.normalize import LAST_AT_21, convert_opset
from nc_onnx.graph.traversal import all_nodes, nodes_of
from nc_onnx.graph.values import MICROSOFT, is_op
from nc_onnx.ops.integer_ops import PAIR
from nc_onnx.ops.releases import first_release, is_newer
from nc_onnx.ops.targets import Target
from nc_onnx.quantizer.layer_chains import separate_layers
from nc_onnx.quantizer.plan import Mode, Plan

# onnxruntime 1.32 runs opset 28, but has no kernel for its QuantizeLinear and DequantizeLinear.
_LAST_QDQ_OPSET = 27
# onnxruntime 1.23 runs opset 23, but has no kernel for its QuantizeLinear. Its own one always runs.
_LAST_QUANTIZE_OPSET_AT_FLOOR = 22
_ONLY_GAINED_TYPES = {*PAIR, "Cast"}


def required_opset(plan: Plan) -> int:
    """Return the lowest opset whose QuantizeLinear and DequantizeLinear can express the plan."""
    grids = [scale.grid for scale in plan.activations.values()]
    opset = 0
    for node in plan.nodes.values():
        is_native = (
            node.mode is not Mode.WEIGHT_ONLY or node.storage is WeightFormat.DequantizeLinear
        )
        if node.weight is not None and is_native:
            grids.append(node.weight.grid)
            opset = max(opset, 21 if node.weight.group_size else 0)
        opset = max(opset, {Mode.DYNAMIC: 11, Mode.BFLOAT16: 13}.get(node.mode, 0))
    if any(grid.dtype is QuantType.QFloat8 for grid in grids):
        opset = max(opset, 19)
    return max([opset, *({2: 25, 8: 0}.get(grid.dtype.bits, 21) for grid in grids)])


def keep_pairs_runnable(model: ir.Model, plan: Plan) -> None:
    """Edit a quantized model where the target's runtime would refuse or miscompute its pairs."""
    _use_own_quantizers(model, plan.target)
    _keep_to_opset_with_kernels(model, plan)
    if plan.target.separates_layers:
        separate_layers(model)


def can_raise_opset(model: ir.Model, target: Target, version: int) -> bool:
    """Whether a quantized model can move to a newer opset, and stay as fast and as portable.

    Args:
        model: The quantized model.
        target: Its target, which may name the oldest release that must load it.
        version: The opset that is wanted.
    """
    if model.opset_imports[""] >= version:
        return True
    if is_newer(first_release(f"opset {version}"), target.min_runtime):
        return False
    if nodes_of(model, *LAST_AT_21):
        return False
    # Pairs must stay standard operators, for the runtime to fuse them.
    quantizers = nodes_of(model, "QuantizeLinear")
    are_movable = target.contrib_ops and all(map(_rounds_rows, quantizers))
    return version <= _LAST_QUANTIZE_OPSET_AT_FLOOR or are_movable or not quantizers


def raise_opset(model: ir.Model, target: Target, version: int) -> None:
    """Move a quantized model to a newer opset. The arguments are those of `can_raise_opset`."""
    convert_opset(model, version)
    _use_own_quantizers(model, target)


def has_standard_quantizer(model: ir.Model, target: Target) -> bool:
    """Whether the oldest onnxruntime that must load `model` runs QuantizeLinear at its opset.

    Args:
        model: The quantized model.
        target: Its target. Unless that names a release, the result must load on 1.23.
    """
    if model.opset_imports[""] <= _LAST_QUANTIZE_OPSET_AT_FLOOR:
        return True
    is_stated = target.min_runtime is not None and model.opset_imports[""] <= _LAST_QDQ_OPSET
    return is_stated and not is_newer(first_release("QuantizeLinear-23"), target.min_runtime)


def _rounds_rows(quantizer: ir.Node) -> bool:
    """Whether the QuantizeLinear only feeds products with row scales, perhaps transposed."""
    readers = [
        reader
        for node in quantizer.successors()
        for reader in (node.successors() if is_op(node, "Transpose") else [node])
    ]
    return all(reader.op_type == "MatMulIntegerToFloat" for reader in readers)


def _use_own_quantizers(model: ir.Model, target: Target) -> None:
    if target.contrib_ops and model.opset_imports[""] > _LAST_QUANTIZE_OPSET_AT_FLOOR:
        for node in filter(_rounds_rows, nodes_of(model, "QuantizeLinear")):
            node.domain = MICROSOFT
            model.opset_imports.setdefault(MICROSOFT, 1)


def _keep_to_opset_with_kernels(model: ir.Model, plan: Plan) -> None:
    """Step back to an opset with Q/DQ kernels, or else use onnxruntime's own Q/DQ operators."""
    opset = model.opset_imports[""]
    if opset <= _LAST_QDQ_OPSET or not (pairs := nodes_of(model, *PAIR)):
        return
    standard = {node.op_type for node in all_nodes(model) if not node.domain}
    newer = sorted(
        op_type
        for op_type in standard - _ONLY_GAINED_TYPES
        if onnx.defs.has(op_type, opset)
        and onnx.defs.get_schema(op_type, opset).since_version > _LAST_QDQ_OPSET
    )
    if not newer:
        model.opset_imports[""] = _LAST_QDQ_OPSET
    elif plan.target.contrib_ops and not any("block_size" in node.attributes for node in pairs):
        model.opset_imports.setdefault(MICROSOFT, 1)
        for node in pairs:
            node.domain = MICROSOFT
    else:
        raise ModelError(
            f"onnxruntime has no Q/DQ kernels at opset {opset}, which {newer[0]} needs. Export "
            f"the model with opset {_LAST_QDQ_OPSET} or older, or use dynamic_quant."
        )


def default_opset(model: ir.Model | onnx.ModelProto) -> int:
    """Return the version at which the model imports the standard operators."""
    imports: Iterable[tuple[str, int]] = (
        model.opset_imports.items()
        if isinstance(model, ir.Model)
        else ((entry.domain, entry.version) for entry in model.opset_import)
    )
    versions = [version for domain, version in imports if domain in ("", "ai.onnx")]
    if len(versions) != 1:
        raise ModelError(
            f"The model must import the ai.onnx domain exactly once, not {len(versions)} times. "
            "Export it again."
        )
    return versions[0]


def has_channel_pairs(model: ir.Model) -> bool:
    """Whether any Q or DQ node has a scale per channel, which takes opset 13."""
    return any("axis" in node.attributes for node in nodes_of(model, *PAIR))
