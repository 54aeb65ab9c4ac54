"""Carry map types, such as ZipMap's, through onnx-ir, which has none.

Inside an `ir.Model`, a map is an opaque type whose name spells it out.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx
from google.protobuf import text_format

_DOMAIN = "nc_onnx.map"
Bodies = Iterable[onnx.GraphProto | onnx.FunctionProto]


def _leaf_types(bodies: Bodies) -> Iterator[onnx.TypeProto]:
    """Each declared type, from inside any sequences and optionals around it."""
    for body in bodies:
        border = (*body.input, *body.output) if isinstance(body, onnx.GraphProto) else ()
        for info in (*border, *body.value_info):
            kind = info.type
            while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
                kind = getattr(kind, field).elem_type
            if field != "tensor_type":
                yield kind


def has_maps(bodies: Bodies) -> bool:
    return any(kind.HasField("map_type") for kind in _leaf_types(bodies))


def hide_maps(bodies: Bodies) -> None:
    for kind in _leaf_types(bodies):
        if kind.HasField("map_type"):
            name = text_format.MessageToString(kind.map_type, as_one_line=True)
            kind.opaque_type.domain = _DOMAIN
            kind.opaque_type.name = name


def restore_maps(bodies: Bodies) -> None:
    for kind in _leaf_types(bodies):
        if kind.opaque_type.domain == _DOMAIN:
            text_format.Parse(kind.opaque_type.name, kind.map_type)
