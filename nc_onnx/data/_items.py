"""Samples in Python objects: sorts arrays, dicts, tuples and iterables into items."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from nc_onnx.data._reading import LABEL_KEYS, Item, Reading
from nc_onnx.data._values import as_array
from nc_onnx.errors import DataError, naming
from nc_onnx.interface.signature import InputRole, Signature


def is_array(value: Any) -> bool:
    """Return whether numpy can read `value` as an array, as it can a torch tensor."""
    return hasattr(value, "__array__") and not isinstance(value, Mapping)


def is_collection(data: Any) -> bool:
    """Return whether `data` is an array, or anything else that can be iterated or indexed."""
    if isinstance(data, bytes):
        return False
    return is_array(data) or isinstance(data, Iterable) or hasattr(data, "__getitem__")


def items_in(data: Any, signature: Signature) -> Iterator[Any] | None:
    """Return the items of a list or a loader, or None for arrays that hold all the samples."""
    if isinstance(data, Mapping) or is_array(data) or _is_whole(data, signature):
        return None
    if not isinstance(data, Iterable) and hasattr(data, "__len__"):
        # A map-style data set need not raise IndexError at its end.
        return (data[index] for index in range(len(data)))
    items: Iterator[Any] = iter(data)
    return items


def read_batches(batches: Iterable[Any], reading: Reading) -> Iterator[Item]:
    """Yield an item for each of `batches`, which may have any form that `name_values` takes."""
    for number, batch in enumerate(batches, 1):
        with naming(f"Sample {number}", DataError):
            yield name_values(batch, reading)


def name_values(batch: Any, reading: Reading) -> Item:
    """Assign the values of one batch to the model's inputs, and find its label.

    Args:
        batch: An array, a dict by input name, a tuple in the inputs' order, or a pair of any of
            these and a label.
        reading: The reading that it belongs to.
    """
    signature = reading.signature
    if isinstance(batch, Mapping):
        return _from_mapping(batch, reading)
    if not isinstance(batch, tuple | list) or _is_one_value(batch, signature):
        if len(signature.essential) != 1:
            raise DataError(
                f"The model expects {signature}, but found one unnamed value. Give a dict by "
                "input name."
            )
        return Item({signature.essential[0].name: batch})
    if _is_pair(batch, signature):
        return Item(name_values(batch[0], reading).values, batch[1])
    if len(batch) == 1 and isinstance(batch[0], Mapping):
        return _from_mapping(batch[0], reading)
    count = len(signature.positional)
    if len(batch) > count + 1:
        raise DataError(
            f"The model expects {signature}, but found {len(batch)} unnamed values. Give a dict by "
            "input name."
        )
    label = batch[count] if len(batch) > count else None
    return Item(dict(zip(signature.positional, batch, strict=False)), label)


def _from_mapping(batch: Mapping[Any, Any], reading: Reading) -> Item:
    signature = reading.signature
    signature.refuse_listed_weights(batch)
    unused = [key for key in batch if key not in signature.inputs]
    missing = [spec.name for spec in signature.essential if spec.name not in batch]
    if missing:
        found = ", ".join(map(repr, batch)) or "nothing"
        nearest = difflib.get_close_matches(missing[0], map(str, unused), n=1)
        if nearest or len(unused) == len(missing) == 1:
            remedy = f"Did you mean {missing[0]!r} for {(nearest or unused)[0]!r}?"
        else:
            remedy = "Name each array after its input."
        raise DataError(
            f"No value for input {missing[0]!r}. The model expects {signature}, but found "
            f"{found}. {remedy}"
        )
    label_key = next((key for key in unused if str(key).lower() in LABEL_KEYS), None)
    for key in unused:
        meant = signature.meant_by(str(key))
        if meant is not None and meant.name not in batch:
            raise DataError(f"The key {key!r} is no model input. Did you mean {meant.name!r}?")
        if key != label_key:
            reading.notice(f"The key {key!r} in the samples is no model input and was ignored.")
    values = {name: batch[name] for name in signature.inputs if name in batch}
    return Item(values, None if label_key is None else batch[label_key])


def _is_whole(data: Any, signature: Signature) -> bool:
    """Return whether a list or tuple is the data set as a whole, and not its batches one by one."""
    if not isinstance(data, list | tuple) or not data or signature.lead is None:
        return False
    if all(isinstance(part, Number) for part in data):
        return bool(signature.lead.shape)
    if isinstance(data, list) or len(data) < 2 or not all(map(is_array, data)):
        return False
    # A tuple holds an array for each input, or (inputs, labels).
    if len(signature.positional) > 1:
        return len(data) <= len(signature.positional) + 1
    return len(data) == 2 and np.ndim(data[1]) == 1 < np.ndim(data[0])


def _is_one_value(batch: Sequence[Any], signature: Signature) -> bool:
    """Return whether a list spells out one tensor or one ONNX sequence, and not several inputs."""
    if len(signature.essential) != 1:
        return False
    if signature.essential[0].is_sequence:
        return isinstance(batch, list) and all(map(is_array, batch))
    if all(isinstance(part, Number | str) for part in batch):
        return True
    return isinstance(batch, list) and all(map(_is_row_of_values, batch))


def _is_row_of_values(part: Any) -> bool:
    if not isinstance(part, list):
        return False
    return not (part and is_array(part[0]) and np.ndim(part[0]))


def _is_pair(batch: Sequence[Any], signature: Signature) -> bool:
    """Return whether two values are the inputs and their label, and not two inputs."""
    if len(batch) != 2:
        return False
    first, second = batch
    specs = [signature.inputs[name] for name in signature.positional]
    if isinstance(first, Mapping) or len(specs) < 2:
        return True
    is_nested = isinstance(first, tuple | list) and all(is_array(x) and np.ndim(x) for x in first)
    if is_nested and not specs[0].is_sequence:
        return True
    if len(signature.essential) != 1:
        return False
    # The second input could be derived, so the second value is that input only if it looks like it.
    if second is None or specs[0] is not signature.essential[0]:
        return specs[0] is signature.essential[0] or np.ndim(second) == 0
    ids = as_array(first, "The first value")
    other = as_array(second, "The second value")
    is_binary = specs[1].role in (InputRole.MASK, InputRole.TOKEN_TYPES)
    if is_binary and len(specs[1].shape or ()) < 3:
        return other.shape != ids.shape or not np.isin(other, (0, 1)).all()
    return other.ndim < ids.ndim
