"""AdaRound: learn, layer by layer, whether each weight rounds up or down."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from nc_onnx import BaseConfig, register_config
from nc_onnx.plugin import Context, Stage, fittable, layer_moments, register_stage

from ._learned_rounding import adaround
from ._solvers import by_blocks
from .static_quant import plan_static_if_alone


@register_config(algo_name="adaround", priority=20)
@dataclass(kw_only=True)
class AdaRoundConfig(BaseConfig):
    """Learned rounding for the weights of another config; alone, for those of static_quant."""

    holds_out_samples: ClassVar[bool] = True

    #: The steps of gradient descent for each layer.
    iterations: int = 200
    #: The size of those steps.
    learning_rate: float = 0.1

    def validate(self) -> None:
        self.require(self.iterations > 0, "iterations", "positive")
        self.require(0 < self.learning_rate < float("inf"), "learning_rate", "positive")


register_stage("adaround", Stage.PLAN)(plan_static_if_alone)


@register_stage("adaround", Stage.ROUND)
def learn_rounding(context: Context, config: AdaRoundConfig) -> None:
    """Learn each layer's rounding, starting from the integers that it has so far."""
    chosen = {layer: local for layer, local in context.select(config) if fittable(context, layer)}
    for layer, moments in layer_moments(context, "adaround", chosen):
        if blocks := moments.blocks:
            local = chosen[layer]
            start = context.plan.weight(layer)
            solve = partial(
                adaround, iterations=local.iterations, learning_rate=local.learning_rate
            )
            context.set_weight(layer, by_blocks(layer.matrix(), start, blocks, solve))
