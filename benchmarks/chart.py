"""Draw speed against error, with a panel for each model that all tools take."""

from __future__ import annotations

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from benchmarks.findings import Findings
from benchmarks.models import COMMON
from benchmarks.recipes import OURS

#: Each tool has a shape of its own, so that no reader depends on the colours.
STYLES = {
    OURS: {"marker": "*", "color": "#d55e00", "s": 190, "zorder": 3},
    "onnxruntime": {"marker": "o", "color": "#0072b2"},
    "NNCF": {"marker": "s", "color": "#009e73"},
    "AIMET": {"marker": "^", "color": "#cc79a7"},
    "Quark": {"marker": "D", "color": "#555555"},
}
COLUMNS = 4
#: The scale of error is linear under this, so that a model without any has a place.
SMALLEST_ERROR = 1e-4


def draw(findings: Findings, path: Path) -> None:
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    panels = figure.subplots(len(COMMON) // COLUMNS, COLUMNS, sharex=True)
    handles = {}
    for panel, (name, model) in zip(panels.flat, COMMON.items(), strict=True):
        rows = findings.rows(name)
        for row in rows:
            handles[row.tool] = panel.scatter(row.error, row.speed, **STYLES[row.tool])
            if row.tool == OURS and row.recipe != "default":
                place = {"xytext": (9, -3), "textcoords": "offset points", "fontsize": 8}
                panel.annotate(row.recipe.replace("-", "_"), (row.error, row.speed), **place)
        panel.set_title(f"{name} ({model.task.error.title})", fontsize=10)
        panel.axhline(1, color="#999999", linewidth=0.8, linestyle="--")
        panel.set_xscale("symlog", linthresh=SMALLEST_ERROR, linscale=0.5)
        panel.set_xlim(-SMALLEST_ERROR, 20)
        panel.set_xticks([0, 0.001, 0.01, 0.1, 1, 10])
        panel.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        panel.set_ylim(0, 1.15 * max([1, *(row.speed for row in rows)]))
        panel.tick_params(labelsize=8)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Error against the float model (lower is better)", fontsize=10)
    figure.supylabel("Speed over the float model's", fontsize=10)
    shown = [tool for tool in STYLES if tool in handles]
    marks = [handles[tool] for tool in shown]
    figure.legend(marks, shown, loc="outside upper center", ncols=len(STYLES), frameon=False)
    # Fixed ids and no date, so that equal results give an equal file.
    with matplotlib.rc_context({"svg.hashsalt": "nc_onnx"}):
        figure.savefig(path, metadata={"Date": None})
