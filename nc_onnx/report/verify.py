"""Run a quantized model beside its float original, and fill in the report."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import ModelError
from nc_onnx.progress import track
from nc_onnx.report.closeness import Closeness
from nc_onnx.report.model import Report
from nc_onnx.runtime.data import Samples
from nc_onnx.runtime.kernels import layer_kernels
from nc_onnx.runtime.session import RuntimeOptions, Session

VERIFIED_BATCHES = 8
INACCURATE_DB = 15.0
_LOW_AGREEMENT = 0.9
# Timing on a busy machine is no finer than this.
_SLOWER = 0.9
_TIMED_ROUNDS = (3, 15)
_TIMING_SECONDS = 1.0


def spread(samples: Samples, count: int) -> Samples:
    """At most `count` of the samples, evenly spaced."""
    indices = np.linspace(0, len(samples) - 1, min(count, len(samples)))
    return samples.subset(indices.round().astype(int).tolist())


def verify_model(
    report: Report,
    original: ir.Model,
    quantized: ir.Model,
    origins: dict[str, str],
    samples: Samples | None,
    unseen: Samples | None,
    runtime: RuntimeOptions,
) -> None:
    """Load the result, run it on the `unseen` samples or else some others, and find its kernels."""
    if samples is None:
        Session(quantized, runtime)
        report.warnings.append(
            "The result loads, but its accuracy and speed were not measured: that needs data "
            "(--data)."
        )
    else:
        checked = unseen or spread(samples, VERIFIED_BATCHES)
        compare_outputs(report, original, quantized, checked, runtime)
        report.held_out = unseen is not None
    record_kernels(report, quantized, origins, runtime)


def compare_outputs(
    report: Report,
    reference: ir.Model,
    candidate: ir.Model,
    samples: Sequence[Mapping[str, Any]],
    options: RuntimeOptions,
) -> None:
    """Record each output's error, and both models' latency."""
    sessions = Session(reference, options), Session(candidate, options)
    names = list(dict.fromkeys(sessions[0].output_names))
    if missing := set(names) - set(sessions[1].output_names):
        raise ModelError(
            f"The quantized model lacks the float model's outputs {sorted(missing)}. "
            "Check that the two belong together."
        )
    closeness = {name: Closeness() for name in names}
    for sample in track(samples, "Verifying"):
        wanted, got = (session.run(sample, names) for session in sessions)
        for name, pair in zip(names, zip(wanted, got, strict=True), strict=True):
            closeness[name].update(*pair)
    report.outputs = [measure.report(name) for name, measure in closeness.items()]
    report.samples = len(samples)
    report.float_latency_ms, report.quantized_latency_ms = _latencies(sessions, samples[-1])


def _latencies(sessions: Sequence[Session], sample: Mapping[str, Any]) -> list[float]:
    """Median milliseconds, the sessions taking turns so that they share the machine's noise."""
    times: list[list[float]] = [[] for _ in sessions]
    deadline = time.perf_counter() + _TIMING_SECONDS
    for round_number in range(_TIMED_ROUNDS[1]):
        if round_number >= _TIMED_ROUNDS[0] and time.perf_counter() > deadline:
            break
        for session, record in zip(sessions, times, strict=True):
            start = time.perf_counter()
            session.run(sample)
            record.append(1000 * (time.perf_counter() - start))
    return [statistics.median(record) for record in times]


def record_kernels(
    report: Report, candidate: ir.Model, origins: Mapping[str, str], options: RuntimeOptions
) -> None:
    """Record the kernel that onnxruntime gives each layer. `origins` maps new node names to old."""
    kernels = {origins.get(n, n): k for n, k in layer_kernels(candidate, options).items()}
    for index, layer in enumerate(report.layers):
        if (kernel := kernels.get(layer.name)) is not None:
            reason = layer.reason or f"onnxruntime runs it as a float {kernel.op_type}"
            report.layers[index] = replace(
                layer,
                kernel=kernel.op_type,
                integer=kernel.integer,
                reason="" if kernel.integer else reason,
            )


def add_warnings(report: Report) -> None:
    """Say plainly if the result is inaccurate, slower or no smaller."""
    poor = [o for o in report.outputs if o.sqnr_db is not None and o.sqnr_db < INACCURATE_DB]
    if poor:
        worst = min(poor, key=lambda output: output.sqnr_db or 0)
        report.warnings.append(
            f"The quantized model is inaccurate: output {worst.name!r} has an SQNR of "
            f"{worst.sqnr_db:.1f} dB, under {INACCURATE_DB:.0f}. Give the default recipe "
            "representative data, or use tune."
        )
    report.warnings.extend(
        f"The quantized model is inaccurate: only {output.agreement:.0%} of output "
        f"{output.name!r} equals the float model's. Check it on your task, or use tune."
        for output in report.outputs
        if output.agreement is not None and output.agreement < _LOW_AGREEMENT
    )
    if report.speedup is not None and report.speedup < _SLOWER:
        report.warnings.append(
            f"The quantized model is slower on this machine: {report.speedup:.2f} of float's "
            "speed. Measure it on the hardware that will run it."
        )
    if report.shrink <= 1:
        report.warnings.append(
            "The quantized file is no smaller than the float one: it has too few weights, or "
            "keeps them in float."
        )
