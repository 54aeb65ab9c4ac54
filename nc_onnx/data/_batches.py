"""Turns items into batches of the types and sizes that the model takes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from nc_onnx.data._items import Context, Item
from nc_onnx.data._values import as_array, cast, refuse_shape, with_batch_axis
from nc_onnx.errors import DataError
from nc_onnx.interface.signature import Input, Signature, check_size


def conform(item: Item, context: Context) -> Item:
    """Check and cast an item. Afterwards only its batch size can be wrong."""
    signature = context.signature
    values: dict[str, Any] = {}
    label = _label_array(item.label)
    for name, value in item.values.items():
        spec = signature.inputs[name]
        if value is None:
            continue
        if spec.is_map:
            if not isinstance(value, Mapping):
                raise DataError(f"Input {name!r} expects a dict, but found {type(value).__name__}.")
            values[name] = dict(value)
            continue
        if spec.is_sequence:
            if not isinstance(value, Iterable):
                raise DataError(f"Input {name!r} expects a list of arrays, but found {value!r}.")
            values[name] = [cast(as_array(part, f"Input {name!r}"), spec) for part in value]
            continue
        given = as_array(value, f"Input {name!r}")
        typed = cast(given, spec)
        values[name] = array = with_batch_axis(typed, spec) if context.add_batch_axis else typed
        if not spec.fits(array.shape, any_batch=signature.has_rows(spec)):
            refuse_shape(given.shape, spec)
        if given.dtype == np.uint8 and array.dtype.kind == "f" and array.ndim > 2:
            context.notice(f"The uint8 values of {name!r} were cast to {array.dtype}, not scaled.")
        if spec is signature.lead and isinstance(label, np.ndarray) and array.ndim:
            is_single = array.shape[spec.batch_axis] == 1
            if (
                is_single
                and label.shape[:1] != (1,)
                and (array.ndim > given.ndim or not label.ndim)
            ):
                label = label[None]
    return Item(values, label, item.origin)


def _label_array(label: Any) -> Any:
    """An array where the label is one; structured labels, as in detection, stay as they are."""
    if label is None or isinstance(label, Mapping):
        return label
    try:
        array = as_array(label, "The label")
    except DataError:
        return label
    return array.tolist() if array.dtype == object else array


def regroup(items: Iterable[Item], context: Context) -> Iterator[Item]:
    """Split and join items to the model's fixed batch size, if it has one."""
    signature = context.signature
    size = context.signature.batch_size
    if not size:
        yield from items
        return
    waiting: list[Item] = []
    for item in items:
        specs = [signature.inputs[name] for name in item.values]
        if not waiting and all(s.is_sequence or s.fits(item.values[s.name].shape) for s in specs):
            yield item
            continue
        for row in _rows(item, signature):
            if waiting and not _can_join(waiting[0], row):
                yield _join(waiting, size, context)
                waiting = []
            waiting.append(row)
            if len(waiting) == size:
                yield _join(waiting, size, context)
                waiting = []
    if waiting:
        yield _join(waiting, size, context)


class _Row(np.ndarray):
    """Marks an array as one sample's share of an input, as opposed to a setting."""


def _rows(item: Item, signature: Signature) -> Iterator[Item]:
    lead = signature.lead
    assert lead is not None
    if lead.name not in item.values:
        raise DataError(f"No value for input {lead.name!r}. The model expects {signature}.")
    count = item.values[lead.name].shape[lead.batch_axis]
    specs = [signature.inputs[name] for name in item.values]
    cut = {spec.name for spec in specs if _is_cut(spec, item.values[spec.name], count, signature)}
    has_row_labels = isinstance(item.label, list | tuple) or np.ndim(item.label) > 0
    for index in range(count):
        # Copies, because a generator may refill its buffer before the batch is complete.
        values = {
            name: value.take([index], signature.inputs[name].batch_axis).view(_Row)
            if name in cut
            else deepcopy(value)
            for name, value in item.values.items()
        }
        label = item.label[index] if has_row_labels and len(item.label) == count else item.label
        yield Item(values, deepcopy(label), item.origin)


def _is_cut(spec: Input, value: Any, count: int, signature: Signature) -> bool:
    if signature.has_rows(spec) and value.ndim and value.shape[spec.batch_axis] == count:
        return True
    if not spec.is_sequence and not spec.fits(value.shape):
        refuse_shape(value.shape, spec)
    return False


def _can_join(first: Item, other: Item) -> bool:
    def agree(a: Any, b: Any) -> bool:
        if isinstance(a, _Row) or isinstance(b, _Row):
            return type(a) is type(b) and a.shape == b.shape
        if isinstance(a, list):
            return len(a) == len(b) and all(map(np.array_equal, a, b))
        return np.array_equal(a, b)

    return first.values.keys() == other.values.keys() and all(
        agree(value, other.values[name]) for name, value in first.values.items()
    )


def _join(rows: list[Item], size: int, context: Context) -> Item:
    if len(rows) < size:
        context.notice(f"Some samples were repeated to fill the model's fixed batch of {size}.")
    values = dict(rows[0].values)
    for name, value in values.items():
        if isinstance(value, _Row):
            check_size(name, (size, *value.shape))
    rows = [rows[index % len(rows)] for index in range(size)]
    for name, value in values.items():
        if isinstance(value, _Row):
            parts = [np.asarray(row.values[name]) for row in rows]
            values[name] = np.concatenate(parts, context.signature.inputs[name].batch_axis)
    labels = [row.label for row in rows]
    has_labels = any(label is not None for label in labels)
    return Item(values, _label_array(labels) if has_labels else None, rows[0].origin)
