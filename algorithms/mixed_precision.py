"""Mixed precision: give the layers that quantization hurts most a safer form."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from nc_onnx import (
    BaseConfig,
    ConfigError,
    DynamicQuantConfig,
    RTNConfig,
    WeightFormat,
    register_config,
)
from nc_onnx.errors import suggest
from nc_onnx.plugin import (
    Context,
    Layer,
    LayerKind,
    Mode,
    NodePlan,
    OutputMeter,
    Stage,
    register_stage,
)

from ._implied import plan_static_if_alone
from ._layer_error import LayerError, layer_errors
from ._planning import stay_float, stored_only, weight_only_plan

Form = Literal["blockwise", "float_compute", "fp32"]

_DEFAULT_LAYER_SQNR_DB = 30.0
_METER_SAMPLES = 4
# At most this share of the weights returns to float32, which keeps the file half the size.
_FLOAT_WEIGHT_SHARE = 0.3


@register_config(algo_name="mixed_precision", priority=10)
@dataclass(kw_only=True)
class MixedPrecisionConfig(BaseConfig):
    """Give named or measured layers a safer form. Add it to a quantizing config."""

    model_level_fields: ClassVar[tuple[str, ...]] = (
        *("white_list", "layers", "min_layer_sqnr_db", "max_share", "min_output_sqnr_db"),
    )

    #: By exact node name. With no other field set, only these layers change.
    layers: Mapping[str, Form] | None = None
    #: Layers whose own input rounding leaves less than this are raised, the worst first...
    min_layer_sqnr_db: float | None = None
    #: ...until they hold this share of the multiply-adds.
    max_share: float = 0.03
    #: If an output ends up under this, layers are raised, whatever their share, until it is not.
    min_output_sqnr_db: float | None = None

    def validate(self) -> None:
        self.require(0 <= self.max_share <= 1, "max_share", "within 0..1")
        is_used = self.layer_floor is not None or self.max_share == MixedPrecisionConfig.max_share
        self.require(is_used, "min_layer_sqnr_db", "set when max_share is")

    @property
    def layer_floor(self) -> float | None:
        is_bare = self.layers is None and self.min_output_sqnr_db is None
        unset = self.min_layer_sqnr_db is None
        return _DEFAULT_LAYER_SQNR_DB if is_bare and unset else self.min_layer_sqnr_db


def _safer(context: Context, layer: Layer, form: Form, reason: str) -> NodePlan:
    if form == "fp32":
        return stay_float(reason)
    if form == "blockwise" and layer.kind is LayerKind.LINEAR and context.target.contrib_ops:
        return weight_only_plan(layer, RTNConfig(weight_bits=8), context.target)
    return replace(stored_only(layer, DynamicQuantConfig(), context.target), reason=reason)


def _measurable(context: Context, config: MixedPrecisionConfig) -> list[Layer]:
    return [
        layer
        for layer, _ in context.select(config)
        if layer.kind in (LayerKind.CONV, LayerKind.LINEAR) and context.plan.weight_spec(layer)
    ]


def _rounds_inputs(context: Context, layer: Layer) -> bool:
    return context.plan.nodes[layer.name].mode in (Mode.STATIC, Mode.DYNAMIC)


register_stage("mixed_precision", Stage.PLAN)(plan_static_if_alone)


@register_stage("mixed_precision", Stage.ADJUST)
def raise_layers(context: Context, config: MixedPrecisionConfig) -> None:
    layers, named = {layer.name: layer for layer in context.layers()}, config.layers or {}
    for name in sorted(named.keys() - layers.keys()):
        raise ConfigError(f"The model has no weighted node {name!r}. {suggest(name, layers)}")
    if config.layer_floor is not None:
        _raise_noisy_layers(context, config, config.layer_floor)
    for name, form in named.items():
        plan = _safer(context, layers[name], form, "raised for accuracy")
        context.plan.nodes[name] = replace(plan, raised=True)


def _raise_noisy_layers(context: Context, config: MixedPrecisionConfig, floor: float) -> None:
    errors = layer_errors(context, _measurable(context, config))
    budget = config.max_share * sum(error.work for error in errors.values())
    for layer, error in sorted(errors.items(), key=lambda item: -item[1].from_input):
        if error.from_input > 10 ** (-floor / 10) and error.work <= budget:
            budget -= error.work
            reason = "raised for accuracy: rounding its input adds too much noise"
            context.plan.nodes[layer.name] = replace(
                _safer(context, layer, "blockwise", reason), raised=True
            )


def _ladder(context: Context, errors: dict[Layer, LayerError]) -> list[tuple[Layer, NodePlan]]:
    """Every way to make a layer safer, the one that removes most noise first."""
    reason = "raised for accuracy: the model's output was too far from float"
    storage = WeightFormat.Cast if context.target.onnxruntime_cpu else WeightFormat.DequantizeLinear
    steps = []
    for layer, error in errors.items():
        if _rounds_inputs(context, layer):
            plan = replace(context.plan.nodes[layer.name], mode=Mode.WEIGHT_ONLY, storage=storage)
            steps.append(
                (max(error.from_input, error.from_weight), layer, replace(plan, reason=reason))
            )
    room = _FLOAT_WEIGHT_SHARE * sum(layer.size for layer in errors)
    for layer, error in sorted(errors.items(), key=lambda i: -i[1].from_weight / i[0].size):
        if layer.size <= room:
            room -= layer.size
            steps.append((error.from_weight, layer, stay_float(reason)))
    return [step[1:] for step in sorted(steps, key=lambda step: -step[0])]


@register_stage("mixed_precision", Stage.CORRECT)
def reach_output_floor(context: Context, config: MixedPrecisionConfig) -> None:
    """Runs last, so that it judges the weights as the other algorithms left them."""
    floor = config.min_output_sqnr_db
    if floor is None:
        return
    meter = OutputMeter(context, context.few_samples("mixed_precision", _METER_SAMPLES))
    if (before := meter.sqnr_db()) >= floor:
        return
    ladder = _ladder(context, layer_errors(context, _measurable(context, config)))

    def climb(count: int) -> None:
        context.settle({layer.name: replace(plan, raised=True) for layer, plan in ladder[:count]})

    @functools.cache
    def sqnr_db(count: int) -> float:
        climb(count)
        return meter.sqnr_db()

    # Where even the top of the ladder misses the floor, settle for nearly what the top gives.
    goal, failing, passing = min(floor, sqnr_db(len(ladder)) - 1), 0, len(ladder)
    if before >= goal:
        passing = 0
    while passing - failing > max(1, passing // 8):
        middle = (failing + passing) // 2
        failing, passing = (failing, middle) if sqnr_db(middle) >= goal else (middle, passing)
    if (reached := sqnr_db(passing) if passing else before) < floor:
        context.notes.append(
            f"Raising layers brought the worst output to {reached:.1f} dB, short of {floor:g} dB."
        )
    climb(passing)
