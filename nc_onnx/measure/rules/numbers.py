"""Plain numbers: regressions, forecasts, pictures and whatever else no other rule knows."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from nc_onnx.measure.closeness import EXACT_DB, without_fills
from nc_onnx.measure.figures import Figure, Word
from nc_onnx.measure.rules.base import (
    TOLERANCE,
    Measurements,
    Output,
    OutputRule,
    Pair,
    Tally,
)
from nc_onnx.measure.rules.columns import splits_of
from nc_onnx.numerics.grid import Array

#: A tensor under this SQNR is too far from float for nearly any task.
INACCURATE_DB = 15.0
#: The loss is this many times the square of the relative error. A search then aims for four fifths
#: of the tolerance: an error is measured more steadily than a count, and needs less room.
LOSS_PER_ERROR = 10.0
# From this relative error on, a model is hardly better than one that always gives the mean.
# After allowing for chance, the second must be left of it.
_RUINED = 0.8
_SURELY_RUINED = 0.5
# In tolerances: the gain or offset by which class scores may differ. Rounding hardly makes any.
_MOST_GAIN_OF_SCORES = 2.0
# Of so many columns with the largest errors, one is the worst after allowing for chance.
_SUSPECTS = 16
# A column's error fails a model if chance explains it as rarely as the first of these. It keeps a
# model from passing if chance is no likelier to explain it than not.
_RARE_CHANCE = 0.02
_EVEN_CHANCE = 0.5
# The figure for a column that is likely, but not sure, to be over the tolerance.
_DOUBTED = "doubted_column_error"
# A map of distances spans at most this factor. Other positive maps, such as densities, fade to 0.
_WIDEST_SPAN_OF_DISTANCES = 1000
_SHORTEST_SIDE_OF_A_MAP = 16


class Numbers(OutputRule):
    """The error against what varies, in all columns together and in the worst one."""

    kind = "numbers"
    loss_limit = LOSS_PER_ERROR * TOLERANCE**2
    option = "axis"

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._splits = splits_of(output)
        apart = [split for split in self._splits if split.are_judged_apart]
        self._columns = [(split, column) for split in apart for column in range(split.count)]
        values = output.values()
        self._is_void = output.is_float and bool(values.size and np.isnan(values).all())
        self._nearest = _nearest_distance(output)

    @property
    def task(self) -> str:
        return "plain numbers"

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        return True

    def measure(self, pair: Pair) -> Measurements:
        want, got = without_fills(pair.want, pair.got)
        if self._is_void and not want.any():
            return {}
        want = want.astype(np.float64)
        error = got - want
        fitting = [split for split in self._splits[:-1] if split.fits(want.shape)]
        if all(split.within_samples for split in fitting):
            fitting.append(self._splits[-1])
        together = np.zeros((pair.samples, len(self._splits)))
        apart = [np.zeros((pair.samples, 0))]
        for index, split in enumerate(self._splits):
            noise = signal = np.zeros((pair.samples, split.count))
            if split in fitting:
                noise, signal = split.powers(pair, want, error)
            together[:, index] = _relative(noise.sum(1), signal.sum(1))
            if split.are_judged_apart:
                apart.append(_relative(noise, signal))
        records = {
            "together": together,
            "apart": np.hstack(apart),
            "counted": np.ones(pair.samples),
        }
        if self._nearest is not None:
            total, count = pair.mean(np.abs(error) / np.maximum(want, self._nearest))
            records["relative"] = (total / np.maximum(count, 1)) ** 2
        return records

    def across(self, records: Mapping[str, Array]) -> dict[str, Tally]:
        counted = records["counted"]
        power = records["together"][:, records["together"].sum(0).argmax()]
        tallies = {"error": (power, counted)}
        if self._columns:
            worst, sure = self._worst_column(records, _RARE_CHANCE)
            if sure.sum() > power.sum():
                tallies["column_error"] = (records["apart"][:, worst], counted)
                tallies["worst_column"] = (worst * counted, counted)
                power = sure
            worst, likely = self._worst_column(records, _EVEN_CHANCE)
            if likely.sum() > self.tolerance**2 * counted.sum() >= power.sum():
                tallies[_DOUBTED] = (records["apart"][:, worst], counted)
                tallies["worst_column"] = (worst * counted, counted)
        if "relative" in records and records["relative"].sum() > power.sum():
            power = records["relative"]
            tallies["relative_error"] = (power, counted)
        return {**tallies, "loss": (LOSS_PER_ERROR * power, counted)}

    def _worst_column(self, records: Mapping[str, Array], chance: float) -> tuple[int, Array]:
        """Return the worst column after allowing for chance, and what is left of its error."""
        totals = records["apart"].sum(0)
        suspects = np.argsort(-totals, kind="stable")[:_SUSPECTS]
        samples = records["counted"].sum()
        columns = [self._columns[index] for index in suspects]
        allowances = [split.allowance(column, samples, chance) for split, column in columns]
        place = np.argmax(totals[suspects] / allowances)
        return suspects[place], records["apart"][:, suspects[place]] / allowances[place]

    def derive(self, means: dict[str, Array]) -> dict[str, Array]:
        roots = {name: np.sqrt(power) for name, power in means.items() if name.endswith("error")}
        sqnr = -10 * np.log10(np.maximum(means["error"], 10 ** (-EXACT_DB / 10)))
        return {**means, **roots, "sqnr_db": sqnr}

    def describe(self, figures: Mapping[str, Figure]) -> str:
        text = f"the error is {figures['error']:.1%} of what varies"
        if "relative_error" in figures:
            return f"{text}, and a pixel is off by {figures['relative_error']:.1%} of its own value"
        if "worst_column" not in figures:
            return text
        split, column = self._columns[round(figures["worst_column"].value)]
        error = figures.get(_DOUBTED) or figures["column_error"]
        return f"{text}, and {error:.1%} in {split.name(column)}"

    def decide(self, figures: Mapping[str, Figure]) -> Word:
        word = super().decide(figures)
        return "unverified" if word == "accurate" and _DOUBTED in figures else word

    def is_ruined(self, figures: Mapping[str, Figure]) -> bool:
        is_sure = figures["loss"].value >= LOSS_PER_ERROR * _SURELY_RUINED**2
        return is_sure and figures.get("column_error", figures["error"]).value >= _RUINED


class UnlikelyNumbers(Numbers):
    """Values that look like scores or embeddings, and are numbers only by a rare chance.

    Such values bear noise of a third of their size, so noise cannot count here. What counts is harm
    that rounding does not do to a sound model: ruin, a gain, or one offset in all samples.
    """

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        values = without_fills(output.values())[0]
        self._mean = values.mean(dtype=np.float64)
        self._deviation = values.std(dtype=np.float64)

    def measure(self, pair: Pair) -> Measurements:
        want, got = without_fills(pair.want, pair.got)
        error = got - want
        deviation = want - self._mean
        # Each sample's own offset is no gain, and changes no class.
        if deviation[0].size > 1:
            deviation -= deviation.mean(tuple(range(1, want.ndim)), keepdims=True)
        gain = pair.total(deviation * error), pair.total(deviation**2)
        shift, count = pair.mean(error)
        return {**super().measure(pair), "gain": gain, "offset": (shift, count * self._deviation)}

    def _distortion(self, figures: Mapping[str, Figure]) -> str:
        """Return in words the gain or the offset that is surely too large, or nothing."""
        limit = _MOST_GAIN_OF_SCORES * max(self.tolerance, TOLERANCE)
        for name, change in (("gain", "changed in size"), ("offset", "all moved")):
            figure = figures.get(name, Figure(0, 0, 0))
            if max(figure.low, -figure.high) > limit:
                return f"the values have {change} by {figure.value:+.1%}"
        return ""

    def describe(self, figures: Mapping[str, Figure]) -> str:
        distortion = "" if self.is_ruined(figures) else self._distortion(figures)
        return distortion or super().describe(figures)

    def decide(self, figures: Mapping[str, Figure]) -> Word:
        return "inaccurate" if self.is_ruined(figures) or self._distortion(figures) else "accurate"


def _nearest_distance(output: Output) -> float | None:
    """Return the least value of an output that may be a depth map, or None for any other.

    Such a map gives each pixel of a colour picture one number, well above zero. Its far pixels are
    most of what varies, and would hide the ruin of the near ones.
    """
    sides = [size for size in output.shape[1:] if size != 1]
    is_map = len(sides) == 2 and min(sides) >= _SHORTEST_SIDE_OF_A_MAP
    if not (is_map and output.is_float and 3 in output.picture_channels):
        return None
    values = output.values()
    nearest = float(values.min())
    farthest = float(values.max())
    # Values up to 1 are more likely a matte or a drawing, whose dark pixels need no precision.
    return nearest if 1 < farthest <= nearest * _WIDEST_SPAN_OF_DISTANCES else None


def _relative(noise: Array, signal: Array) -> Array:
    """Return the ratio. Against no signal at all, any noise is as large as the signal."""
    ratio: Array = np.divide(noise, signal, out=np.sign(noise), where=signal > 0)
    return ratio


class State(OutputRule):
    """State that only the model reads. It is judged by its effect on the other outputs."""

    kind = "state"

    @property
    def task(self) -> str:
        return "state that only the model reads"

    def measure(self, pair: Pair) -> Measurements:
        return {"loss": (np.zeros(pair.samples), np.ones(pair.samples))}

    def describe(self, figures: Mapping[str, Figure]) -> str:
        return "only its effect on the other outputs counts"
