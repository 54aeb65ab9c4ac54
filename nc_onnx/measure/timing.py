"""Time a quantized model against its float original. Timings are reported, and never steer."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nc_onnx.runtime.session import Session

_MOST_ROUNDS = 15
# Rounds beyond those asked for go on for this long, which only quick models profit from.
_SPARE_SECONDS = 0.05
# A model is not found slower than the first on fewer rounds than this.
_ROUNDS_TO_BE_SLOWER = 5
# On an idle machine, a model's usual run takes less than this many times its quickest.
_UNDISTURBED = 1.1


def timed(
    session: Session, feed: Mapping[str, Any], times: list[float], names: list[str] | None = None
) -> list[Any]:
    """Run a session, and return its outputs.

    Args:
        session: The model to run.
        feed: Its inputs.
        times: A list to which the run's milliseconds by the wall clock are added.
        names: The outputs to return, or None for all.
    """
    start = time.perf_counter()
    outputs = session.run(feed, names)
    times.append(1000 * (time.perf_counter() - start))
    return outputs


@dataclass
class _Runs:
    """The milliseconds that a session's runs took by the wall clock, and on the processor."""

    wall: list[float] = field(default_factory=list)
    processor: list[float] = field(default_factory=list)

    def add(self, session: Session, feed: Mapping[str, Any]) -> None:
        start = time.process_time()
        timed(session, feed, self.wall)
        self.processor.append(1000 * (time.process_time() - start))

    @property
    def is_disturbed(self) -> bool:
        return statistics.median(self.wall) > _UNDISTURBED * min(self.wall)


def latencies(sessions: Sequence[Session], feed: Mapping[str, Any], rounds: int) -> list[float]:
    """Return each session's milliseconds for one run, as an idle machine would give them.

    Other programs can only lengthen a run, so the quickest one counts. On a machine so busy that
    even that may have waited, the sessions are compared by their time on the processor.

    Args:
        sessions: The models, the float one first. They take turns, to share the machine's noise.
        feed: The inputs of each run.
        rounds: How often each session runs at least.
    """
    lanes = [_Runs() for _ in sessions]
    deadline = time.perf_counter() + _SPARE_SECONDS
    for number in range(_MOST_ROUNDS):
        if number >= max(1, rounds) and time.perf_counter() > deadline:
            seems_slower = max(_estimates(lanes)) > _UNDISTURBED * _estimates(lanes)[0]
            if number >= _ROUNDS_TO_BE_SLOWER or not seems_slower:
                break
        for session, lane in zip(sessions, lanes, strict=True):
            lane.add(session, feed)
    return _estimates(lanes)


def _estimates(lanes: Sequence[_Runs]) -> list[float]:
    quickest = [min(lane.wall) for lane in lanes]
    work = [statistics.median_low(lane.processor) for lane in lanes]
    # Some systems count processor time in ticks that are longer than a run.
    if not all(work) or not any(lane.is_disturbed for lane in lanes):
        return quickest
    # The least disturbed run of all shows how much wall time a millisecond of work takes.
    pace = min(wall / busy for wall, busy in zip(quickest, work, strict=True))
    return [pace * busy for busy in work]
