"""Time Python's garbage collector, which counts objects and knows nothing of their size.

A graph is many small objects in cycles, and some of them hold large arrays. Left alone, the
collector scans a growing graph over and over, and then leaves a dead one's weights in memory.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_WORTH_COLLECTING = 64 << 20
# About ten copies of a graph, which is the garbage that may wait for a full collection.
_OBJECTS_PER_NODE = 500
_USUAL_THRESHOLD = 10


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


@contextlib.contextmanager
def collector_paced(nodes: int, size: int) -> Iterator[None]:
    """Have a graph of many light nodes get no more full collections than a short one does."""
    young, middle, old = gc.get_threshold()
    wanted = nodes * _OBJECTS_PER_NODE // max(young * middle, 1)
    # Another value is the program's own choice, or that of a run in another thread.
    is_ours = old == _USUAL_THRESHOLD < wanted and size < _WORTH_COLLECTING
    if is_ours:
        gc.set_threshold(young, middle, wanted)
    try:
        yield
    finally:
        if is_ours:
            gc.set_threshold(young, middle, old)


def free_earlier_models(size: int) -> None:
    """Collect before work on a model of `size` bytes, if it is large and the collector is on."""
    if size >= _WORTH_COLLECTING and gc.isenabled():
        gc.collect()
