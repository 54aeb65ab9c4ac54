"""Files of arrays as a data source: `.npy`, `.npz`, onnx's `input_N.pb`, and JSON Lines."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from nc_onnx.data._folders import Listing
from nc_onnx.data._items import name_values
from nc_onnx.data._reading import LABEL_KEYS, Item, Reading
from nc_onnx.data._splitting import split
from nc_onnx.data._tables import json_records
from nc_onnx.errors import DataError, NcOnnxError, naming


def read_arrays(listing: Listing, reading: Reading) -> Iterator[Item]:
    """Yield the samples in numpy's files. Files or subfolders named after inputs go together."""
    columns = _files_by_input(listing.files, reading)
    if columns is None:
        for file in listing.files:
            with _explaining(file):
                yield from split(replace(_read_file(file, reading), origin=str(file)), reading)
        return
    if len({len(column) for column in columns.values()}) > 1:
        counts = ", ".join(f"{len(column)} for {name!r}" for name, column in columns.items())
        raise DataError(f"Each input needs the same number of files, but found {counts}.")
    for group in zip(*columns.values(), strict=True):
        arrays = {}
        for name, file in zip(columns, group, strict=True):
            with _explaining(file):
                arrays[name] = _open(file)
        yield from split(replace(name_values(arrays, reading), origin=str(group[0])), reading)


def read_tensors(listing: Listing, reading: Reading) -> Iterator[Item]:
    """Yield a batch for each folder of `input_N.pb` files, matched by name or else by number."""
    signature = reading.signature
    inputs = list(signature.inputs.values())
    folders: dict[Path, list[Path]] = {}
    for file in listing.files:
        folders.setdefault(file.parent, []).append(file)
    for folder, files in folders.items():
        values = {}
        for file in files:
            number = int(file.stem.partition("_")[2])
            if number >= len(inputs):
                raise DataError(f"{file} has no input. The model expects {signature}.")
            name, value = _read_tensor(file, inputs[number].is_sequence)
            values[name if name in signature.inputs else inputs[number].name] = value
        with naming(folder, DataError):
            yield replace(name_values(values, reading), origin=str(folder))


def read_records(file: Path, reading: Reading) -> Iterator[Item]:
    """Yield a batch for each line of a JSON Lines file: a list, or an object by input name."""
    for origin, record in json_records(file):
        with naming(origin, DataError):
            yield replace(name_values(record, reading), origin=origin)


def _files_by_input(files: Sequence[Path], reading: Reading) -> dict[str, list[Path]] | None:
    """Group `.npy` files by the input that they or their folder are named after, if they are."""
    keys = {*reading.signature.inputs, *LABEL_KEYS}
    columns: dict[str, list[Path]] = {}
    for file in files:
        columns.setdefault(file.stem if file.stem in keys else file.parent.name, []).append(file)
    has_archives = any(file.suffix.lower() == ".npz" for file in files)
    return columns if len(columns) > 1 and columns.keys() <= keys and not has_archives else None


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
    # The file is mapped, so that neither its size nor a false header makes us allocate.
    return np.load(file, mmap_mode="r", allow_pickle=False)


def _read_file(file: Path, reading: Reading) -> Item:
    if file.suffix.lower() == ".npz" and not zipfile.is_zipfile(file):
        raise zipfile.BadZipFile("it is not a zip archive")
    content = _open(file)
    if isinstance(content, np.ndarray):
        return name_values(content, reading)
    with content:
        return name_values(_archived_values(content, reading), reading)


def _archived_values(archive: Any, reading: Reading) -> Any:
    """Return the arrays of a `.npz` file as a dict by input name, or in order if they have none."""
    signature = reading.signature
    names = list(archive)
    unlabelled = [name for name in names if name.lower() not in LABEL_KEYS]
    if len(signature.essential) == len(unlabelled) == 1 and unlabelled[0] not in signature.inputs:
        only_input = signature.essential[0].name
        return {only_input if name in unlabelled else name: archive[name] for name in names}
    # numpy.savez gives these names to its positional arguments.
    numbered = [f"arr_{index}" for index in range(len(names))]
    if not names or set(names) != set(numbered) or "arr_0" in signature.inputs:
        return archive
    arrays = tuple(archive[name] for name in numbered)
    return arrays if len(arrays) > 1 else arrays[0]


@contextmanager
def _explaining(file: Path) -> Iterator[None]:
    """Turn any failure to read `file` into a DataError that names it."""
    try:
        yield
    except NcOnnxError as error:
        raise DataError(f"{file}: {error}") from error
    except Exception as error:  # The errors of numpy, zipfile and zlib share no narrower base.
        # numpy's own message recommends unpickling, even for files that are no pickle.
        is_pickled = re.search("pickle|Python objects", str(error))
        cause = "it holds no plain arrays, and pickles are never loaded" if is_pickled else error
        raise DataError(
            f"Cannot read {file}: {cause}. Save numeric arrays with numpy.save or numpy.savez; "
            "if the file comes from Git LFS, run `git lfs pull`."
        ) from error
