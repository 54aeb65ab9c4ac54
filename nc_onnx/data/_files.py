"""Reads files of arrays: `.npy`, `.npz`, and the `input_N.pb` of onnx's test data."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from nc_onnx.data._items import LABEL_KEYS, Context, Item, name_values, split
from nc_onnx.errors import DataError, NcOnnxError, naming


def read_arrays(files: list[Path], context: Context) -> Iterator[Item]:
    """The samples in array files. Files or subfolders named after inputs belong together."""
    inputs = context.signature.inputs
    keys = {*inputs, *LABEL_KEYS}
    columns: dict[str, list[Path]] = {}
    for file in files:
        columns.setdefault(file.stem if file.stem in keys else file.parent.name, []).append(file)
    has_archives = any(file.suffix.lower() == ".npz" for file in files)
    if len(columns) < 2 or not columns.keys() <= keys or has_archives:
        for file in files:
            with _reading(file):
                yield from split(replace(_read_file(file, context), origin=str(file)), context)
        return
    if len({len(column) for column in columns.values()}) > 1:
        counts = ", ".join(f"{len(column)} for {name!r}" for name, column in columns.items())
        raise DataError(f"Each input needs the same number of files, but found {counts}.")
    for group in zip(*columns.values(), strict=True):
        arrays = {}
        for name, file in zip(columns, group, strict=True):
            with _reading(file):
                arrays[name] = _open(file)
        yield from split(replace(name_values(arrays, context), origin=str(group[0])), context)


def read_tensors(files: list[Path], context: Context) -> Iterator[Item]:
    """A batch for each folder. Its tensors go to the inputs by their names, or else numbers."""
    inputs = list(context.signature.inputs.values())
    sets: dict[Path, list[Path]] = {}
    for file in files:
        sets.setdefault(file.parent, []).append(file)
    for folder, members in sets.items():
        values = {}
        for file in members:
            if (number := int(file.stem.partition("_")[2])) >= len(inputs):
                raise DataError(f"{file} has no input. The model expects {context.signature}.")
            name, value = _read_tensor(file, inputs[number].is_sequence)
            values[name if name in context.signature.inputs else inputs[number].name] = value
        with naming(folder, DataError):
            yield replace(name_values(values, context), origin=str(folder))


def _read_tensor(file: Path, is_sequence: bool) -> tuple[str, Any]:
    try:
        if is_sequence:
            sequence = onnx.SequenceProto.FromString(file.read_bytes())
            return sequence.name, onnx.numpy_helper.to_list(sequence)
        tensor = onnx.TensorProto.FromString(file.read_bytes())
        return tensor.name, onnx.numpy_helper.to_array(tensor, str(file.parent))
    except (OSError, DecodeError, TypeError, ValueError, onnx.checker.ValidationError) as error:
        raise DataError(f"Cannot read {file}: {error}. It must hold one TensorProto.") from error


def _open(file: Path) -> Any:
    # Mapped, so that neither a large file nor a false header makes us allocate.
    return np.load(file, mmap_mode="r", allow_pickle=False)


def _read_file(file: Path, context: Context) -> Item:
    if file.suffix.lower() == ".npz" and not zipfile.is_zipfile(file):
        raise zipfile.BadZipFile("it is not a zip archive")
    content = _open(file)
    if isinstance(content, np.ndarray):
        return name_values(content, context)
    with content:
        essential = context.signature.essential
        names = [*content]
        others = [name for name in names if name.lower() not in LABEL_KEYS]
        if len(essential) == len(others) == 1 and others[0] not in context.signature.inputs:
            renamed = {essential[0].name if n in others else n: content[n] for n in names}
            return name_values(renamed, context)
        unnamed = [f"arr_{index}" for index in range(len(content))]
        if not unnamed or set(content) != set(unnamed) or "arr_0" in context.signature.inputs:
            return name_values(content, context)
        arrays = tuple(content[name] for name in unnamed)
        return name_values(arrays if len(arrays) > 1 else arrays[0], context)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except NcOnnxError as error:
        raise DataError(f"{file}: {error}") from error
    except Exception as error:  # The errors of numpy, zipfile and zlib share no narrower base.
        # numpy's own message recommends unpickling, even for files that are no pickle.
        pickled = re.search("pickle|Python objects", str(error))
        cause = "it holds no plain arrays, and pickles are never loaded" if pickled else error
        raise DataError(
            f"Cannot read {file}: {cause}. Save numeric arrays with numpy.save or numpy.savez; "
            "if the file comes from Git LFS, run `git lfs pull`."
        ) from error
