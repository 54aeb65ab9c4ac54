"""Read the quantized models that `compare` is given, and pair them with the float ones."""

from __future__ import annotations

import filecmp
import sys
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import ModelError
from nc_onnx.fitting.integer_cache import integer_caches
from nc_onnx.fitting.integer_io import with_float_io
from nc_onnx.graph.integer_border import float_border
from nc_onnx.graph.loading import ModelSource, read_model
from nc_onnx.graph.values import name_of
from nc_onnx.interface.caches import is_cache
from nc_onnx.ops.roles import integer_weight_count
from nc_onnx.report.model import Report
from nc_onnx.run.application import ALONE, Application, about
from nc_onnx.run.candidate import Candidate
from nc_onnx.run.folder import is_folder, read_folder
from nc_onnx.run.result import QuantizationResult
from nc_onnx.run.run import Run


def read_counterparts(app: Application, quantized: ModelSource) -> dict[str, Candidate]:
    """The counterpart of each float model. A folder may lack some that its program never ran."""
    if app.layout is None:
        return {ALONE: _read(app.runs[ALONE], quantized)}
    if not is_folder(quantized):
        if len(app.runs) == 1:
            return {name: _read(run, quantized) for name, run in app.runs.items()}
        raise ModelError("The float model is a folder, so the quantized one must be a folder too.")
    other = read_folder(quantized)
    missing = [name for name in app.runs if name not in other.models]
    needed = [name for name in missing if name in app.feeding.files.values()]
    if needed or len(missing) == len(app.runs):
        raise ModelError(
            f"{quantized} has no {(needed or missing)[0]}. Files are paired by name: rename "
            "them, or compare one pair of files at a time."
        )
    candidates = {}
    for name in (name for name in app.runs if name not in missing):
        with about(name):
            candidates[name] = _read(app.runs[name], other.path / name)
    # A file that was only copied needs no samples. Its weights may lie in another file, though.
    copies = [
        name
        for name in candidates
        if len(app.runs[name].source.files) == 1
        and filecmp.cmp(app.layout.folder.path / name, other.path / name, shallow=False)
    ]
    if len(copies) < len(candidates):
        candidates |= {name: replace(candidates[name], is_unchanged=True) for name in copies}
    return candidates


def _read(run: Run, quantized: ModelSource) -> Candidate:
    model, source = read_model(quantized, check_weights=False)
    if integer_weight_count(run.model) and not integer_weight_count(model):
        raise ModelError(
            "The first model has integer weights and the second has none. Give the float model "
            "first, and the quantized one second."
        )
    floats = {name_of(value) for value in float_border(run.model)}
    floats -= {name for cache in integer_caches(model) for name in (cache.past, cache.present)}
    caches = {name_of(value) for value in run.model.graph.inputs if is_cache(value)}
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.name in floats and value.dtype is not None and value.dtype.is_integer():
            if value.name in caches:
                raise ModelError(
                    f"The cache {value.name!r} holds integers that cannot be compared. Only an "
                    "int8 cache of GroupQueryAttention, with constant scales, can."
                )
            raise ModelError(
                f"{value.name!r} holds integers in the quantized model, and the file does not say "
                "their scale. Compare a model that was made without integer_io, or rely on the "
                "report that quantize gave."
            )
    if sys.platform == "win32" and len(source.files) > 1:
        _copy_weights(model)
    target = run.settings().target.name
    return run.given(model, Report(run.source.size, source.size, target=target))


def _copy_weights(model: ir.Model) -> None:
    """Bring mapped weights into memory.

    A report keeps its model, to measure the layers on request. Windows could not replace the
    model's data file for as long as that is mapped.
    """
    for graph in model.graphs():
        for value in graph.initializers.values():
            if (tensor := value.const_value) is not None and tensor.dtype != ir.DataType.STRING:
                value.const_value = ir.Tensor(
                    np.array(tensor.numpy()), tensor.dtype, name=value.name
                )


def judged_models(app: Application, given: QuantizationResult | ModelSource) -> dict[str, ir.Model]:
    """Each float model's counterpart in a result or elsewhere, with float inputs and outputs."""
    models = {name: run.model for name, run in app.runs.items()}
    if not isinstance(given, QuantizationResult):
        return models | {name: each.judged for name, each in read_counterparts(app, given).items()}
    for name, part in (given.parts or {ALONE: given}).items():
        if name not in models:
            raise ModelError(
                "The result was made from another file or folder. Compare it with that."
            )
        models[name] = with_float_io(part.one_model().model, part.report.integer_io, models[name])
    return models
