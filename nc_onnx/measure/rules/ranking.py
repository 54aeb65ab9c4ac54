"""Scores that only serve to put items in order, as a reranker's or a recommender's do."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from nc_onnx.measure.doubts import GRAVITY
from nc_onnx.measure.figures import Figure, Word
from nc_onnx.measure.rules.base import (
    LOSS_PER_CHANGE,
    Measurements,
    Output,
    OutputRule,
    Pair,
    Tally,
    complement,
    samples_in,
    some_rows,
    word_for,
)
from nc_onnx.numerics.grid import Array

# Each item is compared with at most this many others, so that time grows in proportion.
_MOST_RIVALS = 256
# In tolerances of the scores' spread: two scores closer than this are a near tie.
_NEAR_TIE = 0.5
# Normal noise of a share s of the scores' deviation turns s / pi of the pairs around.
_LOSS_PER_NOISE = LOSS_PER_CHANGE / math.pi**2
_QUARTILES_PER_DEVIATION = 1.349
# Users read the top of a list, whose pairs are too few to show among all. They are counted apart.
_TOP = "top_agreement"
_TOP_ITEMS = 10
# In tolerances of a score's room for noise: a near tie at the top, where all scores lie close.
# Noise that the whole list bears seldom bridges it.
_NEAR_TIE_AT_THE_TOP = 4.0
# In tolerances: the share of the top's pairs that may change their order.
_LEEWAY_AT_THE_TOP = 2.0


def has_one_score(output: Output) -> bool:
    """Return whether the output holds a single value for each sample."""
    pairs = zip(output.examples, output.feeds, strict=True)
    return all(example.size == samples_in(feed, output.signature) for example, feed in pairs)


class Ranking(OutputRule):
    """The order among the samples if each has one score, and else the order within each sample."""

    kind = "ranking"
    counts = "pairs of items keep their order for"
    predicts = 1

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._is_among_samples = has_one_score(output)
        scores = output.values().astype(np.float64)
        if not self._is_among_samples:
            lists = (e.reshape(len(e) if e.ndim > 1 else 1, -1) for e in output.examples)
            scores = np.concatenate([(s - np.median(s, 1)[:, None]).reshape(-1) for s in lists])
        low, high = np.nanquantile(scores, [0.25, 0.75])
        spread = (high - low) / _QUARTILES_PER_DEVIATION or np.nanstd(scores)
        self._spread = float(spread) if spread > 0 else 1.0

    @property
    def task(self) -> str:
        return "scores to rank by"

    def measure(self, pair: Pair) -> Measurements:
        want = pair.want.reshape(-1).astype(np.float64)
        got = pair.got.reshape(-1).astype(np.float64)
        if self._is_among_samples and len(want) == pair.samples:
            return {"want": want, "got": got, "counted": np.ones(pair.samples)}
        owners = pair.owners_of(want)
        sums = np.zeros((6, pair.samples))
        for sample in np.unique(owners):
            sums[:, sample] = self._compare(want[owners == sample], got[owners == sample]).sum(1)
        return _tallies(sums)

    def across(self, records: Mapping[str, Array]) -> dict[str, Tally]:
        is_counted = records["counted"] > 0
        sums = np.zeros((6, len(is_counted)))
        if is_counted.any():
            sums[:, is_counted] = self._compare(*(records[k][is_counted] for k in ("want", "got")))
        return _tallies(sums)

    def _top_word(self, figures: Mapping[str, Figure]) -> Word:
        if _TOP not in figures:
            return "accurate"
        limit = _LEEWAY_AT_THE_TOP * self.tolerance
        return word_for(complement(figures[_TOP]), limit, limit, 1)

    def describe(self, figures: Mapping[str, Figure]) -> str:
        if self._top_word(figures) == "accurate":
            return super().describe(figures)
        return f"among the top {_TOP_ITEMS}, {self.counts} {figures[_TOP]:.1%}"

    def decide(self, figures: Mapping[str, Figure]) -> Word:
        return max(super().decide(figures), self._top_word(figures), key=GRAVITY.__getitem__)

    def _compare(self, want: Array, got: Array) -> Array:
        """Return each item's share of the tallies, in the order that `_tallies` takes."""
        rivals = some_rows(np.arange(len(want)), _MOST_RIVALS)
        gaps = want[:, None] - want[rivals]
        counts = np.abs(gaps) > _NEAR_TIE * self.tolerance * self._spread
        holds = counts & (gaps * (got[:, None] - got[rivals]) > 0)
        # A shift of all scores changes no order, and few rivals lie near a score that is far out.
        noise = np.square(got - want - np.median(got - want))
        room = np.maximum(self._spread**2, np.square(want - np.median(want)) / 2)
        loss = _LOSS_PER_NOISE * noise / room
        at_the_top = self._compare_tops(want, got, room)
        return np.array([holds.mean(1), counts.mean(1), loss, np.ones(len(want)), *at_the_top])

    def _compare_tops(self, want: Array, got: Array, room: Array) -> Array:
        """Return for each item how many of its pairs within either model's top hold, and count."""
        top = np.union1d(np.argsort(-want)[:_TOP_ITEMS], np.argsort(-got)[:_TOP_ITEMS])
        gaps = want[top, None] - want[top]
        ties = _NEAR_TIE_AT_THE_TOP * self.tolerance * np.sqrt((room[top, None] + room[top]) / 2)
        counts = np.abs(gaps) > ties
        holds = counts & (gaps * (got[top, None] - got[top]) > 0)
        sums = np.zeros((2, len(want)))
        sums[:, top] = holds.sum(1), counts.sum(1)
        return sums


def _tallies(sums: Array) -> dict[str, Tally]:
    return {"agreement": (sums[0], sums[1]), "loss": (sums[2], sums[3]), _TOP: (sums[4], sums[5])}
