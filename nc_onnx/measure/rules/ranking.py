"""Scores that only serve to put items in order, as a reranker's or a recommender's do."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from nc_onnx.measure.rules.base import (
    LOSS_PER_CHANGE,
    Measurements,
    Output,
    OutputRule,
    Pair,
    Tally,
    samples_in,
    some_rows,
)
from nc_onnx.numerics.grid import Array

# Each item is compared with at most this many others, so that time grows in proportion.
_MOST_RIVALS = 256
# In tolerances of the scores' spread: two scores closer than this are a near tie.
_NEAR_TIE = 0.5
# Normal noise of a share s of the scores' deviation turns s / pi of the pairs around.
_LOSS_PER_NOISE = LOSS_PER_CHANGE / math.pi**2
_QUARTILES_PER_DEVIATION = 1.349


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
        sums = np.zeros((4, pair.samples))
        for sample in np.unique(owners):
            sums[:, sample] = self._compare(want[owners == sample], got[owners == sample]).sum(1)
        return {"agreement": (sums[0], sums[1]), "loss": (sums[2], sums[3])}

    def across(self, records: Mapping[str, Array]) -> dict[str, Tally]:
        is_counted = records["counted"] > 0
        sums = np.zeros((4, len(is_counted)))
        if is_counted.any():
            sums[:, is_counted] = self._compare(*(records[k][is_counted] for k in ("want", "got")))
        return {"agreement": (sums[0], sums[1]), "loss": (sums[2], sums[3])}

    def _compare(self, want: Array, got: Array) -> Array:
        """Return for each item: the shares of its pairs that hold and count, its loss, and 1."""
        rivals = some_rows(np.arange(len(want)), _MOST_RIVALS)
        gaps = want[:, None] - want[rivals]
        counts = np.abs(gaps) > _NEAR_TIE * self.tolerance * self._spread
        holds = counts & (gaps * (got[:, None] - got[rivals]) > 0)
        # A shift of all scores changes no order, and few rivals lie near a score that is far out.
        noise = np.square(got - want - np.median(got - want))
        room = np.maximum(self._spread**2, np.square(want - np.median(want)) / 2)
        loss = _LOSS_PER_NOISE * noise / room
        return np.array([holds.mean(1), counts.mean(1), loss, np.ones(len(want))])
