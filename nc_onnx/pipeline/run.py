"""quantize(): from a model, a config and samples to a verified result."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from nc_onnx.calibration.calibrator import Calibrator
from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import BaseConfig, ConfigLike, as_config
from nc_onnx.errors import AlreadyQuantizedError, ConfigError, DataError, NcOnnxWarning
from nc_onnx.graph.editor import GraphEditor
from nc_onnx.graph.fused import split_fused_convs
from nc_onnx.graph.loading import ModelSource, load_model, model_fingerprint, source_size
from nc_onnx.graph.model import ONNXModel
from nc_onnx.graph.normalize import finalize, normalize
from nc_onnx.graph.saving import check_output_path, save_model, serialized_size, to_proto
from nc_onnx.ops.layers import find_layers
from nc_onnx.ops.roles import integer_weight_count
from nc_onnx.ops.targets import get_target
from nc_onnx.pipeline.context import Context
from nc_onnx.pipeline.dispatch import Job, dispatch, jobs_for
from nc_onnx.report.model import Report
from nc_onnx.report.verify import VERIFIED_BATCHES, add_warnings, verify_model
from nc_onnx.runtime.data import Samples, load_samples
from nc_onnx.runtime.session import Provider, RuntimeOptions

PathLike = str | os.PathLike[str]

_HOLD_OUT_ONE_IN = 16
_FEWEST_TO_HOLD_OUT_FROM = 4


class QuantizationResult:
    """The quantized model, the evidence for it, and the statistics that calibration collected."""

    def __init__(
        self, model: ir.Model, report: Report, statistics: Callable[[], Statistics]
    ) -> None:
        self._model, self._statistics = model, statistics
        self.report = report
        #: Where the model was last saved.
        self.path: Path | None = None

    @cached_property
    def model(self) -> onnx.ModelProto:
        return to_proto(self._model)

    @cached_property
    def statistics(self) -> Statistics:
        """Pass these to a later `quantize` of the same model, to spare it the calibration."""
        return self._statistics()

    def save(self, path: PathLike, *, external_data: bool | None = None) -> None:
        """Write the model atomically; with external data, by default, only if it needs any."""
        check_output_path(path, self._model)
        self.report.quantized_bytes = save_model(self._model, path, external_data=external_data)
        self.path = Path(path)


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
        runtime=_runtime_options(chosen, providers, custom_op_libraries),
        external_data=external_data,
    )
    for message in result.report.warnings:
        warnings.warn(message, NcOnnxWarning, stacklevel=2)
    return result


def run_alone(algorithm: Any, model: ModelSource, config: BaseConfig, data: Any) -> onnx.ModelProto:
    """A staged algorithm, called as a plain function."""
    runtime = _runtime_options(config, None, ())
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
    configs = [_single(config) for _, config in jobs]
    profile = get_target(target)
    external_data = _agreed(configs, "use_external_data_format", external_data)
    if external_data and output is None:
        raise ConfigError("External data needs an output path to be written beside.")
    original = load_model(model.ir_model if isinstance(model, ONNXModel) else model)
    original.meta["in_memory"] = runtime.in_memory
    if output is not None:
        check_output_path(output, original)
    working, notices = _prepare(original)
    samples = _load_data(configs, data, original, runtime)
    fitted, unseen = _hold_out(samples, configs)

    summaries = _reusable(statistics, original)
    choice = "" if unseen is None or fitted is None else f"{len(fitted)} kept for fitting"
    calibrator = Calibrator(working, fitted, runtime, summaries, choice)
    context = Context(working, profile, fitted, runtime, calibrator)
    outcome = dispatch(context, jobs)
    quantized = context.model
    finalize(quantized)

    names = " + ".join(part.name for part in outcome.recipe.parts)
    report = Report(
        source_size(original),
        serialized_size(quantized),
        outcome.recipe.to_recipe(),
        " ".join([f"{names}.", *context.notes]),
        profile.name,
        layers=outcome.layers,
        warnings=[*notices, *(samples.notices if samples else ()), *context.warnings],
    )
    if verify:
        verify_model(report, original, quantized, outcome.origins, samples, unseen, runtime)
    add_warnings(report)
    result = QuantizationResult(
        quantized, report, lambda: Statistics(model_fingerprint(original), summaries)
    )
    if output is not None:
        result.save(output, external_data=external_data)
    return result


def _single(config: BaseConfig) -> BaseConfig:
    variants = config.expand()
    if len(variants) > 1 or variants[0].to_dict() != config.to_dict():
        raise ConfigError(
            f"The {config.name} config lists alternatives for a field. Pick one, or search them "
            "with tune or expand()."
        )
    return config


def _agreed(configs: list[BaseConfig], field: str, argument: Any) -> Any:
    """The one value that an argument and the configs' fields of the same meaning give."""
    given = [argument, *(getattr(config, field, None) for config in configs)]
    values = [value for value in given if value is not None]
    if any(value is not values[0] and value != values[0] for value in values[1:]):
        raise ConfigError(f"{field} is set more than once, to different values. Set it once.")
    return values[0] if values else None


def _runtime_options(
    config: BaseConfig, providers: Sequence[Provider] | None, libraries: Sequence[PathLike]
) -> RuntimeOptions:
    if (single := _agreed(config.parts, "execution_provider", None)) is not None:
        providers = providers or [single]
        if list(providers) != [single]:
            raise ConfigError("providers and execution_provider disagree. Set only one of them.")
    providers = _agreed(config.parts, "providers", providers)
    return RuntimeOptions(("CPUExecutionProvider",) if providers is None else providers, libraries)


def _prepare(original: ir.Model) -> tuple[ir.Model, list[str]]:
    working = load_model(original, check_weights=False)
    working.meta.update(original.meta)
    normalize(working)
    split_fused_convs(GraphEditor(working))
    integers = integer_weight_count(working)
    if integers > sum(layer.size for layer in find_layers(working)):
        raise AlreadyQuantizedError(
            "The model is already quantized: its weights are stored as integers. Quantizing it "
            "again would only add error. Start from the float model."
        )
    partly = "Some weights of the model are already quantized. Those are left as they are."
    return working, [partly] if integers else []


def _load_data(
    configs: list[BaseConfig], data: Any, model: ir.Model, runtime: RuntimeOptions
) -> Samples | None:
    readers = [getattr(config, "calibration_data_reader", None) for config in configs]
    sources = {id(source): source for source in (data, *readers) if source is not None}
    if len(sources) > 1:
        raise ConfigError("Samples are given as both data= and calibration_data_reader. Give one.")
    limit = _agreed(configs, "calibration_sampling_size", None)
    for source in sources.values():
        return load_samples(source, model, limit=limit, in_memory=runtime.in_memory)
    return None


def _hold_out(
    samples: Samples | None, configs: list[BaseConfig]
) -> tuple[Samples | None, Samples | None]:
    """The samples to fit to, and those kept for verification. `verify` does not change them."""
    wanted = any(config.holds_out_samples for config in configs)
    if samples is None or not wanted or len(samples) < _FEWEST_TO_HOLD_OUT_FROM:
        return samples, None
    count = max(1, min(VERIFIED_BATCHES, len(samples) // _HOLD_OUT_ONE_IN))
    unseen = [(2 * index + 1) * len(samples) // (2 * count) for index in range(count)]
    fitted = [index for index in range(len(samples)) if index not in unseen]
    return samples.subset(fitted), samples.subset(unseen)


def _reusable(statistics: Statistics | PathLike | None, model: ir.Model) -> dict[Any, Any]:
    if statistics is None:
        return {}
    known = statistics if isinstance(statistics, Statistics) else Statistics.load(statistics)
    if known._model and known._model != model_fingerprint(model):
        raise DataError("The statistics were collected on another model. Calibrate this one.")
    return dict(known._summaries)
