"""Hold each verdict against the task's own figure."""

from __future__ import annotations

from typing import NamedTuple

from benchmarks import plan
from benchmarks.findings import Findings
from benchmarks.models import MODELS, WIDE

MOST_UNVERIFIED = 0.1


class Case(NamedTuple):
    model: str
    recipe: str
    harm: float
    verdict: str

    @property
    def right_verdict(self) -> str | None:
        """None where the harm lies between the task's two lines."""
        task = MODELS[self.model].task
        harm = round(self.harm, 9)
        return "accurate" if harm <= task.good else "inaccurate" if harm >= task.bad else None

    @property
    def is_wrong(self) -> bool:
        return bool(self.right_verdict) and self.verdict not in (self.right_verdict, "unverified")


def cases(findings: Findings) -> list[Case]:
    """Return the verdicts of `quantize` on our rows, and those of `compare` on the others."""
    found = []
    for model in MODELS:
        judged = (*plan.TRIAL_ROWS.get(model, ()), *plan.judged_peers(model))
        # Only a default that had data can be held to a verdict.
        steps = dict.fromkeys(plan.OUR_ROWS.get(model, ())[:1], "make")
        for recipe, step in (steps | dict.fromkeys(judged, "verdict")).items():
            scored = findings.of("score", model, recipe)
            told = findings.of(step, model, recipe)
            if scored and told:
                found.append(Case(model, recipe, scored["harm"], told["verdict"]))
    return found


def is_upheld(found: list[Case]) -> bool:
    """No verdict may be wrong, and few unverified. Of the wide tasks, only clear cases count."""
    groups = (
        [case for case in found if case.model not in WIDE],
        [case for case in found if case.model in WIDE and case.right_verdict],
    )
    is_decisive = all(
        sum(case.verdict == "unverified" for case in group) <= MOST_UNVERIFIED * len(group)
        for group in groups
    )
    return is_decisive and not any(case.is_wrong for case in found)
