"""Cross-layer equalization (Nagel et al., 2019): even out weight ranges between adjacent layers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nc_onnx import BaseConfig, register_config
from nc_onnx.plugin import (
    Array,
    Context,
    Layer,
    Need,
    Stage,
    is_op,
    name_of,
    register_stage,
    sole_consumer,
)

from ._regions import Region, RegionFinder, is_private, private_layer
from ._rescaling import Rescaler, by_input_channel, input_channel_peaks

# The passes stop once no factor changes a channel by more than this.
_SETTLED = 1.02
# Absorbed biases stay this many standard deviations below the mean, so the Relu never notices.
_SAFE_DEVIATIONS = 6


@register_config(algo_name="cle", priority=85)
@dataclass(kw_only=True)
class CLEConfig(BaseConfig):
    """A float rewrite for per-tensor weights. Add it to a quantizing config."""

    model_level_fields = ("white_list", "steps", "absorb_bias")

    #: The most passes over the model. It stops early once the ranges have settled.
    steps: int = 10
    #: Given samples, move the part of a bias that a Relu never cuts into the next layer.
    absorb_bias: bool = True

    def validate(self) -> None:
        self.require(self.steps > 0, "steps", "positive")


def _regions(context: Context, config: CLEConfig) -> list[Region]:
    """The regions between layers, all of which the config selects."""
    layers = [layer for layer, _ in context.select(config) if is_private(layer)]
    allowed = {layer.node for layer in layers}
    regions = []
    finder = RegionFinder()
    covered = set[object]()
    for layer in layers:
        if layer.node not in covered and (region := finder.find(layer)) and region.writers:
            covered.update(reader.node for reader in region.readers)
            if all(other.node in allowed for other in (*region.writers, *region.readers)):
                regions.append(region)
    return regions


def _factors(region: Region) -> Array:
    """The factors that give each channel the same weight range in its writers and readers."""
    written = np.max([np.abs(layer.matrix()).max(axis=1) for layer in region.writers], axis=0)
    read = np.max([input_channel_peaks(layer) for layer in region.readers], axis=0)
    # A channel with next to no weight is all bias, which amplifying would make the largest.
    for layer in region.writers:
        if layer.bias is not None:
            written = np.maximum(written, np.abs(layer.bias) / layer.columns)
    live = (written > 1e-6 * written.max()) & (read > 1e-6 * read.max())
    factors: Array = np.sqrt(np.divide(written, read, out=np.ones_like(read), where=live))
    return factors


@register_stage("cle", Stage.REWRITE)
def equalize(context: Context, config: CLEConfig) -> None:
    """Equalize all regions repeatedly, since neighbouring regions share a layer."""
    regions = _regions(context, config)
    rescaler = Rescaler(context)
    for _ in range(config.steps):
        largest = 1.0
        for region in regions:
            factors = _factors(region)
            rescaler.fold(region, factors)
            largest = max(largest, factors.max(), 1 / factors.min())
        if largest < _SETTLED:
            break
    if config.absorb_bias and context.samples is not None:
        _absorb_biases(context, [layer for region in regions for layer in region.writers])


def _reader_past_relu(writer: Layer) -> Layer | None:
    """The layer after the writer's Relu, if part of the writer's bias can move into it."""
    relu = sole_consumer(writer.output)
    after = sole_consumer(relu.outputs[0]) if relu is not None and is_op(relu, "Relu") else None
    reader = private_layer(after) if after is not None else None
    if reader is None or writer.bias is None or reader.bias is None:
        return None
    # Padding would add zeros where the shifted tensor needs the negated shift.
    attributes = reader.node.attributes
    pads_itself = "SAME" in attributes.get_string("auto_pad", "")
    is_padded = pads_itself or any(attributes.get_ints("pads", []))
    gains = (
        x.node.attributes.get_float(n, 1.0) for x in (writer, reader) for n in ("alpha", "beta")
    )
    is_scaled = any(gain != 1 for gain in gains)
    return None if is_padded or is_scaled or reader.kind is not writer.kind else reader


def _absorb_biases(context: Context, writers: list[Layer]) -> None:
    """Move into the next layer the part of each bias that the Relu never cuts off."""
    pairs = {writer: reader for writer in writers if (reader := _reader_past_relu(writer))}
    needs = {w: Need(name_of(r.input), "channels", r.input_axis) for w, r in pairs.items()}
    summaries = context.statistics(needs.values())
    for writer, reader in pairs.items():
        summary = summaries[needs[writer]]
        if not summary.usable or summary.count < 32:
            continue
        deviation = np.sqrt(np.maximum(summary.mean_square - summary.mean**2, 0))
        shift = np.minimum(
            summary.low - deviation, summary.mean - _SAFE_DEVIATIONS * deviation
        ).clip(0)
        if not shift.any():
            continue
        moved = np.einsum("goik,gi->go", by_input_channel(reader), shift.reshape(reader.groups, -1))
        for layer, change in ((writer, -shift), (reader, moved.ravel())):
            assert layer.bias_slot is not None
            context.set_constant(*layer.bias_slot, layer.bias + change)
        changed = (writer.node.outputs[0], writer.output, reader.input, reader.node.outputs[0])
        context.calibrator.changed(f"absorbed {shift.tobytes().hex()}", map(name_of, changed))
