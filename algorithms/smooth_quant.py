"""SmoothQuant (Xiao et al., 2022): move outlier channels' range from activations into weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from nc_onnx import ConfigError, StaticQuantConfig, register_config
from nc_onnx.errors import suggest
from nc_onnx.plugin import (
    Array,
    ChannelSummary,
    Context,
    IntegerConfig,
    Layer,
    LayerKind,
    Need,
    Stage,
    is_listed,
    register_stage,
)
from nc_onnx.utility import PRIORITY_SMOOTH_QUANT

from ._planning import integer_weight
from ._rescaling import (
    by_input_channel,
    channel_need,
    input_channel_peaks,
    is_private,
    rescale_inputs,
    tamed,
)
from .static_quant import plan_static

_SEARCH: dict[str, Any] = {
    "alpha_min": 0.3,
    "alpha_max": 0.7,
    "alpha_step": 0.05,
    "attn_method": "sum",
}
_COMBINE = {"min": np.min, "max": np.max, "mean": np.mean}
_OP_TYPES = ("Gemm", "Conv", "MatMul", "FusedConv")
_SAMPLED_ROWS = 128
# A Mul costs time in every run, so it must remove this share of a layer's noise.
_WORTH_A_MUL = 0.2
# The share of nearest rounding's noise that is left after rounding fitted to data.
_NOISE_AFTER_FITTING = 0.35


@register_config(algo_name="smooth_quant", priority=PRIORITY_SMOOTH_QUANT)
@dataclass(kw_only=True)
class SmoothQuantConfig(StaticQuantConfig):
    """Even out activation channels, for another config or, alone, for static quantization."""

    aliases: ClassVar[tuple[str, ...]] = ("SmoohQuantConfig",)
    model_level_fields: ClassVar[tuple[str, ...]] = (
        *StaticQuantConfig.model_level_fields,
        *("folding", "op_types", "calib_iter", "scales_per_op"),
    )

    alpha: float | Literal["auto"] = 0.5
    folding: bool = True
    op_types: Sequence[str] = _OP_TYPES
    #: Neural Compressor's spelling of `calibration_sampling_size`.
    calib_iter: int | None = None
    scales_per_op: bool = False
    auto_alpha_args: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.calib_iter is not None:
            self.calibration_sampling_size, self.calib_iter = self.calib_iter, None
        super().__post_init__()

    def validate(self) -> None:
        super().validate()
        self.require(self.alpha == "auto" or 0 <= self.alpha <= 1, "alpha", "in 0..1, or 'auto'")
        self.require(set(self.op_types) <= set(_OP_TYPES), "op_types", f"among {_OP_TYPES}")
        for key in (self.auto_alpha_args or {}).keys() - _SEARCH.keys():
            raise ConfigError(f"auto_alpha_args has no key {key!r}. {suggest(key, _SEARCH)}")
        low, high, step, method = {**_SEARCH, **(self.auto_alpha_args or {})}.values()
        are_numbers = all(isinstance(value, int | float) for value in (low, high, step))
        self.require(
            are_numbers and 0 <= low <= high <= 1 and step >= 1e-3 and method in ("sum", *_COMBINE),
            "auto_alpha_args",
            "a range within 0..1 with a positive step, and attn_method sum, min, max or mean",
        )


def _layers(context: Context, config: SmoothQuantConfig) -> dict[Layer, SmoothQuantConfig]:
    return {
        layer: local
        for layer, local in context.select(config)
        if is_private(layer) and layer.node.op_type in config.op_types
    }


def _needs(context: Context, config: SmoothQuantConfig) -> list[Need]:
    return [channel_need(layer) for layer in _layers(context, config)]


class _NoiseModel:
    """Predicts a layer's relative output noise from its input's summary, for any factors."""

    def __init__(self, context: Context, layer: Layer, summary: ChannelSummary) -> None:
        planners = [c for c in context.configs if isinstance(c, IntegerConfig)]
        planner = next((c for c in planners if c.name != "smooth_quant"), planners[0])
        self._spec = integer_weight(layer, planner, context.target)
        fitted = any(config.name in ("gptq", "adaround") for config in context.configs)
        self._kept_noise = _NOISE_AFTER_FITTING if fitted else 1.0
        weight = by_input_channel(layer)
        weight = weight[:, :: -(-weight.shape[1] // _SAMPLED_ROWS)]
        self._peaks, self._positions = np.abs(weight).max(axis=3), weight.shape[3]
        self._gains = np.square(weight).sum(axis=(1, 3)).ravel()
        self._summary = summary
        variance = np.maximum(summary.mean_square - summary.mean**2, 0)
        self._signal = float(self._gains @ variance) + 1e-30
        # Fitted rounding cancels whatever a constant input contributes.
        self._energy = variance if fitted else summary.mean_square

    def noise(self, factors: Array) -> float:
        summary, groups = self._summary, len(self._peaks)
        span = max((summary.high / factors).max(), 0) - min((summary.low / factors).min(), 0)
        from_inputs = (span / 255) ** 2 * (self._gains @ factors**2)
        peaks = (self._peaks * factors.astype(np.float32).reshape(groups, 1, -1)).max(axis=2)
        if not self._spec.per_channel:
            peaks = np.full_like(peaks, peaks.max())
        steps = np.square(2.0 * peaks / self._spec.grid.span).sum(axis=1)
        energy = (self._energy / factors**2).reshape(groups, -1).sum(axis=1) * self._positions
        return float(from_inputs + self._kept_noise * (steps @ energy)) / self._signal


@register_stage("smooth_quant", Stage.REWRITE, needs=_needs)
def smooth(context: Context, config: SmoothQuantConfig) -> None:
    chosen = _layers(context, config)
    summaries = context.statistics(map(channel_need, chosen))

    def choose(layers: list[Layer], adds_mul: bool) -> Array | None:
        local, seen = chosen[layers[0]], [summaries[channel_need(layer)] for layer in layers]
        if not all(summary.usable for summary in seen):
            return None
        if adds_mul and config.folding and _would_split_integer_run(layers[0]):
            return None
        inputs = np.max([s.peak / max(s.peak.max(), 1e-30) for s in seen], axis=0)
        weights = np.max([p / max(p.max(), 1e-30) for p in map(input_channel_peaks, layers)], 0)
        # A channel that was silent in calibration may speak later, so it is not amplified much.
        inputs = np.maximum(inputs, np.median(inputs) / 4)

        def factors(alpha: float) -> Array:
            live = (inputs > 1e-12) & (weights > 1e-12)
            return tamed(
                np.where(live, inputs, 1) ** alpha / np.where(live, weights, 1) ** (1 - alpha), live
            )

        if local.alpha != "auto":
            return factors(local.alpha)
        models = [_NoiseModel(context, *pair) for pair in zip(layers, seen, strict=True)]
        best = factors(_best_alpha(local, lambda alpha: [m.noise(factors(alpha)) for m in models]))
        before, after = (sum(m.noise(f) for m in models) for f in (np.ones(len(best)), best))
        return best if after < before * (1 - _WORTH_A_MUL * adds_mul) else None

    rescale_inputs(context, list(chosen), choose, config.folding, config.scales_per_op)


def _would_split_integer_run(layer: Layer) -> bool:
    producer = layer.input.producer()
    return layer.kind is LayerKind.CONV and producer is not None and is_listed(producer)


def _best_alpha(config: SmoothQuantConfig, noises: Any) -> float:
    low, high, step, method = {**_SEARCH, **(config.auto_alpha_args or {})}.values()
    alphas = np.arange(low, high + step / 2, step).clip(max=high)
    table = np.array([noises(alpha) for alpha in alphas])
    if method == "sum":
        return float(alphas[table.sum(axis=1).argmin()])
    return float(_COMBINE[method](alphas[table.argmin(axis=0)]))


@register_stage("smooth_quant", Stage.PLAN)
def plan_if_alone(context: Context, config: SmoothQuantConfig) -> None:
    others = [c for c in context.configs if c is not config]
    if not any(isinstance(c, IntegerConfig) or c.name == "rtn" for c in others):
        plan_static(context, config)
        return
    own, plain = config.to_dict(), StaticQuantConfig().to_dict()
    for name in plain.keys() - set(config.model_level_fields):
        if own.get("global", own)[name] != plain[name]:
            raise ConfigError(
                f"smooth_quant.{name} would have no effect: another config in the sum decides "
                "how the model is quantized. Set it there."
            )
