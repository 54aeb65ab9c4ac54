"""Copies of the arrays that passed lately, to know them when they come again."""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from functools import cached_property
from typing import Any

import numpy as np

_LEAST_BYTES = 1 << 28
_MOST_ARRAYS = 1 << 14
_GLANCED_VALUES = 61


class Content:
    """An array's bytes as they were, whatever the program does to it afterwards."""

    def __init__(self, flat: np.ndarray) -> None:
        self.data = bytearray(flat.view(np.uint8).data)
        #: The latest call that gave these values, and the name of that output.
        self.origin: tuple[Any, str] | None = None

    @cached_property
    def name(self) -> str:
        return hashlib.sha256(self.data).hexdigest()[:32]


class Seen:
    """Comparing with a copy is exact, and many times faster than hashing a cache on every step."""

    def __init__(self) -> None:
        self._contents: OrderedDict[tuple[str, int, bytes], Content] = OrderedDict()
        self._bytes = 0
        self._limit = _LEAST_BYTES

    def content(self, array: np.ndarray) -> Content:
        """The same object for equal values, in any shape."""
        flat = np.ascontiguousarray(array).reshape(-1)
        glance = flat[:: max(1, flat.size // _GLANCED_VALUES) | 1].tobytes()
        key = flat.dtype.str, flat.size, glance + flat[-8:].tobytes()
        known = self._contents.pop(key, None)
        self._bytes += 0 if known else flat.nbytes
        if known is None or known.data != flat.view(np.uint8).data:
            known = Content(flat)
        self._contents[key] = known
        return known

    def forget_old(self, call_bytes: int) -> None:
        """There is always room for a few calls that move this many bytes."""
        self._limit = max(self._limit, 3 * call_bytes)
        while self._bytes > self._limit or len(self._contents) > _MOST_ARRAYS:
            self._bytes -= len(self._contents.popitem(last=False)[1].data)
