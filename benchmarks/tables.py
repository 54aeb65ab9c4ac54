"""The tables of the docs, as Markdown."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import median

import numpy as np

from benchmarks import plan, truth
from benchmarks.findings import Findings, Row
from benchmarks.models import COMMON, FOLDERS, MODELS, WIDE
from benchmarks.recipes import OURS, RECIPES
from benchmarks.results import SOURCE
from benchmarks.targets import TARGETS

NOT_RUN = "Not measured."
#: SmolLM2-135M's weights, with its tied table counted once.
DECODER_WEIGHTS = 134_515_008


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a table. Rows that are too short get empty cells."""
    body = [[*row, *[""] * (len(titles) - len(row))] for row in rows]
    if not body:
        return NOT_RUN
    header, *lines = (
        "| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |"
        for row in (titles, *body)
    )
    return "\n".join([header, "|---" * len(titles) + "|", *lines])


def figure(value: float) -> str:
    """Return an error to two digits, or to three from 1 on."""
    digits = 2 if value < 1 else 3
    return np.format_float_positional(value, digits, unique=False, fractional=False, trim="-")


def _absence(findings: Findings, model: str, recipe: str) -> str:
    failure = findings.failure(model, recipe)
    return f"fails (`{failure.partition(':')[0]}`)" if failure else "not measured"


def setting(findings: Findings) -> str:
    packages = [package for recipe in RECIPES.values() for package in recipe.packages]
    packages += [target.package for target in TARGETS.values()]
    versions = {package: findings.depended_on(package) for package in packages}
    named = ", ".join(f"{package} {version}" for package, version in versions.items() if version)
    text = f"The processor is {findings.depended_on('processor')}. The packages are {named}."
    source = findings.depended_on(SOURCE)
    return f"{text} The source of nc_onnx has the hash `{source}`." if source else text


def _over_fastest(ours: Row, peers: list[Row]) -> float:
    return ours.speed / max(peer.speed for peer in peers)


def _contest(ours: Row, peers: list[Row]) -> list[str]:
    best = min(peers, key=lambda peer: peer.error)
    return [
        ours.model,
        MODELS[ours.model].task.error.title,
        figure(ours.error),
        f"{figure(best.error)} ({best.tool})",
        f"{ours.shrink:.2f}",
        f"{ours.speed:.2f}",
        f"{_over_fastest(ours, peers):.2f}",
    ]


_CONTEST = ("Model", "Error as", OURS, "Best peer", "Shrink", "Speed", "Over the fastest peer")


def headline(findings: Findings) -> str:
    contests = findings.contests()
    if not contests:
        return NOT_RUN
    speeds = [_over_fastest(*each) for each in contests]
    closer = sum(all(ours.error < peer.error for peer in peers) for ours, peers in contests)
    return (
        table(_CONTEST, (_contest(*each) for each in contests if each[0].model in COMMON))
        + f"\n\nOf all {len(contests)} models in the benchmark, {closer} have less error than any "
        f"peer's. They run at {min(speeds):.2f} to {max(speeds):.2f} times\nthe speed of the "
        f"fastest peer's model, and {median(speeds):.2f} times in the median."
    )


def defaults(findings: Findings) -> str:
    rows = ([*_contest(ours, peers), ours.verdict] for ours, peers in findings.contests())
    return table((*_CONTEST, "Verdict"), rows)


def _seconds(findings: Findings, row: Row) -> str:
    yardstick = findings.of("float_pass", row.model, plan.FLOAT)
    if yardstick and row.tool == OURS:
        return f"{row.seconds:.0f} ({row.seconds / yardstick['seconds']:.1f} passes)"
    return f"{row.seconds:.0f}"


def _every_tool(findings: Findings, models: Iterable[str]) -> str:
    lines = []
    for model in models:
        for recipe in (*plan.OUR_ROWS[model], *MODELS[model].peers):
            cells = [_absence(findings, model, recipe)]
            if row := findings.row(model, recipe):
                cells = [figure(row.error), f"{row.shrink:.2f}", f"{row.speed:.2f}"]
                cells += [_seconds(findings, row), row.peak_mb]
            lines.append([model, RECIPES[recipe].title, *cells])
    return table(("Model", "Tool", "Error", "Shrink", "Speed", "Seconds", "Peak MB"), lines)


def tools(findings: Findings) -> str:
    return _every_tool(findings, COMMON)


def tasks(findings: Findings) -> str:
    return _every_tool(findings, [*WIDE, *FOLDERS])


def batches(findings: Findings) -> str:
    """Return one table for the text models, and one for the vision models."""
    parts = []
    for reads_sentences in (True, False):
        titles = []
        lines = []
        for model in (name for name in COMMON if MODELS[name].reads_sentences == reads_sentences):
            for recipe in plan.OUR_ROWS[model]:
                one = findings.of("speed", model, recipe)
                two = findings.of("threads", model, recipe)
                if one and two:
                    titles = [title.capitalize() for title in one]
                    cells = [f"{one[title]:.2f} / {two[title]:.2f}" for title in one]
                    lines.append([model, RECIPES[recipe].method, *cells])
        parts.append(table(("Model", "Recipe", *titles), lines))
    return "\n\n".join(dict.fromkeys(parts))


def decoders(findings: Findings) -> str:
    lines = []
    for recipe in (*plan.OUR_ROWS["genai"], *MODELS["genai"].peers):
        cells = [_absence(findings, "genai", recipe)]
        if row := findings.row("genai", recipe):
            cells = [f"{8 * row.size / DECODER_WEIGHTS:.2f}", figure(row.error)]
            cells += [f"{row.over_float[w]:.2f} / {row.over_rival[w]:.2f}" for w in row.over_rival]
            cells += [f"{row.seconds:.0f}", row.peak_mb, row.verdict]
        lines.append([RECIPES[recipe].title, *cells])
    titles = ("Tool", "Bits a weight", "KL", "Prompts", "Decoding", "Seconds", "Peak MB", "Verdict")
    text = table(titles, lines)
    if long := findings.of("long", "genai", "int8-cache"):
        text += (
            f"\n\nAfter {long['tokens']:,} tokens, the 8-bit cache decodes at {long['speed']:.2f} "
            "times the default's speed."
        )
    return text


def scaling(findings: Findings) -> str:
    lines = []
    for case, (title, *sizes) in plan.SCALING.items():
        small, large = (findings.of("scaling", case, str(size)) for size in sizes)
        if small and large:
            lines.append(
                [
                    title,
                    " to ".join(f"{size:,}" for size in sizes),
                    f"{small['seconds']:.1f} to {large['seconds']:.1f}",
                    f"{large['seconds'] / small['seconds']:.1f}",
                    f"{small['peak_mb']} to {large['peak_mb']}",
                ]
            )
    return table(("What grows", "Size", "Seconds", "Times as long", "Peak MB"), lines)


def verdicts(findings: Findings) -> str:
    found = truth.cases(findings)
    if not found:
        return NOT_RUN
    cells: dict[str, dict[str, str]] = {}
    for case in found:
        recipe = RECIPES[case.recipe]
        column = recipe.method.partition(",")[0] if recipe.tool == OURS else recipe.tool
        cell = f"{figure(case.harm)} {case.verdict[0].upper()}" + " (wrong)" * case.is_wrong
        row = cells.setdefault(case.model, {})
        row[column] = f"{row[column]}, {cell}" if column in row else cell
    columns = list(dict.fromkeys(column for row in cells.values() for column in row))
    lines = []
    for model, row in cells.items():
        task = MODELS[model].task
        lines.append([model, task.harm.title, f"{task.good:g} / {task.bad:g}"])
        lines[-1] += [row.get(column, "") for column in columns]
    clear = [case for case in found if case.right_verdict]
    return (
        f"Of these {len(found)} models, {len(clear)} are clearly good or bad. "
        f"Wrong verdicts: {sum(case.is_wrong for case in found)}. "
        f"Unverified: {sum(case.verdict == 'unverified' for case in found)}, "
        f"of which clear: {sum(case.verdict == 'unverified' for case in clear)}.\n\n"
    ) + table(("Model", "Harm as", "Good / bad", *columns), lines)


def targets(findings: Findings) -> str:
    lines = []
    for name, target in TARGETS.items():
        for model in target.models:
            cells = [_absence(findings, model, name)]
            if ran := findings.of("target", model, name):
                made = findings.of("make", model, name)
                shrink = findings.of("answer", model, plan.FLOAT)["bytes"] / made["bytes"]
                if "speed" in ran:
                    how = f"{ran['speed']:.2f} of {target.rival or 'float'}'s speed"
                else:
                    how = f"left to the CPU: {', '.join(ran['on_cpu']) or 'nothing'}"
                cells = [figure(ran["error"]), ran["batches"], f"{shrink:.2f}", how]
            lines.append([f"`{name}`", model, *cells])
    text = table(("Target", "Model", "Error", "Batches", "Shrink", "Runs at"), lines)
    if tried := findings.of("releases", "all", "all"):
        right = sum(each["named"] == each["runs_from"] for each in tried["results"].values())
        text += (
            f"\n\nOf {len(tried['results'])} forms of result, run on each onnxruntime from "
            f"{tried['oldest']} to {tried['newest']}, {right} run from exactly the release\nthat "
            "their report names."
        )
    return text
