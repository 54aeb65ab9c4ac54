"""Choose integer weights that keep a layer's output, given the second moments of its input.

Each solver takes weights of shape [rows, columns] and Hessians of shape [groups, columns, columns],
where the rows divide evenly among the groups, as in a grouped convolution.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from nc_onnx.plugin import Array, QuantizedWeight

# Columns this few are rounded one by one. Wider ranges pass their error on by matrix products.
_LEAF = 8
_PANEL = 96
_NEAR_TIE = 0.45
_ADAROUND_RANK = 256
_ADAROUND_STRETCH = 1.2
_ADAROUND_FLIPS = 32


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
    """Factorise with the columns to be rounded first placed last.

    The damping grows until the factorisation succeeds, so singular Hessians are fine.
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
        panel[:_PANEL], matrix[:start, start:end] = corner, 0
    return True


def _by_column(matrix: Array, groups: int) -> Array:
    """From [rows, columns] to [columns, groups, rows per group]."""
    return matrix.T.reshape(matrix.shape[1], groups, -1)


def gptq(
    matrix: Array, start: QuantizedWeight, factor: Factor, block: int = 128
) -> QuantizedWeight:
    """Round column by column on `start`'s scales, each column making up for those before it."""
    order, lower = factor.order, factor.lower
    groups, (rows, columns) = len(lower), matrix.shape
    scale, zero_point = (
        np.ascontiguousarray(_by_column(np.broadcast_to(p, (rows, p.shape[1])), groups), np.float32)
        for p in (start.scale, start.zero_point)
    )
    floor, ceiling = (limit - zero_point for limit in start.spec.grid.limits)
    scale_of = (order // start.spec.group_width(columns)).tolist()
    # `error` starts as the weights, and each column becomes its rounding error in turn.
    error = np.ascontiguousarray(_by_column(matrix, groups)[order], np.float32)
    steps = error.copy()

    def pass_on(first: int, middle: int, end: int) -> None:
        coupling = lower[:, middle:end, first:middle].transpose(0, 2, 1)
        steps[first:middle] += (coupling @ error[middle:end].transpose(1, 0, 2)).transpose(1, 0, 2)

    def solve(first: int, end: int) -> None:
        if end - first > _LEAF:
            middle = (first + end) // 2
            solve(middle, end)
            pass_on(first, middle, end)
            solve(first, middle)
            return
        for column in range(end - 1, first - 1, -1):
            level, index = steps[column], scale_of[column]
            if column + 1 < end and groups == 1:
                level += lower[0, column + 1 : end, column] @ error[column + 1 : end, 0]
            elif column + 1 < end:
                pass_on(column, column + 1, end)
            level /= scale[index]
            np.rint(level, out=level)
            np.minimum(level, ceiling[index], out=level)
            np.maximum(level, floor[index], out=level)
            error[column] -= level * scale[index]

    for end in range(columns, 0, -block):
        first = max(end - block, 0)
        if end < columns:
            pass_on(first, end, columns)
        solve(first, end)
    steps += zero_point[scale_of] if len(zero_point) > 1 else zero_point
    levels = np.empty((columns, rows), start.levels.dtype)
    levels[order] = steps.reshape(columns, rows)
    return replace(start, levels=levels.T)


def cancel_drift(matrix: Array, weight: QuantizedWeight) -> QuantizedWeight:
    """Round the other way each row's few nearest ties, so that its errors sum to zero.

    Inputs that come from a Relu are all positive, so that sum would shift every output.
    """
    error = matrix / weight.scale
    error += weight.zero_point.astype(np.float32)
    np.subtract(weight.levels, error, out=error)
    drift = np.rint(error.sum(axis=1))
    direction = np.sign(drift)
    error *= direction[:, None]
    row, column = np.divmod(np.flatnonzero(error > _NEAR_TIE), matrix.shape[1])
    moved, (low, high) = weight.levels[row, column] - direction[row], weight.spec.grid.limits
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


def refit_scales(
    matrix: Array, weight: QuantizedWeight, hessian: Array, damping: float = 0.0
) -> QuantizedWeight:
    """With the levels fixed, move each scale in turn to where the output error is least."""
    steps = weight.levels.T.astype(np.float32) - weight.per_element(weight.zero_point).T
    error = steps * weight.per_element(weight.scale).T - matrix.T
    scale, width = weight.scale.copy(), weight.spec.group_width(len(steps))
    for index, start in enumerate(range(0, len(steps), width)):
        group = slice(start, start + width)
        pull = hessian[group] @ error + damping * error[group]
        stiffness = hessian[group, group] @ steps[group] + damping * steps[group]
        slope, curvature = (np.einsum("kr,kr->r", part, steps[group]) for part in (pull, stiffness))
        limit = scale[:, index] / 4
        change = np.clip(-slope / (curvature + np.float32(1e-30)), -limit, limit)
        scale[:, index] += change
        error[group] += steps[group] * change
    return replace(weight, scale=scale)


def output_error(difference: Array, hessian: Array) -> Array:
    """For each row of a weight's error, the squared error that it causes in the output."""
    grouped = difference.reshape(len(hessian), -1, difference.shape[1])
    result: Array = np.einsum("grk,grk->gr", grouped @ hessian, grouped).ravel()
    return result


def _low_rank(hessian: Array) -> tuple[Array, Array]:
    """F and d with hessian ~ F F^T + diag(d), which makes a gradient step cheap."""
    sketch = np.random.default_rng(0).standard_normal((hessian.shape[1], _ADAROUND_RANK), "f")
    basis = np.linalg.qr(hessian @ np.linalg.qr(hessian @ sketch)[0])[0]
    product = hessian @ basis
    values, vectors = np.linalg.eigh(basis.transpose(0, 2, 1) @ product)
    values = np.maximum(values, 1e-5 * values.max() + 1e-30)
    factor = product @ vectors / np.sqrt(values)[:, None]
    rest = np.einsum("gkk->gk", hessian) - np.einsum("gkr,gkr->gk", factor, factor)
    return factor, np.maximum(rest, 0)[:, None]


def adaround(
    matrix: Array, start: QuantizedWeight, hessian: Array, iterations: int, learning_rate: float
) -> QuantizedWeight:
    """Learn whether each weight rounds up or down (Nagel et al., 2020), by Adam.

    A row keeps `start`'s levels if the learned ones turn out no better.
    """
    shape = (len(hessian), -1, matrix.shape[1])
    scale = np.broadcast_to(start.per_element(start.scale), matrix.shape)
    exact = np.clip(matrix / scale + start.per_element(start.zero_point), *start.spec.grid.limits)
    below = np.floor(exact)
    fraction = (exact - below).reshape(shape)
    # In units where a row's loss does not depend on the size of its weights or inputs.
    step = (scale / scale.mean(1, keepdims=True)).reshape(shape)
    unit = hessian / (np.einsum("gkk->g", hessian)[:, None, None] / shape[2] + np.float32(1e-30))
    factor, rest = _low_rank(unit) if shape[2] > 2 * _ADAROUND_RANK else (None, 0)

    # The pull towards 0 or 1 ends stronger than each weight's own curvature, so that all decide.
    stiffness = np.einsum("gkk->gk", unit)[:, None] * step**2
    logits = -np.log(_ADAROUND_STRETCH / (fraction + 0.1) - 1)
    momentum, energy = np.zeros_like(logits), np.zeros_like(logits)
    for iteration in range(1, iterations + 1):
        gate = 1 / (1 + np.exp(-logits))
        soft = np.clip(gate * _ADAROUND_STRETCH - 0.1, 0, 1)
        error = (soft - fraction) * step
        if factor is None:
            gradient = error @ unit
        else:
            gradient = error @ factor @ factor.transpose(0, 2, 1) + error * rest
        gradient *= step
        gradient -= np.float32(0.01 * 150 ** (iteration / iterations)) * stiffness * (soft - 0.5)
        gradient *= gate * (1 - gate)
        momentum += 0.1 * (gradient - momentum)
        energy += 0.01 * (gradient * gradient - energy)
        rate = learning_rate * (1 - 0.99**iteration) ** 0.5 / (1 - 0.9**iteration)
        logits -= rate * momentum / (np.sqrt(energy) + 1e-12)
        np.clip(logits, -2.5, 2.5, out=logits)

    up = _flip_greedily((logits > 0) & (fraction > 0), fraction, step, unit)
    levels = np.minimum(below + up.reshape(below.shape), start.spec.grid.limits[1])
    learned = replace(start, levels=levels.astype(start.levels.dtype))
    errors = [output_error(w.dequantize() - matrix, hessian) for w in (learned, start)]
    better = (errors[0] < errors[1])[:, None]
    return replace(start, levels=np.where(better, learned.levels, start.levels))


def _flip_greedily(up: Array, fraction: Array, step: Array, hessian: Array) -> Array:
    """Mend what the last undecided weights left: in each row, take the best flip, repeatedly."""
    slope = ((up - fraction) * step).astype(np.float32) @ hessian
    cost = np.where(fraction > 0, np.einsum("gkk->gk", hessian)[:, None] * step**2, np.inf)
    for _ in range(_ADAROUND_FLIPS):
        move = np.where(up, -step, step)
        change = 2 * move * slope + cost
        group, row = np.nonzero(change.min(axis=2) < 0)
        if not len(row):
            break
        column = change.argmin(axis=2)[group, row]
        slope[group, row] += move[group, row, column][:, None] * hessian[group, column]
        up[group, row, column] ^= True
    return up


def hadamard_rotation(width: int, seed: int) -> Array:
    """An orthogonal matrix that spreads each channel over all, and keeps a constant vector.

    Keeping constants lets it pass through LayerNormalization as it does through RMS norms. A width
    that is no power of two takes a random orthogonal factor for the remainder.
    """
    from scipy.linalg import hadamard

    random, power = np.random.default_rng(seed), width & -width
    remainder = np.linalg.qr(random.standard_normal((width // power,) * 2))[0]
    rotation: Array = np.kron(remainder, hadamard(power) / np.sqrt(power))
    rotation *= random.choice([-1.0, 1.0], (width, 1)) * random.choice([-1.0, 1.0], width)
    mirror = rotation.sum(0) - 1
    if (length := mirror @ mirror) > 1e-12:
        rotation -= np.outer(rotation @ mirror, 2 * mirror / length)
    return rotation.astype(np.float32)
