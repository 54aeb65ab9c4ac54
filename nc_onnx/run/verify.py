"""Run a quantized model beside its float original, and fill in the report."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

import onnx_ir as ir
import onnxruntime as ort

from nc_onnx.errors import ModelError
from nc_onnx.fitting.fitted import Fitted
from nc_onnx.fitting.inputs import Inputs, held_out_places, weighted_nodes
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.normalize import name_everything, normalize
from nc_onnx.graph.spill import spilling
from nc_onnx.graph.values import name_of
from nc_onnx.measure.blind_spots import float_constants
from nc_onnx.measure.figures import LayerErrorReport, worst_layers
from nc_onnx.measure.layer_errors import measure_layers
from nc_onnx.measure.matching import first_layers, match_layers
from nc_onnx.ops.releases import checked_release, is_newer, oldest_runtime
from nc_onnx.precision.estimate import FEW_SAMPLES
from nc_onnx.report.model import Analysis, Report
from nc_onnx.run.examination import gather
from nc_onnx.runtime.emulation import Runtime
from nc_onnx.runtime.kernels import Kernel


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
    reference = inputs.reference
    samples = inputs.unseen or inputs.samples

    @functools.cache
    def normalized() -> ir.Model:
        assert reference is not None
        normalize(model := copy_model(reference))
        return model

    @spilling("never" if runtime.plain.in_memory else "huge models")
    def analyse() -> list[LayerErrorReport]:
        assert samples is not None
        few = samples.spread(FEW_SAMPLES)
        if fit is None:
            return measure_layers(normalized(), quantized, few, runtime, None)
        errors = measure_layers((fitted := fit()).model, quantized, few, runtime, origins)
        names = {entry.name for entry in worst_layers(errors)} - set(report.raised_layers)
        forms = fitted.remedies(names, few)
        return [replace(e, safer_form=forms[e.name]) if e.name in forms else e for e in errors]

    if samples is not None:
        report._analysis = Analysis(analyse)
    report.float_constants = float_constants(reference, quantized)
    report.min_runtime, cause = oldest_runtime(quantized)
    if not verify:
        return
    if is_newer(report.min_runtime, installed := checked_release(ort.__version__)):
        raise ModelError(
            f"The model needs onnxruntime {report.min_runtime} for {cause}, and {installed} is "
            f"installed. Upgrade it, or quantize with min_runtime={installed!r}."
        )
    names = dict(origins or {})
    if origins is None and reference is not None:
        report.layers = report.layers or weighted_nodes(normalized())
        name_everything(quantized)
        names = {
            name_of(n): x for x, n in match_layers(first_layers(normalized()), quantized).items()
        }
    try:
        own = runtime.of_target()
    except ImportError as error:
        own = runtime
        report.unchecked.append(
            f"The target's own runtime is not installed ({error}). Install it to measure there."
        )
    try:
        _measure(report, quantized, names, inputs, own)
    except ModelError as error:
        if own is runtime or own.stands_in:
            raise
        _measure(report, quantized, names, inputs, runtime)
        report.warnings.append(f"The result does not run on {own.name}. {error}")
        if report.verdict == "accurate":
            report.verdict = "unverified"
            report.reason += f", but only in emulation: {own.product} does not run the model"


def _measure(
    report: Report, quantized: ir.Model, names: Mapping[str, str], inputs: Inputs, runtime: Runtime
) -> None:
    """`report` changes only once nothing can fail any more."""
    found = None
    if inputs.reference is None or inputs.samples is None:
        runtime.open(quantized)
    else:
        held_out = _held_out(report, inputs)
        use_all = inputs.verifies_all
        models = inputs.reference, quantized
        found = gather(*models, inputs.samples, runtime, inputs.criteria, held_out, use_all=use_all)
    kernels = runtime.kernels(quantized)
    warnings = runtime.warnings(quantized)
    if found is None:
        report.warnings.append(
            "The result loads, but its accuracy and speed were not measured: that needs data "
            "(--data)."
        )
    else:
        found.warnings[:0] = report.warnings
        found.unchecked[:0] = report.unchecked
        vars(report).update(vars(found))
    report.warnings.extend(warnings)
    report.runtime = runtime.name
    report.emulated = runtime.stands_in
    _record_kernels(report, {names.get(n, n): k for n, k in kernels.items()}, runtime.product)


def _held_out(report: Report, inputs: Inputs) -> list[int] | None:
    """The batches that fitting did not see, or None if it took no samples."""
    if inputs.samples is not None and inputs.unseen is not None:
        return held_out_places(len(inputs.samples))
    return [] if any(layer.form.startswith("static") for layer in report.layers) else None


def _record_kernels(report: Report, kernels: Mapping[str, Kernel], product: str) -> None:
    for index, layer in enumerate(report.layers):
        if (kernel := kernels.get(layer.name)) is not None:
            reason = layer.reason or f"{product} runs it as a float {kernel.op_type}"
            report.layers[index] = replace(
                layer,
                kernel=kernel.op_type,
                integer=kernel.integer,
                reason="" if kernel.integer else reason,
            )
