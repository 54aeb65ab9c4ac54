"""float16 and bfloat16, written as standard Casts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from nc_onnx import register_config
from nc_onnx.plugin import (
    Context,
    GraphEditor,
    LayerConfig,
    LayerKind,
    Mode,
    NodePlan,
    Stage,
    is_listed,
    mask_arithmetic,
    name_of,
    plan_nodes,
    register_stage,
    require_effect,
)

_TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}


@register_config(algo_name="half_precision", priority=20)
@dataclass(kw_only=True)
class HalfPrecisionConfig(LayerConfig):
    """16-bit floats. Without `weights`, only what enters each layer, so that rtn can be added."""

    dtype: Literal["fp16", "bf16"] = "fp16"
    weights: bool = True


@register_stage("half_precision", Stage.REWRITE)
def round_activations(context: Context, config: HalfPrecisionConfig) -> None:
    editor = GraphEditor(context.model)
    for layer, local in context.select(config):
        if not local.weights and layer.kind is not LayerKind.TABLE:
            name, half = name_of(layer.input), int(_TYPES[local.dtype])
            editor.beside(layer.node)
            narrow = editor.add("Cast", [name], f"{name}_{local.dtype}", to=half)
            wide = editor.add("Cast", [narrow], f"{name}_rounded", to=int(ir.DataType.FLOAT))
            editor.rewire(layer.node, 0 if layer.index else 1, wide)
    editor.commit()


@register_stage("half_precision", Stage.PLAN)
def plan_half(context: Context, config: HalfPrecisionConfig) -> None:
    masks = mask_arithmetic(context.model)

    def decide(node: ir.Node, local: HalfPrecisionConfig, named: bool) -> NodePlan | None:
        if not local.weights or not (named or (is_listed(node) and node not in masks)):
            return None
        return NodePlan(Mode(local.dtype), reason=f"the config asks for {local.dtype}")

    if config.weights or config.local_config:
        plan_nodes(context, config, decide)


@register_stage("half_precision", Stage.ADJUST)
def check_effect(context: Context, config: HalfPrecisionConfig) -> None:
    if config.weights:
        require_effect(context, config)
