"""Time Python's garbage collector, which counts objects and knows nothing of their size.

A graph is many small objects in cycles, and some of them hold large arrays. Left alone, the
collector scans a growing graph over and over, and then leaves a dead one's weights in memory.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_WORTH_COLLECTING = 256 << 20
_uncollected_bytes = 0


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many objects and little garbage."""
    was_enabled = gc.isenabled()
    if was_enabled:  # or else another thread may be about to turn it on again
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def note_model(size: int) -> None:
    """Record that a model of this many bytes will be garbage by the time of a later run."""
    global _uncollected_bytes
    _uncollected_bytes += size


def free_earlier_models() -> None:
    """Collect, if enough has piled up and the program has not turned the collector off."""
    global _uncollected_bytes
    if _uncollected_bytes >= _WORTH_COLLECTING and gc.isenabled():
        _uncollected_bytes = 0
        gc.collect()
