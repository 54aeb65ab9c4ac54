"""The report as a few lines of text."""

from __future__ import annotations

import textwrap
from dataclasses import replace

from nc_onnx.measure.figures import Figure, Finding, FloatConstant, OutputReport
from nc_onnx.measure.readings import ASSUMED
from nc_onnx.precision.recipes import searches_for_a_loss
from nc_onnx.report.content import CacheReport, Evidence

_LISTED = 3
_MOST_ROWS = 6
_OPERATORS = 5
# Layers with more than this share of the weights take a noticeable part of the time.
_COSTLY_SHARE = 0.25
_FIGURES = {
    "agreement": ("agreement", ".1%"),
    "overall_agreement": ("agreement over all positions", ".1%"),
    "rare_agreement": ("agreement outside the usual class", ".1%"),
    "first_agreement": ("agreement on the first item", ".1%"),
    "error": ("error against what varies", ".1%"),
    "column_error": ("error in the worst column", ".1%"),
    "relative_error": ("error against each pixel's own value", ".1%"),
    "mel_db": ("log-mel distance in dB", ".2f"),
    "duration_change": ("change of duration", ".1%"),
    "token_loss": ("loss of single tokens", ".2g"),
    "worst_column": ("worst column", ".0f"),
    "lost_class": ("lost class", ".0f"),
    "sqnr_db": ("SQNR in dB", ".1f"),
    "cosine": ("cosine", ".4f"),
    "kl": ("KL divergence", ".2g"),
    "loss": ("loss", ".2g"),
    "float_perplexity": ("float's perplexity", ".2f"),
    "perplexity": ("perplexity", ".2f"),
    "perplexity_ratio": ("perplexity over float's", ".3f"),
}
# The figures that say more of one sample than yes or no, the most telling first.
_OF_ONE_SAMPLE = (
    "sqnr_db",
    "mel_db",
    "cosine",
    "perplexity_ratio",
    "kl",
    "agreement",
    "score",
    "loss",
)


def printable(text: str) -> str:
    """Return `text` with control characters spelt out, so that a name cannot drive the terminal."""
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
    raised = f", with {counted(len(report.raised_layers), 'layer')} at higher precision"
    return f"met{trials}{raised if report.raised_layers else ''}"


def describe_constant(constant: FloatConstant, report: Evidence) -> str:
    share = constant.bytes / report.quantized_bytes
    return (
        f"{constant.name} stays float, {share:.0%} of the file ({constant.op_type} {constant.node})"
    )


def describe_rewrites(report: Evidence) -> str:
    """Return the rewrites that acted, each with its number of places."""
    places = report.rewrites.items()
    return ", ".join(f"{name} ({counted(count, 'place')})" for name, count in places)


def describe_left_out(report: Evidence) -> list[str]:
    """Return a line for each reason for which an output folder lacks files of the input."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in report.left_out.items():
        by_reason.setdefault(reason, []).append(name)
    return [f"{_some(names, _MOST_ROWS)}: {reason}" for reason, names in by_reason.items()]


def without_repeats(part: Evidence, whole: Evidence) -> Evidence:
    """Return a file's report without the warnings that its folder's report has shown."""
    new = [text for text in part.warnings if not any(w.endswith(text) for w in whole.warnings)]
    return replace(part, warnings=new)


def figure_text(name: str, figure: Figure) -> tuple[str, str, str]:
    """Return a figure's title, its value with the interval, and its value on the worst sample."""
    title, spec = _FIGURES.get(name, (name, ".4g"))
    return title, format(figure, spec), "" if figure.worst is None else format(figure.worst, spec)


def _worst(finding: Finding) -> str:
    """Return a finding's most telling figure, with its value on the worst sample."""
    for name in _OF_ONE_SAMPLE:
        if name in finding.figures:
            title, mean, worst = figure_text(name, finding.figures[name])
            if worst:
                place = f"most loss in batch {finding.worst_batch}"
                return f"{title} {mean}, and {worst} at worst; {place}"
    return finding.summary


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


def _some(names: list[str], listed: int = _LISTED) -> str:
    more = f" and {len(names) - listed} more" if len(names) > listed else ""
    return ", ".join(names[:listed]) + more


def _output_rows(report: Evidence) -> list[tuple[str, str]]:
    if report.checks:
        lines = [f"{f.output} ({f.kind}): {_worst(f)}" for f in report.checks[0].findings]
    else:
        lines = [_describe(output) for output in report.outputs if not output.is_cache]
    rows = [("Output", line) for line in lines[:_MOST_ROWS]]
    if len(lines) > _MOST_ROWS:
        rows.append(("Output", f"{len(lines) - _MOST_ROWS} more"))
    if caches := [o.sqnr_db for o in report.outputs if o.is_cache and o.sqnr_db is not None]:
        lowest = f"{counted(len(caches), 'output')}, lowest SQNR {min(caches):z.1f} dB"
        rows.append(("Cache", f"{lowest}; verified by their effect on the outputs above"))
    return rows


def deployment_rows(report: Evidence) -> list[tuple[str, str]]:
    rows = []
    if report.emulated:
        unknown = f"speed and kernels on {report.target} were not measured"
        rows.append(("Runtime", f"emulated by {report.runtime}; {unknown}"))
    elif report.runtime:
        rows.append(("Runtime", report.runtime))
    if report.min_runtime:
        rows.append(("Loads", f"on onnxruntime {report.min_runtime} and newer"))
    for name, how in report.integer_io.items():
        grid = f"scale {how['scale']:.9g}, zero point {how['zero_point']}"
        rows.append(("Integer", f"{name}: {how['type']}, {grid}"))
    if report.cache is not None:
        rows.append(("KV cache", _describe_cache(report.cache)))
    return rows


def _describe_cache(cache: CacheReport) -> str:
    sizes = f"{format_bytes(cache.float_bytes_per_token)} -> {format_bytes(cache.bytes_per_token)}"
    if not cache.tokens:
        return f"int8, {sizes} a token"
    return (
        f"int8, {sizes} a token; at {cache.tokens:,} tokens, it decodes at "
        f"{cache.float_decode_ms / cache.decode_ms:.2f}x and reads the prompt at "
        f"{cache.float_prompt_ms / cache.prompt_ms:.2f}x the speed that it has with a float cache"
    )


def _ms(value: float | None) -> str:
    """Return milliseconds in three digits, without an exponent from a second on."""
    return f"{float(f'{value:.3g}'):g} ms"


def without_lone_part(report: Evidence) -> Evidence:
    """Return one report for a folder that has no evidence beyond that of its only model."""
    if len(report.parts) != 1 or report.checks or report.goal_met is not None:
        return report
    (part,) = report.parts.values()
    if part.verdict != report.verdict:
        return report
    warnings = [*report.warnings, *without_repeats(part, report).warnings]
    unchecked = list(dict.fromkeys([*part.unchecked, *report.unchecked]))
    return replace(part, left_out=report.left_out, warnings=warnings, unchecked=unchecked)


def _describe_fallback(report: Evidence) -> str:
    """The raised layers, and a remedy if a guess at the task may have cost much of the speed."""
    text = f"{_some(report.raised_layers)}: higher precision"
    names = set(report.raised_layers)
    raised = sum(layer.weights for layer in report.layers if layer.name in names)
    is_costly = raised > _COSTLY_SHARE * sum(layer.weights for layer in report.layers)
    findings = (finding for check in report.checks[:1] for finding in check.findings)
    guess = next((finding for finding in findings if finding.basis == ASSUMED), None)
    if guess is None or not (is_costly and searches_for_a_loss(report.recipe)):
        return text
    return (
        f"{text}. If you do not use {guess.output!r} as {guess.task}, state its kind "
        "(--output-kind): another task may need fewer such layers"
    )


def summarize(report: Evidence) -> str:
    """Return the report as lines of text, of which the first is the verdict."""
    report = without_lone_part(report)
    rows = [("Verdict", f"{report.verdict}: {report.reason}")]
    if report.goal_met is not None:
        rows.append(("Goal", describe_goal(report)))
    if report.description:
        rows.append(("Recipe", report.description))
    if report.rewrites:
        rows.append(("Rewrites", describe_rewrites(report)))
    if report.raised_layers:
        rows.append(("Fallback", _describe_fallback(report)))
    sizes = f"{format_bytes(report.float_bytes)} -> {format_bytes(report.quantized_bytes)}"
    rows.append(("Size", f"{sizes} ({report.shrink:.2f}x smaller)"))
    if report.speedup is not None:
        times = f"{_ms(report.float_latency_ms)} -> {_ms(report.quantized_latency_ms)}"
        label = "Latency" if report.decode_speedup is None else "Prompt"
        rows.append((label, f"{times} ({report.speedup:.2f}x float's speed)"))
    if report.decode_speedup is not None:
        times = f"{report.float_decode_ms:.3g} ms -> {report.quantized_decode_ms:.3g} ms a token"
        rows.append(("Decoding", f"{times} ({report.decode_speedup:.2f}x float's speed)"))
    if report.operators:
        shares = (f"{each.op_type} {each.share:.0%}" for each in report.operators[:_OPERATORS])
        rows.append(("Time in", ", ".join(shares)))
    rows.extend(("Faster", sentence) for sentence in report.suggestions)
    rows.extend(_output_rows(report))
    for check in report.checks[1:]:
        figure = check.findings[0].summary if check.findings else check.reason
        rows.append(("Checked", f"{counted(check.samples, 'sample')} {check.group}: {figure}"))
    rows.extend(("Unseen", note) for note in report.unchecked)
    rows.extend(deployment_rows(report))
    if any(layer.kernel for layer in report.layers):
        count = f"{report.integer_layers} of {len(report.layers)}"
        rows.append(("Kernels", f"{count} weighted nodes run on integers"))
    by_reason: dict[str, list[str]] = {}
    for layer in report.layers:
        if layer.reason:
            by_reason.setdefault(layer.reason, []).append(layer.name)
    rows.extend(("Float", f"{_some(names)}: {reason}") for reason, names in by_reason.items())
    constants = report.float_constants[:_MOST_ROWS]
    others = report.float_constants[_MOST_ROWS:]
    rows.extend(("Float", describe_constant(each, report)) for each in constants)
    if others:
        share = sum(each.bytes for each in others) / report.quantized_bytes
        rows.append(("Float", f"{_some([each.name for each in others])}: {share:.0%} of the file"))
    rows.extend(("Left out", line) for line in describe_left_out(report))
    rows.extend(("Warning", warning) for warning in report.warnings)
    lines = [f"{label:<8} {printable(text)}" for label, text in rows]
    for name, part in report.parts.items():
        details = summarize(without_repeats(part, report))
        lines += ["", f"{printable(name)}, alone", textwrap.indent(details, "  ")]
    return "\n".join(lines)
