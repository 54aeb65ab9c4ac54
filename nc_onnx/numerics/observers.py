"""The built-in calibration methods (observers), which pick the range of a tensor to keep."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nc_onnx.config.enums import CalibrationMethod, PowerOfTwo
from nc_onnx.errors import PluginError
from nc_onnx.numerics.grid import POWER_OF_TWO_FACTORS, Array, Grid
from nc_onnx.numerics.summaries import Histogram, Range
from nc_onnx.registry import observers, register_observer

_SHRINK = np.geomspace(1.0, 1 / 64, 97)
_ENTROPY_CANDIDATES = 48
_ENTROPY_BINS_PER_LEVEL = 8
# On few samples, KL divergence is mostly noise that favours heavy clipping. The entropy method
# therefore keeps at least this percentile.
_ENTROPY_KEEPS_PERCENT = 99.97


# "moving_average" is handed the mean of the batches' ranges, and keeps all of it.
@register_observer("moving_average")
@register_observer("minmax")
def minmax(histogram: Range, grid: Grid) -> tuple[float, float]:
    """Keep the whole range, from the minimum to the maximum."""
    return histogram.low, histogram.high


@register_observer("percentile")
def percentile(histogram: Histogram, grid: Grid, percent: float = 99.999) -> tuple[float, float]:
    """Clip the outermost `100 - percent` percent of the values at each end."""
    return histogram.percentile(100 - percent), histogram.percentile(percent)


def _squared_error(histogram: Histogram, grid: Grid) -> Callable[[Array, Array], Array]:
    """Build a function that gives the summed rounding and clipping error of candidate ranges."""
    left, right, counts = histogram.intervals()
    centres = (left + right) / 2
    inexact = centres != 0  # Zero is always a level, so it has no error.
    centres = centres[inexact]
    counts = counts[inexact]
    moments = [np.concatenate([[0.0], np.cumsum(counts * centres**power)]) for power in range(3)]

    def error(low: Array, high: Array) -> Array:
        scale, zero_point = (part.astype(np.float64) for part in grid.fit(low, high))
        first, last = ((limit - zero_point) * scale for limit in grid.limits)
        start = np.searchsorted(centres, first)
        end = np.searchsorted(centres, last)
        n, total, squares = (moment[start] for moment in moments)
        below = squares - 2 * first * total + first**2 * n
        n, total, squares = (moment[-1] - moment[end] for moment in moments)
        above = squares - 2 * last * total + last**2 * n
        result: Array = below + above + (moments[0][end] - moments[0][start]) * scale**2 / 12
        return result

    return error


@register_observer("mse")
def mse(histogram: Histogram, grid: Grid) -> tuple[float, float]:
    """Keep the range with the least squared error."""
    lows = histogram.low * _SHRINK if histogram.low < 0 else np.zeros(1)
    highs = histogram.high * _SHRINK if histogram.high > 0 else np.zeros(1)
    low, high = (axis.ravel() for axis in np.meshgrid(lows, highs))
    best = np.argmin(_squared_error(histogram, grid)(low, high))
    return float(low[best]), float(high[best])


@register_observer("entropy")
def entropy(histogram: Histogram, grid: Grid) -> tuple[float, float]:
    """Keep the range whose quantized distribution has the least KL divergence from the original."""
    low = min(histogram.low, 0.0)
    high = max(histogram.high, 0.0)
    peak = max(high, -low)
    tightest = max(map(abs, percentile(histogram, grid, _ENTROPY_KEEPS_PERCENT)))
    if not 0 < tightest < peak:
        return low, high
    thresholds = np.geomspace(peak, tightest, _ENTROPY_CANDIDATES)
    lows = np.maximum(low, -thresholds)
    highs = np.minimum(high, thresholds)
    # The reference must be as fine for every candidate, or wide ranges would hide their loss.
    level_count = min(grid.span, 255)
    core = np.linspace(lows[-1], highs[-1], level_count * _ENTROPY_BINS_PER_LEVEL + 1)
    edges = np.unique(np.concatenate([core, lows, highs]))
    below = histogram.count_below(edges)
    divergences = [
        _divergence(edges, below, start, end, level_count)
        for start, end in zip(lows, highs, strict=True)
    ]
    best = int(np.argmin(divergences))
    return float(lows[best]), float(highs[best])


def _divergence(edges: Array, below: Array, low: float, high: float, level_count: int) -> float:
    kept = (edges >= low) & (edges <= high)
    inside = below[kept]
    levels = np.linspace(low, high, level_count + 1)
    smoothed = np.diff(np.interp(edges[kept], levels, np.interp(levels, edges, below)))
    reference = np.diff(inside)
    reference[0] += inside[0] - below[0]
    reference[-1] += below[-1] - inside[-1]
    occupied = reference > 0
    if not occupied.any() or smoothed.sum() <= 0:
        return np.inf
    p = reference[occupied] / reference.sum()
    q = smoothed[occupied] / smoothed.sum()
    return float(np.sum(p * np.log(p / np.maximum(q, 1e-12))))


@dataclass(frozen=True)
class ActivationSpec:
    """How an activation is to be quantized: its grid, and the observer that picks its range.

    Attributes:
        grid: The levels.
        method: The observer's registered name.
        percentile: The percentile to keep, for the observer of that name.
        settings: The observer's keyword arguments.
        fixed: A range that the user gave, which is kept whatever the samples hold.
    """

    grid: Grid = Grid()  # noqa: RUF009  (frozen, so safe to share)
    method: str = CalibrationMethod.MinMax
    percentile: float | None = None
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    fixed: tuple[float, float] | None = None

    @property
    def needs_histogram(self) -> bool:
        """Whether choosing the range takes a histogram, and not only the minimum and maximum."""
        searches = self.grid.power_of_two is PowerOfTwo.MinMSE
        return searches or observers[observers.find(self.method)] is not minmax

    def choose(self, summary: Range) -> tuple[float, float]:
        """Return the range `(low, high)` that the observer keeps of a tensor with this summary."""
        options = () if self.percentile is None else (self.percentile,)
        observer = observers[observers.find(self.method)]
        low, high = observer(summary, self.grid, *options, **self.settings)
        if not Range(low, high).usable or low > high:
            raise PluginError(
                f"The observer {self.method!r} returned ({low}, {high}). "
                "It must return a finite (low, high)."
            )
        if self.grid.power_of_two is PowerOfTwo.MinMSE and isinstance(summary, Histogram):
            factors = np.array(POWER_OF_TWO_FACTORS)
            errors = _squared_error(summary, self.grid)(low * factors, high * factors)
            best = factors[np.argmin(errors)]
            low = low * best
            high = high * best
        return float(low), float(high)
