"""Turns items into batches of the types and sizes that the model takes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from nc_onnx.data._reading import Item, Reading
from nc_onnx.data._values import as_array, cast, refuse_shape, with_batch_axis
from nc_onnx.errors import DataError, naming
from nc_onnx.interface.signature import Input, Signature, check_size


def checked(items: Iterable[Item], reading: Reading) -> Iterator[Item]:
    """Yield each item cast to the inputs' types. Afterwards only its batch size can be wrong."""
    for number, item in enumerate(items, 1):
        origin = item.origin or f"Sample {number}"
        with naming(origin, DataError):
            values = {
                name: checked_value(value, reading.signature.inputs[name], reading)
                for name, value in item.values.items()
                if value is not None
            }
            yield Item(values, _batch_label(item, values, reading.signature), origin)


def checked_value(value: Any, spec: Input, reading: Reading) -> Any:
    """Return a value in the type and rank of its input, or refuse it.

    Args:
        value: What the user gave.
        spec: The input that it is for.
        reading: The reading that it belongs to.
    """
    what = f"Input {spec.name!r}"
    if spec.is_map:
        if not isinstance(value, Mapping):
            raise DataError(f"{what} expects a dict, but found {type(value).__name__}.")
        return dict(value)
    if spec.is_sequence:
        if not isinstance(value, Iterable):
            raise DataError(f"{what} expects a list of arrays, but found {value!r}.")
        return [cast(as_array(part, what), spec) for part in value]
    given = as_array(value, what)
    array = cast(given, spec)
    if reading.add_batch_axis:
        array = with_batch_axis(array, spec)
    # Most values fit as they are, which is much quicker to see.
    fits = spec.fits(array.shape)
    if not fits and not spec.fits(array.shape, any_batch=reading.signature.has_rows(spec)):
        refuse_shape(given.shape, spec)
    is_cast_image = given.dtype == np.uint8 and array.dtype.kind == "f" and array.ndim > 2
    if is_cast_image and given.max(initial=0) > 1:
        raise DataError(
            f"{what} expects {array.dtype}, but found uint8 pixels, and nothing says how to scale "
            "them. Prepare them as you do for inference, or use astype if the model takes 0..255."
        )
    return array


def _batch_label(item: Item, values: Mapping[str, Any], signature: Signature) -> Any:
    """Return the item's label, with a batch axis if it is that of a single sample."""
    label = _label_array(item.label)
    lead = signature.lead
    if lead is None or lead.name not in values or not isinstance(label, np.ndarray):
        return label
    array = values[lead.name]
    if not array.ndim or array.shape[lead.batch_axis] != 1 or label.shape[:1] == (1,):
        return label
    got_batch_axis = array.ndim > as_array(item.values[lead.name], "The sample").ndim
    return label[None] if got_batch_axis or not label.ndim else label


def _label_array(label: Any) -> Any:
    """Return a label as an array. Structured labels, as in detection, stay as they are."""
    if label is None or isinstance(label, Mapping):
        return label
    try:
        array = as_array(label, "The label")
    except DataError:
        return label
    return array.tolist() if array.dtype == object else array


def regroup(items: Iterable[Item], reading: Reading) -> Iterator[Item]:
    """Split and join checked items to the model's fixed batch size, if it has one."""
    signature = reading.signature
    size = signature.batch_size
    if not size:
        yield from items
        return
    waiting: list[Item] = []
    for item in items:
        if not waiting and _fits_as_it_is(item.values, signature):
            yield item
            continue
        for row in _rows(item, signature):
            if waiting and not _can_join(waiting[0], row):
                yield _join(waiting, size, reading)
                waiting = []
            waiting.append(row)
            if len(waiting) == size:
                yield _join(waiting, size, reading)
                waiting = []
    if waiting:
        yield _join(waiting, size, reading)


def _fits_as_it_is(values: Mapping[str, Any], signature: Signature) -> bool:
    """Return whether each of `values` has a shape that its input takes, batch axis included."""
    specs = (signature.inputs[name] for name in values)
    return all(spec.is_sequence or spec.fits(values[spec.name].shape) for spec in specs)


class _Row(np.ndarray):
    """Marks an array as one sample's share of an input, as opposed to a setting for the batch."""


def _rows(item: Item, signature: Signature) -> Iterator[Item]:
    """Yield an item for each sample of a batch."""
    lead = signature.lead
    assert lead is not None
    if lead.name not in item.values:
        raise DataError(f"No value for input {lead.name!r}. The model expects {signature}.")
    count = item.values[lead.name].shape[lead.batch_axis]
    specs = [signature.inputs[name] for name in item.values]
    cut = {spec.name for spec in specs if _is_cut(spec, item.values[spec.name], count, signature)}
    has_row_labels = isinstance(item.label, list | tuple) or np.ndim(item.label) > 0
    for index in range(count):
        # Everything is copied, because a generator may refill its buffer before a batch is full.
        values = {}
        for name, value in item.values.items():
            if name in cut:
                values[name] = value.take([index], signature.inputs[name].batch_axis).view(_Row)
            else:
                values[name] = deepcopy(value)
        label = item.label[index] if has_row_labels and len(item.label) == count else item.label
        yield Item(values, deepcopy(label), item.origin)


def _is_cut(spec: Input, value: Any, count: int, signature: Signature) -> bool:
    """Return whether a value has a row for each of `count` samples. Otherwise it has to fit."""
    if signature.has_rows(spec) and value.ndim and value.shape[spec.batch_axis] == count:
        return True
    if not spec.is_sequence and not spec.fits(value.shape):
        refuse_shape(value.shape, spec)
    return False


def _can_join(first: Item, other: Item) -> bool:
    """Return whether two samples have rows of one shape, and the same settings."""

    def agree(a: Any, b: Any) -> bool:
        if isinstance(a, _Row) or isinstance(b, _Row):
            return type(a) is type(b) and a.shape == b.shape
        if isinstance(a, list):
            return len(a) == len(b) and all(map(np.array_equal, a, b))
        return np.array_equal(a, b)

    return first.values.keys() == other.values.keys() and all(
        agree(value, other.values[name]) for name, value in first.values.items()
    )


def _join(rows: list[Item], size: int, reading: Reading) -> Item:
    """Return one batch of `size` samples. If there are too few, they are repeated."""
    if len(rows) < size:
        reading.notice(f"Some samples were repeated to fill the model's fixed batch of {size}.")
    values = dict(rows[0].values)
    cut = [name for name, value in values.items() if isinstance(value, _Row)]
    for name in cut:
        check_size(name, (size, *values[name].shape))
    rows = [rows[index % len(rows)] for index in range(size)]
    for name in cut:
        parts = [np.asarray(row.values[name]) for row in rows]
        values[name] = np.concatenate(parts, reading.signature.inputs[name].batch_axis)
    labels = [row.label for row in rows]
    has_labels = any(label is not None for label in labels)
    return Item(values, _label_array(labels) if has_labels else None, rows[0].origin)
