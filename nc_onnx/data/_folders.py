"""Finds the samples in a folder, and says what else it holds."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from nc_onnx.files import current_guard

_LISTED = 3


class Kind(Enum):
    """What a file holds: its noun, and its names. A folder is read as the first that it has."""

    ARRAYS = "array file", r".*\.(npy|npz)"
    TENSORS = "input_N.pb file", r"input_\d+\.pb"
    IMAGES = "image", r".*\.(jpe?g|jpe|jfif|pjpeg|a?png|avif|webp|bmp|gif|tiff?|p[pgbnf]m|jp2|tga)"
    TABLES = "table", r".*\.(csv|tsv)"
    RECORDS = "JSON Lines file", r".*\.(jsonl|ndjson)"

    @classmethod
    def of(cls, file: Path) -> Kind | None:
        return next((kind for kind in cls if re.fullmatch(kind.value[1], file.name, re.I)), None)


@dataclass(frozen=True)
class Listing:
    """The files by kind. Under None are the others, and the subfolders that cannot be read."""

    path: Path
    files: dict[Kind | None, list[Path]]

    def notice(self, read: Kind) -> str | None:
        """What is read and what is left, if anything is left."""
        left = [file for kind in (*Kind, None) if kind is not read for file in self.of(kind)]
        if read is Kind.TENSORS:  # onnx's test data comes with its model and its outputs.
            left = [
                file for file in left if not re.fullmatch(r"output_\d+\.pb|.*\.onnx", file.name)
            ]
        if not left:
            return None
        names = ", ".join(file.name for file in left[:_LISTED]) + ", ..." * (len(left) > _LISTED)
        found = _counted(self.of(read), read.value[0])
        other = _counted(left, "other file")
        return f"The folder {self.path.resolve().name!r} has {found}, {other} skipped ({names})."

    def of(self, kind: Kind | None) -> list[Path]:
        return self.files.get(kind, [])

    @property
    def samples(self) -> list[Path]:
        return [file for kind in Kind for file in self.of(kind)]


def _counted(files: list[Path], noun: str) -> str:
    return f"{len(files):,} {noun}{'s' * (len(files) != 1)}"


def list_files(path: Path) -> Listing:
    """A file, or the visible files below a folder with the numbers in their names in order."""
    found = [] if path.is_dir() else [path]
    unreadable = list[OSError]()
    seen = {os.path.realpath(path)}
    for parent, children, names in os.walk(path, onerror=unreadable.append, followlinks=True):
        found += [Path(parent, name) for name in names if not name.startswith(".")]
        visible = sorted(name for name in children if not name.startswith((".", "__MACOSX")))
        children.clear()
        for name in visible:
            # A folder is read once, and a link to one above would bring in all of its neighbours.
            real = os.path.realpath(Path(parent, name))
            if real not in seen and not path.resolve().is_relative_to(real):
                seen.add(real)
                children.append(name)
    files: dict[Kind | None, list[Path]] = {}
    for file in sorted(found, key=lambda p: (re.sub(r"\d+", lambda m: m[0].zfill(20), str(p)), p)):
        files.setdefault(Kind.of(file), []).append(file)
    if path.is_dir():
        files.setdefault(None, []).extend(Path(error.filename) for error in unreadable)
    listing = Listing(path, files)
    current_guard().reads(*listing.samples)
    return listing
