"""What the measurements of a model come to: one loss to steer by, and one word."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from nc_onnx.measure.doubts import GRAVITY, Doubt, conclude
from nc_onnx.measure.figures import Check, Finding, OutputReport, lowest_sqnr_db
from nc_onnx.measure.outputs import Pooled, output_report, total_closeness
from nc_onnx.measure.rules.base import ACCURATE_LOSS
from nc_onnx.measure.rules.numbers import INACCURATE_DB
from nc_onnx.measure.tally import Measured

__all__ = ["ACCURATE_LOSS", "FEWEST_SAMPLES", "Verdict"]

#: Resampling fewer samples than this understates how much others would differ.
FEWEST_SAMPLES = 8


@dataclass(frozen=True)
class Verdict:
    """How close a model is. Only `loss` is cheap: the rest is worked out when asked for."""

    parts: Sequence[Measured]
    #: By batch: how many samples it holds, and each output's plain sums.
    sizes: Mapping[int, int]
    pooled: Mapping[int, Mapping[str, Pooled]]
    #: The outputs that are fed back, and those whose length depends on the data.
    caches: Container[str] = ()
    variable: Container[str] = ()

    @property
    def loss(self) -> float:
        """The worst part's. It follows noise power, and is on one scale for all kinds."""
        return max((part.loss for part in self.parts), default=0.0)

    def only(self, batches: Sequence[int]) -> Verdict:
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
    def sqnr_db(self) -> float | None:
        return lowest_sqnr_db(self.outputs)

    @property
    def is_steady(self) -> bool:
        """Whether other samples would give about the same `outputs`."""
        return all(total_closeness(sums).is_steady for sums in self._sums().values())

    @cached_property
    def findings(self) -> list[Finding]:
        """The gravest first."""
        ranked = sorted(self.parts, key=lambda part: -part.loss)
        return sorted((part.finding() for part in ranked), key=lambda f: -GRAVITY[f.verdict])

    def doubts(self) -> Iterator[Doubt]:
        """Why agreement on these outputs would also be seen with a ruined model."""
        totals = [total_closeness(sums) for sums in self._sums().values()]
        if all(each.floats and not each.signal for each in totals):
            yield Doubt("the float model gives only zeros")
        for output in self.outputs if self.loss == 0 else ():
            if output.is_cache and output.sqnr_db is not None and output.sqnr_db < INACCURATE_DB:
                yield Doubt(
                    f"the state {output.name!r} is at {output.sqnr_db:.1f} dB and no other output "
                    "shows it: state its kind to have it judged"
                )

    def check(self, group: str = "all", numbers: Sequence[int] | None = None) -> Check:
        """The verdict on these samples alone.

        Args:
            group: What the samples have in common, such as "held out".
            numbers: The place of each of the judge's batches in the user's data.
        """
        count = sum(self.sizes.values())
        if not self.findings:
            return Check(group, count, "unverified", "the outputs hold nothing to compare", [])
        first = self.findings[0]
        reason = f"{first.summary} in output {first.output!r}"
        loss = first.figures.get("loss")
        if first.verdict == "unverified" and loss is not None and loss.low < loss.high:
            reason += ", which does not settle it"
        too_few = [Doubt(f"it takes {FEWEST_SAMPLES} samples to tell")] * (count < FEWEST_SAMPLES)
        word, reason = conclude([(first.verdict, reason)], [*too_few, *self.doubts()])
        placed = [
            replace(each, worst_batch=numbers[each.worst_batch]) if numbers else each
            for each in self.findings
        ]
        return Check(group, count, word, reason, placed)
