"""Run a quantized model beside its float original, and fill in the report."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.loading import load_model
from nc_onnx.graph.normalize import normalize
from nc_onnx.measure.figures import LayerErrorReport
from nc_onnx.measure.judge import Judge
from nc_onnx.measure.layer_errors import measure_layers
from nc_onnx.measure.runtime import Runtime
from nc_onnx.report.model import Analysis, Report
from nc_onnx.runtime.data import Samples
from nc_onnx.runtime.kernels import layer_kernels
from nc_onnx.runtime.session import RuntimeOptions, Session

VERIFIED_BATCHES = 8
_ANALYSED_BATCHES = 4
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
    runtime: Runtime,
) -> None:
    """Load the result, run it on the `unseen` samples or else some others, and find its kernels."""
    if samples is None:
        Session(quantized, runtime.plain)
        report.warnings.append(
            "The result loads, but its accuracy and speed were not measured: that needs data "
            "(--data)."
        )
    else:
        checked = unseen or spread(samples, VERIFIED_BATCHES)
        compare_outputs(report, original, quantized, checked, runtime)
        report.held_out = unseen is not None
    record_kernels(report, quantized, origins, runtime.plain)


def attach_analysis(
    report: Report,
    reference: ir.Model,
    quantized: ir.Model,
    samples: Samples | None,
    runtime: Runtime,
    origins: Mapping[str, str] | None = None,
) -> None:
    """Let `report` measure its layers when first asked. Nothing runs now.

    With `origins`, `reference` is the very graph that was quantized, after any float rewrite.
    """
    if samples is None:
        return
    few = spread(samples, _ANALYSED_BATCHES)

    def measure() -> list[LayerErrorReport]:
        model = reference
        if origins is None:
            model = load_model(reference, check_weights=False)
            normalize(model)
        return measure_layers(model, quantized, few, runtime, origins)

    report._analysis = Analysis(measure)


def compare_outputs(
    report: Report,
    reference: ir.Model,
    candidate: ir.Model,
    samples: Samples,
    runtime: Runtime,
) -> None:
    """Record each output's error, and both models' latency."""
    sessions = Session(reference, runtime.plain), Session(candidate, runtime.plain)
    judge = Judge(reference, samples, runtime, session=sessions[0], caches=True)
    report.outputs = list(judge.verdict(candidate if runtime.is_emulated else sessions[1]).outputs)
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
