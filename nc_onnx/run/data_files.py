"""Give the external data of a saved model the names under which loaders look for it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import onnx

from nc_onnx.graph.skeleton import is_external, point_at, tensor_protos

# Tensors are aligned to this within a data file, and stay so if each chunk starts on a multiple.
_PAGE_BYTES = 2**16
_COPIED_AT_ONCE = 2**24


def chunk_name(first: str, number: int) -> str:
    """Return the name of a chunk of data: `first`, then `first_1`, `first_2` and so on."""
    return f"{first}_{number}" if number else first


def chunks_of(model: Path) -> list[Path]:
    """Return the files `NAME.onnx_data`, `NAME.onnx_data_1` and so on that lie beside a model."""
    chunks: list[Path] = []
    while (chunk := model.with_name(chunk_name(f"{model.name}_data", len(chunks)))).is_file():
        chunks.append(chunk)
    return chunks


def move_data(model: Path, data: Path, location: str, chunk_bytes: int | None = None) -> list[Path]:
    """Rename a model's one data file, and point the model at it. Returns the new files.

    Args:
        model: The model's file.
        data: The file that holds all of its external data.
        location: That file's new name, from the model's folder.
        chunk_bytes: If given, the data is split between tensors into chunks of at most this size.
            A larger tensor gets a chunk to itself.
    """
    proto = onnx.load(model, "protobuf", load_external_data=False)
    extents = [(int(fields["offset"]), int(fields["length"]), t) for t, fields in _external(proto)]
    starts = [0]
    ends = [0]
    for offset, length, tensor in sorted(extents, key=lambda extent: extent[0]):
        page = offset - offset % _PAGE_BYTES
        if chunk_bytes and offset + length - starts[-1] > chunk_bytes and page > starts[-1]:
            starts.append(page)
            ends.append(page)
        ends[-1] = offset + length
        point_at(tensor, chunk_name(location, len(starts) - 1), offset - starts[-1], length)
    files = [model.parent / chunk_name(location, number) for number in range(len(starts))]
    os.renames(data, files[0])
    with open(files[0], "r+b") as whole:
        for file, start, end in list(zip(files, starts, ends, strict=True))[1:]:
            whole.seek(start)
            with open(file, "xb") as chunk:
                while rest := end - whole.tell():
                    chunk.write(whole.read(min(rest, _COPIED_AT_ONCE)))
        whole.truncate(ends[0])
    model.write_bytes(proto.SerializeToString(deterministic=True))
    return files


def link_model(model: Path, other: Path) -> None:
    """Make a model available under another name in its folder, with its chunks named after that."""
    chunks = chunks_of(model)
    if not chunks:
        _link(model, other)
        return
    names = {chunk.name: other.name + chunk.name.removeprefix(model.name) for chunk in chunks}
    for chunk in chunks:
        _link(chunk, chunk.with_name(names[chunk.name]))
    proto = onnx.load(model, "protobuf", load_external_data=False)
    for tensor, _ in _external(proto):
        location = next(entry for entry in tensor.external_data if entry.key == "location")
        location.value = names.get(location.value, location.value)
    other.write_bytes(proto.SerializeToString(deterministic=True))
    shutil.copymode(model, other)


def _external(proto: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, dict[str, str]]]:
    """Yield each tensor that lies in a data file, with its location, offset and length."""
    for tensor in filter(is_external, tensor_protos(proto)):
        yield tensor, {entry.key: entry.value for entry in tensor.external_data}


def _link(file: Path, other: Path) -> None:
    try:
        os.link(file, other)
    except OSError:  # FAT and some network file systems have no hard links.
        shutil.copy(file, other)
