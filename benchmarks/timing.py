"""Time work in ways that hold on a busy machine."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

FEWEST_ROUNDS = 7
FEWEST_SECONDS = 1.5
#: Shorter work is run twice in a turn, since the other model has displaced it from the caches.
SHORT_SECONDS = 0.1


def median_ratio(seconds: Iterable[Iterable[float]]) -> float:
    """Return the first column over the second, as the median of the quicker half of the rounds.

    The slower half holds the first runs, and those that other programs disturbed.
    """
    rounds = np.array(seconds)
    lengths = rounds.prod(1)
    first, second = rounds[lengths <= np.median(lengths)].T
    return float(np.median(first / second))


def speed_over(
    baseline: Callable[[], object], work: Callable[[], object], threads: int = 1
) -> float:
    """Return how many times as fast as `baseline` the `work` is, the two taking turns."""
    clock = time.process_time if threads == 1 else time.perf_counter

    def turn(each: Callable[[], object], warms_up: bool = False) -> float:
        if warms_up:
            each()
        start = clock()
        each()
        return clock() - start

    deadline = time.process_time() + FEWEST_SECONDS * threads
    rounds = [[turn(baseline), turn(work)]]
    is_short = max(rounds[0]) < SHORT_SECONDS
    while len(rounds) < FEWEST_ROUNDS or time.process_time() < deadline:
        rounds.append([turn(baseline, is_short), turn(work, is_short)])
    return median_ratio(rounds)


def cost(work: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    """Return what `work` does, with its processor time and the peak memory of this process."""
    start = time.process_time()
    outcome = work()
    seconds = time.process_time() - start
    # getrusage's peak would start at that of the parent process.
    peak_kb = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return outcome, {"seconds": seconds, "peak_mb": peak_kb // 1024}
