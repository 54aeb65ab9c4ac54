"""Half precision: compute in float16 or bfloat16, between standard Casts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from nc_onnx import register_config
from nc_onnx.plugin import (
    Context,
    GraphEditor,
    LayerConfig,
    LayerKind,
    Mode,
    Need,
    NodePlan,
    Stage,
    array_of,
    is_listed,
    layers_of,
    mask_arithmetic,
    name_of,
    plan_nodes,
    register_stage,
    require_effect,
)

_TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_FLOAT16 = np.finfo(np.float16)
# Other inputs, and the partial sums inside a kernel, reach higher than the samples' tensors do.
_HEADROOM = 4


@register_config(algo_name="half_precision", priority=20)
@dataclass(kw_only=True)
class HalfPrecisionConfig(LayerConfig):
    """16-bit floats. Without `weights`, only what enters each layer, so that rtn can be added."""

    #: float16 or bfloat16.
    dtype: Literal["fp16", "bf16"] = "fp16"
    #: If False, only each layer's input is rounded, so that `rtn` can store the weights.
    weights: bool = True


def _beyond_float16(context: Context, values: Iterable[ir.Value | None]) -> set[ir.Value]:
    """The values that would overflow float16, or sink below its normal numbers.

    Without samples, only constants are checked.
    """
    peaks = {}
    needs = {}
    for value in dict.fromkeys(
        v for v in values if v and v.type == ir.TensorType(ir.DataType.FLOAT)
    ):
        if (array := array_of(value)) is not None:
            peaks[value] = np.abs(array).max(initial=0, where=np.isfinite(array))
        elif context.samples is not None:
            needs[Need(name_of(value))] = value
    for need, seen in context.statistics(needs).items() if needs else ():
        if seen.low <= seen.high:
            peaks[needs[need]] = _HEADROOM * max(-seen.low, seen.high)
    least = float(_FLOAT16.tiny)
    most = float(_FLOAT16.max)
    return {v for v, peak in peaks.items() if peak and not least <= peak <= most}


@register_stage("half_precision", Stage.REWRITE)
def round_activations(context: Context, config: HalfPrecisionConfig) -> None:
    """With `weights` off, round each layer's input to 16 bits by a pair of Casts."""
    editor = GraphEditor(context.model)
    chosen = [
        (layer, local)
        for layer, local in context.select(config)
        if not local.weights and layer.kind is not LayerKind.TABLE and not layer.loose
    ]
    unfit = _beyond_float16(context, (x.input for x, local in chosen if local.dtype == "fp16"))
    for layer, local in chosen:
        if layer.input not in unfit:
            name = name_of(layer.input)
            half = int(_TYPES[local.dtype])
            editor.beside(layer.node)
            narrow = editor.add("Cast", [name], f"{name}_{local.dtype}", to=half)
            wide = editor.add("Cast", [narrow], f"{name}_rounded", to=int(ir.DataType.FLOAT))
            editor.rewire(layer.node, 0 if layer.index else 1, wide)
    editor.commit()


@register_stage("half_precision", Stage.PLAN)
def plan_half(context: Context, config: HalfPrecisionConfig) -> None:
    """Plan 16-bit floats for each selected node whose values fit the type."""
    masks = mask_arithmetic(context.model)
    chosen = context.resolve(config)
    tensors = {
        node: (*node.inputs, *node.outputs)
        for node in context.model.graph.all_nodes()
        if isinstance(local := chosen.get(name_of(node)), HalfPrecisionConfig)
        and (local.weights, local.dtype) == (True, "fp16")
    }
    unfit = _beyond_float16(context, (value for each in tensors.values() for value in each))

    def decide(node: ir.Node, local: HalfPrecisionConfig, named: bool) -> NodePlan | None:
        is_usual = (is_listed(node) or layers_of(node)) and node not in masks
        if not local.weights or not (named or is_usual):
            return None
        if not unfit.isdisjoint(tensors.get(node, ())):
            return NodePlan(Mode.FLOAT, reason="its values leave the range of float16")
        return NodePlan(Mode(local.dtype), reason=f"the config asks for {local.dtype}")

    if config.weights or config.local_config:
        plan_nodes(context, config, decide)


@register_stage("half_precision", Stage.ADJUST)
def check_effect(context: Context, config: HalfPrecisionConfig) -> None:
    """Refuse a config whose nodes were all taken by other configs of the sum."""
    if config.weights:
        require_effect(context, config)
