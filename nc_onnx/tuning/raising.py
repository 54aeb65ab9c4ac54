"""Mixed precision: order the ways of raising layers, and find how many of them are needed."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

from nc_onnx.tuning.recipes import is_staged
from nc_onnx.tuning.search import Search
from nc_onnx.tuning.trial import Trial

# This many of the worst layers are measured again in blockwise form. The others are assumed to
# keep this share of their error.
_REMEASURED = 12
_BLOCKWISE_SHARE = 0.1
# Blockwise is a step of its own only where it removes at least half of the error.
_WORTHWHILE = 0.5
# A float layer takes four times the bytes.
_FLOAT_COST = 4
# The search ends when it could spare only this share of the moves, and they remove little error.
_CLOSE_ENOUGH = 1 / 8


@dataclass(frozen=True)
class _Move:
    layer: str
    form: str
    #: The output error that it removes.
    gain: float


def _moves(search: Search, base: Trial) -> list[_Move]:
    """The best value first: error removed for the size and speed given up."""
    config = search.config_of(base)
    ranking = [layer for layer in search.rank(config) if layer.error > 0]
    softer = [layer for layer in ranking if not layer.weight_only_8_bit and is_staged(config)]
    left = {layer.name: layer.error * _BLOCKWISE_SHARE for layer in softer}
    if worst := {layer.name: "blockwise" for layer in softer[:_REMEASURED]}:
        left.update((x.name, x.error) for x in search.rank(search.raised(base, worst), worst))
    usual_size = sum(layer.weights for layer in ranking) / max(1, len(ranking))
    valued: list[tuple[float, _Move]] = []
    for layer in ranking:
        cost, error = max(1.0, layer.weights / usual_size), layer.error
        if (rest := left.get(layer.name, error)) <= error * _WORTHWHILE:
            valued.append(((error - rest) / cost, _Move(layer.name, "blockwise", error - rest)))
            error = rest
        valued.append((error / cost / _FLOAT_COST, _Move(layer.name, "fp32", error)))
    return [move for _, move in sorted(valued, key=lambda pair: -pair[0])]


class Ladder:
    """The configs between a trial and the float model: rung n makes the first n moves."""

    def __init__(self, search: Search, base: Trial) -> None:
        self._search, self._base = search, base
        self._moves = _moves(search, base)
        #: The last move would leave nothing quantized.
        self._top = len(self._moves) - 1
        gains = [move.gain for move in reversed(self._moves)]
        #: The predicted error on each rung.
        self._error = list(accumulate(gains))[::-1]

    def _try(self, rung: int) -> Trial:
        layers = {move.layer: move.form for move in self._moves[:rung]}
        config = self._search.raised(self._base, layers)
        if is_staged(config):
            return self._search.run(config)
        return self._search.run(config, f"{self._base.description}, {len(layers)} in fp32")

    def _first_guess(self) -> int:
        """The rung that meets the goal if loss is proportional to error."""
        limit, loss = self._search.goal.tolerable_loss, self._base.loss
        share = limit / loss if limit and loss and 0 < limit < loss else _BLOCKWISE_SHARE
        enough = (n for n in range(1, self._top) if self._error[n] <= self._error[0] * share)
        return next(enough, self._top)

    def _is_settled(self, low: int, high: int) -> bool:
        is_near = high - low <= high * _CLOSE_ENOUGH and self._error[low] < 2 * self._error[high]
        return high - low <= 1 or is_near

    def climb_to_goal(self) -> None:
        """Find the lowest rung that meets the goal: guess, double while it is missed, bisect."""
        if self._top < 1:
            return
        low, high = 0, self._first_guess()
        while not self._is_enough(self._try(high)):
            if high == self._top:
                return
            low, high = high, min(2 * high, self._top)
        # A good guess is often exact, and then one trial proves it.
        is_cliff = high - low > 1 and self._error[high - 1] > 4 * self._error[high]
        middle = high - 1 if is_cliff else (low + high) // 2
        while not self._is_settled(low, high):
            low, high = (low, middle) if self._is_enough(self._try(middle)) else (middle, high)
            middle = (low + high) // 2

    def _is_enough(self, trial: Trial) -> bool:
        """Above a rung that is too large there is nothing to find either."""
        return trial.met or (trial.bytes is not None and not self._search.goal.fits(trial.bytes))

    def climb_to_size(self) -> None:
        """Find the highest rung that fits."""
        low, high = 0, self._top + 1
        while high - low > 1:
            middle = (low + high) // 2
            fits = self._search.goal.fits(self._try(middle).bytes)
            low, high = (middle, high) if fits else (low, middle)
