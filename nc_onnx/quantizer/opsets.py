"""The opset that a quantized model needs."""

from __future__ import annotations

from collections.abc import Iterable

import onnx
import onnx_ir as ir

from nc_onnx.config import QuantType, WeightFormat
from nc_onnx.errors import ModelError
from nc_onnx.graph.traversal import all_nodes, nodes_of
from nc_onnx.graph.values import MICROSOFT
from nc_onnx.ops.integer_ops import PAIR
from nc_onnx.quantizer.layer_chains import separate_layers
from nc_onnx.quantizer.plan import Mode, Plan

# onnxruntime 1.32 runs opset 28, but has no kernel for its QuantizeLinear and DequantizeLinear.
_LAST_QDQ_OPSET = 27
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
    _keep_to_opset_with_kernels(model, plan)
    if plan.target.separates_layers:
        separate_layers(model)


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
