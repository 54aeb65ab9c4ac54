"""Start and stop recording: of a block in this process, and of the processes that are started."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

from nc_onnx.errors import ConfigError, NcOnnxWarning, check_positive
from nc_onnx.recording.replacing import Take, new_take
from nc_onnx.recording.tap.patches import SessionPatches
from nc_onnx.recording.tap.recorder import Recorder

MAX_CALLS = 2048
MAX_BYTES = 250_000_000
# startup/sitecustomize.py reads this: a JSON list with the arguments of each Recorder.
_RECORDERS = "NC_ONNX_RECORD"
_one_at_a_time = threading.Lock()


@contextlib.contextmanager
def record(
    folder: str | os.PathLike[str], *, max_calls: int = MAX_CALLS, max_bytes: int = MAX_BYTES
) -> Iterator[None]:
    """Record the calls that a block makes to onnxruntime's sessions, for use as `data=folder`.

    All threads are recorded, and so are the Python processes that the block starts.

    Args:
        folder: A new or empty folder, or an earlier recording, which is replaced.
        max_calls: The most calls to keep of each process. Beyond it, an even sample is kept.
        max_bytes: The same limit in bytes.
    """
    check_limits(max_calls, max_bytes)
    sessions = importlib.import_module("onnxruntime.capi.onnxruntime_inference_collection")
    if not _one_at_a_time.acquire(blocking=False):
        raise ConfigError("This process is being recorded already. End that recording first.")
    take = None
    try:
        with new_take(folder) as take, _exported(recording_variables(take, max_calls, max_bytes)):
            patches = SessionPatches(sessions, Recorder(str(take.folder), max_calls, max_bytes))
            try:
                yield
                take.is_complete = True
            except SystemExit as ending:
                take.is_complete = not ending.code
                raise
            finally:
                patches.remove()
    finally:
        _one_at_a_time.release()
        for problem in take.problems if take else ():
            warnings.warn(problem, NcOnnxWarning, stacklevel=3)


def check_limits(max_calls: int, max_bytes: int) -> None:
    """Raise ConfigError unless both limits are positive whole numbers."""
    check_positive("max_calls", max_calls)
    check_positive("max_bytes", max_bytes)


def recording_variables(take: Take, max_calls: int, max_bytes: int) -> dict[str, str]:
    """The environment variables that make every Python that starts with them record into `take`."""
    paths = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
    # If this process is itself being recorded, that recording still sees its children.
    recorders = json.loads(os.environ.get(_RECORDERS, "[]"))
    recorders.append([str(take.folder), int(max_calls), int(max_bytes)])
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths)), _RECORDERS: json.dumps(recorders)}


@contextlib.contextmanager
def _exported(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the block. One that the block changes keeps that value."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, previous in before.items():
            if os.environ.get(name) != variables[name]:
                continue
            if previous is None:
                del os.environ[name]
            else:
                os.environ[name] = previous
