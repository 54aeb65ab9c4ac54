"""Control when Python's garbage collector runs.

The collector counts objects, and knows nothing of their size. A graph is many small objects in
cycles, and some of them hold large arrays. Left alone, the collector scans a growing graph over and
over, and then leaves the weights of a dead one in memory.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_WORTH_COLLECTING = 64 << 20
# This many objects for each node are about ten copies of a graph. That much garbage may wait for a
# full collection.
_OBJECTS_PER_NODE = 500
_USUAL_THRESHOLD = 10


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Turn the collector off inside the block, for work with many objects and little garbage."""
    was_enabled = gc.isenabled()
    # If it is off already, another thread may be about to turn it on again.
    if was_enabled:
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def collector_paced(nodes: int, size: int) -> Iterator[None]:
    """Make full collections rarer inside the block, so that a long graph gets no more of them.

    Args:
        nodes: The number of the model's nodes.
        size: The model's bytes. A large model keeps the usual pace, since its garbage is costly.
    """
    young, middle, old = gc.get_threshold()
    wanted = nodes * _OBJECTS_PER_NODE // max(young * middle, 1)
    # Any other threshold was set by the program, or by a run in another thread, and is left alone.
    is_ours = old == _USUAL_THRESHOLD < wanted and size < _WORTH_COLLECTING
    if is_ours:
        gc.set_threshold(young, middle, wanted)
    try:
        yield
    finally:
        if is_ours:
            gc.set_threshold(young, middle, old)


def free_earlier_models(size: int) -> None:
    """Collect garbage before work on a large model of `size` bytes, if the collector is on."""
    if size >= _WORTH_COLLECTING and gc.isenabled():
        gc.collect()
