"""One part's measurements, sample by sample, and the intervals that resampling gives them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nc_onnx.errors import ConfigError
from nc_onnx.measure.figures import Figure, Finding, Word
from nc_onnx.measure.rules.base import RARE_AGREEMENT, OutputRule, Tally
from nc_onnx.numerics.grid import Array

#: The loss of an output that is not finite, so that losses can still be sorted.
WORST_LOSS = 1e6
#: The tally of batches whose shapes differ between the models: the error in length, squared.
LENGTH_ERROR = "length_error"
#: The tally of samples on which the quantized model gives NaN or infinity.
NOT_FINITE = "not_finite"

# The worst of any other figure is its value on the sample with the highest loss.
_WORST = {"agreement": np.fmin, "kl": np.fmax, "perplexity_ratio": np.fmax}
_RESAMPLES = 1000
_MOST_GROUPS = 256
# A fifth longer or shorter.
_INACCURATE_LENGTH = 0.04


@dataclass(frozen=True)
class Measured:
    """What a rule gave for each batch."""

    label: str
    rule: OutputRule
    batches: Mapping[int, Mapping[str, Tally]]

    def only(self, numbers: Sequence[int]) -> Measured:
        kept = {number: self.batches[number] for number in numbers if number in self.batches}
        return Measured(self.label, self.rule, kept)

    @cached_property
    def _sizes(self) -> list[int]:
        return [len(next(iter(batch.values()))[0]) for batch in self.batches.values()]

    @cached_property
    def _table(self) -> dict[str, Array]:
        """For each figure that has any weight, sums and weights as [2, samples]."""
        table = {}
        for name in dict.fromkeys(name for batch in self.batches.values() for name in batch):
            pairs = zip(self.batches.values(), self._sizes, strict=True)
            columns = np.hstack([batch.get(name, np.zeros((2, size))) for batch, size in pairs])
            if columns[1].any():
                table[name] = columns.astype(np.float64)
        return table

    def _derived(self, sums: Mapping[str, Array]) -> dict[str, Array]:
        with np.errstate(all="ignore"):
            means = {name: np.atleast_1d(pair[0] / pair[1]) for name, pair in sums.items()}
            faults = [means.pop(name, 0) for name in (LENGTH_ERROR, NOT_FINITE)]
            is_empty = not means
            figures = {"loss": np.zeros(1)} if is_empty else self.rule.derive(means)
            if "loss" not in figures:
                raise ConfigError(f'The rule for {self.rule.kind!r} gave no figure named "loss".')
            loss = (
                figures["loss"] + np.nan_to_num(faults[0]) + WORST_LOSS * np.nan_to_num(faults[1])
            )
            return {**figures, "loss": np.minimum(loss, WORST_LOSS)}

    @cached_property
    def _means(self) -> dict[str, float]:
        sums = {name: columns.sum(1) for name, columns in self._table.items()}
        return {name: float(mean[0]) for name, mean in self._derived(sums).items()}

    @property
    def loss(self) -> float:
        return self._means["loss"]

    def _resampled(self) -> dict[str, Array]:
        """The Bayesian bootstrap: samples get random weights. Many samples are taken in groups."""
        random = np.random.default_rng(0)
        count = sum(self._sizes)
        starts = np.linspace(0, count, min(count, _MOST_GROUPS), endpoint=False).astype(int)
        weights = random.exponential(size=(len(starts), _RESAMPLES))
        sums = {
            name: np.einsum("tg,gr->tr", np.add.reduceat(columns, starts, 1), weights)
            for name, columns in self._table.items()
        }
        for name in filter(sums.__contains__, ("agreement", RARE_AGREEMENT)):
            # Jeffreys's prior, half a hit and half a miss: no miss in 10 is not proof of none.
            hits, misses = random.gamma(0.5, size=(2, _RESAMPLES))
            sums[name] += [hits, hits + misses]
        return self._derived(sums)

    def _fault(self, name: str) -> float:
        sums, weights = self._table[name].sum(1) if name in self._table else (0, 1)
        return float(sums / weights)

    def finding(self) -> Finding:
        if not self._table:
            return Finding(self.label, self.rule.kind, "unverified", "no sample gives a result", {})
        each = self._derived(self._table)
        draws = self._resampled()
        worst = int(np.argmax(np.nan_to_num(each["loss"], nan=-1)))
        figures = {}
        for name in sorted(self._means, key=lambda name: (name != "agreement", name == "loss")):
            value = self._means[name]
            (low, high) = np.quantile(draws[name], [0.025, 0.975]).tolist()
            if np.isfinite([value, low, high]).all():
                values = np.resize(each[name], sum(self._sizes))
                own = float(_WORST[name].reduce(values) if name in _WORST else values[worst])
                bounds = min(low, value), max(high, value)
                figures[name] = Figure(value, *bounds, own if np.isfinite(own) else None)
        batch = int(np.repeat(list(self.batches), self._sizes)[worst])
        return Finding(self.label, self.rule.kind, *self._decision(figures), figures, batch)

    def _decision(self, figures: dict[str, Figure]) -> tuple[Word, str]:
        if share := self._fault(NOT_FINITE):
            return "inaccurate", f"{share:.0%} of the samples give values that are not finite"
        if length := self._fault(LENGTH_ERROR):
            word: Word = "inaccurate" if length > _INACCURATE_LENGTH else "unverified"
            return word, f"lengths differ by {length**0.5:.0%}, so positions cannot be compared"
        if self._table.keys() <= {NOT_FINITE, LENGTH_ERROR}:
            return "unverified", "no sample gives a result"
        return self.rule.decide(figures), self.rule.describe(figures)
