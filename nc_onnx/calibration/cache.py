"""A cache of calibration statistics, so that the float model runs as few times as possible."""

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

#: Runs the model, and returns a summary for each need of the first list. The needs of the second
#: list are optional: those whose tensor the model lacks are skipped.
Summarize = Callable[[list[Need], list[Need]], dict[Need, Summary]]


def need_for(tensor: str, spec: ActivationSpec) -> Need:
    """Return the statistic that is needed to calibrate a tensor.

    Args:
        tensor: The tensor's name.
        spec: How the tensor is quantized.

    Returns:
        A `Need` for a histogram if the spec's observer reads one, and otherwise for a range.
    """
    return Need(tensor, "histogram" if spec.needs_histogram else "range")


def observe(summaries: Mapping[Need, Summary], readings: Readings) -> None:
    """Add the float arrays of one run to the summaries of their tensors."""
    for need, summary in summaries.items():
        for array in readings.get(need.tensor, ()):
            if isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size:
                summary.update(array)


class SummaryCache:
    """Returns stored summaries of tensors, and collects those that are missing.

    Args:
        summarize: The function that runs the model. It is None if there are no samples.
        summaries: The stored summaries. New ones are added to this dict.
        sample_choice: Names the subset of the samples in use, whose summaries are kept apart.
    """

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
        """Announce needs, so that the next run of the model, if any, collects them too."""
        for need in needs:
            self._declared.setdefault(need.tensor, []).append(need)

    def get(self, needs: Iterable[Need]) -> dict[Need, Any]:
        """Return a summary for each need, running the model once if some are missing.

        Check each summary's `usable`: its tensor may not have run, or may have held NaN.
        """
        needs = list(dict.fromkeys(needs))
        if missing := [need for need in needs if self._stored(need) is None]:
            self._collect(missing)
        return {need: self._stored(need) for need in needs}

    def thresholds(self, specs: Mapping[str, ActivationSpec]) -> dict[str, tuple[float, float]]:
        """Return the range that each tensor's observer picks, for the tensors that ran."""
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
        """Return the tensors that have no saved statistics, if there are no samples either."""
        if self._summarize is not None:
            return set()
        needs = (need_for(name, spec) for name, spec in specs.items() if not spec.fixed)
        return {need.tensor for need in needs if self._stored(need) is None}

    def rewrites_of(self, tensor: str) -> str:
        """Return a mark that changes whenever a rewrite changes the tensor's values."""
        return self._model_rewrites + self._rewrites.get(tensor, "")

    def _key(self, need: Need) -> Key:
        return Key(need, self._sample_choice, self.rewrites_of(need.tensor))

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
        """Return an empty summary for each declared need of `tensors` that is still missing.

        The caller fills them from a run over all of the samples, and hands them to `keep`.
        """
        needs = (need for tensor in tensors for need in self._declared.get(tensor, ()))
        return {need: need.empty_summary() for need in needs if self._stored(need) is None}

    def keep(self, summaries: Mapping[Need, Summary]) -> None:
        """Store summaries that were collected over all of the samples."""
        for need in summaries:
            self._declared.pop(need.tensor, None)
        self.summaries.update((self._key(need), summary) for need, summary in summaries.items())

    def rescaled(self, tensor: str, factors: Array, source: str | None = None) -> None:
        """Record that a rewrite multiplied each channel of a tensor by a factor.

        If the channels' statistics are known, the new ones are derived without another run.

        Args:
            tensor: The name of the tensor that holds the rescaled values.
            factors: A positive factor for each channel.
            source: The name of the tensor that was multiplied, if it is not `tensor` itself.
        """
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
        """Record that a rewrite changed the values of tensors, so they must be measured again.

        Args:
            description: Identifies the rewrite. Statistics from after an equal one are used again.
            tensors: The names of the changed tensors. By default all have changed.
        """
        mark = hashlib.sha256(description.encode()).hexdigest()[:16]
        if tensors is None:
            self._model_rewrites += mark
        for tensor in tensors or ():
            self._rewrites[tensor] = self._rewrites.get(tensor, "") + mark
