"""The model, data and settings that all trials share, and their latest fits."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import BaseConfig, ComposableConfig
from nc_onnx.data import Samples
from nc_onnx.fitting.fit import fit
from nc_onnx.fitting.fitted import Fitted
from nc_onnx.fitting.settings import Arguments, Settings
from nc_onnx.fitting.stages import Job
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.source import Source
from nc_onnx.precision.recipes import raised_layers
from nc_onnx.tuning.recipes import fit_key

# Each holds a copy of the weights. Two serve a ladder that starts from the last trial but one.
_FITS_KEPT = 2


@dataclass(frozen=True)
class Workload:
    model: ir.Model
    source: Source
    arguments: Arguments
    samples: Samples | None
    #: What a built-in metric scores on.
    eval_samples: Samples | None = None
    _fits: list[Fitted] = field(default_factory=list)

    @property
    def real_samples(self) -> Samples | None:
        """The caller's samples to measure on: those for calibration, or else those for scoring."""
        return self.samples or self.eval_samples

    def settings(self, *configs: BaseConfig) -> Settings:
        return Settings(ComposableConfig(list(configs)).parts, self.arguments)

    def fit(self, jobs: list[Job], statistics: Statistics | None = None) -> Fitted:
        """A new fit, which later trials may build on."""
        del self._fits[: 1 - _FITS_KEPT]
        settings = self.settings(*(config for _, config in jobs))
        self._fits.append(
            fit(jobs, copy_model(self.model), self.source, settings, self.samples, statistics)
        )
        return self._fits[-1]

    def earlier_fit(self, jobs: list[Job]) -> Fitted | None:
        """One that lacks only some of the layers that these jobs name."""
        config = ComposableConfig([config for _, config in jobs])
        named = raised_layers(config.to_recipe()).keys()
        for fitted in reversed(self._fits):
            is_same = fitted.jobs and fit_key(fitted.recipe) == fit_key(config)
            if is_same and raised_layers(fitted.recipe.to_recipe()).keys() <= named:
                return fitted
        return None
