"""Tell whether the samples that a model was fitted to make it look better than it is."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nc_onnx.measure.tally import Measured
from nc_onnx.measure.verdict import Verdict
from nc_onnx.numerics.grid import Array

#: A test of ranks needs about this many held-out samples to tell overfitting from chance.
FEWEST_HELD_OUT = 4
# The chance that held-out samples are taken for worse though they are like the others. Judgement: a
# false alarm only costs some speed, and only near the limit.
_FALSE_ALARMS = 0.15
# The held-out samples never need to stay more than this factor under the limit on the loss. That is
# half of the tolerance, and about what so few samples can hide in an output's worst column.
_MOST_MARGIN = 4.0
# The held-out samples are taken to be no luckier than this share of all draws of so few.
_LUCK = 0.1
_DRAWS = 500


def has_overfitted(verdict: Verdict, seen: Sequence[int], unseen: Sequence[int]) -> bool:
    """Return whether the held-out samples are worse, and new ones may be over the limit.

    Args:
        verdict: The verdict on all the samples.
        seen: The batches that the model was fitted to.
        unseen: Those that were held out.
    """
    readings = (each for part in verdict.parts for each in part.readings if each.reading.weight)
    return any(_is_flattered(each, seen, unseen) for each in readings)


def _is_flattered(measured: Measured, seen: Sequence[int], unseen: Sequence[int]) -> bool:
    fitted = measured.only(seen)
    held_out = measured.only(unseen)
    if not fitted.batches or not held_out.batches or held_out.loss <= fitted.loss:
        return False
    rule = measured.reading.rule
    limit = rule.loss_limit * rule.loss_factor * measured.reading.weight
    # The lower the loss on the fitted samples, the less they say. The few others must then vouch
    # for the model alone, which they can only do from well under the limit.
    margin = held_out.loss / max(fitted.loss, held_out.loss / _MOST_MARGIN)
    if margin == _MOST_MARGIN and held_out.loss > limit:
        return True
    losses = measured.sample_losses(unseen)
    others = measured.sample_losses(seen)
    if not losses.size or not others.size:
        return False
    # A loss that only predicts a count is too unsteady for that, and the count has its own test.
    if measured.counts_answers:
        return held_out.loss > limit and _are_higher(losses, others)
    # As in any verdict, the loss must surely be under twice the limit, whatever the ranks say.
    if held_out.loss > limit * max(2 * _lucky_share(others, len(losses)), 1 / _MOST_MARGIN):
        return True
    return margin * held_out.loss > limit and _are_higher(losses, others)


def _lucky_share(losses: Array, count: int) -> float:
    """Return how far under the mean of such losses that of only `count` may lie by luck."""
    if count >= len(losses) or not losses.any():
        return 1.0
    draws = np.random.default_rng(0).choice(losses, (_DRAWS, count)).mean(1)
    return float(np.quantile(draws, _LUCK) / losses.mean())


def _are_higher(losses: Array, others: Array) -> bool:
    """Return whether some samples' losses rank above others', and not by chance.

    Means cannot tell that, since one close call may hold most of a classifier's loss.
    """
    from scipy.stats import mannwhitneyu  # It is slow to import.

    return bool(mannwhitneyu(losses, others, alternative="greater").pvalue <= _FALSE_ALARMS)
