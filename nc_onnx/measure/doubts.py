"""Doubts: the reasons why good figures are not enough to call a model accurate."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nc_onnx.measure.figures import Word

#: The verdicts in order. Where there are several, the gravest holds.
GRAVITY: dict[Word, int] = {"accurate": 0, "unverified": 1, "inaccurate": 2}


@dataclass(frozen=True)
class Doubt:
    """A weakness of the evidence. With any doubt, the verdict is "unverified" at best."""

    #: A clause that can follow "but", such as "the float model gives only zeros".
    reason: str
    #: Whether bad figures prove nothing either, as when the samples are random.
    voids_failure: bool = False
    #: The highest loss that it voids in a chain, where other models add their own errors.
    explained_loss: float = math.inf
    #: Whether it is about the model's error, so that a more precise model may be free of it.
    is_imprecision: bool = False


def conclude(findings: Sequence[tuple[Word, str]], doubts: Iterable[Doubt]) -> tuple[Word, str]:
    """Reach a verdict: the gravest of what was measured, lowered by any doubt that applies.

    Args:
        findings: Each measurement's verdict and reason. Of equally grave ones, the first is given.
        doubts: The weaknesses of the evidence. The reason names the first that applies.
    """
    verdict, reason = max(findings, key=lambda finding: GRAVITY[finding[0]])
    for doubt in doubts:
        if verdict == "accurate" or (verdict == "inaccurate" and doubt.voids_failure):
            return "unverified", f"{reason}, but {doubt.reason}"
    return verdict, reason
