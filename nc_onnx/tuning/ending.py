"""End a search: make sure of the best trial's model, and say how things stand."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import BaseConfig
from nc_onnx.pipeline.dispatch import jobs_for
from nc_onnx.tuning.goal import Goal
from nc_onnx.tuning.journal import Entry
from nc_onnx.tuning.recipes import key_of, raised_layers
from nc_onnx.tuning.runner import Order
from nc_onnx.tuning.search import OutOfBudget, Search, statistics_scope
from nc_onnx.tuning.strategies import Strategy
from nc_onnx.tuning.trial import Trial, TuningError


@dataclass(frozen=True)
class Ending:
    best: Trial
    config: BaseConfig
    raised_layers: list[str]
    #: The best model's file, which may be gone once `explore` is left, and its report as built.
    path: Path
    report: dict[str, Any]
    statistics: Statistics
    baseline: float
    trials: list[Trial]
    warnings: list[str]


class DrivenSearch(Search):
    """A search, with the part that strategies are not meant to call."""

    def drive(self, strategy: Strategy, *, confirm: bool) -> Ending:
        """With `confirm`, the best model is the one that its recipe alone gives."""
        why = "there was nothing more to try"
        try:
            strategy(self)
        except OutOfBudget as stop:
            why = str(stop)
        best, path, report = self._winner(confirm)
        config = self.config_of(best)
        by_search = self._raised.get(key_of(self._configs[best.number - 1]), [])
        missed = [] if best.met else [_miss(self.goal, best, self.baseline, why)]
        return Ending(
            best,
            config,
            list(dict.fromkeys([*by_search, *raised_layers(best.recipe)])),
            path,
            report,
            self._journal.statistics(statistics_scope(config)) or Statistics(),
            self.baseline,
            self.trials,
            [*missed, *self.warnings],
        )

    def _winner(self, confirm: bool) -> tuple[Trial, Path, dict[str, Any]]:
        """The winner, its model's path and its report."""
        while (best := self.best) is not None:
            key = list(self._keys)[best.number - 1]
            entry = self._journal.entries[key]
            path = self._journal.model_path(entry.digest)
            if path.exists() and not (confirm and entry.reused):
                return best, path, entry.report
            if not self._rebuild(best, key, is_lost=not path.exists()):
                return best, path, entry.report
        causes = "; ".join(dict.fromkeys(trial.error for trial in self.trials))
        raise TuningError(
            f"None of the {len(self.trials)} trial(s) gave a model. {causes or 'Try a config.'}",
            self.trials,
        )

    def _rebuild(self, trial: Trial, key: str, *, is_lost: bool) -> bool:
        """Replace a trial by what `quantize` makes of its recipe alone. False if it must stay.

        Which tensors a calibration run exposes changes onnxruntime's fusions, and so the last
        bits of a range. A model made from other trials' statistics may differ by that much.
        """
        config, journal = self.config_of(trial), self._journal
        evaluate = is_lost or len(self.trials) < self._max_trials
        order = Order(jobs_for(config), None, self._scores(), evaluate=evaluate)
        attempt = next(self._executor.run([order], math.inf))
        entry = replace(Entry.of(attempt, reused=False), seconds=trial.seconds)
        again = self._trial(trial.number, config, entry, trial.description)
        if not is_lost and (again.score is None or again.met < trial.met):
            self.warnings.append(
                "The recipe gives a model whose scales differ slightly from this one's, which "
                "shared its calibration with other trials. Evaluate that model before using it."
            )
            return False
        if attempt.folder is not None and again.score is not None:
            journal.keep_model(entry.digest, attempt.folder)
        replaced, journal.entries[key] = journal.entries[key], entry
        self.trials[trial.number - 1] = again
        journal.save()
        journal.drop_models({replaced.digest} - {entry.digest})
        return True


def _miss(goal: Goal, best: Trial, baseline: float, why: str) -> str:
    found = (
        f"scores {best.score:.6g} against the float model's {baseline:.6g}, a loss of "
        f"{best.loss:.3g} where {goal.tolerable_loss} is tolerable"
        if goal.fits(best.bytes)
        else f"takes {best.bytes:,} bytes where {goal.max_bytes:,} are allowed"
    )
    return f"The goal was not met: the best model {found}. The search ended because {why}."
