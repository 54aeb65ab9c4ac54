"""Reads any supported data once, and checks it against the model."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.data._batches import conform, regroup
from nc_onnx.data._derive import complete
from nc_onnx.data._files import read_arrays, read_tensors
from nc_onnx.data._folders import Kind, Listing, list_files
from nc_onnx.data._generated import write_text
from nc_onnx.data._images import ImageFolder, read_images
from nc_onnx.data._items import Context, Item, is_array, name_values, split
from nc_onnx.data._numbers import read_numbers
from nc_onnx.data._random import RandomData, generate
from nc_onnx.data._reader import drain
from nc_onnx.data._recorded import recorded_samples
from nc_onnx.data._samples import Samples
from nc_onnx.data._tables import json_records
from nc_onnx.data._text import TextFile, read_tokens, with_tokenizer
from nc_onnx.errors import DataError, MissingExtraError, check_positive, naming
from nc_onnx.files import current_guard, existing, expanded
from nc_onnx.graph.source import NO_SOURCE, Source
from nc_onnx.interface.signature import Signature
from nc_onnx.progress import track
from nc_onnx.recording.reading import is_recording, read_recording
from nc_onnx.runtime.session import RuntimeOptions
from nc_onnx.runtime.spool import Spool

_KINDS = (
    "Give arrays, an iterable of feeds, a reader with get_next, a file or folder of samples, "
    'an ImageFolder, a TextFile, "random" or "generated".'
)


def load_samples(
    data: Any,
    model: ir.Model,
    *,
    in_memory: bool = False,
    limit: int | None = None,
    add_batch_axis: bool = True,
    options: RuntimeOptions | None = None,
    source: Source = NO_SOURCE,
) -> Samples:
    """Read `data` once and return it as checked feeds for `model`: at most `limit` batches.

    `options` say how to run the model, which a recording or generated text may need.
    Text finds its tokenizer beside the model's `source`.
    """
    if limit is not None:
        check_positive("limit", limit)
    if options is not None:
        in_memory |= options.in_memory
    if is_recording(data):
        options = options or RuntimeOptions(in_memory=in_memory)
        data = recorded_samples(read_recording(data), model, options)
    if isinstance(data, Samples):
        return data if limit is None or limit >= len(data) else data[:limit]
    data = RandomData() if _is_word(data, "random") else with_tokenizer(data, source)
    if isinstance(data, Mapping | tuple | np.memmap):  # Readers of paths note their own files.
        current_guard().reads(*sample_files(data))
    context = Context(Signature(model), add_batch_axis, {})
    feeds = Spool(in_memory)
    labels = Spool(in_memory)
    has_labels = has_content = False
    if _is_word(data, "generated"):
        running = options or RuntimeOptions(in_memory=in_memory)
        items: Iterable[Item] = write_text(model, running, context, limit)
    else:
        items = _items(data, context)
    batches = regroup(_checked(items, context), context)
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
    lead = context.signature.lead
    inputs = context.signature.inputs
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


def _read_path(location: str | os.PathLike[str], context: Context) -> Iterator[Item]:
    listing = list_files(existing(location, "data path"))
    kind = _main_kind(listing, context)
    files = listing.of(kind)
    if kind is Kind.IMAGES:
        yield from read_images(ImageFolder(location), context, listing)
        return
    context.notice(listing.notice(kind))
    if kind is Kind.ARRAYS:
        yield from read_arrays(files, context)
    elif kind is Kind.TENSORS:
        yield from read_tensors(files, context)
    else:
        for file in files:
            yield from (read_numbers if kind is Kind.TABLES else _read_records)(file, context)


def _read_records(file: Path, context: Context) -> Iterator[Item]:
    for origin, record in json_records(file):
        with naming(origin, DataError):
            yield replace(name_values(record, context), origin=origin)


def _main_kind(listing: Listing, context: Context) -> Kind:
    """Beside images, arrays may be the samples, or only their mean or their labels."""
    kinds = [kind for kind in Kind if listing.of(kind)]
    if not kinds:
        problem = "No samples in" if listing.path.is_dir() else "Cannot read samples from"
        raise DataError(
            f"{problem} {listing.path}. Give .npy, .npz, .csv, .jsonl, input_N.pb or image files; "
            "text needs a tokenizer as well (TextFile). Pickles are never loaded."
        )
    arrays = listing.of(Kind.ARRAYS)
    images = len(listing.of(Kind.IMAGES))
    if not 0 < len(arrays) < images:
        return kinds[0]

    def count(read: Callable[[Context], Iterator[Item]], most: int) -> int:
        trial = replace(context, notices={})
        with suppress(DataError, MissingExtraError):
            batches = sum(1 for _ in islice(_checked(read(trial), trial), most))
            return batches * (context.signature.batch_size or 1)
        return 0

    images_fit = count(lambda trial: read_images(ImageFolder(listing.path), trial, listing), 1)
    rows = count(lambda trial: read_arrays(arrays, trial), images)
    return Kind.ARRAYS if rows >= images or (rows and not images_fit) else Kind.IMAGES


def sample_files(data: Any) -> list[Path]:
    """The files that `data` names or maps."""
    if isinstance(data, Mapping | tuple):
        parts = data.values() if isinstance(data, Mapping) else data
        return [file for part in parts if is_array(part) for file in sample_files(part)]
    if isinstance(data, np.memmap):
        return [Path(data.filename)] if data.filename else []
    if isinstance(data, TextFile):
        if data.tokenizer is None:
            return [expanded(data.path)]
        tokenizer = expanded(data.tokenizer)
        return [expanded(data.path), tokenizer, tokenizer / "tokenizer.json"]
    path = data.path if isinstance(data, ImageFolder) else data
    if not isinstance(path, str | os.PathLike) or _is_word(data, "random", "generated"):
        return []
    return [expanded(path), *list_files(expanded(path)).samples]


def _is_word(data: Any, *words: str) -> bool:
    return isinstance(data, str) and data.lower() in words
