"""Plan how each node is quantized, by the rules that all quantizing algorithms share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import onnx
import onnx_ir as ir

from nc_onnx.config import LayerConfig, WeightOnlyConfig
from nc_onnx.errors import ConfigError, suggest
from nc_onnx.fitting.context import Claim, Context
from nc_onnx.fitting.refusals import awaiting_pairs
from nc_onnx.fitting.sums import yields_storage
from nc_onnx.graph.values import name_of
from nc_onnx.ops.fragile import fragile_nodes
from nc_onnx.ops.layers import LayerKind, layers_of
from nc_onnx.ops.loose import stays_float_among_shapes
from nc_onnx.ops.roles import shape_arithmetic
from nc_onnx.quantizer.forms import stay_float, weight_only_plan
from nc_onnx.quantizer.plan import Mode, NodePlan
from nc_onnx.quantizer.trained import has_integer_weight, trained_scales

_Config = TypeVar("_Config", bound=LayerConfig)
#: Returns a node's plan, or None to leave it alone. It gets the node, the node's own config, and
#: whether the user selected that node or its type explicitly.
Decide = Callable[[ir.Node, _Config, bool], NodePlan | None]

_CONTRIB_TYPES = ("FusedConv", "Attention", "EmbedLayerNormalization")


def plan_nodes(
    context: Context, config: _Config, decide: Decide[_Config], implied: bool = False
) -> None:
    """Plan the nodes that a config covers.

    Exclusions and 16-bit overrides are honoured here, and nodes that cannot be quantized safely
    stay float. `decide` is asked about the rest.

    Args:
        context: The context of a PLAN step.
        config: The algorithm's config.
        decide: Called as `decide(node, own_config, is_named)`. It returns the node's `NodePlan`, or
            None to leave the node alone.
        implied: Whether these plans give way to those of every other config in the sum.
    """
    nodes = {name_of(node): node for node in context.model.graph.all_nodes()}
    _check_op_types(config, {node.op_type for node in nodes.values()})
    confined = config.white_list != "*" or bool(config.nodes_to_quantize)
    from_shapes = shape_arithmetic(context.model)
    fragile = fragile_nodes(context.model)
    unpaired = awaiting_pairs(context.model, context.layers(), config)
    asked_for = {*(config.nodes_to_quantize or ()), *config.local_config}
    last_matmul = [layer.name for layer in context.layers() if layer.kind is LayerKind.LINEAR][-1:]
    for name, local in context.resolve(config).items():
        node = nodes[name]
        layers = layers_of(nodes[name])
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
        elif node in fragile and name not in asked_for:
            plan = stay_float(fragile[node]) if layers else None
        elif not layers and has_integer_weight(node) and node not in unpaired:
            plan = None
        elif node in from_shapes and all(stays_float_among_shapes(x, from_shapes) for x in layers):
            plan = stay_float("it computes from shapes and constants") if layers else None
        elif layers and layers[0].kind is not LayerKind.CONV and layers[0].columns == 1:
            plan = stay_float("each weight would need a scale of its own")
        else:
            plan = decide(node, local, named or bool(config.op_types_to_quantize))
        if plan is not None:
            context.assign(name, plan, config, Claim.IMPLIED if plan.optional else claim)
        if plan is not None and plan.mode is Mode.STATIC:
            context.plan.activations.update(trained_scales(node, plan.activation.grid))


def _check_op_types(config: LayerConfig, present: set[str]) -> None:
    for field, also in (("op_types_to_quantize", ()), ("extra_op_types_to_quantize", ("*",))):
        for op_type in getattr(config, field, None) or ():
            if op_type not in (*present, *_CONTRIB_TYPES, *also) and not onnx.defs.has(op_type):
                hint = suggest(op_type, sorted(present))
                raise ConfigError(f"{field} has the unknown type {op_type!r}. {hint}")


def plan_weight_only(context: Context, config: WeightOnlyConfig, implied: bool = False) -> None:
    """Plan to store the weights of the covered layers as integers, as `rtn` does.

    Args:
        context: The context of a PLAN step.
        config: The config that says how the weights are stored.
        implied: Whether to plan only the layers that no other config in the sum plans.
    """

    def decide(node: ir.Node, local: WeightOnlyConfig, named: bool) -> NodePlan | None:
        layers = layers_of(node)
        return weight_only_plan(layers[0], local, context.target) if layers else None

    if not (implied and yields_storage(context, config)):
        plan_nodes(context, config, decide, implied)
