"""Quantize a weight matrix, which has one row for each output channel."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from nc_onnx.config.enums import PowerOfTwo
from nc_onnx.numerics.grid import POWER_OF_TWO_FACTORS, Array, Grid

# Temporaries of this many elements stay in the processor's cache.
_CHUNK = 1 << 20
_CLIP_RATIOS = (1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 0.8, 0.75, 0.7, 0.6, 0.5)


@dataclass(frozen=True)
class WeightSpec:
    """How a weight is to be quantized: its grid, and which of its values share a scale.

    Attributes:
        grid: The levels.
        per_channel: Whether each row has scales of its own. Otherwise the tensor has one scale.
        group_size: How many consecutive columns of a row share a scale. None is the whole row.
        safe_pairs: For symmetric int8 rows, whether each even column plus the next is kept within
            ±128. Kernels without VNNI add those two products in 16 bits, where 255 x 128 still
            fits.
        positions: The number of a Conv's kernel positions. Integer kernels sum over all channels of
            one position before the next, which decides the pairs.
        more_pairs: Further pairs of columns to keep within that limit, for a kernel that is
            rearranged once it is rounded. No column is in two of them.
    """

    grid: Grid
    per_channel: bool = True
    group_size: int | None = None
    safe_pairs: bool = False
    positions: int = 1
    # The spec's text names its files in a work folder, and there the config implies this field.
    more_pairs: tuple[tuple[int, int], ...] = field(default=(), repr=False)

    def group_width(self, columns: int) -> int:
        """Return how many values share a scale, within a row of `columns` values."""
        return min(self.group_size or columns, columns) if self.per_channel else columns


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A weight matrix as integers.

    Attributes:
        spec: How it was quantized.
        levels: The integers, of the shape [rows, columns].
        scale: The scales, of the shape [rows, groups], or [1, 1] for the whole tensor.
        zero_point: The zero points, in the shape of the scales.
    """

    spec: WeightSpec
    levels: Array
    scale: Array
    zero_point: Array

    def per_element(self, parameter: Array) -> Array:
        """Repeat the scales or zero points, so that they broadcast against the levels."""
        if parameter.shape[1] == 1:
            return parameter
        columns = self.levels.shape[1]
        return np.repeat(parameter, self.spec.group_width(columns), axis=1)[:, :columns]

    def of_rows(self, rows: slice | Array) -> QuantizedWeight:
        """Return the weight of only some rows."""
        own = rows if len(self.scale) > 1 else slice(None)
        return QuantizedWeight(self.spec, self.levels[rows], self.scale[own], self.zero_point[own])

    def dequantize(self) -> Array:
        """Return the float32 matrix that the levels stand for."""
        # In place, since a language model's head can take a gigabyte.
        result: Array = self.levels.astype(np.float32)
        result -= self.per_element(self.zero_point)
        result *= self.per_element(self.scale)
        return result

    def with_smallest_scale(self, matrix: Array, smallest: Array) -> QuantizedWeight:
        """Return this weight with each row's scale raised to at least its entry of `smallest`.

        The rows whose scale changes are rounded again from `matrix`, the float weight.
        """
        floor = smallest.reshape(-1, 1) if len(self.scale) > 1 else smallest.max()
        if np.all(self.scale >= floor):
            return self
        if self.spec.grid.power_of_two is not PowerOfTwo.Off:
            floor = np.exp2(np.ceil(np.log2(np.maximum(floor, 1e-38))))
        scale = np.maximum(self.scale, floor).astype(np.float32)
        widened = round_weight(matrix, self.spec, (scale, self.zero_point))
        changed = (scale != self.scale).any(axis=1, keepdims=True)
        return replace(widened, levels=np.where(changed, widened.levels, self.levels))


def split_groups(matrix: Array, width: int) -> Array:
    """Reshape a matrix to [rows, groups, width]. The last group is padded with zeros."""
    padding = -matrix.shape[1] % width
    padded = np.pad(matrix, ((0, 0), (0, padding))) if padding else matrix
    return padded.reshape(len(matrix), -1, width)


def _in_summing_order(matrix: Array, spec: WeightSpec) -> Array:
    return matrix.reshape(len(matrix), -1, spec.positions).swapaxes(1, 2).reshape(matrix.shape)


def _row_chunks(matrix: Array) -> list[slice]:
    # Enough rows that a transposed view is still read in long runs.
    step = max(_CHUNK // matrix.shape[1], 128)
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


def fit_scales(
    matrix: Array, spec: WeightSpec, importance: Array | None = None
) -> tuple[Array, Array]:
    """Compute the scales and zero points of a weight.

    Args:
        matrix: The weight, with a row for each output channel.
        spec: The grid, and which values share a scale.
        importance: How much the error of each column counts. With it, a range is clipped wherever
            that lowers the weighted squared error. Without it, each group's whole range is covered.

    Returns:
        The scales and the zero points, in the shape that `QuantizedWeight` has them.
    """
    grid = spec.grid
    if spec.safe_pairs:
        peaks = [_peaks_with_pairs(matrix[rows], spec) for rows in _row_chunks(matrix)]
        return fit_scales(np.concatenate(peaks)[:, None], WeightSpec(grid))
    if importance is None and grid.power_of_two is PowerOfTwo.MinMSE:
        importance = np.ones(matrix.shape[1], np.float32)
    width = spec.group_width(matrix.shape[1])
    weights = None if importance is None else split_groups(importance[None], width)[0]
    if not spec.per_channel:
        return _fit_groups(matrix[:, None, :], grid, weights, pooled=True)
    fitted = [
        _fit_groups(split_groups(matrix[rows], width), grid, weights, pooled=False)
        for rows in _row_chunks(matrix)
    ]
    scale, zero_point = (np.concatenate(part) for part in zip(*fitted, strict=True))
    if scale.shape[1] == 1 and (unit := np.flatnonzero(scale == 1)).size:
        # A scale of 1 on an all-zero row would round that row's int32 bias far too coarsely.
        dead = unit[~matrix[unit].any(axis=1)]
        if len(dead) < len(scale):
            scale[dead] = np.delete(scale, dead).max()
    return scale, zero_point


def _peaks_with_pairs(matrix: Array, spec: WeightSpec) -> Array:
    """Return the largest magnitude in each row, among its values and the sums of its pairs."""
    summed = _in_summing_order(matrix, spec)
    sums = summed[:, : matrix.shape[1] - 1 : 2] + summed[:, 1::2]
    if spec.more_pairs:
        sums = np.hstack([sums, matrix[:, np.array(spec.more_pairs)].sum(axis=2)])
    peaks: Array = np.maximum(np.abs(matrix).max(axis=1), np.abs(sums).max(axis=1, initial=0))
    return peaks


def _fit_groups(
    groups: Array, grid: Grid, importance: Array | None, pooled: bool
) -> tuple[Array, Array]:
    if not pooled and groups.shape[2] <= 64 and groups.strides[2] < groups.strides[0]:
        # numpy reduces a short contiguous axis slowly.
        groups = np.asfortranarray(groups)
    low = groups.min(axis=2)
    high = groups.max(axis=2)
    if pooled:
        low = low.min(keepdims=True)
        high = high.max(keepdims=True)
    best_scale, best_zero = grid.fit(low, high)
    if importance is None:
        return best_scale, best_zero
    least = np.full(low.shape, np.inf)
    importance = importance.astype(np.float32)
    ratios = _CLIP_RATIOS if grid.power_of_two is PowerOfTwo.Off else POWER_OF_TWO_FACTORS
    for ratio in ratios:
        scale, zero = grid.fit(low * ratio, high * ratio)
        error = grid.round(groups, scale[..., None], zero[..., None])
        error -= zero[..., None]
        error *= scale[..., None]
        error -= groups
        error *= error
        total = np.einsum("rgw,gw->rg", error, importance)
        total = total.sum(keepdims=True) if pooled else total
        better = total < least
        if not better.any():
            break
        least = np.where(better, total, least)
        best_scale = np.where(better, scale, best_scale)
        best_zero = np.where(better, zero, best_zero)
    return best_scale, best_zero


def round_weight(
    matrix: Array, spec: WeightSpec, scales: tuple[Array, Array] | None = None
) -> QuantizedWeight:
    """Round each value of a weight to its nearest level.

    Args:
        matrix: The weight, with a row for each output channel.
        spec: The grid, and which values share a scale.
        scales: The scales and zero points. By default they come from `fit_scales`.

    Returns:
        The quantized weight.
    """
    scale, zero_point = scales or fit_scales(matrix, spec)
    columns = matrix.shape[1]
    levels = np.empty_like(matrix, spec.grid.storage)
    # Converting here spares a conversion for each element.
    offset = zero_point.astype(np.float32)
    for rows in _row_chunks(matrix):
        shared = rows if len(scale) > 1 else slice(None)
        groups = split_groups(matrix[rows], spec.group_width(columns))
        rounded = spec.grid.round(groups, scale[shared, :, None], offset[shared, :, None])
        levels[rows] = rounded.reshape(len(groups), -1)[:, :columns]
    return QuantizedWeight(spec, levels, scale, zero_point)


def within_pair_limit(weight: QuantizedWeight) -> QuantizedWeight:
    """Return `weight`, with any pair that a solver pushed past the `safe_pairs` limit reduced."""
    if not weight.spec.safe_pairs:
        return weight
    levels = _in_summing_order(weight.levels, weight.spec).copy(order="K")
    for rows in _row_chunks(levels):
        _limit_sums(levels[rows, : levels.shape[1] - 1 : 2], levels[rows, 1::2])
    by_position = levels.reshape(len(levels), weight.spec.positions, -1)
    levels = by_position.swapaxes(1, 2).reshape(levels.shape)
    if weight.spec.more_pairs:
        # Levels only move towards zero, so the first pairs stay within the limit.
        columns = np.array(weight.spec.more_pairs)
        pairs = levels[:, columns]
        _limit_sums(pairs[..., 0], pairs[..., 1])
        levels[:, columns] = pairs
    return replace(weight, levels=levels)


def _limit_sums(first: Array, second: Array) -> None:
    """Reduce two arrays of int8 levels in place, wherever their sum is beyond ±128."""
    sums = first.astype(np.int16) + second
    excess = sums - sums.clip(-128, 128)
    first -= (excess // 2).astype(np.int8)
    second -= (excess - excess // 2).astype(np.int8)


def pack_bits(levels: Array, bits: int) -> Array:
    """Pack unsigned levels into bytes along the last axis, with the first in the low bits."""
    per_byte = 8 // bits
    padding = -levels.shape[-1] % per_byte
    if padding:
        levels = np.pad(levels, [(0, 0)] * (levels.ndim - 1) + [(0, padding)])
    packed: Array = levels[..., ::per_byte]
    for position in range(1, per_byte):
        packed = packed | levels[..., position::per_byte] * np.uint8(1 << bits * position)
    if packed.ndim < 3 or packed.strides[0] > packed.strides[1]:
        return np.ascontiguousarray(packed)
    # A few groups at a time, a transposing copy stays in the cache and takes half as long.
    ordered = np.empty(packed.shape, packed.dtype)
    step = max(64 // packed.shape[2], 1)
    for start in range(0, packed.shape[1], step):
        ordered[:, start : start + step] = packed[:, start : start + step]
    return ordered
