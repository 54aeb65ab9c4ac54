"""What the measurements of a model come to: one loss to steer by, and one word."""

from __future__ import annotations

import shlex
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from nc_onnx.graph.values import name_of
from nc_onnx.measure.doubts import GRAVITY, Doubt, conclude
from nc_onnx.measure.figures import Check, Finding, OutputReport
from nc_onnx.measure.outputs import Pooled, output_report, total_closeness
from nc_onnx.measure.rules.base import ACCURATE_LOSS, TOLERANCE
from nc_onnx.measure.rules.numbers import INACCURATE_DB
from nc_onnx.measure.tally import Measured
from nc_onnx.numerics.grid import Array

__all__ = ["ACCURATE_LOSS", "FEWEST_SAMPLES", "MeasuredPart", "Verdict"]

#: Resampling fewer samples than this understates how much others would differ.
FEWEST_SAMPLES = 8


@dataclass(frozen=True)
class MeasuredPart:
    """One part of the outputs, measured in each of its readings, the likeliest first."""

    label: str
    readings: Sequence[Measured]

    @property
    def loss(self) -> float:
        return max(reading.loss for reading in self.readings)

    @property
    def is_finite(self) -> bool:
        return all(reading.is_finite for reading in self.readings)

    def weighted(self, share: float) -> MeasuredPart:
        """Return the same measurements, with only this share of the loss to steer by."""
        readings = [
            replace(each, reading=replace(each.reading, weight=share * each.reading.weight))
            for each in self.readings
        ]
        return replace(self, readings=readings)

    def only(self, batches: Sequence[int]) -> MeasuredPart:
        """Return the measurements of these batches alone."""
        return replace(self, readings=[reading.only(batches) for reading in self.readings])

    @cached_property
    def _findings(self) -> list[Finding]:
        return [reading.finding(self.label) for reading in self.readings]

    @property
    def may_pass(self) -> bool:
        """Whether it is accurate, or only lacks samples, in a reading that the user could state."""
        for measured, found in zip(self.readings, self._findings, strict=True):
            loss = found.figures.get("loss")
            is_slight = loss is not None and measured.reading.rule.is_slight(loss)
            is_open = found.verdict == "unverified" and is_slight
            if (found.verdict == "accurate" or is_open) and not measured.reading.only_objects:
                return True
        return False

    def finding(self) -> Finding:
        """Return the readings' common finding. If they disagree, it is unverified and says why."""
        findings = self._findings
        likeliest = findings[0]
        differing = [
            number
            for number, (measured, each) in enumerate(zip(self.readings, findings, strict=True))
            if each.verdict != likeliest.verdict
            if likeliest.verdict == "accurate" or not measured.reading.only_objects
        ]
        if not differing or self.readings[0].is_ruined(likeliest):
            return likeliest
        distances = [abs(GRAVITY[each.verdict] - GRAVITY[likeliest.verdict]) for each in findings]
        other = max(differing, key=distances.__getitem__)
        name = name_of(self.readings[0].reading.rule.output.value)
        order = (0, other, *range(len(findings)))
        kinds = dict.fromkeys(self.readings[number].reading.statement for number in order)
        flags = " or ".join(f"--output-kind {shlex.quote(f'{name}={kind}')}" for kind in kinds)
        doubt = (
            f"while that would be {likeliest.verdict}, it is {findings[other].verdict} as "
            f"{findings[other].task}, where {findings[other].summary}. Say which it is, with "
            f"{flags} (output_kinds in Python)"
        )
        return replace(likeliest, verdict="unverified", doubt=doubt)


@dataclass(frozen=True)
class Verdict:
    """How close a model is. Only `loss` is cheap: the rest is worked out when asked for."""

    parts: Sequence[MeasuredPart]
    #: By batch: how many of its samples have a result, and each output's plain sums.
    sizes: Mapping[int, int]
    pooled: Mapping[int, Mapping[str, Pooled]]
    #: The outputs that only the model reads, and those whose length depends on the data.
    caches: Container[str] = ()
    variable: Container[str] = ()
    tolerance: float = TOLERANCE
    #: Whether the float model gives the same for every sample.
    is_constant: bool = False

    @property
    def loss(self) -> float:
        """The loss of the worst part. It follows the noise's power, on one scale for all kinds."""
        return max((part.loss for part in self.parts), default=0.0)

    @cached_property
    def loss_draws(self) -> Array:
        """The loss under many random weightings of the samples.

        Verdicts on the same samples get the same weightings, so their draws compare in pairs.
        """
        draws = (reading.loss_draws for part in self.parts for reading in part.readings)
        return reduce(np.maximum, draws, np.zeros(1))

    @property
    def may_pass(self) -> bool:
        """Whether stating the kinds of the outputs could make the model accurate."""
        return all(part.may_pass for part in self.parts)

    def only(self, batches: Sequence[int]) -> Verdict:
        """Return the verdict on these batches alone."""
        return replace(
            self,
            parts=[part.only(batches) for part in self.parts],
            sizes={number: self.sizes[number] for number in batches},
            pooled={number: self.pooled[number] for number in batches},
        )

    def _sums(self) -> dict[str, list[Pooled]]:
        batches = list(self.pooled.values())
        return {name: [batch[name] for batch in batches] for name in batches[0]}

    @cached_property
    def outputs(self) -> list[OutputReport]:
        return [
            replace(output_report(name, sums, name in self.variable), is_cache=name in self.caches)
            for name, sums in self._sums().items()
        ]

    @property
    def is_steady(self) -> bool:
        """Whether other samples would give about the same `outputs`."""
        return all(total_closeness(sums).is_steady for sums in self._sums().values())

    @cached_property
    def findings(self) -> list[Finding]:
        """Each part's finding, the gravest first."""
        ranked = sorted(self.parts, key=lambda part: -part.loss)
        return sorted((part.finding() for part in ranked), key=lambda f: -GRAVITY[f.verdict])

    def doubts(self) -> Iterator[Doubt]:
        """Yield the reasons why agreement on these outputs could hide a ruined model."""
        totals = [total_closeness(sums) for sums in self._sums().values()]
        if all(each.floats and not each.signal for each in totals):
            yield Doubt("the float model gives only zeros")
        if self.is_constant:
            yield Doubt("the float model gives the same for all of them: give samples that differ")
        for output in self.outputs if self.loss == 0 else ():
            if output.is_cache and output.sqnr_db is not None and output.sqnr_db < INACCURATE_DB:
                yield Doubt(
                    f"the state {output.name!r} is at {output.sqnr_db:.1f} dB and no other output "
                    "shows it: state its kind to have it verified"
                )

    def check(self, group: str = "all", numbers: Sequence[int] | None = None) -> Check:
        """Return the verdict on these samples alone, with its reason.

        Args:
            group: What the samples have in common, such as "held out".
            numbers: The place of each of the judge's batches in the user's data.
        """
        count = sum(self.sizes.values())
        if not self.findings:
            return Check(group, count, "unverified", "the outputs hold nothing to compare", [])
        first = self.findings[0]
        reason = (
            f"as {first.task} ({first.basis}) at a tolerance of {100 * self.tolerance:g}%, "
            f"{first.summary} in output {first.output!r}"
        )
        word = first.verdict
        doubts = [Doubt(f"it takes {FEWEST_SAMPLES} samples to tell")] * (count < FEWEST_SAMPLES)
        loss = first.figures.get("loss")
        if first.doubt:
            word = "accurate"  # The doubt is all that stands against it.
            doubts.insert(0, Doubt(first.doubt))
        elif word == "unverified" and loss is not None and loss.low < loss.high:
            reason += ", which does not settle it"
        word, reason = conclude([(word, reason)], [*doubts, *self.doubts()])
        placed = [
            replace(each, worst_batch=numbers[each.worst_batch]) if numbers else each
            for each in self.findings
        ]
        return Check(group, count, word, reason, placed, self.tolerance)
