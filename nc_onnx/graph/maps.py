"""Keep map types, such as ZipMap's output, in onnx-ir, which does not support them.

Inside an `ir.Model`, a map is an opaque type whose name is the map's type in text form.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx
from google.protobuf import text_format

_DOMAIN = "nc_onnx.map"
Bodies = Iterable[onnx.GraphProto | onnx.FunctionProto]


def _leaf_types(bodies: Bodies) -> Iterator[onnx.TypeProto]:
    """Each declared type that is no tensor, looking inside sequences and optionals."""
    for body in bodies:
        border = (*body.input, *body.output) if isinstance(body, onnx.GraphProto) else ()
        for info in (*border, *body.value_info):
            kind = info.type
            while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
                kind = getattr(kind, field).elem_type
            if field != "tensor_type":
                yield kind


def has_maps(bodies: Bodies) -> bool:
    """Whether one of the graphs or functions declares a value of a map type."""
    return any(kind.HasField("map_type") for kind in _leaf_types(bodies))


def hide_maps(bodies: Bodies) -> None:
    """Replace each map type with an opaque one, in place."""
    for kind in _leaf_types(bodies):
        if kind.HasField("map_type"):
            name = text_format.MessageToString(kind.map_type, as_one_line=True)
            kind.opaque_type.domain = _DOMAIN
            kind.opaque_type.name = name


def restore_maps(bodies: Bodies) -> None:
    """Undo `hide_maps`, in place."""
    for kind in _leaf_types(bodies):
        if kind.opaque_type.domain == _DOMAIN:
            text_format.Parse(kind.opaque_type.name, kind.map_type)
