"""Search for the scale of each group of weights, without calibration data."""

from __future__ import annotations

import numpy as np

from nc_onnx.numerics.grid import Array, Grid
from nc_onnx.numerics.weights import WeightSpec, split_groups

_CHUNK = 1 << 17
# The ranges to try, as multiples of the one that just holds the group.
_STRETCHES = (1.0, 0.96, 1.04, 0.92, 1.08)


def search_scales(matrix: Array, spec: WeightSpec) -> tuple[Array, Array]:
    """Search for the scales and zero points of a weight that is quantized in groups.

    Each error counts by the square of its weight. Plain squared error would clip the few large
    weights that a trained layer depends on, and gain nothing at the model's output.

    Args:
        matrix: The weight, with a row for each output channel.
        spec: The grid and the group size.

    Returns:
        The scales and the zero points, each of the shape [rows, groups]. On a symmetric grid, a
        scale may be negative.
    """
    step = max(1, _CHUNK // matrix.shape[1])
    width = spec.group_width(matrix.shape[1])
    found = [
        _search(
            np.ascontiguousarray(split_groups(matrix[start : start + step], width).T), spec.grid
        )
        for start in range(0, len(matrix), step)
    ]
    scale, zero_point = (np.concatenate(part, axis=1).T for part in zip(*found, strict=True))
    return scale, zero_point


def _search(groups: Array, grid: Grid) -> tuple[Array, Array]:
    """Search the scales of `groups`, which has the shape [width, groups, rows]."""
    low = groups.min(axis=0)
    high = groups.max(axis=0)
    first, zero_point = grid.fit(low, high)
    if grid.symmetric:
        # There is one level more below zero than above, and the largest weight gets it.
        peak = np.where(high > -low, high, low)
        first = np.where(peak, peak / (grid.limits[0] - zero_point.astype(np.float32)), first)
    exact = groups / first
    counts = exact * exact
    weighted = counts * exact
    zero = zero_point.astype(np.float32)
    best = first
    most = np.zeros_like(first)
    for stretch in _STRETCHES:
        steps = grid.round(exact, stretch, zero) - zero
        along = np.einsum("wgr,wgr->gr", weighted, steps)
        factor = along / (np.einsum("wgr,wgr,wgr->gr", counts, steps, steps) + np.float32(1e-30))
        # This is how much of the weighted energy those steps explain.
        gain = along * factor
        best = np.where(gain > most, first * factor, best)
        most = np.maximum(gain, most)
    return best, zero_point
