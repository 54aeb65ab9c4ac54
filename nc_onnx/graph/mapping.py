"""Map files into memory read-only, without keeping a file descriptor open."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import weakref
from typing import IO

import numpy as np
import numpy.typing as npt


def map_file(file: IO[bytes]) -> npt.NDArray[np.uint8]:
    """Map an open file as an array of bytes, which outlives closing, replacing or deleting it."""
    size = os.fstat(file.fileno()).st_size
    if size == 0:
        return np.frombuffer(b"", np.uint8)
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    # Before Python 3.13 an mmap object keeps a descriptor, and each tensor may have its own file.
    libc = _libc()
    address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, libc.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(memory).toreadonly(), np.uint8)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc
