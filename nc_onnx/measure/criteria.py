"""What the user says about how a model is to be judged."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import ConfigError, suggest
from nc_onnx.graph.values import name_of
from nc_onnx.measure.declarations import Declaration, declarations_of
from nc_onnx.measure.figures import Figure
from nc_onnx.measure.readings import StatedKind
from nc_onnx.measure.rules import OutputRule
from nc_onnx.measure.rules.base import LOSS_PER_CHANGE, MAX_LOSS, TOLERANCE, Tally
from nc_onnx.numerics.grid import Array

#: From one batch's float outputs and quantized outputs, as a session lists them, to a figure.
AgreementFunction = Callable[[list[Any], list[Any]], float]


def checked_tolerance(tolerance: object) -> float:
    """Return the tolerance as a float, or raise ConfigError if it is no share."""
    if not isinstance(tolerance, Real) or not 0 < float(tolerance) < 1:
        raise ConfigError(
            f"tolerance must be a share between 0 and 1, such as 0.05 for 5%, not {tolerance!r}."
        )
    return float(tolerance)


@dataclass(frozen=True)
class Criteria:
    """How a model is to be judged.

    Attributes:
        kinds: The kinds that the user states, by output name.
        function: The user's function, which takes the place of all rules.
        tolerance: The share of answers that may change, or the relative error of numbers.
        declarations: What the model's makers say of its outputs. `of` reads them.
    """

    kinds: Mapping[str, str] = field(default_factory=dict)
    function: AgreementFunction | None = None
    tolerance: float = TOLERANCE
    declarations: tuple[Declaration, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "tolerance", checked_tolerance(self.tolerance))
        is_table = isinstance(self.kinds, Mapping)
        if not is_table or not all(isinstance(x, str) for pair in self.kinds.items() for x in pair):
            raise ConfigError(f"output_kinds maps outputs' names to kinds, not {self.kinds!r}.")
        if self.function is not None and not callable(self.function):
            raise ConfigError(f"agreement_fn must be a function, not {self.function!r}.")
        if self.kinds and self.function is not None:
            raise ConfigError("agreement_fn covers all outputs, so leave output_kinds out.")
        for kind in self.kinds.values():
            StatedKind.parse(kind)

    @property
    def max_loss(self) -> float:
        """The judge's loss up to which a model can be expected to be accurate."""
        return MAX_LOSS * (self.tolerance / TOLERANCE) ** 2

    def of(self, model: ir.Model, path: str | os.PathLike[str] | None = None) -> Criteria:
        """Return one model's criteria: the kinds of its own outputs, and what is declared of it.

        Args:
            model: The float model, or a rewritten copy with the same outputs.
            path: The model's file, whose folder may declare its task. Without one, what these
                criteria have read earlier still holds.
        """
        names = set(map(name_of, model.graph.outputs))
        kinds = {name: kind for name, kind in self.kinds.items() if name in names}
        earlier = self.declarations if path is None else ()
        return replace(self, kinds=kinds, declarations=earlier or declarations_of(model, path))

    def check_names(self, model: ir.Model) -> None:
        """Raise ConfigError if a kind is stated for an output that the model lacks."""
        outputs = [name_of(value) for value in model.graph.outputs]
        for name in sorted(self.kinds.keys() - set(outputs)):
            raise ConfigError(f"The model has no output {name!r}. {suggest(name, outputs)}")

    def check_samples(self, samples: object) -> None:
        """Raise ConfigError if there is a function, and no samples for it."""
        if self.function is not None and samples is None:
            raise ConfigError("agreement_fn needs samples to run on. Pass data= (--data).")


class OwnRule(OutputRule):
    """The user's function. The harm is how far it falls from what float scores against itself.

    So a figure may count hits or misses, as long as 0.01 of it is a hundredth of the answers.
    """

    kind = "agreement_fn"

    def __init__(self, function: AgreementFunction, tolerance: float) -> None:
        self._function = function
        self._tolerance = tolerance

    @property
    def task(self) -> str:
        return "your own task"

    @property
    def tolerance(self) -> float:
        return self._tolerance

    def score(self, want: list[Any], got: list[Any]) -> float:
        """Return the function's figure for one batch's float outputs and quantized ones."""
        figure = self._function(want, got)
        try:
            return float(figure)
        except (TypeError, ValueError):
            raise ConfigError(f"agreement_fn must return a number, not {figure!r}.") from None

    def tallies(self, score: float, perfect: float, samples: int) -> dict[str, Tally]:
        """Return a batch's tallies, given its score and the float model's against itself."""
        weight = np.array([float(samples)])
        return {
            "score": (score * weight, weight),
            "change": (abs(score - perfect) * weight, weight),
        }

    def derive(self, means: dict[str, Array]) -> dict[str, Array]:
        return {**means, "loss": LOSS_PER_CHANGE * means["change"] ** 2}

    def describe(self, figures: Mapping[str, Figure]) -> str:
        return f"your function gives {figures['score']:.4g}"
