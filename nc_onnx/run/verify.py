"""The one place that reaches a verdict and finishes a report, for a file or a folder."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from packaging.version import Version

from nc_onnx.errors import ModelError
from nc_onnx.files import current_guard
from nc_onnx.interface.signature import Signature
from nc_onnx.measure.closeness import decibels
from nc_onnx.measure.doubts import GRAVITY, Doubt, conclude
from nc_onnx.measure.figures import Check, OutputReport, Word
from nc_onnx.progress import announce, log
from nc_onnx.report.advice import advice
from nc_onnx.report.model import Report
from nc_onnx.report.text import counted
from nc_onnx.run.application import ALONE, Application, about
from nc_onnx.run.candidate import Candidate
from nc_onnx.run.chain import Chain
from nc_onnx.run.examination import Examination, examine
from nc_onnx.run.sampling import Rows

Examinations = Mapping[str, Examination]
_CHAINED = "as a chain"
# This share of the loss that is allowed is a third of the tolerance.
_NEAR_THE_LIMIT = 0.1
# A search aims for four fifths of the tolerance, so this many times its loss is the whole of it.
_AT_THE_TOLERANCE = (5 / 4) ** 2


@dataclass
class ChainEvidence:
    """What was measured with each model fed the outputs of the quantized models before it."""

    findings: list[tuple[Word, str]]
    doubts: list[Doubt]
    warnings: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    outputs: list[OutputReport] = field(default_factory=list)
    calls: int = 0
    latencies: list[float] | None = None
    loss: float = 0.0
    may_pass: bool = False


class Verification:
    """The evidence on one set of quantized models, and what follows from it.

    Args:
        app: The float models and their samples.
        candidates: The quantized model for each of them.
        measure: False runs no model, and leaves the verdict "unverified".
        earlier: A verification of some of the same candidates, which are not examined again.
    """

    def __init__(
        self,
        app: Application,
        candidates: Mapping[str, Candidate],
        *,
        measure: bool = True,
        earlier: Verification | None = None,
    ) -> None:
        if measure:
            announce("Verifying")
        self._app = app
        self.candidates = dict(candidates)
        self._examined: dict[str, Examination] = {}
        for name, candidate in candidates.items():
            if earlier is not None and earlier.candidates[name] is candidate:
                self._examined[name] = earlier._examined[name]
            else:
                with about(name):
                    self._examined[name] = examine(candidate, measure=measure)
        self._chain = _run_as_chain(app, self._examined) if measure else None
        self.verdict, self.reason = _verdict(app, self._examined, self._chain)

    def imprecise(self) -> dict[str, bool]:
        """The models whose error keeps the verdict from "accurate", the one with most loss first.

        Each says whether it fails, by its verdict or its loss, or is only too near the limit to
        tell. A weakness of the samples is no model's fault.
        """
        found = {}
        for name, own in sorted(self._examined.items(), key=lambda item: -item[1].loss):
            evidence = self._evidence(name)
            if own.candidate.is_unchanged or not evidence.findings:
                continue
            verdict = conclude(evidence.findings, evidence.doubts)[0]
            max_loss = own.candidate.settings.criteria.max_loss
            # Far below the limit, only more samples can settle an open verdict.
            is_near = evidence.loss > _NEAR_THE_LIMIT * max_loss
            can_pass = is_near and all(doubt.is_imprecision for doubt in evidence.doubts)
            if verdict == "inaccurate" or (verdict == "unverified" and can_pass):
                found[name] = (
                    verdict == "inaccurate" or evidence.loss > _AT_THE_TOLERANCE * max_loss
                )
        return found

    def loss(self, name: str) -> float:
        """The model's loss, or that of the chain which it is a part of."""
        return self._evidence(name).loss

    def may_pass(self, name: str) -> bool:
        """Whether the model is not shown to be inaccurate, and is accurate in some reading."""
        evidence = self._evidence(name)
        return evidence.may_pass and conclude(evidence.findings, evidence.doubts)[0] != "inaccurate"

    def is_open_by_chance(self, name: str, step_db: float) -> bool:
        """Whether a loss within the tolerance is too uncertain to show a gain of `step_db`.

        That must be all that keeps the model from "accurate".
        """
        evidence = self._evidence(name)
        checks = evidence.checks if isinstance(evidence, ChainEvidence) else evidence.report.checks
        if evidence.doubts or not checks or conclude(evidence.findings, [])[0] != "unverified":
            return False
        most = _AT_THE_TOLERANCE * self.candidates[name].settings.criteria.max_loss
        losses = [
            None if finding.doubt else finding.figures.get("loss")
            for finding in checks[0].findings
            if finding.verdict != "accurate"
        ]
        return bool(losses) and all(
            loss is not None and loss.value <= most and decibels(loss.high, loss.low) > step_db
            for loss in losses
        )

    def _evidence(self, name: str) -> ChainEvidence | Examination:
        is_chained = name in self._app.evidence.files.values()
        return self._chain if self._chain and is_chained else self._examined[name]

    def report(self) -> Report:
        """Write the report, and log its warnings."""
        report = _report(self._app, self._examined, self._chain)
        report.verdict = self.verdict
        report.reason = self.reason
        if report.recipe:
            done = f"Quantized {'the folder.' if report.parts else f'with {report.description}'}"
            log(logging.INFO, f"{done} It is {report.shrink:.2f}x smaller.")
        for message in report.warnings:
            log(logging.WARNING, message)
        return report


def _alone(found: Examination) -> tuple[Word, str]:
    """The verdict on one model by its own checks."""
    if found.candidate.is_unchanged:
        return conclude([("accurate", "it is unchanged")], found.doubts)
    findings = found.findings
    split = found.candidate.split
    if split is not None and (written := split.samples.written):
        origin = f"in windows of {written.length} tokens that the float model wrote itself"
        findings = [(verdict, f"{reason}, {origin}") for verdict, reason in findings]
    return conclude(findings or [("unverified", Report.reason)], found.doubts)


def _named(name: str, text: str) -> str:
    return text if name == ALONE else f"{name}: {text}"


def _verdict(
    app: Application, examined: Examinations, chain: ChainEvidence | None
) -> tuple[Word, str]:
    """The gravest of the chain's verdict and those of the models outside the chain.

    A model that the application was seen not to run has no say.
    """
    feeding = app.evidence
    findings = [] if chain is None else [conclude(chain.findings, chain.doubts)]
    for name, found in examined.items():
        is_chained = chain is not None and name in feeding.files.values()
        is_plain_copy = found.candidate.is_unchanged and not found.doubts
        if not (is_chained or name in feeding.unused or is_plain_copy):
            verdict, reason = _alone(found)
            findings.append((verdict, _named(name, reason)))
    missing = [name for name in app.runs if name not in examined and name not in feeding.unused]
    doubts = [Doubt(f"the quantized folder has no {name}") for name in missing]
    return conclude(findings or [("unverified", "the samples reach no quantized model")], doubts)


def _run_as_chain(app: Application, examined: Examinations) -> ChainEvidence | None:
    """Replay the application's calls. None if no call is fed the output of another."""
    feeding = app.evidence
    files = {name: examined[name] for name in feeding.files.values()}
    is_converted = any(
        feeding.models[key] is not app.runs[n].model for key, n in feeding.files.items()
    )
    # With other inputs than were recorded, one model's own checks carry its state along.
    if not feeding.is_chained or (is_converted and len(files) == 1):
        return None
    doubts = [
        doubt if len(app.runs) == 1 else replace(doubt, reason=f"for {name}, {doubt.reason}")
        for name, found in files.items()
        for doubt in (*found.doubts, *_doubts_on_copy(found))
    ]
    settings = {name: found.candidate.settings for name, found in files.items()}
    rooms = {name: found.room for name, found in files.items() if found.room}
    chain = Chain(feeding, settings, rooms)
    quantized = {name: found.candidate.judged for name, found in files.items()}
    try:
        verdicts = chain.verdicts(quantized)
        is_timed = chain.runtime.has_speed and len(app.runs) > 1
        latencies = chain.latencies(quantized) if is_timed else None
    except ModelError as error:  # A length that depends on the data may have changed.
        alone = [(_alone(found)[0], _named(n, _alone(found)[1])) for n, found in files.items()]
        doubts = [Doubt("the files could not run as a chain")]
        warning = f"The quantized models cannot follow the float ones' calls. {error}"
        return ChainEvidence(alone, doubts, [warning])

    checks = [(name, verdict.check(_CHAINED)) for name, verdict in verdicts]
    checks.sort(key=lambda pair: -GRAVITY[pair[1].verdict])
    name, worst = checks[0]
    calls = len(chain.calls)
    extent = f"{counted(calls, 'call')} {_CHAINED}, in {counted(chain.runs, 'run')}"
    reason = _named(name, f"{worst.reason}; {extent}")
    findings = [(worst.verdict, reason)]
    # The chain has only some of the samples, and does not tell the held-out ones apart. So a model
    # whose outputs leave the application can still fail on its own checks.
    for end in dict.fromkeys(name for name, _ in checks):
        failures = (text for verdict, text in files[end].findings if verdict == "inaccurate")
        findings += [("inaccurate", _named(end, text)) for text in failures]
    outputs = [replace(o, name=_named(n, o.name)) for n, v in verdicts for o in v.outputs]
    details = [replace(f, output=_named(n, f.output)) for n, c in checks for f in c.findings]
    warnings = [
        _named(
            name,
            f"the input {state!r} looks like state, but was never an earlier output unchanged. It "
            "kept float's values, so error that builds up in it was not measured.",
        )
        for name, state in (chain.unfollowed_state().items() if len(app.runs) > 1 else ())
    ]
    check = Check(_CHAINED, worst.samples, worst.verdict, reason, details)
    loss = max(verdict.loss for _, verdict in verdicts)
    doubts = [replace(x, voids_failure=False) if loss > x.explained_loss else x for x in doubts]
    may_pass = all(verdict.may_pass for _, verdict in verdicts)
    return ChainEvidence(
        findings, doubts, warnings, [check], outputs, calls, latencies, loss, may_pass
    )


def _doubts_on_copy(found: Examination) -> list[Doubt]:
    """A copied file is not run by itself, but a chain may start from its samples."""
    candidate = found.candidate
    if not candidate.is_unchanged or candidate.split is None:
        return []
    rows = Rows(candidate.split, Signature(candidate.model))
    return list(rows.doubts(rows.fresh))


def _report(app: Application, examined: Examinations, chain: ChainEvidence | None) -> Report:
    parts = {name: current_guard().adopt(found.report) for name, found in examined.items()}
    notices = [f"{name}: {text}" for name, part in parts.items() for text in part.warnings]
    for name, part in parts.items():
        part.verdict, part.reason = _alone(examined[name])
        if len(app.runs) == 1 and chain is not None:  # The chain is one more check of this model.
            part.verdict, part.reason = conclude(chain.findings, chain.doubts)
            part.checks += chain.checks
            part.warnings += chain.warnings
        if not examined[name].candidate.is_unchanged:
            part.warnings = list(dict.fromkeys([*part.warnings, *advice(part)]))
    if app.layout is None:
        parts[ALONE].unchecked += app.evidence.notes
        return parts[ALONE]

    report = current_guard().adopt(_of_folder(app, parts))
    if chain is not None and chain.checks:
        first = parts[next(iter(app.evidence.files.values()))]
        report.runtime = first.runtime
        report.emulated = first.emulated
        report.checks = chain.checks
        report.outputs = chain.outputs
        report.samples = chain.calls
        report.float_latency_ms, report.quantized_latency_ms = chain.latencies or (None, None)
    if len(app.runs) == 1:
        report.warnings = [text for part in parts.values() for text in part.warnings]
    else:
        unfed = (name for name, found in examined.items() if found.candidate.split is None)
        changed = [name for name in unfed if not examined[name].candidate.is_unchanged]
        report.warnings = _lacking_samples(app, changed) + (chain.warnings if chain else [])
        report.warnings += [*notices, *advice(report)]
    return report


def _of_folder(app: Application, parts: dict[str, Report]) -> Report:
    """A folder's report, with what it takes from those of its files."""
    runtimes = (part.min_runtime for part in parts.values() if part.min_runtime)
    missing = [f"{name} is not in the quantized folder." for name in app.runs if name not in parts]
    return Report(
        sum(part.float_bytes for part in parts.values()),
        sum(part.quantized_bytes for part in parts.values()),
        {name: part.recipe for name, part in parts.items() if part.recipe},
        target=next((part.target for part in parts.values() if part.target), ""),
        unchecked=[*app.evidence.notes, *missing],
        min_runtime=max(runtimes, key=Version, default=""),
        parts=dict(parts),
    )


def _lacking_samples(app: Application, changed: list[str]) -> list[str]:
    """A warning for each cause for which quantized files got none of the data."""
    by_cause: dict[str, list[str]] = {}
    for name in changed:
        if name in app.evidence.lacking:
            by_cause.setdefault(app.evidence.lacking[name], []).append(name)
    return [
        f"{', '.join(names)} got no samples, and went unchecked. {cause}"
        for cause, names in by_cause.items()
    ]
