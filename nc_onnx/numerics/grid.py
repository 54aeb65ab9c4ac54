"""Quantization grids, and the scale and zero point that map a real range onto one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from nc_onnx.config.enums import PowerOfTwo, QuantType
from nc_onnx.errors import ConfigError

Array = NDArray[Any]

# A bias's scale is the product of two scales, and must still be a normal float32.
_SMALLEST_SCALE = 2.0**-60
_FLOAT8_LIMIT = 448
#: The scales that PowerOfTwo.MinMSE tries, as multiples of the least one that never clips.
POWER_OF_TWO_FACTORS = (1.0, 0.5, 0.25, 0.125, 0.0625)


@dataclass(frozen=True)
class Grid:
    """The integer levels that values are rounded to.

    Attributes:
        dtype: The type that stores the levels.
        symmetric: Whether zero lies in the middle of the levels, whatever the range.
        reduced: Whether an 8-bit type uses half of its levels, so that the sum of two uint8 x int8
            products fits in 16 bits.
        power_of_two: Whether and how scales are rounded to powers of two.
        steps: The number of steps between the lowest and the highest level, if it is not the
            type's.
    """

    dtype: QuantType = QuantType.QUInt8
    symmetric: bool = False
    reduced: bool = False
    power_of_two: PowerOfTwo = PowerOfTwo.Off
    steps: int | None = None

    def __post_init__(self) -> None:
        if self.dtype is QuantType.QFloat8 and not self.symmetric:
            raise ConfigError("float8 has no zero point. Make it symmetric.")

    @property
    def type_limits(self) -> tuple[int, int]:
        """The lowest and highest value of the type, at which QuantizeLinear saturates."""
        if self.dtype is QuantType.QFloat8:
            return -_FLOAT8_LIMIT, _FLOAT8_LIMIT
        count = 1 << self.dtype.bits
        return (-count // 2, count // 2 - 1) if self.dtype.signed else (0, count - 1)

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and highest level in use."""
        low, high = self.type_limits
        if self.steps is not None:
            first = -((self.steps + 1) // 2) if self.dtype.signed else 0
            return first, first + self.steps
        if self.dtype.signed and self.symmetric and self.dtype.bits >= 8:
            return (-64, 64) if self.reduced else (-high, high)
        return (low // 2, high // 2) if self.reduced else (low, high)

    @property
    def span(self) -> int:
        """The number of steps between the lowest and the highest level."""
        return self.limits[1] - self.limits[0]

    @property
    def storage(self) -> np.dtype[Any]:
        """The numpy type that holds one level per element."""
        if self.dtype is QuantType.QFloat8:
            return np.dtype(np.float32)
        return np.dtype(QuantType.of(max(self.dtype.bits, 8), self.dtype.signed).value)

    def fit(self, low: ArrayLike, high: ArrayLike) -> tuple[Array, Array]:
        """Compute the scales and zero points that cover ranges, each extended to include zero.

        Args:
            low: The ranges' lower ends, as a number or an array.
            high: The upper ends, in the same shape.

        Returns:
            The float32 scales and the zero points, in that shape.
        """
        low = np.minimum(np.asarray(low, np.float64), 0.0)
        high = np.maximum(np.asarray(high, np.float64), 0.0)
        width = 2 * np.maximum(high, -low) if self.symmetric else high - low
        scale = np.where(width > 0, np.maximum(width / self.span, _SMALLEST_SCALE), 1.0)
        if self.power_of_two is not PowerOfTwo.Off:
            scale = np.exp2(np.ceil(np.log2(scale) - 1e-9))
        first, last = self.limits
        if self.symmetric:
            zero_point = np.full(scale.shape, (first + last + 1) // 2)
        else:
            zero_point = np.where(width > 0, np.clip(np.rint(first - low / scale), first, last), 0)
        return scale.astype(np.float32), zero_point.astype(self.storage)

    def round(self, values: Array, scale: ArrayLike, zero_point: ArrayLike) -> Array:
        """Round values to their nearest levels. Ties go to even, and overflow saturates.

        Args:
            values: The real numbers.
            scale: Scales that broadcast against `values`.
            zero_point: Zero points that broadcast against `values`.

        Returns:
            The levels, as float32.
        """
        levels: Array = np.asarray(np.divide(values, scale, dtype=np.float32))
        if self.dtype is QuantType.QFloat8:
            return levels.clip(*self.limits).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
        np.rint(levels, out=levels)
        levels += zero_point
        return np.clip(levels, *self.limits, out=levels)


@dataclass(frozen=True)
class TensorScale:
    """The grid, scale and zero point of one activation."""

    grid: Grid
    scale: float
    zero_point: int

    @classmethod
    def covering(cls, grid: Grid, low: float, high: float) -> TensorScale:
        """Return the scale on `grid` that covers the range from `low` to `high`."""
        scale, zero_point = grid.fit(low, high)
        return cls(grid, float(scale), int(zero_point))

    @property
    def bounds(self) -> tuple[float, float]:
        """The real values of the lowest and the highest level."""
        low, high = ((level - self.zero_point) * self.scale for level in self.grid.limits)
        # An unsigned symmetric grid has half a step less on each side of its middle.
        return (-(high - low) / 2, (high - low) / 2) if self.grid.symmetric else (low, high)

    def on(self, grid: Grid) -> TensorScale:
        """Return the scale that covers the same range on another grid."""
        return self if grid == self.grid else self.covering(grid, *self.bounds)

    def level(self, value: float) -> int:
        """Return the integer that QuantizeLinear makes of `value`."""
        return int(np.clip(np.rint(value / self.scale) + self.zero_point, *self.grid.type_limits))

    def saturates_within(self, low: float, high: float) -> bool:
        """Whether quantizing clamps at least as tightly as Clip(low, high)."""
        return (self.level(low), self.level(high)) == self.grid.type_limits
