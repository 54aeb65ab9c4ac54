"""Reading text and writing outputs so that a failure never damages an earlier file."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from nc_onnx.errors import DataError, MissingFileError, NcOnnxError, OutputError


def existing(path: str | os.PathLike[str], what: str = "file") -> Path:
    """The path of an input, which must be there."""
    found = Path(path).expanduser()
    if not os.fspath(path) or not os.path.exists(found):
        raise MissingFileError(f"The {what} {os.fspath(path)!r} does not exist. Check the path.")
    return found


def read_text(path: str | os.PathLike[str]) -> str:
    """A UTF-8 file's text, without its BOM and with "\\n" line ends."""
    file = existing(path)
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(
            f"{os.fspath(path)} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from None
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read {os.fspath(path)}: {reason(error)}.") from error


def parse_json(text: str) -> Any:
    """JSON that a person wrote. Two values for a key are a ValueError: `json` keeps the last."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if key in table and table[key] != value:
                raise ValueError(f"the key {key!r} is given two values")
            table[key] = value
        return table

    return json.loads(text, object_pairs_hook=unique)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise OutputError now if `path` could not be written later. Creates nothing."""
    with output_errors(path):
        if os.path.basename(path) in ("", ".", ".."):
            raise OutputError(f"The output {os.fspath(path)!r} has no file name. Give it one.")
        with contextlib.suppress(FileNotFoundError):
            mode = os.stat(path).st_mode
            if not stat.S_ISREG(mode):
                kind = "a folder" if stat.S_ISDIR(mode) else "not a regular file"
                raise OutputError(f"The output {os.fspath(path)} is {kind}. Name a file.")
            if not os.access(path, os.W_OK):
                raise OutputError(f"The output {os.fspath(path)} is read-only. Name another.")
        folder = next(parent for parent in Path(os.path.realpath(path)).parents if parent.exists())
        tempfile.TemporaryFile(dir=folder).close()


def atomic_write(path: str | os.PathLike[str], content: bytes | str) -> None:
    """Replace `path` with `content` (text as UTF-8), entirely or not at all."""
    check_writable(path)
    target = Path(os.path.realpath(path))
    with output_errors(path), draft_file(target.parent) as draft:
        draft.write(content.encode() if isinstance(content, str) else content)
        publish(draft, target)


@contextlib.contextmanager
def draft_file(folder: Path) -> Iterator[BinaryIO]:
    """A new hidden file in `folder`, removed on exit unless it was published."""
    folder.mkdir(parents=True, exist_ok=True)
    # Not tempfile: its files are private, and outputs should follow the umask.
    path = folder / f".nc-onnx-{secrets.token_hex(8)}.tmp"
    try:
        with open(path, "xb") as draft:
            yield draft
    finally:
        path.unlink(missing_ok=True)


def publish(draft: BinaryIO, target: Path) -> None:
    """Put a finished draft on disk and rename it to `target` in one step."""
    draft.flush()
    os.fsync(draft.fileno())
    draft.close()
    with contextlib.suppress(OSError):
        shutil.copymode(target, draft.name)
    os.replace(draft.name, target)


@contextlib.contextmanager
def output_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn the system's errors into an OutputError that names `path`."""
    if "\0" in os.fspath(path):
        raise OutputError(f"The output {os.fspath(path)!r} holds a null character. Remove it.")
    try:
        yield
    except NcOnnxError:
        raise
    except OSError as error:
        raise OutputError(
            f"Cannot write {os.fspath(path)}: {reason(error)}. "
            "Choose a writable folder with enough free space."
        ) from error


def temporary_errors() -> contextlib.AbstractContextManager[None]:
    return output_errors(f"to the temporary folder {tempfile.gettempdir()} (TMPDIR sets it)")


def reason(error: BaseException) -> str:
    """The cause of an error, without its number, path or final full stop."""
    return str(getattr(error, "strerror", None) or error).strip().rstrip(".")


def upgraded(
    document: Any,
    noun: str,
    error: type[NcOnnxError],
    migrations: Sequence[Callable[[dict[str, Any]], dict[str, Any]]] = (),
) -> dict[str, Any]:
    """A stored document in the newest format, without its version.

    `migrations[n]` takes a document from version n + 1 to the next.
    """
    version = document.get("version") if isinstance(document, Mapping) else None
    known = [str(number + 1) for number in range(len(migrations) + 1)]
    if (spelling := str(version).removesuffix(".0")) not in known:
        raise error(
            f"This is not {noun} of format version {' or '.join(known)}: it has "
            + ("no version." if version is None else f"version {version!r}. Upgrade nc-onnx.")
        )
    content = {key: value for key, value in document.items() if key != "version"}
    for migrate in migrations[known.index(spelling) :]:
        content = migrate(content)
    return content
