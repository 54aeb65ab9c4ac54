"""The base class of the rules that judge outputs, and what a rule is given."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir

from nc_onnx.interface.signature import Signature
from nc_onnx.measure.figures import Figure, Word
from nc_onnx.numerics.grid import Array

#: One figure, sample by sample: each sample's sum, and what that sum is divided by.
Tally = tuple[Array, Array]
#: What a rule finds in one batch: tallies, and arrays with a row for each sample for its `across`.
Measurements = Mapping[str, Tally | Array]

#: The share of answers that may change, or the relative error of numbers, unless the user says.
TOLERANCE = 0.05
#: Answers change in proportion to the noise's size, and a loss is its power. So a loss is about
#: this many times the square of the share of answers that change.
LOSS_PER_CHANGE = 25.0
#: The loss that a search aims for at the default tolerance: 18 dB. About one answer in forty then
#: changes, which leaves room for the chance in a count.
MAX_LOSS = 10 ** (-18.0 / 10)
#: Up to this loss a model is comfortably accurate at the default tolerance: classifiers and
#: detectors keep 98% to 99.5% of the float model's answers, and numbers are off by 3%.
ACCURATE_LOSS = 0.01

#: The figure for the agreement on all classes but one that nearly every sample has.
RARE_AGREEMENT = "rare_agreement"
#: The figure that numbers a class which the quantized model has all but stopped giving.
LOST_CLASS = "lost_class"

# In tolerances: an accurate model's share of changed answers is surely under the first, and an
# inaccurate one's surely over the second.
_SURELY_UNDER = 2.0
_SURELY_OVER = 0.4
# How far the share that a loss predicts may be off, as a factor.
_PREDICTION_SLACK = 1.5
# A count whose interval is wider than this cannot overrule the loss.
_WIDEST_PRECISE = 0.3
# Rare answers lie near the border, so more of them change. In tolerances: they are lost if surely
# more than the first change, and in doubt if more than the second seem to.
_RARE_LOST = 4.0
_RARE_DOUBTED = 10.0


def samples_in(feed: Mapping[str, Any], signature: Signature) -> int:
    """Return how many samples a batch holds."""
    lead = signature.lead
    shape = getattr(feed.get(lead.name), "shape", ()) if lead else ()
    return max(1, shape[lead.batch_axis]) if lead and len(shape) > 1 else 1


@dataclass(frozen=True)
class Output:
    """An output of the float model, or a part of one, and how it is to be read."""

    value: ir.Value
    #: The types of the last operators before it that do more than move, scale or shift values.
    origins: frozenset[str]
    #: What the float model gave for a few batches, and those batches.
    examples: list[Array]
    feeds: list[Mapping[str, Any]]
    signature: Signature
    #: The share of its answers that may change, or the relative error of its numbers.
    tolerance: float = TOLERANCE
    #: The kind that the user or the model's makers gave it, if any.
    kind: str | None = None
    #: The axis of its classes, labels or columns, where that is known or assumed.
    axis: int | None = None
    #: How its tokens' vectors become one, where that is known or assumed.
    pooling: str | None = None
    #: Whether it lists items that the graph picked by their scores.
    is_selected: bool = False
    #: Where the model has the samples, or None if it squeezes them away. Rules get them on axis 0.
    batch_axis: int | None = 0

    def model_axis(self, axis: int) -> int:
        """Return the number that the user knows an axis by, in the tensor as the model gives it."""
        place = axis % self.ndim
        return place - 1 if self.batch_axis is None or place <= self.batch_axis else axis

    @property
    def is_float(self) -> bool:
        return self.examples[0].dtype.kind == "f"

    @property
    def ndim(self) -> int:
        return self.examples[0].ndim

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the first example."""
        return self.examples[0].shape

    @property
    def picture_channels(self) -> tuple[int, ...]:
        """The two sizes that may be the channels of the model's input, if it has four axes."""
        lead = self.signature.lead
        shape = np.shape(self.feeds[0].get(lead.name, ()) if lead else ())
        return (shape[1], shape[3]) if len(shape) == 4 else ()

    def is_fixed(self, axis: int) -> bool:
        """Return whether the axis has the same size in all examples."""
        return all(example.shape[axis] == self.shape[axis] for example in self.examples)

    def values(self) -> Array:
        """Return all the examples' values as one vector."""
        return np.concatenate([example.reshape(-1) for example in self.examples])

    def rows(self, axis: int = -1) -> Array:
        """Return the examples as a matrix with `axis` along its rows, leaving other widths out."""
        width = self.shape[axis]
        return np.concatenate([rows_of(e, axis) for e in self.examples if e.shape[axis] == width])


def rows_of(tensor: Array, axis: int) -> Array:
    """Return the tensor as a matrix with `axis` along its rows."""
    return np.moveaxis(tensor, axis, -1).reshape(-1, max(1, tensor.shape[axis]))


def some_rows(rows: Array, count: int) -> Array:
    """Return at most `count` rows, always the same ones. A stride could miss a picture's middle."""
    if len(rows) <= count:
        return rows
    chosen: Array = rows[np.sort(np.random.default_rng(0).choice(len(rows), count, replace=False))]
    return chosen


class Claim(NamedTuple):
    """Outputs that one rule judges together, such as a detector's boxes and their scores."""

    outputs: Sequence[Output]
    #: From one batch of those outputs, in that order, to the one array that the rule measures. It
    #: returns None if they do not fit together.
    join: Callable[[Sequence[Array]], Array | None]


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
        """Return each sample's sum of `values`, which hold equally many for each entry."""
        sums = values.reshape(len(self.owners), -1).sum(1, dtype=np.float64)
        return np.bincount(self.owners, sums, self.samples)

    def mean(self, values: Array, weights: Array | None = None) -> Tally:
        """Return the tally of a figure that is the mean of `values`, by `weights` if given."""
        if weights is None:
            return self.total(values), self.total(np.ones(values.shape, bool))
        return self.total(values * weights), self.total(weights)

    def owners_of(self, rows: Array) -> Array:
        """Return the sample of each row, where every entry has become equally many rows."""
        return np.repeat(self.owners, len(rows) // len(self.owners))

    def column_totals(self, rows: Array) -> Array:
        """Return each sample's sum of its rows, as [samples, columns]."""
        present, starts = np.unique(self.owners_of(rows), return_index=True)
        totals = np.zeros((self.samples, rows.shape[1]))
        totals[present] = np.add.reduceat(rows, starts, dtype=np.float64)
        return totals


class OutputRule:
    """Judges one kind of output. Only `measure` has to be written."""

    kind: ClassVar[str]
    #: What the figure "agreement" counts: the words before it in the verdict's reason.
    counts: str = "the output agrees on"
    #: The loss at which a model reaches the default tolerance. It goes with the square of the
    #: tolerance, and decides the verdict where no agreement is counted.
    loss_limit: ClassVar[float] = LOSS_PER_CHANGE * TOLERANCE**2
    #: How many tolerances of its answers may change.
    leeway: ClassVar[float] = 1
    #: How many times the usual share of answers a loss changes, if it predicts that at all. The
    #: prediction narrows what a count on few samples leaves open.
    predicts: ClassVar[float] = 0
    #: Whether the rule aligns the two models' outputs itself. It then gets them as they are: with
    #: their padding, and even if their shapes differ.
    aligns: ClassVar[bool] = False
    #: Whether what decides the task is too rare for samples to show that clipping spares it.
    needs_whole_ranges: ClassVar[bool] = False
    #: What may follow a colon where the kind is stated: "axis", "pooling" or nothing.
    option: ClassVar[str | None] = None

    def __init__(self, output: Output) -> None:
        self.output = output

    @property
    def task(self) -> str:
        """What the output is taken for, in words that follow "as"."""
        return self.kind

    @property
    def tolerance(self) -> float:
        return self.output.tolerance

    @property
    def loss_factor(self) -> float:
        """How many times more loss the tolerance allows than the default one does."""
        return (self.tolerance / TOLERANCE) ** 2

    @property
    def keeps_padding(self) -> bool:
        """Whether `measure` gets the positions that an attention mask rules out."""
        return self.aligns

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        """Return whether the output is of this kind, when nobody says so."""
        return False

    @classmethod
    def claim(cls, outputs: Sequence[Output]) -> Claim | None:
        """Return some outputs that this rule judges together. It is asked again about the rest."""
        return None

    @classmethod
    def layouts(cls, output: Output) -> list[Output]:
        """Return the output once for each axis or pooling that it may have, the likeliest first."""
        return [output]

    def measure(self, pair: Pair) -> Measurements:
        """Return one batch's figures by name, each as a tally such as `pair.mean` gives.

        "loss" is needed, here or from `across`. "agreement" is a count of the answers that held.
        A plain array with a row for each sample is no figure, and is kept for `across`.
        """
        raise NotImplementedError

    def across(self, records: Mapping[str, Array]) -> dict[str, Tally]:
        """Return the tallies that take all samples at once, such as neighbours among them.

        Args:
            records: The plain arrays that `measure` gave, joined over all batches. A sample that
                gave none has zeros.
        """
        return {}

    def derive(self, means: dict[str, Array]) -> dict[str, Array]:
        """Return the figures to report, given the ratios of the tallies."""
        return means

    def describe(self, figures: Mapping[str, Figure]) -> str:
        """Return the task's figure in words."""
        if (agreement := figures.get("agreement")) is None:
            return f"the loss is {figures['loss']:.2g}"
        text = f"{self.counts} {agreement:.1%}"
        if LOST_CLASS in figures:
            return f"{text}, and class {self.class_name(round(figures[LOST_CLASS].value))} is lost"
        if self._rare_word(figures) != "accurate":
            return f"{text}, and for {figures[RARE_AGREEMENT]:.1%} outside the usual class"
        if self.rests_on_prediction(figures):
            text += f" and the noise predicts {complement(self.predicted(figures['loss'])):.1%}"
        return text

    def class_name(self, index: int) -> str:
        return str(index)

    def decide(self, figures: Mapping[str, Figure]) -> Word:
        """Return the verdict that the figures come to."""
        loss = figures["loss"]
        if "agreement" not in figures:
            limit = self.loss_limit * self.loss_factor
            return word_for(loss, limit, limit / 4, limit * 2)
        if LOST_CLASS in figures:
            return "inaccurate"
        change = complement(figures["agreement"])
        if self.predicts:
            change = self._narrowed(change, self.predicted(loss))
        word = self._word(change)
        rare = self._rare_word(figures)
        if word == "accurate" or rare == "inaccurate":
            word = rare
        # The answers held, but the values behind them are not the float model's.
        is_far = loss.value > max(1, self.loss_factor)
        return "unverified" if word == "accurate" and is_far else word

    def is_ruined(self, figures: Mapping[str, Figure]) -> bool:
        """Return whether the harm is so gross that no less likely reading can excuse it."""
        return False

    def predicted(self, loss: Figure) -> Figure:
        """Return the share of answers that this loss changes."""
        ends = (loss.value, 1), (loss.low, 1 / _PREDICTION_SLACK), (loss.high, _PREDICTION_SLACK)
        shares = (self.predicts * slack * math.sqrt(x / LOSS_PER_CHANGE) for x, slack in ends)
        return Figure(*(min(1.0, share) for share in shares))

    def rests_on_prediction(self, figures: Mapping[str, Figure]) -> bool:
        """Return whether the count alone would have come to another verdict."""
        by_count = self._word(complement(figures["agreement"]))
        return bool(self.predicts) and by_count != self.decide(figures)

    def is_slight(self, loss: Figure) -> bool:
        """Return whether the loss is surely one at which a model is comfortably accurate."""
        return loss.high <= ACCURATE_LOSS * self.loss_factor

    def _word(self, change: Figure) -> Word:
        limits = (self.leeway, _SURELY_OVER, _SURELY_UNDER)
        return word_for(change, *(self.tolerance * limit for limit in limits))

    def _rare_word(self, figures: Mapping[str, Figure]) -> Word:
        if RARE_AGREEMENT not in figures:
            return "accurate"
        change = complement(figures[RARE_AGREEMENT])
        if change.low > min(_RARE_LOST * self.tolerance, 0.5):
            return "inaccurate"
        is_excused = self.predicts and self.is_slight(figures["loss"])
        is_doubted = change.value > min(_RARE_DOUBTED * self.tolerance, 0.5)
        return "unverified" if is_doubted and not is_excused else "accurate"

    def _narrowed(self, counted: Figure, predicted: Figure) -> Figure:
        """Return the share that both the count and the loss allow. A precise count prevails."""
        is_surely_small = counted.high <= _SURELY_UNDER * self.tolerance
        is_small = counted.value <= _SURELY_OVER * self.tolerance and is_surely_small
        if is_small or counted.low > 0.5:
            return counted  # It leaves nothing open.
        low = max(counted.low, predicted.low)
        high = min(counted.high, predicted.high)
        if low > high:
            if counted.high - counted.low < _WIDEST_PRECISE:
                return counted
            low = min(counted.low, predicted.low)
            high = max(counted.high, predicted.high)
        return Figure(min(max((counted.value + predicted.value) / 2, low), high), low, high)


def word_for(harm: Figure, line: float, surely_over: float, surely_under: float) -> Word:
    """Return the verdict on a measured harm.

    Args:
        harm: The harm and its interval.
        line: The harm that divides accurate from inaccurate.
        surely_over: A model is inaccurate only if the interval lies above this.
        surely_under: A model is accurate only if the interval lies below this.
    """
    if harm.value > line:
        return "inaccurate" if harm.low >= surely_over else "unverified"
    return "accurate" if harm.high <= surely_under else "unverified"


def complement(share: Figure) -> Figure:
    """Return the share that is left, with its interval."""
    return Figure(1 - share.value, 1 - share.high, 1 - share.low)
