"""What a search is after, and which of two trials is nearer to it."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any, Literal

from nc_onnx.errors import ConfigError, check_choice, check_positive
from nc_onnx.tuning.recipes import precision_cost
from nc_onnx.tuning.trial import Trial

Objective = Literal["first", "smallest", "most_accurate"]
LossKind = Literal["relative", "absolute"]
# 1 - 0.99 is a little over 0.01 in floating point.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Goal:
    """A trial meets the goal if its loss and its size are both within their limits."""

    tolerable_loss: float | None = 0.01
    loss: LossKind = "relative"
    higher_is_better: bool = True
    objective: Objective = "first"
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        check_choice("loss", self.loss, ("relative", "absolute"))
        check_choice("objective", self.objective, ("first", "smallest", "most_accurate"))
        limit: Any = self.tolerable_loss
        is_number = isinstance(limit, numbers.Real) and not isinstance(limit, bool)
        if limit is not None and not (is_number and math.isfinite(limit)):
            raise ConfigError(f"tolerable_loss must be a finite number or None, not {limit!r}.")
        if not isinstance(self.higher_is_better, bool):
            raise ConfigError(f"higher_is_better must be a bool, not {self.higher_is_better!r}.")
        if self.max_bytes is not None:
            check_positive("max_bytes", self.max_bytes, numbers.Real)
        elif limit is None:
            raise ConfigError("There is no goal: give tolerable_loss, max_bytes or both.")

    def loss_of(self, score: float, baseline: float) -> float:
        """How much worse `score` is. Against a baseline of zero the loss is always absolute."""
        worse_by = baseline - score if self.higher_is_better else score - baseline
        return worse_by / abs(baseline) if self.loss == "relative" and baseline else worse_by

    def fits(self, size: int | None) -> bool:
        return size is not None and (self.max_bytes is None or size <= self.max_bytes)

    def is_met(self, loss: float | None, size: int | None) -> bool:
        if loss is None or not self.fits(size):
            return False
        limit = self.tolerable_loss
        return limit is None or bool(loss <= limit + _ROUNDING * abs(limit))

    def order(self, trial: Trial) -> tuple[float, ...]:
        """A sort key for scored trials, the best first."""
        loss, size = trial.loss or 0.0, trial.bytes or 0
        if not self.fits(size):
            return 2, size, loss
        if not trial.met or self.objective == "most_accurate":
            return not trial.met, loss, size
        if self.objective == "smallest":
            return 0, size, loss
        return 0, precision_cost(trial.recipe), loss, size
