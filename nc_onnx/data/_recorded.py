"""One model's recorded calls as samples."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from nc_onnx.data._batches import checked_value
from nc_onnx.data._reading import Reading
from nc_onnx.data._samples import Samples
from nc_onnx.data._values import refuse_shape
from nc_onnx.errors import DataError, naming
from nc_onnx.progress import track
from nc_onnx.recording.calls import Call, replay
from nc_onnx.recording.reading import Recording, identity_of
from nc_onnx.runtime.session import RuntimeOptions
from nc_onnx.runtime.spool import Spool

# Every step of a decoder is fed the whole cache, and calibration goes over the samples many times.
_FED_BYTES = 1 << 30
_FEWEST_OF_A_BRANCH = 8


def recorded_samples(recording: Recording, model: ir.Model, options: RuntimeOptions) -> Samples:
    """Return a model's calls as checked samples. The steps of one stream follow each other.

    Args:
        recording: The calls of a program, to this model and perhaps to others.
        model: The model as the program ran it, before any of its axes were fixed.
        options: How to run the model, which is needed to restore the state that it fed itself.

    Raises:
        DataError: No call is this model's, or one has values that no other sample may have.
    """
    calls = sorted(recording.calls_of(identity_of(model)), key=lambda call: call.run)
    if not calls:
        cause = recording.why_none(model)
        raise DataError(f"The recording {recording.name} holds no call of this model. {cause}")
    reading = Reading(model, options, add_batch_axis=False)
    chosen = _affordable(calls)
    feeds = _Feeds(options.in_memory)
    # State that a model feeds itself is not stored, so the calls that gave it are run again.
    inputs = (given for call in calls for given in call.inputs.values())
    needed = {given.link.call for given in inputs if given.link and not given.read}
    session = functools.cache(reading.open_session)
    steps = replay(calls, lambda call: session() if call.number in needed else None)
    for place, call in enumerate(track(calls, "Reading the recording"), 1):
        feed = next(steps).feed
        # The calls that are not kept are checked too, since a chain replays them all.
        with naming(f"The recording {recording.name}, call {place} of this model", DataError):
            feed = _checked_feed(feed, reading)
        if call.number in chosen:
            feeds.add(call, feed)
    return Samples(feeds, notices=recording.notices)


def _checked_feed(feed: Mapping[str, Any], reading: Reading) -> dict[str, Any]:
    """Check a call like any other batch. It gets no derived inputs and no other batch size."""
    reading.signature.refuse_listed_weights(feed)
    checked = {}
    for name, spec in reading.signature.inputs.items():
        if feed.get(name) is not None:
            checked[name] = checked_value(feed[name], spec, reading)
            if not spec.is_sequence and not spec.fits(checked[name].shape):
                refuse_shape(checked[name].shape, spec)
        elif not spec.is_optional:
            raise DataError(f"No value for input {spec}. Record the program again.")
    return checked


def _affordable(calls: list[Call]) -> set[int]:
    """Return the numbers of the calls to keep: an even share of each branch, within the budget."""
    total_bytes = sum(given.nbytes for call in calls for given in call.inputs.values())
    share = _FED_BYTES / max(1, total_bytes)
    chosen = set()
    for branch in {call.branch for call in calls}:
        numbers = [call.number for call in calls if call.branch == branch]
        count = min(len(numbers), max(_FEWEST_OF_A_BRANCH, int(share * len(numbers))))
        chosen |= {numbers[index * len(numbers) // count] for index in range(count)}
    return chosen


class _Feeds(Sequence[dict[str, Any]]):
    """A list of feeds that stores an array once, however many of them have it."""

    def __init__(self, in_memory: bool) -> None:
        self._arrays = Spool(in_memory)
        self._places: dict[Hashable, int] = {}
        self._feeds: list[dict[str, int]] = []

    def add(self, call: Call, feed: Mapping[str, Any]) -> None:
        """Append the `feed` of one `call`."""
        places = {}
        for name, value in feed.items():
            given = call.inputs[name]
            origin = given.key or given.link or (call.number, name)
            key = (origin, given.shape, getattr(value, "dtype", None))
            if key not in self._places:
                self._places[key] = len(self._arrays)
                self._arrays.append({"value": value})
            places[name] = self._places[key]
        self._feeds.append(places)

    def __len__(self) -> int:
        return len(self._feeds)

    def __getitem__(self, index: Any) -> Any:
        return {name: self._arrays[at]["value"] for name, at in self._feeds[index].items()}
