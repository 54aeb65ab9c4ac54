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


def stash(model: ir.Model, array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """`array`, or for a huge model an equal read-only one in a nameless temporary file."""
    if (
        model.meta.get("in_memory")
        or source_of(model).largest_size <= SPILL_MODEL_BYTES
        or array.nbytes < SPILL_ARRAY_BYTES
        or array.dtype.hasobject
    ):
        return array
    folder = f"to the temporary folder {tempfile.gettempdir()} (TMPDIR sets it)"
    with output_errors(folder), tempfile.TemporaryFile() as file:
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        file.flush()
        return map_file(file).view(array.dtype).reshape(array.shape)
