"""Write one process's files, and choose the runs that keep them within the limits."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections import Counter
from collections.abc import Iterable
from typing import IO, Any

from .seen import Content

#: A process's file of what it had to leave out.
NOTES = "notes.txt"
#: Processes record while their take has this file. One that cannot write removes it, which works on
#: a full disk too, and tells the recorder that the take is not whole.
IN_PROGRESS = "in-progress"
# A recording holds the user's data, so only its owner may read it.
PRIVATE_FOLDER = 0o700
_PRIVATE_FILE = 0o600

# The multiples of the golden ratio fill [0, 1) evenly. So the runs below any level are evenly
# spread in time, and fall in step with no period of the program's.
_GOLDEN = (5**0.5 - 1) / 2
# However rare a kind of run is, this many are kept while commoner ones can go.
_FEW_RUNS = 4


def open_private(path: str, mode: str) -> IO[bytes]:
    """Open a file in a binary `mode`. A new one is created for its owner alone."""
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, _PRIVATE_FILE))


def spread_level(number: int) -> float:
    """The level in [0, 1) of the run with this number. Runs of a high level are dropped first."""
    return number * _GOLDEN % 1


class StoredRun:
    """Calls that read one another's outputs, which are kept or dropped together."""

    def __init__(self, number: int, kind: str, level: float, room: int) -> None:
        self.number = number
        #: The model and the branch of its first call.
        self.kind = kind
        self.level = level
        #: How many more calls may join it.
        self.room = room
        self.calls = 0
        self.line_bytes = 0
        self.arrays: set[str] = set()
        self.is_kept = False
        #: A run that was first to take a branch is never dropped.
        self.is_pinned = False


class Store:
    """The files of one process.

    Arrays are written before the line that names them, so a kill leaves only whole calls.
    """

    def __init__(self, take: str, max_calls: int, max_bytes: int) -> None:
        self.folder = os.path.join(take, f"process-{time.time_ns()}-{os.getpid()}")
        self._marker = os.path.join(take, IN_PROGRESS)
        self._max_calls = max_calls
        self._max_bytes = max_bytes
        self._calls = 0
        self._bytes = 0
        # By kind of run: how many have begun, the level that drops them, and those kept.
        self._begun: Counter[str] = Counter()
        self._ceilings: dict[str, float] = {}
        self._kept: dict[str, list[StoredRun]] = {}
        # By array: its bytes, and how many of the kept runs read it.
        self._sizes: dict[str, int] = {}
        self._readers: Counter[str] = Counter()

    def is_in_progress(self) -> bool:
        """Whether the take still accepts calls. A process may outlive it."""
        return os.path.exists(self._marker)

    def abandon(self) -> None:
        """End the take for every process, and mark it as cut short."""
        with contextlib.suppress(OSError):
            os.unlink(self._marker)

    def begin(self, number: int, kind: str) -> StoredRun:
        """Start a run at the call with this number."""
        # A stream is cut into runs. The first is longer, to show error that builds up slowly.
        room = max(2, self._max_calls // (16 if self._begun[kind] else 4))
        run = StoredRun(number, kind, spread_level(self._begun[kind]), room)
        self._begun[kind] += 1
        if run.level < self._ceilings.get(kind, 1):
            run.is_kept = True
            self._kept.setdefault(kind, []).append(run)
        return run

    def add(self, run: StoredRun, call: dict[str, Any], contents: Iterable[Content]) -> None:
        """Write a call with the arrays that it names, then drop runs until the limits hold."""
        for content in contents:
            if content.name not in self._sizes:
                self.write(f"{content.name}.bin", content.data)
                self._sizes[content.name] = len(content.data)
                self._bytes += len(content.data)
            if content.name not in run.arrays:
                run.arrays.add(content.name)
                self._readers[content.name] += 1
        line = json.dumps(call, separators=(",", ":")).encode() + b"\n"
        self.write(f"{run.number}.jsonl", line, "ab")
        run.calls += 1
        run.line_bytes += len(line)
        self._calls += 1
        self._bytes += len(line)
        while self._calls > self._max_calls or self._bytes > self._max_bytes:
            if (spare := self._spare(_FEW_RUNS) or self._spare(0)) is None:
                run.room = 0  # so that the calls which follow can be dropped
                break
            self._drop(spare)

    def write(self, name: str, data: bytes | bytearray, mode: str = "wb") -> None:
        """Write a file in this process's folder, which appears with its first file."""
        if not os.path.isdir(self.folder):
            os.mkdir(self.folder, PRIVATE_FOLDER)
        with open_private(os.path.join(self.folder, name), mode) as file:
            file.write(data)

    def _spare(self, least: int) -> StoredRun | None:
        """The next run to drop, among the kinds that have more than `least`."""
        runs = (run for same in self._kept.values() if len(same) > least for run in same)
        return max((r for r in runs if not r.is_pinned), key=lambda r: r.level, default=None)

    def _drop(self, run: StoredRun) -> None:
        run.is_kept = False
        self._ceilings[run.kind] = run.level
        self._kept[run.kind].remove(run)
        self._calls -= run.calls
        self._bytes -= run.line_bytes
        with contextlib.suppress(FileNotFoundError):  # Ctrl-C may have preceded its first line.
            os.unlink(os.path.join(self.folder, f"{run.number}.jsonl"))
        self._readers.subtract(run.arrays)
        for name in run.arrays:
            if not self._readers[name]:
                del self._readers[name]
                self._bytes -= self._sizes.pop(name)
                os.unlink(os.path.join(self.folder, f"{name}.bin"))
