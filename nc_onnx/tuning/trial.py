"""The record of one attempt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nc_onnx.errors import NcOnnxError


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
