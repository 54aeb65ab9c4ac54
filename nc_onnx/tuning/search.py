"""The search that a strategy drives: it runs trials, keeps to budgets and remembers the best."""

from __future__ import annotations

import hashlib
import json
import math
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import islice

from nc_onnx.config import BaseConfig, ConfigLike, as_config
from nc_onnx.errors import NcOnnxError
from nc_onnx.fitting.stages import jobs_for
from nc_onnx.precision.ranking import LayerSensitivity
from nc_onnx.tuning.goal import Goal, Trial, TuningError
from nc_onnx.tuning.journal import Journal
from nc_onnx.tuning.recipes import describe, is_staged, key_of, with_raised
from nc_onnx.tuning.runner import MODEL_FILE, TOO_LARGE, Attempt, Entry, Order, Runner, explain
from nc_onnx.tuning.sensitivity import measure_layers
from nc_onnx.tuning.speed import Timer

# Trials share statistics only if they agree on these, which change what calibration sees.
_CALIBRATION_FIELDS = ("calibration_sampling_size", "providers", "execution_provider")
_RANKED_BLIND = (
    "Layers were ranked on random inputs, so more may have been raised than the goal needs. Give "
    "data (--data) to do better."
)


class OutOfBudget(BaseException):
    """Ends the strategy. Not an Exception, so that a strategy cannot swallow it by accident."""


class Search:
    """What a strategy is given. A call that would exceed a budget ends the strategy."""

    def __init__(
        self,
        executor: Runner,
        journal: Journal,
        goal: Goal,
        configs: list[BaseConfig] | None,
        max_trials: int,
        deadline: float,
        timer: Timer | None,
    ) -> None:
        self.goal = goal
        #: The user's configs, expanded, or None if they gave none.
        self.configs = configs
        self.has_data = executor.workload.samples is not None
        self.trials: list[Trial] = []
        #: Sentences for the report's warnings.
        self.warnings: list[str] = []
        self._workload = executor.workload
        self._executor = executor
        self._journal = journal
        self._max_trials = max_trials
        self._deadline = deadline
        self._timer = timer
        self._float_ms: float | None = None
        self._keys: dict[str, int] = {}
        self._configs: list[BaseConfig] = []
        self._raised: dict[str, list[str]] = {}
        #: The float model's score.
        self.baseline = self._find_baseline()

    @property
    def best(self) -> Trial | None:
        return self.goal.best_of(self.trials)

    def run(self, config: ConfigLike, description: str | None = None) -> Trial:
        """Build and score one config. A repeated config gives its earlier trial."""
        return next(self._wave([as_config(config)], description))

    def run_all(self, configs: Iterable[ConfigLike]) -> Iterator[Trial]:
        """The trials of `configs`, in order. On a cluster, several run at once."""
        waiting = map(as_config, configs)
        while True:
            # The first trial goes alone, so that the others can use its calibration.
            alone = self.has_data and not self._journal.entries
            wave = list(islice(waiting, 1 if alone else self._executor.width()))
            if not wave:
                return
            yield from self._wave(wave)

    def config_of(self, trial: Trial) -> BaseConfig:
        """The config that a trial ran, with any automatic choices made."""
        asked = self._configs[trial.number - 1]
        return asked if asked.to_recipe() == trial.recipe else as_config(trial.recipe)

    def raised(self, trial: Trial, layers: dict[str, str]) -> BaseConfig:
        """A trial's config, with layers given the forms "blockwise", "float_compute" or "fp32"."""
        config = with_raised(self.config_of(trial), layers)
        self._raised[key_of(config)] = list(layers)
        return config

    def rank(
        self, config: ConfigLike, only: Collection[str] | None = None
    ) -> list[LayerSensitivity]:
        """The layers that `config` quantizes, the most harmful first. Costs no evaluation."""
        config = as_config(config)
        key = json.dumps([key_of(config), only and sorted(only)])
        stored = self._journal.rankings.get(key)
        # One that an earlier release stored does not say what the safer forms would leave.
        if stored is None or (stored and not stored[0].safer and is_staged(config)):
            self._require_budget()
            statistics = self._journal.statistics(statistics_scope(config))
            try:
                ranking = measure_layers(self._workload, config, statistics, only, self._deadline)
            except TimeoutError:
                raise OutOfBudget("the time budget ran out") from None
            except NcOnnxError as error:
                self.warnings.append(f"The layers could not be ranked: {error}")
                return []
            self._journal.rankings[key] = ranking
            self._journal.save()
        if self._workload.real_samples is None and _RANKED_BLIND not in self.warnings:
            self.warnings.append(_RANKED_BLIND)
        return self._journal.rankings[key]

    def _find_baseline(self) -> float:
        if self._journal.baseline is None:
            try:
                baseline, figures = self._executor.baseline((self.configs or [])[:1])
            except Exception as error:  # the evaluation may raise anything
                message = f"The float model could not be evaluated. {explain(error)}"
                raise TuningError(message) from error
            self._journal.start(baseline, figures)
            return baseline
        return self._journal.baseline

    def _require_budget(self, *, free: bool = False) -> None:
        if len(self.trials) >= self._max_trials:
            raise OutOfBudget(f"max_trials ({self._max_trials}) was reached")
        took = [trial.seconds for trial in self.trials if trial.score is not None]
        # Until a trial has given a model, there would be nothing to return.
        if took and not free and time.monotonic() + min(took) > self._deadline:
            raise OutOfBudget("the time budget ran out")

    def _wave(self, configs: list[BaseConfig], description: str | None = None) -> Iterator[Trial]:
        keys = [key_of(config) for config in configs]
        new = {k: c for k, c in zip(keys, configs, strict=True) if k not in self._keys}
        affordable = list(new)[: self._max_trials - len(self.trials)]
        orders = {k: self._order(new[k]) for k in affordable if not self._is_finished(k)}
        deadline = self._deadline if self.best else math.inf
        attempts = self._executor.run(list(orders.values()), deadline)
        started = False
        for key, config in zip(keys, configs, strict=True):
            if key not in self._keys:
                self._require_budget(free=started or key not in orders)
                if key in orders:
                    if not started and self.goal.is_about_speed:
                        attempts = iter(list(attempts))  # workers may share this machine
                    started = True
                    if (attempt := next(attempts, None)) is None:
                        raise OutOfBudget("the time budget ran out")
                    self._record(key, config, attempt)
                self._keys[key] = len(self.trials)
                self._configs.append(config)
                entry = self._journal.entries[key]
                self.trials.append(self._trial(len(self.trials) + 1, config, entry, description))
            yield self.trials[self._keys[key]]

    def _is_finished(self, key: str) -> bool:
        entry = self._journal.entries.get(key)
        if entry is not None and entry.error == TOO_LARGE:  # perhaps under an earlier limit
            return not self.goal.fits(entry.report["quantized_bytes"])
        if entry is not None and entry.score is not None and self.goal.is_about_speed:
            return self._timer is not None and self._timer.can_use(entry.timing)
        return entry is not None

    def _scores(self) -> dict[str, float]:
        entries = self._journal.entries.values()
        return {entry.digest: entry.score for entry in entries if entry.score is not None}

    def _order(self, config: BaseConfig) -> Order:
        has_fit = any(t.score is not None and self.goal.fits(t.bytes) for t in self.trials)
        return Order(
            jobs_for(config),
            self._journal.statistics(statistics_scope(config)),
            self._scores(),
            (has_fit and self.goal.max_bytes) or math.inf,
        )

    def _trial(self, number: int, config: BaseConfig, entry: Entry, text: str | None) -> Trial:
        loss = None if entry.score is None else self.goal.loss_of(entry.score, self.baseline)
        size = entry.report.get("quantized_bytes")
        recipe = config.to_recipe()
        ran = entry.report.get("recipe", recipe)
        text = text or describe(config) + ("" if ran == recipe else f": {' + '.join(ran)}")
        trial = Trial(number, text, ran, entry.score, loss, size, False, entry.error, entry.seconds)
        if entry.timing is not None and self._timer and self._timer.is_local(entry.timing):
            speedup = entry.timing.speedup
            self._float_ms = self._float_ms or entry.timing.float_ms
            spread = entry.timing.interval
            latency = self._float_ms / speedup
            trial = replace(trial, speedup=speedup, speedup_range=spread, latency_ms=latency)
        met = self.goal.is_met(loss, size, trial.speedup)
        return replace(trial, met=met, figures=dict(entry.figures))

    def _completed(self, config: BaseConfig, attempt: Attempt) -> Entry:
        """The attempt's entry with its timing. Equal models share their figures and timing."""
        entry = attempt.entry
        start = time.monotonic()
        if entry.score is None or attempt.folder is None:
            return entry
        twins = [twin for twin in self._journal.entries.values() if twin.digest == entry.digest]
        entry.figures = entry.figures or next((t.figures for t in twins if t.figures), {})
        if (timer := self._timer) is None:
            return entry
        known = next((twin.timing for twin in twins if timer.can_use(twin.timing)), None)
        try:
            entry.timing = known or timer.time(attempt.folder / MODEL_FILE, config)
        except NcOnnxError as error:  # eval_fn may know how to run a model that we cannot
            if self.goal.is_about_speed:
                entry.score = None
                entry.error = f"It could not be timed: {error}"
        entry.seconds += time.monotonic() - start
        return entry

    def _record(self, key: str, config: BaseConfig, attempt: Attempt) -> None:
        """Write the trial down, and keep its model only if it is the best so far."""
        journal = self._journal
        journal.keep_statistics(statistics_scope(config), attempt.statistics)
        entry = journal.entries[key] = self._completed(config, attempt)
        scored = [entry for entry in journal.entries.values() if entry.score is not None]
        leader = self.goal.best_of(self._trial(n, config, e, "") for n, e in enumerate(scored))
        best = leader and scored[leader.number]
        if attempt.folder is not None:
            if best is entry:
                journal.keep_model(entry.digest, attempt.folder)
            shutil.rmtree(attempt.folder, ignore_errors=True)
        journal.save()
        journal.drop_models(e.digest for e in scored if best and e.digest != best.digest)


def statistics_scope(config: BaseConfig) -> str:
    """A name that is the same for configs which may share their statistics."""
    settings = {
        f"{name}={value!r}"
        for part in config.parts
        for name in _CALIBRATION_FIELDS
        if (value := getattr(part, name, None)) is not None
    }
    return hashlib.sha256(repr(sorted(settings)).encode()).hexdigest()[:16]
