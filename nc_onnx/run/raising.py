"""Raise the precision of the default recipe's models until verification finds them accurate."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from nc_onnx.choosing.effort import is_slow
from nc_onnx.config import BaseConfig, as_config, compose
from nc_onnx.errors import AccuracyError
from nc_onnx.fitting.stages import JUDGE, jobs_for
from nc_onnx.precision.constants import LEAST_SHRINK, MOST_FLOAT_WEIGHT_SHARE
from nc_onnx.precision.recipes import MIXED, raised_layers, raising
from nc_onnx.precision.search_constants import RAISING_STEPS_DB
from nc_onnx.run.application import Application, about
from nc_onnx.run.candidate import Candidate
from nc_onnx.run.run import Run
from nc_onnx.run.verify import Verification


def is_default(config: BaseConfig) -> bool:
    """Whether a config leaves both the algorithms and the size to us."""
    parts = [part for _, part in jobs_for(config) if part.name != JUDGE]
    budgets = (getattr(parts[0], name, None) for name in ("max_bytes", "bits_per_weight"))
    return [part.name for part in parts] == ["auto"] and not any(budgets)


def make_accurate(
    app: Application, first: Verification, names: Collection[str], *, is_reported: bool = True
) -> Verification:
    """Replace models by more precise ones, for as long as their error decides the verdict.

    If no attempt is accurate, the smallest whose loss is within the tolerance stands, since only
    more samples could settle its verdict. It stands at once if further attempts would only chase
    chance. Failing that, the most precise one stands if it is accurate in some reading of its
    outputs, since only a guess speaks against it. Otherwise this raises AccuracyError. Like a
    chosen config or size, `integer_io` is the user's own limit on precision, so with it the closest
    model stands if the report will give its verdict.

    Args:
        app: The float models and their samples.
        first: The verification of the models as the default recipe made them.
        names: The models that may be changed.
        is_reported: Whether the user gets to see the verdict.
    """
    near = None
    passable = None
    # Where chance has a part in the loss, a later attempt may be worse than an earlier one.
    closest = first
    least_loss = math.inf
    for attempt in _attempts(app, first, names):
        imprecise = {name: fails for name, fails in attempt.imprecise().items() if name in names}
        if not imprecise:
            return attempt
        if all(_is_left_to_chance(attempt, name) for name in imprecise):
            return near or attempt
        if (loss := max(map(attempt.loss, imprecise))) < least_loss:
            closest = attempt
            least_loss = loss
        failing = [name for name, fails in imprecise.items() if fails]
        if near is None and not failing:
            near = attempt
        if all(map(attempt.may_pass, failing)):
            passable = attempt
    if fallback := near or passable:
        return fallback
    if is_reported and any(closest.candidates[name].settings.integer_io for name in names):
        return closest
    raise AccuracyError(
        "The default recipe found no accurate model that is worth having, so nothing was written. "
        f"At its most precise, {closest.reason}. Check that the samples are real inputs, prepared "
        "as in use. If the task was misread, state it (--output-kind). To accept more error, raise "
        "tolerance (--tolerance), or choose an algorithm (--algo), whose result is written "
        "whatever its verdict."
    )


def _is_left_to_chance(attempt: Verification, name: str) -> bool:
    """Whether the samples could not show what a step up gains, and the model is slow to search.

    One changed answer then decides an open verdict. To win that answer may take most of the speed.
    """
    fitted = attempt.candidates[name].fitted
    is_hidden = attempt.is_open_by_chance(name, RAISING_STEPS_DB[0])
    return is_hidden and fitted is not None and is_slow(fitted())


def _attempts(
    app: Application, attempt: Verification, names: Collection[str]
) -> Iterator[Verification]:
    """Ever more precise sets of models, each verified. They start with the one given."""
    yield attempt
    candidates = dict(attempt.candidates)
    for step_db in RAISING_STEPS_DB:
        for name in (name for name in attempt.imprecise() if name in names):
            with about(name):
                candidates[name] = _more_precise(app.runs[name], candidates[name], step_db)
        is_stuck = all(
            _forms(each) == _forms(attempt.candidates[n]) for n, each in candidates.items()
        )
        is_at_the_top = is_stuck and not all(each.meets_budget for each in candidates.values())
        if is_at_the_top or not _is_worth_having(candidates.values()):
            break
        if not is_stuck:
            attempt = Verification(app, candidates, earlier=attempt)
            yield attempt
    # A folder can still gain from its other files, while the worst stays in float.
    while failing := [n for n, fails in attempt.imprecise().items() if fails and n in names]:
        name = failing[0]
        copy = app.runs[name].unchanged("Copied. No quantized version of it is accurate.")
        candidates = {**attempt.candidates, name: copy}
        if not _is_worth_having(candidates.values()):
            return
        attempt = Verification(app, candidates, earlier=attempt)
        yield attempt


def _forms(candidate: Candidate) -> list[str]:
    return [layer.form for layer in candidate.report.layers]


def _is_worth_having(candidates: Collection[Candidate]) -> bool:
    before = sum(each.report.float_bytes for each in candidates)
    return before >= LEAST_SHRINK * sum(each.report.quantized_bytes for each in candidates)


def _more_precise(run: Run, candidate: Candidate, step_db: float) -> Candidate:
    """The model again, with more weights allowed in float32 and a floor that is `step_db` higher.

    The new recipe says both, so that `quantize` makes the same model from it.
    """
    recipe = candidate.report.recipe
    search: Any = raising(recipe, raised_layers(recipe))
    floor = search.min_output_sqnr_db
    was_searched = floor is not None
    # A floor that the cap on float32 kept out of reach may do, once the cap is lifted.
    was_capped = not candidate.meets_budget and search.max_float_share < MOST_FLOAT_WEIGHT_SHARE
    if not was_searched:
        floor = candidate.settings.accurate_db
    elif not was_capped:
        floor += step_db
    search = search.replace(min_output_sqnr_db=floor, max_float_share=MOST_FLOAT_WEIGHT_SHARE)
    parts = [search if part.name == MIXED else part for part in as_config(recipe).parts]
    config = compose(parts if MIXED in recipe else [*parts, search])
    if not was_searched or candidate.fitted is None:
        return run.quantize(jobs_for(config))
    fitted = candidate.fitted()
    budget = replace(
        fitted.context.budget, max_loss=10 ** (-floor / 10), max_float_share=MOST_FLOAT_WEIGHT_SHARE
    )
    return run.build(fitted, recipe=config, budget=budget)
