"""Write an output folder so that it appears whole, and no file of the user's is lost."""

from __future__ import annotations

import contextlib
import ctypes
import filecmp
import os
import re
import secrets
import shutil
import stat
import sys
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from nc_onnx.errors import NcOnnxError, OutputError
from nc_onnx.files import (
    Guard,
    cleaning_up,
    current_guard,
    draft_file,
    is_system_litter,
    locked,
    output_errors,
    real_path,
    reason,
    resuming,
)
from nc_onnx.graph.loading import load_model
from nc_onnx.run.data_files import chunks_of
from nc_onnx.run.folder import RECORDING, Folder, PathLike, is_hidden, lies_in
from nc_onnx.run.layout import SAMPLES, Layout
from nc_onnx.run.transformers_js import alias_of
from nc_onnx.run.variants import is_float32

# Linux can swap two folders in one step, with renameat2 and these two constants.
_CAN_EXCHANGE = sys.platform == "linux"
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
# What follows a model's name in the names that we give to its data.
_DATA_ENDING = re.compile(r"(\.[0-9a-f]{16}\.data|_data(_\d+)?)$")


def check_output(output: PathLike, layout: Layout) -> Path:
    """Refuse an output folder that cannot be written safely. Returns its real path.

    It may be new, empty, or an earlier output. Whatever else an earlier output holds is kept.
    """
    with output_errors(output):
        target = real_path(output)
        origin = layout.folder.path.resolve()
        if target.is_relative_to(origin) or origin.is_relative_to(target):
            raise OutputError(
                f"The output {os.fspath(output)} overlaps the input folder. Name one beside it."
            )
        if target.exists() and not target.is_dir():
            raise OutputError(f"The output {os.fspath(output)} is a file. Name a folder.")
        for name in _in_the_way(target, layout):
            raise OutputError(
                f"The output folder {os.fspath(output)} holds {name}, which is no part of an "
                "earlier result. Move it, or name a new folder."
            )
        with draft_file(next(place for place in (target, *target.parents) if place.exists())):
            pass
    # A read-only copy of a read-only input is replaced by renaming, which its mode allows.
    files = (target / name for name in layout.shipped)
    writable = (file for file in files if not file.exists() or os.access(file, os.W_OK))
    current_guard().will_write("model", *writable)
    return target


def _entries(folder: Path) -> Iterator[str]:
    """The files and links in a folder and below it. A hidden subfolder counts as one entry."""
    for entry in sorted(folder.iterdir()) if folder.is_dir() else ():
        is_opaque = entry.is_symlink() or is_hidden(entry.name) or is_system_litter(entry.name)
        if entry.is_dir() and not is_opaque:
            yield from (f"{entry.name}/{name}" for name in _entries(entry))
        else:
            yield entry.name


def _is_copy(target: Path, name: str, source: Folder) -> bool:
    """Whether the input has the same file, so that nothing is lost with this one."""
    files = target / name, source.path / name
    return all(file.is_file() for file in files) and filecmp.cmp(*files, shallow=False)


def _is_float(file: Path) -> bool:
    """Whether a file is a model with float32 weights alone, and so no result of ours."""
    try:
        with resuming(Guard()):  # A look at it does not make it an input of this run.
            model = load_model(file, check_weights=False)
    except NcOnnxError:  # Nothing is lost with a damaged file.
        return False
    return is_float32(model)


def _is_alias(target: Path, name: str, layout: Layout) -> bool:
    """Whether a file of an earlier output is one of its models again, under the name for "q8"."""
    model = next((each for each in layout.folder.models if alias_of(each) == name), None)
    if model is None or name in layout.folder.models:
        return False
    # With external data, the two graphs differ in the names of their chunks.
    first, second = (chunks_of(target / each) or [target / each] for each in (model, name))
    return len(first) == len(second) and all(
        one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)
        for one, other in zip(first, second, strict=True)
    )


def _in_the_way(target: Path, layout: Layout) -> Iterator[str]:
    """The entries that writing the output would destroy, or would mix with the result."""
    present = list(_entries(target))
    models = layout.folder.models
    is_earlier_output = not all(_is_float(target / name) for name in models if name in present)
    folders = {str(above) for name in layout.shipped for above in PurePosixPath(name).parents}
    for name in present:
        path = target / name
        is_work = layout.work_dir is not None and path.is_relative_to(layout.work_dir)
        if is_hidden(name) or is_system_litter(path.name) or is_work:
            continue
        # A tuning run's work folder keeps its best model.
        is_trial = (path.parent.parent / "tuning.json").is_file()
        is_other_model = name.lower().endswith(".onnx") and name not in models and not is_trial
        if is_other_model and layout.js is not None and name in layout.js.aliases:
            is_other_model = not _is_copy(target, name, layout.folder)
        elif name in layout.left_out:  # The user has copied a variant there, and it stays.
            is_other_model = False
        is_other_model = is_other_model and not _is_alias(target, name, layout)
        if name in folders or is_other_model:
            yield name
        elif not is_earlier_output and not _is_copy(target, name, layout.folder):
            is_only_read = name not in layout.shipped and current_guard().is_input(path)
            if not is_only_read:
                yield name


def _is_outdated(target: Path, name: str, layout: Layout) -> bool:
    """Whether an entry of an earlier output must go, though the new one has none of its name."""
    if is_hidden(name) or current_guard().is_input(target / name):
        return False
    is_data = any(name in files for files in layout.data_files.values())
    owner = _DATA_ENDING.sub("", name)
    is_data |= owner in layout.folder.models or _is_alias(target, owner, layout)
    private = [entry for entry, why in layout.left_out.items() if why in (SAMPLES, RECORDING)]
    return is_data or (lies_in(name, private) and _is_copy(target, name, layout.folder))


@contextlib.contextmanager
def draft_folder(output: PathLike, layout: Layout) -> Iterator[Path]:
    """An empty hidden folder, whose content becomes the output if the block ends well."""
    target = check_output(output, layout)
    name = f".nc-onnx-{secrets.token_hex(8)}.tmp"
    beside = target.with_name(name)
    inside = target / name
    with cleaning_up():
        try:
            with output_errors(output):
                target.parent.mkdir(parents=True, exist_ok=True)
                with locked(target.parent):
                    # A mount point takes files by renaming only from within itself.
                    draft = inside if target.exists() else beside
                    draft.mkdir(mode=stat.S_IRWXU)
            yield draft
            with output_errors(output), locked(target.parent):
                check_output(output, layout)  # Something may have been put there meanwhile.
                _copy_folder_modes(draft, target, layout.folder)
                _publish(draft, beside, target, layout)
        finally:
            shutil.rmtree(inside, ignore_errors=True)
            shutil.rmtree(beside, ignore_errors=True)


def _copy_folder_modes(draft: Path, target: Path, source: Folder) -> None:
    """Give each folder the mode of the input's. An output that exists keeps its own."""
    for folder in (draft, *(entry for entry in draft.rglob("*") if entry.is_dir())):
        like = source.path / folder.relative_to(draft)
        like = target if folder == draft and target.exists() else like
        if like.is_dir():
            folder.chmod(stat.S_IMODE(like.stat().st_mode) | stat.S_IRWXU)


def _publish(draft: Path, beside: Path, target: Path, layout: Layout) -> None:
    """Put the draft's content in the output's place, in one step wherever that is possible."""
    if not target.exists():
        draft.rename(target)
        return
    new = {file.relative_to(draft).as_posix() for file in draft.rglob("*") if file.is_file()}
    others = [name for name in _entries(target) if name not in new and name != draft.name]
    outdated = [name for name in others if _is_outdated(target, name, layout)]
    # Swapping would take along the user's other files, and the directory that their shell is in.
    is_swappable = len(outdated) == len(others) and not Path.cwd().is_relative_to(target)
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if _CAN_EXCHANGE else None
    if is_swappable and swap is not None:
        with contextlib.suppress(OSError):  # It fails for a mount point, or a read-only parent.
            draft = draft.rename(beside)
            if not swap(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE):
                return
    _move_in(draft, target, sorted(new), outdated)


def _move_in(draft: Path, target: Path, new: list[str], outdated: list[str]) -> None:
    """Replace the output file by file. After a failure, every earlier file is put back."""
    aside = draft / f".earlier-{secrets.token_hex(8)}"
    aside.mkdir()
    # All of the earlier result goes first, so that old and new models are never there together.
    earlier = [target / name for name in (*new, *outdated) if os.path.lexists(target / name)]
    moves = [(file, aside / str(number)) for number, file in enumerate(earlier)]
    moves += [(draft / name, target / name) for name in new]
    started = []
    try:
        for origin, destination in moves:
            if not destination.parent.exists():
                destination.parent.mkdir(parents=True)
                shutil.copymode(origin.parent, destination.parent)
            started.append((origin, destination))
            origin.rename(destination)
    except BaseException:
        for origin, destination in reversed(started):
            if not os.path.lexists(origin):
                destination.rename(origin)
        raise


def copy_files(source: Folder, names: Collection[str], into: Path) -> None:
    """Copy these files of a folder, each with its mode."""
    for name in names:
        try:
            (into / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source.path / name, into / name)
        except OSError as error:
            raise OutputError(f"Cannot copy {source.path / name}: {reason(error)}.") from error
