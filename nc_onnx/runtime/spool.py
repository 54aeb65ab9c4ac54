"""An append-only store of array dicts whose memory use does not grow with its length."""

from __future__ import annotations

import json
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from io import FileIO
from typing import Any, overload

import numpy as np

from nc_onnx.errors import DataError, OutputError

MEMORY_BUDGET = 32 << 20


@dataclass(frozen=True, slots=True)
class _OnDisk:
    offset: int
    size: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Spool(Sequence[dict[str, Any]]):
    """Keeps the first 32 MB of arrays in memory and the rest in an anonymous temporary file.

    Arrays are copied once on the way in and once on the way out, so neither the producer nor
    a consumer can change what is stored.
    """

    def __init__(self, in_memory: bool = False) -> None:
        self._in_memory = in_memory
        self._entries: list[dict[str, Any]] = []
        self._held = 0
        self._written = 0
        self._file: FileIO | None = None
        self._lock = threading.Lock()

    def append(self, feed: Mapping[str, Any]) -> None:
        """Store a snapshot of `feed`, whose values are arrays, lists of arrays or None."""
        with self._lock:
            self._entries.append(_map_arrays(self._store, feed))

    def close(self) -> None:
        """Release the memory and the file. The spool is empty afterwards."""
        with self._lock:
            if self._file is not None:
                self._file.close()
            self._entries, self._file, self._held, self._written = [], None, 0, 0

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, index: int | slice) -> dict[str, Any] | list[dict[str, Any]]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        with self._lock:
            feed: dict[str, Any] = _map_arrays(self._load, self._entries[index])
        return feed

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def _store(self, array: np.ndarray) -> np.ndarray | _OnDisk:
        # An object array's bytes are pointers: what counts, and is written, is its text.
        text = _encode_strings(array) if array.dtype == object else None
        size = array.nbytes if text is None else len(text)
        if self._in_memory or self._held + size <= MEMORY_BUDGET:
            self._held += size
            return np.array(array, order="C")
        stored = _OnDisk(self._written, size, array.dtype, array.shape)
        self._write(_bytes_of(np.ascontiguousarray(array)) if text is None else memoryview(text))
        self._written += size
        return stored

    def _write(self, data: memoryview) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.seek(self._written)
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise OutputError(
                f"Cannot cache samples in the temporary folder: {error}. Free some space, set "
                "TMPDIR to a larger disk, or use fewer samples."
            ) from error

    def _load(self, stored: np.ndarray | _OnDisk) -> np.ndarray:
        if not isinstance(stored, _OnDisk):
            return stored.copy()
        if stored.dtype == object:
            text = bytearray(stored.size)
            self._read(stored.offset, memoryview(text))
            return _decode_strings(text).reshape(stored.shape)
        array = np.empty(stored.shape, stored.dtype)
        self._read(stored.offset, _bytes_of(array))
        return array

    def _read(self, offset: int, target: memoryview) -> None:
        assert self._file is not None
        self._file.seek(offset)
        while target:
            count = self._file.readinto(target)
            if not count:
                raise OutputError("The temporary file that caches the samples was cut short.")
            target = target[count:]


def _map_arrays(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, np.ndarray | _OnDisk):
        return convert(value)
    if isinstance(value, Mapping):
        return {key: _map_arrays(convert, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_arrays(convert, item) for item in value]
    return value


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _encode_strings(array: np.ndarray) -> bytes:
    if not all(isinstance(item, str | bytes | int | float | None) for item in array.flat):
        raise DataError("An array of objects can be stored only if it holds strings or numbers.")
    return json.dumps([[i.hex()] if isinstance(i, bytes) else i for i in array.flat]).encode()


def _decode_strings(text: bytearray) -> np.ndarray:
    items = [bytes.fromhex(i[0]) if isinstance(i, list) else i for i in json.loads(text)]
    return np.array(items, dtype=object)
