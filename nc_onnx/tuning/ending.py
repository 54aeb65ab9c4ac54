"""End a search: make sure of the best trial's model, and say how things stand."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.fitting.stages import jobs_for
from nc_onnx.precision.recipes import raised_layers
from nc_onnx.tuning.goal import Goal, Trial, TuningError
from nc_onnx.tuning.recipes import key_of
from nc_onnx.tuning.runner import Entry, Order
from nc_onnx.tuning.search import OutOfBudget, Search, statistics_scope
from nc_onnx.tuning.strategies import Strategy

_SHARED_FIT = (
    "The recipe may give a model whose scales differ slightly from this one's, which shared its "
    "fit with other trials. Evaluate that model before using it."
)


class Ending(Search):
    """A search that has been driven to its end. Strategies are not meant to call this part."""

    def drive(self, strategy: Strategy, *, confirm: bool) -> None:
        """With `confirm`, the best model is the one that its recipe alone gives."""
        why = "there was nothing more to try"
        self.interrupted = False
        try:
            try:
                strategy(self)
            except OutOfBudget as stop:
                why = str(stop)
            found = self._winner(confirm)
        except KeyboardInterrupt:
            if self.best is None:
                raise
            why, self.interrupted, found = "it was interrupted", True, self._winner(confirm=False)
            self.warnings.append("The search was interrupted. This is the best model so far.")
            if confirm and found[2].reused:
                self.warnings.append(_SHARED_FIT)
        #: The best model's file may be gone once `explore` is left.
        self.winner, self.path, self.entry = found
        self.baseline_figures = self._journal.baseline_figures
        self.config = self.config_of(self.winner)
        self.statistics = self._journal.statistics(statistics_scope(self.config)) or Statistics()
        by_search = self._raised.get(key_of(self._configs[self.winner.number - 1]), [])
        self.raised_layers = [*by_search, *raised_layers(self.winner.recipe)]
        if not self.winner.met:
            self.warnings.insert(0, _miss(self.goal, self.winner, self.baseline, why))
        self.warnings.extend(_doubts(self.goal, self.winner))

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
        config = self.config_of(trial)
        journal = self._journal
        evaluate = is_lost or len(self.trials) < self._max_trials
        order = Order(jobs_for(config), None, self._scores(), evaluate=evaluate, alone=True)
        attempt = next(self._executor.run([order], math.inf))
        entry = replace(self._completed(config, attempt), seconds=trial.seconds)
        again = self._trial(trial.number, config, entry, trial.description)
        if not is_lost and (again.score is None or again.met < trial.met):
            self.warnings.append(_SHARED_FIT)
            return False
        if attempt.folder is not None and again.score is not None:
            journal.keep_model(entry.digest, attempt.folder)
        replaced = journal.entries[key]
        journal.entries[key] = entry
        self.trials[trial.number - 1] = again
        journal.save()
        journal.drop_models({replaced.digest} - {entry.digest})
        return True


def _miss(goal: Goal, best: Trial, baseline: float, why: str) -> str:
    if not goal.fits(best.bytes):
        found = f"takes {best.bytes:,} bytes where {goal.max_bytes:,} are allowed"
    elif not goal.is_fast_enough(best.speedup):
        found = f"has {best.speedup:.2f} times float's speed where {goal.min_speedup} is needed"
    else:
        found = (
            f"scores {best.score:.6g} against the float model's {baseline:.6g}, a loss of "
            f"{best.loss:.3g} where {goal.tolerable_loss} is tolerable"
        )
    return f"The goal was not met: the best model {found}. The search ended because {why}."


def _doubts(goal: Goal, best: Trial) -> Iterator[str]:
    low, high = best.speedup_range or (0, 0)
    if goal.min_speedup is not None and low < goal.min_speedup <= high:
        yield (
            f"The best model's speedup lies between {low:.2f} and {high:.2f}, so noise may have "
            f"decided whether it reaches {goal.min_speedup}. Tune again on a quieter machine."
        )
