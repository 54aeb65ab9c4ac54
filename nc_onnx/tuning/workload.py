"""What all the trials on one model share: its run, its latest fits, and the float outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import BaseConfig
from nc_onnx.data import Samples
from nc_onnx.errors import DataError
from nc_onnx.fitting.fitted import Fitted
from nc_onnx.fitting.stages import Job, config_of
from nc_onnx.measure.judge import Judge
from nc_onnx.precision.recipes import raised_layers
from nc_onnx.run.candidate import Candidate
from nc_onnx.run.run import Run
from nc_onnx.tuning.recipes import fit_key

# Each fit holds a copy of the weights. Two serve a search that goes on from its last trial but one.
_FITS_KEPT = 2


@dataclass(frozen=True)
class Workload:
    """Builds many quantized models from one run, and reuses what they have in common."""

    run: Run
    #: The float model's file, if the user gave one.
    float_path: str | None = None
    #: The latest fits, the oldest first.
    fits: list[Fitted] = field(default_factory=list)
    _judges: dict[str, Judge] = field(default_factory=dict)

    @property
    def real_samples(self) -> Samples | None:
        """The user's samples to measure on: those for calibration, or else those for scoring."""
        return self.run.samples or self.run.eval_samples

    @property
    def scored_samples(self) -> Samples | None:
        """The samples that a built-in metric scores on."""
        return self.run.eval_samples or self.run.samples

    def judge(self, configs: Sequence[BaseConfig] = ()) -> Judge:
        """The judge on `scored_samples`, with the providers and kinds that these configs state."""
        if self.scored_samples is None:
            raise DataError("Measuring accuracy needs samples: pass data or eval_data.")
        settings = self.run.settings(*configs)
        key = repr((settings.options, settings.criteria))
        if key not in self._judges:
            judge = Judge(self.run.model, self.scored_samples, settings.runtime, settings.criteria)
            self._judges[key] = judge
        return self._judges[key]

    def build(self, jobs: list[Job], statistics: Statistics | None = None) -> Candidate:
        """Fit anew and build, as `quantize` would. Later models may share that fit."""
        del self.fits[: 1 - _FITS_KEPT]
        candidate = self.run.quantize(jobs, statistics)
        assert candidate.fitted is not None
        self.fits.append(candidate.fitted())
        return candidate

    def rebuild(self, jobs: list[Job]) -> Candidate | None:
        """Build from an earlier fit, or return None if none can serve these jobs."""
        if (fitted := self._earlier_fit(jobs)) is None:
            return None
        config = config_of(jobs)
        return self.run.build(fitted, raised_layers(config.to_recipe()), config)

    def fit(self, jobs: list[Job], statistics: Statistics | None = None) -> Fitted:
        """An earlier fit that can serve these jobs, or else a new one."""
        if (fitted := self._earlier_fit(jobs)) is None:
            del self.fits[: 1 - _FITS_KEPT]
            fitted = self.run.fit(jobs, statistics)
            self.fits.append(fitted)
        return fitted

    def _earlier_fit(self, jobs: list[Job]) -> Fitted | None:
        """A fit of the same config, but for some of the layers that these jobs raise by name."""
        config = config_of(jobs)
        named = raised_layers(config.to_recipe()).keys()
        for fitted in reversed(self.fits):
            is_same = fitted.jobs and fit_key(fitted.recipe) == fit_key(config)
            if is_same and raised_layers(fitted.recipe.to_recipe()).keys() <= named:
                return fitted
        return None
