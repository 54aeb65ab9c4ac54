"""The trials of one search: running them within the limits, and making sure of the best."""

from __future__ import annotations

import functools
import hashlib
import inspect
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import BaseConfig, as_config
from nc_onnx.errors import NcOnnxError
from nc_onnx.fitting.stages import jobs_for
from nc_onnx.tuning.goal import Goal, Trial, TuningError
from nc_onnx.tuning.journal import Journal
from nc_onnx.tuning.recipes import describe, key_of, statistics_scope
from nc_onnx.tuning.runner import Attempt, Entry, Order, Runner, explain
from nc_onnx.tuning.scorers import Scored
from nc_onnx.tuning.speed import Timer

SHARED_FIT = (
    "The recipe may give a model whose scales differ slightly from this one's, which shared its "
    "calibration with other trials. Evaluate that model before using it."
)


class OutOfBudget(BaseException):
    """Ends the strategy. Not an Exception, so that a strategy cannot swallow it by accident."""


@dataclass(frozen=True)
class Winner:
    """The best trial of a search, with its model."""

    trial: Trial
    model: ir.Model
    entry: Entry


class Trials:
    """Runs configs as trials, and keeps them in the journal. A strategy sees it as a `Search`.

    Args:
        runner: It builds and scores the models.
        journal: It may hold the trials of an earlier run.
        goal: What the search is after.
        max_trials: The most configs to try.
        deadline: The `time.monotonic()` by which trials must end.
        timer: It times each model, or is None if they are not to be timed.
        first: The user's first config, if any. The float model is scored on its providers.
    """

    def __init__(
        self,
        runner: Runner,
        journal: Journal,
        goal: Goal,
        max_trials: int,
        deadline: float,
        timer: Timer | None,
        first: list[BaseConfig],
    ) -> None:
        self.runner = runner
        self.journal = journal
        self.goal = goal
        self.deadline = deadline
        self.finished: list[Trial] = []
        #: Sentences for the report's warnings.
        self.warnings: list[str] = []
        self._max_trials = max_trials
        self._timer = timer
        self._float_ms: float | None = None
        #: The config that each trial was asked to run, and each trial's place by that one's key.
        self._asked: list[BaseConfig] = []
        self._places: dict[str, int] = {}
        #: The float model's score.
        self.baseline = self._find_baseline(first)

    @property
    def best(self) -> Trial | None:
        return self.goal.best_of(self.finished)

    def asked_of(self, trial: Trial) -> BaseConfig:
        """The config that a trial was asked to run, before any automatic choice."""
        return self._asked[trial.number - 1]

    def config_of(self, trial: Trial) -> BaseConfig:
        """The config that a trial ran, with any automatic choices made."""
        asked = self.asked_of(trial)
        return asked if asked.to_recipe() == trial.recipe else as_config(trial.recipe)

    def statistics(self, config: BaseConfig) -> Statistics | None:
        """The statistics that earlier trials collected, as far as they hold for this config."""
        return self.journal.statistics(statistics_scope(config))

    def require_budget(self, *, free: bool = False) -> None:
        """Raise OutOfBudget unless there is room for one more trial. A `free` one takes no time."""
        if len(self.finished) >= self._max_trials:
            raise OutOfBudget(f"max_trials ({self._max_trials}) was reached")
        took = [trial.seconds for trial in self.finished if trial.score is not None]
        # Until a trial has given a model, there would be nothing to return.
        if took and not free and time.monotonic() + min(took) > self.deadline:
            raise OutOfBudget("the time budget ran out")

    def run(self, configs: list[BaseConfig], description: str | None = None) -> Iterator[Trial]:
        """The trials of these configs, which may run at once. Finished ones are not run again."""
        keys = [key_of(config) for config in configs]
        new = {k: config for k, config in zip(keys, configs, strict=True) if k not in self._places}
        affordable = list(new)[: self._max_trials - len(self.finished)]
        orders = {key: self._order(new[key]) for key in affordable if not self._is_stored(key)}
        deadline = self.deadline if self.best else math.inf
        attempts = self.runner.run(list(orders.values()), deadline)
        started = False
        for key, config in zip(keys, configs, strict=True):
            if key not in self._places:
                self.require_budget(free=started or key not in orders)
                if key in orders:
                    if not started and self.goal.is_about_speed:
                        # Workers may share this machine, so all must finish before any timing.
                        attempts = iter(list(attempts))
                    started = True
                    if (attempt := next(attempts, None)) is None:
                        raise OutOfBudget("the time budget ran out")
                    self._record(key, config, attempt)
                self._places[key] = len(self.finished)
                self._asked.append(config)
                number = len(self.finished) + 1
                entry = self.journal.entries[key]
                self.finished.append(self._trial(number, config, entry, description))
            yield self.finished[self._places[key]]

    def winner(self, *, confirm: bool) -> Winner:
        """The best trial. With `confirm`, its model is the one that its recipe alone gives."""
        while (best := self.best) is not None:
            key = key_of(self.asked_of(best))
            entry = self.journal.entries[key]
            model = self.journal.model(entry.digest)
            if model is None:
                self._rebuild(best, key, is_lost=True)
            elif not (confirm and entry.reused and self._rebuild(best, key, is_lost=False)):
                return Winner(best, model, entry)
        causes = "; ".join(dict.fromkeys(trial.error for trial in self.finished))
        raise TuningError(
            f"None of the {len(self.finished)} trial(s) gave a model. {causes or 'Try a config.'}",
            self.finished,
        )

    def _score(self, model: ir.Model | None, configs: list[BaseConfig]) -> Scored:
        try:
            return self.runner.score(model, configs)
        except Exception as error:  # The evaluation may raise anything.
            subject = "The float model" if model is None else "The work folder's best model"
            raise TuningError(f"{subject} could not be evaluated. {explain(error)}") from error

    def _find_baseline(self, first: list[BaseConfig]) -> float:
        """Score the float model. Stored trials stand only if the scoring is still the same."""
        journal = self.journal
        baseline, figures = self._score(None, first)
        scorer = self.runner.scorer
        functions = scorer.function, self.runner.workload.run.arguments.agreement_fn
        scoring = {"code": _code_of(functions), "other files": scorer.others}
        changed = {key for key, now in scoring.items() if journal.scoring.get(key, now) != now}
        if any(entry.score is not None for entry in journal.entries.values()):
            is_same = "other files" in changed or self._scores_as_before(baseline)
            if not is_same and any(functions):
                raise journal.refusal(["scores: its scoring function was another, or has changed"])
            if changed or not is_same:  # Our own metric may have changed too, since a release.
                journal.forget_trials()
        journal.scoring = scoring
        if journal.baseline is None or not journal.entries:
            journal.start(baseline, figures)
            return baseline
        return journal.baseline

    def _scores_as_before(self, baseline: float) -> bool:
        """Whether the float model and the stored best one get their stored scores again.

        A function may change through its globals or the files that it reads, which only its
        behaviour shows.
        """
        stored = self.journal.baseline
        if stored is None or not self.goal.is_same_score(stored, baseline, stored):
            return False
        reference = self.runner.workload.run.model
        for entry in self.journal.entries.values():
            if entry.score is not None and (model := self.journal.model(entry.digest)):
                config = as_config(entry.report["recipe"])
                score, _ = self._score(entry.judged(model, reference), [config])
                return self.goal.is_same_score(entry.score, score, stored)
        return True

    def _is_stored(self, key: str) -> bool:
        """Whether the journal has all that this goal needs to know of a config."""
        entry = self.journal.entries.get(key)
        if entry is not None and entry.too_large:  # That may have been under an earlier limit.
            return not self.goal.fits(entry.report["quantized_bytes"])
        if entry is not None and entry.score is not None and self.goal.is_about_speed:
            return self._timer is not None and self._timer.can_use(entry.timing)
        return entry is not None

    def _scores(self) -> dict[str, float]:
        entries = self.journal.entries.values()
        return {entry.digest: entry.score for entry in entries if entry.score is not None}

    def _order(self, config: BaseConfig) -> Order:
        # A model that is too large is still scored while there is no other to return.
        has_fit = any(t.score is not None and self.goal.fits(t.bytes) for t in self.finished)
        max_bytes = (has_fit and self.goal.max_bytes) or math.inf
        return Order(jobs_for(config), self.statistics(config), self._scores(), max_bytes)

    def _trial(self, number: int, config: BaseConfig, entry: Entry, text: str | None) -> Trial:
        """A journal's entry as this goal sees it."""
        loss = None if entry.score is None else self.goal.loss_of(entry.score, self.baseline)
        size = entry.report.get("quantized_bytes")
        recipe = config.to_recipe()
        ran = entry.report.get("recipe", recipe)
        text = text or describe(config) + ("" if ran == recipe else f": {' + '.join(ran)}")
        trial = Trial(number, text, ran, entry.score, loss, size, False, entry.error, entry.seconds)
        timing = entry.timing
        if timing is not None and self._timer and self._timer.is_local(timing):
            self._float_ms = self._float_ms or timing.float_ms
            trial = replace(
                trial,
                speedup=timing.speedup,
                speedup_range=timing.interval,
                latency_ms=self._float_ms / timing.speedup,
            )
        met = self.goal.is_met(loss, size, trial.speedup)
        return replace(trial, met=met, figures=dict(entry.figures))

    def _completed(self, config: BaseConfig, attempt: Attempt) -> Entry:
        """The attempt's entry with its timing. Equal models share their figures and timing."""
        entry = attempt.entry
        start = time.monotonic()
        if entry.score is None or attempt.model is None:
            return entry
        twins = [twin for twin in self.journal.entries.values() if twin.digest == entry.digest]
        entry.figures = entry.figures or next((t.figures for t in twins if t.figures), {})
        if (timer := self._timer) is None:
            return entry
        known = next((twin.timing for twin in twins if timer.can_use(twin.timing)), None)
        model = entry.judged(attempt.model, self.runner.workload.run.model)
        try:
            entry.timing = known or timer.time(model, config)
        except NcOnnxError as error:  # The user's function may run a model that we cannot.
            if self.goal.is_about_speed:
                entry.score = None
                entry.error = f"It could not be timed: {error}"
        entry.seconds += time.monotonic() - start
        return entry

    def _record(self, key: str, config: BaseConfig, attempt: Attempt) -> None:
        """Write the trial down, and keep its model only if it is the best so far."""
        journal = self.journal
        journal.keep_statistics(statistics_scope(config), attempt.statistics)
        entry = self._completed(config, attempt)
        journal.entries[key] = entry
        scored = [each for each in journal.entries.values() if each.score is not None]
        leader = self.goal.best_of(self._trial(n, config, e, "") for n, e in enumerate(scored))
        best = leader and scored[leader.number]
        if best is entry and attempt.model is not None:
            journal.keep_model(entry.digest, attempt.model)
        journal.save()
        journal.drop_models(each.digest for each in scored if best and each.digest != best.digest)

    def _rebuild(self, trial: Trial, key: str, *, is_lost: bool) -> bool:
        """Replace a trial by what `quantize` makes of its recipe alone. False if it must stay.

        Which tensors a calibration run exposes changes onnxruntime's fusions, and so the last
        bits of a range. A model made from other trials' statistics may differ by that much.
        """
        config = self.config_of(trial)
        journal = self.journal
        evaluate = is_lost or len(self.finished) < self._max_trials
        # A lost model's score is from an earlier run, and the winner's must be from this one.
        scores = {} if is_lost else self._scores()
        order = Order(jobs_for(config), None, scores, evaluate=evaluate, alone=True)
        attempt = next(self.runner.run([order], math.inf))
        entry = replace(self._completed(config, attempt), seconds=trial.seconds)
        again = self._trial(trial.number, config, entry, trial.description)
        if not is_lost and (again.score is None or again.met < trial.met):
            self.warnings.append(SHARED_FIT)
            return False
        if attempt.model is not None and again.score is not None:
            journal.keep_model(entry.digest, attempt.model)
        replaced = journal.entries[key]
        journal.entries[key] = entry
        self.finished[trial.number - 1] = again
        journal.save()
        journal.drop_models({replaced.digest} - {entry.digest})
        return True


def _code_of(functions: Iterable[Any]) -> str:
    """A hash of the source of the user's functions, as far as Python can show it."""
    sources = []
    for function in filter(None, functions):
        while isinstance(function, functools.partial):
            function = function.func
        subject = function if inspect.isroutine(function) else type(function)
        try:
            sources.append(inspect.getsource(subject))
        except (OSError, TypeError):
            sources.append(subject.__qualname__)
    return hashlib.sha256(repr(sources).encode()).hexdigest()[:16]
