"""Time trials against the float model, for as long as it takes to be sure of the answer."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import statistics
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import onnx_ir as ir
import onnxruntime as ort
from scipy.special import bdtr

from nc_onnx.config import BaseConfig
from nc_onnx.data import load_samples
from nc_onnx.errors import ConfigError
from nc_onnx.measure.timing import latencies
from nc_onnx.tuning.goal import SAME_SPEED, Goal
from nc_onnx.tuning.workload import Workload

_ROUNDS_TO_REPORT = 3
# Six are the fewest that bound a median with 95% confidence.
_ROUNDS_TO_DECIDE = (6, 30)
_ONE_TAIL = 0.025


@dataclass(frozen=True)
class Timing:
    """Rounds in which the float model and a trial's took turns."""

    #: Timings can be compared only if they agree on this.
    machine: str
    float_ms: float
    #: The float model's time over the trial's, in each round.
    ratios: list[float]

    def __post_init__(self) -> None:
        if not self.ratios or not min(self.float_ms, *self.ratios) > 0:
            raise ValueError("a trial's timing is damaged")

    @property
    def speedup(self) -> float:
        return statistics.median(self.ratios)

    @property
    def interval(self) -> tuple[float, float]:
        """Where the true median lies, by the sign test, which assumes nothing about the noise."""
        ordered = sorted(self.ratios)
        count = len(self.ratios)
        spare = max((n for n in range(count) if bdtr(n, count, 0.5) <= _ONE_TAIL), default=0)
        return ordered[spare], ordered[-1 - spare]

    def is_enough_for(self, goal: Goal) -> bool:
        if not goal.is_about_speed:
            return len(self.ratios) >= _ROUNDS_TO_REPORT
        (low, high) = self.interval
        (fewest, most) = _ROUNDS_TO_DECIDE
        is_open = goal.min_speedup is not None and low < goal.min_speedup <= high
        is_wide = goal.objective == "fastest" and high > low * SAME_SPEED**2
        return len(self.ratios) >= (most if is_open or is_wide else fewest)


class Timer:
    """Times trials in the process that searches, because a cluster's workers need not be alike."""

    def __init__(self, workload: Workload, goal: Goal) -> None:
        self._workload = workload
        self._goal = goal
        setup = *platform.uname(), os.cpu_count(), ort.__version__, workload.run.arguments.threads
        self._machine = hashlib.sha256(repr(setup).encode()).hexdigest()[:16]

    @cached_property
    def feed(self) -> Any:
        """The batch that all models are timed on."""
        run = self._workload.run
        in_memory = run.arguments.in_memory
        return (
            self._workload.real_samples or load_samples("random", run.model, in_memory=in_memory)
        )[-1]

    def is_local(self, timing: Timing | None) -> bool:
        return timing is not None and timing.machine == self._machine

    def can_use(self, timing: Timing | None) -> bool:
        return timing is not None and self.is_local(timing) and timing.is_enough_for(self._goal)

    def time(self, model: ir.Model, config: BaseConfig) -> Timing:
        """Let the float model and this one take turns, until the goal has rounds enough."""
        run = self._workload.run
        runtime = run.settings(config).runtime
        models = run.model, model
        if runtime.stands_in:
            own = runtime.of_target()
            sessions = own.to_time(models, (own.open_plain(models[0]), own.open(models[1])))
        else:
            sessions = [runtime.open_plain(each) for each in models]
        for session in sessions:  # A first run allocates its memory.
            session.run(self.feed)
        rounds: list[list[float]] = []
        while True:
            rounds.append(latencies(sessions, self.feed, 1))
            float_ms = statistics.median(before for before, _ in rounds)
            timing = Timing(self._machine, float_ms, [before / after for before, after in rounds])
            if timing.is_enough_for(self._goal):
                return timing


def timer_for(workload: Workload, goal: Goal) -> Timer | None:
    """A timer, or None where nothing on this machine has the target's speed."""
    runtime = workload.run.settings().runtime
    with contextlib.suppress(ImportError):
        runtime = runtime.of_target()
    if runtime.has_speed:
        return Timer(workload, goal)
    if goal.is_about_speed:
        raise ConfigError(
            "The target's speed cannot be measured on this machine. Tune for loss or size, install "
            "its runtime, or name its execution provider in providers."
        )
    return None
