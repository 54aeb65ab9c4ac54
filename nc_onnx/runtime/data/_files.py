"""Reads `.npy` and `.npz` files, and folders of them or of images."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nc_onnx.errors import DataError, NcOnnxError
from nc_onnx.runtime.data._items import Context, Item, name_values, split

ARRAY_SUFFIXES = (".npy", ".npz")


def list_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """The visible files below `folder`, with numbers in their names in numeric order."""
    files = []
    for parent, children, names in os.walk(folder):
        children[:] = [name for name in children if not name.startswith((".", "__MACOSX"))]
        visible = (name for name in names if not name.startswith("."))
        files += [Path(parent, name) for name in visible if name.lower().endswith(suffixes)]
    return sorted(files, key=lambda p: (re.sub(r"\d+", lambda m: m[0].zfill(20), str(p)), p))


def read_arrays(files: list[Path], context: Context) -> Iterator[Item]:
    """The samples in array files. Files or subfolders named after inputs belong together."""
    inputs = context.signature.inputs
    keys = {*inputs, "label", "labels"}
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
