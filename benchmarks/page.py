"""Write the docs' tables and chart from benchmarks/results.json: python -m benchmarks.page"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks import tables, truth
from benchmarks.findings import Findings
from benchmarks.losses import losses
from benchmarks.setting import ROOT

SAVED = ROOT / "benchmarks" / "results.json"
PAGES = (ROOT / "README.md", ROOT / "docs" / "benchmarks.md")
CHART = ROOT / "docs" / "speed-and-error.svg"
SECTIONS: dict[str, Callable[[Findings], str]] = {
    section.__name__: section
    for section in (
        tables.setting,
        tables.headline,
        tables.defaults,
        losses,
        tables.tools,
        tables.batches,
        tables.tasks,
        tables.decoders,
        tables.verdicts,
        tables.scaling,
        tables.targets,
    )
}
_MARKED = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end of results -->)", re.S)


def filled(text: str, findings: Findings) -> str:
    """Return a page with each marked part written anew."""
    return _MARKED.sub(lambda m: f"{m[1]}\n{SECTIONS[m[2]](findings)}\n\n{m[3]}", text)


def write() -> int:
    """Write the pages and the chart. Return 1 if the verdicts fall short of the truth."""
    from benchmarks import chart

    findings = Findings(json.loads(SAVED.read_bytes()))
    for page in PAGES:
        page.write_text(filled(page.read_text("utf-8"), findings), "utf-8")
    chart.draw(findings, CHART)
    if truth.is_upheld(truth.cases(findings)):
        return 0
    print("A verdict is wrong, or too many are unverified. docs/benchmarks.md shows which.")
    return 1


def publish(current: Mapping[str, Any]) -> int:
    """Save the current results in the repository, a line for each job, and write the docs."""
    lines = [
        f"{json.dumps(name)}: {json.dumps({key: stored[key] for key in ('figures', 'depends')})}"
        for name, stored in current.items()
    ]
    SAVED.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
    return write()


if __name__ == "__main__":
    sys.exit(write())
