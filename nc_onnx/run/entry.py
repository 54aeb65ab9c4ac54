"""quantize() and compare(): from models and samples to a verified result."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import onnx_ir as ir

from nc_onnx.calibration.statistics import Key, Statistics, Summary
from nc_onnx.config import BaseConfig, ConfigLike, as_config
from nc_onnx.data import load_samples
from nc_onnx.errors import ConfigError, NcOnnxWarning
from nc_onnx.files import current_guard, guarded
from nc_onnx.fitting.checkpoint import check_work_dir
from nc_onnx.fitting.deployment import round_border
from nc_onnx.fitting.fit import fit
from nc_onnx.fitting.fitted import Built, Fitted
from nc_onnx.fitting.garbage import collector_paced, collector_paused
from nc_onnx.fitting.inputs import Inputs
from nc_onnx.fitting.settings import Arguments, Settings
from nc_onnx.fitting.stages import Job, jobs_for
from nc_onnx.graph.integer_border import expose_integers
from nc_onnx.graph.loading import ModelSource, copy_model, model_fingerprint, read_model
from nc_onnx.graph.model import ONNXModel, read_any
from nc_onnx.graph.saving import serialized_size
from nc_onnx.graph.source import Source
from nc_onnx.measure.criteria import AgreementFunction, Criteria
from nc_onnx.ops.targets import Target
from nc_onnx.progress import Progress, announce, log, reporting
from nc_onnx.report.advice import add_warnings
from nc_onnx.report.model import Report
from nc_onnx.run.folder import is_folder
from nc_onnx.run.quantizing import compare_folders, quantize_folder
from nc_onnx.run.reporting import all_warnings
from nc_onnx.run.result import PathLike, QuantizationResult
from nc_onnx.run.verify import examine
from nc_onnx.runtime.emulation import Runtime
from nc_onnx.runtime.session import Provider, RuntimeOptions


def quantize(
    model: ModelSource | ONNXModel,
    output: PathLike | None = None,
    config: ConfigLike | None = None,
    *,
    data: Any = None,
    target: str | Target = "cpu",
    verify: bool = True,
    statistics: Statistics | PathLike | None = None,
    providers: Sequence[Provider] | None = None,
    custom_op_libraries: Sequence[PathLike] = (),
    external_data: bool | None = None,
    min_runtime: str | None = None,
    axes: Mapping[str, int] | None = None,
    integer_io: bool | str = False,
    in_memory: bool = False,
    threads: int = 0,
    progress: Progress | None = None,
    output_kinds: Mapping[str, str] | None = None,
    agreement_fn: AgreementFunction | None = None,
    work_dir: PathLike | None = None,
) -> QuantizationResult:
    """Quantize a model or a folder of them, and measure the result against it.

    Args:
        model: A file or folder, a ModelProto or its bytes. It is never changed.
        output: Where to save the result, if anywhere.
        config: A config, a sum of configs, their dict form, an algorithm's name or a file.
            By default a recipe is chosen from the graph and the data. For a folder, `config` and
            `data` may also be mappings from the names of its files.
        data: Samples for calibration and verification, a recording, a text file, "random", or
            "generated" for what a language model writes by itself.
        target: The runtime or device to quantize for.
        verify: Whether to run the result beside the float model.
        statistics: Those of an earlier result, or their file.
        providers: The execution providers that calibration and verification run on.
        custom_op_libraries: Shared libraries with operators that the model uses.
        external_data: Whether weights go in a file of their own. By default, only over 2 GB.
        min_runtime: The oldest onnxruntime that must run the result, such as "1.17".
        axes: Sizes for free axes of the inputs, by their names.
        integer_io: True, "inputs" or "outputs": the result takes or gives integers.
        in_memory: Write no temporary file, so that nothing but `output` reaches the disk.
        threads: The threads of our sessions and pools. By default, one for each core.
        progress: Called with (step, done, total) as the run goes on. What it raises cancels it.
        output_kinds: Kinds by output name, such as "logits", in place of the recognised ones.
        agreement_fn: Judges in place of all rules. It takes one batch's float outputs and its
            quantized ones, and returns the share of answers that agree, or that differ.
        work_dir: A folder that keeps each fitted weight, so that the same call resumes.
    """
    if output is not None and not isinstance(output, str | os.PathLike):
        raise ConfigError(f"output must be a path, not {output!r}. Pass a config as config=.")
    with reporting(progress), guarded():
        running = target, providers, custom_op_libraries, external_data, in_memory, threads
        arguments = Arguments(*running, output_kinds, agreement_fn, work_dir=work_dir)
        arguments = replace(arguments, min_runtime=min_runtime, axes=axes, integer_io=integer_io)
        if not is_folder(model):
            jobs = jobs_for(as_config("auto" if config is None else config))
            result = run(
                jobs, model, arguments, output, data=data, verify=verify, statistics=statistics
            )
        elif statistics is not None:
            raise ConfigError("Statistics belong to one model. Give a folder its data.")
        else:
            result = quantize_folder(run, model, output, config, arguments, data, verify)
    for message in all_warnings(result.report):
        warnings.warn(message, NcOnnxWarning, stacklevel=2)
    return result


def run(
    jobs: list[Job],
    model: ModelSource | ONNXModel,
    arguments: Arguments,
    output: PathLike | None = None,
    *,
    data: Any = None,
    verify: bool = True,
    statistics: Statistics | PathLike | None = None,
) -> QuantizationResult:
    if all(part.name == "judge" for _, part in jobs):  # it says nothing of how to quantize
        jobs = [*jobs_for(as_config("auto")), *jobs]
    with guarded(model=output):
        settings = Settings([config for _, config in jobs], arguments)
        if settings.external_data and output is None:
            raise ConfigError("External data needs an output path to be written beside.")
        if settings.work_dir is not None:
            check_work_dir(settings.work_dir)
        announce("Loading the model")
        with collector_paused():
            loaded, source = read_any(model)
        settings.criteria.check_names(loaded)
        with collector_paced(len(loaded.graph), source.size):
            announce(f"Fitting {' + '.join(config.name for _, config in jobs)}")
            fitted = fit(jobs, loaded, source, settings, data, statistics)
            settings.criteria.check_samples(fitted.inputs.samples)
            announce("Building the quantized model")
            return conclude(fitted, fitted.build(last=True), output, verify=verify)


def conclude(
    fitted: Fitted,
    built: Built,
    output: PathLike | None,
    *,
    verify: bool,
    recipe: BaseConfig | None = None,
) -> QuantizationResult:
    """Save a build and verify it. `recipe` makes it, if that is not the fit's own."""
    inputs = fitted.inputs
    settings = fitted.settings
    recipe = recipe or fitted.recipe
    report = Report(
        inputs.source.size,
        serialized_size(built.model) if output is None else 0,  # saving measures it
        recipe.to_recipe(),
        " ".join([" + ".join(part.name for part in recipe.parts) + ".", *built.notes]),
        settings.target.name,
        layers=built.layers,
        warnings=built.warnings,
        raised_layers=built.raised,
    )
    if kinds := settings.criteria.kinds:  # they steered the search
        report.recipe.update(as_config({"judge": {"output_kinds": dict(kinds)}}).to_recipe())
    # Not `fitted.statistics`, through which the result would keep the whole fit alive.
    statistics = partial(_statistics, inputs.reference, fitted.context.calibrator.summaries)
    model = built.model
    if sides := settings.integer_io:  # the build is judged with the same rounding, on floats
        border = round_border(model, sides, inputs.samples, settings.target, settings.options)
        report.integer_io = expose_integers(model := copy_model(model), border)
    result = QuantizationResult(model, report, statistics, inputs.source, built.activations.copy)
    fit = None if built.origins is None else lambda: fitted

    def check() -> None:
        if verify:
            announce("Verifying")
        examine(report, built.model, built.origins, inputs, settings.runtime, fit, verify=verify)

    if not (is_saved_first := settings.saves_first(output, inputs.source.size)):
        check()
    if output is not None:
        announce("Saving")
        with collector_paused():
            result.save(output, external_data=settings.external_data)

    def finish() -> None:
        if is_saved_first:
            check()
        add_warnings(report)
        log(
            logging.INFO, f"Quantized with {report.description} It is {report.shrink:.2f}x smaller."
        )
        for message in report.warnings:
            log(logging.WARNING, message)

    settings.siblings.finishing(finish)
    return result


def _statistics(reference: ir.Model | None, summaries: dict[Key, Summary]) -> Statistics:
    return Statistics("" if reference is None else model_fingerprint(reference), summaries)


def compare(
    float_model: ModelSource,
    quantized_model: ModelSource,
    *,
    data: Any = None,
    providers: Sequence[Provider] = ("CPUExecutionProvider",),
    custom_op_libraries: Sequence[PathLike] = (),
    threads: int = 0,
    progress: Progress | None = None,
    output_kinds: Mapping[str, str] | None = None,
    agreement_fn: AgreementFunction | None = None,
) -> Report:
    """Compare sizes and kernels, and given `data`, outputs, latency and each layer's error.

    The other arguments are as for `quantize`.
    """
    with reporting(progress), guarded():
        criteria = Criteria(output_kinds or {}, agreement_fn)
        runtime = Runtime(RuntimeOptions(providers, custom_op_libraries, threads), None)
        if is_folder(float_model) and is_folder(quantized_model):
            return compare_folders(
                _compare_models, float_model, quantized_model, data, runtime, criteria
            )
        models = read_model(float_model), read_model(quantized_model, check_weights=False)
        return _compare_models(*models, data, runtime, criteria)


def _compare_models(
    float_model: tuple[ir.Model, Source],
    quantized_model: tuple[ir.Model, Source],
    data: Any,
    runtime: Runtime,
    criteria: Criteria,
) -> Report:
    reference, before = float_model
    criteria.check_names(reference)
    criteria.check_samples(data)
    candidate, after = quantized_model
    report = current_guard().adopt(Report(before.size, after.size))
    samples = (
        None
        if data is None
        else load_samples(data, reference, options=runtime.plain, source=before)
    )
    report.warnings.extend(samples.notices if samples else ())
    examine(
        report,
        candidate,
        None,
        Inputs(before, reference, samples, criteria, verifies_all=True),
        runtime,
    )
    add_warnings(report)
    return report
