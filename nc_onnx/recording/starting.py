"""Begin and end a recording: of a block in this process, or of a command."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import shutil
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

from nc_onnx.errors import ConfigError, NcOnnxWarning, OutputError, check_positive
from nc_onnx.files import atomic_write, output_errors
from nc_onnx.recording.manifest import FORMAT_VERSION, MANIFEST, NO_CALLS, process_folders
from nc_onnx.recording.tap.patches import Tap
from nc_onnx.recording.tap.recorder import NOTES, Recorder

MAX_CALLS = 2048
MAX_BYTES = 250_000_000
_one_at_a_time = threading.Lock()


@contextlib.contextmanager
def record(
    folder: str | os.PathLike[str], *, max_calls: int = MAX_CALLS, max_bytes: int = MAX_BYTES
) -> Iterator[None]:
    """Note what this process passes to onnxruntime's sessions, for use as `data=folder`.

    Args:
        folder: A new or empty folder, or an earlier recording, which is replaced.
        max_calls, max_bytes: Beyond either, an even sample of the calls is kept.
    """
    sessions = importlib.import_module("onnxruntime.capi.onnxruntime_inference_collection")
    if not _one_at_a_time.acquire(blocking=False):
        raise ConfigError("This process is being recorded already. End that recording first.")
    try:
        with recording_into(folder, max_calls, max_bytes) as (path, problems):
            tap = Tap(sessions, Recorder(str(path), max_calls, max_bytes))
            try:
                yield
            finally:
                tap.remove()
    finally:
        _one_at_a_time.release()
    for problem in problems:
        warnings.warn(problem, NcOnnxWarning, stacklevel=3)


def environment(folder: Path, max_calls: int, max_bytes: int) -> dict[str, str]:
    """This process's environment, with what makes every Python that starts in it record."""
    paths = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "NC_ONNX_RECORD": f"{max_calls} {max_bytes} {folder}",
    }


@contextlib.contextmanager
def recording_into(
    folder: str | os.PathLike[str], max_calls: int, max_bytes: int
) -> Iterator[tuple[Path, list[str]]]:
    """The folder, and a list that afterwards says what went wrong.

    An earlier recording goes only once the new one has a call.
    """
    check_positive("max_calls", max_calls)
    check_positive("max_bytes", max_bytes)
    path = Path(folder).expanduser().absolute()
    problems = list[str]()
    with output_errors(folder):
        if path.exists() and not (path / MANIFEST).is_file() and any(path.iterdir()):
            raise OutputError(f"{folder} has other files, and is no recording. Name a new folder.")
        atomic_write(path / MANIFEST, json.dumps({"version": FORMAT_VERSION}) + "\n")
        earlier = process_folders(path)
    try:
        yield path, problems
    finally:
        with contextlib.suppress(OSError):  # the program may have removed the folder
            fresh = [process for process in process_folders(path) if process not in earlier]
            notes = (file for process in fresh for file in process.glob(NOTES))
            lines = (line for file in notes for line in file.read_text("utf-8").splitlines())
            problems.extend(dict.fromkeys(lines))
            if any(file for process in fresh for file in process.glob("*.jsonl")):
                for process in earlier:
                    shutil.rmtree(process)
            else:
                kept = " The earlier recording is kept." * bool(earlier)
                cause = "" if problems else f" {NO_CALLS}"
                problems.append(f"No call was recorded.{cause}{kept}")
