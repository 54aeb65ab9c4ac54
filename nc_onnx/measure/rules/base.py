"""What a rule for one kind of output is given, and what it answers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from nc_onnx.interface.signature import Signature
from nc_onnx.measure.figures import Figure, Word
from nc_onnx.numerics.grid import Array

#: Each sample's sum, and what that sum is divided by.
Tally = tuple[Array, Array]

#: The share of answers that may change, or the relative error of numbers, unless the user says.
TOLERANCE = 0.05
#: The loss that a search aims for at that tolerance: 18 dB. About one answer in forty then changes,
#: which leaves room for the chance in a count.
MAX_LOSS = 10 ** (-18.0 / 10)
#: Answers change in proportion to the noise's size, and a loss is its power. So every rule's loss
#: is about this many times the square of the share of answers that change.
LOSS_PER_CHANGE = 25.0
#: Up to this loss a model is comfortably accurate: classifiers and detectors then keep 98% to 99.5%
#: of the float model's answers. For plain numbers it is 20 dB.
ACCURATE_LOSS = 0.01
#: The share of changed answers that divides accurate from inaccurate.
LINE = 0.055
# An accurate model is surely under the first share, and an inaccurate one surely over the second.
_SURELY_UNDER = 0.10
_SURELY_OVER = 0.02
# How far the share that a loss predicts may be off, as a factor.
_PREDICTION_SLACK = 1.5
# A count whose interval is wider than this cannot overrule the loss.
_WIDEST_PRECISE = 0.3
#: The agreement on all classes but one that nearly every sample has.
RARE_AGREEMENT = "rare_agreement"
# Rare answers lie near the border, so more of them change. Under the first share they are in
# doubt, and surely under the second they are lost.
_RARE_DOUBTED = 0.5
_RARE_LOST = 0.8


@dataclass(frozen=True)
class Output:
    """An output of the float model, or a part of one."""

    value: ir.Value
    #: The types of the last operators before it that do more than move, scale or shift values.
    origins: frozenset[str]
    #: What the float model gave for a few batches, and those batches.
    examples: list[Array]
    feeds: list[Mapping[str, Any]]
    signature: Signature
    #: Whether the user said what kind it is.
    is_stated: bool = False

    @property
    def is_float(self) -> bool:
        return self.examples[0].dtype.kind == "f"

    @property
    def ndim(self) -> int:
        return self.examples[0].ndim

    def values(self) -> Array:
        return np.concatenate([example.reshape(-1) for example in self.examples])

    def rows(self, axis: int = -1) -> Array:
        """The examples as a matrix with `axis` along its rows. Other widths are left out."""
        width = self.examples[0].shape[axis]
        return np.concatenate([rows_of(e, axis) for e in self.examples if e.shape[axis] == width])


def rows_of(tensor: Array, axis: int) -> Array:
    return np.moveaxis(tensor, axis, -1).reshape(-1, max(1, tensor.shape[axis]))


@dataclass(frozen=True)
class Pair:
    """One batch's output from both models. Padded tokens are gone, and the rest lie on axis 0."""

    want: Array
    got: Array
    #: The sample that each entry along axis 0 belongs to.
    owners: Array
    samples: int
    feed: Mapping[str, Any]
    #: Which [sample, token] positions were kept, if any were padding.
    real: Array | None = None

    def total(self, values: Array) -> Array:
        """Each sample's sum of `values`, which hold equally many for each entry, in order."""
        sums = values.reshape(len(self.owners), -1).sum(1, dtype=np.float64)
        return np.bincount(self.owners, sums, self.samples)

    def mean(self, values: Array, weights: Array | None = None) -> Tally:
        """The tally of a figure that is the mean of `values`."""
        if weights is None:
            return self.total(values), self.total(np.ones(values.shape, bool))
        return self.total(values * weights), self.total(weights)


class OutputRule:
    """Judges one kind of output. Only `measure` has to be written."""

    kind: ClassVar[str]
    #: What the figure "agreement" counts.
    counts: ClassVar[str] = "the output agrees on"
    #: The loss over which a model is inaccurate, where no agreement is counted.
    loss_limit: ClassVar[float] = LOSS_PER_CHANGE * LINE**2
    #: The share of disagreement over which it is.
    line: ClassVar[float] = LINE
    #: How many times the usual share of answers a loss changes, if it predicts that at all. The
    #: prediction narrows what a count on few samples leaves open.
    predicts: ClassVar[float] = 0
    #: Whether an output that this rule recognises may still hold parts with different units.
    is_divisible: ClassVar[bool] = False
    #: Whether what decides the task is too rare for samples to show that clipping spares it.
    needs_whole_ranges: ClassVar[bool] = False

    def __init__(self, output: Output) -> None:
        self.output = output

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        """Whether the output is of this kind, when nobody says so."""
        return False

    def measure(self, pair: Pair) -> dict[str, Tally]:
        """Figures by name. "loss" is needed; "agreement" is a count of answers that held."""
        raise NotImplementedError

    def derive(self, means: dict[str, Array]) -> dict[str, Array]:
        """The figures to report, from the ratios of the tallies."""
        return means

    def describe(self, figures: Mapping[str, Figure]) -> str:
        if (agreement := figures.get("agreement")) is None:
            return f"the loss is {figures['loss']:.2g}"
        text = f"{self.counts} {agreement:.1%}"
        if self._rare_word(figures) != "accurate":
            return f"{text}, and on {figures[RARE_AGREEMENT]:.1%} outside the usual class"
        if self.predicts and self._word(_complement(agreement)) != self.decide(figures):
            text += f" and the noise predicts {_complement(self.predicted(figures['loss'])):.1%}"
        return text

    def predicted(self, loss: Figure) -> Figure:
        """The share of answers that this loss changes."""
        ends = (loss.value, 1), (loss.low, 1 / _PREDICTION_SLACK), (loss.high, _PREDICTION_SLACK)
        shares = (self.predicts * slack * math.sqrt(x / LOSS_PER_CHANGE) for x, slack in ends)
        return Figure(*(min(1.0, share) for share in shares))

    def _word(self, change: Figure) -> Word:
        return word_for(change, self.line, _SURELY_OVER, _SURELY_UNDER)

    def _rare_word(self, figures: Mapping[str, Figure]) -> Word:
        rare = figures.get(RARE_AGREEMENT)
        is_slight = figures["loss"].high <= ACCURATE_LOSS
        if rare is None:
            return "accurate"
        if rare.high < _RARE_LOST:
            return "inaccurate"
        is_doubted = rare.value < _RARE_DOUBTED and not (self.predicts and is_slight)
        return "unverified" if is_doubted else "accurate"

    def decide(self, figures: Mapping[str, Figure]) -> Word:
        loss = figures["loss"]
        if "agreement" not in figures:
            return word_for(loss, self.loss_limit, self.loss_limit / 4, self.loss_limit * 2)
        change = _complement(figures["agreement"])
        if self.predicts:
            change = _narrowed(change, self.predicted(loss))
        word = self._word(change)
        rare = self._rare_word(figures)
        if word == "accurate" or rare == "inaccurate":
            word = rare
        # The answers held, but the values behind them are not the float model's.
        return "unverified" if word == "accurate" and loss.value > 1 else word


def word_for(harm: Figure, line: float, surely_over: float, surely_under: float) -> Word:
    if harm.value > line:
        return "inaccurate" if harm.low >= surely_over else "unverified"
    return "accurate" if harm.high <= surely_under else "unverified"


def _complement(share: Figure) -> Figure:
    return Figure(1 - share.value, 1 - share.high, 1 - share.low)


def _narrowed(counted: Figure, predicted: Figure) -> Figure:
    """What both witnesses allow. Where they conflict, a precise count wins."""
    if (counted.value <= _SURELY_OVER and counted.high <= _SURELY_UNDER) or counted.low > 0.5:
        return counted  # it leaves nothing open
    low = max(counted.low, predicted.low)
    high = min(counted.high, predicted.high)
    if low > high:
        if counted.high - counted.low < _WIDEST_PRECISE:
            return counted
        low = min(counted.low, predicted.low)
        high = max(counted.high, predicted.high)
    return Figure(min(max((counted.value + predicted.value) / 2, low), high), low, high)
