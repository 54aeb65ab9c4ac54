"""Dynamic quantization: integer weights, and activations quantized from their range in each run."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from nc_onnx import ConfigError, DynamicQuantConfig
from nc_onnx.plugin import (
    Context,
    Layer,
    LayerKind,
    Mode,
    NodePlan,
    RowScales,
    Stage,
    faster_in_float,
    integer_weight,
    layers_of,
    operator_of,
    plan_nodes,
    register_stage,
    require_effect,
    stored_only,
)

from ._bounds import is_never_negative, may_hold_lone_nan
from ._row_scales import fit_zero_points


@register_stage("dynamic_quant", Stage.PLAN)
def plan_dynamic(context: Context, config: DynamicQuantConfig) -> None:
    """Plan integer kernels where they exist and pay. Other weights are only stored as integers."""
    target = context.target
    if not target.dynamic:
        raise ConfigError(
            f"dynamic_quant contradicts the target {target.name!r}, which needs scales fixed in "
            "advance. Use static_quant with calibration data."
        )
    exposed = may_hold_lone_nan(context.model)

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
        form = NodePlan(Mode.DYNAMIC, integer_weight(layer, local, target), operator_form=True)
        if not local.row_scales or not operator.activations:
            return form
        if node.op_type in ("MatMul", "Gemm"):
            rows = RowScales(finds_nan=layer.input in exposed)
            if is_never_negative(layer.input):
                rows = replace(rows, zero_point=0)
            return replace(form, rows=rows)
        reason = f"an integer {node.op_type} has one scale for a whole batch"
        return stored_only(layer, local, target, reason)

    plan_nodes(context, config, decide)
    _keep_float_where_faster(context, config)


def _own_layers(context: Context, config: DynamicQuantConfig) -> dict[Layer, DynamicQuantConfig]:
    """The layers that this algorithm has given an integer kernel, each with its own config."""
    return {
        layer: local
        for layer, local in context.select(config)
        if context.owner(layer.name) == config.name
        and context.plan.nodes[layer.name].mode is Mode.DYNAMIC
    }


def _keep_float_where_faster(context: Context, config: DynamicQuantConfig) -> None:
    """Only store the weights of the products that rounding their input would slow down."""
    own = _own_layers(context, config)
    products = [
        layer
        for layer, local in own.items()
        if local.float_where_faster and layer.node.op_type in ("MatMul", "Gemm")
    ]
    for layer in faster_in_float(context, products):
        form = stored_only(layer, own[layer], context.target, "at this size, float is faster")
        context.plan.nodes[layer.name] = replace(form, for_speed=True)


@register_stage("dynamic_quant", Stage.ADJUST)
def adjust_dynamic(context: Context, config: DynamicQuantConfig) -> None:
    """Check that the config has an effect, and fit the zero points of row scales to the samples."""
    require_effect(context, config)
    forms = {layer: context.plan.nodes[layer.name].rows for layer in _own_layers(context, config)}
    signed = [x for x, rows in forms.items() if rows and rows.zero_point]
    signed = [layer for layer in signed if layer.kind is LayerKind.LINEAR]
    if signed and context.samples is not None:
        fit_zero_points(context, signed)
