"""Keeping the new weights of a huge model out of anonymous memory."""

from __future__ import annotations

import tempfile
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from nc_onnx.files import output_errors
from nc_onnx.graph.mapping import map_file
from nc_onnx.graph.source import source_of

SPILL_MODEL_BYTES = 10**9
SPILL_ARRAY_BYTES = 2**20
#: Set in a model's `meta`, this spills at any model size, and all but the tiniest arrays.
ALWAYS_SPILL = "always_spill"
_ALWAYS_SPILL_ARRAY_BYTES = 2**14


def stash(model: ir.Model, array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """`array`, or for a huge model an equal read-only one in a nameless temporary file."""
    if model.meta.get("in_memory") or array.dtype.hasobject or not _is_worth(model, array.nbytes):
        return array
    folder = f"to the temporary folder {tempfile.gettempdir()} (TMPDIR sets it)"
    with output_errors(folder), tempfile.TemporaryFile() as file:
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        file.flush()
        return map_file(file).view(array.dtype).reshape(array.shape)


def _is_worth(model: ir.Model, size: int) -> bool:
    if model.meta.get(ALWAYS_SPILL):
        return size >= _ALWAYS_SPILL_ARRAY_BYTES
    return size >= SPILL_ARRAY_BYTES and source_of(model).largest_size > SPILL_MODEL_BYTES
