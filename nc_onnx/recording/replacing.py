"""Give a recorder a take to write into, and put that in the place of an earlier recording."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from nc_onnx.errors import OutputError
from nc_onnx.files import expanded, is_system_litter, output_errors, reason
from nc_onnx.recording.manifest import (
    MANIFEST,
    NO_CALLS,
    count_calls,
    folder_of_calls,
    manifest_bytes,
    own_files,
    process_folders,
    read_notes,
    recorded_files,
    take_folders,
)
from nc_onnx.recording.tap.store import IN_PROGRESS, PRIVATE_FOLDER, open_private

_LOCK = "recording.lock"
_DRAFT = "recording.json.new"

if sys.platform == "win32":
    import msvcrt

    def _set_lock(descriptor: int, is_held: bool) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if is_held else msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _set_lock(descriptor: int, is_held: bool) -> None:
        fcntl.flock(descriptor, (fcntl.LOCK_EX | fcntl.LOCK_NB) if is_held else fcntl.LOCK_UN)


@dataclass
class Take:
    """One attempt to record."""

    folder: Path
    #: Whether the program ended well. The caller sets it.
    is_complete: bool = False
    #: Once the take is over, what the user should be warned of.
    problems: list[str] = field(default_factory=list)


@contextlib.contextmanager
def new_take(folder: str | os.PathLike[str]) -> Iterator[Take]:
    """Open a take for the block to record into, and afterwards make it the folder's recording.

    The folder itself is never moved, so it may be the working directory or a mount point.

    Args:
        folder: A new or empty folder, or an earlier recording.

    Raises:
        OutputError: If the folder is neither, is unwritable, or another recorder is using it.
    """
    recording = expanded(folder).absolute()
    take = Take(recording / f"take-{secrets.token_hex(8)}")
    owner = os.getpid()
    with contextlib.ExitStack() as stack:
        with output_errors(folder):
            recording.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
            _check_replaceable(recording)
            stack.enter_context(_sole_recorder(recording))
            _begin(recording, take.folder)
        try:
            yield take
        finally:
            if os.getpid() == owner:  # A forked child may leave the block too.
                try:
                    _finish(recording, take)
                except OSError as error:
                    take.problems.append(f"The recording could not be finished: {reason(error)}.")


def _check_replaceable(recording: Path) -> None:
    """Refuse a folder that is the user's own. An earlier recording may hold files of theirs."""
    ours = {folder.name for folder in take_folders(recording) + process_folders(recording)}
    is_recording = folder_of_calls(recording) is not None
    if os.path.lexists(recording / MANIFEST) and not is_recording:
        raise OutputError(
            f"{recording} has a {MANIFEST} that this release of nc-onnx did not write, so it is no "
            "recording to replace. Name a new folder."
        )
    others = set(os.listdir(recording)) - ours - {MANIFEST, _LOCK}
    if not (is_recording and ours) and not all(map(is_system_litter, others)):
        raise OutputError(f"{recording} has other files, and is no recording. Name a new folder.")


@contextlib.contextmanager
def _sole_recorder(recording: Path) -> Iterator[None]:
    """Hold the folder's lock. The system releases it if the recorder is killed."""
    owner = os.getpid()
    with open_private(str(recording / _LOCK), "ab") as lock:
        try:
            _set_lock(lock.fileno(), True)
        except OSError as error:
            # Any other error means that the file system has no locks.
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise OutputError(
                    f"Another program is being recorded into {recording}. Wait until it ends, or "
                    "name another folder."
                ) from None
        try:
            yield
        finally:
            # Closing the file is not enough while a forked child has it open.
            if os.getpid() == owner:
                with contextlib.suppress(OSError):
                    _set_lock(lock.fileno(), False)


def _begin(recording: Path, take: Path) -> None:
    take.mkdir(PRIVATE_FOLDER)
    try:
        _write(take / MANIFEST, manifest_bytes())
        _write(take / IN_PROGRESS, b"")
        # With nothing to lose, the take counts from the start, so a kill leaves it usable.
        if not _earlier_calls(recording, take):
            _switch_to(recording, take)
    except OSError:
        _remove_take(take)
        raise


def _finish(recording: Path, take: Take) -> None:
    """Stop every recorded process, and decide between the take and the earlier recording."""
    marker = take.folder / IN_PROGRESS
    could_write = marker.exists()
    marker.unlink(missing_ok=True)
    take.problems += read_notes(take.folder)
    if not could_write and not take.problems:
        take.problems.append("The recording ended early: it could not be written. Free some space.")

    calls = count_calls(take.folder)
    earlier_calls = _earlier_calls(recording, take.folder)
    was_cut_short = not (take.is_complete and could_write)
    if not calls:
        cause = "" if take.problems else f" {NO_CALLS}"
        outcome = " The earlier recording is kept." if earlier_calls else ""
        take.problems.append(f"No call was recorded.{cause}{outcome}")
        if earlier_calls:
            _remove_take(take.folder)
    elif was_cut_short and calls < earlier_calls:
        take.problems.append(
            f"The recording was cut short after {calls:,} call(s), so the earlier one of "
            f"{earlier_calls:,} is kept. To use the new calls, give {take.folder} as data."
        )
    elif folder_of_calls(recording) != take.folder:
        try:
            _check_replaceable(recording)  # The program may have written here meanwhile.
            _flush(take.folder)
            _switch_to(recording, take.folder)
        except OSError as error:
            take.problems.append(
                f"The earlier recording could not be replaced ({reason(error)}). To use the new "
                f"calls, give {take.folder} as data."
            )
    if folder_of_calls(recording) == take.folder:
        _remove_all_but(recording, take.folder)


def _earlier_calls(recording: Path, take: Path) -> int:
    earlier = folder_of_calls(recording)
    return 0 if earlier is None or earlier == take else count_calls(earlier)


def _write(path: Path, content: bytes) -> None:
    with open_private(str(path), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _flush(take: Path) -> None:
    """Put a take on disk, so that a power cut cannot take both it and the earlier recording."""
    for path in recorded_files(take):
        with open(path, "rb+") as file:
            os.fsync(file.fileno())


def _switch_to(recording: Path, take: Path) -> None:
    """Make `take` the one that counts, in one step."""
    _write(take / _DRAFT, manifest_bytes(take.name))
    os.replace(take / _DRAFT, recording / MANIFEST)


def _remove_all_but(recording: Path, take: Path) -> None:
    _remove_processes(recording)  # those of version 1
    for other in take_folders(recording):
        if other != take:
            _remove_take(other)


def _remove_take(take: Path) -> None:
    if not take.is_symlink():
        _remove_processes(take)
        _remove(take, [take / IN_PROGRESS, take / _DRAFT, take / MANIFEST])


def _remove_processes(take: Path) -> None:
    for process in process_folders(take):
        if not process.is_symlink():
            _remove(process, own_files(process))


def _remove(folder: Path, files: list[Path]) -> None:
    """Remove our files, and then their folder unless the user has put something in it."""
    # What cannot be removed now is no part of the recording, and the next recorder tries again.
    with contextlib.suppress(OSError):
        for file in files:
            file.unlink(missing_ok=True)
        remaining = os.listdir(folder)
        if all(map(is_system_litter, remaining)):
            for name in remaining:
                (folder / name).unlink()
            folder.rmdir()
