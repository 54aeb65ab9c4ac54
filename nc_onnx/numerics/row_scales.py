"""The rounding of a matrix product's input to uint8, with a run-time scale for each row."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nc_onnx.numerics.grid import Array

#: The scale of a row of zeros, which must not be divided by zero.
LEAST_SCALE = 1e-30
_TOP_LEVEL = 255


@dataclass(frozen=True)
class RowScales:
    """Gives each row the least scale at which none of its values is clipped.

    Attributes:
        zero_point: The level of zero. Integer kernels take only one for all rows. It may be 0 only
            for a tensor that cannot be negative, whose least values then need not be found.
        finds_nan: Whether a row with a single NaN must get a NaN scale, which takes one more
            reduction. A row that is all NaN, or has an infinity, gives NaN results without it.
    """

    zero_point: int = 128
    finds_nan: bool = False

    @property
    def reductions(self) -> dict[str, float]:
        """The scale is the greatest of these reductions of the row, each times its factor."""
        factors = {"ReduceMax": 1 / (_TOP_LEVEL - self.zero_point)}
        if self.zero_point:
            factors["ReduceMin"] = -1 / self.zero_point
        if self.finds_nan:
            # onnxruntime's ReduceMax and ReduceMin skip a NaN at most places in a row.
            factors["ReduceSum"] = 0.0
        return factors

    def scales(self, rows: Array) -> Array:
        """The scale of each row along the last axis of `rows`, with that axis kept."""
        factors = self.reductions
        above = rows.max(axis=-1, keepdims=True) * factors["ReduceMax"]
        below = rows.min(axis=-1, keepdims=True) * factors.get("ReduceMin", 0.0)
        scales: Array = np.maximum(np.maximum(above, below), LEAST_SCALE)
        return scales

    def rounded(self, rows: Array) -> Array:
        """`rows` as the kernel sees them."""
        scales = self.scales(rows)
        rounded: Array = np.rint(rows / scales) * scales
        return rounded
