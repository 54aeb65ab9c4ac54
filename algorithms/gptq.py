"""GPTQ (Frantar et al., 2022): round each column so that it makes up for the columns before it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from nc_onnx import register_config
from nc_onnx.plugin import (
    Context,
    Stage,
    WeightOnlyConfig,
    factorize,
    fit_scales,
    gptq,
    register_stage,
    round_weight,
)
from nc_onnx.utility import PRIORITY_GPTQ

from ._implied import check_storage_choices, plan_remaining_layers
from ._moments import fittable, layer_moments


@register_config(algo_name="gptq", priority=PRIORITY_GPTQ)
@dataclass(kw_only=True)
class GPTQConfig(WeightOnlyConfig):
    """Rounding fitted to the data: weight-only alone, or for the weights of another config."""

    holds_out_samples: ClassVar[bool] = True

    percdamp: float = 0.01
    #: More damping, times columns over rows seen: on few rows the correlations are mostly chance.
    shrinkage: float = 0.5
    blocksize: int = 128
    actorder: bool = True
    mse: bool = True
    #: Other tools' spellings of `per_channel` and `blocksize`.
    perchannel: bool | None = None
    block_size: int | None = None

    def __post_init__(self) -> None:
        for alias, name in (("perchannel", "per_channel"), ("block_size", "blocksize")):
            if getattr(self, alias) is not None:
                setattr(self, name, getattr(self, alias))
                setattr(self, alias, None)
        super().__post_init__()

    def validate(self) -> None:
        super().validate()
        self.require(0 <= self.percdamp < np.inf, "percdamp", "zero or more")
        self.require(0 <= self.shrinkage < np.inf, "shrinkage", "zero or more")
        self.require(self.blocksize > 0, "blocksize", "positive")


register_stage("gptq", Stage.PLAN)(plan_remaining_layers)
register_stage("gptq", Stage.ADJUST)(check_storage_choices)


@register_stage("gptq", Stage.ROUND)
def round_with_gptq(context: Context, config: GPTQConfig) -> None:
    plan = context.plan
    chosen = {
        layer: local
        for layer, local in context.select(config)
        if fittable(context, layer) and local.weight_dtype == "int"
    }
    factored: tuple[object, ...] = ()
    for layer, moments in layer_moments(
        context, "gptq", chosen, one_at_a_time=config.layer_wise_quant
    ):
        local, spec, hessian = chosen[layer], plan.weight_spec(layer), moments.hessian
        if hessian is None or spec is None:
            continue
        damping = local.percdamp + local.shrinkage * min(layer.columns / moments.count, 1)
        if factored != (moments, damping, local.actorder):
            factored = moments, damping, local.actorder
            factor = factorize(hessian, damping, local.actorder)
        matrix = layer.matrix()
        # With 7 bits and more, clipping gains nothing.
        clips = local.mse and not plan.has_weight(layer, spec) and spec.grid.dtype.bits < 8
        if clips:
            scales = fit_scales(matrix, spec, np.einsum("gkk->k", hessian))
        start = round_weight(matrix, spec, scales) if clips else plan.weight(layer)
        context.set_weight(layer, gptq(matrix, start, factor, local.blocksize))
