"""The layout of a recording's folder, and which of the files in it are ours.

Each attempt to record, a take, has a folder of its own, and the manifest names the take that
counts. One rename of the manifest therefore replaces a whole recording. In version 1, and inside a
take, the folders of the processes lie beside the manifest.
"""

from __future__ import annotations

import json
import re
from pathlib import Path

from nc_onnx.recording.tap.store import NOTES

MANIFEST = "recording.json"
FORMAT_VERSION = 2
TAKE_NAME = re.compile(r"take-[0-9a-f]{16}")
NO_CALLS = (
    "No session of onnxruntime's Python package was seen to run. A program in another language, a "
    "library with a runtime of its own, a process that was started before the recording, and "
    "Python before 3.9 or with -E, -I or -S cannot be recorded."
)

_PROCESS_NAME = re.compile(r"process-\d{10,}-\d+")
_DATA_NAME = re.compile(r"\d+\.jsonl|[0-9a-f]{32}\.bin|[0-9a-f]{32,40}\.json")


def manifest_bytes(take: str | None = None) -> bytes:
    """The content of a manifest that names `take`, or of one that lies inside a take."""
    manifest = {"version": FORMAT_VERSION} | ({"take": take} if take else {})
    return json.dumps(manifest).encode() + b"\n"


def folder_of_calls(recording: Path) -> Path | None:
    """The folder that holds the recording's processes. None unless the manifest is one of ours."""
    try:
        with open(recording / MANIFEST, "rb") as file:
            manifest = json.loads(file.read(1024))  # A user's file of this name may be huge.
    except (OSError, ValueError, RecursionError):
        return None
    if manifest in ({"version": 1}, {"version": FORMAT_VERSION}):
        return recording
    take = str(manifest.get("take")) if isinstance(manifest, dict) else ""
    if TAKE_NAME.fullmatch(take) and manifest == {"version": FORMAT_VERSION, "take": take}:
        return recording / take
    return None


def take_folders(recording: Path) -> list[Path]:
    """The take that counts, and any that a killed or interrupted recorder left."""
    return _folders(recording, TAKE_NAME)


def process_folders(take: Path) -> list[Path]:
    """The folder of each recorded process, the earliest first."""
    return _folders(take, _PROCESS_NAME)


def _folders(parent: Path, name: re.Pattern[str]) -> list[Path]:
    return sorted(path for path in parent.glob("*") if name.fullmatch(path.name) and path.is_dir())


def own_files(process: Path) -> list[Path]:
    """The files that the recorder wrote in a process's folder, without any that were added."""

    def is_own(file: Path) -> bool:
        if file.name == NOTES:  # A user's notes may well have this name too.
            return b" left out (" in file.read_bytes() or not file.stat().st_size
        return bool(_DATA_NAME.fullmatch(file.name))

    return sorted(file for file in process.iterdir() if file.is_file() and is_own(file))


def recorded_files(take: Path, pattern: str = "*") -> list[Path]:
    """The recorder's files of all processes, whose names match a glob pattern."""
    files = (file for process in process_folders(take) for file in own_files(process))
    return [file for file in files if file.match(pattern)]


def whole_lines(file: Path) -> list[bytes]:
    """A file's lines, without a last one that a kill or a full disk left unfinished."""
    return file.read_bytes().split(b"\n")[:-1]


def count_calls(take: Path) -> int:
    """The number of calls that were written whole."""
    return sum(len(whole_lines(file)) for file in recorded_files(take, "*.jsonl"))


def read_notes(take: Path) -> list[str]:
    """What the recorder had to leave out, with each note once."""
    lines = (line for file in recorded_files(take, NOTES) for line in whole_lines(file))
    return [line.decode(errors="replace").strip() for line in dict.fromkeys(lines)]
