"""One report for a folder: the verdict on the whole, and a part for each file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir
from packaging.version import Version

from nc_onnx.errors import ModelError
from nc_onnx.interface.signature import Signature
from nc_onnx.interface.state import state_inputs
from nc_onnx.measure.criteria import Criteria
from nc_onnx.measure.doubts import GRAVITY
from nc_onnx.measure.figures import Check, Word
from nc_onnx.measure.verdict import FEWEST_SAMPLES
from nc_onnx.report.model import Report
from nc_onnx.report.text import counted
from nc_onnx.run.chain import Chain
from nc_onnx.run.feeding import Feeding
from nc_onnx.runtime.emulation import Runtime

CHAINED = "as a chain"


def combine(parts: Mapping[str, Report], feeding: Feeding, copied: set[str]) -> Report:
    """The gravest part decides. A file that the application does not run has no say."""
    report = Report(
        sum(part.float_bytes for part in parts.values()),
        sum(part.quantized_bytes for part in parts.values()),
        {name: part.recipe for name, part in parts.items() if part.recipe},
        target=next((part.target for part in parts.values() if part.target), ""),
        unchecked=list(feeding.notes),
        min_runtime=max(
            (p.min_runtime for p in parts.values() if p.min_runtime), key=Version, default=""
        ),
        parts=dict(parts),
    )
    changed = [name for name in parts if name not in copied]
    used = [name for name in changed if not (feeding.calls and name in feeding.lacking)]
    if used:
        name = max(used, key=lambda each: GRAVITY[parts[each].verdict])
        report.verdict = parts[name].verdict
        report.reason = f"{name}: {parts[name].reason}"
    by_cause: dict[str, list[str]] = {}
    for name in filter(feeding.lacking.__contains__, changed):
        by_cause.setdefault(feeding.lacking[name], []).append(name)
    for cause, names in by_cause.items():
        report.warnings.append(f"{', '.join(names)} got no samples, and went unchecked. {cause}")
    return report


def all_warnings(report: Report) -> list[str]:
    """Those of a folder's parts too, but not that one is inaccurate alone: the folder says so."""
    named = ((name, part, text) for name, part in report.parts.items() for text in part.warnings)
    return [
        *report.warnings,
        *(f"{n}: {text}" for n, part, text in named if part.reason not in text),
    ]


def judge_chain(
    report: Report,
    feeding: Feeding,
    models: Mapping[str, ir.Model],
    quantized: Mapping[str, ir.Model],
    runtime: Runtime,
    criteria: Criteria,
) -> None:
    """Replace the parts' verdict by that on the application, and add its speed."""
    chain = Chain(feeding, models, runtime, criteria)
    try:
        verdicts = chain.verdicts(quantized)
        if runtime.has_speed:
            report.float_latency_ms, report.quantized_latency_ms = chain.latencies(quantized)
    except ModelError as error:  # as when a length that depends on the data has changed
        report.warnings.append(f"The quantized models cannot follow the float ones' calls. {error}")
        if report.verdict == "accurate":
            report.verdict = "unverified"
            report.reason = "the files could not run as a chain"
        return
    report.runtime = runtime.name
    report.emulated = runtime.stands_in
    checks = [(name, verdict.check(CHAINED)) for name, verdict in verdicts]
    checks.sort(key=lambda pair: -GRAVITY[pair[1].verdict])
    findings = [replace(f, output=f"{n}: {f.output}") for n, c in checks for f in c.findings]
    report.outputs = [replace(o, name=f"{n}: {o.name}") for n, v in verdicts for o in v.outputs]
    report.samples = len(chain.calls)
    name, worst = checks[0]
    extent = f"{counted(report.samples, 'call')} {CHAINED}, in {counted(chain.runs, 'run')}"
    report.verdict = worst.verdict
    report.reason = f"{worst.reason} of {name}; {extent}"
    report.checks = [Check(CHAINED, worst.samples, report.verdict, report.reason, findings)]
    if objection := _objection(report, feeding, {name for name, _ in checks}):
        report.verdict, report.reason = objection
    for name, inputs in chain.unfollowed().items():
        states = [n for n in state_inputs(models[name], Signature(models[name])) if n in inputs]
        if states:
            report.warnings.append(
                f"{name}: the input {states[0]!r} looks like state, but was never an earlier "
                "output unchanged. It kept float's values, so error that builds up in it was not "
                "measured."
            )


def _objection(report: Report, feeding: Feeding, ends: set[str]) -> tuple[Word, str] | None:
    """What a file's own checks show and the chain cannot, as on samples that were held out."""
    for name in feeding.files.values():
        part = report.parts[name]
        if name in ends and part.verdict == "inaccurate" and report.verdict != "inaccurate":
            return "inaccurate", f"{name}: {part.reason}"
    for name in feeding.files.values():
        checks = report.parts[name].checks
        if report.verdict == "accurate" and checks and checks[0].samples < FEWEST_SAMPLES:
            few = f"{name} had {counted(checks[0].samples, 'sample')}"
            return (
                "unverified",
                f"{report.reason}, but {few}, and it takes {FEWEST_SAMPLES} to tell",
            )
    return None
