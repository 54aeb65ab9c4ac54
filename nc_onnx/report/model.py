"""The public report, as text, as JSON and as a page."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from typing import Any

from nc_onnx.errors import DataError
from nc_onnx.files import atomic_write, guard_of, read_text, upgraded
from nc_onnx.measure.figures import (
    Check,
    Figure,
    Finding,
    FloatConstant,
    InputDistribution,
    LayerErrorReport,
    OutputReport,
)
from nc_onnx.report.content import (
    Analysis,
    CacheReport,
    Evidence,
    LayerReport,
    OperatorReport,
    TrialReport,
)
from nc_onnx.report.page import render
from nc_onnx.report.text import summarize

__all__ = ["Analysis", "LayerReport", "OperatorReport", "Report", "TrialReport"]
FORMAT_VERSION = 3


class Report(Evidence):
    """The evidence for one quantized model, or for a folder of them."""

    def __str__(self) -> str:
        return summarize(self)

    def to_dict(self, *, layer_errors: bool = False) -> dict[str, Any]:
        """The JSON form. Layer errors are in it if they are asked for or already measured."""
        content = dataclasses.asdict(dataclasses.replace(self, _analysis=Analysis(), parts={}))
        del content["_analysis"], content["parts"]
        parts = self.parts.items()
        content["parts"] = {name: part.to_dict(layer_errors=layer_errors) for name, part in parts}
        errors = self.layer_errors if layer_errors else self._analysis.known
        content["layer_errors"] = [dataclasses.asdict(entry) for entry in errors or ()]
        for trial in content["trials"]:
            trial.update((key, None) for key, value in trial.items() if _is_not_finite(value))
        derived = {name: getattr(self, name) for name in _DERIVED}
        return {"version": FORMAT_VERSION, **content, **derived}

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> Report:
        stored = upgraded(document, "a report", DataError, [_from_version_1, _from_version_2])
        fields = {key: value for key, value in stored.items() if key not in _DERIVED}
        try:
            fields["outputs"] = [OutputReport(**entry) for entry in fields["outputs"]]
            fields["layers"] = [LayerReport(**entry) for entry in fields["layers"]]
            fields["trials"] = [TrialReport(**entry) for entry in fields["trials"]]
            fields["checks"] = [_check(entry) for entry in fields.get("checks", ())]
            constants = fields.get("float_constants", ())
            fields["float_constants"] = [FloatConstant(**entry) for entry in constants]
            fields["operators"] = [OperatorReport(**each) for each in fields.get("operators", ())]
            fields["cache"] = CacheReport(**fields["cache"]) if fields.get("cache") else None
            fields["parts"] = {n: cls.from_dict(p) for n, p in fields.get("parts", {}).items()}
            errors = [_layer_error(entry) for entry in fields.pop("layer_errors")]
            return cls(**fields, _analysis=Analysis(known=errors))
        except (KeyError, TypeError, AttributeError) as error:
            raise DataError(f"The report is damaged ({error!r}). Write it again.") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report: as a page if `path` ends in .html, and otherwise as JSON."""
        with guard_of(self).writing("report", path):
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


_DERIVED = ("shrink", "speedup", "decode_speedup", "integer_layers")


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has no verdict. A warning of inaccuracy still counts, but its absence does not."""
    has_warned = "model is inaccurate" in str(content.get("warnings"))
    reason = "this report is from a release that measured only SQNR; compare the models again"
    return {**content, "verdict": "inaccurate" if has_warned else "unverified", "reason": reason}


def _from_version_2(content: dict[str, Any]) -> dict[str, Any]:
    """Version 3 only adds fields, and their defaults are true of an older report."""
    return content


def _check(entry: dict[str, Any]) -> Check:
    findings = [
        Finding(**{**each, "figures": {name: Figure(**f) for name, f in each["figures"].items()}})
        for each in entry["findings"]
    ]
    return Check(**{**entry, "findings": findings})


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _layer_error(entry: dict[str, Any]) -> LayerErrorReport:
    distribution = entry["input"] and InputDistribution(**entry["input"])
    return LayerErrorReport(**{**entry, "input": distribution})
