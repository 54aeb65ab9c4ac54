"""How much a search may measure.

Work is counted in multiply-adds and not timed, so that equal inputs give equal models.
"""

from __future__ import annotations

from nc_onnx.calibration.sampled_inputs import FEW_SAMPLES
from nc_onnx.fitting.fitted import Fitted
from nc_onnx.precision.search_constants import (
    JUDGED_WORK,
    LEAST_RANKING_WORK,
    RANKING_PASSES,
    SIZE_RANKING_WORK,
    WORK_PER_NODE,
)

# Each of these is the fewest and the most.
_JUDGED_BATCHES = (FEW_SAMPLES, 128)
_RANKED_BATCHES = (2, 8)
_MEASUREMENTS = (16, 96)
_SPARE_TRIALS = (1, 5)
# A layer's measurement starts at its own piece, and so runs about this share of the model.
_SHARE_RUN = 0.6
# It also builds and loads about this share of the model.
_SHARE_BUILT = 0.15


def _within(count: float, bounds: tuple[int, int]) -> int:
    return int(min(max(count, bounds[0]), bounds[1]))


def _building(fitted: Fitted) -> float:
    return WORK_PER_NODE * len(fitted.model.graph)


def _allowance(fitted: Fitted) -> float:
    """The work for a ranking: a few passes over the samples, or more if those are quick."""
    one_pass = fitted.work_per_batch * len(fitted.context.samples or ())
    return max(RANKING_PASSES * one_pass, LEAST_RANKING_WORK)


def judged_batches(fitted: Fitted) -> int:
    """On how many batches a search judges a whole model."""
    return _within(JUDGED_WORK / (fitted.work_per_batch + 1), _JUDGED_BATCHES)


def spare_trials(fitted: Fitted) -> int:
    """How many whole models a search may try for a gain that no limit asks for."""
    batches = min(judged_batches(fitted), len(fitted.context.samples or ()))
    each = _building(fitted) + fitted.work_per_batch * batches
    return _within(_allowance(fitted) / 2 / each, _SPARE_TRIALS)


def is_slow(fitted: Fitted) -> bool:
    """Whether a search cannot afford all the trials that it has a use for."""
    return spare_trials(fitted) < _SPARE_TRIALS[1]


def ranking_effort(fitted: Fitted, layers: int) -> tuple[int, int]:
    """On how many batches a search ranks so many `layers`, and with how many measurements."""
    allowed = _allowance(fitted)
    run = _SHARE_RUN * fitted.work_per_batch + 1
    batches = _within(allowed / run / _within(layers, _MEASUREMENTS), _RANKED_BATCHES)
    each = run * batches + _SHARE_BUILT * _building(fitted)
    return batches, _within(allowed / each, _MEASUREMENTS)


def size_ranking_effort(fitted: Fitted) -> tuple[int, int]:
    """The same for a search for widths. It changes every layer, and so measures more."""
    most = min(_RANKED_BATCHES[1], len(fitted.context.samples or ()))
    batches = _within(JUDGED_WORK / (fitted.work_per_batch + 1), (_RANKED_BATCHES[0], most))
    each = _building(fitted) + fitted.work_per_batch * batches
    return batches, _within(SIZE_RANKING_WORK / each, _MEASUREMENTS)
