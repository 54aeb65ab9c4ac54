"""The default recipe: choose algorithms from the graph, the data and the target."""

from __future__ import annotations

from dataclasses import dataclass

from nc_onnx import BaseConfig, DynamicQuantConfig, StaticQuantConfig, register_config
from nc_onnx.plugin import Context, LayerConfig, LayerKind, Stage, register_stage


@register_config(algo_name="auto", priority=100)
@dataclass(kw_only=True)
class AutoConfig(LayerConfig):
    """What `quantize` uses when it is given no config."""


@register_stage("auto", Stage.RECIPE)
def choose_recipe(context: Context, config: AutoConfig) -> BaseConfig:
    layers = context.layers()
    conv = sum(layer.size for layer in layers if layer.kind is LayerKind.CONV)
    linear = sum(layer.size for layer in layers if layer.kind is LayerKind.LINEAR)
    if not context.target.dynamic or (context.samples is not None and conv > linear):
        context.notes.append("Most weights are in convolutions, which need fixed scales.")
        return StaticQuantConfig.from_dict(config.to_dict())
    context.notes.append("Matrix products keep most accuracy with scales measured at run time.")
    return DynamicQuantConfig.from_dict(config.to_dict())
