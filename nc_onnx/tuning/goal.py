"""Trials, the goal that they are after, and which of two is nearer to it."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from nc_onnx.errors import ConfigError, NcOnnxError, check_choice, check_positive
from nc_onnx.precision.budget import Budget
from nc_onnx.tuning.recipes import precision_cost

Objective = Literal["first", "smallest", "most_accurate", "fastest"]
LossKind = Literal["relative", "absolute"]
#: Speeds within this ratio count as equal: two sessions of one model can differ by as much.
SAME_SPEED = 1.03
# An evaluation may vary from run to run by this share of the tolerable loss...
_SCORE_NOISE = 0.1
# ...and from machine to machine by this share of the score.
_SCORE_ROUNDING = 1e-6


@dataclass(frozen=True)
class Trial:
    """One config, built and scored. A trial that has no score says why in `error`."""

    number: int
    description: str
    #: The dict form of what ran.
    recipe: dict[str, Any] = field(default_factory=dict)
    score: float | None = None
    loss: float | None = None
    bytes: int | None = None
    met: bool = False
    error: str = ""
    seconds: float = 0.0
    #: All that `eval_fn` returned, if it named its figures. One that is not finite is None.
    figures: dict[str, float | None] = field(default_factory=dict)
    #: The float model's time over this one's, as they took turns, and its 95% interval.
    speedup: float | None = None
    speedup_range: tuple[float, float] | None = None
    #: The float model's latency, which is one figure for the whole run, over `speedup`.
    latency_ms: float | None = None


class TuningError(NcOnnxError, RuntimeError):
    """The float model cannot be scored, or no trial gave a model. `trials` has the history."""

    def __init__(self, message: str, trials: Sequence[Trial] = ()) -> None:
        super().__init__(message)
        self.trials = list(trials)


@dataclass(frozen=True)
class Goal:
    """A trial meets the goal if its loss, size and speed are all within their limits."""

    tolerable_loss: float | None = 0.01
    loss: LossKind = "relative"
    higher_is_better: bool = True
    objective: Objective = "first"
    max_bytes: int | None = None
    min_speedup: float | None = None

    def __post_init__(self) -> None:
        check_choice("loss", self.loss, ("relative", "absolute"))
        check_choice("objective", self.objective, get_args(Objective))
        limit: Any = self.tolerable_loss
        is_number = isinstance(limit, numbers.Real) and not isinstance(limit, bool)
        if limit is not None and not (is_number and math.isfinite(limit)):
            raise ConfigError(f"tolerable_loss must be a finite number or None, not {limit!r}.")
        if not isinstance(self.higher_is_better, bool):
            raise ConfigError(f"higher_is_better must be a bool, not {self.higher_is_better!r}.")
        for name in ("max_bytes", "min_speedup"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name), numbers.Real)
        if limit is None and self.max_bytes is None and self.min_speedup is None:
            raise ConfigError("There is no goal: give tolerable_loss, max_bytes or min_speedup.")

    @property
    def is_about_speed(self) -> bool:
        return self.objective == "fastest" or self.min_speedup is not None

    def loss_of(self, score: float, baseline: float) -> float:
        """How much worse `score` is. Against a baseline of zero the loss is always absolute."""
        worse_by = baseline - score if self.higher_is_better else score - baseline
        return worse_by / abs(baseline) if self.loss == "relative" and baseline else worse_by

    def is_same_score(self, first: float, second: float, baseline: float) -> bool:
        """Whether two scores of one model differ by too little to matter to this goal."""
        difference = abs(self.loss_of(first, baseline) - self.loss_of(second, baseline))
        tolerable = Goal.tolerable_loss if self.tolerable_loss is None else self.tolerable_loss
        is_rounding = math.isclose(first, second, rel_tol=_SCORE_ROUNDING)
        return is_rounding or difference <= _SCORE_NOISE * abs(tolerable or 0)

    @property
    def _budget(self) -> Budget:
        return Budget(self.tolerable_loss, self.max_bytes)

    def fits(self, size: int | None) -> bool:
        return self._budget.fits(size)

    def is_fast_enough(self, speedup: float | None) -> bool:
        return self.min_speedup is None or (speedup or 0) >= self.min_speedup

    def is_met(self, loss: float | None, size: int | None, speedup: float | None = None) -> bool:
        return self._budget.is_met(loss, size) and self.is_fast_enough(speedup)

    def order(self, trial: Trial) -> tuple[float, ...]:
        """A sort key for scored trials, the best first."""
        loss, size, slowness = _costs(trial)
        if not self.fits(size):
            return 3, size, loss
        if not self.is_fast_enough(trial.speedup):
            return 2, not self._budget.is_met(loss, size), slowness, loss
        if not trial.met or self.objective == "most_accurate":
            return not trial.met, loss, size
        if self.objective == "smallest":
            return 0, size, loss
        if self.objective == "fastest":
            return 0, slowness, loss, size
        return 0, precision_cost(trial.recipe), loss, size

    def best_of(self, trials: Iterable[Trial]) -> Trial | None:
        """The first in `order`. Of those that may be as fast as the fastest, the most accurate."""
        scored = [trial for trial in trials if trial.score is not None]
        best = min(scored, key=self.order, default=None)
        if best is None or not best.met or self.objective != "fastest":
            return best
        return min((t for t in scored if t.met and not is_faster(best, t)), key=_costs)


def is_faster(trial: Trial, other: Trial) -> bool:
    """Whether `trial` is faster by more than noise could explain."""
    if trial.speedup is None or trial.speedup_range is None:
        return False
    return (other.speedup or 0) < min(trial.speedup_range[0], trial.speedup / SAME_SPEED)


def pareto_front(trials: Iterable[Trial]) -> list[Trial]:
    """The scored trials that no other beats on loss, size and speed, the most accurate first."""
    front: list[Trial] = []
    for trial in sorted((t for t in trials if t.score is not None), key=_costs):
        if not any(all(map(operator.le, _costs(kept), _costs(trial))) for kept in front):
            front.append(trial)
    return front


def _costs(trial: Trial) -> tuple[float, int, float]:
    return trial.loss or 0.0, trial.bytes or 0, -(trial.speedup or 0.0)
