"""Choose the forms of a fit's layers by measuring the loss at the model's outputs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from nc_onnx.choosing.harm import (
    RANKED_BATCHES,
    affordable_judge,
    affordable_measurements,
    measure_harm,
)
from nc_onnx.choosing.pricing import estimate_layers, ordered_moves, priced
from nc_onnx.fitting.fitted import Fitted
from nc_onnx.graph.spill import spilling
from nc_onnx.measure.closeness import decibels
from nc_onnx.measure.judge import Judge
from nc_onnx.measure.rules.base import LOSS_PER_CHANGE
from nc_onnx.measure.verdict import Verdict
from nc_onnx.precision.budget import Budget
from nc_onnx.precision.constants import CLEARLY_BETTER, NEARLY_LEAST_LOSS, TIME_PER_CHANGED_ANSWER
from nc_onnx.precision.ladder import Ladder, Move, Point, affordable
from nc_onnx.quantizer.forms import Choice
from nc_onnx.quantizer.plan import Mode, NodePlan

Forms = dict[str, NodePlan]

# If whole ranges are not clearly better or worse for all nodes, they are tried in this many runs.
_RANGE_GROUPS = 4


@dataclass(frozen=True)
class Chosen:
    """The forms to build a model with, and what the report should say about them."""

    forms: Choice
    notes: list[str] = field(default_factory=list)
    #: False if the budget's loss was out of reach.
    is_met: bool = True


def choose(fitted: Fitted, named: Choice, budget: Budget) -> Chosen:
    """Search for the forms that keep a model within the budget's loss.

    Args:
        fitted: The fit, with its weights rounded.
        named: Forms that the caller has settled. The search may raise those layers further.
        budget: The limits. Without a loss to meet or anything to weigh, nothing is measured.
    """
    unclipped = _unclipped_forms(fitted, named) if budget.weigh else {}
    if budget.max_loss is None and not unclipped:
        return Chosen(named)
    with spilling(fitted.settings.spill):
        judge = affordable_judge(fitted)
        whole, verdict = _whole_ranges(fitted, judge, named, unclipped)
        start = {**whole, **named}
        notes = []
        if whole:
            notes.append("Some ranges are kept whole, since their rare values decide the result.")
        if budget.max_loss is None or budget.is_met(verdict.loss, 0):
            return Chosen(start, notes)

        def score(raised: dict[str, str]) -> Point:
            return Point(raised, judge.verdict(fitted.trial({**start, **raised})).loss)

        moves = _moves(fitted, start, budget, _on_worst_batches(fitted, judge, verdict))
        ladder = Ladder(moves, score, Point({}, verdict.loss))
        point = ladder.climb(Budget(budget.max_loss))
        least = point.loss or 0.0
        if least > budget.max_loss:
            point = ladder.climb(Budget(least * NEARLY_LEAST_LOSS))
            notes.append(
                f"Raising layers brought the worst output to {decibels(1, point.loss or 0):.1f} "
                f"dB, short of {decibels(1, budget.max_loss):.3g} dB."
            )
        elif budget.weigh:
            point = ladder.best_value(point, _worth_in_time)
        return Chosen({**start, **point.choice}, notes, least <= budget.max_loss)


def _worth_in_time(loss: float) -> float:
    """The share of the model's time that it would be worth to be rid of this loss."""
    changed_answers: float = (loss / LOSS_PER_CHANGE) ** 0.5
    return TIME_PER_CHANGED_ANSWER * changed_answers


def _moves(fitted: Fitted, start: Choice, budget: Budget, judge: Judge) -> list[Move]:
    """The moves to safer forms, the best first, as far as the budget lets weights be float32."""
    settled = fitted.settled(start)
    planned = fitted.planned(start)
    ranking = priced(fitted, planned, estimate_layers(settled, budget.scope))
    ranking = measure_harm(settled, ranking, judge, affordable_measurements(fitted, judge))
    sizes = {layer.name: layer.weights for layer in ranking}

    def float_weights(move: Move) -> int:
        return sizes[move.layer] if move.form == "fp32" else 0

    room = budget.max_float_share * sum(sizes.values())
    return affordable(ordered_moves(fitted, planned, ranking), room, float_weights)


def _on_worst_batches(fitted: Fitted, judge: Judge, verdict: Verdict) -> Judge:
    """A judge on the few batches that add most to the loss, such as the pictures with objects."""
    numbers = range(len(judge.samples))
    if len(numbers) <= RANKED_BATCHES:
        return judge
    without = [verdict.only([n for n in numbers if n != left_out]).loss for left_out in numbers]
    worst = sorted(np.argsort(without, kind="stable")[:RANKED_BATCHES].tolist())
    return Judge(fitted.model, judge.samples.subset(worst), judge.runtime, judge.criteria)


def _unclipped_forms(fitted: Fitted, named: Choice) -> Forms:
    """For each static node whose calibration may clip, the form that keeps its whole range."""
    return {
        name: replace(form, activation=replace(form.activation, method="minmax", percentile=None))
        for name, form in fitted.planned(named).plan.nodes.items()
        if form.mode is Mode.STATIC and form.activation.method == "mse"
    }


def _whole_ranges(
    fitted: Fitted, judge: Judge, named: Choice, unclipped: Forms
) -> tuple[Forms, Verdict]:
    """The `unclipped` forms that give a better model, and the verdict on that model."""

    def verdict_with(forms: Forms) -> Verdict:
        return judge.verdict(fitted.trial({**forms, **named}))

    if unclipped and judge.needs_whole_ranges:
        return unclipped, verdict_with(unclipped)
    whole: Forms = {}
    verdict = verdict_with(whole)
    for group in _groups(unclipped):
        other = verdict_with(whole | group)
        is_better = other.loss < verdict.loss * CLEARLY_BETTER
        is_worse = verdict.loss < other.loss * CLEARLY_BETTER
        if is_better:
            verdict = other
            whole = whole | group
        if len(group) == len(unclipped) and (is_better or is_worse):
            break
    return whole, verdict


def _groups(forms: Forms) -> list[Forms]:
    """All the nodes together, and then each of a few runs of them, the last run first."""
    items = list(forms.items())
    step = -(-len(items) // _RANGE_GROUPS) or 1
    runs = [dict(items[start : start + step]) for start in range(0, len(items), step)]
    return [forms, *runs[::-1]] if len(runs) > 1 else runs
