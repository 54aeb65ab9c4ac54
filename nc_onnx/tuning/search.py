"""The search as a strategy sees it."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from nc_onnx.config import BaseConfig, ConfigLike, as_config
from nc_onnx.errors import NcOnnxError
from nc_onnx.precision.ranking import LayerSensitivity
from nc_onnx.tuning.goal import Trial
from nc_onnx.tuning.recipes import is_staged, key_of, with_raised
from nc_onnx.tuning.sensitivity import rank_on
from nc_onnx.tuning.trials import OutOfBudget, Trials

_RANKED_BLIND = (
    "Layers were ranked on random inputs, so more may have higher precision than the goal needs. "
    "Give data (--data) to do better."
)


class Search:
    """What a strategy is given. A call that would exceed a budget ends the strategy.

    Attributes:
        goal: The limits on loss, size and speed, and the objective.
        configs: The user's configs with their alternatives expanded, or None if they gave none.
        has_data: Whether there are samples for calibration.
        baseline: The float model's score.
        trials: The trials so far.
        warnings: Sentences for the report's warnings.
    """

    def __init__(self, trials: Trials, configs: list[BaseConfig] | None) -> None:
        self._trials = trials
        self._workload = trials.runner.workload
        self.goal = trials.goal
        self.configs = configs
        self.has_data = self._workload.run.samples is not None
        self.baseline = trials.baseline
        self.trials = trials.finished
        self.warnings = trials.warnings
        #: The layers that `raised` named, by the key of the config that it returned.
        self.raised_layers: dict[str, list[str]] = {}

    @property
    def best(self) -> Trial | None:
        """The trial that is nearest to the goal, or None if none has a score."""
        return self._trials.best

    def run(self, config: ConfigLike, description: str | None = None) -> Trial:
        """Build and score one config. A repeated config gives its earlier trial.

        Args:
            config: A config in any form that `quantize` takes.
            description: What the report calls the trial. By default, the config's changed fields.
        """
        return next(self._trials.run([as_config(config)], description))

    def run_all(self, configs: Iterable[ConfigLike]) -> Iterator[Trial]:
        """The trials of `configs`, in order. On a cluster, several run at once."""
        waiting = map(as_config, configs)
        while True:
            # The first trial goes alone, so that the others can use its calibration.
            alone = self.has_data and not self._trials.journal.entries
            wave = list(islice(waiting, 1 if alone else self._trials.runner.width()))
            if not wave:
                return
            yield from self._trials.run(wave)

    def config_of(self, trial: Trial) -> BaseConfig:
        """The config that a trial ran, with any automatic choices made."""
        return self._trials.config_of(trial)

    def raised(self, trial: Trial, layers: dict[str, str]) -> BaseConfig:
        """A trial's config with some layers in safer forms.

        Args:
            trial: The trial to start from.
            layers: "blockwise", "float_compute" or "fp32", by the name of the layer.
        """
        config = with_raised(self.config_of(trial), layers)
        self.raised_layers[key_of(config)] = list(layers)
        return config

    def rank(
        self, config: ConfigLike, only: Collection[str] | None = None
    ) -> list[LayerSensitivity]:
        """The layers that a config quantizes, the most harmful first. It costs no evaluation.

        Args:
            config: A config in any form that `quantize` takes.
            only: The names of the layers to rank. By default, all.
        """
        config = as_config(config)
        trials = self._trials
        key = json.dumps([key_of(config), only and sorted(only)])
        stored = trials.journal.rankings.get(key)
        # A ranking of format version 1 does not say what the safer forms would leave.
        if stored is None or (stored and not stored[0].safer and is_staged(config)):
            trials.require_budget()
            statistics = trials.statistics(config)
            try:
                stored = rank_on(self._workload, config, statistics, only, trials.deadline)
            except TimeoutError:
                raise OutOfBudget("the time budget ran out") from None
            except NcOnnxError as error:
                self.warnings.append(f"The layers could not be ranked: {error}")
                return []
            trials.journal.rankings[key] = stored
            trials.journal.save()
        if self._workload.real_samples is None and _RANKED_BLIND not in self.warnings:
            self.warnings.append(_RANKED_BLIND)
        return stored
