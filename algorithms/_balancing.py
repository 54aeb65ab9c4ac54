"""Predict the noise that rounding adds to a layer's output, and find the factors that minimise it.

Dividing input channel c by s[c], and multiplying its weights by s[c], leaves the float result
alone. The noise is then a convex function of log s, once each maximum is taken as a p-norm.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nc_onnx.plugin import Array, ChannelSummary, Layer, constants

# The p of the p-norm that stands in for a maximum. WeightNoise computes this power by squaring.
_NORM = 12
_LOG_LIMIT = 3.0  # keeps s ** _NORM within float32
_ITERATIONS = 60
_ACTIVATION_STEPS = 255

#: A value, and its gradient with respect to log s.
Term = tuple[float, Array]


def _soft_peak(values: Array) -> Term:
    """A smooth maximum (the p-norm) of values that are inversely proportional to s."""
    peak = values.max()
    if peak <= 0:
        return 0.0, np.zeros_like(values)
    powers = (values / peak) ** _NORM
    norm = peak * powers.sum() ** (1 / _NORM)
    return float(norm), -norm * powers / powers.sum()


class ActivationNoise:
    """The output noise that rounding one activation tensor causes, as a function of the factors.

    A fixed range clips whatever later exceeds it, so channels get headroom. A peak that stands far
    out from the channel's usual size is mostly chance, and such a channel gets more.

    Args:
        summary: The calibration statistics of each channel.
        gains: The squared gain from each channel to the layer's output.
        caution: Multiplies the headroom. 0 suits scales that are measured at run time.
    """

    def __init__(self, summary: ChannelSummary, gains: Array, caution: float) -> None:
        self.gains = gains
        crest = summary.peak / (np.sqrt(summary.mean_square) + 1e-30)
        headroom = 1 + caution * crest / constants.CREST_THAT_DOUBLES
        # A channel that was quiet in calibration may be loud later.
        floor = np.median(summary.peak) / 2
        self._sides = [
            np.minimum(np.maximum(side, floor) * headroom, side.max())
            for side in (summary.high, -summary.low)
            if side.max() > 0
        ]

    def __call__(self, factors: Array) -> Term:
        peaks = [_soft_peak(side / factors) for side in self._sides]
        step = sum(value for value, _ in peaks) / _ACTIVATION_STEPS
        slope = sum(gradient for _, gradient in peaks) / _ACTIVATION_STEPS
        gains = self.gains * factors**2
        return step**2 * gains.sum(), 2 * step * (slope * gains.sum() + step * gains)


class WeightNoise:
    """The output noise that rounding a weight causes, as a function of the factors.

    Args:
        peaks: The weight's magnitudes, as [groups, rows, channels]. Each row has its own scale.
        energy: Each input channel's mean square, times any factor that the noise is to carry.
        steps: How many integer steps lie between a row's largest magnitude and its negation.
    """

    def __init__(self, peaks: Array, energy: Array, steps: int) -> None:
        largest = np.maximum(peaks.max(axis=2), 1e-30)
        self._row_steps = np.square(2.0 * largest / steps, dtype=np.float64)
        # The floor keeps denormals, which are slow, out of the powers.
        cubes = np.maximum(peaks / largest[..., None], np.float32(2e-3))
        cubes *= cubes * cubes
        self._powers = np.ascontiguousarray(np.square(np.square(cubes)))
        self._energy = energy.reshape(len(peaks), -1)

    def __call__(self, factors: Array) -> Term:
        factors = factors.reshape(self._energy.shape)
        lifted = (factors**_NORM).astype(np.float32)
        sums = (self._powers @ lifted[..., None])[..., 0].astype(np.float64)
        steps = self._row_steps * sums ** (2 / _NORM)
        shares = steps / sums
        unit = shares.max(axis=1, keepdims=True)
        pulled = ((shares / unit).astype(np.float32)[:, None] @ self._powers)[:, 0] * unit * lifted
        energy = self._energy / factors**2
        total_steps = steps.sum(1, keepdims=True)
        total_energy = energy.sum(1, keepdims=True)
        gradient = 2 * (pulled * total_energy - energy * total_steps)
        return float((total_steps * total_energy).sum()), gradient.ravel()


Noise = ActivationNoise | WeightNoise


def total_noise(sources: Sequence[Noise], factors: Array) -> float:
    """The sum of the sources' noise under these channel factors."""
    return sum(source(factors)[0] for source in sources)


def balance(sources: Sequence[Noise], channels: int) -> Array:
    """Find the factor for each of `channels` that gives the sources the least total noise."""
    # Resilient propagation: each coordinate's step grows while its slope keeps its sign.
    logs = np.zeros(channels)
    steps = np.full(channels, 0.1)
    previous = np.zeros(channels)
    best = logs
    least = np.inf
    for _ in range(_ITERATIONS):
        terms = [source(np.exp(logs)) for source in sources]
        if (noise := sum(value for value, _ in terms)) < least:
            best = logs
            least = noise
        direction = np.sign(sum(gradient for _, gradient in terms))
        agreement = direction * previous
        steps = np.minimum(steps * np.select([agreement > 0, agreement < 0], [1.2, 0.5], 1), 0.3)
        previous = np.where(agreement < 0, 0, direction)
        logs = np.clip(logs - steps * previous, -_LOG_LIMIT, _LOG_LIMIT)
    return np.exp(best)


def channel_gains(layer: Layer) -> Array:
    """The squared gain from each input channel of a matrix product to its whole output."""
    matrix = layer.matrix()
    gains: Array = np.einsum("rc,rc->c", matrix, matrix).astype(np.float64)
    return gains


def spread_noise(energy: Array, gains: Array) -> float:
    """A multiple of a product's noise, if each peak is a fixed multiple of a root mean square.

    That holds once the channels are mixed, for the rows of both the input and the weight.

    Args:
        energy: The mean square of each input channel.
        gains: The squared gain from each input channel to the output.
    """
    return float(energy.sum() * gains.sum())


def balanced_noise(rows: Array, gains: Array) -> Array:
    """The `spread_noise` of each row of a product's input, under the best factors for all rows."""
    squares = np.square(rows, dtype=np.float64)
    squared_factors = np.sqrt((squares.mean(axis=0) + 1e-30) / (gains + 1e-30))
    noise: Array = squares @ (1 / squared_factors) * (gains @ squared_factors)
    return noise
