"""List where the results show another tool, or the float model, to be better."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from benchmarks import plan, truth
from benchmarks.findings import Findings, Row
from benchmarks.models import MODELS
from benchmarks.recipes import OURS, RECIPES
from benchmarks.tables import NOT_RUN, figure
from benchmarks.targets import TARGETS

#: Ratios of speed repeat within about this share, and so small a gap in size is no loss either.
MARGIN = 0.03


def _against_best(findings: Findings, cost: Callable[[Row], float]) -> Iterator[tuple[Row, Row]]:
    """Yield the default's row and the best peer's, where that peer has the lower `cost`."""
    for ours, peers in findings.contests():
        best = min(peers, key=cost)
        if cost(best) < cost(ours) * (1 - MARGIN):
            yield ours, best


def _ratios(findings: Findings, cost: Callable[[Row], float]) -> list[str]:
    pairs = _against_best(findings, cost)
    return [f"{ours.model} ({cost(ours) / cost(best):.1f} times)" for ours, best in pairs]


def _our_rows(findings: Findings) -> list[Row]:
    return [row for model in plan.OUR_ROWS for row in findings.rows(model) if row.tool == OURS]


def _name(model: str, recipe: str) -> str:
    is_default = recipe in plan.OUR_ROWS.get(model, ())[:1]
    return model if is_default else f"{model} with {RECIPES[recipe].method}"


def _slow(row: Row, speeds: dict[str, float], note: str = "") -> list[str]:
    ratios = [f"{title}: {ratio:.2f}" for title, ratio in speeds.items() if ratio < 1 - MARGIN]
    return [f"{_name(row.model, row.recipe)}{note} ({', '.join(ratios)})"] if ratios else []


def _slower_than_peers(findings: Findings) -> list[str]:
    found = []
    for row in _our_rows(findings):
        peers = [peer for peer in findings.rows(row.model) if peer.tool != OURS]
        speeds = {
            title: ratio / max(peer.over_rival.get(title, 1) for peer in peers)
            for title, ratio in row.over_rival.items()
        }
        found += _slow(row, speeds if peers else {})
        found += _slow(row, findings.of("threads", row.model, row.recipe) or {}, " on two threads")
    return found


def _slower_elsewhere(findings: Findings) -> list[str]:
    return [
        f"{model} on `{name}` ({speed:.2f} of {target.rival or 'float'}'s speed)"
        for name, target in TARGETS.items()
        for model in target.models
        if (speed := (findings.of("target", model, name) or {}).get("speed", 1)) < 1 - MARGIN
    ]


def losses(findings: Findings) -> str:
    if not findings.contests():
        return NOT_RUN
    rows = _our_rows(findings)
    forms = (findings.of("releases", "all", "all") or {}).get("results", {})
    kinds = {
        "A peer has less error": [
            f"{ours.model} ({figure(ours.error)} against {figure(best.error)} by {best.tool})"
            for ours, best in _against_best(findings, lambda row: row.error)
        ],
        "A peer's model is faster": _slower_than_peers(findings),
        "The float model is faster": [text for row in rows for text in _slow(row, row.over_float)],
        "Slower on another runtime": _slower_elsewhere(findings),
        "A peer's model is smaller": [
            f"{ours.model} (by {1 - best.size / ours.size:.0%})"
            for ours, best in _against_best(findings, lambda row: row.size)
        ],
        "The default takes longer than the quickest peer": _ratios(findings, lambda r: r.seconds),
        "It takes more memory than the leanest peer": _ratios(findings, lambda r: r.peak_mb),
        "Our result is not called accurate": [
            f"{_name(row.model, row.recipe)} ({row.verdict})"
            for row in rows
            if row.verdict != "accurate"
        ],
        "The verdict is wrong": [
            f"{case.model} by {RECIPES[case.recipe].title} ({case.verdict})"
            for case in truth.cases(findings)
            if case.is_wrong
        ],
        "The report names the wrong oldest onnxruntime": [
            name for name, each in forms.items() if each["named"] != each["runs_from"]
        ],
        "We give no result": [
            _name(model, recipe)
            for model in MODELS
            for recipe in plan.OUR_ROWS.get(model, ())
            if findings.failure(model, recipe)
        ],
    }
    return "\n".join(f"- **{kind}:** {'; '.join(each)}." for kind, each in kinds.items() if each)
