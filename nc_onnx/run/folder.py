"""Read a folder's files, and write a folder that appears whole or not at all."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import secrets
import shutil
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

from nc_onnx.errors import MissingFileError, ModelError, OutputError
from nc_onnx.files import (
    cleaning_up,
    current_guard,
    draft_file,
    existing,
    expanded,
    locked,
    output_errors,
    reason,
)
from nc_onnx.run.result import PathLike

# What git and huggingface_hub know of the float files is not true of the new ones.
_BOOKKEEPING = (".git", ".cache")
_CAN_EXCHANGE = sys.platform == "linux"
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def is_folder(model: Any) -> TypeGuard[PathLike]:
    return isinstance(model, str | os.PathLike) and os.path.isdir(os.path.expanduser(model))


@dataclass(frozen=True)
class Folder:
    path: Path
    #: Every file's path within the folder, with "/" between its parts.
    files: tuple[str, ...]

    @property
    def models(self) -> list[str]:
        """macOS leaves files named ._NAME beside the real ones."""
        names = (name for name in self.files if name.lower().endswith(".onnx"))
        return [name for name in names if not Path(name).name.startswith("._")]

    def data_files(self, model: str, read: Collection[str]) -> list[str]:
        """Those that hold a model's external data, if loading it `read` these real paths."""
        beside = (name for name in self.files if Path(name).is_relative_to(Path(model).parent))
        found = (name for name in beside if os.path.realpath(self.path / name) in read)
        return [name for name in found if name not in self.models]


def read_folder(path: PathLike) -> Folder:
    """Links are followed, as a Hugging Face cache needs."""
    root = existing(path, "folder").absolute()
    try:
        folder = Folder(root, tuple(file.relative_to(root).as_posix() for file in _walk(root, ())))
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename}: {reason(error)}.") from error
    for name in folder.files:
        if not (root / name).is_file():
            raise MissingFileError(
                f"{root / name} is a broken link, or not a regular file. Restore or remove it."
            )
    if not folder.models:
        raise ModelError(f"The folder {os.fspath(path)} has no .onnx file. Check the path.")
    current_guard().reads(*(root / name for name in folder.files))
    return folder


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if any(parent.is_relative_to(folder.resolve()) for parent in above):
        raise ModelError(f"{folder} links to a folder that holds it. Remove the link.")
    for entry in sorted(folder.iterdir()):
        if entry.name not in _BOOKKEEPING:
            yield from _walk(entry, (*above, folder.resolve())) if entry.is_dir() else [entry]


def check_output(output: PathLike, source: Folder) -> Path:
    """The output's real path. It may be new, or hold only files that will be written again."""
    with output_errors(output):
        target = Path(os.path.realpath(expanded(output)))
        origin = source.path.resolve()
        if target.is_relative_to(origin) or origin.is_relative_to(target):
            raise OutputError(
                f"The output {os.fspath(output)} overlaps the input folder. Name one beside it."
            )
        if target.exists() and not target.is_dir():
            raise OutputError(f"The output {os.fspath(output)} is a file. Name a folder.")
        for file in target.rglob("*"):
            name = file.relative_to(target).as_posix()
            is_ours = re.sub(r"\.[0-9a-f]{16}\.data$", "", name) in source.files
            if not is_ours and (file.is_symlink() or not file.is_dir()):
                raise OutputError(
                    f"The output folder {os.fspath(output)} holds {name}, which the input does "
                    "not, and which would be lost. Move it, or name a new folder."
                )
        with draft_file(next(parent for parent in target.parents if parent.exists())):
            pass
    return target


@contextlib.contextmanager
def draft_folder(output: PathLike, source: Folder) -> Iterator[Path]:
    """An empty hidden folder, which takes the output's place if the block ends well."""
    target = check_output(output, source)
    current_guard().will_write("model", *(target / name for name in source.files))
    draft = target.with_name(f".nc-onnx-{secrets.token_hex(8)}.tmp")
    with cleaning_up():
        try:
            with output_errors(output):
                draft.mkdir(parents=True)
            yield draft
            with output_errors(output), locked(target.parent):
                if check_output(output, source).exists():  # it may have been added to meanwhile
                    shutil.copymode(target, draft)
                    _exchange(draft, target)
                else:
                    draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _exchange(draft: Path, target: Path) -> None:
    """In one step where the system can. Elsewhere the earlier output steps aside for a moment."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if _CAN_EXCHANGE else None
    if swap and not swap(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE):
        return
    aside = target.with_name(f"{target.name}.{secrets.token_hex(4)}.earlier")
    try:
        target.rename(aside)
        draft.rename(target)
    finally:
        if aside.exists():
            aside.rename(draft if target.exists() else target)


def copy_files(source: Folder, names: Collection[str], into: Path) -> None:
    for name in names:
        try:
            (into / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source.path / name, into / name)
            if os.access(source.path / name, os.X_OK):
                shutil.copymode(source.path / name, into / name)
        except OSError as error:
            raise OutputError(f"Cannot copy {source.path / name}: {reason(error)}.") from error
