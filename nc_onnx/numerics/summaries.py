"""Streaming statistics of a tensor, whose size does not grow with the number of samples."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from nc_onnx.numerics.grid import Array

_BIN_COUNT = 1 << 16
# The indices of this many values stay in the processor's cache.
_CHUNK = 1 << 15


@dataclass
class Range:
    """The smallest and the largest value seen in a tensor."""

    low: float = np.inf
    high: float = -np.inf

    def update(self, values: Array) -> None:
        """Add the values of one more array."""
        self.low = float(np.minimum(self.low, values.min()))
        self.high = float(np.maximum(self.high, values.max()))

    @property
    def usable(self) -> bool:
        """Whether some values were seen, and none of them was NaN or infinite."""
        return bool(np.isfinite(self.low) and np.isfinite(self.high))


@dataclass(eq=False)
class Histogram(Range):
    """A histogram of a tensor's values, with a bin for each pattern of float32's top 16 bits.

    Every bin is narrower than 0.8% of its value. So an outlier costs no resolution, nothing is ever
    binned again, and the order of the samples does not matter.

    Attributes:
        bins: The bit patterns of the occupied bins. Empty bins are not kept.
        counts: The number of values in each of those bins.
    """

    bins: Array = field(default_factory=lambda: np.zeros(0, np.uint16))
    counts: Array = field(default_factory=lambda: np.zeros(0, np.int64))

    def update(self, values: Array) -> None:
        super().update(values)
        top_bits = np.ascontiguousarray(values, "<f4").reshape(-1).view("<u2")[1::2]
        dense = np.zeros(_BIN_COUNT, np.int64)
        dense[self.bins] = self.counts
        for start in range(0, len(top_bits), _CHUNK):
            # This takes two thirds of the time of bincount, which first scans for the extremes.
            np.add.at(dense, top_bits[start : start + _CHUNK].astype(np.intp), 1)
        self.bins = np.flatnonzero(dense > 0).astype(np.uint16)
        self.counts = dense[self.bins]

    def intervals(self) -> tuple[Array, Array, Array]:
        """Return the bins' left edges, right edges and counts, in ascending order."""
        inner = self.bins.astype(np.uint32) << 16
        outer = np.where(self.bins & 0x7FFF, inner | 0xFFFF, inner).astype(np.uint32)
        edges = np.stack([inner.view(np.float32), outer.view(np.float32)]).astype(np.float64)
        left, right = np.clip(np.sort(edges, axis=0), self.low, self.high)
        order = np.argsort(left, kind="stable")
        return left[order], right[order], self.counts[order]

    def _cumulative(self, skip_zeros: bool = False) -> tuple[Array, Array]:
        left, right, counts = self.intervals()
        if skip_zeros:
            counts = np.where((left == 0) & (right == 0), 0, counts)
        total = np.cumsum(counts)
        return np.stack([left, right], 1).ravel(), np.stack([total - counts, total], 1).ravel()

    def percentile(self, percent: float) -> float:
        """Return the value that `percent` percent of all values lie below."""
        if percent <= 0 or percent >= 100:
            return self.low if percent <= 0 else self.high
        values, below = self._cumulative()
        return float(np.interp(0.5 + (below[-1] - 1) * percent / 100, below, values))

    def count_below(self, edges: Array) -> Array:
        """Return how many values lie below each of `edges`. Exact zeros are not counted."""
        result: Array = np.interp(edges, *self._cumulative(skip_zeros=True))
        return result


@dataclass(eq=False)
class ChannelSummary:
    """The range, sum and sum of squares of each channel of a tensor.

    Attributes:
        axis: The tensor's channel axis.
        count: The number of values seen in each channel.
        low: Each channel's minimum.
        high: Each channel's maximum.
        total: Each channel's sum.
        squares: Each channel's sum of squares.
    """

    axis: int
    count: int = 0
    low: Array = field(default_factory=lambda: np.zeros(0))
    high: Array = field(default_factory=lambda: np.zeros(0))
    total: Array = field(default_factory=lambda: np.zeros(0))
    squares: Array = field(default_factory=lambda: np.zeros(0))

    def update(self, values: Array) -> None:
        """Add the values of one more array."""
        axis = self.axis % values.ndim
        channels = values.shape[axis]
        view = values.reshape(int(np.prod(values.shape[:axis])), channels, -1)
        if not self.count:
            self.low = np.full(channels, np.inf)
            self.high = np.full(channels, -np.inf)
            self.total = np.zeros(channels)
            self.squares = np.zeros(channels)
        self.count += view.size // channels
        self.low = np.minimum(self.low, view.min(axis=(0, 2)))
        self.high = np.maximum(self.high, view.max(axis=(0, 2)))
        with np.errstate(all="ignore"):
            self.total += np.einsum("ncs->c", view)
            self.squares += np.einsum("ncs,ncs->c", view, view)

    @property
    def usable(self) -> bool:
        """Whether some values were seen, and all of the sums are finite."""
        return self.count > 0 and bool(np.isfinite(self.squares).all())

    @property
    def peak(self) -> Array:
        """Each channel's largest absolute value."""
        result: Array = np.maximum(self.high, -self.low)
        return result

    @property
    def mean(self) -> Array:
        return self.total / self.count

    @property
    def mean_square(self) -> Array:
        return self.squares / self.count

    def scaled(self, factors: Array) -> ChannelSummary:
        """Return the summary of the tensor with each channel multiplied by a positive factor."""
        low = self.low * factors
        high = self.high * factors
        total = self.total * factors
        return ChannelSummary(self.axis, self.count, low, high, total, self.squares * factors**2)
