"""Name a model by its content, whatever its path and however its weights are stored."""

from __future__ import annotations

import hashlib
import mmap
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

#: From a location to the bytes of that external data file.
External = Callable[[str], Any]

# By onnx.proto's field numbers: the fields of each message that lead to nodes and tensors.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}
_NODE_OUTPUT = 2
_NODE_TYPE = 4
_DATA_TYPE = 2
_FLOAT_DATA = 4
_INT32_DATA = 5
_RAW_DATA = 9
_DOUBLE_DATA = 10
_EXTERNAL_DATA = 13
_DIMS = 1
# The bytes of a float, a float16, a double and a bfloat16.
_WIDTHS = {1: 4, 10: 2, 11: 8, 16: 2}
_PIECES = 16
_PIECE_BYTES = 1 << 16


def identify(model: Any, external: External) -> str:
    """A hash of a serialised model's operators, tensor names and floating-point constants."""
    facts = sorted(_facts(memoryview(model), "model", external))
    return hashlib.sha256(b"\0".join(facts)).hexdigest()[:32]


def identify_source(source: str | bytes) -> str:
    """The same for what a session is made from: a path, or a model's bytes."""
    if isinstance(source, bytes):
        return identify(source, _mapped)
    return identify(_mapped(source), lambda name: _mapped(os.path.dirname(source), name))


def _mapped(*path: str) -> mmap.mmap:
    with open(os.path.join(*path), "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _facts(message: memoryview, kind: str, external: External) -> Iterator[bytes]:
    if kind == "tensor":
        if len(data := _float_bytes(message, external)):
            step = max(_PIECE_BYTES, len(data) // _PIECES)
            pieces = (data[at : at + _PIECE_BYTES] for at in range(0, len(data), step))
            yield hashlib.sha256(b"".join(pieces)).digest()
        return
    words = []
    for number, value in _fields(message):
        if number in _CHILDREN[kind]:
            yield from _facts(value, _CHILDREN[kind][number], external)
        elif kind == "node" and number in (_NODE_OUTPUT, _NODE_TYPE) and len(value):
            words.append(value)
    if words:
        yield b" ".join(words)


def _float_bytes(tensor: memoryview, external: External) -> Any:
    fields = list(_fields(tensor))
    single = dict(fields)
    if single.get(_DATA_TYPE) not in _WIDTHS:
        return b""
    entries = (dict(_fields(value)) for number, value in fields if number == _EXTERNAL_DATA)
    place = {str(entry[1], "utf-8"): str(entry.get(2, b""), "utf-8") for entry in entries}
    if "location" in place:
        size = _WIDTHS[single[_DATA_TYPE]]
        start = int(place.get("offset", 0))
        for number, value in fields:
            if number == _DIMS:
                size *= value if isinstance(value, int) else int(np.prod([*_varints(value)]))
        return memoryview(external(place["location"]))[start : start + size]
    if _INT32_DATA in single:
        return np.fromiter(_varints(single[_INT32_DATA]), "<u2").tobytes()
    return next((single[n] for n in (_RAW_DATA, _FLOAT_DATA, _DOUBLE_DATA) if n in single), b"")


def _fields(message: memoryview) -> Iterator[tuple[int, Any]]:
    """Each field's number, with its integer or its bytes."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        value, at = ({1: 8, 5: 4}[tag & 7], at) if tag & 5 else _varint(message, at)
        if tag & 7:
            yield tag >> 3, message[at : at + value]
            at += value
        else:
            yield tag >> 3, value


def _varints(packed: memoryview) -> Iterator[int]:
    at = 0
    while at < len(packed):
        value, at = _varint(packed, at)
        yield value


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value |= (data[at] & 0x7F) << shift
        at = at + 1
        shift = shift + 7
    return value | data[at] << shift, at + 1
