"""compare(): the report for any quantized model, whichever tool made it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from nc_onnx.graph.loading import ModelSource, read_model
from nc_onnx.graph.normalize import name_everything, normalize
from nc_onnx.graph.values import name_of
from nc_onnx.measure.matching import first_layers, match_layers
from nc_onnx.measure.runtime import Runtime
from nc_onnx.ops.layers import layers_of
from nc_onnx.pipeline.verify import attach_analysis, compare_outputs, record_kernels
from nc_onnx.report.advice import add_warnings
from nc_onnx.report.model import LayerReport, Report
from nc_onnx.runtime.data import load_samples
from nc_onnx.runtime.session import Provider, RuntimeOptions


def weighted_nodes(model: ir.Model) -> list[LayerReport]:
    """A blank entry for each node with a constant weight."""
    return [
        LayerReport(name_of(node), node.op_type, sum(layer.size for layer in layers))
        for node in model.graph.all_nodes()
        if (layers := layers_of(node))
    ]


def compare(
    float_model: ModelSource,
    quantized_model: ModelSource,
    *,
    data: Any = None,
    providers: Sequence[Provider] = ("CPUExecutionProvider",),
    custom_op_libraries: Sequence[str | os.PathLike[str]] = (),
) -> Report:
    """Compare sizes and kernels, and given `data`, outputs, latency and each layer's error."""
    options = RuntimeOptions(providers, custom_op_libraries)
    report = measure_pair(float_model, quantized_model, data, Runtime(options))
    if data is None:
        report.warnings.append("Accuracy and speed were not measured: that needs data (--data).")
    add_warnings(report)
    return report


def measure_pair(
    float_model: ModelSource,
    quantized_model: ModelSource,
    data: Any,
    runtime: Runtime,
) -> Report:
    """The figures of `compare` without its verdict."""
    reference, before = read_model(float_model)
    candidate, after = read_model(quantized_model, check_weights=False)
    report = Report(before.size, after.size, target=runtime.target.name if runtime.target else "")
    samples = None if data is None else load_samples(data, reference)
    if samples is not None:
        report.warnings.extend(samples.notices)
        compare_outputs(report, reference, candidate, samples, runtime)
    normalize(reference)
    report.layers = weighted_nodes(reference)
    name_everything(candidate)
    matches = match_layers(first_layers(reference), candidate)
    record_kernels(
        report, candidate, {name_of(n): name for name, n in matches.items()}, runtime.plain
    )
    attach_analysis(report, reference, candidate, samples, runtime)
    return report
