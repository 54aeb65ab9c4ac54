"""Keep the new weights of a huge model in temporary files, which the system can page out."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from nc_onnx.files import temporary_errors
from nc_onnx.graph.mapping import map_file

Spill = Literal["never", "huge models", "always"]

SPILL_MODEL_BYTES = 10**9
HUGE_MODEL_BYTES = 2**31
SPILL_ARRAY_BYTES = 2**20
_WRITTEN_AT_ONCE = 2**26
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


def stash(model: ir.Model, array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Return `array`, or an equal read-only one that is mapped from an unnamed temporary file.

    The policy of `spilling` decides. By default, only large arrays of a huge `model` are moved.
    """
    if array.dtype.hasobject or not _is_worth(model, array.nbytes):
        return array
    with temporary_errors(), tempfile.TemporaryFile() as file:
        # A view, such as a transposed table, is never copied whole.
        parts = min(len(array), array.nbytes // _WRITTEN_AT_ONCE + 1)
        for part in np.array_split(array, parts):
            file.write(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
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
