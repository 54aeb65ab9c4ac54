"""quantize(): from a model, a config and samples to a verified result."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import Any

import onnx

from nc_onnx.calibration.calibrator import Calibrator
from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import BaseConfig, ConfigLike, as_config
from nc_onnx.errors import ConfigError, NcOnnxWarning
from nc_onnx.graph.loading import ModelSource, model_fingerprint
from nc_onnx.graph.model import ONNXModel, read_any
from nc_onnx.graph.normalize import finalize
from nc_onnx.graph.saving import check_output_path, serialized_size
from nc_onnx.graph.spill import spilling
from nc_onnx.measure.runtime import Runtime
from nc_onnx.ops.conformance import check_result, check_source, custom_operators, provider_warnings
from nc_onnx.ops.targets import get_target
from nc_onnx.pipeline.context import Context
from nc_onnx.pipeline.dispatch import Job, dispatch, jobs_for
from nc_onnx.pipeline.garbage import collector_paused, free_earlier_models, note_model
from nc_onnx.pipeline.inputs import data_source, hold_out, load_data, reusable
from nc_onnx.pipeline.prepare import prepare
from nc_onnx.pipeline.result import PathLike, QuantizationResult
from nc_onnx.pipeline.settings import agreed, is_layer_wise, runtime_options, single
from nc_onnx.pipeline.verify import attach_analysis, verify_model
from nc_onnx.report.advice import add_warnings
from nc_onnx.report.model import Report
from nc_onnx.runtime.session import Provider, RuntimeOptions


def quantize(
    model: ModelSource | ONNXModel,
    output: PathLike | None = None,
    config: ConfigLike | None = None,
    *,
    data: Any = None,
    target: str = "cpu",
    verify: bool = True,
    statistics: Statistics | PathLike | None = None,
    providers: Sequence[Provider] | None = None,
    custom_op_libraries: Sequence[PathLike] = (),
    external_data: bool | None = None,
    in_memory: bool = False,
) -> QuantizationResult:
    """Quantize a model, and measure the result against it.

    Args:
        model: A path or a ModelProto. It is never changed.
        output: Where to save the result, if anywhere.
        config: A config, a sum of configs, their dict form, an algorithm's name or a JSON file.
            By default a recipe is chosen from the graph and the data.
        data: Samples for calibration and verification, or "random".
        target: The runtime or device to quantize for.
        verify: Whether to run the result beside the float model.
        statistics: Those of an earlier result, or their file.
        providers: The execution providers that calibration and verification run on.
        custom_op_libraries: Shared libraries with operators that the model uses.
        external_data: Whether weights go in a file of their own. By default, only over 2 GB.
        in_memory: Write no temporary file, so that nothing but `output` reaches the disk.
    """
    if output is not None and not isinstance(output, str | os.PathLike):
        raise ConfigError(f"output must be a path, not {output!r}. Pass a config as config=.")
    chosen = as_config("auto" if config is None else config)
    result = run(
        jobs_for(chosen),
        model,
        output,
        data=data,
        target=target,
        verify=verify,
        statistics=statistics,
        runtime=runtime_options(chosen, providers, custom_op_libraries, in_memory),
        external_data=external_data,
    )
    for message in result.report.warnings:
        warnings.warn(message, NcOnnxWarning, stacklevel=2)
    return result


def run_alone(algorithm: Any, model: ModelSource, config: BaseConfig, data: Any) -> onnx.ModelProto:
    """A staged algorithm, called as a plain function."""
    runtime = runtime_options(config)
    return run([(algorithm, config)], model, data=data, verify=False, runtime=runtime).model


def run(
    jobs: list[Job],
    model: ModelSource | ONNXModel,
    output: PathLike | None = None,
    *,
    data: Any = None,
    target: str = "cpu",
    verify: bool = True,
    statistics: Statistics | PathLike | None = None,
    runtime: RuntimeOptions,
    external_data: bool | None = None,
) -> QuantizationResult:
    configs = [single(config) for _, config in jobs]
    layer_wise = is_layer_wise(configs, runtime)
    with spilling("always" if layer_wise else "never" if runtime.in_memory else "huge models"):
        return _run(
            jobs, configs, model, output, data, target, verify, statistics, runtime, external_data
        )


def _run(
    jobs: list[Job],
    configs: list[BaseConfig],
    model: ModelSource | ONNXModel,
    output: PathLike | None,
    data: Any,
    target: str,
    verify: bool,
    statistics: Statistics | PathLike | None,
    runtime: RuntimeOptions,
    external_data: bool | None,
) -> QuantizationResult:
    profile = get_target(target)
    external_data = agreed(configs, "use_external_data_format", external_data)
    if external_data and output is None:
        raise ConfigError("External data needs an output path to be written beside.")
    # Only samples and statistics are ever held against the float model.
    is_compared = data_source(configs, data) is not None or statistics is not None
    free_earlier_models()
    with collector_paused():
        source, origin = read_any(model)
        if output is not None:
            check_output_path(output, origin)
        float_bytes = origin.size
        note_model(float_bytes)
        prepared = prepare(source, configs, keep_source=is_compared)
    original, working = prepared.reference, prepared.working
    notices = prepared.notices + check_source(working, profile)
    inherited = custom_operators(working)
    samples = load_data(configs, data, prepared, runtime.in_memory)
    fitted, unseen = hold_out(samples, configs)

    summaries = reusable(statistics, original)
    choice = "" if unseen is None or fitted is None else f"{len(fitted)} kept for fitting"
    calibrator = Calibrator(working, fitted, runtime, summaries, choice)
    context = Context(working, profile, fitted, runtime, calibrator, prepared.nodes)
    outcome = dispatch(
        context, [(job[0], c) for job, c in zip(jobs, prepared.configs, strict=True)]
    )
    quantized = context.model
    finalize(quantized)
    check_result(quantized, profile, inherited)
    providers = [p if isinstance(p, str) else p[0] for p in runtime.providers]
    context.warnings.extend(provider_warnings(quantized, providers))

    names = " + ".join(part.name for part in outcome.recipe.parts)
    report = Report(
        float_bytes,
        serialized_size(quantized) if output is None else 0,  # saving measures it
        outcome.recipe.to_recipe(),
        " ".join([f"{names}.", *context.notes]),
        profile.name,
        layers=outcome.layers,
        warnings=[*notices, *(samples.notices if samples else ()), *context.warnings],
        raised_layers=outcome.raised,
    )
    if verify:
        verify_model(
            report, original, quantized, outcome.origins, samples, unseen, Runtime(runtime, profile)
        )
    rewritten = outcome.reference is not None
    attach_analysis(
        report,
        outcome.reference or original,
        quantized,
        unseen or samples,
        Runtime(runtime, profile),
        outcome.origins if rewritten else None,
    )
    result = QuantizationResult(
        quantized,
        report,
        lambda: Statistics(model_fingerprint(original) if is_compared else "", summaries),
        origin,
    )
    if output is not None:
        with collector_paused():
            result.save(output, external_data=external_data)
    add_warnings(report)
    return result
