"""Time a quantized model against its float original, for the report."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from nc_onnx.data.generation import decoding_step
from nc_onnx.errors import ModelError
from nc_onnx.graph.values import is_op, subgraphs_of
from nc_onnx.interface.signature import InputRole
from nc_onnx.measure.judge import Judge
from nc_onnx.measure.rules.sequences import Tokens
from nc_onnx.measure.timing import latencies
from nc_onnx.report.model import OperatorReport, Report
from nc_onnx.runtime.emulation import Runtime
from nc_onnx.runtime.session import Session

# Timing adds one run of each model for this many batches that were judged.
_BATCHES_PER_TIMED_ROUND = 12
# A batch that is quicker than this many milliseconds is always worth timing again.
_QUICK_MS = 20
# The profiler gets as many runs as fit in this many milliseconds, from one up to the most.
_PROFILING_MS = 1000
_MOST_PROFILED_RUNS = 3
# A run that takes longer is not profiled. In a loop, each turn adds a record for every node.
_LONGEST_PROFILED_MS = 10_000
_LONGEST_PROFILED_LOOP_MS = 250
_LISTED_OPERATORS = 10


def record_speed(
    report: Report, judge: Judge, reference: ir.Model, sessions: Sequence[Session], is_cold: bool
) -> Mapping[str, Any]:
    """Fill in the report's latencies: for a batch, and for a decoder also for one more token.

    Args:
        report: The report to fill in.
        judge: It has the samples, and the times that they took when they were judged.
        reference: The float model.
        sessions: Those of the float model and of the quantized one.
        is_cold: Whether these are other sessions than the judge has run.

    Returns:
        The batch that was timed.
    """
    batches = range(len(judge.samples))
    tokens = judge.signature.tokens
    has_cache = bool(judge.signature.with_role(InputRole.CACHE))
    is_decoder = tokens and (has_cache or any(isinstance(p.rule, Tokens) for p in judge.parts))
    lengths = [feed[tokens.name].size for feed in judge.samples] if tokens and is_decoder else []
    longest = [number for number in batches if not lengths or lengths[number] == max(lengths)]
    feed = judge.samples[longest[-1]]
    rounds = len(batches) // _BATCHES_PER_TIMED_ROUND
    # A few slow batches leave no room for more runs, so the times from judging them stand.
    times = [statistics.median(record[number] for number in longest) for record in judge.times]
    # They were taken at different moments, so a busy machine may be why a model seems slower.
    seems_slower = times[1] > times[0]
    if rounds or len(longest) < 3 or times[0] < _QUICK_MS or is_cold or seems_slower:
        # A cold session's first run is slow, which the median of three runs ignores.
        times = latencies(sessions, feed, max(3 if is_cold else 1, rounds))
    report.float_latency_ms, report.quantized_latency_ms = times
    step = decoding_step(reference, feed, judge.float_outputs(longest[-1])) if is_decoder else None
    if step is not None:
        with contextlib.suppress(ModelError):  # Not every decoder can go on from its own cache.
            times = latencies(sessions, step, rounds + 2)
            report.float_decode_ms, report.quantized_decode_ms = times
    return feed


def record_operators(
    report: Report, runtime: Runtime, model: ir.Model, feed: Mapping[str, Any]
) -> None:
    """Fill in the operators that take the most time, unless one more run would take long.

    Args:
        report: The report to fill in. It has the latencies.
        runtime: Where they were measured.
        model: The quantized model.
        feed: The batch that was timed.
    """
    latency = report.quantized_latency_ms
    has_loop = any(subgraphs_of(n) and not is_op(n, "If") for n in model.graph.all_nodes())
    if not latency or latency > (_LONGEST_PROFILED_LOOP_MS if has_loop else _LONGEST_PROFILED_MS):
        return
    runs = min(max(int(_PROFILING_MS / latency), 1), _MOST_PROFILED_RUNS)
    times = runtime.operator_times(model, feed, runs)
    total = sum(milliseconds for _, milliseconds in times.values())
    operators = [
        OperatorReport(op_type, nodes, milliseconds / total)
        for op_type, (nodes, milliseconds) in times.items()
        if milliseconds
    ]
    report.operators = sorted(operators, key=lambda each: -each.share)[:_LISTED_OPERATORS]
