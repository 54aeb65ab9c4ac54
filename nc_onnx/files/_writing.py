"""Writing outputs so that a failure never damages an earlier file."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from nc_onnx.errors import NcOnnxError, OutputError
from nc_onnx.files._signals import cleaning_up

PathLike = str | os.PathLike[str]
_LOCK_FILE = ".nc-onnx.lock"
# A Path keeps only one of the two slashes. A single letter is a drive.
_URL = re.compile(r"[a-z][a-z0-9+]+:[/\\]")


def expanded(path: PathLike) -> Path:
    """`path` with a leading ~ as the home folder."""
    return Path(os.path.expanduser(path))


def real_path(path: PathLike) -> Path:
    """The absolute path that `path` leads to, through any links. It need not exist."""
    return Path(os.path.realpath(expanded(path)))


def is_url(path: PathLike) -> bool:
    """Return whether `path` starts like "hf://" or "s3://", and so means no place on this disk."""
    return _URL.match(os.fspath(path)) is not None


def check_writable(path: PathLike) -> None:
    """Raise OutputError now if `path` could not be written later. Creates nothing."""
    with output_errors(path):
        if os.path.basename(path) in ("", ".", ".."):
            raise OutputError(f"The output {os.fspath(path)!r} has no file name. Give it one.")
        target = real_path(path)
        with contextlib.suppress(FileNotFoundError):
            mode = os.stat(expanded(path)).st_mode
            if not stat.S_ISREG(mode):
                kind = "a folder" if stat.S_ISDIR(mode) else "not a regular file"
                raise OutputError(f"The output {os.fspath(path)} is {kind}. Name a file.")
            if not os.access(target, os.W_OK):
                raise OutputError(f"The output {os.fspath(path)} is read-only. Name another.")
        folder = next(parent for parent in target.parents if parent.exists())
        # Not tempfile, which on Windows takes a denial for a name in use, and tries the next.
        with draft_file(folder):
            pass


def atomic_write(path: PathLike, content: bytes | str) -> None:
    """Replace `path` with `content` (text as UTF-8), entirely or not at all."""
    check_writable(path)
    target = real_path(path)
    with output_errors(path), draft_file(target.parent) as draft:
        draft.write(content.encode() if isinstance(content, str) else content)
        publish(draft, target)


@contextlib.contextmanager
def draft_file(folder: Path) -> Iterator[BinaryIO]:
    """A new hidden file in `folder`, removed on exit unless it was published."""
    folder.mkdir(parents=True, exist_ok=True)
    # Not tempfile: its files are private, and outputs should follow the umask.
    path = folder / f".nc-onnx-{secrets.token_hex(8)}.tmp"
    with cleaning_up():
        try:
            with open(path, "xb") as draft:
                yield draft
        finally:
            path.unlink(missing_ok=True)


def make_private_folder(path: Path) -> None:
    """Make a folder that only its owner can open, unless it exists."""
    with output_errors(path):
        path.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)


def limit_mode(draft: BinaryIO, target: Path, source: str) -> None:
    """Give a draft the mode of the `target` that it will replace, or go beside.

    If there is none yet, nobody may read the draft who may not read the file `source`.
    """
    with contextlib.suppress(OSError):  # There may be no source, or no modes on this file system.
        if target.exists():
            shutil.copymode(target, draft.name)
        else:
            allowed = os.stat(source).st_mode | stat.S_IRWXU
            os.chmod(draft.name, stat.S_IMODE(os.stat(draft.name).st_mode & allowed))


def publish(draft: BinaryIO, target: Path) -> None:
    """Put a finished draft on disk and rename it to `target` in one step."""
    draft.flush()
    os.fsync(draft.fileno())
    draft.close()
    with contextlib.suppress(OSError):
        shutil.copymode(target, draft.name)
    os.replace(draft.name, target)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Take turns with other threads and processes that write to `folder`.

    A file system without locks is no reason to lose a result, so the block then runs without one.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                import filelock

                # Windows locks only files. There, the library removes this one on release.
                stack.enter_context(filelock.FileLock(folder / _LOCK_FILE))
            else:
                import fcntl

                # Locking the folder itself leaves no file in it, as the library would here.
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def output_errors(path: PathLike) -> Iterator[None]:
    """Turn the system's errors into an OutputError that names `path`."""
    if "\0" in os.fspath(path):
        raise OutputError(f"The output {os.fspath(path)!r} holds a null character. Remove it.")
    if is_url(path):
        raise OutputError(
            f"The output {os.fspath(path)} is a URL, and nothing is uploaded. Name a local path, "
            "and upload the result yourself."
        )
    try:
        yield
    except NcOnnxError:
        raise
    except OSError as error:
        raise OutputError(
            f"Cannot write {os.fspath(path)}: {reason(error)}. "
            "Choose a writable folder with enough free space."
        ) from error


@contextlib.contextmanager
def temporary_errors() -> Iterator[None]:
    """Likewise for temporary files."""
    with output_errors("temporary files (TMPDIR sets their folder)"):
        folder = tempfile.gettempdir()  # It fails if no folder has room.
    with output_errors(f"to the temporary folder {folder} (TMPDIR sets it)"):
        yield


def reason(error: BaseException) -> str:
    """The cause of an error, without its number, path or final full stop."""
    return str(getattr(error, "strerror", None) or error).strip().rstrip(".")
