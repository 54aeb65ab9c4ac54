"""Order the ways of raising layers, and find by bisection how many of them a budget needs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from nc_onnx.precision.budget import Budget
from nc_onnx.precision.ranking import LayerSensitivity

# A form is a step of its own only where it removes at least half of what error is left.
_WORTHWHILE = 0.5
# Taken for the share of the error to remove where nothing better is known.
_USUAL_REMAINDER = 0.1
# The search ends when it could spare only this share of the moves, and they remove little error.
_CLOSE_ENOUGH = 1 / 8


@dataclass(frozen=True)
class Move:
    layer: str
    form: str
    #: The error that it removes, and what it costs.
    gain: float
    cost: float


@dataclass(frozen=True)
class Point:
    """A choice of forms, built and scored. What could not be found out is None."""

    choice: Mapping[str, str]
    loss: float | None
    bytes: int | None = 0


def steps_of(layer: LayerSensitivity, worthwhile: float = _WORTHWHILE) -> list[Move]:
    """A layer's ways up, each the best value from where the one before left it."""
    options = layer.safer or {"fp32": (0.0, float(layer.weights))}
    steps = []
    left = 1.0
    spent = 0.0
    while better := [
        Move(layer.name, form, (left - rest) * layer.error, max(cost - spent, 1e-9))
        for form, (rest, cost) in options.items()
        if left > 0 and rest <= left * worthwhile
    ]:
        steps.append(max(better, key=lambda move: move.gain / move.cost))
        left, spent = options[steps[-1].form]
    return steps


def moves_of(ranking: Iterable[LayerSensitivity], worthwhile: float = _WORTHWHILE) -> list[Move]:
    """The best value first: error removed for the size and speed given up."""
    moves = [move for layer in ranking if layer.error > 0 for move in steps_of(layer, worthwhile)]
    return sorted(moves, key=lambda move: -move.gain / move.cost)


def affordable(
    moves: Iterable[Move],
    room: float,
    price: Callable[[Move], float],
    bought: Callable[[Move], Hashable] = lambda move: move,
) -> list[Move]:
    """The moves that fit in `room`, in order. A layer whose move does not fit goes no further.

    Of the moves for which `bought` gives the same thing, only the first pays for it.
    """
    kept = []
    stuck = set()
    paid_for = set()
    for move in moves:
        due = 0 if bought(move) in paid_for else price(move)
        if move.layer in stuck or due > room:
            stuck.add(move.layer)
        else:
            room -= due
            paid_for.add(bought(move))
            kept.append(move)
    return kept


def choice_of(moves: Iterable[Move]) -> dict[str, str]:
    return {move.layer: move.form for move in moves}


def remedy_for(layer: LayerSensitivity, *, stored: bool = False) -> str:
    """The first form up that removes most of the error; if `stored`, one that keeps integers."""
    forms = [move.form for move in steps_of(layer) if not stored or move.form != "fp32"]
    enough = (form for form in forms if layer.safer[form][0] <= _USUAL_REMAINDER)
    return next(enough, forms[-1] if forms else "float_compute" if stored else "fp32")


class Ladder:
    """The choices between a model and its float original: rung n makes the first n moves.

    It suits any score, such as a user's metric, since it relies only on the order of the losses.
    """

    def __init__(
        self,
        moves: Sequence[Move],
        score: Callable[[dict[str, str]], Point],
        start: Point,
        top: int | None = None,
    ) -> None:
        self._moves = moves
        self._score = score
        self.top = len(moves) if top is None else top
        #: Every rung that was tried.
        self.points = {0: start}
        #: The predicted error on each rung.
        self._error = [*reversed(list(accumulate(move.gain for move in reversed(moves)))), 0.0]

    def at(self, rung: int) -> Point:
        if rung not in self.points:
            self.points[rung] = self._score(choice_of(self._moves[:rung]))
        return self.points[rung]

    def climb(self, budget: Budget) -> Point:
        """The lowest rung within the loss, or without a limit on that, the highest that fits."""
        if budget.max_loss is None:
            low = 0
            high = self.top + 1
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if budget.fits(self.at(middle).bytes) else (low, middle)
            return self.at(low)

        def is_enough(rung: int) -> bool:
            """Above a rung that is too large there is nothing to find either."""
            loss = self.at(rung).loss
            size = self.at(rung).bytes
            return budget.is_met(loss, size) or (size is not None and not budget.fits(size))

        if self.top < 1 or is_enough(0):
            return self.at(0)
        low = 0
        high = self._first_guess(budget.max_loss)
        while not is_enough(high):
            if high == self.top:
                return self.at(high)
            low = high
            high = min(2 * high, self.top)
        # A good guess is often exact, and then one trial proves it.
        is_cliff = high - low > 1 and self._error[high - 1] > 4 * self._error[high]
        middle = high - 1 if is_cliff else (low + high) // 2
        while not self._is_settled(low, high):
            low, high = (low, middle) if is_enough(middle) else (middle, high)
            middle = (low + high) // 2
        return self.at(high)

    def _first_guess(self, limit: float) -> int:
        """The rung that meets the limit if loss is proportional to error."""
        loss = self.at(0).loss
        share = limit / loss if loss and 0 < limit < loss else _USUAL_REMAINDER
        enough = (n for n in range(1, self.top) if self._error[n] <= self._error[0] * share)
        return next(enough, self.top)

    def _is_settled(self, low: int, high: int) -> bool:
        is_near = high - low <= high * _CLOSE_ENOUGH and self._error[low] < 2 * self._error[high]
        return high - low <= 1 or is_near
