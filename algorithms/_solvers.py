"""Choose integer weights that keep a layer's output, given the second moments of its input.

Each solver takes weights of shape [rows, columns] and Hessians of shape [groups, columns, columns],
where the rows divide evenly among the groups, as in a grouped convolution.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from nc_onnx.plugin import Array, QuantizedWeight

# Columns this few are rounded one by one. Wider ranges pass their error on by matrix products.
_LEAF = 8
# The Cholesky factorisation works on this many columns at a time.
_PANEL = 96
# A weight with this much rounding error, in steps, loses little by rounding the other way.
_NEAR_TIE = 0.45
# Solving takes about 24 bytes for each weight.
_SOLVED_AT_ONCE = 1 << 23
_Block = TypeVar("_Block")


@dataclass(frozen=True, eq=False)
class Factor:
    """Damped Hessians as L D L^T, their columns taken in `order`. `lower` is the unit L."""

    order: Array
    lower: Array
    #: D, summed over groups and in the columns' own order: what each one's rounding error costs.
    importance: Array
    #: What was added to the last group's diagonal.
    damping: float


def factorize(hessian: Array, damping: float, by_activation: bool) -> Factor:
    """Damp and factorise the Hessians, with the columns to be rounded first placed last.

    Args:
        hessian: The second moments of the layer's input.
        damping: The share of the typical diagonal to add. It grows until the factorisation
            succeeds, so a Hessian may be singular.
        by_activation: Round the columns with the largest inputs first, and not in their order.
    """
    diagonal = np.einsum("gkk->gk", hessian)
    columns = diagonal.shape[1]
    order = (
        np.argsort(diagonal.sum(0), kind="stable") if by_activation else np.arange(columns)[::-1]
    )
    lower = hessian.take(order, axis=1).take(order, axis=2)
    importance = np.zeros(columns)
    for group, matrix in enumerate(lower):
        # A few huge channels must not set the damping of all the others.
        typical = np.minimum(diagonal[group], np.quantile(diagonal[group], 0.99)).mean()
        added = max(damping, 1e-6) * (float(typical) or float(diagonal[group].mean()) or 1.0)
        while not _cholesky_in_place(matrix, added):
            matrix[:] = hessian[group].take(order, axis=0).take(order, axis=1)
            added *= 10
        pivots = np.diag(matrix).copy()
        importance[order] += pivots**2
        matrix /= pivots
    return Factor(order, lower, importance, added)


def _cholesky_in_place(matrix: Array, damping: float) -> bool:
    """Replace `matrix` by the lower factor of its damped form. False if that has none.

    numpy's own factorisation works on float64 copies. scipy's brings a second BLAS, whose threads
    fight numpy's and make the whole solver three times slower.
    """
    matrix[np.diag_indices(len(matrix))] += damping
    for start in range(0, len(matrix), _PANEL):
        end = start + _PANEL
        panel = matrix[start:, start:end]
        panel -= matrix[start:, :start] @ matrix[start:end, :start].T
        try:
            corner = np.linalg.cholesky(panel[:_PANEL])
        except np.linalg.LinAlgError:
            return False
        if end < len(matrix):
            panel[_PANEL:] = panel[_PANEL:] @ np.linalg.inv(corner).T
        panel[:_PANEL] = corner
        matrix[:start, start:end] = 0
    return True


def by_blocks(
    matrix: Array,
    start: QuantizedWeight,
    blocks: Sequence[tuple[slice, _Block]],
    solve: Callable[[Array, QuantizedWeight, _Block], QuantizedWeight],
) -> QuantizedWeight:
    """Solve each range of columns alone, and join the results.

    `solve` must not change a scale that spans several ranges.
    """
    if len(blocks) == 1:
        return solve(matrix, start, blocks[0][1])
    levels = start.levels.copy()
    scale = start.scale.copy()
    width = start.spec.group_width(matrix.shape[1])
    for columns, block in blocks:
        groups = slice(columns.start // width, -(-columns.stop // width))
        part = QuantizedWeight(
            start.spec, levels[:, columns], scale[:, groups], start.zero_point[:, groups]
        )
        solved = solve(matrix[:, columns], part, block)
        levels[:, columns] = solved.levels
        scale[:, groups] = solved.scale
    return replace(start, levels=levels, scale=scale)


def by_rows(
    matrix: Array,
    start: QuantizedWeight | None,
    solve: Callable[[Array, QuantizedWeight | None], QuantizedWeight],
) -> QuantizedWeight:
    """Solve a tall matrix, such as a language model's head, a chunk of its rows at a time.

    A chunk is no smaller than the Hessian, which has to be in memory anyway.
    """
    step = max(_SOLVED_AT_ONCE // matrix.shape[1], matrix.shape[1])
    if len(matrix) <= step:
        return solve(matrix, start)
    joined: list[Array] = []
    for rows in (slice(first, first + step) for first in range(0, len(matrix), step)):
        part = solve(matrix[rows], start and start.of_rows(rows))
        arrays = part.levels, part.scale, part.zero_point
        # Keeping the parts to join them would take twice the memory, and fragment the heap.
        joined = joined or [np.empty_like(x, shape=(len(matrix), x.shape[1])) for x in arrays]
        for whole, array in zip(joined, arrays, strict=True):
            whole[rows] = array
    return QuantizedWeight(part.spec, *joined)


def _by_column(matrix: Array, groups: int) -> Array:
    """From [rows, columns] to [columns, groups, rows per group]."""
    return matrix.T.reshape(matrix.shape[1], groups, -1)


def _halvings(first: int, end: int, rounded_end: int) -> Iterator[tuple[int, int, int]]:
    """Yield a range of columns and then its halves, the last half first, down to the leaves.

    Each range comes with the end of the rounded columns behind it whose error it has yet to get.
    A recursive closure would do too, but its reference cycle keeps each weight's arrays alive.
    """
    yield first, end, rounded_end
    if end - first > _LEAF:
        middle = (first + end) // 2
        yield from _halvings(middle, end, end)
        yield from _halvings(first, middle, end)


def gptq(
    matrix: Array, start: QuantizedWeight, factor: Factor, block: int = 128
) -> QuantizedWeight:
    """Round column by column, each column making up for the error of those before it.

    Args:
        matrix: The float weights.
        start: Gives the scales and zero points, which stay as they are.
        factor: The factorised Hessians.
        block: How many columns pass their error on at once. It changes only the speed.
    """
    order = factor.order
    lower = factor.lower
    groups = len(lower)
    rows, columns = matrix.shape

    def laid_out(parameter: Array) -> Array:
        for_each_row = np.broadcast_to(parameter, (rows, parameter.shape[1]))
        return np.ascontiguousarray(_by_column(for_each_row, groups), np.float32)

    scale = laid_out(start.scale)
    zero_point = laid_out(start.zero_point)
    lowest, highest = start.spec.grid.limits
    floor = lowest - zero_point
    ceiling = highest - zero_point
    scale_of = (order // start.spec.group_width(columns)).tolist()
    # `error` starts as the weights, and each column becomes its rounding error in turn.
    error = np.ascontiguousarray(_by_column(matrix, groups)[order], np.float32)
    steps = error.copy()

    def pass_on(first: int, middle: int, end: int) -> None:
        coupling = lower[:, middle:end, first:middle].transpose(0, 2, 1)
        steps[first:middle] += (coupling @ error[middle:end].transpose(1, 0, 2)).transpose(1, 0, 2)

    def round_columns(first: int, end: int) -> None:
        for column in range(end - 1, first - 1, -1):
            level = steps[column]
            index = scale_of[column]
            if column + 1 < end and groups == 1:
                level += lower[0, column + 1 : end, column] @ error[column + 1 : end, 0]
            elif column + 1 < end:
                pass_on(column, column + 1, end)
            level /= scale[index]
            np.rint(level, out=level)
            np.minimum(level, ceiling[index], out=level)
            np.maximum(level, floor[index], out=level)
            error[column] -= level * scale[index]

    for block_end in range(columns, 0, -block):
        for first, end, rounded_end in _halvings(max(block_end - block, 0), block_end, columns):
            if end < rounded_end:
                pass_on(first, end, rounded_end)
            if end - first <= _LEAF:
                round_columns(first, end)
    steps += zero_point[scale_of] if len(zero_point) > 1 else zero_point
    levels = np.empty((columns, rows), start.levels.dtype)
    levels[order] = steps.reshape(columns, rows)
    return replace(start, levels=levels.T)


def cancel_drift(matrix: Array, weight: QuantizedWeight) -> QuantizedWeight:
    """Flip each row's few closest roundings, so that the row's errors sum to zero.

    Inputs that come from a Relu are all positive, so any other sum would shift every output.
    """
    error = matrix / weight.scale
    error += weight.zero_point.astype(np.float32)
    np.subtract(weight.levels, error, out=error)
    drift = np.rint(error.sum(axis=1))
    direction = np.sign(drift)
    error *= direction[:, None]
    row, column = np.divmod(np.flatnonzero(error > _NEAR_TIE), matrix.shape[1])
    moved = weight.levels[row, column] - direction[row]
    low, high = weight.spec.grid.limits
    # By row, and within it the nearest to a tie first.
    movable = np.flatnonzero((moved >= low) & (moved <= high))
    movable = movable[
        np.argsort(row[movable] - np.minimum(error[row, column][movable], 1.0, dtype=np.float64))
    ]
    rank = np.arange(len(movable)) - np.searchsorted(row[movable], row[movable])
    chosen = movable[rank < np.abs(drift[row[movable]])]
    levels = weight.levels.copy()
    levels[row[chosen], column[chosen]] = moved[chosen]
    return replace(weight, levels=levels)


def refine(
    matrix: Array, weight: QuantizedWeight, hessian: Array, damping: float, sweeps: int
) -> QuantizedWeight:
    """Improve a rounded weight by coordinate descent on its scales and levels.

    GPTQ fixes a column before it has seen the error of the later ones, which this makes up for.
    `hessian` is that of a single group, and `sweeps` counts the passes over all columns.
    """
    zero_point = np.ascontiguousarray(weight.zero_point.T, np.float32)
    scale = np.array(weight.scale.T, order="C")
    lowest, highest = weight.spec.grid.limits
    floor = lowest - zero_point
    ceiling = highest - zero_point
    steps = np.subtract(
        weight.levels.T, weight.per_element(weight.zero_point).T, dtype="f", order="C"
    )
    error = steps * weight.per_element(weight.scale).T - matrix.T
    width = weight.spec.group_width(len(steps))
    for _, start in itertools.product(range(sweeps), range(0, len(steps), width)):
        index = start // width
        group = slice(start, start + width)
        own = steps[group]
        before = steps[group] * scale[index]
        coupling = hessian[group, group] + damping * np.eye(len(own), dtype=np.float32)
        pull = hessian[group] @ error + damping * error[group]
        pull += coupling @ _move_scale(scale[index], own, pull, coupling)
        _move_levels(own, pull / scale[index], coupling, floor[index], ceiling[index])
        error[group] += own * scale[index] - before
    levels = (steps.T + weight.per_element(weight.zero_point)).astype(weight.levels.dtype)
    return replace(weight, levels=levels, scale=scale.T)


def _move_scale(scale: Array, steps: Array, pull: Array, coupling: Array) -> Array:
    """Change one group's `scale` in place. Returns how that moves its weights."""
    slope = np.einsum("kr,kr->r", pull, steps)
    curvature = np.einsum("kr,kr->r", coupling @ steps, steps)
    change = np.clip(-slope / (curvature + np.float32(1e-30)), -abs(scale) / 4, abs(scale) / 4)
    scale += change
    moved: Array = steps * change
    return moved


def _move_levels(steps: Array, pull: Array, coupling: Array, floor: Array, ceiling: Array) -> None:
    """Change one group's `steps` in place, a column at a time. `pull` is in levels."""
    diagonal = np.diag(coupling)[:, None]
    best = steps - pull / diagonal
    coupling = coupling / diagonal
    moves = np.empty_like(steps)
    for column, level in enumerate(best):
        level -= coupling[column, :column] @ moves[:column]
        np.rint(level, out=level)
        np.minimum(level, ceiling, out=level)
        np.maximum(level, floor, out=level)
        np.subtract(level, steps[column], out=moves[column])
    steps[:] = best


def output_error(difference: Array, hessian: Array) -> Array:
    """For each row of a weight's error, the squared error that it causes in the output."""
    grouped = difference.reshape(len(hessian), -1, difference.shape[1])
    result: Array = np.einsum("grk,grk->gr", grouped @ hessian, grouped).ravel()
    return result
