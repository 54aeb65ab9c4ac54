"""Calibration statistics, and the JSON file in which they are saved."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import DataError, check_choice
from nc_onnx.files import atomic_write, guard_of, read_text, upgraded
from nc_onnx.graph.loading import known_fingerprints
from nc_onnx.graph.padding import foldable_pads
from nc_onnx.graph.values import name_of
from nc_onnx.numerics.summaries import ChannelSummary, Histogram, Range

FORMAT_VERSION = 1
Summary = Range | ChannelSummary


class Need(NamedTuple):
    """A request for one statistic of one tensor.

    Attributes:
        tensor: The tensor's name.
        kind: "range" for a `Range`, "histogram" for a `Histogram`, or "channels" for a
            `ChannelSummary`.
        axis: The channel axis. Only "channels" reads it.
    """

    tensor: str
    kind: Literal["range", "histogram", "channels"] = "range"
    axis: int = 0

    def empty_summary(self) -> Summary:
        """Return a summary of this kind that has seen no values yet."""
        check_choice("kind of statistic", self.kind, ("range", "histogram", "channels"))
        if self.kind == "channels":
            return ChannelSummary(self.axis)
        return Histogram() if self.kind == "histogram" else Range()


class Key(NamedTuple):
    """The key of a stored summary: its need, its subset of samples and its tensor's rewrites."""

    need: Need
    samples: str = ""
    rewrites: str = ""


class Statistics:
    """The calibration statistics of one model. Pass them to `quantize` to skip calibration."""

    def __init__(self, model: str = "", summaries: dict[Key, Summary] | None = None) -> None:
        #: The fingerprint of the model, or "" if it is not bound to one.
        self._model = model
        self._summaries = dict(summaries or {})

    def __len__(self) -> int:
        return len(self._summaries)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the statistics to `path` as JSON. The file is replaced atomically."""
        entries = [
            {
                **key.need._asdict(),
                "samples": key.samples,
                "rewrites": key.rewrites,
                "values": {name: _to_json(value) for name, value in vars(summary).items()},
            }
            for key, summary in self._summaries.items()
        ]
        document = {"version": FORMAT_VERSION, "model": self._model, "summaries": entries}
        with guard_of(self).writing("statistics", path):
            atomic_write(path, json.dumps(document, separators=(",", ":"), allow_nan=False))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Statistics:
        """Read the statistics that `save` wrote to `path`. Any other file is a DataError."""
        text = read_text(path, "statistics")
        try:
            document = upgraded(json.loads(text), "a file of calibration statistics", DataError)
            return cls(document["model"], dict(map(_parse_entry, document["summaries"])))
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise DataError(
                f"{os.fspath(path)} is not a file of calibration statistics ({error!r}). "
                "Calibrate again, and save the result."
            ) from error


def summaries_for(statistics: Statistics, model: ir.Model) -> dict[Key, Summary]:
    """Return a copy of the summaries, or raise DataError if they are of another model."""
    if statistics._model and statistics._model not in known_fingerprints(model):
        raise DataError("The statistics were collected on another model. Calibrate this one.")
    summaries = dict(statistics._summaries)
    # Saved statistics may have a Conv's input only after a Pad, which is folded into the Conv
    # before quantizing. The Pad's own input then takes the same summary.
    sources = {name_of(pad.outputs[0]): name_of(pad.inputs[0]) for pad in foldable_pads(model)}
    for key, summary in statistics._summaries.items():
        tensor = key.need.tensor
        while tensor in sources and key.need.kind != "channels":
            tensor = sources[tensor]
            summaries.setdefault(key._replace(need=key.need._replace(tensor=tensor)), summary)
    return summaries


def _to_json(value: Any) -> Any:
    array = np.asarray(value)
    # JSON has no infinity or NaN, so those go as text.
    return (array if np.isfinite(array).all() else array.astype(str)).tolist()


def _parse_entry(entry: dict[str, Any]) -> tuple[Key, Summary]:
    need = Need(entry["tensor"], entry["kind"], entry["axis"])
    summary = need.empty_summary()
    for field in dataclasses.fields(summary):
        empty = getattr(summary, field.name)
        value = np.asarray(entry["values"][field.name], np.asarray(empty).dtype)
        setattr(summary, field.name, value if isinstance(empty, np.ndarray) else value.item())
    if len({np.shape(part) for part in vars(summary).values() if np.ndim(part)}) > 1:
        raise ValueError(f"the arrays of {need.tensor!r} differ in length")
    return Key(need, entry["samples"], entry["rewrites"]), summary
