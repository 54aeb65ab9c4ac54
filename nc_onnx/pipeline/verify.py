"""Run a quantized model beside its float original, and fill in the report."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.normalize import name_everything, normalize
from nc_onnx.graph.spill import spilling
from nc_onnx.graph.values import name_of
from nc_onnx.measure.figures import LayerErrorReport, worst_layers
from nc_onnx.measure.judge import Judge
from nc_onnx.measure.layer_errors import measure_layers
from nc_onnx.measure.matching import first_layers, match_layers
from nc_onnx.measure.runtime import Runtime
from nc_onnx.pipeline.fitted import Fitted
from nc_onnx.pipeline.inputs import Inputs, spread, weighted_nodes
from nc_onnx.precision.estimate import FEW_SAMPLES
from nc_onnx.report.model import Analysis, Report
from nc_onnx.runtime.data import Samples
from nc_onnx.runtime.kernels import layer_kernels
from nc_onnx.runtime.session import RuntimeOptions, Session

_TIMED_ROUNDS = (3, 15)
_TIMING_SECONDS = 1.0


def examine(
    report: Report,
    quantized: ir.Model,
    origins: Mapping[str, str] | None,
    inputs: Inputs,
    runtime: Runtime,
    fit: Callable[[], Fitted] | None = None,
    *,
    verify: bool = True,
) -> None:
    """Fill in the outputs, latencies and kernels, and let `report` measure its layers if asked.

    `origins` and `fit` are known for a model that we built from a plan.
    """
    reference, samples = inputs.reference, inputs.unseen or inputs.samples

    @functools.cache
    def normalized() -> ir.Model:
        assert reference is not None
        normalize(model := copy_model(reference))
        return model

    @spilling("never" if runtime.plain.in_memory else "huge models")
    def analyse() -> list[LayerErrorReport]:
        assert samples is not None
        few = spread(samples, FEW_SAMPLES)
        if fit is None:
            return measure_layers(normalized(), quantized, few, runtime, None)
        errors = measure_layers((fitted := fit()).model, quantized, few, runtime, origins)
        names = {entry.name for entry in worst_layers(errors)} - set(report.raised_layers)
        forms = fitted.remedies(names, few)
        return [replace(e, safer_form=forms[e.name]) if e.name in forms else e for e in errors]

    if samples is not None:
        report._analysis = Analysis(analyse)
    if not verify:
        return
    if reference is None or samples is None:
        Session(quantized, runtime.plain)
        report.warnings.append(
            "The result loads, but its accuracy and speed were not measured: that needs data "
            "(--data)."
        )
    else:
        _compare_outputs(
            report, reference, quantized, spread(samples, inputs.most_verified), runtime
        )
        report.held_out = inputs.unseen is not None
    names = dict(origins or {})
    if origins is None and reference is not None:
        report.layers = report.layers or weighted_nodes(normalized())
        name_everything(quantized)
        names = {
            name_of(n): x for x, n in match_layers(first_layers(normalized()), quantized).items()
        }
    _record_kernels(report, quantized, names, runtime.plain)


def _compare_outputs(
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


def _record_kernels(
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
