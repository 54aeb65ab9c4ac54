"""Finding and mapping the files that hold a model's external tensors."""

from __future__ import annotations

import os
from pathlib import Path, PureWindowsPath

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from nc_onnx.errors import MissingFileError, ModelError
from nc_onnx.files import reason
from nc_onnx.graph.mapping import map_file

_LFS_POINTER = b"version https://git-lfs"
_SHARED_STORE_MARKER = ".huggingface-shared-blobs"


def refuse_lfs_pointer(start: bytes, path: Path) -> None:
    """Raise if a file that begins with `start` only stands in for the real one."""
    if start.startswith(_LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


class ExternalData:
    """The data files of one model, each mapped once."""

    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._mapped: dict[Path, npt.NDArray[np.uint8]] = {}
        self._located: dict[tuple[str, str], Path] = {}

    @property
    def files(self) -> dict[str, int]:
        """The size of each file read so far."""
        return {str(path): data.size for path, data in self._mapped.items()}

    def read(self, tensor: ir.ExternalTensor) -> npt.NDArray[np.uint8]:
        """Return a read-only view of a tensor's bytes."""
        key = (os.fspath(tensor.base_dir), os.fspath(tensor.location))
        if key not in self._located:
            self._located[key] = _locate(self._folder(tensor), key[1])
        path = self._located[key]
        if path not in self._mapped:
            self._mapped[path] = _map(path)
        data = self._mapped[path]
        offset = tensor.offset or 0
        if offset < 0 or (tensor.length or tensor.nbytes) != tensor.nbytes:
            raise ModelError(
                f"The tensor {tensor.name!r} needs {tensor.nbytes:,} bytes, but its external data "
                f"has offset {offset} and length {tensor.length}. Export the model again."
            )
        if offset + tensor.nbytes > data.size:
            raise ModelError(
                f"The external data file {path} is truncated: it has {data.size:,} bytes, and the "
                f"tensor {tensor.name!r} ends at {offset + tensor.nbytes:,}. Copy the file again."
            )
        return data[offset : offset + tensor.nbytes]

    def _folder(self, tensor: ir.ExternalTensor) -> Path:
        path = self._model_path
        if path is None:
            if tensor.base_dir:
                return Path(tensor.base_dir).resolve()
            raise ModelError(
                f"The tensor {tensor.name!r} refers to external data in "
                f"{os.fspath(tensor.location)!r} that was not loaded. Pass the model's path."
            )
        # A link to a model may have left the data beside the model itself.
        link = path
        while not os.path.lexists(link.parent / tensor.location):
            if not link.is_symlink():
                return path.parent.resolve()
            link = link.parent / link.readlink()
        return link.parent.resolve()


def _locate(folder: Path, location: str) -> Path:
    """Return the real path of a data file. A model must not make us read any other file."""
    # Windows' rules know both separators and drives, so every system refuses the same names.
    as_windows = PureWindowsPath(os.path.normpath(location))
    if "\0" in location or as_windows.anchor or ".." in as_windows.parts:
        raise ModelError(
            f"The external data location {location!r} is outside the model's folder. "
            "Save the model with its data beside it."
        )
    path = Path(os.path.realpath(folder / location))
    if not any(path.is_relative_to(root) for root in (folder, *_cache_blob_folders(folder))):
        raise ModelError(
            f"The external data file {folder / location} is a link to {path}, outside the "
            "model's folder. Replace the link with a copy of the file."
        )
    return path


def _cache_blob_folders(folder: Path) -> list[Path]:
    """Return the folders that hold the files of a snapshot in a Hugging Face cache.

    Such a cache links CACHE/REPO/snapshots/REVISION/... to files in CACHE/REPO/blobs. Those may
    link on to CACHE/blobs, a store that all repositories share, and that a file marks as such.
    """
    blob_folders = []
    for snapshots in folder.parents:
        if snapshots.name == "snapshots":
            blob_folders.append(snapshots.parent / "blobs")
            shared_store = snapshots.parent.parent / "blobs"
            if os.path.isfile(shared_store / _SHARED_STORE_MARKER):
                blob_folders.append(shared_store)
    return blob_folders


def _map(path: Path) -> npt.NDArray[np.uint8]:
    if not os.path.isfile(path):
        raise MissingFileError(
            f"The model's external data file {path} is missing. Copy it beside the model."
        )
    try:
        with open(path, "rb") as file:
            refuse_lfs_pointer(file.read(len(_LFS_POINTER)), path)
            return map_file(file)
    except OSError as error:
        raise ModelError(f"Cannot read the external data file {path}: {reason(error)}.") from error
