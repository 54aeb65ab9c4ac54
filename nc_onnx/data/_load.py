"""Reads any supported data once, and checks it against the model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.data._batches import checked, regroup
from nc_onnx.data._derive import complete, derivation_notices
from nc_onnx.data._reading import Item, Reading
from nc_onnx.data._samples import Samples
from nc_onnx.data._sources import DataSource, source_of
from nc_onnx.data._text import TextFile, is_text
from nc_onnx.errors import DataError, check_positive, naming
from nc_onnx.files import current_guard
from nc_onnx.graph.source import NO_SOURCE, Source
from nc_onnx.interface.model_files import ModelFiles
from nc_onnx.interface.signature import InputRole
from nc_onnx.progress import track
from nc_onnx.runtime.session import RuntimeOptions
from nc_onnx.runtime.spool import Spool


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
    """Read data once, and return it as checked feeds for a model.

    Args:
        data: Arrays, an iterable of batches, a path, or anything else that docs/data.md lists.
        model: The model that the feeds are for.
        in_memory: Whether to keep all the samples in memory, and none in a temporary file.
        limit: The most batches to read. By default all are read.
        add_batch_axis: Whether a value that lacks only the batch axis gets one.
        options: How to run the model, for the kinds of data that need to.
        source: Where the model came from. Its tokenizer and its other settings are sought there.

    Raises:
        DataError: The data is empty or unreadable, or it does not fit the model.
    """
    if limit is not None:
        check_positive("limit", limit)
    options = options or RuntimeOptions(in_memory=in_memory)
    kind = source_of(data)
    current_guard().reads(*kind.files(data))
    reading = Reading(model, options, ModelFiles(source.path), add_batch_axis, limit)
    found = kind.read(data, reading)
    if isinstance(found, Samples):
        return found if limit is None or limit >= len(found) else found[:limit]
    samples = _collect(found, kind, reading, in_memory or options.in_memory)
    if samples is None:
        raise DataError(f"No samples: {_why_empty(data)}")
    return samples


def _collect(
    items: Iterable[Item], kind: DataSource, reading: Reading, in_memory: bool
) -> Samples | None:
    """Check, complete and store a reader's items. Return None if they hold no values."""
    feeds = Spool(in_memory)
    labels = Spool(in_memory)
    has_content = False
    signature = reading.signature
    takes_ids = any(spec.is_integer for spec in signature.essential)
    masks = signature.with_role(InputRole.MASK) if takes_ids else []
    batches = regroup(checked(items, reading), reading)
    for batch in track(islice(batches, reading.limit), "Reading samples"):
        # The model's files are read only if a mask has to be derived from token ids.
        lacks_mask = any(mask.name not in batch.values for mask in masks)
        pad = reading.pad_token if lacks_mask and kind.may_be_padded else None
        with naming(batch.origin, DataError):
            feeds.append(complete(batch.values, signature, pad))
        if reading.has_given_inputs:
            for notice in derivation_notices(batch.values, signature, pad):
                reading.notice(notice)
        if batch.label is not None or labels:
            for _ in range(len(labels), len(feeds) - 1):  # These came before the first label.
                labels.append({"label": None})
            labels.append({"label": batch.label})
        if not has_content:
            has_content = not batch.values or any(map(_has_content, batch.values.values()))
    if not has_content:
        return None
    return Samples(
        feeds,
        labels=labels or None,
        notices=reading.notices,
        synthetic=kind.is_synthetic,
        written=reading.written,
    )


def _has_content(value: Any) -> bool:
    return bool(value.size if isinstance(value, np.ndarray) else value)


def _why_empty(data: Any) -> str:
    if is_text(data):
        return f"{data.path if isinstance(data, TextFile) else data} has no text."
    if isinstance(data, Iterator) or hasattr(data, "get_next"):
        return "the data is empty. A generator, or a reader without rewind, can be used only once."
    return f"{data if isinstance(data, str | os.PathLike) else 'the data'} is empty."
