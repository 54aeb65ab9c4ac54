"""The registry of search strategies, and the built-in ones."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from nc_onnx.config import ConfigLike
from nc_onnx.precision.budget import Budget
from nc_onnx.precision.ladder import Ladder, Point, moves_of
from nc_onnx.precision.recipes import MIXED
from nc_onnx.registry import Registry, registrar
from nc_onnx.tuning.goal import Trial, is_faster
from nc_onnx.tuning.recipes import is_staged
from nc_onnx.tuning.search import Search

Strategy = Callable[[Search], object]
_Function = TypeVar("_Function", bound=Strategy)

strategies: Registry[Strategy] = Registry("strategy")

# A search must not end in a model whose rows can ruin each other, which no score would show.
_DYNAMIC = {"dynamic_quant": {"row_scales": True, "float_where_faster": True}}


def register_strategy(name: str) -> Callable[[_Function], _Function]:
    """Register `fn(search)` as a value for the argument `strategy` of `tune`.

    For example, this tries static quantization, and then its worst layer in float32:

        @register_strategy("worst_in_float")
        def worst_in_float(search):
            first = search.run("static_quant")
            if not first.met:
                worst = search.rank(search.config_of(first))[0]
                search.run(search.raised(first, {worst.name: "fp32"}))

        nc_onnx.tune("model.onnx", data=samples, strategy="worst_in_float")

    Args:
        name: The strategy's name. It replaces any other of that name.
    """
    return registrar(strategies, name, "register_strategy")


def _variations(search: Search, first: Trial) -> Iterator[dict[str, Any]]:
    """Recipes that may succeed where the automatic one did not."""
    recipe = first.recipe
    goal = search.goal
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
            yield _DYNAMIC
            yield {"rtn": {"weight_bits": 8}}
    wants_speed = goal.objective == "fastest" or not goal.is_fast_enough(first.speedup)
    if wants_speed:
        # Raised layers and smoothing buy accuracy with time.
        for extra in (MIXED, "smooth_quant"):
            if extra in recipe:
                yield (recipe := {name: fields for name, fields in recipe.items() if name != extra})
        if search.has_data:
            yield {"static_quant": {}}
        yield _DYNAMIC
    is_too_large = goal.max_bytes is not None and not goal.fits(first.bytes)
    if is_too_large:
        yield {"auto": {"max_bytes": int(goal.max_bytes or 0)}}
    if wants_speed or goal.objective == "smallest" or is_too_large:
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


def _climb(search: Search, base: Trial, max_loss: float | None, rival: Trial | None = None) -> None:
    """Raise layers of `base`. With a `rival`, only for as long as the model stays the faster."""
    goal = search.goal

    def score(choice: dict[str, str]) -> Point:
        config = search.raised(base, choice)
        text = None if is_staged(config) else f"{base.description}, {len(choice)} in fp32"
        trial = search.run(config, text)
        is_fast = goal.is_fast_enough(trial.speedup) and (not rival or is_faster(trial, rival))
        # A rung that is too slow ends the climb as one that is too large does.
        return Point(choice, trial.loss, trial.bytes if is_fast or trial.error else sys.maxsize)

    moves = moves_of(search.rank(search.config_of(base)))
    # The last move would leave nothing quantized.
    ladder = Ladder(moves, score, Point({}, base.loss, base.bytes), len(moves) - 1)
    ladder.climb(Budget(max_loss, goal.max_bytes or sys.maxsize - 1))


@register_strategy("mixed_precision")
def mixed_precision(search: Search) -> None:
    """Try the configs, and then raise the most harmful layers of the best one."""
    grid(search)
    goal = search.goal
    best = search.best
    scored = [trial for trial in search.trials if trial.score is not None]
    has_room = [t for t in scored if goal.fits(t.bytes) and goal.is_fast_enough(t.speedup)]
    if best is None or best not in has_room:
        return
    if goal.objective == "most_accurate" and (goal.max_bytes or goal.min_speedup):
        _climb(search, best, None)
    elif not best.met:
        _climb(search, best, goal.tolerable_loss)
    if (winner := search.best) is None or not winner.met:
        return
    # A much smaller or faster model that missed may still win with a few layers raised.
    if goal.objective == "smallest":
        limit = 0.9 * min(winner.bytes or 0, best.bytes or 0)
        if smaller := [t for t in has_room if (t.bytes or 0) < limit]:
            _climb(search, min(smaller, key=goal.order), goal.tolerable_loss)
    elif goal.objective == "fastest":
        missed = [t for t in has_room if not t.met and t is not best]
        if faster := [t for t in missed if is_faster(t, winner)]:
            _climb(search, min(faster, key=goal.order), goal.tolerable_loss, winner)
