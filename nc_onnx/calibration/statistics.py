"""Calibration statistics, and the file that they are saved in."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import DataError, check_choice
from nc_onnx.files import atomic_write, guard_of, read_text, upgraded
from nc_onnx.graph.loading import model_fingerprint
from nc_onnx.graph.padding import foldable_pads
from nc_onnx.graph.values import name_of
from nc_onnx.numerics.summaries import ChannelSummary, Histogram, Range

FORMAT_VERSION = 1
Summary = Range | ChannelSummary


class Need(NamedTuple):
    """A summary that an algorithm wants of a tensor. `axis` is for "channels" only."""

    tensor: str
    kind: Literal["range", "histogram", "channels"] = "range"
    axis: int = 0

    def empty_summary(self) -> Summary:
        check_choice("kind of statistic", self.kind, ("range", "histogram", "channels"))
        if self.kind == "channels":
            return ChannelSummary(self.axis)
        return Histogram() if self.kind == "histogram" else Range()


class Key(NamedTuple):
    """A summary holds for one choice of samples, and one history of rewrites to its tensor."""

    need: Need
    samples: str = ""
    rewrites: str = ""


class Statistics:
    """Summaries of one model's tensors, to pass to `quantize` in place of calibrating again."""

    def __init__(self, model: str = "", summaries: dict[Key, Summary] | None = None) -> None:
        #: The fingerprint of the model, or "" if it is not bound to one.
        self._model = model
        self._summaries = dict(summaries or {})

    def __len__(self) -> int:
        return len(self._summaries)

    def ranges(self) -> dict[str, tuple[float, float]]:
        """The smallest and largest value seen in each tensor of the float model."""
        return {
            key.need.tensor: (summary.low, summary.high)
            for key, summary in self._summaries.items()
            if isinstance(summary, Range) and summary.usable and not key.rewrites
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the statistics as JSON, atomically."""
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
    """A copy of the summaries, which must be this model's or bound to none."""
    if statistics._model and statistics._model != model_fingerprint(model):
        raise DataError("The statistics were collected on another model. Calibrate this one.")
    summaries = dict(statistics._summaries)
    # Release 0.1 measured a Conv's input after the Pad that is now folded into it.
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
