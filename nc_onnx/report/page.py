"""The report as one page that needs no script and no network."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from nc_onnx.measure.figures import UNQUANTIZED_DB, worst_layers
from nc_onnx.measure.rules.numbers import INACCURATE_DB
from nc_onnx.report import advice, text
from nc_onnx.report.content import Evidence
from nc_onnx.report.text import printable


def render(report: Evidence) -> str:
    import jinja2  # few runs write a page, and the rest need not wait for this

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.policies["json.dumps_kwargs"] = {}  # a recipe keeps its order
    templates.globals.update(advice=advice, text=text, math=math, Axis=_Axis, Counter=Counter)
    templates.globals.update(INACCURATE_DB=INACCURATE_DB, UNQUANTIZED_DB=UNQUANTIZED_DB)
    report = text.without_lone_part(report)
    page = templates.get_template("page.html")
    return page.render(report=report, parts=report.parts, worst_layers=worst_layers)


@dataclass(frozen=True)
class _Axis:
    """Maps values from `low` to `high` onto pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return round(self.start + min(1, max(0, share)) * (self.end - self.start), 1)
