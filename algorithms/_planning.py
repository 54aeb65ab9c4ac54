"""Turn configs into node plans: the rules that all quantizing algorithms share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import onnx
import onnx_ir as ir

from nc_onnx import ConfigError, QuantType, WeightFormat
from nc_onnx.errors import suggest
from nc_onnx.plugin import (
    Claim,
    Context,
    Grid,
    IntegerConfig,
    Layer,
    LayerConfig,
    LayerKind,
    Mode,
    NodePlan,
    Target,
    WeightOnlyConfig,
    WeightSpec,
    layers_of,
    name_of,
    shape_arithmetic,
)

_Config = TypeVar("_Config", bound=LayerConfig)
#: Plans one node, given its config and whether the user asked for that node or its type by name.
Decide = Callable[[ir.Node, _Config, bool], NodePlan | None]

NBITS_GROUP_SIZES = (16, 32, 64, 128, 256)
_LOOKUP = "a lookup: stored as integers, with nothing to multiply"
_UNSTORABLE = "the target takes integer weights only for convolutions and matrix products"
_CONTRIB_TYPES = ("FusedConv", "Attention", "EmbedLayerNormalization")


def plan_nodes(
    context: Context, config: _Config, decide: Decide[_Config], implied: bool = False
) -> None:
    """Claim the nodes that `config` covers. `implied` claims yield to every other config."""
    nodes = {name_of(node): node for node in context.model.graph.all_nodes()}
    _check_op_types(config, {node.op_type for node in nodes.values()})
    confined = config.white_list != "*" or bool(config.nodes_to_quantize)
    from_shapes = shape_arithmetic(context.model)
    last_matmul = [layer.name for layer in context.layers() if layer.kind is LayerKind.LINEAR][-1:]
    for name, local in context.resolve(config).items():
        node, layers = nodes[name], layers_of(nodes[name])
        named = confined or local is not config
        claim = Claim.IMPLIED if implied else Claim.NAMED if named else Claim.ORDINARY
        if not config.quant_last_matmul and name in last_matmul:
            local = "fp32"
        if local == "fp32" or getattr(local, "weight_dtype", "") == "fp32":
            plan: NodePlan | None = stay_float("the config excludes it")
            claim = min(claim, Claim.EXCLUDED)
        elif isinstance(local, str):
            plan = NodePlan(Mode(local), reason=f"the config asks for {local}")
            plan = None if node in from_shapes else plan
        elif node in from_shapes and not (layers and layers[0].kind is LayerKind.TABLE):
            plan = stay_float("it computes from shapes and constants") if layers else None
        elif layers and layers[0].kind is not LayerKind.CONV and layers[0].columns == 1:
            plan = stay_float("each weight would need a scale of its own")
        else:
            plan = decide(node, local, named or bool(config.op_types_to_quantize))
        if plan is not None:
            context.assign(name, plan, config, Claim.IMPLIED if plan.optional else claim)


def _check_op_types(config: LayerConfig, present: set[str]) -> None:
    for field, also in (("op_types_to_quantize", ()), ("extra_op_types_to_quantize", ("*",))):
        for op_type in getattr(config, field, None) or ():
            if op_type not in (*present, *_CONTRIB_TYPES, *also) and not onnx.defs.has(op_type):
                hint = suggest(op_type, sorted(present))
                raise ConfigError(f"{field} has the unknown type {op_type!r}. {hint}")


def require_effect(context: Context, config: LayerConfig) -> None:
    """Refuse a quantizing config in a sum whose other parts took all of its nodes."""
    owners = {context.owner(name) for name, plan in context.plan.nodes.items() if not plan.optional}
    if config.name not in owners:
        raise ConfigError(
            f"{config.name} would have no effect: the other configs in the sum cover all of its "
            "nodes. Divide the nodes with white_list or op_types_to_quantize."
        )


def stay_float(reason: str) -> NodePlan:
    return NodePlan(Mode.FLOAT, reason=reason)


def integer_weight(layer: Layer | None, config: IntegerConfig, target: Target) -> WeightSpec:
    """The weight of an integer kernel."""
    dtype: QuantType = target.setting(config, "weight_type")
    per_channel = target.setting(config, "per_channel")
    is_conv = layer is not None and layer.kind is LayerKind.CONV
    symmetric = target.setting(config, "weight_symmetric")
    if symmetric is None:
        symmetric = dtype.signed or (is_conv and per_channel)
    reduced = target.setting(config, "reduce_range")
    if config.reduce_range is None:
        # Only uint8 x int8 kernels saturate, and the depthwise ones do not.
        activations = getattr(config, "activation_type", None) or QuantType.QUInt8
        saturates = dtype is QuantType.QInt8 and activations.bits == 8
        reduced = reduced and saturates and not (layer is not None and layer.is_depthwise)
    # Kernels take no per-column scales for a stack of matrices.
    stacked = layer is not None and layer.node.op_type == "MatMul" and len(layer.shape) != 2
    grid = Grid(dtype, symmetric, reduced, target.setting(config, "power_of_two"))
    if config.weight_range_bits is not None:
        grid = replace(grid, reduced=False, steps=2**config.weight_range_bits - 1)
    is_linear = layer is not None and layer.kind is LayerKind.LINEAR
    if getattr(config, "safe_pairs", False) and reduced and is_linear:
        return WeightSpec(replace(grid, reduced=False), safe_pairs=True)
    return WeightSpec(grid, per_channel and not stacked)


def _can_store(layer: Layer, target: Target) -> bool:
    multiplies = layer.node.op_type in ("Conv", "ConvTranspose", "MatMul", "Gemm")
    return multiplies or target.stores_any_weight


def stored_only(layer: Layer, config: IntegerConfig, target: Target, reason: str = "") -> NodePlan:
    """For a layer without an integer kernel: integer storage, and float arithmetic."""
    if not _can_store(layer, target):
        return stay_float(_UNSTORABLE)
    spec = integer_weight(None, config, target)
    spec = replace(spec, grid=replace(spec.grid, reduced=bool(config.reduce_range)))
    if layer.kind is LayerKind.TABLE:
        reason = _LOOKUP
    reason = reason or f"no integer kernel takes this {layer.node.op_type}'s weight"
    is_native = not target.onnxruntime_cpu or spec.grid.dtype.bits > 8
    storage = WeightFormat.DequantizeLinear if is_native else WeightFormat.Cast
    return NodePlan(Mode.WEIGHT_ONLY, spec, storage=storage, reason=reason)


def weight_only_plan(layer: Layer, config: WeightOnlyConfig, target: Target) -> NodePlan:
    bits = max(config.weight_bits, config.tied_bits) if layer.is_tied else config.weight_bits
    named = QuantType(config.storage_type) if config.storage_type else None
    signed = named.signed if named else config.weight_sym
    dtype = QuantType.of(max(bits, named.bits if named else 0), signed)
    target.allow("weight_symmetric", config.weight_sym, "weight_sym")
    target.allow("per_channel", config.per_channel)
    target.allow("storage_type", dtype, "storage_type" if named else f"weight_bits={bits}, type")
    if not _can_store(layer, target):
        return stay_float(_UNSTORABLE)
    grid = Grid(
        dtype,
        config.weight_sym,
        power_of_two=target.setting(None, "power_of_two"),
        steps=2**bits - 1 if bits < dtype.bits else None,
    )
    grouped = config.per_channel and 0 < config.weight_group_size < layer.columns
    spec = WeightSpec(grid, config.per_channel, config.weight_group_size if grouped else None)
    level = target.setting(config, "accuracy_level")
    storage = _storage(layer, spec, config.weight_format, target)
    if storage is WeightFormat.DequantizeLinear and _breaks_fusion(layer, target):
        storage = WeightFormat.Cast
    if layer.kind is LayerKind.TABLE:
        reason = _LOOKUP
    elif storage is WeightFormat.MatMulNBits:
        reason = "" if level == 4 else f"accuracy level {level} computes in float"
    else:
        reason = "weight-only: stored as integers, computed in float"
    return NodePlan(Mode.WEIGHT_ONLY, spec, storage=storage, accuracy_level=level, reason=reason)


def _breaks_fusion(layer: Layer, target: Target) -> bool:
    """onnxruntime fails to load a body whose MatMul dequantizes a weight of the outer graph."""
    return target.onnxruntime_cpu and layer.kind is not LayerKind.CONV and layer.in_subgraph


def _storage(layer: Layer, spec: WeightSpec, wanted: WeightFormat, target: Target) -> WeightFormat:
    if wanted is WeightFormat.MatMulNBits and not target.contrib_ops:
        raise ConfigError(
            f"MatMulNBits is not a standard operator, so it contradicts the target "
            f"{target.name!r}. Leave weight_format unset."
        )
    if wanted is WeightFormat.Cast and not target.onnxruntime_cpu:
        raise ConfigError(
            f"weight_format=cast contradicts the target {target.name!r}, which knows integer "
            "weights by their DequantizeLinear. Leave weight_format unset."
        )
    if wanted in (WeightFormat.DequantizeLinear, WeightFormat.Cast):
        return wanted
    if not target.contrib_ops:
        return WeightFormat.DequantizeLinear
    fits = spec.group_size in (None, *NBITS_GROUP_SIZES)
    return (
        WeightFormat.MatMulNBits if layer.kind is LayerKind.LINEAR and fits else WeightFormat.Cast
    )


def plan_weight_only(context: Context, config: WeightOnlyConfig, implied: bool = False) -> None:
    def decide(node: ir.Node, local: WeightOnlyConfig, named: bool) -> NodePlan | None:
        layers = layers_of(node)
        return weight_only_plan(layers[0], local, context.target) if layers else None

    has_partner = any(isinstance(other, IntegerConfig) for other in context.configs)
    if implied and has_partner and not context.target.onnxruntime_cpu:
        return  # it only rounds its partner's weights, so its own format cannot contradict
    plan_nodes(context, config, decide, implied)
