"""The report as a few lines of text."""

from __future__ import annotations

from nc_onnx.measure.figures import OutputReport
from nc_onnx.report.content import Evidence

_LISTED = 3
_LISTED_OUTPUTS = 6


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a name cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str, ending: str = "s") -> str:
    return f"{count} {noun}{ending * (count != 1)}"


def format_bytes(count: int) -> str:
    unit, size = next(
        (u, s) for u, s in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if count >= s or s == 1e3
    )
    return f"{count / size:.1f} {unit}"


def describe_length(output: OutputReport) -> str:
    if not output.variable_length:
        return ""
    counts = f"{output.quantized_length} values against float's {output.float_length}"
    return f"its length depends on the data: {counts}"


def describe_goal(report: Evidence) -> str:
    trials = f" after {counted(len(report.trials), 'trial')}" if report.trials else ""
    if not report.goal_met:
        return f"missed{trials}; this is the best model found"
    raised = f", with {counted(len(report.raised_layers), 'layer')} raised"
    return f"met{trials}{raised if report.raised_layers else ''}"


def checked_on(report: Evidence) -> str:
    unseen = " held out of calibration" if report.held_out else ""
    return f"on {counted(report.samples, 'batch', 'es')}{unseen}"


def _describe(output: OutputReport) -> str:
    if output.variable_length:
        sqnr = (
            "" if output.sqnr_db is None else f"; SQNR {output.sqnr_db:.1f} dB where lengths match"
        )
        return f"{output.name}: {describe_length(output)}{sqnr}"
    if output.sqnr_db is not None:
        return f"{output.name}: SQNR {output.sqnr_db:.1f} dB, cosine {output.cosine:.4f}"
    if output.agreement is not None:
        return f"{output.name}: {output.agreement:.1%} equal"
    return f"{output.name}: nothing to compare"


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more


def _output_rows(report: Evidence) -> list[tuple[str, str]]:
    shown = judged = [output for output in report.outputs if not output.is_cache]
    if len(judged) > _LISTED_OUTPUTS:
        worst = sorted(judged[1:], key=lambda output: output.sqnr_db or 0)
        shown = [judged[0], *worst[: _LISTED_OUTPUTS - 1]]
    rows = [("Output", _describe(output)) for output in shown]
    if len(shown) < len(judged):
        rows.append(("Output", f"{len(judged) - len(shown)} more, all closer to float"))
    if caches := [o.sqnr_db for o in report.outputs if o.is_cache and o.sqnr_db is not None]:
        lowest = f"{counted(len(caches), 'output')}, lowest SQNR {min(caches):.1f} dB"
        rows.append(("Cache", f"{lowest}; judged by their effect on the outputs above"))
    return rows


def summarize(report: Evidence) -> str:
    rows = [] if report.goal_met is None else [("Goal", describe_goal(report))]
    if report.description:
        rows.append(("Recipe", report.description))
    if report.raised_layers:
        rows.append(("Raised", _some(report.raised_layers)))
    sizes = f"{format_bytes(report.float_bytes)} -> {format_bytes(report.quantized_bytes)}"
    rows.append(("Size", f"{sizes} ({report.shrink:.2f}x smaller)"))
    if report.speedup is not None:
        times = f"{report.float_latency_ms:.3g} ms -> {report.quantized_latency_ms:.3g} ms"
        rows.append(("Latency", f"{times} ({report.speedup:.2f}x float's speed)"))
    rows.extend(_output_rows(report))
    if report.samples:
        rows.append(("Checked", checked_on(report)))
    if any(layer.kernel for layer in report.layers):
        count = f"{report.integer_layers} of {len(report.layers)}"
        rows.append(("Kernels", f"{count} weighted nodes run on integers"))
    by_reason: dict[str, list[str]] = {}
    for layer in report.layers:
        if layer.reason:
            by_reason.setdefault(layer.reason, []).append(layer.name)
    rows.extend(("Float", f"{_some(names)}: {reason}") for reason, names in by_reason.items())
    rows.extend(("Warning", warning) for warning in report.warnings)
    return "\n".join(f"{label:<8} {printable(text)}" for label, text in rows)
