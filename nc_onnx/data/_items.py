"""Sorts what users pass into values by input name, and labels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np

from nc_onnx.data._values import as_array, refuse_shape, with_batch_axis
from nc_onnx.errors import DataError, suggest
from nc_onnx.interface.signature import Input, Role, Signature

LABEL_KEYS = ("label", "labels")


@dataclass
class Item:
    """Values by input name, with their label and, for messages, the file they came from."""

    values: dict[str, Any]
    label: Any = None
    origin: str = ""


@dataclass
class Context:
    """What every step of one reading shares."""

    signature: Signature
    add_batch_axis: bool
    notices: dict[str, None]

    def notice(self, text: str | None) -> None:
        if text:
            self.notices[text] = None


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, Mapping)


def name_values(item: Any, context: Context) -> Item:
    """Interpret one array, dict, tuple or `(inputs, label)` pair."""
    signature = context.signature
    if isinstance(item, Mapping):
        return _from_mapping(item, context)
    if not isinstance(item, tuple | list) or _is_one_value(item, signature):
        if len(signature.essential) != 1:
            raise DataError(
                f"The model expects {signature}, but found one unnamed value. Give a dict by "
                "input name."
            )
        return Item({signature.essential[0].name: item})
    if _is_pair(item, signature):
        return Item(name_values(item[0], context).values, item[1])
    if len(item) == 1 and isinstance(item[0], Mapping):
        return _from_mapping(item[0], context)
    count = len(signature.inputs)
    if len(item) > count + 1:
        raise DataError(
            f"The model expects {signature}, but found {len(item)} unnamed values. Give a dict by "
            "input name."
        )
    label = item[count] if len(item) > count else None
    return Item(dict(zip(signature.inputs, item, strict=False)), label)


def _from_mapping(item: Mapping[Any, Any], context: Context) -> Item:
    inputs = context.signature.inputs
    unused = [key for key in item if key not in inputs]
    missing = [spec.name for spec in context.signature.essential if spec.name not in item]
    if missing:
        found = ", ".join(map(repr, item)) or "nothing"
        hint = f" For {unused[0]!r}: {suggest(str(unused[0]), missing)}" if unused else ""
        raise DataError(
            f"No value for input {missing[0]!r}. The model expects {context.signature}, but found "
            f"{found}.{hint}"
        )
    label_key = next((key for key in unused if str(key).lower() in LABEL_KEYS), None)
    for key in unused:
        if key != label_key:
            context.notice(f"The key {key!r} in the samples is no model input and was ignored.")
    values = {name: item[name] for name in inputs if name in item}
    return Item(values, None if label_key is None else item[label_key])


def _is_one_value(item: Sequence[Any], signature: Signature) -> bool:
    """Whether a list spells out one tensor or one ONNX sequence, rather than several inputs."""
    if len(signature.essential) != 1:
        return False
    if signature.essential[0].is_sequence:
        return isinstance(item, list) and all(map(is_array, item))
    if all(isinstance(part, Number | str) for part in item):
        return True
    return isinstance(item, list) and all(
        isinstance(part, list) and not any(hasattr(x, "__array__") and np.ndim(x) for x in part[:1])
        for part in item
    )


def _is_pair(item: Sequence[Any], signature: Signature) -> bool:
    if len(item) != 2:
        return False
    first, second = item
    specs = list(signature.inputs.values())
    if isinstance(first, Mapping) or len(specs) < 2:
        return True
    nested = isinstance(first, tuple | list) and all(is_array(x) and np.ndim(x) for x in first)
    if nested and not specs[0].is_sequence:
        return True
    if len(signature.essential) != 1:
        return False
    # The second input could be derived, so the second value is that input only if it looks it.
    if second is None or specs[0] is not signature.essential[0]:
        return specs[0] is signature.essential[0] or np.ndim(second) == 0
    ids = as_array(first, "The first value")
    other = as_array(second, "The second value")
    if specs[1].role in (Role.MASK, Role.TOKEN_TYPES) and len(specs[1].shape or ()) < 3:
        return other.shape != ids.shape or not np.isin(other, (0, 1)).all()
    return other.ndim < ids.ndim


def split(whole: Item, context: Context) -> Iterator[Item]:
    """Cut arrays that hold many samples along their leading axis into batches."""
    signature = context.signature
    lead = context.signature.lead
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
    main = arrays[lead.name]
    if _is_stack(main, lead):
        count = len(main)
        step = 1
    elif signature.has_rows(lead) and main.ndim and lead.fits(main.shape, any_batch=True):
        count = main.shape[lead.batch_axis]
        step = signature.batch_size or 1
    else:
        yield Item(arrays, whole.label, whole.origin)  # One sample, or a shape to refuse later.
        return
    cuts = {
        name: _cut(signature.inputs[name], array, count, context) for name, array in arrays.items()
    }
    labels = None if whole.label is None else as_array(whole.label, "The label")
    if labels is not None and labels.ndim and len(labels) != count:
        if count > 1:
            raise DataError(f"Found {count} samples but {len(labels)} labels.")
        labels = labels[None]
    if any(cut == "stack" for cut in cuts.values()):
        step = 1
    for start in range(0, count, step):
        rows = slice(start, start + step)
        values = {}
        for name, array in arrays.items():
            if cuts[name] == "rows":
                array = array[(slice(None),) * signature.inputs[name].batch_axis + (rows,)]
            values[name] = array[start, ...] if cuts[name] == "stack" else array
        label = labels
        if labels is not None and labels.ndim:
            label = labels[start, ...] if cuts[lead.name] == "stack" else labels[rows]
        yield Item(values, label, whole.origin)


def _is_stack(array: np.ndarray, spec: Input) -> bool:
    """Whether `array` has a sample axis in front of all the input's own axes."""
    return (
        spec.shape is not None
        and array.ndim == len(spec.shape) + 1
        and (spec.fits(array.shape[1:], any_batch=len(spec.shape) > 1))
    )


def _cut(spec: Input, array: np.ndarray, count: int, context: Context) -> str:
    """How one input's array is shared out: by "stack", by "rows", or "whole" to each batch."""
    if _is_stack(array, spec):
        found = len(array)
        if found == count:
            return "stack"
    elif context.signature.has_rows(spec) and array.ndim and spec.fits(array.shape, any_batch=True):
        found = array.shape[spec.batch_axis]
        if found == count:
            return "rows"
        if spec.fixed(spec.batch_axis) == found or found == 0:
            return "whole"
        if context.signature.may_be_shared(spec):
            context.notice(f"The {found} rows of {spec.name!r} were given with each sample.")
            return "whole"
    elif spec.fits(array.shape) or (not array.ndim and spec.fits((1,))):
        return "whole"
    elif (
        array.ndim and len(array) == count and spec.fits(with_batch_axis(array[0, ...], spec).shape)
    ):
        return "stack"
    else:
        refuse_shape(array.shape, spec)
    raise DataError(
        f"The inputs differ in their number of samples: expected {count}, but found {found} in "
        f"{spec.name!r}. If these arrays are one batch, put the dict in a list."
    )


def _is_ragged(value: Any) -> bool:
    return isinstance(value, list | tuple) and len({np.shape(part) for part in value}) > 1


def _split_ragged(whole: Item, count: int) -> Iterator[Item]:
    columns = [*whole.values.values(), *([] if whole.label is None else [whole.label])]
    if any(not hasattr(column, "__len__") or len(column) != count for column in columns):
        raise DataError(f"The inputs differ in their number of samples: expected {count} in each.")
    for index in range(count):
        values = {name: column[index] for name, column in whole.values.items()}
        yield Item(values, None if whole.label is None else whole.label[index], whole.origin)
