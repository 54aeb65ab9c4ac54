"""An append-only store of array dicts whose memory use does not grow with its length."""

from __future__ import annotations

import contextlib
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from nc_onnx.files import temporary_errors

MEMORY_BUDGET = 32 << 20


@dataclass(frozen=True, slots=True)
class _OnDisk:
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    glimpse: bytes


_STORED = (np.ndarray, _OnDisk)


class Spool(Sequence[dict[str, Any]]):
    """Keeps strings and the first 32 MB of arrays in memory, and the rest in a nameless file.

    Arrays are copied once on the way in and once on the way out, so neither the producer nor
    a consumer can change what is stored.
    """

    def __init__(self, in_memory: bool = False) -> None:
        self._in_memory = in_memory
        self._entries: list[dict[str, Any]] = []
        self._held = self._written = 0
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def append(self, feed: Mapping[str, Any]) -> None:
        """Store a snapshot of `feed`, whose values are arrays, lists of arrays or None."""
        with self._lock:
            last = self._entries[-1] if self._entries else {}
            entry = {}
            for name, value in feed.items():
                # An input that is given once for all samples is stored once.
                is_same = self._holds(last.get(name), value)
                entry[name] = last[name] if is_same else _map_arrays(self._store, value)
            self._entries.append(entry)

    def close(self) -> None:
        """Release the memory and the file. The spool is empty afterwards."""
        with self._lock:
            if self._file is not None:
                _discard(self._file)
            self._entries = []
            self._file = None
            self._held = 0
            self._written = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int | slice) -> Any:
        with self._lock:
            return _map_arrays(self._load, self._entries[index])

    def _holds(self, stored: Any, array: Any) -> bool:
        if not isinstance(stored, _STORED) or not isinstance(array, np.ndarray):
            return False
        if stored.shape != array.shape or stored.dtype != array.dtype or array.dtype.hasobject:
            return False
        glimpse = stored.glimpse if isinstance(stored, _OnDisk) else _glimpse(stored)
        return glimpse == _glimpse(array) and self._load(stored).tobytes() == array.tobytes()

    def _store(self, array: np.ndarray) -> np.ndarray | _OnDisk:
        if self._in_memory or array.dtype.hasobject or self._held + array.nbytes <= MEMORY_BUDGET:
            self._held += array.nbytes
            return np.array(array, order="C")
        with temporary_errors():
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, _discard, self._file)
            offset = self._file.seek(self._written)
            self._written += self._file.write(_bytes_of(np.ascontiguousarray(array)))
            self._file.flush()
        return _OnDisk(offset, array.dtype, array.shape, _glimpse(array))

    def _load(self, stored: np.ndarray | _OnDisk) -> np.ndarray:
        if not isinstance(stored, _OnDisk):
            return stored.copy()
        array = np.empty(stored.shape, stored.dtype)
        file: Any = self._file
        file.seek(stored.offset)
        file.readinto(_bytes_of(array))
        return array


class KeyedSpool:
    """A spool whose entries are looked up by a key, for results that are dear to compute again."""

    def __init__(self, in_memory: bool = False) -> None:
        self._spool = Spool(in_memory)
        self._places: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    def __getitem__(self, key: Hashable) -> dict[str, Any]:
        entry: dict[str, Any] = self._spool[self._places[key]]
        return entry

    def __setitem__(self, key: Hashable, entry: Mapping[str, Any]) -> None:
        self._places[key] = len(self._spool)
        self._spool.append(entry)


def _glimpse(array: np.ndarray) -> bytes:
    """A few of the values, which tell most arrays apart."""
    return array.flat[:: array.size // 7 + 1].tobytes()


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # Closing repeats a write that has failed.
        file.close()


def _map_arrays(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, _STORED):
        return convert(value)
    if isinstance(value, Mapping):
        return {key: _map_arrays(convert, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_arrays(convert, item) for item in value]
    return value


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
