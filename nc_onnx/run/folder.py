"""List the files of the folder that the user gave as a model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

from nc_onnx.errors import MissingFileError, ModelError
from nc_onnx.files import current_guard, existing, is_system_litter, reason
from nc_onnx.hub import Address, fetch, is_address
from nc_onnx.recording.reading import is_recording

PathLike = str | os.PathLike[str]
HIDDEN = "hidden"
RECORDING = "a recording"
NOT_FETCHED = "not downloaded"


def variant_of(model: str) -> str:
    """Return the reason for which a variant of this float model is skipped."""
    return f"a variant of {model}"


def is_folder(model: Any) -> TypeGuard[PathLike]:
    """Whether a model is given as a folder, here or on the Hub. This needs no network."""
    if is_address(model):
        return not Address.parse(model).is_file
    return isinstance(model, str | os.PathLike) and os.path.isdir(os.path.expanduser(model))


def is_hidden(name: str) -> bool:
    """Whether a path within a folder starts with a dot, or lies in a folder that does."""
    return any(part.startswith(".") for part in name.split("/"))


@dataclass(frozen=True)
class Folder:
    """A folder's content. All names are paths within it, with "/" between their parts."""

    path: Path
    files: tuple[str, ...]
    #: The files and subfolders that are no part of the application, each with why.
    skipped: dict[str, str]

    @property
    def models(self) -> list[str]:
        names = (name for name in self.files if name.lower().endswith(".onnx"))
        return [name for name in names if not is_hidden(name)]


def read_folder(path: PathLike) -> Folder:
    """List a folder that holds models. Links are followed, as a Hugging Face cache needs."""
    if is_address(path):
        return _fetch_folder(path)
    root = existing(path, "folder").absolute()
    try:
        entries = {entry.relative_to(root).as_posix(): why for entry, why in _walk(root, ())}
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename}: {reason(error)}.") from error
    files = tuple(name for name, why in entries.items() if not why)
    folder = Folder(root, files, {name: why for name, why in entries.items() if why})
    for name in files:
        if not (root / name).is_file():
            raise MissingFileError(
                f"{root / name} is a broken link, or not a regular file. Restore or remove it."
            )
    if not folder.models:
        remedy = "Check the path."
        if "config.json" in files:
            remedy = (
                "Export a checkpoint with `optimum-cli export onnx`, or give its hf:// address."
            )
        raise ModelError(f"The folder {os.fspath(path)} has no .onnx file. {remedy}")
    current_guard().reads(*(root / name for name in files))
    return folder


def _fetch_folder(address: str) -> Folder:
    fetched = fetch(address)
    skipped = {name: NOT_FETCHED for name in fetched.others if not is_hidden(name)}
    skipped |= {name: variant_of(model) for name, model in fetched.variants.items()}
    current_guard().reads(*(fetched.folder / name for name in fetched.files))
    return Folder(fetched.folder, fetched.files, skipped)


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[tuple[Path, str]]:
    """Each file with "", and each entry that is skipped with the reason."""
    if any(parent.is_relative_to(folder.resolve()) for parent in above):
        raise ModelError(f"{folder} links to a folder that holds it. Remove the link.")
    for entry in sorted(folder.iterdir()):
        if is_system_litter(entry.name):
            continue
        if is_hidden(entry.name) and not entry.is_file():
            yield entry, HIDDEN
        elif not entry.is_dir():
            yield entry, ""
        elif is_recording(entry):
            yield entry, RECORDING
        elif (entry / "pyvenv.cfg").is_file():
            yield entry, "a Python environment"
        else:
            yield from _walk(entry, (*above, folder.resolve()))


def lies_in(name: str, entries: Iterable[str]) -> bool:
    """Whether a path within the folder is one of these, or lies below one."""
    return any(name == entry or name.startswith(f"{entry}/") for entry in entries)
