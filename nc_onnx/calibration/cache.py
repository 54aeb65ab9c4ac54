"""Remember tensors' summaries, so that the float model runs as few times as possible."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from nc_onnx.calibration.probe import Readings
from nc_onnx.calibration.statistics import Key, Need, Summary
from nc_onnx.errors import DataError
from nc_onnx.numerics.grid import Array
from nc_onnx.numerics.observers import ActivationSpec
from nc_onnx.numerics.summaries import ChannelSummary, Range

#: Runs the model for some needs, and for those of a second list that name one of its tensors.
Summarize = Callable[[list[Need], list[Need]], dict[Need, Summary]]


def need_for(tensor: str, spec: ActivationSpec) -> Need:
    return Need(tensor, "histogram" if spec.needs_histogram else "range")


def observe(summaries: Mapping[Need, Summary], readings: Readings) -> None:
    for need, summary in summaries.items():
        for array in readings.get(need.tensor, ()):
            if isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size:
                summary.update(array)


class SummaryCache:
    """Answers needs from `summaries` where it can, and calls `summarize` for the rest."""

    def __init__(
        self, summarize: Summarize | None, summaries: dict[Key, Summary], sample_choice: str = ""
    ) -> None:
        self._summarize = summarize
        self.summaries = summaries
        if summarize is None:
            sample_choice = min((key.samples for key in summaries), default="")
        self._sample_choice = sample_choice
        self._declared: dict[str, list[Need]] = {}
        self._rewrites: dict[str, str] = {}
        self._model_rewrites = ""
        self._channel_axes: dict[str, set[int]] = {}

    def declare(self, needs: Iterable[Need]) -> None:
        """Have `needs` collected along with the next run, if there is one."""
        for need in needs:
            self._declared.setdefault(need.tensor, []).append(need)

    def get(self, needs: Iterable[Need]) -> dict[Need, Any]:
        """The summaries, collected first if need be. Check each one's `usable`."""
        needs = list(dict.fromkeys(needs))
        if missing := [need for need in needs if self._stored(need) is None]:
            self._collect(missing)
        return {need: self._stored(need) for need in needs}

    def thresholds(self, specs: Mapping[str, ActivationSpec]) -> dict[str, tuple[float, float]]:
        """The range that each tensor's observer keeps. Tensors never seen are left out."""
        ranges = {tensor: spec.fixed for tensor, spec in specs.items() if spec.fixed}
        needs = {name: need_for(name, spec) for name, spec in specs.items() if not spec.fixed}
        summaries = self.get(needs.values())
        for tensor, need in needs.items():
            summary = summaries[need]
            spec = specs[tensor]
            if summary.usable:
                ranges[tensor] = spec.choose(summary)
            elif not summary.low > summary.high:
                ranges[tensor] = summary.low, summary.high
        return ranges

    def out_of_reach(self, specs: Mapping[str, ActivationSpec]) -> set[str]:
        """The tensors that saved statistics lack, where no samples can make up for that."""
        if self._summarize is not None:
            return set()
        needs = (need_for(name, spec) for name, spec in specs.items() if not spec.fixed)
        return {need.tensor for need in needs if self._stored(need) is None}

    def _key(self, need: Need) -> Key:
        rewrites = self._model_rewrites + self._rewrites.get(need.tensor, "")
        return Key(need, self._sample_choice, rewrites)

    def _stored(self, need: Need) -> Summary | None:
        if need.kind == "channels":
            self._channel_axes.setdefault(need.tensor, set()).add(need.axis)
        summary = self.summaries.get(self._key(need))
        if summary is None and need.kind == "range":
            summary = self.summaries.get(self._key(Need(need.tensor, "histogram")))
        return summary

    def _collect(self, missing: list[Need]) -> None:
        if self._summarize is None:
            lacking = f"The statistics lack the {missing[0].kind} of {missing[0].tensor!r}. "
            raise DataError(
                f"{lacking if self.summaries else ''}This config needs calibration samples: pass "
                "data= (--data), or use dynamic_quant or rtn, which need none."
            )
        self.keep(self._summarize(missing, list(self.outstanding(self._declared))))

    def outstanding(self, tensors: Iterable[str]) -> dict[Need, Summary]:
        """Empty summaries for what was declared of `tensors`, for a run over all the samples."""
        needs = (need for tensor in tensors for need in self._declared.get(tensor, ()))
        return {need: need.empty_summary() for need in needs if self._stored(need) is None}

    def keep(self, summaries: Mapping[Need, Summary]) -> None:
        for need in summaries:
            self._declared.pop(need.tensor, None)
        self.summaries.update((self._key(need), summary) for need, summary in summaries.items())

    def rescaled(self, tensor: str, factors: Array, source: str | None = None) -> None:
        """Note that `tensor` is now `source` (by default itself) times a factor per channel."""
        source = source or tensor
        axes = self._channel_axes.get(source, set())
        before = [self._stored(Need(source, "channels", axis)) for axis in sorted(axes)]
        history = self._rewrites.get(source, "").encode() + factors.tobytes()
        self._rewrites[tensor] = hashlib.sha256(history).hexdigest()[:16]
        old = before[0] if len(before) == 1 else None
        if isinstance(old, ChannelSummary) and old.usable and len(old.low) == len(factors):
            new = old.scaled(factors)
            self._channel_axes[tensor] = {new.axis}
            self.summaries[self._key(Need(tensor, "channels", new.axis))] = new
            self.summaries[self._key(Need(tensor))] = Range(new.low.min(), new.high.max())

    def changed(self, description: str, tensors: Iterable[str] | None = None) -> None:
        """Note a rewrite after which `tensors`, by default all, must be measured again."""
        mark = hashlib.sha256(description.encode()).hexdigest()[:16]
        if tensors is None:
            self._model_rewrites += mark
        for tensor in tensors or ():
            self._rewrites[tensor] = self._rewrites.get(tensor, "") + mark
