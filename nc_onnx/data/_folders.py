"""Lists the files below a folder of samples, and says which of them are not read."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path

from nc_onnx.files import existing, is_system_litter

_LISTED = 3


@dataclass(frozen=True)
class Listing:
    """The files that a path stands for: the file itself, or those below the folder."""

    path: Path
    #: The files to read, with the numbers in their names in order.
    files: tuple[Path, ...]
    #: The other files, and the subfolders that cannot be listed.
    skipped: tuple[Path, ...] = ()

    def only(self, names: str) -> Listing:
        """Return the listing in which only the files that match the pattern `names` are read."""
        wanted = tuple(file for file in self.files if is_named(file, names))
        others = tuple(file for file in self.files if not is_named(file, names))
        return replace(self, files=wanted, skipped=others + self.skipped)

    def in_turns(self) -> Iterator[Path]:
        """Yield one file of each subfolder in turn, so that the first few cover all classes."""
        folders: dict[Path, list[Path]] = {}
        for file in self.files:
            folders.setdefault(file.parent, []).append(file)
        return filter(None, chain.from_iterable(zip_longest(*folders.values())))

    def notice(self, noun: str, companions: str = "") -> str | None:
        """Return a sentence on what is read and what is skipped, or None if nothing is skipped.

        Args:
            noun: What one of the files to read is called.
            companions: A pattern for the names of skipped files that are not worth a word.
        """
        skipped = [file for file in self.skipped if not is_named(file, companions)]
        if not skipped:
            return None
        names = first_names(skipped)
        found = _counted(len(self.files), noun)
        others = _counted(len(skipped), "other file")
        return f"The folder {self.path.resolve().name!r} has {found}, {others} skipped ({names})."


def first_names(files: Sequence[Path]) -> str:
    """Return the names of the first few `files`, for a message."""
    names = ", ".join(file.name for file in files[:_LISTED])
    return f"{names}, ..." if len(files) > _LISTED else names


def is_named(file: Path, names: str) -> bool:
    """Return whether the whole name of `file` matches the pattern `names`, in any letter case."""
    return re.fullmatch(names, file.name, re.IGNORECASE) is not None


def list_files(path: Path) -> Listing:
    """List the file `path`, or the visible files below that folder, linked subfolders included."""
    if not path.is_dir():
        return Listing(path, (path,))
    found: list[Path] = []
    errors: list[OSError] = []
    seen = {os.path.realpath(path)}
    for parent, children, names in os.walk(path, onerror=errors.append, followlinks=True):
        found += [Path(parent, name) for name in names if _is_visible(name)]
        visible = sorted(filter(_is_visible, children))
        children.clear()
        for name in visible:
            # A folder is read once, and a link to one above would bring in all of its neighbours.
            real = os.path.realpath(Path(parent, name))
            if real not in seen and not path.resolve().is_relative_to(real):
                seen.add(real)
                children.append(name)
    unreadable = tuple(Path(error.filename) for error in errors)
    return Listing(path, tuple(sorted(found, key=_numeric_order)), unreadable)


def list_named(paths: Iterable[str | os.PathLike[str]]) -> Listing:
    """List the files that the user named one by one, and those below any folders among them."""
    listings = [list_files(existing(path, "data path")) for path in paths]
    files = tuple(file for listing in listings for file in listing.files)
    skipped = tuple(folder for listing in listings for folder in listing.skipped)
    return Listing(listings[0].path.parent, files, skipped)


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX")) and not is_system_litter(name)


def _numeric_order(file: Path) -> tuple[str, Path]:
    """Return a sort key by which `9.npy` comes before `10.npy`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)), file


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
