"""Time a quantized model against its float original. Timings are reported, and never steer."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from nc_onnx.runtime.session import Session

_MOST_ROUNDS = 15
# Rounds beyond those asked for go on for this long, which only quick models profit from.
_SPARE_SECONDS = 0.05


def timed(
    session: Session, feed: Mapping[str, Any], times: list[float], names: list[str] | None = None
) -> list[Any]:
    """The outputs. The milliseconds that they took are added to `times`."""
    start = time.perf_counter()
    outputs = session.run(feed, names)
    times.append(1000 * (time.perf_counter() - start))
    return outputs


def latencies(sessions: Sequence[Session], feed: Mapping[str, Any], rounds: int) -> list[float]:
    """Median milliseconds, the sessions taking turns so that they share the machine's noise."""
    times: list[list[float]] = [[] for _ in sessions]
    deadline = time.perf_counter() + _SPARE_SECONDS
    for number in range(_MOST_ROUNDS):
        if number >= rounds and time.perf_counter() > deadline:
            break
        for session, record in zip(sessions, times, strict=True):
            timed(session, feed, record)
    return [statistics.median(record) for record in times]
