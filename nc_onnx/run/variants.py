"""Set aside the variants in a folder, such as `model_q4.onnx`, so that only float models count."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from nc_onnx.errors import NcOnnxError
from nc_onnx.graph.loading import read_model
from nc_onnx.hub import find_variants, is_named_float32
from nc_onnx.ops.quantized import is_quantized
from nc_onnx.recording.reading import identity_of, is_recording, read_recording
from nc_onnx.run.folder import Folder, variant_of

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def is_float32(model: ir.Model) -> bool:
    """Return whether a model has neither quantized weights nor any of 16 bits."""
    tensors = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    has_halves = any(tensor is not None and tensor.dtype in _HALVES for tensor in tensors)
    return not has_halves and not is_quantized(model)


def without_variants(folder: Folder, given: Iterable[Any]) -> Folder:
    """Return the folder with its variants, and their external data, among the skipped files.

    Args:
        folder: The input folder.
        given: The run's data and configs. A variant that one of them names, or that a recording
            shows the program to run, is part of the application and stays.
    """
    variants = find_variants(folder.models)
    if not variants:
        return folder
    given = list(given)
    named = {key for each in given if isinstance(each, Mapping) for key in each}
    recordings = [read_recording(each) for each in given if is_recording(each)]
    skipped: dict[str, str] = {}
    data: dict[str, str] = {}
    for name in (name for name in variants if name not in named):
        reason = variant_of(variants[name])
        try:
            model, source = read_model(folder.path / name, check_weights=False)
        except NcOnnxError:  # A clone may have only the pointer of Git LFS, for it and its data.
            skipped |= {file: reason for file in folder.files if file.startswith(name)}
            continue
        is_misnamed = is_float32(model) and not is_named_float32(name)
        if not is_misnamed and not any(r.has_run(identity_of(model)) for r in recordings):
            skipped[name] = reason
            itself = os.path.realpath(folder.path / name)
            data |= {file: reason for file in source.files if file != itself}
    if data:  # A variant may share a data file with a model that stays.
        for name in (name for name in folder.models if name not in skipped):
            for file in read_model(folder.path / name, check_weights=False)[1].files:
                data.pop(file, None)
    for name in (name for name in folder.files if name not in folder.models):
        if (real := os.path.realpath(folder.path / name)) in data:
            skipped[name] = data[real]
    files = tuple(name for name in folder.files if name not in skipped)
    return replace(folder, files=files, skipped=folder.skipped | skipped)
