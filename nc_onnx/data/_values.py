"""Makes one value fit one input: its type, its shape and its range."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from nc_onnx.errors import DataError
from nc_onnx.interface.signature import Input, shape_text


def as_array(value: Any, what: str) -> np.ndarray:
    """Return `value` as an array, without a copy where possible. Errors call it `what`."""
    if hasattr(value, "detach") and hasattr(value, "cpu"):
        value = value.detach().cpu()  # torch converts neither with a gradient nor from a GPU.
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise DataError(
            f"{what} is not an array ({error}). Give samples of different sizes as separate items."
        ) from error


def with_batch_axis(array: np.ndarray, spec: Input) -> np.ndarray:
    """Return `array` with a batch axis, if that is all it lacks to fit the input `spec`."""
    if spec.shape is not None and array.ndim == len(spec.shape) - 1:
        batched = np.expand_dims(array, spec.batch_axis)
        if spec.fits(batched.shape, any_batch=True):
            return batched
    return array


def refuse_shape(found: tuple[int, ...], spec: Input) -> NoReturn:
    """Raise the error for a value of the shape `found`, which the input `spec` does not take."""
    raise DataError(
        f"Input {spec.name!r} expects shape {shape_text(spec.shape)}, but found "
        f"{shape_text(found)}. {_shape_remedy(found, spec)}"
    )


def _shape_remedy(found: tuple[int, ...], spec: Input) -> str:
    if len(found) >= 3 and len(spec.shape or ()) == 4:
        first, second, third = found[-3:]
        if spec.fits((1, third, first, second), any_batch=True):
            return "The data looks channels-last (NHWC), the model NCHW: np.moveaxis(x, -1, -3)."
        if spec.fits((1, second, third, first), any_batch=True):
            return "The data looks channels-first (NCHW), the model NHWC: np.moveaxis(x, -3, -1)."
    return "Prepare the samples as you do for inference."


def cast(array: np.ndarray, spec: Input) -> np.ndarray:
    """Return an array in its input's type, and refuse values that the model cannot take.

    Args:
        array: The values that the user gave.
        spec: The input that they are for.
    """
    target = array.dtype if spec.dtype is None else spec.dtype
    if target.kind in "OSU":
        return _as_strings(array, spec)
    if array.dtype == object:
        array = as_array(array.tolist(), f"Input {spec.name!r}")
    is_lossy_kind = array.dtype.kind == "c" and target.kind != "c"
    if array.dtype.kind in "OSUMm" or array.dtype.names or is_lossy_kind:
        is_text = array.dtype.kind in "SU"
        hint = " Text goes to a model with a tokenizer, as a list or a TextFile." if is_text else ""
        raise DataError(f"Input {spec.name!r} expects {target}, but found {array.dtype}.{hint}")
    if array.dtype.kind not in "iub" and not np.isfinite(array).all():
        _check_infinities(array, spec)
    if array.dtype != target:
        array = _convert(array, target, spec)
    if spec.table_rows and spec.is_integer and array.size:
        low = int(array.min())
        high = int(array.max())
        if low < -spec.table_rows or high >= spec.table_rows:
            raise DataError(
                f"Input {spec.name!r} indexes a table of {spec.table_rows} rows, but found values "
                f"from {low} to {high}. Check that the tokenizer and the lengths suit this model."
            )
    return array


def _convert(array: np.ndarray, target: np.dtype[Any], spec: Input) -> np.ndarray:
    with np.errstate(all="ignore"):
        converted = array.astype(target)
    if target.kind in "iub":
        changed = converted != array
    else:
        changed = np.isinf(converted) & np.isfinite(array)
        if target.kind == "f" and spec.is_named_as_mask:
            # "As low as the type goes" means the same in a narrower type.
            converted[changed & (array < 0)] = np.finfo(target).min
            changed &= array > 0
    if changed.any():
        raise DataError(
            f"Input {spec.name!r} expects {target}, which cannot hold the {array.dtype} value "
            f"{array[changed].flat[0]}. Prepare the samples as you do for inference."
        )
    return converted


def _check_infinities(array: np.ndarray, spec: Input) -> None:
    """Refuse NaN unless the model fills it in, and infinity unless it is -inf in a mask."""
    if spec.is_imputed and not np.isinf(array).any():
        return
    has_nan = not spec.is_imputed and np.isnan(array).any()
    if not has_nan and not (array == np.inf).any():
        is_zero_elsewhere = not array[np.isfinite(array)].any()
        if spec.is_named_as_mask or (spec.is_added and is_zero_elsewhere):
            return
    raise DataError(
        f"Input {spec.name!r} contains {'NaN' if has_nan else 'infinity'}. Remove that sample or "
        "fix the preprocessing."
    )


def _as_strings(array: np.ndarray, spec: Input) -> np.ndarray:
    items = array.reshape(-1).tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        raise DataError(f"Input {spec.name!r} expects strings, but found {array.dtype}.")
    try:
        strings = [item.decode() if isinstance(item, bytes) else item for item in items]
    except UnicodeDecodeError as error:
        raise DataError(f"Input {spec.name!r} expects UTF-8 text: {error}.") from error
    return np.array(strings, dtype=object).reshape(array.shape)
