"""Half-quadratic quantization: fit each group's grid to a norm that forgives outliers. No data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nc_onnx import PowerOfTwo, register_config
from nc_onnx.plugin import (
    Array,
    Context,
    Stage,
    WeightOnlyConfig,
    WeightSpec,
    plan_weight_only,
    register_stage,
    require_effect,
    round_weight,
    track,
)

# The p of the error's p-norm. Below 1, a few large errors count for little.
_NORM = 0.7
# The weight of the quadratic term (beta in the paper), and its growth in each iteration (kappa).
_PENALTY = 10.0
_PENALTY_GROWTH = 1.01
# Solving this many weights at a time keeps the arrays in the processor's cache.
_WEIGHTS_AT_ONCE = 2**15


# Before gptq and adaround, which round on the scales that it finds.
@register_config(algo_name="hqq", priority=75)
@dataclass
class HQQConfig(WeightOnlyConfig):
    """Weight-only quantization whose scales and zero points are fitted to the weights alone."""

    #: If False, each group has a zero point.
    weight_sym: bool = False
    #: How often the scales and zero points are moved.
    iterations: int = 10

    def validate(self) -> None:
        super().validate()
        self.require(self.iterations > 0, "iterations", "positive")
        self.require(self.per_channel, "per_channel", "on")


def _solve(
    matrix: Array, spec: WeightSpec, start: tuple[Array, Array], iterations: int
) -> tuple[Array, Array]:
    """Fit each group's scale and zero point, beginning with those of `start`.

    The paper moves a real-valued zero point. Ours are integers, so the scale moves too.
    """
    grid = spec.grid
    width = spec.group_width(matrix.shape[1])
    padded = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % width)))
    # Each group is a column, since numpy is slow to sum and to broadcast along short rows.
    groups = np.ascontiguousarray(padded.reshape(-1, width).T, np.float32)
    scale = start[0].astype(np.float32).ravel()
    zero = start[1].astype(np.float32).ravel()
    best_scale = scale
    best_zero = zero
    least = np.full(scale.shape, np.inf)
    for step in range(iterations + 1):
        centred = grid.round(groups, scale, zero)
        centred -= zero
        error = groups - centred * scale
        size = np.maximum(np.abs(error), np.float32(1e-20))
        powers = np.exp(np.log(size) * np.float32(_NORM))
        norm = powers.sum(0)
        better = norm < least
        least = np.minimum(norm, least)
        best_scale = np.where(better, scale, best_scale)
        best_zero = np.where(better, zero, best_zero)
        if step == iterations:
            break
        # The part of an error beyond this bound is put down to an outlier, and is not fitted.
        bound = powers / size
        bound /= _PENALTY * _PENALTY_GROWTH**step
        kept = np.copysign(np.minimum(size, bound, out=bound), error, out=bound)
        inliers = centred * scale + kept
        if not grid.symmetric:
            moved = np.clip(np.rint(zero - kept.mean(0) / scale), *grid.limits)
            centred += zero - moved
            zero = moved
        energy = np.maximum(np.einsum("wg,wg->g", centred, centred), 1)
        fitted = np.einsum("wg,wg->g", centred, inliers) / energy
        scale = np.where(fitted > scale / 2, fitted, scale)
    shape = start[0].shape
    return best_scale.reshape(shape), best_zero.astype(grid.storage).reshape(shape)


@register_stage("hqq", Stage.ROUND)
def fit_weights(context: Context, config: HQQConfig) -> None:
    """Fit the grid of each selected weight whose scales are free to move."""
    for layer, local in track(context.select(config), "HQQ"):
        spec = context.plan.weight_spec(layer)
        if spec is None or not spec.per_channel or spec.grid.power_of_two is not PowerOfTwo.Off:
            continue
        matrix = layer.matrix()
        start = context.plan.weight(layer)  # awq may already have clipped its range
        step = max(1, _WEIGHTS_AT_ONCE // matrix.shape[1])
        chunks = (slice(row, row + step) for row in range(0, len(matrix), step))
        solved = [
            _solve(
                matrix[rows], spec, (start.scale[rows], start.zero_point[rows]), local.iterations
            )
            for rows in chunks
        ]
        scale, zero_point = (np.concatenate(part) for part in zip(*solved, strict=True))
        context.set_weight(layer, round_weight(matrix, spec, (scale, zero_point)))


register_stage("hqq", Stage.PLAN)(plan_weight_only)
register_stage("hqq", Stage.ADJUST)(require_effect)
