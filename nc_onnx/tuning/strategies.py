"""The registry of search strategies, and the built-in ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from nc_onnx.config import ConfigLike
from nc_onnx.precision.ladder import Budget, Ladder, Point, moves_of
from nc_onnx.registry import Registry, registrar
from nc_onnx.tuning.goal import Trial
from nc_onnx.tuning.recipes import is_staged
from nc_onnx.tuning.search import Search

Strategy = Callable[[Search], object]
_Function = TypeVar("_Function", bound=Strategy)

strategies: Registry[Strategy] = Registry("strategy")


def register_strategy(name: str) -> Callable[[_Function], _Function]:
    """Register `fn(search)` as a value for `strategy`, replacing any other of that name."""
    return registrar(strategies, name, "register_strategy")


def _variations(search: Search, first: Trial) -> Iterator[dict[str, Any]]:
    """Recipes that may succeed where the automatic one did not."""
    recipe, goal = first.recipe, search.goal
    if not first.met or goal.objective == "most_accurate":
        if "static_quant" in recipe:
            method = recipe["static_quant"].get("calibrate_method")
            other = {"calibrate_method": "percentile" if method == "mse" else "mse"}
            yield {
                **recipe,
                "static_quant": {**recipe["static_quant"], "percentile": None, **other},
            }
        if "streamline" in recipe:
            # Exact GELU costs a few percent of speed, where raised layers can cost half of it.
            yield {name: fields for name, fields in recipe.items() if name != "streamline"}
        if first.score is None:
            yield {"dynamic_quant": {}}
            yield {"rtn": {"weight_bits": 8}}
    if goal.objective == "smallest" or (goal.max_bytes and not goal.fits(first.bytes)):
        yield {"rtn": {}}
        if search.has_data:
            yield {"gptq": {}}


def _run_until_met(search: Search, configs: Iterable[ConfigLike]) -> None:
    for trial in search.run_all(configs):
        if trial.met and search.goal.objective == "first":
            return


@register_strategy("grid")
def grid(search: Search) -> None:
    """Try the configs in order: the user's, or else the automatic recipe and its variations."""
    if search.configs is not None:
        _run_until_met(search, search.configs)
    else:
        _run_until_met(search, _variations(search, search.run("auto")))


def _climb(search: Search, base: Trial, budget: Budget) -> None:
    def score(choice: dict[str, str]) -> Point:
        config = search.raised(base, choice)
        text = None if is_staged(config) else f"{base.description}, {len(choice)} in fp32"
        trial = search.run(config, text)
        return Point(choice, trial.loss, trial.bytes)

    moves = moves_of(search.rank(search.config_of(base)))
    # The last move would leave nothing quantized.
    Ladder(moves, score, Point({}, base.loss, base.bytes), len(moves) - 1).climb(budget)


@register_strategy("mixed_precision")
def mixed_precision(search: Search) -> None:
    """Try the configs, and then raise the most harmful layers of the best one."""
    grid(search)
    goal, best, tried = search.goal, search.best, list(search.trials)
    if best is None or not goal.fits(best.bytes):
        return
    if goal.objective == "most_accurate" and goal.max_bytes:
        _climb(search, best, Budget(max_bytes=goal.max_bytes))
    elif not best.met:
        _climb(search, best, goal._budget)
    winner = search.best
    if goal.objective == "smallest" and winner is not None and winner.met:
        # A much smaller model that missed may still be the smallest with a few layers raised.
        limit = 0.9 * min(winner.bytes or 0, best.bytes or 0)
        smaller = [t for t in tried if t.score is not None and (t.bytes or 0) < limit]
        if smaller:
            _climb(search, min(smaller, key=goal.order), goal._budget)
