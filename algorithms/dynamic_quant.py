"""Dynamic quantization: integer weights, and activations quantized from their range in each run."""

from __future__ import annotations

import onnx_ir as ir

from nc_onnx import ConfigError, DynamicQuantConfig
from nc_onnx.plugin import (
    Context,
    LayerKind,
    Mode,
    NodePlan,
    Stage,
    integer_weight,
    layers_of,
    operator_of,
    plan_nodes,
    register_stage,
    require_effect,
    stored_only,
)


@register_stage("dynamic_quant", Stage.PLAN)
def plan_dynamic(context: Context, config: DynamicQuantConfig) -> None:
    """Plan integer kernels where they exist and pay. Other weights are only stored as integers."""
    target = context.target
    if not target.dynamic:
        raise ConfigError(
            f"dynamic_quant contradicts the target {target.name!r}, which needs scales fixed in "
            "advance. Use static_quant with calibration data."
        )

    def decide(node: ir.Node, local: DynamicQuantConfig, named: bool) -> NodePlan | None:
        layers = layers_of(node)
        operator = operator_of(node)
        if not layers:
            is_wanted = local.matmul_const_b_only is False and node.op_type == "MatMul"
            is_float = node.outputs[0].dtype in (None, ir.DataType.FLOAT)
            return NodePlan(Mode.DYNAMIC, operator_form=True) if is_wanted and is_float else None
        layer = layers[0]
        if layer.kind is LayerKind.CONV and not named:
            return stored_only(layer, local, target, "a dynamic integer Conv is slower than float")
        if node.op_type in ("Conv", "MatMul", "Gemm"):
            has_kernel = layer.index == 1 and len(layer.shape) > 1 and not layer.loose
        else:
            has_kernel = (
                bool(operator.dynamic_form and target.contrib_ops and operator.convertible(node))
                and len(layers) == len(operator.weights)
                and (named or node.op_type != "EmbedLayerNormalization")
            )
        if not has_kernel:
            return stored_only(layer, local, target)
        return NodePlan(Mode.DYNAMIC, integer_weight(layer, local, target), operator_form=True)

    plan_nodes(context, config, decide)


register_stage("dynamic_quant", Stage.ADJUST)(require_effect)
