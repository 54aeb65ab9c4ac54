"""Scores that are nearly always close to zero. The few high ones are the result."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from nc_onnx.graph.values import direct_source, is_op
from nc_onnx.measure.figures import Figure, Word
from nc_onnx.measure.origins import origins_of
from nc_onnx.measure.rules.base import Measurements, Output, OutputRule, Pair, Tally
from nc_onnx.measure.rules.by_class import marked
from nc_onnx.numerics.grid import Array

#: A score from CONFIDENT up is a finding, and holds if it moves by no more than SLACK.
CONFIDENT = 0.3
SLACK = 0.1
_QUIET = 0.05
_QUIET_SHARE = 0.9
# Each sample's signal is at least this, so that an empty background is not magnified.
_LEAST_SIGNAL = 0.01


def is_unit(values: Array) -> bool:
    """Return whether all values lie from 0 to 1."""
    return bool(values.size and values.min() >= 0 and values.max() <= 1)


def is_quiet(values: Array) -> bool:
    """Return whether the values are scores, and nearly all of them are close to zero."""
    return is_unit(values) and bool(np.mean(values < _QUIET) >= _QUIET_SHARE)


def is_rare(output: Output, values: Array) -> bool:
    """Return whether these values of the output are scores of which only a few are high."""
    is_score = "Sigmoid" in output.origins or values.max(initial=0) >= CONFIDENT
    return output.is_float and is_score and is_quiet(values)


def highest_of(output: Output) -> frozenset[str]:
    """Return the origins of the values of which the output holds the highest, if it does."""
    node = direct_source(output.value).producer()
    source = node.inputs[0] if node and is_op(node, "TopK", "ReduceMax") else None
    return frozenset() if source is None else origins_of(source)


def is_confidence(output: Output) -> bool:
    """Return whether the output holds the highest of a classifier's probabilities."""
    if not output.is_float or output.ndim > 2:
        return False
    return highest_of(output) in ({"Softmax"}, {"Sigmoid"}) and is_unit(output.values())


def score_noise(pair: Pair, want: Array, got: Array) -> Tally:
    """Return the tally of the noise in scores, against their power.

    It is pooled over samples, since a quiet one holds no result. High scores dominate both sums.
    Scores over 0.5 get no more room than that one, so ACCURATE_LOSS allows at most half the slack.
    """
    power = np.square(want)
    noise = np.square(want - got) * np.maximum(1, 4 * power)
    return pair.total(noise), pair.total(power) + _LEAST_SIGNAL


class Scores(OutputRule):
    """Scores of rare events. One that is high in either model must be as high in the other."""

    kind = "scores"
    counts = f"scores from {CONFIDENT} up stay within {SLACK} for"
    needs_whole_ranges = True
    #: The score from which something counts as found.
    confident = CONFIDENT

    @property
    def task(self) -> str:
        return (
            "a classifier's confidence" if is_confidence(self.output) else "scores of rare events"
        )

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        return output.is_float and (is_rare(output, output.values()) or is_confidence(output))

    def measure(self, pair: Pair) -> Measurements:
        want = pair.want.astype(np.float32)
        got = pair.got.astype(np.float32)
        weights = marked(want >= CONFIDENT, got >= CONFIDENT, np.array(False))
        held = pair.mean(np.abs(want - got) <= SLACK, weights)
        return {"loss": score_noise(pair, want, got), "agreement": held}

    def describe(self, figures: Mapping[str, Figure]) -> str:
        if "agreement" in figures:
            return super().describe(figures)
        return f"no sample gives a score of {self.confident} or more"

    def decide(self, figures: Mapping[str, Figure]) -> Word:
        if "agreement" not in figures:
            return "unverified"
        word = super().decide(figures)
        loss = figures["loss"]
        # Findings are rare, so counts are often too few. Scores that hardly move settle it.
        if self.is_slight(loss) and word != "accurate":
            return "accurate" if figures["agreement"].value >= 1 - self.tolerance else "unverified"
        is_far = loss.value > self.loss_limit * self.loss_factor
        return "unverified" if word == "accurate" and is_far else word


class Mask(Scores):
    """A map of scores. Its edges are steep, so it is judged by the pixels that it marks."""

    kind = "mask"
    counts = "the marked pixels agree for"

    @property
    def task(self) -> str:
        return "a mask"

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        return output.ndim >= 4 and super().recognizes(output)

    def measure(self, pair: Pair) -> Measurements:
        want = pair.want.astype(np.float32)
        got = pair.got.astype(np.float32)
        noise = pair.total(np.square(want - got)), pair.total(np.square(want)) + _LEAST_SIGNAL
        marks = want >= CONFIDENT, got >= CONFIDENT
        held = pair.mean(marks[0] == marks[1], marked(*marks, np.array(False)))
        return {"loss": noise, "agreement": held}
