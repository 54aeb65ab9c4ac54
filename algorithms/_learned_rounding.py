"""AdaRound's solver. Weights and Hessians have the shapes that `_solvers` describes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nc_onnx.plugin import Array, QuantizedWeight

from ._solvers import output_error

# A Hessian of over twice this many columns is approximated at this rank.
_RANK = 256
# The paper stretches the sigmoid to -0.1..1.1 and clips it, so that it can reach 0 and 1.
_STRETCH = 1.2
# The most roundings of one row that the final greedy pass flips.
_FLIPS = 32


def _low_rank(hessian: Array) -> tuple[Array, Array]:
    """Approximate the Hessian as F F^T + diag(d), which makes a gradient step cheap."""
    sketch = np.random.default_rng(0).standard_normal((hessian.shape[1], _RANK), "f")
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
    low_rank = _low_rank(unit) if shape[2] > 2 * _RANK else None

    # The pull towards 0 or 1 ends stronger than each weight's own curvature, so that all decide.
    stiffness = np.einsum("gkk->gk", unit)[:, None] * step**2
    logits = -np.log(_STRETCH / (fraction + 0.1) - 1)
    momentum = np.zeros_like(logits)
    energy = np.zeros_like(logits)
    for iteration in range(1, iterations + 1):
        gate = 1 / (1 + np.exp(-logits))
        soft = np.clip(gate * _STRETCH - 0.1, 0, 1)
        error = (soft - fraction) * step
        if low_rank is None:
            gradient = error @ unit
        else:
            factor, rest = low_rank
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
    """Repeatedly flip the rounding that lowers each row's error most.

    Descent leaves some weights undecided, and their nearest choice is not always the best.
    """
    slope = ((up - fraction) * step).astype(np.float32) @ hessian
    cost = np.where(fraction > 0, np.einsum("gkk->gk", hessian)[:, None] * step**2, np.inf)
    for _ in range(_FLIPS):
        move = np.where(up, -step, step)
        change = 2 * move * slope + cost
        group, row = np.nonzero(change.min(axis=2) < 0)
        if not len(row):
            break
        column = change.argmin(axis=2)[group, row]
        slope[group, row] += move[group, row, column][:, None] * hessian[group, column]
        up[group, row, column] ^= True
    return up
