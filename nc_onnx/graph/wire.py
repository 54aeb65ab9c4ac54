"""Read and write protobuf's wire format, so that large weights bypass protobuf's own code."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import numpy.typing as npt
import onnx
from google.protobuf.message import DecodeError

Weights = dict[str, npt.NDArray[np.uint8]]

_LENGTH_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}
_LARGE = 1 << 16
_PATH_TO_WEIGHTS = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)


def header(number: int, length: int) -> bytes:
    """Return the bytes that precede the content of field `number`, which is `length` bytes long."""
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(length)


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def _read_varint(data: mmap.mmap, position: int) -> tuple[int, int]:
    number = 0
    for count, byte in enumerate(data[position : position + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, position + count + 1
    raise ValueError("a number does not end")


def _large_fields(data: mmap.mmap, start: int, end: int, number: int) -> Iterator[tuple[int, ...]]:
    """For each large field `number` of a message, the offsets of its tag, content and end."""
    while start < end:
        tag, content = _read_varint(data, start)
        if tag & 7 in _FIXED_BYTES:
            after = content + _FIXED_BYTES[tag & 7]
        elif tag & 7 in (0, _LENGTH_DELIMITED):
            value, content = _read_varint(data, content)
            after = content + value * (tag & 7 == _LENGTH_DELIMITED)
        else:
            raise ValueError("an unknown wire type")
        if after > end:
            raise ValueError("a field does not end")
        if tag >> 3 == number and after - content >= _LARGE:
            yield start, content, after
        start = after


def read_apart(path: Path) -> tuple[bytes, Weights]:
    """Read a model file, with the main graph's large weights kept apart from the rest.

    Parsing the whole file would copy each weight three times. A file that cannot be scanned is
    returned whole, so that the parser reports what is wrong with it.

    Returns:
        The serialised model without those weights, and their bytes by name.
    """
    weights: Weights = {}

    def without_weights(start: int, end: int, depth: int) -> bytes:
        number = _PATH_TO_WEIGHTS[depth]
        kept = []
        weight = None
        for field, content, after in _large_fields(data, start, end, number):
            kept.append(data[start:field])
            start = after
            if depth + 1 < len(_PATH_TO_WEIGHTS):
                inner = without_weights(content, after, depth + 1)
                kept += [header(number, len(inner)), inner]
            else:
                # If the weight were read through the map, its pages would count as memory twice.
                file.seek(content)
                weight = np.fromfile(file, np.uint8, after - content)
                weight.flags.writeable = False
        message = b"".join([*kept, data[start:end]])
        if weight is not None:
            weights[onnx.TensorProto.FromString(message).name] = weight
        return message

    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return without_weights(0, len(data), 0), weights
    except (ValueError, OSError, DecodeError):
        return path.read_bytes(), {}
