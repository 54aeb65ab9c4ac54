"""GPTQ (Frantar et al., 2022): round each column so that it makes up for the columns before it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from nc_onnx import PowerOfTwo, register_config
from nc_onnx.plugin import (
    Context,
    Layer,
    LayerKind,
    QuantizedWeight,
    Stage,
    WeightOnlyConfig,
    WeightSpec,
    fit_scales,
    fittable,
    layer_moments,
    plan_weight_only,
    register_stage,
    require_followed,
    round_weight,
)
from nc_onnx.utility import PRIORITY_GPTQ

from ._solvers import Factor, factorize, gptq, refine

_SLICE_COLUMNS = 1024
# A third sweep gains half as much as the second.
_SWEEPS = 2


@register_config(algo_name="gptq", priority=PRIORITY_GPTQ)
@dataclass(kw_only=True)
class GPTQConfig(WeightOnlyConfig):
    """Rounding fitted to the data: weight-only alone, or for the weights of another config."""

    holds_out_samples: ClassVar[bool] = True

    percdamp: float = 0.01
    #: More damping, times columns over rows seen: on few rows the correlations are mostly chance.
    shrinkage: float = 1.0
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


@register_stage("gptq", Stage.PLAN)
def plan_remaining_layers(context: Context, config: GPTQConfig) -> None:
    plan_weight_only(context, config, implied=True)


register_stage("gptq", Stage.ADJUST)(require_followed)


@register_stage("gptq", Stage.ROUND)
def round_with_gptq(context: Context, config: GPTQConfig) -> None:
    chosen = {
        layer: local
        for layer, local in context.select(config)
        if fittable(context, layer) and local.weight_dtype == "int"
    }
    factored: tuple[object, ...] = ()
    for layer, moments in layer_moments(
        context,
        "gptq",
        chosen,
        one_at_a_time=config.layer_wise_quant,
        slices=partial(_slices, context),
    ):
        local, hessian = chosen[layer], moments.hessian
        if hessian is None:
            continue
        damping = local.percdamp + local.shrinkage * min(hessian.shape[1] / moments.count, 0.5)
        if factored != (moments, damping, local.actorder):
            factored = moments, damping, local.actorder
            parts = np.split(hessian, _slices(context, layer))
            factors = [factorize(part, damping, local.actorder) for part in parts]
        weight = _solve(context, layer, local, factors)
        if _searches_scales(local, weight.spec) and len(hessian) == 1 and _has_free_scales(weight):
            weight = refine(layer.matrix(), weight, hessian[0], factors[0].damping, _SWEEPS)
        context.set_weight(layer, weight)


def _searches_scales(config: GPTQConfig, spec: WeightSpec) -> bool:
    return config.mse and spec.grid.span < 100  # with 7 bits and more it gains nothing


def _has_free_scales(weight: QuantizedWeight) -> bool:
    return weight.spec.per_channel and weight.spec.grid.power_of_two is PowerOfTwo.Off


def _slices(context: Context, layer: Layer) -> int:
    """Into how many independent ranges of input channels to cut a wide 8-bit Conv.

    The cost falls by that factor, and so few rows say little about distant channels anyway.
    """
    spec = context.plan.weight_spec(layer)
    is_fine = spec is not None and spec.grid.dtype.bits >= 8 and spec.group_size is None
    if layer.kind is not LayerKind.CONV or layer.groups > 1 or not is_fine:
        return 1
    counts = range(max(layer.columns // _SLICE_COLUMNS, 1), 0, -1)
    return next(count for count in counts if layer.shape[1] % count == 0)


def _solve(
    context: Context, layer: Layer, config: GPTQConfig, factors: list[Factor]
) -> QuantizedWeight:
    matrix, spec = layer.matrix(), context.plan.weight_spec(layer)
    assert spec is not None
    if (
        _searches_scales(config, spec)
        and len(factors) == 1
        and not context.plan.has_weight(layer, spec)
    ):
        start = round_weight(matrix, spec, fit_scales(matrix, spec, factors[0].importance))
    else:
        start = context.plan.weight(layer)
    pieces = (np.hsplit(array, len(factors)) for array in (matrix, start.levels))
    solved = [
        gptq(weights, replace(start, levels=levels), factor, config.blocksize).levels
        for weights, levels, factor in zip(*pieces, factors, strict=True)
    ]
    return replace(start, levels=solved[0] if len(solved) == 1 else np.hstack(solved))
