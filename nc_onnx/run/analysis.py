"""Measure each layer's error, which a report does only when it is asked for."""

from __future__ import annotations

from dataclasses import replace

from nc_onnx.calibration.sampled_inputs import FEW_SAMPLES
from nc_onnx.choosing.harm import remedies
from nc_onnx.graph.spill import spilling
from nc_onnx.measure.figures import LayerErrorReport, worst_layers
from nc_onnx.measure.layer_errors import measure_layers
from nc_onnx.run.candidate import Candidate


def layer_errors(candidate: Candidate) -> list[LayerErrorReport]:
    """Each layer's error on a few samples. The worst also get the safer form that would help."""
    split = candidate.split
    assert split is not None
    samples = (split.unseen or split.samples).spread(FEW_SAMPLES)
    runtime = candidate.settings.runtime
    with spilling("never" if runtime.plain.in_memory else "huge models"):
        if candidate.origins is None or candidate.fitted is None:
            return measure_layers(candidate.normalized(), candidate.judged, samples, runtime, None)
        fitted = candidate.fitted()
        quantized = candidate.judged
        if candidate.report.rewrites and candidate.unfinished is not None:
            quantized = candidate.unfinished()
        errors = measure_layers(fitted.model, quantized, samples, runtime, candidate.origins)
        worst = {entry.name for entry in worst_layers(errors)}
        forms = remedies(fitted, worst - set(candidate.report.raised_layers), samples)
    return [replace(e, safer_form=forms[e.name]) if e.name in forms else e for e in errors]
