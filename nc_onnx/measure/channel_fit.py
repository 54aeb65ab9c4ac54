"""Fit a factor to each channel of a tensor, to tell a rescaled tensor from a damaged one."""

from __future__ import annotations

import numpy as np

from nc_onnx.measure.closeness import EXACT_DB, decibels
from nc_onnx.numerics.grid import Array

_CHUNK = 1 << 18
_FEWEST_ROWS_TO_FIT = 4
# Below this correlation, a channel's slope is noise.
_FITTING_CORRELATION = 0.5
# Below this correlation, two tensors have nothing in common.
_UNRELATED_CORRELATION = 0.3


class ChannelFit:
    """The per-channel sums of a linear regression of quantized values on float ones."""

    def __init__(self) -> None:
        self.rows = 0
        self._sums: Array = np.zeros((6, 1))

    def update(self, wanted: Array, got: Array) -> None:
        """Add float values `wanted` and their quantized `got`, each as [rows, channels]."""
        step = max(1, _CHUNK // max(1, wanted.shape[1]))
        for start in range(0, len(wanted), step):
            x = wanted[start : start + step].astype(np.float64)
            y = got[start : start + step].astype(np.float64)
            masked = ~(np.abs(x) < 1e30)
            x[masked] = 0
            y[masked] = 0
            products = [np.einsum("rc,rc->c", *pair) for pair in ((x, x), (y, y), (x, y))]
            error = x - y
            sums = [x.sum(0), y.sum(0), *products, np.einsum("rc,rc->c", error, error)]
            self._sums = self._sums + np.stack(sums)
        self.rows += len(wanted)

    def sqnr_db(self, factors: Array | None = None) -> float:
        """Return the SQNR, after dividing each quantized channel by its entry of `factors`."""
        _, _, xx, yy, xy, noise = self._sums
        if factors is not None:
            noise = xx - 2 * xy / factors + yy / factors**2
        return decibels(xx.sum(), noise.sum()) if np.isfinite(noise).all() else -EXACT_DB

    def _centred(self) -> tuple[Array, Array, Array]:
        x, y, xx, yy, xy, _ = self._sums
        rows = max(1, self.rows)
        return xx - x * x / rows, yy - y * y / rows, xy - x * y / rows

    def factors(self, gain_db: float) -> Array | None:
        """Return the channels' slopes, or None if dividing by them gains under `gain_db`."""
        if self.rows < _FEWEST_ROWS_TO_FIT:
            return None
        xx, yy, xy = self._centred()
        # The slopes are taken about the mean, so a channel that is stuck at its clipping limit has
        # none.
        fits = (xx > 0) & (yy > 0) & (xy * xy > _FITTING_CORRELATION**2 * xx * yy)
        slopes = np.divide(xy, xx, out=np.ones_like(xx), where=fits)
        return slopes if self.sqnr_db(slopes) >= self.sqnr_db() + gain_db else None

    def ratios(self, gain_db: float) -> Array | None:
        """Like `factors`, but fitted through zero: steadier under noise, and fooled by clipping."""
        _, _, xx, _, xy, _ = self._sums
        slopes = np.divide(xy, xx, out=np.ones_like(xx), where=(xx > 0) & (xy != 0))
        return slopes if self.sqnr_db(slopes) >= self.sqnr_db() + gain_db else None

    @property
    def unrelated(self) -> bool:
        """Whether the quantized values vary independently, which rounding alone cannot cause."""
        xx, yy, xy = (float(part.sum()) for part in self._centred())
        varies = self.rows >= _FEWEST_ROWS_TO_FIT and yy > 0.01 * xx > 0
        return varies and xy < _UNRELATED_CORRELATION * (xx * yy) ** 0.5
