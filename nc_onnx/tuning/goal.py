"""Trials, the goal that they are after, and which of two is nearer to it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from nc_onnx.errors import ConfigError, NcOnnxError, check_choice, check_positive
from nc_onnx.precision.ladder import Budget
from nc_onnx.tuning.recipes import precision_cost

Objective = Literal["first", "smallest", "most_accurate"]
LossKind = Literal["relative", "absolute"]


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


class TuningError(NcOnnxError, RuntimeError):
    """The float model cannot be scored, or no trial gave a model. `trials` has the history."""

    def __init__(self, message: str, trials: Sequence[Trial] = ()) -> None:
        super().__init__(message)
        self.trials = list(trials)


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

    @property
    def _budget(self) -> Budget:
        return Budget(self.tolerable_loss, self.max_bytes)

    def fits(self, size: int | None) -> bool:
        return self._budget.fits(size)

    def is_met(self, loss: float | None, size: int | None) -> bool:
        return self._budget.is_met(loss, size)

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
