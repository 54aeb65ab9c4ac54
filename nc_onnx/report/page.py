"""The report as one page that needs no script and no network. Every name goes through escape."""

from __future__ import annotations

import html
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from nc_onnx.measure.figures import UNQUANTIZED_DB, InputDistribution, worst_layers
from nc_onnx.measure.verdict import INACCURATE_DB, Verdict
from nc_onnx.report import advice
from nc_onnx.report.charts import distribution_chart, error_chart, escape
from nc_onnx.report.style import STYLE
from nc_onnx.report.text import checked_on, describe_goal, describe_length, format_bytes

if TYPE_CHECKING:
    from nc_onnx.report.model import Report, TrialReport

_OPEN_ROWS = 30
_NONE = "&ndash;"


def render(report: Report) -> str:
    tone, headline, detail = _verdict(report)
    recipe = report.description and f'<p class="soft">Recipe: {escape(report.description)}</p>'
    notices = "".join(f"<li>{escape(_without_snippet(text))}</li>" for text in report.warnings)
    sections = {
        "Error by layer": _errors(report),
        "Inputs of the worst layers": _distributions(report),
        "Trials": _trials(report),
        "Raised to a higher precision": _raised(report),
        "Config": _config(report),
        "Outputs": _outputs(report),
        "Layers and kernels": _layers(report),
    }
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<meta http-equiv="Content-Security-Policy"',
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>Quantization report: {headline}</title><style>{STYLE}</style></head><body>",
        f'<header class="{tone}"><h1>{headline}</h1><p>{escape(detail)}</p>{recipe}</header>',
        _figures(report),
        f"<ul>{notices}</ul>" if notices else "",
        *(f"<h2>{title}</h2>\n{body}" for title, body in sections.items() if body),
        "</body></html>\n",
    ]
    return "\n".join(parts)


def _without_snippet(warning: str) -> str:
    start, found, _ = warning.partition(advice.PASTE)
    return f"{start}with the config below." if found else warning


def _verdict(report: Report) -> tuple[str, str, str]:
    if report.goal_met is not None:
        tone, word = ("good", "met") if report.goal_met else ("bad", "missed")
        return tone, f"The goal was {word}", f"{describe_goal(report).capitalize()}."
    if not report.outputs:
        return "unsure", "Accuracy was not measured", "That needs data, and verification on."
    checked = f"Checked {checked_on(report)}"
    if poor := Verdict(report.outputs).inaccurate:
        return "bad", "The model is inaccurate", f"{checked}: {advice.fault_of(poor[0])}."
    if Verdict(report.outputs).unsettled or all(
        output.sqnr_db is None and output.agreement is None for output in report.outputs
    ):
        detail = f"{checked}. Some outputs cannot be compared by position."
        return "unsure", "Check the model on your task", detail
    detail = f"{checked}. Closeness is no substitute for your task's own metric."
    if advice.is_slower(report) or report.shrink <= 1:
        flaw = "slower here" if advice.is_slower(report) else "no smaller"
        return "unsure", f"The model is close to float, but {flaw}", detail
    return "good", "The model is close to float", detail


def _figures(report: Report) -> str:
    sizes = f"{format_bytes(report.float_bytes)} → {format_bytes(report.quantized_bytes)}"
    ratio, word = max((report.shrink, "smaller"), (1 / report.shrink, "larger"))
    cards = [("Size", f"{ratio:.2f}&times; {word}", sizes)]
    if report.speedup is not None:
        times = f"{report.float_latency_ms:.3g} ms → {report.quantized_latency_ms:.3g} ms"
        cards.append(("Speed", f"{report.speedup:.2f}&times;", times))
    if report.worst_sqnr_db is not None:
        but = " but the cache" * any(output.is_cache for output in report.outputs)
        note = f"the lowest of any output{but}"
        cards.append(("Output SQNR", _decibels(report.worst_sqnr_db), note))
    if any(layer.kernel for layer in report.layers):
        count = f"{report.integer_layers} of {len(report.layers)}"
        cards.append(("Integer kernels", count, "weighted nodes"))
    items = (f"<div><dt>{a}</dt><dd>{b}<small>{c}</small></dd></div>" for a, b, c in cards)
    return f"<dl>{''.join(items)}</dl>"


def _decibels(value: float | None) -> str:
    if value is None:
        return _NONE
    return "exact" if value >= UNQUANTIZED_DB else f"{value:.1f} dB"


def _number(value: float | None, spec: str) -> str:
    return _NONE if value is None else format(value, spec)


def _name(name: str, note: str = "") -> str:
    return f"<code>{escape(name)}</code>" + (f"<small>{escape(note)}</small>" if note else "")


def _table(columns: Mapping[str, str], rows: Iterable[Iterable[object]], what: str) -> str:
    """`columns` maps headings to styles. The cells are HTML already. A long table is folded."""
    head = "".join(f'<th class="{style}">{title}</th>' for title, style in columns.items())
    lines = [
        "".join(f'<td class="{s}">{cell}</td>' for s, cell in zip(columns.values(), r, strict=True))
        for r in rows
    ]
    body = "".join(f"<tr>{line}</tr>\n" for line in (head, *lines))
    table = f'<div class="wide"><table>{body}</table></div>'
    if len(lines) <= _OPEN_ROWS:
        return table if lines else ""
    return f"<details><summary>All {len(lines)} {what}</summary>{table}</details>"


def _errors(report: Report) -> str:
    errors = report.layer_errors
    if not errors:
        return '<p class="soft">Not measured: that needs data.</p>' if report.layers else ""
    notes = "".join(
        f'<p class="soft">{count} of {len(errors)} layers: {escape(note.rstrip("."))}.</p>'
        for note, count in Counter(e.note for e in errors if e.note).most_common(4)
    )
    if all(entry.own_sqnr_db is None for entry in errors):
        return notes
    if drop := advice.unexplained_drop(report):
        notes = f"<p>{escape(drop)}</p>{notes}"
    chart = error_chart(errors, {entry.name for entry in advice.culprits(report)})
    return (
        '<p class="soft">SQNR at each layer\'s output: higher is closer to float. The dashed line '
        f'is {INACCURATE_DB:.0f} dB.</p><p class="legend">'
        '<span><b class="own">●</b> Own: this layer alone quantized</span>'
        '<span><b class="blamed">●</b> Raise these first</span>'
        '<span><b class="accumulated">━</b> Accumulated: the whole model quantized</span></p>'
        f'<div class="wide">{chart}</div>{notes}'
    )


def _clipping(seen: InputDistribution) -> str:
    if seen.clipped is None:
        return "No fixed range: the input stays float, or is scaled on each run."
    share = f"{100 * seen.clipped:.2g}%" if seen.clipped else "none"
    if seen.clipped > 0.1:
        share = f"{seen.clipped:.0%}"
    return f"Step {seen.step:.3g}. Clipped: {share}."


def _distributions(report: Report) -> str:
    numbers = {entry.name: number for number, entry in enumerate(report.layer_errors, 1)}
    figures = []
    for entry in worst_layers(report.layer_errors):
        title = f"<b>{numbers[entry.name]}.</b> {_name(entry.name)}"
        own = f"Own SQNR {_decibels(entry.own_sqnr_db)}."
        plot = distribution_chart(entry.input) if entry.input else ""
        remark = (
            _clipping(entry.input)
            if entry.input
            else "It reads indices, or values that are not finite: nothing to plot."
        )
        figures.append(
            f"<figure><div>{title}</div>{plot}<figcaption>{own} {remark}</figcaption></figure>"
        )
    if not figures:
        return ""
    return (
        '<p class="soft">Counts of non-zero values, on a logarithmic scale. A shaded band is the '
        f'range that the integers cover.</p><div class="figures">{"".join(figures)}</div>'
    )


def _trial_row(trial: TrialReport) -> list[str]:
    result = '<b class="bad">failed</b>' if trial.error else "missed"
    return [
        escape(trial.number),
        escape(trial.description) + (f"<small>{escape(trial.error)}</small>" * bool(trial.error)),
        _number(trial.score, ".5g"),
        _number(trial.loss, ".3g"),
        format_bytes(trial.bytes) if trial.bytes else _NONE,
        f"{trial.seconds:.1f} s",
        '<b class="good">met</b>' if trial.met else result,
    ]


def _trials(report: Report) -> str:
    figures = dict.fromkeys(("Score", "Loss", "Size", "Time"), "number")
    columns = {"#": "number", "Recipe": "", **figures, "Goal": "word"}
    return _table(columns, map(_trial_row, report.trials), "trials")


def _raised(report: Report) -> str:
    return f"<p>{', '.join(map(_name, report.raised_layers))}</p>" if report.raised_layers else ""


def _snippet(recipe: dict[str, Any]) -> str:
    return f"<pre>{html.escape(json.dumps(recipe, indent=2), quote=False)}</pre>"


def _config(report: Report) -> str:
    usage = "Save it as a JSON file for <code>nc-onnx quantize --config</code>."
    blocks = []
    if report.recipe:
        blocks.append(("The recipe that made this model", advice.short_recipe(report)))
    if remedy := advice.remedy(report):
        recipe = "The same recipe" if report.recipe else "The default recipe"
        is_needed = report.goal_met is False or Verdict(report.outputs).inaccurate
        title = f"{recipe}, with the red layers raised"
        blocks.insert(0 if is_needed and not report.goal_met else 1, (title, remedy))
    shown = [f"<p>{title}. {usage}</p>{_snippet(recipe)}" for title, recipe in blocks[:1]]
    folded = [f"<details><summary>{t}</summary>{_snippet(r)}</details>" for t, r in blocks[1:]]
    return "".join([*shown, *folded])


def _outputs(report: Report) -> str:
    columns = {"Output": "", **dict.fromkeys(("SQNR", "Cosine", "Equal"), "number")}
    rows = [
        (
            _name(
                output.name, "a cache: not judged" if output.is_cache else describe_length(output)
            ),
            _decibels(output.sqnr_db),
            _number(output.cosine, ".4f"),
            _number(output.agreement, ".1%"),
        )
        for output in report.outputs
    ]
    return _table(columns, rows, "outputs")


def _layers(report: Report) -> str:
    errors = {entry.name: entry for entry in report.layer_errors}
    columns = {"#": "number", "Layer": "", "Weights": "number", "Kernel": "word"}
    columns.update(dict.fromkeys(("Own", "Accumulated") if errors else (), "number"))
    rows = []
    for number, layer in enumerate(report.layers, 1):
        entry = errors.get(layer.name)
        notes = "; ".join(filter(None, (layer.reason, entry.note if entry else "")))
        kernel = f"{escape(layer.kernel or layer.op_type)}<small>{escape(layer.form)}</small>"
        figures = (entry.own_sqnr_db, entry.accumulated_sqnr_db) if entry else (None, None)
        row = [number, _name(layer.name, notes), f"{layer.weights:,}", kernel]
        rows.append([*row, *map(_decibels, figures if errors else ())])
    kernels = Counter((layer.kernel, layer.integer) for layer in report.layers if layer.kernel)
    tally = ", ".join(
        f"{count} &times; {escape(kernel)} ({'integer' if is_integer else 'float'})"
        for (kernel, is_integer), count in kernels.most_common()
    )
    return (f"<p>onnxruntime runs {tally}.</p>" if tally else "") + _table(columns, rows, "layers")
