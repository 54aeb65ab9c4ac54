"""Gather the evidence on one quantized model, by running it beside its float original."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from nc_onnx.data import Samples
from nc_onnx.errors import ModelError
from nc_onnx.fitting.integer_cache import integer_caches, with_integer_caches
from nc_onnx.fitting.layer_reports import weighted_nodes
from nc_onnx.graph.default_inputs import default_inputs
from nc_onnx.graph.normalize import name_everything
from nc_onnx.graph.values import name_of
from nc_onnx.interface.signature import InputRole, Signature
from nc_onnx.interface.state import state_inputs
from nc_onnx.measure.blind_spots import float_constants, untaken_branches
from nc_onnx.measure.doubts import Doubt
from nc_onnx.measure.figures import Check, Word
from nc_onnx.measure.instability import instability
from nc_onnx.measure.judge import Judge, runs_by_block
from nc_onnx.measure.matching import first_layers, match_layers
from nc_onnx.measure.overfitting import has_overfitted
from nc_onnx.measure.verdict import FEWEST_SAMPLES, Verdict
from nc_onnx.ops.releases import checked_release, is_newer, oldest_runtime
from nc_onnx.report.model import Analysis, Report
from nc_onnx.report.text import counted
from nc_onnx.run.analysis import layer_errors
from nc_onnx.run.cache_costs import IntegerCacheSession, cache_report
from nc_onnx.run.candidate import Candidate
from nc_onnx.run.decoding import (
    AFTER_A_PROMPT,
    LONG_CONTEXT,
    TOKEN_BY_TOKEN,
    decoding_checks,
    decoding_doubts,
    decoding_notes,
    long_context_check,
)
from nc_onnx.run.holding_out import Split
from nc_onnx.run.linked_rows import linked_rows
from nc_onnx.run.offers import record_offers
from nc_onnx.run.one_batch import in_one_batch
from nc_onnx.run.sampling import SECOND_LOOK, Rows, affordable_batches, lacks_only_samples
from nc_onnx.run.speed import record_operators, record_speed
from nc_onnx.runtime.emulation import Runtime
from nc_onnx.runtime.kernels import Kernel
from nc_onnx.runtime.session import Session

_ALL = "all"
_HELD_OUT = "held out"
_SEEN = "seen in fitting"
_ONE_BATCH = "in one batch"
# From this many samples on, those held out have a verdict of their own.
_ENOUGH_HELD_OUT = 32


@dataclass
class Examination:
    """The evidence on one model. `verify` turns it into a verdict."""

    candidate: Candidate
    #: The candidate's report with the measurements added, but without a verdict or advice.
    report: Report
    #: The verdict and reason of each check that counts. It is empty if nothing was measured.
    findings: list[tuple[Word, str]] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    #: The judge's loss on the group of samples where it is highest.
    loss: float = 0.0
    #: Whether the model is accurate in some reading of each output.
    may_pass: bool = False
    #: How many batches verification could afford.
    room: int = 0


def examine(candidate: Candidate, *, measure: bool) -> Examination:
    """Load a quantized model and, given samples, compare it with the float one.

    Args:
        candidate: The model, and what is known about it.
        measure: False leaves the model unopened, and finds only what its graph shows.
    """
    found = _from_the_graph(candidate)
    if not measure:
        return found
    if candidate.is_unchanged:
        _try_to_load(found)
        return found
    needed = found.report.min_runtime
    if is_newer(needed, installed := checked_release(ort.__version__)):
        raise ModelError(
            f"The model needs onnxruntime {needed} for {oldest_runtime(candidate.model)[1]}, and "
            f"{installed} is installed. Upgrade it, or quantize with min_runtime={installed!r}."
        )
    emulation = candidate.settings.runtime
    try:
        own = emulation.of_target()
    except ImportError as error:
        found.report.unchecked.append(
            f"The target's own runtime is not installed ({error}). Install it to measure there."
        )
        own = emulation
    try:
        _measure(found, own)
    except ModelError as error:
        if own is emulation or own.stands_in:
            raise
        found = _from_the_graph(candidate)
        _measure(found, emulation)
        found.report.warnings.append(f"The result does not run on {own.name}. {error}")
        found.doubts.append(Doubt(f"only in emulation: {own.product} does not run the model"))
    return found


def _from_the_graph(candidate: Candidate) -> Examination:
    given = candidate.report
    notices = candidate.split.samples.notices if candidate.split else []
    report = replace(
        given,
        layers=list(given.layers),
        warnings=list(dict.fromkeys([*given.warnings, *notices])),
        unchecked=list(given.unchecked),
    )
    found = Examination(candidate, report)
    if not candidate.is_unchanged:
        report.float_constants = float_constants(candidate.reference, candidate.model)
        if candidate.split is not None:
            report._analysis = Analysis(lambda: layer_errors(candidate))
    report.min_runtime, cause = oldest_runtime(candidate.model)
    allowed = candidate.settings.target.min_runtime
    if allowed and is_newer(report.min_runtime, allowed):
        needs = f"it needs onnxruntime {report.min_runtime} for {cause}, and {allowed} must run it"
        found.doubts.append(Doubt(needs))
    return found


def _try_to_load(found: Examination) -> None:
    """A file that was only copied has no error, but the target must still be able to run it."""
    runtime = found.candidate.settings.runtime
    with contextlib.suppress(ImportError):
        runtime = runtime.of_target()
    try:
        runtime.open(found.candidate.model)
    except ModelError as error:
        found.report.warnings.append(f"It does not run on {runtime.name}. {error}")
        found.doubts.append(Doubt(f"{runtime.product} does not run it"))


def _measure(found: Examination, runtime: Runtime) -> None:
    candidate = found.candidate
    report = found.report
    float_names = _float_names(found)
    if candidate.split is not None:
        # The profiler's session is opened once those of the comparison have freed their memory.
        if (timed := _compare(found, candidate.split, runtime)) is not None:
            caches = integer_caches(candidate.model)
            profiled = candidate.model if caches else candidate.judged
            record_operators(report, runtime, profiled, with_integer_caches(timed, caches))
            record_offers(report, candidate, runtime)
    else:
        runtime.open(candidate.model)
        if report.goal_met is None:  # After tuning, the user's own evaluation has measured it.
            report.warnings.append(
                "The result loads, but its accuracy and speed were not measured: that needs data "
                "(--data)."
            )
    report.warnings.extend(runtime.warnings(candidate.model))
    if candidate.reference is not None:
        report.cache = cache_report(candidate.reference, candidate.model, runtime)
    report.runtime = runtime.name
    report.emulated = runtime.stands_in
    kernels = runtime.kernels(candidate.model)
    kernels = {float_names.get(name, name): kernel for name, kernel in kernels.items()}
    _record_kernels(report, kernels, runtime.product)


def _float_names(found: Examination) -> Mapping[str, str]:
    """The float layer that each quantized node stands for. Without a plan, they are matched up."""
    candidate = found.candidate
    if candidate.origins is not None or candidate.reference is None:
        return candidate.origins or {}
    normalized = candidate.normalized()
    found.report.layers = found.report.layers or weighted_nodes(normalized)
    name_everything(candidate.model)
    matches = match_layers(first_layers(normalized), candidate.model)
    return {name_of(node): layer for layer, node in matches.items()}


def _record_kernels(report: Report, kernels: Mapping[str, Kernel], product: str) -> None:
    for index, layer in enumerate(report.layers):
        if (kernel := kernels.get(layer.node)) is not None:
            reason = layer.reason or f"{product} runs it as a float {kernel.op_type}"
            report.layers[index] = replace(
                layer,
                kernel=kernel.op_type,
                integer=kernel.integer,
                reason="" if kernel.integer else reason,
            )


class _Look(NamedTuple):
    """A comparison on some samples, with the sessions that made it."""

    judge: Judge
    #: None if the float model is too large to be opened whole.
    floats: Session | None
    session: Session
    verdict: Verdict


def _look(candidate: Candidate, samples: Samples, runtime: Runtime) -> _Look:
    """Compare the models in new sessions, so that random operators draw the same numbers."""
    reference = candidate.reference
    assert reference is not None
    floats = None if runs_by_block(reference) else runtime.open_float(reference)
    judge = Judge(
        reference,
        samples,
        runtime,
        candidate.settings.criteria,
        session=floats,
        caches=True,
        float_runs=candidate.float_runs,
    )
    session = runtime.open(candidate.judged)
    return _Look(judge, floats, session, judge.verdict(session))


def _compare(found: Examination, split: Split, runtime: Runtime) -> Mapping[str, Any] | None:
    """Run both models on as many of the samples as verification can afford.

    Returns the batch on which their speed was measured, if it was.
    """
    candidate = found.candidate
    report = found.report
    reference = candidate.reference
    assert reference is not None
    samples = split.samples
    signature = Signature(reference)
    states = state_inputs(reference, signature)
    rows = Rows(split, signature)
    found.room = affordable_batches(
        candidate.normalized(), samples, signature, runtime.slowness, candidate.work_per_batch
    )
    # The steps of a stream must stay together, so that the state can be carried along.
    is_stream = len(samples) > 1 and any(np.any(samples[1].get(name)) for name in states)
    if not is_stream and (repeats := len(samples) - len(rows.fresh)):
        report.unchecked.append(f"{repeats} of {len(samples)} batches only repeat other samples.")

    criteria = candidate.settings.criteria
    available = len(samples) if is_stream else len(rows.fresh)
    count = available if candidate.verifies_all else found.room

    def choose(count: int) -> list[int]:
        return list(range(available))[:count] if is_stream else rows.choose(count)

    chosen = choose(count)
    look = _look(candidate, samples.subset(chosen), runtime)
    if count < available and lacks_only_samples(look.verdict, criteria.max_loss):
        del look  # This frees its sessions before others are opened.
        chosen = choose(SECOND_LOOK * count)
        look = _look(candidate, samples.subset(chosen), runtime)
    judge, floats, session, whole = look
    sessions = None if floats is None else (floats, session)

    unseen = [place for place, number in enumerate(chosen) if number in rows.unseen]
    is_static = any(layer.form.startswith("static") for layer in report.layers)
    groups = _groups(whole, unseen) if split.held_out or is_static else {_ALL: whole}
    together = sessions and in_one_batch(judge, sessions, candidate.model, found.room)
    if together is not None:
        groups[_ONE_BATCH] = together
    groups |= decoding_checks(judge, session, candidate.model)
    caches = integer_caches(candidate.model)
    if caches and (joined := long_context_check(judge, reference, floats, session)):
        groups[LONG_CONTEXT] = joined
    places = [split.origins[number] for number in chosen] if split.origins else chosen
    report.checks = [verdict.check(group, places) for group, verdict in groups.items()]
    report.held_out = bool(unseen) and groups[_HELD_OUT].is_steady
    pooled = groups[_HELD_OUT] if report.held_out else whole
    report.outputs = pooled.outputs
    report.samples = len(pooled.sizes)
    found.doubts += rows.doubts(chosen)
    if whole.loss > criteria.max_loss and (own := judge.on_itself):
        other_runs = (groups[name] for name in groups if name not in (_ALL, _HELD_OUT, _SEEN))
        found.doubts += instability([whole, *other_runs], own, criteria.max_loss)
    found.doubts += decoding_doubts(judge, report.checks[0].samples)
    if floats is not None:
        found.doubts += linked_rows(judge, floats)
    if candidate.is_fitted and not unseen:
        found.doubts.append(
            Doubt("it was calibrated on all of them: give more, in several batches")
        )
    elif candidate.is_fitted and not any(whole.sizes[place] for place in unseen):
        found.doubts.append(Doubt("those that calibration did not see give no result: give more"))
    _weigh_checks(found, groups)

    report.warnings.extend(untaken_branches(reference, judge.watched))
    report.unchecked.extend(decoding_notes(judge))
    _note_state(report, judge, states)
    _note_defaults(report, reference, judge)
    if sessions is None:
        report.unchecked.append(
            "The float model is too large to open whole, so it ran block by block and the two "
            "models' speeds were not compared."
        )
    elif runtime.has_speed:
        timed = runtime.to_time((reference, candidate.judged), sessions)
        if caches:  # Converting them is no part of its time.
            timed = timed[0], IntegerCacheSession(runtime.open_plain(candidate.model), caches)
        return record_speed(report, judge, reference, timed, is_cold=tuple(timed) != sessions)
    return None


def _groups(whole: Verdict, unseen: list[int]) -> dict[str, Verdict]:
    """The verdicts on all batches, on the held-out ones and on the others, the largest first."""
    seen = [place for place in whole.sizes if place not in unseen]
    apart = {_HELD_OUT: unseen, _SEEN: seen}
    groups = {group: whole.only(batches) for group, batches in apart.items() if batches}
    return {_ALL: whole, **groups} if len(groups) > 1 else groups


def _weigh_checks(found: Examination, groups: Mapping[str, Verdict]) -> None:
    """All samples count, and so do the held-out ones if they are enough. Others can only object."""
    checks = {check.group: check for check in found.report.checks}
    found.loss = max(verdict.loss for verdict in groups.values())
    found.may_pass = next(iter(groups.values())).may_pass
    unseen = checks.get(_HELD_OUT)
    is_overfitted = False
    if unseen and unseen.samples >= _ENOUGH_HELD_OUT and unseen.verdict != "unverified":
        found.findings.append((unseen.verdict, _with_extent(unseen)))
    elif _ALL in groups and unseen:
        apart = list(groups[_SEEN].sizes), list(groups[_HELD_OUT].sizes)
        is_overfitted = has_overfitted(groups[_ALL], *apart)
    # Fitting can only flatter a model, and a rare class may show among the fitted samples alone.
    whole = found.report.checks[0]
    found.findings.append((whole.verdict, _with_extent(whole)))
    if stepped := checks.get(TOKEN_BY_TOKEN):
        found.findings.append((stepped.verdict, _with_extent(stepped)))
    objectors = (_HELD_OUT, _ONE_BATCH, AFTER_A_PROMPT, LONG_CONTEXT)
    for other in filter(None, map(checks.get, objectors)):
        if other.verdict == "inaccurate" and other.samples >= FEWEST_SAMPLES:
            found.findings.append((other.verdict, _with_extent(other)))
        elif other.verdict == "inaccurate" or (other is unseen and is_overfitted):
            worse = f"{counted(other.samples, 'sample')} {other.group}"
            remedy = ": give more samples to calibrate on" if other is unseen else ""
            reason = f"on {worse}, {other.findings[0].summary}{remedy}"
            found.doubts.append(Doubt(reason, is_imprecision=True))


def _with_extent(check: Check) -> str:
    group = "" if check.group == _ALL else f" {check.group}"
    return f"{check.reason}; {counted(check.samples, 'sample')}{group}"


def _note_defaults(report: Report, reference: ir.Model, judge: Judge) -> None:
    for name in map(name_of, default_inputs(reference)):
        if not any(name in feed for feed in judge.samples):
            report.unchecked.append(f"No sample sets the input {name!r}, which kept its default.")


def _note_state(report: Report, judge: Judge, states: list[str]) -> None:
    """Say so if some inputs look like state, and no sample carried that state on."""
    carried = {name for links in judge.links for name in links}
    caches = {spec.name for spec in judge.signature.with_role(InputRole.CACHE)}
    if judge.last_tokens and judge.last_tokens.has_stepped:
        carried |= caches
    if not (left := [name for name in states if name not in carried]):
        return
    # A prompt computes what its cache would hold, so for a decoder little goes unseen.
    if caches.issuperset(left):
        report.unchecked.append("Each sample was read in one step, and not token by token.")
        return
    more = f", as do {len(left) - 1} more" if len(left) > 1 else ""
    report.warnings.append(
        f"The input {left[0]!r} looks like state that is fed back{more}, but no sample "
        "continues the one before it. Error that builds up in the state was not measured: for "
        "that, give the steps of a real run, in order."
    )
