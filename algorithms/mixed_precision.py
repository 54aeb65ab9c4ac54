"""Mixed precision: give the layers that quantization hurts most a safer form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from nc_onnx import BaseConfig, register_config
from nc_onnx.plugin import Context, Stage, constants, originals_of, register_stage

from .static_quant import plan_static_if_alone

Form = Literal["wide", "blockwise", "float_compute", "fp32"]


@register_config(algo_name="mixed_precision", priority=10)
@dataclass(kw_only=True)
class MixedPrecisionConfig(BaseConfig):
    """Keep named or sensitive layers at higher precision. Add it to a quantizing config."""

    model_level_fields: ClassVar[tuple[str, ...]] = (
        *("white_list", "layers", "min_layer_sqnr_db", "max_share", "min_output_sqnr_db"),
        *("max_float_share", "weigh", "max_bytes"),
    )

    #: By exact node name. With no other field set, only these layers change.
    layers: Mapping[str, Form] | None = None
    #: Layers whose rounded input leaves a lower SQNR get higher precision, the worst first.
    min_layer_sqnr_db: float | None = None
    #: Those layers may have this share of the multiply-adds.
    max_share: float = 0.03
    #: Layers get higher precision, whatever their share, until the loss is this many dB down.
    min_output_sqnr_db: float | None = None
    #: The share of the weights that may return to float32 for that.
    max_float_share: float = constants.FLOAT_WEIGHT_SHARE
    #: Take higher precision where it costs next to nothing, and unclipped ranges where they help.
    #: Give up no speed for a gain that may be chance, even if the floor is then narrowly missed.
    weigh: bool = False
    #: Choose each layer's width and group size for the least loss within this size.
    max_bytes: int | None = None

    def validate(self) -> None:
        self.require(0 <= self.max_share <= 1, "max_share", "within 0..1")
        self.require(0 <= self.max_float_share <= 1, "max_float_share", "within 0..1")
        is_unset = self.max_float_share == MixedPrecisionConfig.max_float_share
        has_floor = self.min_output_sqnr_db is not None
        self.require(is_unset or has_floor, "min_output_sqnr_db", "set when max_float_share is")
        self.require(self.max_bytes is None or self.max_bytes > 0, "max_bytes", "positive")
        is_free = self.max_bytes is None or self.min_output_sqnr_db is None
        self.require(is_free, "min_output_sqnr_db", "unset with max_bytes, which spends all it has")
        is_used = self.layer_floor is not None or self.max_share == MixedPrecisionConfig.max_share
        self.require(is_used, "min_layer_sqnr_db", "set when max_share is")

    @property
    def layer_floor(self) -> float | None:
        """The SQNR in dB that each layer must keep. A config that sets nothing has a default."""
        others = self.layers, self.min_output_sqnr_db, self.max_bytes, self.weigh or None
        is_bare = all(field is None for field in others)
        unset = self.min_layer_sqnr_db is None
        return constants.BARE_LAYER_FLOOR_DB if is_bare and unset else self.min_layer_sqnr_db


register_stage("mixed_precision", Stage.PLAN)(plan_static_if_alone)


@register_stage("mixed_precision", Stage.ADJUST)
def raise_layers(context: Context, config: MixedPrecisionConfig) -> None:
    """Give the named layers their forms, and set the limits of the search over the others."""
    named = config.layers or {}
    context.choose(named)
    searched = [
        layer
        for layer, _ in context.select(config)
        if layer.name not in named
        and not any(original.name in named for original in originals_of(layer.node))
    ]
    context.limit(
        searched,
        max_input_noise=_as_power(config.layer_floor),
        max_share=config.max_share,
        max_loss=_as_power(config.min_output_sqnr_db),
        max_bytes=config.max_bytes,
        max_float_share=config.max_float_share,
        weigh=config.weigh,
    )


def _as_power(decibels: float | None) -> float | None:
    """Convert an SQNR in dB to the ratio of noise power to signal power."""
    return None if decibels is None else 10 ** (-decibels / 10)
