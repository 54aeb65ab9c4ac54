"""Keep the new weights of a huge model in temporary files, which the system can page out."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from nc_onnx.files import temporary_errors
from nc_onnx.graph.mapping import map_file

Spill = Literal["never", "huge models", "always"]
_Array = npt.NDArray[Any]
#: Computes new values for some rows of an array, from the old ones and their place.
Change = Callable[[_Array, slice], _Array]

SPILL_MODEL_BYTES = 10**9
HUGE_MODEL_BYTES = 2**31
SPILL_ARRAY_BYTES = 2**20
_WRITTEN_AT_ONCE = 2**26
# Every block of channels that is mixed together divides this.
_ALIGNED_ROWS = 256
_ALWAYS_SPILL_ARRAY_BYTES = 2**14
_policy: ContextVar[Spill] = ContextVar("nc_onnx_spill", default="huge models")


@contextmanager
def spilling(policy: Spill) -> Iterator[None]:
    """Set when `stash` moves arrays to disk inside this block. Plugins' edits follow it too."""
    token = _policy.set(policy)
    try:
        yield
    finally:
        _policy.reset(token)


def stash(model: ir.Model, array: _Array) -> _Array:
    """Return `array`, or an equal read-only one that is mapped from an unnamed temporary file.

    The policy of `spilling` decides. By default, only large arrays of a huge `model` are moved.
    """
    if array.dtype.hasobject or not _is_worth(model, array.nbytes):
        return array
    # A view, such as a transposed table, is never copied whole.
    return _written(array, lambda part, rows: part, 1)


def changed_by_rows(model: ir.Model, array: _Array, change: Change) -> _Array:
    """Compute a new weight of the same shape and type, never holding all of a huge one in memory.

    Args:
        model: The model that the weight is for. As in `stash`, its size decides.
        array: The old weight.
        change: Called as `change(array[rows], rows)`, for slices of the first axis. Each starts at
            a multiple of 256.
    """
    if _is_worth(model, array.nbytes):
        return _written(array, change, _ALIGNED_ROWS)
    return np.ascontiguousarray(change(array, slice(None)))


def _written(array: _Array, change: Change, unit: int) -> _Array:
    """Write the changed array to a temporary file in multiples of `unit` rows, and map it."""
    step = max(_WRITTEN_AT_ONCE * len(array) // array.nbytes // unit, 1) * unit
    with temporary_errors(), tempfile.TemporaryFile() as file:
        for start in range(0, len(array), step):
            rows = slice(start, start + step)
            part = np.ascontiguousarray(change(array[rows], rows), array.dtype)
            file.write(part.reshape(-1).view(np.uint8).data)
        file.flush()
        return map_file(file).view(array.dtype).reshape(array.shape)


def _is_worth(model: ir.Model, size: int) -> bool:
    if _policy.get() == "always":
        return size >= _ALWAYS_SPILL_ARRAY_BYTES
    if _policy.get() == "never" or size < SPILL_ARRAY_BYTES:
        return False
    return weight_bytes(model) > SPILL_MODEL_BYTES


def weight_bytes(model: ir.Model) -> int:
    """Return the bytes of all of the model's initializers."""
    tensors = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def is_huge(model: ir.Model) -> bool:
    """Whether a session on all of the model would take too much of a laptop's memory."""
    return weight_bytes(model) > HUGE_MODEL_BYTES
