"""AWQ (Lin et al., 2023): spend a weight's levels on the channels with the largest activations."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from nc_onnx import register_config
from nc_onnx.plugin import (
    Array,
    ChannelSummary,
    Context,
    Layer,
    Need,
    Stage,
    WeightOnlyConfig,
    WeightSpec,
    fit_scales,
    fittable,
    plan_weight_only,
    register_stage,
    require_followed,
    round_weight,
    track,
)
from nc_onnx.utility import PRIORITY_AWQ

from ._regions import Region, is_private
from ._rescaling import channel_need, rescale_inputs, tamed

# The powers of the channels' size that are tried as factors. The first changes nothing.
_EXPONENTS = np.linspace(0, 1, 11)
# The error of a candidate is estimated on at most this many rows of a weight.
_SAMPLED_ROWS = 256


@register_config(algo_name="awq", priority=PRIORITY_AWQ)
@dataclass(kw_only=True)
class AWQConfig(WeightOnlyConfig):
    """Weight-only quantization with channel scales and clipping searched on the data."""

    holds_out_samples: ClassVar[bool] = True

    #: Try powers of the input channels' size as factors, and keep the best.
    enable_auto_scale: bool = True
    #: Search each group's clipping.
    enable_mse_search: bool = True


def _layers(context: Context, config: AWQConfig) -> dict[Layer, AWQConfig]:
    return {
        layer: local
        for layer, local in context.select(config)
        if is_private(layer) and local.weight_dtype == "int"
    }


def _needs(context: Context, config: AWQConfig) -> list[Need]:
    return [channel_need(layer) for layer in _layers(context, config)]


def _per_column(layer: Layer, per_channel: Array) -> Array:
    """Repeat one value for each input channel into the shape [Conv groups, matrix columns]."""
    grouped = per_channel.reshape(layer.groups, -1).astype(np.float32)
    return np.repeat(grouped, layer.columns // grouped.shape[1], axis=1)


def _loss(layer: Layer, spec: WeightSpec | None, summary: ChannelSummary, factors: Array) -> float:
    """Estimate the output error of the rescaled and rounded weight, with independent channels."""
    if spec is None:
        return 0.0
    rows = np.arange(0, layer.rows, -(-layer.rows // _SAMPLED_ROWS))
    group = rows // (layer.rows // layer.groups)
    scaled = layer.matrix()[rows] * _per_column(layer, factors)[group]
    error = round_weight(scaled, spec).dequantize() - scaled
    energy = _per_column(layer, summary.mean_square / factors**2)[group]
    return float(np.sum(error * error * energy)) * layer.rows / len(rows)


@register_stage("awq", Stage.REWRITE, needs=_needs)
def search_scales(context: Context, config: AWQConfig) -> None:
    """Rescale each layer's input channels by the power of their size that errs least."""
    chosen = {layer: c for layer, c in _layers(context, config).items() if c.enable_auto_scale}
    summaries = context.statistics(map(channel_need, chosen))

    def choose(layers: list[Layer], region: Region | None) -> Array | None:
        seen = [summaries[channel_need(layer)] for layer in layers]
        if not all(summary.usable for summary in seen):
            return None
        size = np.sqrt(np.mean([summary.mean_square for summary in seen], axis=0))
        candidates = [tamed(np.where(size > 0, size, 1) ** power, size > 0) for power in _EXPONENTS]
        losses = [
            sum(
                _loss(layer, context.form(layer).weight, summary, factors)
                for layer, summary in zip(layers, seen, strict=True)
            )
            for factors in candidates
        ]
        best = int(np.argmin(losses))
        # Without a region the factors cost a Mul in every run, so they must gain at least 5%.
        to_beat = losses[0] * (1 if region else 0.95)
        return candidates[best] if losses[best] < to_beat else None

    rescale_inputs(context, list(chosen), choose, folding=True)


register_stage("awq", Stage.PLAN)(partial(plan_weight_only, implied=True))


@register_stage("awq", Stage.ADJUST)
def search_clipping(context: Context, config: AWQConfig) -> None:
    """Clip each group's range where that lowers the error, weighted by the inputs' size.

    This runs before the ROUND stage, so that gptq and adaround keep these scales.
    """
    require_followed(context, config)
    chosen = _layers(context, config)
    layers = [x for x, local in chosen.items() if local.enable_mse_search and fittable(context, x)]
    summaries = context.statistics(map(channel_need, layers))
    for layer in track(layers, "awq"):
        summary = summaries[channel_need(layer)]
        spec = context.plan.weight_spec(layer)
        if summary.usable and spec is not None:
            matrix = layer.matrix()
            importance = _per_column(layer, summary.mean_square).mean(0)
            scales = fit_scales(matrix, spec, importance)
            context.set_weight(layer, round_weight(matrix, spec, scales))
