"""Streamline: the rewrite rules that speed up integer kernels and the operators between them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from nc_onnx import register_config
from nc_onnx.plugin import Context, LayerConfig, RewriteRule, Stage, apply_rules, register_stage

from .rewrites.depthwise_channels import WidenDepthwise
from .rewrites.gelu import GeluTanhForm
from .rewrites.masks import ExpandMaskOnce

#: The rules in the order that they run, each by the config's field that turns it on.
_RULES: dict[str, RewriteRule[Any]] = {
    "gelu": GeluTanhForm(),
    "masks": ExpandMaskOnce(),
    "channels": WidenDepthwise(),
}


@register_config(algo_name="streamline", priority=15)
@dataclass(kw_only=True)
class StreamlineConfig(LayerConfig):
    """Rewrites for speed on onnxruntime's CPU provider. Add it to a quantizing config."""

    model_level_fields: ClassVar[tuple[str, ...]] = (*LayerConfig.model_level_fields, *_RULES)

    #: Use GELU's tanh form, which is within 0.0005 of the exact one.
    gelu: bool = True
    #: Expand a padding mask once, in place of broadcasting it over the queries in every layer.
    masks: bool = True
    #: Add idle channels around depthwise Convs, up to a multiple of 16. It pays if they are static.
    channels: bool = False


@register_stage("streamline", Stage.REWRITE)
def streamline_float(context: Context, config: StreamlineConfig) -> None:
    """Apply the rules for the float graph that the config turns on."""
    apply_rules(context, config, _rules_of(config, Stage.REWRITE))


@register_stage("streamline", Stage.FINISH)
def streamline_quantized(context: Context, config: StreamlineConfig) -> None:
    """Apply the rules for the quantized graph that the config turns on."""
    apply_rules(context, config, _rules_of(config, Stage.FINISH))
    if not any(rule.name in context.rewrites for rule in _RULES.values()):
        context.withdraw(config)


def _rules_of(config: StreamlineConfig, stage: Stage) -> list[RewriteRule[Any]]:
    chosen = (rule for field, rule in _RULES.items() if getattr(config, field))
    return [rule for rule in chosen if rule.stage is stage]
