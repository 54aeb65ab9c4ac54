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
# Solving a few rows at a time bounds the memory.
_ROWS_AT_ONCE = 256


# Before gptq and adaround, which round on the scales that it finds.
@register_config(algo_name="hqq", priority=75)
@dataclass
class HQQConfig(WeightOnlyConfig):
    """Weight-only quantization whose scales and zero points are fitted to the weights alone."""

    weight_sym: bool = False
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
    groups = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % width))).reshape(len(matrix), -1, width)
    scale = start[0][..., None].astype(np.float32)
    zero = start[1][..., None].astype(np.float32)
    best_scale = scale
    best_zero = zero
    least = np.full(scale.shape, np.inf)
    for step in range(iterations + 1):
        levels = grid.round(groups, scale, zero)
        error = groups - (levels - zero) * scale
        size = np.maximum(np.abs(error), 1e-20)
        norm = (size**_NORM).sum(axis=2, keepdims=True)
        better = norm < least
        least = np.minimum(norm, least)
        best_scale = np.where(better, scale, best_scale)
        best_zero = np.where(better, zero, best_zero)
        shrinkage = size ** (_NORM - 1) / (_PENALTY * _PENALTY_GROWTH**step)
        inliers = groups - np.sign(error) * np.maximum(size - shrinkage, 0)
        if not grid.symmetric:
            offset = (levels - inliers / scale).mean(axis=2, keepdims=True)
            zero = np.clip(np.rint(offset), *grid.limits)
        centred = levels - zero
        energy = np.maximum((centred**2).sum(axis=2, keepdims=True), 1)
        fitted = (centred * inliers).sum(axis=2, keepdims=True) / energy
        scale = np.where(fitted > scale / 2, fitted, scale)
    return best_scale[..., 0].astype(np.float32), best_zero[..., 0].astype(grid.storage)


@register_stage("hqq", Stage.ROUND)
def fit_weights(context: Context, config: HQQConfig) -> None:
    """Fit the grid of each selected weight whose scales are free to move."""
    for layer, local in track(context.select(config), "HQQ"):
        spec = context.plan.weight_spec(layer)
        if spec is None or not spec.per_channel or spec.grid.power_of_two is not PowerOfTwo.Off:
            continue
        matrix = layer.matrix()
        start = context.plan.weight(layer)  # awq may already have clipped its range
        chunks = (slice(row, row + _ROWS_AT_ONCE) for row in range(0, len(matrix), _ROWS_AT_ONCE))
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
