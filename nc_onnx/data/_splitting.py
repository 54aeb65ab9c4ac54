"""Cuts arrays that hold many samples into batches."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import numpy as np

from nc_onnx.data._reading import Item, Reading
from nc_onnx.data._values import as_array, refuse_shape, with_batch_axis
from nc_onnx.errors import DataError
from nc_onnx.interface.signature import Input


class _Cut(Enum):
    """How one input's array is shared out among the batches."""

    #: It has an axis of samples in front of all the input's own axes.
    STACK = auto()
    #: Its samples lie along the input's batch axis.
    ROWS = auto()
    #: Each batch gets all of it.
    WHOLE = auto()


def split(whole: Item, reading: Reading) -> Iterator[Item]:
    """Yield batches of one sample, or of the model's fixed batch size.

    Args:
        whole: Arrays that hold all the samples, with their labels.
        reading: The reading that they belong to.
    """
    signature = reading.signature
    lead = signature.lead
    specs = [signature.inputs[name] for name in whole.values]
    if lead is None or lead.name not in whole.values or any(spec.is_sequence for spec in specs):
        yield whole
        return
    if _is_ragged(whole.values[lead.name]):
        yield from _split_ragged(whole, len(whole.values[lead.name]))
        return
    arrays = {
        name: as_array(value, f"Input {name!r}")
        for name, value in whole.values.items()
        if value is not None or name == lead.name
    }
    count = _sample_count(lead, arrays[lead.name], reading)
    if count is None:
        yield Item(arrays, whole.label, whole.origin)  # One sample, or a shape to refuse later.
        return
    arrays, count = _with_single_rows_repeated(arrays, count, reading)
    cuts = {name: _cut(signature.inputs[name], arrays[name], count, reading) for name in arrays}
    labels = _labels(whole.label, count)
    step = 1 if _Cut.STACK in cuts.values() else signature.batch_size or 1
    for start in range(0, count, step):
        rows = slice(start, start + step)
        values = {
            name: _part(array, cuts[name], rows, signature.inputs[name].batch_axis)
            for name, array in arrays.items()
        }
        label = labels
        if labels is not None and labels.ndim:
            label = labels[start, ...] if cuts[lead.name] is _Cut.STACK else labels[rows]
        yield Item(values, label, whole.origin)


def _sample_count(spec: Input, array: np.ndarray, reading: Reading) -> int | None:
    """Return the number of samples in one input's array, or None if it has no axis for them."""
    if _is_stack(array, spec):
        return len(array)
    if reading.signature.has_rows(spec) and array.ndim and spec.fits(array.shape, any_batch=True):
        return int(array.shape[spec.batch_axis])
    return None


def _with_single_rows_repeated(
    arrays: dict[str, np.ndarray], count: int, reading: Reading
) -> tuple[dict[str, np.ndarray], int]:
    """Give each sample the inputs that have one row only, such as one state for them all.

    Args:
        arrays: The values by input name.
        count: The number of samples in the lead input, which may itself be such a state.
        reading: The reading that they belong to.

    Returns:
        The arrays, and the number of samples.
    """
    signature = reading.signature
    specs = [signature.inputs[name] for name in arrays]
    counts = {spec: _sample_count(spec, arrays[spec.name], reading) for spec in specs}
    if count == 1:
        batched = [spec for spec in signature.essential if not signature.may_be_shared(spec)]
        count = max(counts.get(spec) or 1 for spec in batched)
    repeated = dict(arrays)
    for spec, found in counts.items():
        array = arrays[spec.name]
        is_one_row = found == 1 and not _is_stack(array, spec)
        if is_one_row and count > 1 and not signature.may_be_shared(spec):
            shape = list(array.shape)
            shape[spec.batch_axis] = count
            repeated[spec.name] = np.broadcast_to(array, shape)
            reading.notice(f"The one row of {spec.name!r} was given with each sample.")
    return repeated, count


def _is_stack(array: np.ndarray, spec: Input) -> bool:
    if spec.shape is None or array.ndim != len(spec.shape) + 1:
        return False
    return spec.fits(array.shape[1:], any_batch=len(spec.shape) > 1)


def _cut(spec: Input, array: np.ndarray, count: int, reading: Reading) -> _Cut:
    """Return how an input's array is shared out among `count` samples."""
    found = _sample_count(spec, array, reading)
    if found is None:
        if spec.fits(array.shape) or (not array.ndim and spec.fits((1,))):
            return _Cut.WHOLE
        has_entry_for_each = array.ndim and len(array) == count
        if has_entry_for_each and spec.fits(with_batch_axis(array[0, ...], spec).shape):
            return _Cut.STACK
        refuse_shape(array.shape, spec)
    if _is_stack(array, spec):
        if found == count:
            return _Cut.STACK
    elif found == count:
        return _Cut.ROWS
    elif found in (0, spec.fixed(spec.batch_axis)):
        return _Cut.WHOLE
    elif reading.signature.may_be_shared(spec):
        reading.notice(f"The {found} rows of {spec.name!r} were given with each sample.")
        return _Cut.WHOLE
    raise DataError(
        f"The inputs differ in their number of samples: expected {count}, but found {found} in "
        f"{spec.name!r}. If these arrays are one batch, put the dict in a list."
    )


def _part(array: np.ndarray, cut: _Cut, rows: slice, batch_axis: int) -> np.ndarray:
    if cut is _Cut.STACK:
        return array[rows.start, ...]
    if cut is _Cut.ROWS:
        return array[(slice(None),) * batch_axis + (rows,)]
    return array


def _labels(label: Any, count: int) -> np.ndarray | None:
    """Return an array with a label for each of `count` samples, or with one for them all."""
    if label is None:
        return None
    labels = as_array(label, "The label")
    if not labels.ndim or len(labels) == count:
        return labels
    if count > 1:
        raise DataError(f"Found {count} samples but {len(labels)} labels.")
    return labels[None]


def _is_ragged(value: Any) -> bool:
    return isinstance(value, list | tuple) and len({np.shape(part) for part in value}) > 1


def _split_ragged(whole: Item, count: int) -> Iterator[Item]:
    columns = [*whole.values.values(), *([] if whole.label is None else [whole.label])]
    if any(not hasattr(column, "__len__") or len(column) != count for column in columns):
        raise DataError(f"The inputs differ in their number of samples: expected {count} in each.")
    for index in range(count):
        values = {name: column[index] for name, column in whole.values.items()}
        yield Item(values, None if whole.label is None else whole.label[index], whole.origin)
