"""Streamline: the rewrite rules that speed up integer kernels and the operators between them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from nc_onnx import register_config
from nc_onnx.plugin import Context, LayerConfig, RewriteRule, Stage, apply_rules, register_stage

from .rewrites.activations import FuseActivation, SiluInFloat
from .rewrites.attention import FuseAttention, allow_empty_batches
from .rewrites.depthwise_channels import WidenDepthwise
from .rewrites.fused_attention import UnfuseAttention
from .rewrites.gelu import GeluTanhForm
from .rewrites.masks import ExpandMaskOnce
from .rewrites.one_pass import RoundInOnePass
from .rewrites.pack_tokens import PackTokens, account_for_padding
from .rewrites.resize import ResizeByGather
from .rewrites.row_scales import ShortenRowScales
from .rewrites.skip_norms import SplitSkipNorm
from .rewrites.softmax import FlattenSoftmax
from .rewrites.stem import StemInBlocks, plan_blocks
from .rewrites.unread_rows import SkipUnreadRows

#: The rules in the order that they run, each by the config's field that turns it on.
_RULES: dict[str, RewriteRule[Any]] = {
    "unfuse": UnfuseAttention(),
    "gelu": GeluTanhForm(),
    "masks": ExpandMaskOnce(),
    "channels": WidenDepthwise(),
    "attention": FuseAttention(),
    "unread_rows": SkipUnreadRows(),
    "skip_padding": PackTokens(),
    "row_scales": ShortenRowScales(),
    "norms": SplitSkipNorm(),
    "softmax": FlattenSoftmax(),
    "resize": ResizeByGather(),
    "activations": FuseActivation(),
    "silu": SiluInFloat(),
    "stem": StemInBlocks(),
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
    #: Write each attention as one operator, if `min_runtime` allows opset 23.
    attention: bool = True
    #: Where a head reads one token, compute only that token's row of the last block.
    unread_rows: bool = True
    #: Leave a batch's padding out. None does so only if no output can show the padded positions.
    skip_padding: bool | None = None
    #: Find and apply the scales of a product's rows with fewer nodes, or in one pass.
    row_scales: bool = True
    #: Take onnxruntime's own attention operators apart, so that their products get row scales.
    unfuse: bool = True
    #: Keep a residual sum and its norm apart, since their fused kernel is slower.
    norms: bool = True
    #: Merge the axes behind that of a Softmax, or spell out one over a few channels.
    softmax: bool = True
    #: Have a nearest Resize of integers copy whole pixels.
    resize: bool = True
    #: Make one kernel of a float SiLU or GELU that follows an integer operator.
    activations: bool = True
    #: Compute a SiLU between integer operators in float, where the target's costs favour that.
    silu: bool = True
    #: Run a strided Conv of a few input channels on blocks of pixels, with the fast integer kernel.
    stem: bool = True


@register_stage("streamline", Stage.REWRITE)
def streamline_float(context: Context, config: StreamlineConfig) -> None:
    """Apply the rules for the float graph that the config turns on."""
    apply_rules(context, config, _rules_of(config, Stage.REWRITE))


@register_stage("streamline", Stage.ADJUST)
def streamline_plan(context: Context, config: StreamlineConfig) -> None:
    """Mark the layers that `stem_in_blocks` is to rewrite, before their weights are rounded."""
    if config.stem:
        excluded = context.excluded()
        plan_blocks(context, [x for x, _ in context.select(config) if x.name not in excluded])


@register_stage("streamline", Stage.FINISH)
def streamline_quantized(context: Context, config: StreamlineConfig) -> None:
    """Apply the rules for the quantized graph that the config turns on."""
    rules = _rules_of(config, Stage.FINISH)
    # These come last, since the rules that follow a token's row do not know what they write.
    last = [rule for rule in rules if isinstance(rule, ShortenRowScales | SplitSkipNorm)]
    later = [RoundInOnePass()] if config.row_scales else []

    def finish(context: Context) -> None:
        apply_rules(context, config, [*last, *later])
        if FuseAttention.name in context.rewrites:
            allow_empty_batches(context)

    apply_rules(context, config, [rule for rule in rules if rule not in last])
    if config.skip_padding is not False and PackTokens.name not in context.rewrites:
        account_for_padding(context, config, bool(config.skip_padding), finish)
    finish(context)
    if not any(rule.name in context.rewrites for rule in _RULES.values()):
        context.withdraw(config)


def _rules_of(config: StreamlineConfig, stage: Stage) -> list[RewriteRule[Any]]:
    rules = {**_RULES, "skip_padding": PackTokens(is_stated=bool(config.skip_padding))}
    chosen = (rule for field, rule in rules.items() if getattr(config, field) is not False)
    return [rule for rule in chosen if rule.stage is stage]
