"""Mixed precision: give the layers that 8-bit activations hurt most a safer form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from nc_onnx import BaseConfig, ConfigError, DynamicQuantConfig, RTNConfig, register_config
from nc_onnx.errors import suggest
from nc_onnx.plugin import Context, Layer, LayerKind, NodePlan, Stage, register_stage

from ._planning import stay_float, stored_only, weight_only_plan

Form = Literal["blockwise", "float_compute", "fp32"]


@register_config(algo_name="mixed_precision", priority=10)
@dataclass(kw_only=True)
class MixedPrecisionConfig(BaseConfig):
    """Add this to a quantizing config. `layers` gives layers, by exact name, a safer form."""

    holds_out_samples: ClassVar[bool] = False

    layers: Mapping[str, Form] | None = None


def safer_plan(context: Context, layer: Layer, form: Form, reason: str) -> NodePlan:
    if form == "fp32":
        return stay_float(reason)
    if form == "blockwise" and layer.kind is LayerKind.LINEAR and context.target.contrib_ops:
        return weight_only_plan(layer, RTNConfig(weight_bits=8), context.target)
    return replace(stored_only(layer, DynamicQuantConfig(), context.target), reason=reason)


@register_stage("mixed_precision", Stage.ADJUST)
def raise_layers(context: Context, config: MixedPrecisionConfig) -> None:
    layers = {layer.name: layer for layer in context.layers()}
    for name, form in (config.layers or {}).items():
        if name not in layers:
            raise ConfigError(f"The model has no weighted node {name!r}. {suggest(name, layers)}")
        context.plan.nodes[name] = safer_plan(context, layers[name], form, "raised for accuracy")
