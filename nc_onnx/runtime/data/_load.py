"""Reads any supported data once, and checks it against the model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import DataError, check_positive, naming
from nc_onnx.files import existing
from nc_onnx.progress import track
from nc_onnx.runtime.data._batches import conform, regroup
from nc_onnx.runtime.data._derive import complete
from nc_onnx.runtime.data._files import ARRAY_SUFFIXES, list_files, read_arrays
from nc_onnx.runtime.data._images import IMAGE_SUFFIXES, ImageFolder, read_images
from nc_onnx.runtime.data._inputs import Signature
from nc_onnx.runtime.data._items import Context, Item, is_array, name_values, split
from nc_onnx.runtime.data._random import RandomData, generate
from nc_onnx.runtime.data._reader import drain
from nc_onnx.runtime.data._samples import Samples
from nc_onnx.runtime.data._text import TextFile, read_tokens
from nc_onnx.runtime.spool import Spool

_KINDS = (
    "Give arrays, an iterable of feeds, a reader with get_next, a .npy or .npz file, a folder, "
    'an ImageFolder, a TextFile or "random".'
)


def load_samples(
    data: Any,
    model: ir.Model,
    *,
    in_memory: bool = False,
    limit: int | None = None,
    add_batch_axis: bool = True,
) -> Samples:
    """Read `data` once and return it as checked feeds for `model`: at most `limit` batches."""
    if limit is not None:
        check_positive("limit", limit)
    if isinstance(data, Samples):
        return data if limit is None or limit >= len(data) else data[:limit]
    if isinstance(data, str) and data.lower() == "random":
        data = RandomData()
    context = Context(Signature(model), add_batch_axis, {})
    feeds, labels = Spool(in_memory), Spool(in_memory)
    has_labels = has_content = False
    batches = regroup(_checked(_items(data, context), context), context)
    for batch in track(islice(batches, limit), "Reading samples"):
        with naming(batch.origin, DataError):
            feeds.append(complete(batch.values, context))
        labels.append({"label": batch.label})
        has_labels |= batch.label is not None
        has_content |= not batch.values or any(map(_has_content, batch.values.values()))
    if not has_content:
        raise DataError(f"No samples: {_why_empty(data)}")
    return Samples(
        feeds,
        labels=labels if has_labels else None,
        notices=context.notices,
        synthetic=isinstance(data, RandomData),
    )


def _why_empty(data: Any) -> str:
    if isinstance(data, TextFile):
        return f"{data.path} has no text."
    if isinstance(data, Iterator) or hasattr(data, "get_next"):
        return "the data is empty. A generator, or a reader without rewind, can be used only once."
    return f"{data if isinstance(data, str | os.PathLike) else 'the data'} is empty."


def _has_content(value: Any) -> bool:
    return bool(value.size if isinstance(value, np.ndarray) else value)


def _items(data: Any, context: Context) -> Iterable[Item]:
    if data is None:
        raise DataError(f"No samples were given. {_KINDS}")
    if isinstance(data, RandomData):
        return generate(data, context)
    if isinstance(data, ImageFolder):
        return read_images(data, context)
    if isinstance(data, TextFile):
        return read_tokens(data, context)
    if isinstance(data, str | os.PathLike):
        return _read_path(data, context)
    if hasattr(data, "get_next"):
        return _each(drain(data), context)
    if isinstance(data, Mapping) or is_array(data) or _is_whole(data, context):
        return split(name_values(data, context), context)
    if isinstance(data, bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise DataError(f"Cannot read samples from a {type(data).__name__}. {_KINDS}")
    if not isinstance(data, Iterable) and hasattr(data, "__len__"):
        # A map-style dataset need not raise IndexError at its end.
        return _each((data[index] for index in range(len(data))), context)
    return _each(data, context)


def _is_whole(data: Any, context: Context) -> bool:
    """Whether a list or tuple is the data set as a whole, rather than its samples one by one."""
    lead, inputs = context.signature.lead, context.signature.inputs
    if not isinstance(data, list | tuple) or not data or lead is None:
        return False
    if all(isinstance(part, Number) for part in data):
        return bool(lead.shape)
    if isinstance(data, list) or len(data) < 2 or not all(map(is_array, data)):
        return False
    # A tuple holds an array per input, or (inputs, labels).
    if len(inputs) > 1:
        return len(data) <= len(inputs) + 1
    return len(data) == 2 and np.ndim(data[1]) == 1 < np.ndim(data[0])


def _each(items: Iterable[Any], context: Context) -> Iterator[Item]:
    for number, item in enumerate(items, 1):
        with naming(f"Sample {number}", DataError):
            yield name_values(item, context)


def _checked(items: Iterable[Item], context: Context) -> Iterator[Item]:
    for number, item in enumerate(items, 1):
        item.origin = item.origin or f"Sample {number}"
        with naming(item.origin, DataError):
            yield conform(item, context)


def _read_path(location: str | os.PathLike[str], context: Context) -> Iterable[Item]:
    path = existing(location, "data path")
    if path.is_dir():
        if files := list_files(path, ARRAY_SUFFIXES):
            return read_arrays(files, context)
        if not list_files(path, IMAGE_SUFFIXES):
            raise DataError(f"No samples: the folder {path} has no .npy, .npz or image files.")
    elif path.suffix.lower() in ARRAY_SUFFIXES:
        return read_arrays([path], context)
    elif path.suffix.lower() not in IMAGE_SUFFIXES:
        raise DataError(
            f"Cannot read samples from {path}. Give a .npy or .npz file or a folder; a text file "
            "needs a tokenizer as well (TextFile). Pickles are never loaded."
        )
    return read_images(ImageFolder(path), context)
