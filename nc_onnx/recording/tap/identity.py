"""A model's identity: a hash of its content, whatever its path and however its weights are stored.

The recorded program may lack the package onnx, so this module reads the protobuf encoding itself.

An identity has two parts. The first covers the operators and the float weights, and is all that a
recording of version 1 knows. The second covers what else makes two exports of a network behave
differently: the inputs' fixed shapes, the wiring, the attributes and the integer constants.
"""

from __future__ import annotations

import hashlib
import math
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

#: From a location to the bytes of that external data file.
External = Callable[[str], Any]

#: The number of hexadecimal digits in the first part of an identity.
NETWORK_DIGITS = 32
_EXPORT_DIGITS = 8

# The field numbers are those of onnx.proto. These fields lead to nodes and tensors.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
    "tensor": {},
}
_MODEL_GRAPH = 7
_GRAPH_INITIALIZER = 5
_GRAPH_INPUT = 11
_VALUE_NAME = 1
# From a graph's input to its type, the tensor type, the shape and each axis.
_PATH_TO_AXES = (2, 1, 2, 1)
_AXIS_LENGTH = 1
_NODE_INPUT = 1
_NODE_OUTPUT = 2
_NODE_TYPE = 4
_NODE_ATTRIBUTE = 5
# An attribute's name, float, string, floats and strings; then its integer and integers.
_ATTRIBUTE_BYTES = (1, 2, 4, 7, 9)
_ATTRIBUTE_INTEGERS = (3, 8)
_DIMS = 1
_DATA_TYPE = 2
_FLOAT_DATA = 4
_INT32_DATA = 5
_INT64_DATA = 7
_TENSOR_NAME = 8
_RAW_DATA = 9
_DOUBLE_DATA = 10
_UINT64_DATA = 11
_EXTERNAL_DATA = 13

# The bytes of one value, by TensorProto's data type.
_FLOAT_WIDTHS = {1: 4, 10: 2, 11: 8, 16: 2}
_INTEGER_WIDTHS = {2: 1, 3: 1, 4: 2, 5: 2, 6: 4, 7: 8, 9: 1, 12: 4, 13: 8}

# Of a large tensor only evenly spread pieces are hashed, so that a session opens without delay.
_PIECES = 16
_PIECE_BYTES = 1 << 16


def identify(model: Any, external: External) -> str:
    """The identity of a serialised model.

    Args:
        model: The model's bytes.
        external: Gives the bytes of an external data file, from its location.
    """
    network_facts = []
    export_facts = list(_input_shapes(memoryview(model)))
    for kind, message in _messages(memoryview(model), "model"):
        if kind == "node":
            names = _fields_numbered(message, _NODE_OUTPUT, _NODE_TYPE)
            network_facts.append(b" ".join(name for name in names if len(name)))
            export_facts.append(_describe_node(message))
        elif kind == "tensor":
            network_facts.append(_hash_values(message, _FLOAT_WIDTHS, external))
            export_facts.append(_hash_values(message, _INTEGER_WIDTHS, external))
    return _hash_facts(network_facts)[:NETWORK_DIGITS] + _hash_facts(export_facts)[:_EXPORT_DIGITS]


def identify_source(source: str | bytes, weights_folder: str = "") -> str:
    """The identity of the model that a session was made from.

    Args:
        source: The model's path, or its bytes.
        weights_folder: Where the external data lies, for a model that is given as bytes.
    """
    if isinstance(source, bytes):
        return identify(source, lambda name: _mapped(weights_folder, name))
    return identify(_mapped(source), lambda name: _mapped(os.path.dirname(source), name))


def _mapped(*path: str) -> mmap.mmap:
    with open(os.path.join(*path), "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _hash_facts(facts: Iterable[bytes]) -> str:
    """The facts are sorted, since the order of nodes and initializers does not matter."""
    return hashlib.sha256(b"\0".join(sorted(filter(None, facts)))).hexdigest()


def _messages(message: memoryview, kind: str) -> Iterator[tuple[str, memoryview]]:
    """A message and all those below it that lead to nodes and tensors, each with its kind."""
    yield kind, message
    if _CHILDREN[kind]:
        for number, value in _fields(message):
            if number in _CHILDREN[kind]:
                yield from _messages(value, _CHILDREN[kind][number])


def _input_shapes(model: memoryview) -> Iterator[bytes]:
    """Each input's name and shape. A free axis counts as 0, whatever it is called."""
    for graph in _fields_numbered(model, _MODEL_GRAPH):
        initializers = _fields_numbered(graph, _GRAPH_INITIALIZER)
        constants = {_joined(tensor, _TENSOR_NAME) for tensor in initializers}
        for value in _fields_numbered(graph, _GRAPH_INPUT):
            axes = [value]
            for number in _PATH_TO_AXES:
                axes = [child for parent in axes for child in _fields_numbered(parent, number)]
            lengths = (sum(_integers(axis, _AXIS_LENGTH)) for axis in axes)
            # Some exporters write a free axis as -1, which protobuf stores modulo 2**64.
            shape = [length if length < 2**63 else 0 for length in lengths]
            if (name := _joined(value, _VALUE_NAME)) not in constants:
                yield repr((name, shape)).encode()


def _describe_node(node: memoryview) -> bytes:
    """A node's inputs, outputs and plain attributes, in a form that no serialiser changes."""
    attributes = []
    for attribute in _fields_numbered(node, _NODE_ATTRIBUTE):
        # A zero may be written or left out, so zeros at the end do not count.
        texts = [_joined(attribute, number).rstrip(b"\0") for number in _ATTRIBUTE_BYTES]
        single, several = (_integers(attribute, number) for number in _ATTRIBUTE_INTEGERS)
        attributes.append((texts, sum(single), several))
    wiring = _joined(node, _NODE_INPUT), _joined(node, _NODE_OUTPUT)
    return repr((wiring, sorted(attributes))).encode()


def _hash_values(tensor: memoryview, widths: dict[int, int], external: External) -> bytes:
    """A hash of a tensor's values. It is empty if there are none, or `widths` lacks their type."""
    width = widths.get(sum(_integers(tensor, _DATA_TYPE)))
    if width is None or not len(data := _raw_values(tensor, width, external)):
        return b""
    step = max(_PIECE_BYTES, len(data) // _PIECES)
    pieces = (data[start : start + _PIECE_BYTES] for start in range(0, len(data), step))
    return hashlib.sha256(b"".join(pieces)).digest()


def _raw_values(tensor: memoryview, width: int, external: External) -> Any:
    """A tensor's values as little-endian bytes, in whichever way they are stored."""
    entries = (dict(_fields(entry)) for entry in _fields_numbered(tensor, _EXTERNAL_DATA))
    place = {str(entry[1], "utf-8"): str(entry.get(2, b""), "utf-8") for entry in entries}
    if "location" in place:
        start = int(place.get("offset", 0))
        size = width * math.prod(_integers(tensor, _DIMS))
        return memoryview(external(place["location"]))[start : start + size]
    # These fields hold one varint for each value, be it an integer or the bits of a float16.
    if integers := _integers(tensor, _INT32_DATA, _INT64_DATA, _UINT64_DATA):
        return np.array(integers, np.uint64).astype(f"<u{width}").tobytes()
    pieces = _fields_numbered(tensor, _RAW_DATA, _FLOAT_DATA, _DOUBLE_DATA)
    return pieces[0] if len(pieces) == 1 else b"".join(pieces)


def _fields_numbered(message: memoryview, *numbers: int) -> list[Any]:
    return [value for number, value in _fields(message) if number in numbers]


def _joined(message: memoryview, number: int) -> bytes:
    return b"".join(_fields_numbered(message, number))


def _integers(message: memoryview, *numbers: int) -> list[int]:
    """The values of integer fields, whether they are written one by one or packed."""
    values: list[int] = []
    for value in _fields_numbered(message, *numbers):
        values += [value] if isinstance(value, int) else _packed_varints(value)
    return values


def _fields(message: memoryview) -> Iterator[tuple[int, Any]]:
    """Each field's number, with its integer or its bytes."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        number, wire_type = divmod(tag, 8)
        if wire_type == 0:
            value, position = _varint(message, position)
            yield number, value
            continue
        if wire_type == 2:
            size, position = _varint(message, position)
        else:
            size = {1: 8, 5: 4}[wire_type]
        yield number, message[position : position + size]
        position += size


def _packed_varints(packed: memoryview) -> Iterator[int]:
    position = 0
    while position < len(packed):
        value, position = _varint(packed, position)
        yield value


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    """The integer at a position, and the position after it."""
    value = 0
    shift = 0
    while data[position] & 0x80:
        value |= (data[position] & 0x7F) << shift
        position += 1
        shift += 7
    return value | data[position] << shift, position + 1
