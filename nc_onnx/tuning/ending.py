"""End a search: make sure of the best trial's model, and say how things stand."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.pipeline.stages import jobs_for
from nc_onnx.precision.recipes import raised_layers
from nc_onnx.tuning.goal import Goal, Trial, TuningError
from nc_onnx.tuning.recipes import key_of
from nc_onnx.tuning.runner import Entry, Order
from nc_onnx.tuning.search import OutOfBudget, Search, statistics_scope
from nc_onnx.tuning.strategies import Strategy


class Ending(Search):
    """A search that has been driven to its end. Strategies are not meant to call this part."""

    def drive(self, strategy: Strategy, *, confirm: bool) -> None:
        """With `confirm`, the best model is the one that its recipe alone gives."""
        why = "there was nothing more to try"
        try:
            strategy(self)
        except OutOfBudget as stop:
            why = str(stop)
        #: The best model's file may be gone once `explore` is left.
        self.winner, self.path, self.entry = self._winner(confirm)
        self.config = self.config_of(self.winner)
        self.statistics = self._journal.statistics(statistics_scope(self.config)) or Statistics()
        by_search = self._raised.get(key_of(self._configs[self.winner.number - 1]), [])
        self.raised_layers = [*by_search, *raised_layers(self.winner.recipe)]
        if not self.winner.met:
            self.warnings.insert(0, _miss(self.goal, self.winner, self.baseline, why))

    def _winner(self, confirm: bool) -> tuple[Trial, Path, Entry]:
        while (best := self.best) is not None:
            key = list(self._keys)[best.number - 1]
            entry = self._journal.entries[key]
            path = self._journal.model_path(entry.digest)
            is_final = path.exists() and not (confirm and entry.reused)
            if is_final or not self._rebuild(best, key, is_lost=not path.exists()):
                return best, path, entry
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
        order = Order(jobs_for(config), None, self._scores(), evaluate=evaluate, alone=True)
        attempt = next(self._executor.run([order], math.inf))
        entry = replace(attempt.entry, seconds=trial.seconds)
        again = self._trial(trial.number, config, entry, trial.description)
        if not is_lost and (again.score is None or again.met < trial.met):
            self.warnings.append(
                "The recipe gives a model whose scales differ slightly from this one's, which "
                "shared its fit with other trials. Evaluate that model before using it."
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
