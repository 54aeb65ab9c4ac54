"""Find how many of the ordered moves a limit on the loss needs, by judging a few whole models.

The ranking predicts the loss after any number of moves. Each model that is judged corrects that
prediction, so one or two are usually enough.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from nc_onnx.measure.rules.base import LOSS_PER_CHANGE
from nc_onnx.measure.verdict import Verdict
from nc_onnx.precision.constants import ALL_NEGLIGIBLE_COST, CLEARLY_BETTER, TIME_PER_CHANGED_ANSWER
from nc_onnx.precision.ladder import Move, choice_of
from nc_onnx.precision.search_constants import AIM, MOST_TIME_FOR_PRECISION, SURELY


def is_surely_better(verdict: Verdict, other: Verdict) -> bool:
    """Whether a model has less loss than another on the same samples, and not by their chance."""
    return bool((verdict.loss_draws < other.loss_draws).mean() >= SURELY)


def is_clearly_better(verdict: Verdict, other: Verdict) -> bool:
    """Whether it is surely better, and by enough to matter."""
    return verdict.loss < CLEARLY_BETTER * other.loss and is_surely_better(verdict, other)


def is_surely_over(verdict: Verdict, limit: float) -> bool:
    """Whether a model's loss is over a limit, and not by the chance of its samples."""
    return bool((verdict.loss_draws > limit).mean() >= SURELY)


def is_near_miss(verdict: Verdict, limit: float) -> bool:
    """Whether a model's loss is at most barely over a limit, and not surely."""
    return verdict.loss <= limit / AIM and not is_surely_over(verdict, limit)


class Climb:
    """The models between a start and its most precise form. Rung n makes the first n moves.

    Args:
        moves: The moves to safer forms, the most gain for the cost first.
        judge: Gives the verdict on the model with some layers raised. It is asked repeatedly.
        spare_trials: How many models may be judged to find a faster one, once one is good enough.
        takes_near_misses: Whether a loss that is barely over a limit, and not surely, meets it.
            Without that, a miss by chance costs further trials, and moves that may be dear.
    """

    def __init__(
        self,
        moves: Sequence[Move],
        judge: Callable[[dict[str, str]], Verdict],
        spare_trials: int,
        *,
        takes_near_misses: bool = False,
    ) -> None:
        self._takes_near_misses = takes_near_misses
        self._moves = moves
        self._judge = judge
        self._spare_trials = spare_trials
        self.top = len(moves)
        #: By rung: what the moves so far cost, and the error that the others would remove.
        self._spent = [0.0, *itertools.accumulate(move.cost for move in moves)]
        self._left = [0.0, *itertools.accumulate(move.gain for move in reversed(moves))][::-1]
        self._verdicts: dict[int, Verdict] = {}

    def choice(self, rung: int) -> dict[str, str]:
        """The form of each layer that is raised on a rung."""
        return choice_of(self._moves[:rung])

    def verdict(self, rung: int) -> Verdict:
        if rung not in self._verdicts:
            self._verdicts[rung] = self._judge(self.choice(rung))
        return self._verdicts[rung]

    def is_within(self, rung: int, limit: float) -> bool:
        """Whether the loss on a rung meets a limit."""
        verdict = self.verdict(rung)
        return verdict.loss <= limit or (self._takes_near_misses and is_near_miss(verdict, limit))

    def lowest_within(self, limit: float) -> int:
        """About the lowest rung whose loss is within `limit`, or the top one if there is none."""
        self.verdict(0)
        aim = AIM
        while not self._rungs_within(limit):
            low = max(self._verdicts)
            if low == self.top:
                return low
            self.verdict(self._predicted(aim * limit, low, self.top, 0.0))
            aim **= 3  # A miss shows that the ranking promises too much.
        for _ in range(self._spare_trials):
            high = min(self._rungs_within(limit))
            low = max((rung for rung in self._verdicts if rung < high), default=high)
            if low == high or not is_surely_better(self.verdict(high), self.verdict(low)):
                break  # The samples could not tell the rungs between these apart either.
            middle = self._predicted(AIM * limit, low, high, self.verdict(high).loss)
            if self._is_negligible(middle, high):
                break
            self.verdict(middle)
        return min(self._rungs_within(limit))

    def without_chance_gains(self, rung: int, limit: float) -> int:
        """The lowest judged rung that the samples show neither worse than `rung` nor over `limit`.

        On few samples, or on a loss that a rare event decides, some rung passes by luck. The
        moves up to it would cost time for nothing.
        """
        for lower in sorted(self._verdicts):
            if self._is_negligible(lower, rung):
                break
            verdict = self.verdict(lower)
            is_over = is_surely_over(verdict, limit)
            if not is_over and not is_surely_better(self.verdict(rung), verdict):
                return lower
        return rung

    def with_cheap_precision(self, rung: int) -> int:
        """Go on from `rung` while the loss that is spared is worth the little time it costs."""
        scale = self.verdict(rung).loss / (self._left[rung] or 1)
        rungs = [n for n in range(rung, self.top + 1) if self._is_cheap(rung, n)]
        best = min(rungs, key=lambda n: _worth_in_time(scale * self._left[n]) + self._spent[n])
        if self._left[best] >= CLEARLY_BETTER * self._left[rung]:
            return rung
        return best if is_clearly_better(self.verdict(best), self.verdict(rung)) else rung

    def _is_cheap(self, low: int, high: int) -> bool:
        """Whether the moves between two rungs cost little for each bit of precision they gain."""
        # A bit quarters the noise. The ranking is too rough to promise more than two.
        left = max(self._left[high], self._left[low] / 16)
        bits = math.log(self._left[low] / left, 4) if left > 0 else 0.0
        return self._spent[high] - self._spent[low] <= MOST_TIME_FOR_PRECISION * max(1.0, bits)

    def _rungs_within(self, limit: float) -> list[int]:
        return [rung for rung in self._verdicts if self.is_within(rung, limit)]

    def _is_negligible(self, low: int, high: int) -> bool:
        return self._spent[high] - self._spent[low] <= ALL_NEGLIGIBLE_COST

    def _predicted(self, wanted: float, low: int, high: int, loss_at_high: float) -> int:
        """The first rung above `low` with the `wanted` loss, if that falls as the ranking says."""
        share = (wanted - loss_at_high) / (self.verdict(low).loss - loss_at_high)
        enough = self._left[high] + share * (self._left[low] - self._left[high])
        return next((n for n in range(low + 1, high) if self._left[n] <= enough), high)


def _worth_in_time(loss: float) -> float:
    """The share of the model's time that it would be worth to be rid of this loss."""
    changed_answers: float = (loss / LOSS_PER_CHANGE) ** 0.5
    return TIME_PER_CHANGED_ANSWER * changed_answers
