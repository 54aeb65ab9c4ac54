"""The report's content, and its JSON form."""

from __future__ import annotations

import dataclasses
import html
import json
import os
from dataclasses import dataclass, field
from typing import Any

from nc_onnx.errors import DataError
from nc_onnx.files import atomic_write, read_text
from nc_onnx.report.text import summarize

FORMAT_VERSION = 1


@dataclass(frozen=True)
class OutputReport:
    """How close one output is to the float model's, pooled over the samples.

    An output that is not floating point has only `agreement`, the share of equal elements.
    """

    name: str
    sqnr_db: float | None = None
    cosine: float | None = None
    agreement: float | None = None


@dataclass(frozen=True)
class LayerReport:
    """One node with a constant weight, under its name in the float model."""

    name: str
    op_type: str
    weights: int
    #: Such as "static int8", or "" where the model came from another tool.
    form: str = ""
    #: The operator that onnxruntime runs, or "" if it was not looked up.
    kernel: str = ""
    integer: bool = False
    #: Why the layer has no integer kernel.
    reason: str = ""


@dataclass(frozen=True)
class TrialReport:
    """One evaluation of a tuning run. A trial that failed has an `error` and no score."""

    number: int
    description: str
    score: float | None = None
    loss: float | None = None
    bytes: int | None = None
    met: bool = False
    error: str | None = ""
    seconds: float = 0.0


@dataclass
class Report:
    """The evidence for one quantized model."""

    float_bytes: int
    quantized_bytes: int
    #: The dict form of the config that ran. `quantize` makes the same model from it.
    recipe: dict[str, Any] = field(default_factory=dict)
    #: The recipe in words, with why it was chosen if it was.
    description: str = ""
    target: str = ""
    outputs: list[OutputReport] = field(default_factory=list)
    layers: list[LayerReport] = field(default_factory=list)
    #: How many batches the outputs were compared on, and whether calibration never saw them.
    samples: int = 0
    held_out: bool = False
    float_latency_ms: float | None = None
    quantized_latency_ms: float | None = None
    warnings: list[str] = field(default_factory=list)
    trials: list[TrialReport] = field(default_factory=list)
    #: Whether tuning met its goal, or None if the model was not tuned.
    goal_met: bool | None = None
    #: The layers that tuning moved to a higher precision.
    raised_layers: list[str] = field(default_factory=list)

    @property
    def shrink(self) -> float:
        return self.float_bytes / self.quantized_bytes

    @property
    def speedup(self) -> float | None:
        if not self.float_latency_ms or not self.quantized_latency_ms:
            return None
        return self.float_latency_ms / self.quantized_latency_ms

    @property
    def worst_sqnr_db(self) -> float | None:
        return min((o.sqnr_db for o in self.outputs if o.sqnr_db is not None), default=None)

    @property
    def integer_layers(self) -> int:
        return sum(layer.integer for layer in self.layers)

    def __str__(self) -> str:
        return summarize(self)

    def to_dict(self) -> dict[str, Any]:
        derived = {name: getattr(self, name) for name in _DERIVED}
        return {"version": FORMAT_VERSION, **dataclasses.asdict(self), **derived}

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> Report:
        if not isinstance(document, dict) or document.get("version") != FORMAT_VERSION:
            raise DataError(
                f"This is not a report of format version {FORMAT_VERSION}. "
                "If a newer nc-onnx wrote it, upgrade."
            )
        fields = {k: v for k, v in document.items() if k not in ("version", *_DERIVED)}
        try:
            fields["outputs"] = [OutputReport(**entry) for entry in fields["outputs"]]
            fields["layers"] = [LayerReport(**entry) for entry in fields["layers"]]
            fields["trials"] = [TrialReport(**entry) for entry in fields["trials"]]
            return cls(**fields)
        except (KeyError, TypeError) as error:
            raise DataError(f"The report is damaged ({error!r}). Write it again.") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report: as a page if `path` ends in .html, and otherwise as JSON."""
        if os.fspath(path).lower().endswith((".html", ".htm")):
            atomic_write(path, self.to_html())
        else:
            atomic_write(path, json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n")

    def to_html(self) -> str:
        """One self-contained page."""
        return f"<!doctype html><meta charset=utf-8><pre>{html.escape(str(self))}</pre>"

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        text = read_text(path)
        try:
            document = json.loads(text)
        except ValueError as error:
            raise DataError(f"{os.fspath(path)} is not a JSON report: {error}.") from error
        return cls.from_dict(document)


_DERIVED = ("shrink", "speedup", "integer_layers")
