"""Quantize each model of an application, and turn the quantized models into a result."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nc_onnx.config import BaseConfig, as_config
from nc_onnx.errors import (
    AlreadyQuantizedError,
    ConfigError,
    DataError,
    NcOnnxWarning,
    NothingToQuantizeError,
)
from nc_onnx.files import guarded
from nc_onnx.fitting.garbage import collector_paced
from nc_onnx.fitting.settings import Arguments, Settings
from nc_onnx.fitting.shared_weights import SharedWeights
from nc_onnx.fitting.stages import jobs_for
from nc_onnx.graph.loading import ModelSource
from nc_onnx.graph.model import ONNXModel
from nc_onnx.precision.budget import NoRoomError
from nc_onnx.progress import announce
from nc_onnx.report.model import Report
from nc_onnx.run.application import ALONE, Application, Configs, about, config_for
from nc_onnx.run.candidate import Candidate
from nc_onnx.run.folder import PathLike
from nc_onnx.run.raising import is_default, make_accurate
from nc_onnx.run.result import OneModel, QuantizationResult, WholeFolder
from nc_onnx.run.run import StatisticsSource
from nc_onnx.run.verify import Verification

#: Each model's quantized counterpart, by the model's name.
Candidates = dict[str, Candidate]
#: A model with at most this share of a folder's bytes may stay outside the folder's budget.
_TINY_SHARE = 0.01


def run_quantization(
    model: ModelSource | ONNXModel,
    output: PathLike | None,
    configs: Configs,
    arguments: Arguments,
    *,
    data: Any = None,
    measure: bool = True,
    statistics: StatisticsSource | None = None,
    writes_text: bool = False,
) -> QuantizationResult:
    """Open, quantize, verify and save: all that `quantize` does, short of issuing warnings."""
    with guarded():
        app = Application.open(
            model, arguments, configs=configs, data=data, output=output, writes_text=writes_text
        )
        if statistics is not None and len(app.runs) > 1:
            raise ConfigError("Statistics belong to one model. Give a folder its data.")
        app.require_samples_to_judge()
        for name in app.runs:
            if (
                output is None
                and Settings(config_for(configs, name).parts, arguments).external_data
            ):
                raise ConfigError("External data needs an output path to be written beside.")
        nodes = max(len(run.model.graph) for run in app.runs.values())
        with collector_paced(nodes, sum(run.source.size for run in app.runs.values())):
            candidates = quantize_all(app, configs, statistics, last=app.layout is None)
            verified = verify_quantized(app, candidates, configs, measure=measure)
            result = QuantizationResult(*deliver(app, verified))
        if output is not None:
            announce("Saving")
            result.save(output)
        return result


def quantize_all(
    app: Application,
    configs: Configs,
    statistics: StatisticsSource | None = None,
    *,
    last: bool = False,
) -> Candidates:
    """Quantize each model with its config.

    Args:
        app: The models and their samples.
        configs: With one config for all files, a weight that several hold is fitted only once.
        statistics: Those of an earlier calibration, if there is only one model.
        last: Whether the float models are of no further use, and may be quantized in place.
    """
    shared = None
    if len(app.runs) > 1 and not isinstance(configs, Mapping):
        if any(getattr(part, "max_bytes", None) for part in config_for(configs, ALONE).parts):
            raise ConfigError(
                "max_bytes is one file's budget, and the folder has several models. Give "
                "bits_per_weight, or a config for each file, or let tune share max_bytes out."
            )
        shared = SharedWeights()

    def make(name: str) -> Candidate:
        def attempt(config: BaseConfig) -> Candidate:
            return app.runs[name].quantize(jobs_for(config), statistics, shared=shared, last=last)

        try:
            return attempt(config_for(configs, name))
        except NoRoomError as error:
            # The nodes of a tiny model take more bytes than its few weights are allowed.
            total = sum(run.source.size for run in app.runs.values())
            if shared is None or app.runs[name].source.size > _TINY_SHARE * total:
                raise
            raise NothingToQuantizeError("It is too small to meet the budget.") from error
        except DataError:
            if name not in app.feeding.lacking:
                raise
        return without_samples(attempt, replaces_config=True)

    # A shared weight is fitted in the first file that has it, so the files with samples lead.
    order = sorted(app.largest_first(app.runs), key=lambda name: name not in app.feeding.samples)
    return make_each(app, order, make)


def without_samples(
    attempt: Callable[[BaseConfig], Candidate], *, replaces_config: bool = False
) -> Candidate:
    """Give the default recipe to a folder's file that got none of the data."""
    try:
        candidate = attempt(as_config("auto"))
    except DataError as error:
        raise NothingToQuantizeError("It has no samples, and the target needs some.") from error
    if replaces_config:
        warning = "The config needs samples, so the default recipe took its place."
        candidate.report.warnings.append(warning)
    return candidate


def make_each(
    app: Application, order: Iterable[str], make: Callable[[str], Candidate]
) -> Candidates:
    """Call `make` for the models in this order. A folder's file that it refuses is copied."""
    made = {}
    refusal = None
    for name in order:
        with about(name):
            try:
                made[name] = make(name)
            except (NothingToQuantizeError, AlreadyQuantizedError) as error:
                if name == ALONE:
                    raise
                made[name] = app.runs[name].unchanged(f"Copied. {error}")
                refusal = type(error)(f"No model of the folder was quantized. {name}: {error}")
    if refusal is not None and all(each.is_unchanged for each in made.values()):
        raise refusal
    return {name: made[name] for name in app.runs}


def verify_quantized(
    app: Application, candidates: Candidates, configs: Configs, *, measure: bool
) -> Verification:
    """Verify the models that these configs gave, and make the default recipe's accurate.

    Without `measure`, the default's are still measured, unless their search has shown them good.
    """
    own = [name for name in candidates if is_default(config_for(configs, name))]
    unknown = [name for name in own if not candidates[name].is_known_good]
    if not measure and all(
        candidates[n].split is None or candidates[n].is_unchanged for n in unknown
    ):
        return Verification(app, candidates, measure=False)
    verified = make_accurate(app, Verification(app, candidates), own, is_reported=measure)
    return verified if measure else Verification(app, verified.candidates, measure=False)


def deliver(app: Application, verified: Verification) -> tuple[OneModel | WholeFolder, Report]:
    """What a result is made from: the verified models, and their report."""
    report = verified.report()
    candidates = verified.candidates

    def content(name: str) -> OneModel:
        made = candidates[name]
        source = app.runs[name].source
        external_data = made.settings.external_data
        return OneModel(made.model, source, external_data, made.statistics, made.activations)

    if app.layout is None:
        return content(ALONE), report
    # A file with nothing to quantize is copied, unless it was given another interface.
    changed = (
        n for n, made in candidates.items() if not made.is_unchanged or app.runs[n].is_converted
    )
    parts = {name: QuantizationResult(content(name), report.parts[name]) for name in changed}
    report.left_out = dict(app.layout.left_out)
    return WholeFolder(app.layout, parts), report


def warn(report: Report) -> None:
    """Issue a report's warnings, as from the line that called the entry point."""
    for message in report.warnings:
        warnings.warn(message, NcOnnxWarning, stacklevel=3)
