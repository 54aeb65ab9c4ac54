"""One model's recorded calls as samples."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import onnx_ir as ir

from nc_onnx.data._samples import Samples
from nc_onnx.errors import DataError
from nc_onnx.interface.signature import Signature
from nc_onnx.progress import track
from nc_onnx.recording.calls import Call, replay
from nc_onnx.recording.reading import Recording, identity_of
from nc_onnx.runtime.session import RuntimeOptions, Session
from nc_onnx.runtime.spool import Spool

# Every step of a decoder is fed the whole cache, and calibration goes over the samples many times.
_FED_BYTES = 1 << 30
_FEWEST_OF_A_BRANCH = 8


def recorded_samples(recording: Recording, model: ir.Model, options: RuntimeOptions) -> Samples:
    """Run by run, so that the steps of a stream follow each other."""
    calls = sorted(recording.calls_of(identity_of(model)), key=lambda call: call.run)
    if not calls:
        cause = recording.why_none(model)
        raise DataError(f"The recording {recording.name} holds no call of this model. {cause}")
    chosen = _affordable(calls)
    feeds = _Feeds(Signature(model), options.in_memory)
    # State that a model feeds itself is not stored, so the calls that gave it are run again.
    inputs = (given for call in calls for given in call.inputs.values())
    needed = {given.link.call for given in inputs if given.link and not given.read}
    session = functools.cache(lambda: Session(model, options))
    steps = replay(calls, lambda call: session() if call.number in needed else None)
    for _ in track(calls, "Reading the recording"):
        if (step := next(steps)).call.number in chosen:
            feeds.add(step.call, step.feed)
    return Samples(feeds, notices=recording.notices)


def _affordable(calls: list[Call]) -> set[int]:
    """An even share of each branch's calls."""
    share = _FED_BYTES / max(1, sum(g.nbytes for call in calls for g in call.inputs.values()))
    chosen = set()
    for branch in {call.branch for call in calls}:
        numbers = [call.number for call in calls if call.branch == branch]
        count = min(len(numbers), max(_FEWEST_OF_A_BRANCH, int(share * len(numbers))))
        chosen |= {numbers[index * len(numbers) // count] for index in range(count)}
    return chosen


class _Feeds(Sequence[dict[str, Any]]):
    """Holds an array once, however many feeds have it."""

    def __init__(self, signature: Signature, in_memory: bool) -> None:
        self._inputs = signature.inputs
        self._arrays = Spool(in_memory)
        self._places: dict[Hashable, int] = {}
        self._feeds: list[dict[str, int]] = []

    def add(self, call: Call, feed: dict[str, Any]) -> None:
        self._feeds.append({})
        for name in self._inputs:
            if (given := call.inputs.get(name)) is None:
                continue
            key = given.key or given.link or (call.number, name), given.shape
            if key not in self._places:
                self._places[key] = len(self._arrays)
                self._arrays.append({"value": feed[name]})
            self._feeds[-1][name] = self._places[key]

    def __len__(self) -> int:
        return len(self._feeds)

    def __getitem__(self, index: Any) -> Any:
        return {name: self._arrays[at]["value"] for name, at in self._feeds[index].items()}
