"""The columns of an output of plain numbers, and how much each of them varies."""

from __future__ import annotations

from enum import Enum

import numpy as np

from nc_onnx.interface.signature import InputRole
from nc_onnx.measure.closeness import without_fills
from nc_onnx.measure.rules.base import Output, Pair, some_rows
from nc_onnx.numerics.grid import Array

# The power of fewer values is too unsteady to divide by.
_FEWEST_VALUES = 8
_SHORTEST_SERIES = 4
# Variation under this share of the power is rounding.
_SILENT = 1e-10
# Samples within this factor of the usual power count as usual.
_USUAL_SPREAD = 4
# No sample counts for more than this many times the power that 95% of the samples stay under.
_LOUDEST = 10
_LOUD_QUANTILE = 0.95
# Squashed values are read to about this much, however little they vary.
_SQUASHED_STEP = 0.05
_ROWS_FOR_A_CENTRE = 4096
_ENTRIES_FOR_A_RANK = 64
# Beyond this many values in a sample, single positions are judged only in a table.
_MOST_POSITIONS = 256
_SHORTEST_SIDE = 16


class Split(Enum):
    """Ways to split a sample into columns, other than along one axis."""

    EACH_VALUE = "each value is a column"
    NONE = "all values are one column"


class Columns:
    """One way to split an output into columns, with each column's variation in the float model.

    Args:
        output: The output.
        split: The axis that the columns lie along, or another way to split.
        within_samples: Whether each sample's own level is taken off first, so that only its
            pattern is left: the shape of a forecast, or the relief of a depth map.
    """

    def __init__(self, output: Output, split: int | Split, *, within_samples: bool = False) -> None:
        self.split = split
        self.within_samples = within_samples
        self._shape = output.shape
        self._axis = output.model_axis(split) if isinstance(split, int) else None
        tensors = [without_fills(example)[0] for example in output.examples if example.size]
        examples = [self._arranged(tensor) for tensor in tensors or [np.zeros(1)]]
        self.count = examples[0].shape[1]
        self._values_per_column = examples[0].shape[2]
        every_row = np.concatenate([e.swapaxes(1, 2).reshape(-1, self.count) for e in examples])
        rows = some_rows(every_row, _ROWS_FOR_A_CENTRE)
        low, median, high = np.quantile(rows, [0.1, 0.5, 0.9], axis=0)
        self._centre = rows.clip(low, high).mean(0)[:, None]
        self._varying_share = np.mean(rows != median, 0)
        self._varying_values = self._varying_share * len(every_row)

        self._power = _usual(np.concatenate([_power(e) for e in examples]))
        variation = _usual(np.concatenate([_power(e - self._centre) for e in examples]))
        is_known = (self._varying_values >= _FEWEST_VALUES - 1) & (
            variation > _SILENT * self._power
        )
        # A constant among columns that vary is held against its size. Where that is zero, or where
        # nothing varies, as with a single sample, a column may be small by chance.
        typical = np.median(variation[is_known]) if is_known.any() else self._power.mean()
        has_own_size = (median != 0) & is_known.any()
        size = np.where(has_own_size, self._power, np.maximum(self._power, typical))
        self.variation = np.where(is_known, variation, size)
        self._varying_share[~is_known] = 1
        self._varying_values[~is_known] = max(len(every_row), _FEWEST_VALUES)
        # A picture's rows all have one unit, and its border may well be blank.
        if isinstance(split, int) and not output.axis and split % output.ndim in _sides(output):
            self.variation = np.maximum(self.variation, self.variation.mean())
        is_squashed = _is_squashed(output)
        if is_squashed:
            self.variation = np.maximum(self.variation, _SQUASHED_STEP**2)
        self._has_loudness = not is_squashed and not self._has_one_direction(examples)

    @property
    def are_judged_apart(self) -> bool:
        """Whether each column is judged, and not only all of them together."""
        are_positions = self.split is Split.EACH_VALUE and len(self._shape) > 2
        return self.count > 1 and not (are_positions and self.count > _MOST_POSITIONS)

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Return whether a tensor of this shape has these columns."""
        if isinstance(self.split, int):
            return len(shape) == len(self._shape) and shape[self.split] == self.count
        return self.split is Split.NONE or shape[1:] == self._shape[1:]

    def name(self, column: int) -> str:
        """Return a column's name for the verdict's reason."""
        if isinstance(self.split, int):
            return f"column {column} of axis {self._axis}"
        place = [int(index) for index in np.unravel_index(column, self._shape[1:])]
        return f"column {place[0] if len(place) == 1 else place}"

    def _arranged(self, tensor: Array) -> Array:
        """Return the tensor as [entries, columns, values]."""
        tensor = tensor.astype(np.float64, copy=False)
        if isinstance(self.split, int):
            tensor = np.moveaxis(tensor, self.split, 1)
            tensor = tensor.reshape(*tensor.shape[:2], -1)
        else:
            tensor = tensor.reshape(
                len(tensor), *((1, -1) if self.split is Split.NONE else (-1, 1))
            )
        return tensor - tensor.mean(2, keepdims=True) if self.within_samples else tensor

    def _has_one_direction(self, examples: list[Array]) -> bool:
        """Return whether the samples are about one pattern, times a factor of either sign.

        A sample that is small then lies near a crossing of zero, and is no quiet one.
        """
        alike = [e for e in examples[:_ENTRIES_FOR_A_RANK] if e.shape[1:] == examples[0].shape[1:]]
        entries = np.concatenate(alike)[:_ENTRIES_FOR_A_RANK, :, :_ROWS_FOR_A_CENTRE]
        entries = (entries / np.sqrt(self._power + 1e-300)[:, None]).reshape(len(entries), -1)
        units = entries / (np.linalg.norm(entries, axis=1, keepdims=True) + 1e-300)
        cosines = units @ units.T
        return bool(np.mean(cosines**2) > 0.5 and cosines.min() < -0.5)

    def powers(self, pair: Pair, want: Array, error: Array) -> tuple[Array, Array]:
        """Return the error's power and the power that it is held against, as [samples, columns].

        Args:
            pair: The batch.
            want: The float model's values, without fills.
            error: How far the other model's are from them.
        """
        values = self._arranged(want)
        entries = np.maximum(np.bincount(pair.owners, minlength=pair.samples), 1)[:, None]
        noise, power, deviation = (
            pair.column_totals(_power(each)) / entries
            for each in (self._arranged(error), values, values - self._centre)
        )
        # A quiet or loud sample is held against its own size, if it has enough values to show one.
        is_used = self._power > 0
        loudness = np.ones(pair.samples)
        if self._has_loudness and is_used.any():
            own = (power[:, is_used] / self._power[is_used]).mean(1)
            is_steady = (pair.total(values != 0) >= _FEWEST_VALUES) & (own > _SILENT)
            is_unusual = (own < 1 / _USUAL_SPREAD) | (own > _USUAL_SPREAD)
            loudness = np.where(is_steady & is_unusual, own, 1)
        signal = self.variation * loudness[:, None]
        # So is a single value that lies far out. A quiet sample lies far from the centre too.
        outlying = np.minimum(deviation, power) / _LOUDEST
        return noise, np.maximum(signal, outlying)

    def allowance(self, column: int, samples: int, chance: float) -> float:
        """Return the factor by which chance may raise the error of the worst of these columns.

        Both the error and the variation are estimates, and the ratio of two such follows Fisher's
        distribution. With few samples and many columns, some column always looks bad.

        Args:
            column: The column.
            samples: How many samples its error was measured on.
            chance: How often sampling alone makes any column look worse than this factor.
        """
        from scipy.special import fdtri  # It is slow to import.

        errors = max(1.0, samples * self._values_per_column * self._varying_share[column])
        return float(fdtri(errors, self._varying_values[column] - 1, 1 - chance / self.count))


def splits_of(output: Output) -> list[Columns]:
    """Return the ways in which the output is split into columns. The last one fits any shape."""
    whole = Columns(output, Split.NONE)
    if output.ndim < 2:
        return [whole]
    # Positions in a padded text hold other things in each sample.
    is_padded = bool(output.signature.with_role(InputRole.MASK)) and output.ndim > 2
    found = []
    if output.axis is None or output.ndim == 2:
        is_fixed = all(map(output.is_fixed, range(1, output.ndim))) and not is_padded
        if is_fixed and sum(map(len, output.examples)) >= _FEWEST_VALUES:
            found.append(Columns(output, Split.EACH_VALUE))
    if output.ndim > 2:
        every_axis = [*range(1, output.ndim - 1), -1]
        axes = [output.axis] if output.axis else [-1] if is_padded else every_axis
        found.extend(Columns(output, axis) for axis in axes if output.is_fixed(axis))
    patterns = [_pattern(output, plain) for plain in (*found, whole)]
    return [*found, *filter(None, patterns), whole]


def _pattern(output: Output, plain: Columns) -> Columns | None:
    """Return the same columns without each sample's level, if that is most of what varies."""
    if output.examples[0][:1].size < _SHORTEST_SERIES * plain.count:
        return None
    pattern = Columns(output, plain.split, within_samples=True)
    share = pattern.variation.sum() / max(plain.variation.sum(), 1e-300)
    return pattern if _SILENT < share < 1 / _USUAL_SPREAD else None


def _power(arranged: Array) -> Array:
    power: Array = np.einsum("ecv,ecv->ec", arranged, arranged) / arranged.shape[2]
    return power


def _usual(powers: Array) -> Array:
    """Return each column's mean power, with the loudest entries turned down."""
    zeros = np.count_nonzero(powers == 0, 0)
    places = zeros + (_LOUD_QUANTILE * (len(powers) - zeros - 1)).astype(int)
    limits = np.take_along_axis(np.sort(powers, 0), places.clip(max=len(powers) - 1)[None], 0)
    usual: Array = np.minimum(powers, _LOUDEST * limits).mean(0)
    return usual


def _sides(output: Output) -> tuple[int, ...]:
    """Return the axes of the height and the width, if the output maps a colour picture's pixels."""
    lead = output.signature.lead
    if output.ndim != 4 or lead is None or 3 not in output.picture_channels:
        return ()
    given = np.shape(output.feeds[0][lead.name])
    height, width = given[2:] if given[1] == 3 else given[1:3]
    for axes in ((2, 3), (1, 2)):
        rows, columns = (output.shape[axis] for axis in axes)
        if min(rows, columns) >= _SHORTEST_SIDE and rows * width == columns * height:
            return axes
    return ()


def _is_squashed(output: Output) -> bool:
    is_bounded = bool(output.origins & {"Sigmoid", "Softmax", "Tanh"})
    return is_bounded and 0.5 < np.abs(output.values()).max(initial=0) <= 1
