"""Run a probe over many samples, two at a time.

Two runs side by side keep the cores busier than one run that is split between them, and the
caller's work on one sample's tensors overlaps the next run. The results come in the order of the
samples.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nc_onnx.calibration.probe import Probe, Readings
from nc_onnx.runtime.session import RuntimeOptions

# The first sample runs alone, and with fewer samples than this the overlap would not pay for it.
_FEWEST_SAMPLES = 12
# If one sample's tensors take more bytes than this, holding a second set is not worth the memory.
_LARGEST_READINGS = 1 << 28
# Up to this many cores, one is left free for the second run. On more, one thread too many hardly
# slows onnxruntime's own.
_FEW_CORES = 4


def _cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def _size(readings: Readings) -> int:
    return sum(getattr(array, "nbytes", 0) for arrays in readings.values() for array in arrays)


def run_each(
    make_probe: Callable[[RuntimeOptions], Probe],
    options: RuntimeOptions,
    feeds: Iterable[Mapping[str, Any]],
    count: int,
) -> Iterator[Readings]:
    """Yield the tensors that a probe reads for each feed.

    Args:
        make_probe: Builds the probe from session options, whose thread count may be lowered.
        options: The settings of onnxruntime's sessions.
        feeds: The samples. They are always read in the caller's thread.
        count: An estimate of the number of feeds, which decides whether runs overlap.
    """
    remaining = iter(feeds)
    cores = options.threads or _cores()
    if cores > 1 and count >= _FEWEST_SAMPLES:
        # Other providers and custom operators may not allow two runs at once.
        is_plain = options.providers == RuntimeOptions().providers
        lanes = 2 if is_plain and not options.custom_op_libraries else 1
        leaves_a_core = lanes == 2 and cores <= _FEW_CORES
        probe = make_probe(
            dataclasses.replace(options, threads=cores - 1) if leaves_a_core else options
        )
        overlaps = False
        for readings in map(probe.run, itertools.islice(remaining, 1)):
            overlaps = probe.is_reentrant and _size(readings) < _LARGEST_READINGS
            yield readings
            del readings
        if overlaps:
            yield from _overlapped(probe, remaining, lanes)
            return
        del probe
    yield from map(make_probe(options).run, remaining)


def _overlapped(probe: Probe, feeds: Iterator[Mapping[str, Any]], lanes: int) -> Iterator[Readings]:
    with ThreadPoolExecutor(lanes) as runners:
        started = deque(runners.submit(probe.run, feed) for feed in itertools.islice(feeds, 2))
        while started:
            yield started.popleft().result()
            started.extend(runners.submit(probe.run, feed) for feed in itertools.islice(feeds, 1))
