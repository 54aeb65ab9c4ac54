"""SmoothQuant (Xiao et al., 2022): move outlier channels' range from activations into weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from nc_onnx import ConfigError, StaticQuantConfig, register_config
from nc_onnx.plugin import (
    Array,
    ChannelSummary,
    Context,
    Layer,
    LayerKind,
    Mode,
    Need,
    Stage,
    constants,
    integer_weight,
    is_alone,
    is_listed,
    is_op,
    name_of,
    register_stage,
    require_followed,
    sole_consumer,
    suggest,
)
from nc_onnx.utility import PRIORITY_SMOOTH_QUANT

from ._balancing import (
    ActivationNoise,
    WeightNoise,
    balance,
    channel_gains,
    spread_noise,
    total_noise,
)
from ._families import by_weight, can_transform, families
from ._regions import Region, RegionFinder, is_private
from ._rescaling import (
    Proposal,
    by_input_channel,
    channel_need,
    input_channel_peaks,
    rescale_families,
    rescale_inputs,
    tamed,
)
from ._row_scales import worth_a_mul
from ._token_scaling import scale_tokens
from .rewrites.gelu import join_gelus
from .static_quant import plan_static

_SEARCH: dict[str, Any] = {
    "alpha_min": 0.3,
    "alpha_max": 0.7,
    "alpha_step": 0.05,
    "attn_method": "sum",
}
_COMBINE: dict[str, Callable[[Array], Any]] = {"min": np.min, "max": np.max, "mean": np.mean}
_OP_TYPES = ("Gemm", "Conv", "MatMul", "FusedConv")
_ON_FEWER_SAMPLES = ("per_channel", "rms")
# The factor that takes an unused channel out of its tensor's range.
_MUTED = 1e6


@register_config(algo_name="smooth_quant", priority=PRIORITY_SMOOTH_QUANT)
@dataclass(kw_only=True)
class SmoothQuantConfig(StaticQuantConfig):
    """Even out activation channels, for another config or, alone, for static quantization."""

    model_level_fields: ClassVar[tuple[str, ...]] = (
        *StaticQuantConfig.model_level_fields,
        *("folding", "op_types", "calib_iter", "scales_per_op", "shared_weights"),
    )

    #: "auto" searches one exponent for each tensor; "per_channel" optimises every factor freely.
    #: "rms" balances the channels' root mean squares, which suits inputs that `hadamard` mixes.
    alpha: float | Literal["auto", "per_channel", "rms"] = 0.5
    #: Fold each factor into the operators before, where that is exact: a norm, a layer, or layers
    #: through Relu, pooling, sums and attention's values. Elsewhere, or if False, a Mul is added.
    folding: bool = True
    #: The types of the layers to smooth.
    op_types: Sequence[str] = _OP_TYPES
    #: Neural Compressor's spelling of `calibration_sampling_size`.
    calib_iter: int | None = None
    #: Give each layer a Mul of its own, and not one for each tensor. Neural Compressor does.
    scales_per_op: bool = False
    #: For `alpha="auto"`: `alpha_min` (0.3), `alpha_max` (0.7) and `alpha_step` (0.05).
    #: `attn_method` joins the layers that share a tensor, by the "sum" of their noise, or the
    #: "min", "max" or "mean" of their alphas.
    auto_alpha_args: Mapping[str, Any] | None = None
    #: With "rms", also smooth the products that share a weight, with each other or with a lookup.
    shared_weights: bool = False

    def __post_init__(self) -> None:
        if self.calib_iter is not None:
            self.calibration_sampling_size = self.calib_iter
            self.calib_iter = None
        super().__post_init__()

    def validate(self) -> None:
        super().validate()
        self.require(isinstance(self.alpha, str) or 0 <= self.alpha <= 1, "alpha", "within 0..1")
        self.require(set(self.op_types) <= set(_OP_TYPES), "op_types", f"among {_OP_TYPES}")
        self.require(
            self.alpha == "rms" or not self.shared_weights, "alpha", "'rms' with shared_weights"
        )
        for key in sorted((self.auto_alpha_args or {}).keys() - _SEARCH.keys(), key=str):
            raise ConfigError(f"auto_alpha_args has no key {key!r}. {suggest(key, _SEARCH)}")
        low, high, step, method = {**_SEARCH, **(self.auto_alpha_args or {})}.values()
        are_numbers = all(isinstance(value, int | float) for value in (low, high, step))
        self.require(
            are_numbers and 0 <= low <= high <= 1 and step >= 1e-3 and method in ("sum", *_COMBINE),
            "auto_alpha_args",
            "a range within 0..1 with a positive step, and attn_method sum, min, max or mean",
        )


def _layers(context: Context, config: SmoothQuantConfig) -> dict[Layer, SmoothQuantConfig]:
    """The layers to smooth, each with its own config."""
    selected = {
        layer: local
        for layer, local in context.select(config)
        if layer.node.op_type in config.op_types or layer.kind is LayerKind.TABLE
    }
    weights = by_weight(selected).values() if config.shared_weights else ()
    shared = {layer for readers in weights if can_transform(readers) for layer in readers}
    return {x: local for x, local in selected.items() if is_private(x) or x in shared}


def _unclamped_outputs(region: Region | None) -> list[Need]:
    """Statistics of the region's Conv results that no Relu follows, as those are rounded too."""
    writers = region.writers if region else []
    return [
        Need(name_of(layer.output), "channels", 1)
        for layer in writers
        if layer.kind is LayerKind.CONV and not is_op(sole_consumer(layer.output), "Relu")
    ]


def _needs(context: Context, config: SmoothQuantConfig) -> list[Need]:
    """The per-channel statistics that smoothing reads. At an alpha of 0, only weights count."""
    layers = [
        layer
        for layer, local in _layers(context, config).items()
        if local.alpha != 0 and layer.kind is not LayerKind.TABLE
    ]
    needs = [channel_need(layer) for layer in layers]
    finder = RegionFinder()
    covered = set[object]()
    for layer in layers if config.folding else ():
        if layer.node not in covered and (region := finder.find(layer)):
            covered.update(reader.node for reader in region.readers)
            needs.extend(_unclamped_outputs(region))
    return needs


def _caution(context: Context, layer: Layer) -> float:
    """The factor on the headroom of a layer's channels, which grows as examples get fewer.

    A few pictures leave many feature maps quiet, and do not show how far those can go.
    """
    if layer.kind is not LayerKind.CONV:
        return 1.0
    examples = 1
    if samples := context.samples:
        examples = len(samples) * max([1, *(len(np.atleast_1d(x)) for x in samples[0].values())])
    shortage = (constants.ENOUGH_PICTURES / examples) ** constants.CAUTION_EXPONENT
    return float(np.clip(shortage, 1, constants.MOST_CAUTION))


def _noise_sources(
    context: Context, layer: Layer, summary: ChannelSummary
) -> tuple[ActivationNoise, WeightNoise]:
    """Models of the noise from rounding the layer's input and weight, relative to its output."""
    form = context.form(layer)
    weight = by_input_channel(layer)
    spec = form.weight or integer_weight(layer, StaticQuantConfig(), context.target)
    gains = np.einsum("goik,goik->gi", weight, weight).ravel().astype(np.float64)
    variance = np.maximum(summary.mean_square - summary.mean**2, 0)
    signal = float(gains @ variance) + 1e-30
    energy = summary.mean_square
    if context.fits_rounding:
        # Fitting cancels the share of the noise that a constant input causes.
        energy = variance * constants.NOISE_AFTER_FITTING
    peaks = functools.reduce(np.maximum, np.moveaxis(np.abs(weight), 3, 0))
    if not spec.per_channel:  # one step for all rows, of all groups
        energy = energy * peaks.shape[1]
        peaks = peaks.max(axis=1).reshape(1, 1, -1)
    steps = constants.STEPS_WITH_SAFE_PAIRS if spec.safe_pairs else spec.grid.span
    from_weights = WeightNoise(peaks, energy * weight.shape[3] / signal, steps)
    caution = 0.0 if form.mode is Mode.DYNAMIC else _caution(context, layer)
    if form.for_speed:  # its input is not rounded
        gains = np.zeros_like(gains)
    return ActivationNoise(summary, gains / signal, caution), from_weights


def _power_law(layers: list[Layer], seen: list[ChannelSummary]) -> Callable[[float], Array]:
    """SmoothQuant's factors, as a function of alpha."""
    weights = np.max([p / max(p.max(), 1e-30) for p in map(input_channel_peaks, layers)], axis=0)
    peaks = [s.peak / max(s.peak.max(), 1e-30) for s in seen]
    inputs = np.max(peaks or [np.ones_like(weights)], axis=0)
    # A channel that was silent in calibration may speak later, so it is not amplified much.
    inputs = np.maximum(inputs, np.median(inputs) / 4)
    live = (inputs > 1e-12) & (weights > 1e-12)
    # Without data, a channel that no weight reads may be of any size, and must not set the range.
    muting = np.where(live | bool(seen), 1, _MUTED) if live.any() else 1
    inputs = np.where(live, inputs, 1)
    weights = np.where(live, weights, 1)
    return lambda alpha: muting * tamed(inputs**alpha / weights ** (1 - alpha), live)


def _by_root_mean_square(layers: list[Layer], seen: list[ChannelSummary]) -> Array | None:
    """The factors that leave mixed channels the least noise, or None if they gain too little.

    Layers that the samples do not reach, as in a merged decoder's other branch, follow the others.
    """
    usable = [summary for summary in seen if summary.usable]
    if not usable:
        return None
    energy = sum(summary.squares for summary in usable) / sum(each.count for each in usable)
    # A channel that was silent in calibration may speak later, so it is not amplified much.
    energy = np.maximum(energy, np.median(energy) / 16)
    gains = np.sum([channel_gains(readers[0]) for readers in by_weight(layers).values()], axis=0)
    live = (energy > 0) & (gains > 0)
    factors = tamed(np.divide(energy, gains, out=np.ones_like(gains), where=live) ** 0.25, live)
    after = spread_noise(energy / factors**2, gains * factors**2)
    # Beside the mixing, a Mul takes so little time that it is held to the same bar as folding.
    is_worth = after < spread_noise(energy, gains) * (1 - constants.WORTH_FOLDING)
    return factors if is_worth else None


def _shared_needs(context: Context, config: SmoothQuantConfig) -> list[Need]:
    """The statistics to collect along with other algorithms', if they are from all the samples."""
    return [] if config.alpha in _ON_FEWER_SAMPLES else _needs(context, config)


def _most_batches(context: Context, config: SmoothQuantConfig) -> int | None:
    """On how many batches the channels are measured. None stands for all of them."""
    if config.alpha not in _ON_FEWER_SAMPLES:
        return None
    fewest, most = constants.BATCHES_FOR_BALANCING
    # A language model's layers with "rms" measurably gain from every batch.
    if config.alpha == "rms" or len(context.samples or ()) <= fewest:
        return most
    # Fixed scales depend on the channels' peaks, which only many batches show.
    if any(context.form(layer).mode is Mode.STATIC for layer in _layers(context, config)):
        return most
    work = context.work().sizes.multiply_adds(context.model)
    return int(np.clip(constants.WORK_FOR_BALANCING / (work + 1), fewest, most))


@register_stage("smooth_quant", Stage.REWRITE, needs=_shared_needs)
def smooth(context: Context, config: SmoothQuantConfig) -> None:
    """Choose factors for each layer's input channels, and apply those that are worth their cost."""
    if "Gelu" in context.target.integer_ops:  # a Mul after its parts would hide it from the runtime
        join_gelus(context)
    chosen = _layers(context, config)
    needs = _needs(context, config)
    summaries = context.statistics(needs, _most_batches(context, config)) if needs else {}

    def choose(layers: list[Layer], region: Region | None) -> Array | None:
        local = chosen[layers[0]]
        seen = [summaries[channel_need(layer)] for layer in layers if chosen[layer].alpha != 0]
        adds_mul = region is None
        if adds_mul and config.folding and _would_split_integer_run(layers[0]):
            return None
        if local.alpha == "rms":
            return _by_root_mean_square(layers, seen)
        if not all(summary.usable for summary in seen):
            return None
        if not isinstance(local.alpha, str):
            return _power_law(layers, seen)(local.alpha)
        if len(seen) < len(layers):
            return None
        by_layer = [_noise_sources(context, *pair) for pair in zip(layers, seen, strict=True)]
        gains = np.mean([from_input.gains for from_input, _ in by_layer], axis=0)
        others = (summaries[need] for need in _unclamped_outputs(region))
        sources = [source for pair in by_layer for source in pair]
        sources.extend(
            ActivationNoise(summary, gains, _caution(context, layers[0]))
            for summary in others
            if summary.usable
        )
        if local.alpha == "auto":
            law = _power_law(layers, seen)
            best = law(_best_alpha(local, lambda a: [total_noise(s, law(a)) for s in by_layer]))
        else:
            best = balance(sources, len(gains))
        before = total_noise(sources, np.ones(len(best)))
        after = total_noise(sources, best)
        least_gain = constants.WORTH_A_MUL if adds_mul else constants.WORTH_FOLDING
        if adds_mul and all(context.form(layer).for_speed for layer in layers):
            least_gain = constants.WORTH_A_MUL_IN_FLOAT
        return best if after < before * (1 - least_gain) else None

    def try_tokens(proposed: list[Proposal]) -> list[Proposal]:
        """Scale by token where that is better. Returns the proposals that still need a Mul."""
        candidates = {}
        for (layer, *others), factors in proposed:
            if chosen[layer].alpha != "per_channel":
                continue
            summary = summaries[channel_need(layer)]
            low = summary.low.min()
            high = summary.high.max()
            # After a Relu or GELU, a row's maximum is also its largest magnitude.
            is_one_sided = -low < high / 8
            suits = layer.node.op_type == "MatMul" and not others and is_one_sided
            form = context.form(layer)
            has_one_scale = form.mode is Mode.DYNAMIC and form.rows is None
            if suits and has_one_scale:
                candidates[layer] = factors, float(max(-low, high * 1e-3))
        served = scale_tokens(context, candidates)
        remaining = [proposal for proposal in proposed if proposal[0][0] not in served]
        return worth_a_mul(context, remaining) if config.alpha == "per_channel" else remaining

    sharing = [family for family in families(chosen) if not all(map(is_private, family))]
    if sharing:
        rescale_families(context, sharing, choose, config.folding)
    done = {layer for family in sharing for layer in family}
    others = [layer for layer in chosen if layer not in done]
    rescale_inputs(context, others, choose, config.folding, config.scales_per_op, try_tokens)


def _would_split_integer_run(layer: Layer) -> bool:
    """Whether a Mul before this Conv would stand between two integer operators."""
    producer = layer.input.producer()
    return layer.kind is LayerKind.CONV and producer is not None and is_listed(producer)


def _best_alpha(config: SmoothQuantConfig, noises: Callable[[float], list[float]]) -> float:
    """Search the config's range of alpha. `noises(alpha)` gives the noise of each layer."""
    low, high, step, method = {**_SEARCH, **(config.auto_alpha_args or {})}.values()
    alphas = np.arange(low, high + step / 2, step).clip(max=high)
    table = np.array([noises(alpha) for alpha in alphas])
    if method == "sum":
        return float(alphas[table.sum(axis=1).argmin()])
    return float(_COMBINE[method](alphas[table.argmin(axis=0)]))


@register_stage("smooth_quant", Stage.PLAN)
def plan_if_alone(context: Context, config: SmoothQuantConfig) -> None:
    """Plan static quantization, unless another config of the sum quantizes."""
    if is_alone(context, config):
        plan_static(context, config)
    else:
        require_followed(context, config)
