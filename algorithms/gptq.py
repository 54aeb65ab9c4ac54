"""GPTQ (Frantar et al., 2022): round each column so that it makes up for the columns before it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from nc_onnx import PowerOfTwo, register_config
from nc_onnx.plugin import (
    Array,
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

from ._solvers import Factor, by_blocks, by_rows, factorize, gptq, refine

#: Ranges of columns, each with its Hessian and the factorisation of that Hessian.
_Factored = list[tuple[slice, tuple[Array, Factor]]]

# A wide 8-bit layer is solved in slices of at least this many columns.
_SLICE_COLUMNS = 1024
# The passes of refinement after rounding. A third gains half as much as the second.
_SWEEPS = 2


@register_config(algo_name="gptq", priority=PRIORITY_GPTQ)
@dataclass(kw_only=True)
class GPTQConfig(WeightOnlyConfig):
    """Rounding that keeps each layer's output. It is weight-only, or serves another config."""

    holds_out_samples: ClassVar[bool] = True
    model_level_fields: ClassVar[tuple[str, ...]] = (
        *WeightOnlyConfig.model_level_fields,
        "propagate",
    )

    #: The damping, as a share of the Hessian's typical diagonal. It grows by itself if the Hessian
    #: is singular.
    percdamp: float = 0.01
    #: More damping, times columns over rows seen: on few rows the correlations are mostly chance.
    shrinkage: float = 1.0
    #: The columns in one update. It changes the speed, and not the result.
    blocksize: int = 128
    #: Round the columns with the largest inputs first. Groups stay contiguous, so the file needs no
    #: permutation.
    actorder: bool = True
    #: Below 7 bits, clip each group's range where that lowers the error, and after rounding revisit
    #: every scale and level twice.
    mse: bool = True
    #: Also make up for the error of the layers before, as GPTAQ and Qronos do.
    propagate: bool = False
    #: Other tools' spellings of `per_channel` and `blocksize`.
    perchannel: bool | None = None
    #: Another spelling of `blocksize`.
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
    """Plan weight-only quantization for the layers that no other config plans."""
    plan_weight_only(context, config, implied=True)


register_stage("gptq", Stage.ADJUST)(require_followed)


@register_stage("gptq", Stage.ROUND)
def round_with_gptq(context: Context, config: GPTQConfig) -> None:
    """Round the selected layers. With `propagate`, those with shared weights go first."""
    chosen = {
        layer: local
        for layer, local in context.select(config)
        if (fittable(context, layer) or _is_fitted_head(context, layer))
        and local.weight_dtype == "int"
    }
    # A weight that several layers share cannot make up for what lies before each of them.
    uses = Counter(layer.key for layer in chosen for _ in range(1 + layer.is_tied))
    late = {x: local for x, local in chosen.items() if config.propagate and uses[x.key] == 1}
    early = {x: local for x, local in chosen.items() if x not in late}
    if early or not late:
        _round(context, config, early, quantized=False)
    if late:
        _round(context, config, late, quantized=True)


def _round(
    context: Context, config: GPTQConfig, chosen: dict[Layer, GPTQConfig], quantized: bool
) -> None:
    """Round `chosen` in one sweep, on the float model's inputs or the `quantized` model's."""
    # Consecutive layers that read one tensor share its moments, and so their factorisation.
    factored: tuple[object, ...] = ()
    for layer, moments in layer_moments(
        context,
        "gptq",
        chosen,
        quantized=quantized,
        one_at_a_time=config.layer_wise_quant,
        slices=partial(_slices, context),
    ):
        local = chosen[layer]
        if layer.is_tied:
            # As an embedding, every column matters equally. Strong damping expresses that.
            local = local.replace(percdamp=local.percdamp + 1)
        if not (blocks := moments.blocks):
            continue
        wanted = (moments, local.percdamp, local.shrinkage, local.actorder)
        if factored != wanted:
            factored = wanted
            factors = _factored(blocks, moments.count, local)
        spec = context.plan.weight_spec(layer)
        assert spec is not None
        start = context.plan.weight(layer) if context.plan.has_weight(layer, spec) else None
        solve = partial(_solve_rows, spec, local, factors, moments if quantized else None)
        matrix = layer.matrix()
        is_divisible = layer.groups == 1 and spec.per_channel
        weight = by_rows(matrix, start, solve) if is_divisible else solve(matrix, start)
        context.set_weight(layer, weight)


def _is_fitted_head(context: Context, layer: Layer) -> bool:
    """Whether the layer is a matrix product whose rounding is coarse enough to fit even if tied.

    Under 8 bits, or with one scale for a whole row beside a scale for each token, a tied table
    gains far more as a head than it loses as an embedding.
    """
    spec = context.plan.weight_spec(layer)
    if layer.kind is not LayerKind.LINEAR or spec is None:
        return False
    return spec.grid.dtype.bits < 8 or context.plan.nodes[layer.name].rows is not None


def _solve_rows(
    spec: WeightSpec,
    config: GPTQConfig,
    blocks: _Factored,
    drifted: Any,
    matrix: Array,
    start: QuantizedWeight | None,
) -> QuantizedWeight:
    """Round some rows of a weight.

    `drifted` holds the moments of the quantized model's inputs, if the rows are to make up for
    the error of earlier layers, and is otherwise None.
    """
    if drifted is not None:
        _, (_, factor) = blocks[0]
        matrix = drifted.corrected(matrix, factor.damping)
    return _solve(matrix, spec, start, config, blocks)


def gptq_solve(
    matrix: Array, moments: Any, spec: WeightSpec, config: GPTQConfig | None = None
) -> QuantizedWeight:
    """Round a layer's matrix with GPTQ, so as to keep its output on the calibration inputs.

    Args:
        matrix: The float weights, as `layer.matrix()` gives them.
        moments: The layer's moments from `layer_moments`. If they hold no finite input, the
            weights are rounded to the nearest levels.
        spec: The integer format, usually `context.plan.weight_spec(layer)`.
        config: The solver's settings. The default is `GPTQConfig()`.
    """
    if not (blocks := moments.blocks):
        return round_weight(matrix, spec)
    config = config or GPTQConfig()
    return _solve(matrix, spec, None, config, _factored(blocks, moments.count, config))


def _factored(blocks: list[tuple[slice, Array]], count: int, config: GPTQConfig) -> _Factored:
    """Factorise each block's Hessian, with more damping the fewer rows (`count`) were seen."""
    damping = config.percdamp + config.shrinkage * min(blocks[0][0].stop / count, 0.5)
    return [(at, (h, factorize(h, damping, config.actorder))) for at, h in blocks]


def _searches_scales(config: GPTQConfig, spec: WeightSpec) -> bool:
    return config.mse and spec.grid.span < 100  # with 7 bits and more it gains nothing


def _has_free_scales(weight: QuantizedWeight) -> bool:
    return weight.spec.per_channel and weight.spec.grid.power_of_two is PowerOfTwo.Off


def _slices(context: Context, layer: Layer) -> int:
    """The number of independent ranges of input channels that a wide 8-bit layer is solved in.

    The cost falls by that factor, and so few rows say little about distant channels anyway.
    """
    spec = context.plan.weight_spec(layer)
    is_fine = spec is not None and spec.grid.dtype.bits >= 8 and spec.group_size is None
    if layer.groups > 1 or not is_fine:
        return 1
    channels = layer.shape[1] if layer.kind is LayerKind.CONV else layer.columns
    counts = range(max(layer.columns // _SLICE_COLUMNS, 1), 0, -1)
    return next(count for count in counts if channels % count == 0)


def _solve(
    matrix: Array,
    spec: WeightSpec,
    start: QuantizedWeight | None,
    config: GPTQConfig,
    blocks: _Factored,
) -> QuantizedWeight:
    """Run GPTQ on the scales of `start`, which an earlier algorithm chose, or on new ones."""
    searches = _searches_scales(config, spec)
    _, (hessians, _) = blocks[0]
    is_grouped = len(hessians) > 1
    if start is None:
        importance = np.concatenate([factor.importance for _, (_, factor) in blocks])
        start = round_weight(
            matrix, spec, fit_scales(matrix, spec, importance if searches else None)
        )
    owns_scales = len(blocks) == 1 or start.scale.shape[1] > 1
    refines = searches and not is_grouped and owns_scales and _has_free_scales(start)

    def solve(part: Array, weight: QuantizedWeight, block: tuple[Array, Factor]) -> QuantizedWeight:
        hessian, factor = block
        weight = gptq(part, weight, factor, config.blocksize)
        return refine(part, weight, hessian[0], factor.damping, _SWEEPS) if refines else weight

    return by_blocks(matrix, start, blocks, solve)
