"""The default recipe: choose the algorithms that suit the model, its data and the target.

Each kind of recipe is a case in `_CASES`: a condition, and a function that returns the configs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from nc_onnx import BaseConfig
from nc_onnx.plugin import Context, Stage, register_stage

from .budget import budget_recipe, has_budget
from .config import AutoConfig, Task
from .generation import check_for_generation, for_generation
from .language import is_language_task, language_recipe
from .precomputing import precomputing
from .regions import needs_fixed_scales, regional_recipe, static_recipe
from .speed import exact_streamlining

__all__ = ["AutoConfig"]


@dataclass(frozen=True)
class _Case:
    """A kind of task, and the recipe that it gets."""

    applies: Callable[[Task], bool]
    recipe: Callable[[Task], list[BaseConfig]]


#: The first case that applies gives the recipe.
_CASES = (
    _Case(has_budget, budget_recipe),
    _Case(needs_fixed_scales, static_recipe),
    _Case(is_language_task, language_recipe),
    _Case(lambda task: True, regional_recipe),
)


@register_stage("auto", Stage.RECIPE, check=check_for_generation)
def choose_recipe(context: Context, config: AutoConfig) -> BaseConfig:
    """Return the sum of configs that runs in place of `auto`."""
    task = Task(context, config, [layer for layer, _ in context.select(config)])
    case = next(case for case in _CASES if case.applies(task))
    recipe = case.recipe(task)
    first, *others = *recipe, *exact_streamlining(task, recipe), *precomputing(task)
    return sum([*others, *for_generation(config)], first)
