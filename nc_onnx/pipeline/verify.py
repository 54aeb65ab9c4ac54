"""Run a quantized model beside its float original, and fill in the report."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

import onnx_ir as ir

from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.normalize import name_everything, normalize
from nc_onnx.graph.spill import spilling
from nc_onnx.graph.values import name_of
from nc_onnx.measure.blind_spots import float_constants
from nc_onnx.measure.examination import gather
from nc_onnx.measure.figures import LayerErrorReport, worst_layers
from nc_onnx.measure.layer_errors import measure_layers
from nc_onnx.measure.matching import first_layers, match_layers
from nc_onnx.measure.runtime import Runtime
from nc_onnx.pipeline.fitted import Fitted
from nc_onnx.pipeline.inputs import Inputs, held_out_places, spread, weighted_nodes
from nc_onnx.precision.estimate import FEW_SAMPLES
from nc_onnx.report.model import Analysis, Report
from nc_onnx.runtime.kernels import layer_kernels
from nc_onnx.runtime.session import RuntimeOptions, Session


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
    """Fill in the verdict, latencies and kernels, and let `report` measure its layers if asked.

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
    report.float_constants = float_constants(reference, quantized)
    if not verify:
        return
    if reference is None or inputs.samples is None:
        Session(quantized, runtime.plain)
        report.warnings.append(
            "The result loads, but its accuracy and speed were not measured: that needs data "
            "(--data)."
        )
    else:
        held_out, use_all = _held_out(report, inputs), inputs.verifies_all
        found = gather(reference, quantized, inputs.samples, runtime, held_out, use_all=use_all)
        vars(report).update(vars(found), warnings=[*report.warnings, *found.warnings])
    names = dict(origins or {})
    if origins is None and reference is not None:
        report.layers = report.layers or weighted_nodes(normalized())
        name_everything(quantized)
        names = {
            name_of(n): x for x, n in match_layers(first_layers(normalized()), quantized).items()
        }
    _record_kernels(report, quantized, names, runtime.plain)


def _held_out(report: Report, inputs: Inputs) -> list[int] | None:
    """The batches that fitting did not see, or None if it took no samples."""
    if inputs.samples is not None and inputs.unseen is not None:
        return held_out_places(len(inputs.samples))
    return [] if any(layer.form.startswith("static") for layer in report.layers) else None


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
