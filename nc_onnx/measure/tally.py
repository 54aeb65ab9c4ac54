"""One reading's measurements, sample by sample, and the intervals that resampling gives them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nc_onnx.errors import ConfigError
from nc_onnx.measure.figures import Figure, Finding, Word
from nc_onnx.measure.readings import Reading
from nc_onnx.measure.rules.base import RARE_AGREEMENT, Measurements, Tally
from nc_onnx.numerics.grid import Array

#: The loss of an output that is not finite, so that losses can still be sorted.
WORST_LOSS = 1e6
#: The tally of batches whose shapes differ between the models: the error in length, squared.
LENGTH_ERROR = "length_error"
#: The tally of samples on which the quantized model gives NaN or infinity.
NOT_FINITE = "not_finite"

# The worst of any other figure is its value on the sample with the highest loss.
_WORST = {"agreement": np.fmin, "sqnr_db": np.fmin, "kl": np.fmax, "perplexity_ratio": np.fmax}
_RESAMPLES = 1000
_MOST_GROUPS = 256
# A fifth longer or shorter.
_INACCURATE_LENGTH = 0.04

#: For each figure, its sums and weights as [2, samples].
_Table = dict[str, Array]


def without_broken(measurements: Measurements) -> Measurements:
    """Return the measurements without the samples that gave NaN or infinity, and their tally."""
    arrays = {
        name: np.array(each, np.float64).T if _is_tally(each) else np.array(each)
        for name, each in measurements.items()
    }
    are_finite = [np.isfinite(array).all(tuple(range(1, array.ndim))) for array in arrays.values()]
    is_broken = ~np.logical_and.reduce(are_finite)
    cleaned: dict[str, Tally | Array] = {NOT_FINITE: (is_broken * 1.0, np.ones(len(is_broken)))}
    for name, array in arrays.items():
        array[is_broken] = 0
        cleaned[name] = (array[:, 0], array[:, 1]) if _is_tally(measurements[name]) else array
    return cleaned


def _is_tally(measurement: Tally | Array) -> bool:
    return not isinstance(measurement, np.ndarray)


@dataclass(frozen=True)
class Measured:
    """What one reading's rule gave for each batch, after `without_broken`."""

    reading: Reading
    batches: Mapping[int, Measurements]

    def only(self, numbers: Sequence[int]) -> Measured:
        """Return the measurements of these batches alone."""
        return replace(self, batches={n: self.batches[n] for n in numbers if n in self.batches})

    @cached_property
    def _sizes(self) -> list[int]:
        return [len(batch[NOT_FINITE][0]) for batch in self.batches.values()]

    def _joined(self, *, tallies: bool) -> dict[str, Array]:
        """Return the tallies as [2, samples], or else the records, with zeros where one lacks."""
        batches = list(self.batches.values())
        found = {k: v for batch in batches for k, v in batch.items() if _is_tally(v) == tallies}
        joined = {}
        for name, one in found.items():
            pieces = [
                batch[name]
                if name in batch
                else np.zeros((2, size) if tallies else (size, *np.shape(one)[1:]))
                for batch, size in zip(batches, self._sizes, strict=True)
            ]
            joined[name] = np.concatenate(pieces, 1 if tallies else 0)
        return joined

    @cached_property
    def _by_sample(self) -> _Table:
        """The tallies that each sample gave on its own."""
        return {name: rows for name, rows in self._joined(tallies=True).items() if rows[1].any()}

    @cached_property
    def _table(self) -> _Table:
        """All tallies that have any weight."""
        records = self._joined(tallies=False)
        with np.errstate(all="ignore"):
            across = self.reading.rule.across(records) if records else {}
        weighted = {name: np.array(tally) for name, tally in across.items() if tally[1].any()}
        return {**self._by_sample, **weighted}

    def _derived(self, sums: _Table) -> dict[str, Array]:
        rule = self.reading.rule
        with np.errstate(all="ignore"):
            means = {name: np.atleast_1d(pair[0] / pair[1]) for name, pair in sums.items()}
            length_error = np.nan_to_num(means.pop(LENGTH_ERROR, 0))
            not_finite = np.nan_to_num(means.pop(NOT_FINITE, 0))
            figures = rule.derive(means) if means else {"loss": np.zeros(1)}
            if "loss" not in figures:
                raise ConfigError(f'The rule for {rule.kind!r} gave no figure named "loss".')
            loss = figures["loss"] + length_error + WORST_LOSS * not_finite
            return {**figures, "loss": np.minimum(loss, WORST_LOSS)}

    def _means(self, table: _Table) -> dict[str, float]:
        sums = {name: columns.sum(1) for name, columns in table.items()}
        return {name: float(mean[0]) for name, mean in self._derived(sums).items()}

    @cached_property
    def loss(self) -> float:
        """The loss that a search steers by. It is asked for often, so it skips what it can."""
        if not self.reading.weight:
            return 0.0
        table = self._by_sample if "loss" in self._by_sample else self._table
        return self._means(table)["loss"] * self.reading.weight

    @property
    def loss_draws(self) -> Array:
        """The `loss` under each of the random weightings that give the intervals."""
        if not self.reading.weight or not self._table:
            return np.zeros(1)
        return self._resampled()["loss"] * self.reading.weight

    @property
    def counts_answers(self) -> bool:
        """Whether the rule counts the answers that changed, and does not only measure an error."""
        return "agreement" in self._table

    def sample_losses(self, numbers: Sequence[int]) -> Array:
        """Return the loss of each sample in these batches that has a result.

        What takes all samples at once, such as the choice of the worst column, is the same for any
        batches, so that their losses can be compared.
        """
        losses = np.resize(self._derived(self._table)["loss"], sum(self._sizes))
        is_chosen = np.repeat(np.isin(list(self.batches), numbers), self._sizes)
        chosen: Array = losses[is_chosen & np.isfinite(losses)]
        return chosen

    def _resampled(self) -> dict[str, Array]:
        """Return the figures by the Bayesian bootstrap, in which samples get random weights."""
        random = np.random.default_rng(0)
        count = sum(self._sizes)
        # Many samples are taken in groups.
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

    @property
    def is_finite(self) -> bool:
        """Whether no sample gave NaN or infinity."""
        return not any(batch[NOT_FINITE][0].any() for batch in self.batches.values())

    def _fault(self, name: str) -> float:
        sums, weights = self._table[name].sum(1) if name in self._table else (0, 1)
        return float(sums / weights)

    def finding(self, label: str) -> Finding:
        """Return what this reading finds of the part that is called `label`."""
        rule = self.reading.rule
        figures, batch = self._figures() if self._table else ({}, 0)
        word, summary = self._decision(figures)
        return Finding(
            label, rule.kind, word, summary, figures, batch, rule.task, self.reading.basis
        )

    def is_ruined(self, finding: Finding) -> bool:
        """Return whether this reading's `finding` is one that no other reading can excuse."""
        if finding.verdict != "inaccurate":
            return False
        is_faulty = bool(self._fault(NOT_FINITE) or self._fault(LENGTH_ERROR))
        return is_faulty or self.reading.rule.is_ruined(finding.figures)

    def _figures(self) -> tuple[dict[str, Figure], int]:
        """Return the figures, and the batch that holds the sample with the highest loss."""
        means = self._means(self._table)
        each = self._derived(self._table)
        draws = self._resampled()
        worst = int(np.argmax(np.nan_to_num(each["loss"], nan=-1)))
        figures = {}
        for name in sorted(means, key=lambda name: (name != "agreement", name == "loss")):
            value = means[name]
            low, high = np.quantile(draws[name], [0.025, 0.975]).tolist()
            if np.isfinite([value, low, high]).all():
                values = np.resize(each[name], sum(self._sizes))
                own = float(_WORST[name].reduce(values) if name in _WORST else values[worst])
                bounds = min(low, value), max(high, value)
                figures[name] = Figure(value, *bounds, own if np.isfinite(own) else None)
        return figures, int(np.repeat(list(self.batches), self._sizes)[worst])

    def _decision(self, figures: dict[str, Figure]) -> tuple[Word, str]:
        if share := self._fault(NOT_FINITE):
            percent = f"{share:.0%}" if share >= 0.01 else "under 1%"
            return "inaccurate", f"{percent} of the samples give values that are not finite"
        if length := self._fault(LENGTH_ERROR):
            word: Word = "inaccurate" if length > _INACCURATE_LENGTH else "unverified"
            return word, f"lengths differ by {length**0.5:.0%}, so positions cannot be compared"
        if self._table.keys() <= {NOT_FINITE, LENGTH_ERROR}:
            return "unverified", "no sample gives a result"
        return self.reading.rule.decide(figures), self.reading.rule.describe(figures)
