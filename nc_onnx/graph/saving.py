"""Writing models, a tensor at a time, without ever damaging an earlier output."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import onnx_ir as ir

from nc_onnx.errors import OutputError
from nc_onnx.files import (
    Guard,
    draft_file,
    expanded,
    limit_mode,
    locked,
    output_errors,
    publish,
    real_path,
)
from nc_onnx.graph.skeleton import Skeleton, is_external, make_skeleton, point_at, tensor_bytes
from nc_onnx.graph.source import NO_SOURCE, Source
from nc_onnx.graph.wire import header

# Protocol buffers stop at 2 GiB.
MAX_PROTO_BYTES = 2**31 - 1
EXTERNAL_DATA_BYTES = 2 * 10**9
_ALIGNED_TENSOR_BYTES = 2**20
# A multiple of every system's page size, and the unit in which Windows maps files.
_PAGE_BYTES = 2**16
_VECTOR_BYTES = 64
_HASH_DIGITS = 16
# A file name of 255 bytes, an offset and a length, with their keys.
_REFERENCE_BYTES = 330
_CONTAINERS = (onnx.ModelProto, onnx.GraphProto, onnx.FunctionProto, onnx.AttributeProto)

_Piece = bytes | ir.TensorProtocol


def save_model(
    model: ir.Model,
    path: str | os.PathLike[str],
    source: Source = NO_SOURCE,
    *,
    external_data: bool | None = None,
) -> int:
    """Write a model atomically and return the number of bytes, external data included.

    By default, weights go to a second file when the model or its source is over 2 GB.
    """
    guard = Guard() if source is NO_SOURCE else source.guard
    skeleton = make_skeleton(model)
    pieces = _encode(skeleton.proto, skeleton)
    size = _length(pieces)
    if external_data is None:
        external_data = max(size, source.size) > EXTERNAL_DATA_BYTES
    if not external_data and size > MAX_PROTO_BYTES:
        raise OutputError(
            f"The model takes {size:,} bytes and one ONNX file holds 2 GB. Use external data."
        )
    with guard.writing("model", path), output_errors(path):
        if external_data and skeleton.weights:
            # Runtimes look for data beside the name that they are given, not a link's target.
            return _save_with_data(skeleton, expanded(path), guard, source.path)
        target = real_path(path)
        with draft_file(target.parent) as draft:
            limit_mode(draft, target, source.path)
            for piece in pieces:
                draft.write(piece if isinstance(piece, bytes) else tensor_bytes(piece).data)
            with _replacing(target, guard):
                publish(draft, target)
    return size


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model as a proto that holds all its weights."""
    skeleton = make_skeleton(model)
    for hole in skeleton.holes():
        skeleton.fill(hole)
    return skeleton.proto


def serialized_size(model: ir.Model, external_data: bool = False) -> int:
    """The length of the model as one file, found without reading its large tensors.

    With `external_data`, the most that it and its data can take.
    """
    skeleton = make_skeleton(model)
    apart = skeleton.weights if external_data else ()
    extra = sum(_alignment(tensor.nbytes) + _REFERENCE_BYTES for tensor in apart)
    return _length(_encode(skeleton.proto, skeleton)) + extra


def _alignment(size: int) -> int:
    return _PAGE_BYTES if size >= _ALIGNED_TENSOR_BYTES else _VECTOR_BYTES


def write_tensors(
    tensors: Iterable[ir.TensorProtocol], file: BinaryIO
) -> tuple[list[tuple[int, int]], str]:
    """Write external data. Returns each tensor's offset and length, and a hash of the file."""
    digest = hashlib.sha256()
    extents = []
    for tensor in tensors:
        data = tensor_bytes(tensor)
        for chunk in (bytes(-file.tell() % _alignment(data.size)), data.data):
            file.write(chunk)
            digest.update(chunk)
        extents.append((file.tell() - data.size, data.size))
    return extents, digest.hexdigest()[:_HASH_DIGITS]


def _save_with_data(skeleton: Skeleton, target: Path, guard: Guard, source: str) -> int:
    # Two files cannot be replaced at once. Named after its content, the new data never takes the
    # place of different data, so the rename of the model alone switches from old to new.
    holes = skeleton.holes()
    with draft_file(target.parent) as data_draft, draft_file(target.parent) as model_draft:
        limit_mode(data_draft, target, source)
        limit_mode(model_draft, target, source)
        extents, digest = write_tensors(map(skeleton.weight, holes), data_draft)
        data_path = target.with_name(f"{target.name}.{digest}.data")
        for hole, (offset, length) in zip(holes, extents, strict=True):
            point_at(hole, data_path.name, offset, length)
        model_draft.write(skeleton.proto.SerializeToString(deterministic=True))
        size = data_draft.tell() + model_draft.tell()
        with _replacing(target, guard, keeping=data_path):
            data_is_new = not data_path.exists()
            try:
                publish(data_draft, data_path)
                publish(model_draft, target)
            finally:
                if data_is_new and os.path.exists(model_draft.name):
                    data_path.unlink(missing_ok=True)
    guard.wrote("model", data_path)
    return size


@contextlib.contextmanager
def _replacing(target: Path, guard: Guard, keeping: Path | None = None) -> Iterator[None]:
    """Delete the data of the model that the block replaces."""
    # Without the lock, we could delete data that another writer's model has just come to name.
    with locked(target.parent):
        stale = _own_data_files(target)
        yield
        for file in stale:
            if file != keeping and not guard.is_input(file):
                with contextlib.suppress(OSError):
                    file.unlink()


def _own_data_files(target: Path) -> list[Path]:
    """The data files that we wrote for the model now at `target`, and that it still names."""
    pattern = re.compile(rf"{re.escape(target.name)}\.[0-9a-f]{{{_HASH_DIGITS}}}\.data")
    try:
        files = [file for file in target.parent.iterdir() if pattern.fullmatch(file.name)]
        content = target.read_bytes() if files else b""
    except OSError:
        return []
    return [file for file in files if os.fsencode(file.name) in content]


def _encode(message: Any, skeleton: Skeleton) -> list[_Piece]:
    """A message's serialised form with its holes filled, each large tensor still unread."""
    if isinstance(message, onnx.TensorProto) and is_external(message):
        head = onnx.TensorProto(
            dims=message.dims, data_type=message.data_type, name=message.name or None
        )
        tail = onnx.TensorProto(
            doc_string=message.doc_string or None, metadata_props=message.metadata_props
        )
        raw_data = _field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [skeleton.weight(message)])
        return [head.SerializeToString(), *raw_data, tail.SerializeToString()]
    if not _may_have_holes(message):
        return [message.SerializeToString()]
    pieces: list[_Piece] = []
    for field, value in message.ListFields():
        if field.message_type is None:
            pieces.append(type(message)(**{field.name: value}).SerializeToString())
            continue
        for child in [value] if hasattr(value, "ListFields") else value:
            pieces += _field(field.number, _encode(child, skeleton))
    return pieces


def _may_have_holes(message: Any) -> bool:
    if isinstance(message, onnx.NodeProto):
        return any(
            is_external(attribute.t)
            or attribute.HasField("g")
            or attribute.graphs
            or attribute.tensors
            for attribute in message.attribute
        )
    return isinstance(message, _CONTAINERS)


def _field(number: int, content: list[_Piece]) -> list[_Piece]:
    return [header(number, _length(content)), *content]


def _length(pieces: list[_Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)
