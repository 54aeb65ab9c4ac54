"""Quantize each model of a folder, and compare two folders."""

from __future__ import annotations

import filecmp
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from nc_onnx.config import BaseConfig, ConfigLike, as_config
from nc_onnx.errors import ConfigError, DataError, ModelError, NothingToQuantizeError, naming
from nc_onnx.files import DOCUMENT_SUFFIXES, read_document
from nc_onnx.fitting.settings import Arguments, Settings, Siblings
from nc_onnx.fitting.shared_weights import SharedWeights
from nc_onnx.fitting.stages import jobs_for
from nc_onnx.graph.loading import read_model
from nc_onnx.measure.criteria import Criteria
from nc_onnx.report.advice import add_warnings
from nc_onnx.report.model import Report
from nc_onnx.run.feeding import by_file
from nc_onnx.run.folder import read_folder
from nc_onnx.run.folder_result import FolderResult
from nc_onnx.run.result import PathLike, QuantizationResult
from nc_onnx.run.whole import Application
from nc_onnx.runtime.emulation import Runtime

#: `run` and `compare_models` of pipeline/run.py, which do the work for one file.
RunFile = Callable[..., QuantizationResult]
CompareFiles = Callable[..., Report]


def quantize_folder(
    run: RunFile,
    path: PathLike,
    output: PathLike | None,
    config: ConfigLike | None,
    arguments: Arguments,
    data: Any,
    verify: bool,
) -> FolderResult:
    """`config` is for all files, or maps their names to configs of their own."""
    named = configs_by_file(config, path)
    configs = named or {"": as_config("auto" if config is None else config)}
    if any(getattr(p, "calibration_data_reader", None) for c in configs.values() for p in c.parts):
        raise ConfigError("A folder's samples go in data=, and not in calibration_data_reader.")
    settings = Settings(configs[""].parts if named is None else [], arguments)
    if settings.axes or settings.integer_io:
        raise ConfigError("axes and integer_io change one model's interface. Give one file.")
    app = Application(path, output, data, settings.runtime, settings.criteria)
    if named is None and len(app.models) > 1:
        if any(getattr(part, "max_bytes", None) for part in configs[""].parts):
            raise ConfigError(
                "max_bytes is one file's budget, and the folder has several models. Give "
                "bits_per_weight, or a config for each file, or let tune share max_bytes out."
            )
        nodes = (node for model in app.models.values() for node in model.graph.all_nodes())
        types = {node.name: node.op_type for node in nodes if node.name}
        arguments = replace(arguments, siblings=Siblings(types, SharedWeights().rounding))
    postponed: list[Callable[[], None]] = []
    first, *others = app.sources.values()  # with several, every fit would have to stay in memory
    if is_late := verify and not others and settings.saves_first(output, first.size):
        arguments = replace(arguments, siblings=Siblings(finishing=postponed.append))

    def make(name: str, into: Path | None) -> QuantizationResult:
        own = configs.get("" if named is None else name, as_config("auto"))
        return quantize_part(run, app, name, into, own, arguments, verify)

    # A shared weight is fitted in the first file that has it, so those with samples lead.
    order = sorted(app.largest_first(app.models), key=lambda name: name not in app.feeding.samples)
    result = app.assemble(order, make, verify=verify and not is_late)
    for finish in postponed:
        finish()
        reports = {name: part.report for name, part in result.parts.items()}
        quantized = {name: part._model for name, part in result.parts.items()}
        result.report = app.report(reports, quantized, verify, set())
    add_warnings(result.report)
    return result


def configs_by_file(config: Any, path: PathLike) -> dict[str, BaseConfig] | None:
    """What a mapping or a recipe's file gives for each model, if it names any."""
    if isinstance(config, str | os.PathLike) and str(config).lower().endswith(DOCUMENT_SUFFIXES):
        with naming(os.fspath(config), ConfigError):
            config = read_document(config)
    named = by_file(config, read_folder(path))
    return None if named is None else {name: as_config(each) for name, each in named.items()}


def quantize_part(
    run: RunFile,
    app: Application,
    name: str,
    output: Path | None,
    config: BaseConfig,
    arguments: Arguments,
    verify: bool,
) -> QuantizationResult:
    """A file that the data passed by gets the default recipe, if `config` needs samples."""
    samples = app.feeding.samples.get(name)
    if arguments.output_kinds:
        arguments = replace(arguments, output_kinds=app.kinds_of(name))
    if output and app.data_files[name] and Settings(config.parts, arguments).external_data is None:
        arguments = replace(arguments, external_data=True)

    def attempt(config: BaseConfig) -> QuantizationResult:
        path = app.folder.path / name
        return run(jobs_for(config), path, arguments, output, data=samples, verify=verify)

    try:
        return attempt(config)
    except DataError:
        if name not in app.feeding.lacking:
            raise
    try:
        result = attempt(as_config("auto"))
    except DataError as error:
        raise NothingToQuantizeError("It has no samples, and the target needs some.") from error
    result.report.warnings.append("The config needs samples, so the default recipe took its place.")
    return result


def compare_folders(
    compare_models: CompareFiles,
    path: PathLike,
    other_path: PathLike,
    data: Any,
    runtime: Runtime,
    criteria: Criteria,
) -> Report:
    """Files are paired by name."""
    other = read_folder(other_path)
    app = Application(path, None, data, runtime, criteria)
    missing = [name for name in app.models if name not in other.models]
    needed = [name for name in missing if name in app.feeding.files.values()]
    if needed or len(missing) == len(app.models):
        raise ModelError(
            f"{other_path} has no {(needed or missing)[0]}. Files are paired by name: rename "
            "them, or compare one pair of files at a time."
        )
    parts = {}
    quantized = {}
    for name in (name for name in app.models if name not in missing):
        with naming(name, ModelError):
            loaded = read_model(other.path / name, check_weights=False)
            reference = app.models[name], app.sources[name]
            samples = app.feeding.samples.get(name)
            own = criteria.of(app.models[name])
            parts[name] = compare_models(reference, loaded, samples, runtime, own)
        quantized[name] = loaded[0]
    same = {name for name in parts if filecmp.cmp(app.folder.path / name, other.path / name, False)}
    report = app.report(parts, quantized, True, same if len(same) < len(parts) else set())
    report.unchecked.extend(f"{name} is not in {other_path}." for name in missing)
    add_warnings(report)
    return report
