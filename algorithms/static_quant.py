"""Static quantization: integer weights, and integer activations with calibrated ranges."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from nc_onnx import BaseConfig, ConfigError, QuantFormat, QuantType, StaticQuantConfig
from nc_onnx.plugin import (
    ActivationSpec,
    Context,
    GraphEditor,
    Grid,
    Layer,
    LayerKind,
    Mode,
    Need,
    NodePlan,
    Role,
    Stage,
    Target,
    TensorScale,
    WeightSpec,
    activation_specs,
    array_of,
    before_last_layer,
    integer_weight,
    is_alone,
    is_listed,
    lacks_input_pair,
    layers_of,
    mask_arithmetic,
    mixed_scale_heads,
    name_of,
    need_for,
    operator_of,
    plan_nodes,
    register_stage,
    require_effect,
    round_weight,
    stored_only,
)

from ._solvers import cancel_drift

# These operators get no Q/DQ pairs: their float inputs are exponents, variances, sizes or state.
_NEVER_PAIRED = {
    *("Pow", "BatchNormalization", "Cast", "CastLike", "Shape", "Size", "Range", "Dropout"),
    *("If", "Loop", "Scan", "ConstantOfShape", "Identity"),
}

# A Conv with fewer weights in a row has too few near ties for `cancel_drift` to choose from.
_WIDE_CONV_COLUMNS = 256


def _activation(
    config: StaticQuantConfig, target: Target, dtype: QuantType | None = None
) -> ActivationSpec:
    """How the config quantizes activations on this target. `dtype` overrides its type."""
    dtype = dtype or target.setting(config, "activation_type")
    if dtype is QuantType.QFloat8 and dtype not in target.allows.get("activation_type", ()):
        raise ConfigError(f"float8 contradicts the target {target.name!r}. Use 'tensorrt'.")
    symmetric = target.setting(config, "activation_symmetric")
    grid = Grid(
        dtype,
        dtype.signed if symmetric is None else symmetric,
        power_of_two=target.setting(config, "power_of_two"),
    )
    method = config.calibrate_method
    ((name, settings),) = [(method, {})] if isinstance(method, str) else method.items()
    return ActivationSpec(grid, name, config.percentile, settings)


def _weight(layer: Layer | None, config: StaticQuantConfig, target: Target) -> WeightSpec:
    """How the config quantizes a weight. Where the target allows, safe pairs replace 7 bits."""
    weight = integer_weight(layer, config, target)
    is_halved = weight == WeightSpec(Grid(QuantType.QInt8, symmetric=True, reduced=True))
    is_product = layer is not None and layer.kind is LayerKind.LINEAR
    if target.limits_pairs and is_product and is_halved and config.reduce_range is None:
        return WeightSpec(replace(weight.grid, reduced=False), safe_pairs=True)
    return weight


def _static(layer: Layer | None, config: StaticQuantConfig, target: Target) -> NodePlan:
    """The static plan that the config gives a layer, or a node without a weight."""
    operators = target.setting(config, "quant_format") is QuantFormat.QOperator
    weight = _weight(layer, config, target)
    activation = _activation(config, target)
    eight_bits = weight.grid.dtype.bits == activation.grid.dtype.bits == 8
    has_kernel = eight_bits or not target.onnxruntime_cpu
    plan = NodePlan(
        Mode.STATIC,
        weight,
        activation,
        operator_form=operators,
        always_quantize_output=target.quantizes_outputs or target.setting(config, "quantize_all"),
        quantize_bias=target.setting(config, "quantize_bias"),
        pair_on_weight=target.setting(config, "add_qdq_pair_to_weight"),
        reason="" if has_kernel else "integer kernels take 8-bit weights and activations only",
    )
    if plan.quantize_bias and not target.setting(config, "int32_bias"):
        return replace(
            plan, narrow_bias=True, reason="its bias is not int32" * target.onnxruntime_cpu
        )
    return plan


def _plan_weightless(
    node: ir.Node, config: StaticQuantConfig, target: Target, asked_for: bool, inner: bool
) -> NodePlan | None:
    """The plan of a node without a constant weight, or None if it stays float.

    `asked_for` says that the user selected the node by name or type, and `inner` that some layer
    follows it. Any other node gets an optional plan, which holds only between integer neighbours.
    """
    operator = operator_of(node)
    folds = config.fold_activations
    is_product = node.op_type in ("MatMul", "Gemm")
    if operator.role is Role.WEIGHTED and (not is_product or config.matmul_const_b_only):
        return None
    plan = replace(
        _static(None, config, target),
        weight=None,
        foldable=folds if isinstance(folds, bool) else node.op_type in folds,
    )
    asked_for |= is_product and config.matmul_const_b_only is False
    everything = target.setting(config, "quantize_all") and is_listed(node) and inner
    if (asked_for or everything) and operator.role is not Role.CLAMP:
        return plan
    fuses = operator.fuses(node) or (plan.operator_form and node.op_type == "Pad")
    fuses |= node.op_type in target.integer_ops
    return replace(plan, optional=True) if fuses and not is_product else None


def _has_float_data(node: ir.Node) -> bool:
    """Whether the node computes a float tensor from float activations."""

    def is_float(value: ir.Value | None) -> bool:
        return value is not None and value.type == ir.TensorType(ir.DataType.FLOAT)

    takes_floats = any(is_float(value) and array_of(value) is None for value in node.inputs)
    return takes_floats and is_float(node.outputs[0]) and node.op_type not in _NEVER_PAIRED


def _plan_layer(layer: Layer, config: StaticQuantConfig, target: Target, named: bool) -> NodePlan:
    """The plan of a weighted node: static if it has an integer kernel, or else stored only."""
    node = layer.node
    operator = operator_of(layer.node)
    plan = _static(layer, config, target)
    multiplies = layer.kind in (LayerKind.CONV, LayerKind.LINEAR) or (
        node.op_type == "MatMul" and layer.index == 1 and len(layer.shape) > 2
    )
    is_other = operator.role is Role.WEIGHTED and node.op_type not in ("MatMul", "Gemm")
    takes_pairs = node.op_type == "ConvTranspose" or (is_other and operator.fuses(node))
    if multiplies or (takes_pairs and not target.onnxruntime_cpu):
        return replace(plan, always_quantize_output=True) if config.quantize_outputs else plan
    if node.domain and operator.convertible(node) and target.contrib_ops and not plan.reason:
        # onnxruntime fuses no Q/DQ into these, so they are written as integer operators.
        unsigned = plan.activation.grid.dtype is QuantType.QUInt8
        if unsigned and (node.op_type == "Attention" or named):
            return replace(plan, operator_form=True, pair_on_weight=False)
    return stored_only(layer, config, target)


def plan_static(context: Context, config: StaticQuantConfig, implied: bool = False) -> None:
    """Plan static quantization for the nodes that `config` covers.

    Args:
        context: Receives the plan.
        config: Selects the nodes, and gives their types and calibration method.
        implied: Plan only the nodes that no other config plans.
    """
    target = context.target
    masks = mask_arithmetic(context.model)
    inner = before_last_layer(context.model)
    extra = config.extra_op_types_to_quantize or ()
    heads = mixed_scale_heads(context.model) if target.onnxruntime_cpu else set()

    def decide(node: ir.Node, local: StaticQuantConfig, named: bool) -> NodePlan | None:
        layers = layers_of(node)
        is_arithmetic = is_listed(node) and operator_of(node).role is Role.ARITHMETIC
        # With everything on integers, a large operand of an Add is stored as one anyway.
        if layers and not (
            is_arithmetic and node in inner and target.setting(local, "quantize_all")
        ):
            if node in heads:
                reason = "its output channels have very different ranges"
                return stored_only(layers[0], local, target, reason)
            return _plan_layer(layers[0], local, target, named)
        if lacks_input_pair(node):
            return replace(_static(None, local, target), weight=None, float_inputs=(1,))
        if node in masks:
            return None
        asked_for = (
            node.op_type in (config.op_types_to_quantize or ())
            or (named and is_listed(node) and bool(config.nodes_to_quantize))
            or (node.op_type in extra and node.outputs[0].dtype in (None, ir.DataType.FLOAT))
            or ("*" in extra and _has_float_data(node))
        )
        return _plan_weightless(node, local, target, asked_for, node in inner)

    plan_nodes(context, config, decide, implied)
    context.plan.dedicated_pairs |= target.setting(config, "dedicated_qdq_pair")
    _override_tensor_types(context, config)
    for tensor, given in (config.tensor_scales or {}).items():
        spec = context.plan.activation_overrides.get(tensor) or _activation(config, target)
        context.plan.activation_overrides[tensor] = _fixed(spec, target, tensor, given)


def plan_static_if_alone(context: Context, config: BaseConfig) -> None:
    """Plan default static quantization, if no other config of the sum quantizes."""
    if is_alone(context, config):
        plan_static(context, StaticQuantConfig(), implied=True)


def _override_tensor_types(context: Context, config: StaticQuantConfig) -> None:
    """Apply `tensor_types`, which gives single activations or weights another type."""
    plan = context.plan
    target = context.target
    for tensor, dtype in (config.tensor_types or {}).items():
        if not isinstance(dtype, QuantType):
            _hold_in_half(context, tensor, dtype)
            continue
        readers = [layer for layer in context.layers() if layer.source.name == tensor]
        target.allow("weight_type" if readers else "activation_type", dtype)
        if not readers:
            plan.activation_overrides[tensor] = _activation(config, target, dtype)
        for layer in readers:
            if plan.weight_spec(layer) is None:
                raise ConfigError(f"tensor_types names {tensor!r}, but {layer.name!r} stays float.")
            local = config.replace(weight_type=dtype)
            plan.nodes[layer.name] = _plan_layer(layer, local, target, named=False)


def _fixed(
    spec: ActivationSpec, target: Target, tensor: str, given: dict[str, Any]
) -> ActivationSpec:
    """A copy of `spec` whose fixed range has exactly the `given` scale and zero point."""
    dtype = given.get("type")
    scale = given["scale"]
    zero_point = given.get("zero_point", 0)
    grid = replace(spec.grid, dtype=dtype or spec.grid.dtype)
    target.allow("activation_type", grid.dtype, f"tensor_scales[{tensor!r}] type")
    first, last = grid.limits
    reach = scale * grid.span / 2
    if not (grid.symmetric and zero_point == (first + last + 1) // 2):
        target.allow("activation_symmetric", False, f"tensor_scales[{tensor!r}] as symmetric")
        grid = replace(grid, symmetric=False)
    low, high = ((limit - zero_point) * scale for limit in grid.limits)
    fixed = (-reach, reach) if grid.symmetric else (low, high)
    found = TensorScale.covering(grid, *fixed)
    if found.zero_point != zero_point or not math.isclose(found.scale, scale, rel_tol=1e-6):
        raise ConfigError(
            f"tensor_scales[{tensor!r}] does not fit {grid.dtype} on the target {target.name!r}. "
            f"The nearest are the scale {found.scale:g} and the zero point {found.zero_point}."
        )
    return replace(spec, grid=grid, fixed=fixed)


def _hold_in_half(context: Context, tensor: str, dtype: str) -> None:
    """Have the nodes that write and read `tensor` compute in the 16-bit float type `dtype`."""
    value = GraphEditor(context.model).value(tensor)
    for node in filter(None, (value.producer(), *value.consumers())):
        reason = f"tensor_types asks for {dtype}"
        context.plan.nodes[name_of(node)] = NodePlan(Mode(dtype), reason=reason)


def static_needs(context: Context, config: StaticQuantConfig) -> Iterable[Need]:
    """The ranges that this config would need if it ran alone, on the graph as it is now."""
    scratch = context.scratch()
    plan_static(scratch, config)
    needs = [need_for(*item) for item in activation_specs(scratch.model, scratch.plan).items()]
    # Ranges survive a rewrite that rescales channels. Histograms would be collected in vain.
    return [need for need in needs if need.kind == "range"]


register_stage("static_quant", Stage.PLAN, needs=static_needs)(plan_static)
register_stage("static_quant", Stage.ADJUST)(require_effect)


@register_stage("static_quant", Stage.ROUND)
def balance_rounding(context: Context, config: StaticQuantConfig) -> None:
    """Cancel the rounding drift of the wide Convs that no other algorithm has rounded."""
    for layer in context.layers():
        spec = context.plan.weight_spec(layer)
        is_wide = layer.kind is LayerKind.CONV and layer.columns >= _WIDE_CONV_COLUMNS
        is_ours = context.owner(layer.name) == config.name and is_wide
        is_ours = is_ours and spec is not None and spec.grid.dtype is not QuantType.QFloat8
        if is_ours and spec and not (spec.group_size or context.plan.has_weight(layer, spec)):
            matrix = layer.matrix()
            context.set_weight(layer, cancel_drift(matrix, round_weight(matrix, spec)))
