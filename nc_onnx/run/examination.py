"""Gather the evidence for one quantized model: which samples, which checks, and the one word."""

from __future__ import annotations

import contextlib
import math
import pickle
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.data import Samples, evenly
from nc_onnx.data.generation import decoding_step
from nc_onnx.errors import ModelError
from nc_onnx.interface.signature import Role, Signature
from nc_onnx.interface.state import state_inputs
from nc_onnx.measure.blind_spots import untaken_branches, weight_count
from nc_onnx.measure.criteria import Criteria
from nc_onnx.measure.figures import Check, OutputReport, Word
from nc_onnx.measure.judge import Judge, runs_by_block
from nc_onnx.measure.parts import samples_in
from nc_onnx.measure.rules.sequences import Tokens
from nc_onnx.measure.timing import latencies
from nc_onnx.measure.verdict import ACCURATE_LOSS, FEWEST_SAMPLES, Verdict
from nc_onnx.runtime.emulation import Runtime
from nc_onnx.runtime.session import Session

#: Verification takes as many batches as this many multiply-adds allow, by a rough count.
WORK_BUDGET = 2e11
_WORK_OF_ANY_BATCH = 2e8
# A convolutional network or vision transformer uses each weight about once for 16 x 16 pixels.
_PIXELS_PER_USE = 256
_BATCHES_PER_TIMED_ROUND = 12
_QUICK_MS = 20
#: From this many samples, those held out speak alone.
_ENOUGH_HELD_OUT = 32
_REALISTIC_BATCH = (32, 256)
_RANDOM = "they are random and say little of real inputs"
_SCALES_BY_BATCH = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")


@dataclass
class Examination:
    """The fields of a report that come from running both models."""

    verdict: Word
    reason: str
    checks: list[Check]
    outputs: list[OutputReport]
    samples: int
    held_out: bool
    unchecked: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    float_latency_ms: float | None = None
    quantized_latency_ms: float | None = None
    float_decode_ms: float | None = None
    quantized_decode_ms: float | None = None


def gather(
    reference: ir.Model,
    quantized: ir.Model,
    samples: Samples,
    runtime: Runtime,
    criteria: Criteria,
    held_out: Collection[int] | None,
    *,
    use_all: bool,
) -> Examination:
    """`held_out` numbers the batches that fitting did not see, and is None if it saw none."""
    signature = Signature(reference)
    room = affordable_samples(reference, samples, signature, runtime.slowness)
    states = state_inputs(reference, signature)
    chosen = list(range(len(samples)))
    if not use_all:
        is_stream = len(samples) > 1 and any(np.any(samples[1].get(name)) for name in states)
        chosen = chosen[:room] if is_stream else _choose(len(samples), held_out or (), room)
    floats = None if runs_by_block(reference) else runtime.open_float(reference)
    judge = Judge(reference, samples.subset(chosen), runtime, criteria, session=floats, caches=True)
    session = runtime.open(quantized)
    sessions = None if floats is None else (floats, session)
    whole = judge.verdict(session)

    groups = {"all": whole}
    unseen = [i for i, n in enumerate(chosen) if n in (held_out or ())]
    if held_out is not None:
        seen = sorted(set(range(len(chosen))) - set(unseen))
        apart = {"held out": unseen, "seen in fitting": seen}
        parts = {group: whole.only(batches) for group, batches in apart.items() if batches}
        groups = groups | parts if len(parts) > 1 else parts
    is_steady = bool(unseen) and groups["held out"].is_steady
    pooled = groups["held out"] if is_steady else whole
    if sessions and (together := _in_one_batch(judge, sessions, quantized, room)) is not None:
        groups["in one batch"] = together
    checks = [verdict.check(group, chosen) for group, verdict in groups.items()]
    found = Examination(
        *_conclusion(checks, _weakness(judge.samples, signature)),
        checks,
        pooled.outputs,
        len(pooled.sizes),
        is_steady,
    )
    found.warnings.extend(untaken_branches(reference, judge.watched))
    _note_state(found, judge, states)
    if sessions is None:
        found.unchecked.append(
            "The float model is too large to open whole, so it ran block by block and the two "
            "models' speeds were not compared."
        )
    elif runtime.has_speed:
        timed = runtime.to_time((reference, quantized), sessions)
        _time(found, judge, reference, timed, is_cold=tuple(timed) != sessions)
    return found


def affordable_samples(
    model: ir.Model, samples: Samples, signature: Signature, slowness: int = 1
) -> int:
    """How many batches fit the budget. It is counted, not timed, so a verdict repeats."""
    feeds = [samples[index] for index in {0, len(samples) // 2, len(samples) - 1}]
    uses = np.mean([_weight_uses(feed, signature) for feed in feeds])
    fitting = WORK_BUDGET // max(_WORK_OF_ANY_BATCH, weight_count(model) * uses * slowness)
    smallest = min(samples_in(feed, signature) for feed in feeds)
    return max(int(fitting), math.ceil(FEWEST_SAMPLES / smallest))


def _weight_uses(feed: Mapping[str, Any], signature: Signature) -> float:
    spec = signature.tokens or signature.lead
    if spec is None or not isinstance(given := feed.get(spec.name), np.ndarray) or given.ndim < 2:
        return 1
    if given.ndim > 3:
        return given.size / max(1, min(given.shape[1], given.shape[-1])) / _PIXELS_PER_USE
    if given.ndim == 3 or spec.is_integer:
        return math.prod(given.shape[:2])
    return given.size / _PIXELS_PER_USE if spec.fixed(1) is None else len(given)


def _choose(count: int, held_out: Collection[int], room: int) -> list[int]:
    """Held-out batches first, but always some that were seen, to show the difference."""
    unseen = evenly(sorted(held_out), room - room // 4)
    seen = sorted(set(range(count)) - set(held_out))
    return sorted(unseen + evenly(seen, room - len(unseen)))


def _in_one_batch(
    judge: Judge, sessions: Sequence[Session], model: ir.Model, room: int
) -> Verdict | None:
    """Run-time scales span a whole batch, so one loud sample coarsens the others."""
    signature = judge.signature
    first = judge.samples[0]
    rows = samples_in(first, signature)
    is_free = signature.lead and not signature.batch_size and not signature.lead.batch_axis
    if not is_free or rows >= _REALISTIC_BATCH[0] or any(judge.links):
        return None
    if not any(node.op_type in _SCALES_BY_BATCH for node in model.graph.all_nodes()):
        return None

    def shapes(feed: Mapping[str, Any]) -> list[Any]:
        return [(name, getattr(value, "shape", None)) for name, value in feed.items()]

    alike = [number for number, feed in enumerate(judge.samples) if shapes(feed) == shapes(first)]
    batches = alike[: min(_REALISTIC_BATCH[1] // rows, room // 4)]
    if len(batches) < 2 or not all(isinstance(value, np.ndarray) for value in first.values()):
        return None
    with contextlib.suppress(ModelError):  # some models declare a free batch axis, and lack one
        verdict = judge.verdict_in_one_batch(sessions[1], batches)
        if verdict is None or verdict.loss <= ACCURATE_LOSS:
            return verdict
        # The float model may itself mix its rows, or draw other random numbers for them.
        control = judge.verdict_in_one_batch(sessions[0], batches)
        return verdict if control is not None and control.loss < verdict.loss / 100 else None
    return None


def _weakness(samples: Samples, signature: Signature) -> str | None:
    """Why agreement on these samples says little."""
    if samples.synthetic:
        return _RANDOM

    def has_rows(value: Any, count: int) -> bool:
        return isinstance(value, np.ndarray) and value.shape[:1] == (count,)

    if signature.lead is None or signature.lead.batch_axis:
        return None
    distinct: set[int] = set()
    for feed in samples:
        count = samples_in(feed, signature)
        for row in range(count):
            own = [v[row] if has_rows(v, count) else v for v in feed.values()]
            distinct.add(hash(pickle.dumps(own)))
            if len(distinct) >= FEWEST_SAMPLES:
                return None
    return f"only {len(distinct)} of them differ, and it takes {FEWEST_SAMPLES} to tell"


def _conclusion(checks: list[Check], weakness: str | None) -> tuple[Word, str]:
    """All samples decide, unless those held out are enough. Any other check can object."""
    lead = checks[0]
    by_group = {check.group: check for check in checks}
    unseen = by_group.get("held out")
    if unseen and unseen.samples >= _ENOUGH_HELD_OUT and unseen.verdict != "unverified":
        lead = unseen
    word = lead.verdict
    for other in filter(None, (unseen, by_group.get("in one batch"))):
        if other.verdict == "inaccurate" and word != "inaccurate":
            lead = other
            word = "inaccurate" if other.samples >= FEWEST_SAMPLES else "unverified"
    group = "" if lead.group == "all" else f" {lead.group}"
    reason = f"{lead.reason}; {lead.samples} sample{'s' * (lead.samples != 1)}{group}"
    # Noise lies outside the ranges that real data calibrated, so a good model can fail on it.
    if (weakness and word == "accurate") or (weakness is _RANDOM and word == "inaccurate"):
        return "unverified", f"{reason}, but {weakness}"
    return word, reason


def _note_state(found: Examination, judge: Judge, states: list[str]) -> None:
    rolled = {name for links in judge.links for name in links}
    caches = {spec.name for spec in judge.signature.with_role(Role.CACHE)}
    if not (left := [name for name in states if name not in rolled]):
        return
    more = f", as do {len(left) - 1} more" if len(left) > 1 else ""
    # A prompt computes what its cache would hold, so for a decoder little goes unseen.
    (found.unchecked if caches.issuperset(left) else found.warnings).append(
        f"The input {left[0]!r} looks like state that is fed back{more}, but no sample "
        "continues the one before it. Error that builds up in the state was not measured: for "
        "that, give the steps of a real run, in order."
    )


def _time(
    found: Examination, judge: Judge, model: ir.Model, sessions: Sequence[Session], is_cold: bool
) -> None:
    batches = range(len(judge.samples))
    tokens = judge.signature.tokens
    has_cache = bool(judge.signature.with_role(Role.CACHE))
    is_decoder = tokens and (has_cache or any(isinstance(p.rule, Tokens) for p in judge.parts))
    lengths = [feed[tokens.name].size for feed in judge.samples] if tokens and is_decoder else []
    timed = [n for n in batches if not lengths or lengths[n] == max(lengths)]
    feed = judge.samples[timed[-1]]
    rounds = len(batches) // _BATCHES_PER_TIMED_ROUND
    # Few slow batches leave no room for more runs, and have been timed while they were judged.
    times = [statistics.median(record[n] for n in timed) for record in judge.times]
    if rounds or len(timed) < 3 or times[0] < _QUICK_MS or is_cold:
        # A session that the judge did not use is cold, which a median of three forgets.
        times = latencies(sessions, feed, max(3 if is_cold else 1, rounds))
    found.float_latency_ms, found.quantized_latency_ms = times
    step = decoding_step(model, feed, judge.float_outputs(timed[-1])) if is_decoder else None
    if step is not None:
        with contextlib.suppress(ModelError):  # not every decoder can go on from its own cache
            found.float_decode_ms, found.quantized_decode_ms = latencies(sessions, step, rounds + 2)
