"""Tables of calibrated ranges: reading a script's, and writing them for TensorRT."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np

from nc_onnx.errors import DataError
from nc_onnx.files import atomic_write, check_writable, expanded
from nc_onnx.run.folder import PathLike


def ranges_of(table: Any, argument: str) -> dict[str, tuple[float, float]]:
    """Return the range of each tensor in a table, as plain numbers.

    Args:
        table: Our TensorsData or onnxruntime's, or `{tensor: (low, high)}`.
        argument: What error messages call the table.
    """
    if not hasattr(table, "items") or not table.keys():
        raise DataError(f"{argument} has no ranges. Pass what a calibrator's compute_data returns.")
    ranges = {}
    for tensor, entry in table.items():
        try:
            low, high = (
                float(np.asarray(end).item()) for end in getattr(entry, "range_value", entry)
            )
        except (TypeError, ValueError):
            raise DataError(f"{argument}[{tensor!r}] must be two numbers, (low, high).") from None
        if low > high:
            raise DataError(f"{argument}[{tensor!r}] is ({low}, {high}). Put the low end first.")
        ranges[tensor] = low, high
    return ranges


def write_calibration_table(calibration_cache: Any, dir: PathLike = ".") -> None:
    """Write calibration.json, calibration.cache, and calibration.flatbuffers for TensorRT.

    Args:
        calibration_cache: What a calibrator's `compute_data` returned, or `{tensor: (low, high)}`.
            Ranges that are not finite are left out, so TensorRT keeps those tensors in float.
        dir: The folder to write to.
    """
    given = sorted(ranges_of(calibration_cache, "calibration_cache").items())
    ranges = {tensor: ends for tensor, ends in given if all(map(math.isfinite, ends))}
    # TensorRT's ranges are symmetric, so it takes the largest magnitude.
    peaks = {tensor: str(max(map(abs, ends))) for tensor, ends in ranges.items()}
    method = getattr(getattr(calibration_cache, "calibration_method", None), "name", "MinMax")
    contents: dict[str, bytes | str] = {
        "calibration.json": _as_json(ranges, method),
        "calibration.cache": "".join(f"{tensor} {peak}\n" for tensor, peak in peaks.items()),
        "calibration.flatbuffers": _as_flatbuffer(peaks),
    }
    folder = expanded(dir)
    for name in contents:
        check_writable(folder / name)
    for name, content in contents.items():
        atomic_write(folder / name, content)


def _as_json(ranges: Mapping[str, tuple[float, float]], method: str) -> str:
    """The document that onnxruntime's `load_tensors_data` reads."""
    data = {
        tensor: {"CLS": "TensorData", "lowest": low, "highest": high}
        for tensor, (low, high) in ranges.items()
    }
    named = {"CLS": "CalibrationMethod", "value": f"CalibrationMethod.{method}"}
    return json.dumps({"CLS": "TensorsData", "data": data, "calibration_method": named})


def _as_flatbuffer(peaks: Mapping[str, str]) -> bytes:
    """The table that TensorRT's provider reads: `TrtTable { dict: [KeyValue { key, value }] }`."""
    builder = flatbuffers.Builder()

    def add_table(*fields: int) -> int:
        builder.StartObject(len(fields))
        for slot, offset in enumerate(fields):
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        return int(builder.EndObject())

    rows = [add_table(*map(builder.CreateString, row)) for row in peaks.items()]
    builder.StartVector(elemSize=4, numElems=len(rows), alignment=4)
    for row in reversed(rows):  # A buffer is built from its end.
        builder.PrependUOffsetTRelative(row)
    builder.Finish(add_table(builder.EndVector()))
    return bytes(builder.Output())
