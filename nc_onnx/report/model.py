"""The report's content, and its JSON form."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nc_onnx.errors import DataError
from nc_onnx.files import atomic_write, check_writable, read_text, upgraded
from nc_onnx.measure.figures import InputDistribution, LayerErrorReport, OutputReport
from nc_onnx.measure.verdict import Verdict
from nc_onnx.report.page import render
from nc_onnx.report.text import summarize

FORMAT_VERSION = 1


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


class Analysis:
    """Layer errors that are measured on first use. The models are let go afterwards."""

    def __init__(
        self,
        measure: Callable[[], list[LayerErrorReport]] | None = None,
        known: list[LayerErrorReport] | None = None,
    ) -> None:
        self._measure, self.known = measure, known

    def result(self) -> list[LayerErrorReport]:
        if self._measure is not None:
            self.known, self._measure = self._measure(), None
        return self.known or []

    def __reduce__(self) -> tuple[Any, ...]:
        return Analysis, (None, self.known)  # a copy does not take the models along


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
    #: The layers that tuning or mixed precision moved to a higher precision.
    raised_layers: list[str] = field(default_factory=list)
    _analysis: Analysis = field(default_factory=Analysis, repr=False, compare=False)

    @property
    def layer_errors(self) -> list[LayerErrorReport]:
        """Each layer's error, in graph order. The first use runs both models; it needs data."""
        return self._analysis.result()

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
        """The lowest SQNR, caches aside. Outputs of variable length count only if all are such."""
        return Verdict(self.outputs).sqnr_db

    @property
    def integer_layers(self) -> int:
        return sum(layer.integer for layer in self.layers)

    def __str__(self) -> str:
        return summarize(self)

    def to_dict(self, *, layer_errors: bool = False) -> dict[str, Any]:
        """The JSON form. Layer errors are in it if they are asked for or already measured."""
        content = dataclasses.asdict(dataclasses.replace(self, _analysis=Analysis()))
        del content["_analysis"]
        errors = self.layer_errors if layer_errors else self._analysis.known
        content["layer_errors"] = [dataclasses.asdict(entry) for entry in errors or ()]
        for output in content["outputs"]:
            if not output["is_cache"]:  # an optional key of format version 1
                del output["is_cache"]
        for entry in content["layer_errors"]:
            if entry["safer_form"] == LayerErrorReport.safer_form:  # optional too
                del entry["safer_form"]
        for trial in content["trials"]:
            trial.update((key, None) for key, value in trial.items() if _is_not_finite(value))
        derived = {name: getattr(self, name) for name in _DERIVED}
        return {"version": FORMAT_VERSION, **content, **derived}

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> Report:
        stored = upgraded(document, "a report", DataError)
        fields = {key: value for key, value in stored.items() if key not in _DERIVED}
        try:
            fields["outputs"] = [OutputReport(**entry) for entry in fields["outputs"]]
            fields["layers"] = [LayerReport(**entry) for entry in fields["layers"]]
            fields["trials"] = [TrialReport(**entry) for entry in fields["trials"]]
            errors = [_layer_error(entry) for entry in fields.pop("layer_errors")]
            return cls(**fields, _analysis=Analysis(known=errors))
        except (KeyError, TypeError) as error:
            raise DataError(f"The report is damaged ({error!r}). Write it again.") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report: as a page if `path` ends in .html, and otherwise as JSON."""
        check_writable(path)
        if os.fspath(path).lower().endswith((".html", ".htm")):
            atomic_write(path, self.to_html())
        else:
            document = self.to_dict(layer_errors=True)
            atomic_write(path, json.dumps(document, indent=2, allow_nan=False) + "\n")

    def to_html(self) -> str:
        """One self-contained page."""
        return render(self)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        text = read_text(path)
        try:
            document = json.loads(text)
        except ValueError as error:
            raise DataError(f"{os.fspath(path)} is not a JSON report: {error}.") from error
        return cls.from_dict(document)


_DERIVED = ("shrink", "speedup", "integer_layers")


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _layer_error(entry: dict[str, Any]) -> LayerErrorReport:
    distribution = entry["input"] and InputDistribution(**entry["input"])
    return LayerErrorReport(**{**entry, "input": distribution})
