"""Choose the fastest forms for a fit's layers that keep the loss at the outputs within a limit."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from nc_onnx.choosing.climbing import Climb, is_near_miss
from nc_onnx.choosing.effort import is_slow, ranking_effort, spare_trials
from nc_onnx.choosing.harm import HarmMeter
from nc_onnx.choosing.pricing import Ranking, estimate_layers, ordered_moves, priced, raised_form
from nc_onnx.choosing.whole_ranges import better_unclipped, sizing_the_outputs, unclipped_forms
from nc_onnx.data import Samples
from nc_onnx.fitting.fitted import Fitted
from nc_onnx.graph.spill import spilling
from nc_onnx.measure.closeness import decibels
from nc_onnx.measure.instability import beyond_chance, own_losses
from nc_onnx.measure.judge import Judge
from nc_onnx.measure.verdict import Verdict
from nc_onnx.ops.layers import layers_of
from nc_onnx.precision.budget import Budget
from nc_onnx.precision.constants import NEARLY_LEAST_LOSS
from nc_onnx.precision.ladder import Move, affordable, steps_of
from nc_onnx.precision.ranking import measured_where_costly
from nc_onnx.precision.search_constants import UNSEEN_HARM
from nc_onnx.quantizer.forms import Choice


@dataclass(frozen=True)
class Chosen:
    """The forms to build a model with, and what the report should say about them."""

    forms: Choice
    notes: list[str] = field(default_factory=list)
    #: False if the budget's loss was out of reach.
    is_reachable: bool = True
    #: Whether these very forms were measured, and found within the budget's loss.
    is_measured_within: bool = False


def choose(fitted: Fitted, named: Choice, budget: Budget) -> Chosen:
    """Search for the fastest forms that keep a model within the budget's loss.

    What is measured stays with the fit, so a search for a lower loss repeats none of it.

    Args:
        fitted: The fit, with its weights rounded.
        named: Forms that the caller has settled. The search may raise those layers further.
        budget: The limits. Without a loss to meet or anything to weigh, nothing is measured.
    """
    with spilling(fitted.settings.spill):
        whole = _whole_ranges(fitted, named) if budget.weigh else {}
        start = {**whole, **named}
        notes = []
        if whole:
            notes.append("Some ranges are kept whole, since their rare values decide the result.")
        if budget.max_loss is None:
            return Chosen(start, notes)
        verdict = _verdict(fitted, start)
        if budget.is_met(verdict.loss, 0):
            return Chosen(start, notes, is_measured_within=True)
        if budget.weigh and is_near_miss(verdict, budget.max_loss):
            return Chosen(start, notes)
        raised = _raised_beyond_chance(fitted, start, budget, budget.max_loss)
        return replace(raised, notes=notes + raised.notes)


def _raised_beyond_chance(fitted: Fitted, start: Choice, budget: Budget, limit: float) -> Chosen:
    """Raise layers from `start`, but not against a loss that the float model has against itself."""
    itself = fitted.judge.on_itself if budget.weigh else None
    own = own_losses(itself) if itself else {}

    def judged(forms: Choice) -> Verdict:
        return beyond_chance(_verdict(fitted, forms), own, limit)

    raised = Chosen(start)
    if judged(start).loss > limit:
        raised = _raised(fitted, start, budget, limit, judged)
    is_excused = judged(raised.forms).loss <= limit < _verdict(fitted, raised.forms).loss
    if not is_excused:
        return raised
    note = "The float model is unstable, so higher precision would only chase chance."
    return Chosen(raised.forms, [note], is_reachable=False)


def _verdict(fitted: Fitted, forms: Choice) -> Verdict:
    key = frozenset(forms.items())
    if key not in fitted.verdicts:
        fitted.verdicts[key] = fitted.judge.verdict(fitted.trial(forms))
    return fitted.verdicts[key]


def _whole_ranges(fitted: Fitted, named: Choice) -> Choice:
    """The forms with whole ranges that the task needs, or that give a better model.

    A model that is slow to judge tries the latter only if it is not accurate as it is.
    """
    unclipped = unclipped_forms(fitted.planned(named).plan)
    is_rare = unclipped and fitted.judge.needs_whole_ranges
    exposed = sizing_the_outputs(fitted.model) if is_rare else set()
    needed = {name: form for name, form in unclipped.items() if name in exposed}
    if all(form.optional for form in needed.values()):
        needed = {}  # With no static layer beside them, these stay in float.
    others = {name: form for name, form in unclipped.items() if name not in exposed}

    def verdict_with(forms: Choice) -> Verdict:
        return _verdict(fitted, {**needed, **forms, **named})

    if not others or (is_slow(fitted) and verdict_with({}).loss <= fitted.judge.criteria.max_loss):
        return needed
    return needed | better_unclipped(others, verdict_with, spare_trials(fitted))


def _raised(
    fitted: Fitted, start: Choice, budget: Budget, limit: float, judged: Callable[[Choice], Verdict]
) -> Chosen:
    """Raise layers from `start`, whose loss as `judged` is over the limit, until it is not."""
    planned = fitted.planned(start)
    layers = {layer.name: layer for layer in planned.layers()}

    def forms_of(choice: dict[str, str]) -> Choice:
        raised = {name: raised_form(layers[name], choice[name], planned.plan) for name in choice}
        return {**start, **raised}

    ranking = _ranking(fitted, start, budget.scope)
    # A recurrent node has two matrices. One that several nodes read, as in ALBERT, is stored once
    # in each form.
    matrices = {x.name: layers_of(layers[x.name].node) for x in ranking}
    sizes = {matrix.key: matrix.size for each in matrices.values() for matrix in each}

    def stored(move: Move) -> Hashable:
        return *(matrix.key for matrix in matrices[move.layer]), move.form

    def float_weights(move: Move) -> int:
        return sum(matrix.size for matrix in matrices[move.layer]) if move.form == "fp32" else 0

    room = budget.max_float_share * sum(sizes.values())
    moves = affordable(ordered_moves(fitted, planned, ranking), room, float_weights, stored)
    climb = Climb(
        moves,
        lambda choice: judged(forms_of(choice)),
        spare_trials(fitted),
        # The default's limit lies under the tolerance, and verification has the last word.
        takes_near_misses=budget.weigh,
    )
    rung = climb.lowest_within(limit)
    if not climb.is_within(rung, limit):
        least = climb.verdict(rung).loss
        rung = climb.lowest_within(least * NEARLY_LEAST_LOSS)
        if budget.weigh:
            rung = climb.without_chance_gains(rung, least * NEARLY_LEAST_LOSS)
        note = (
            f"Higher precision brought the worst output to "
            f"{decibels(1, climb.verdict(rung).loss):.1f} dB, short of {decibels(1, limit):.3g} dB."
        )
        return Chosen(forms_of(climb.choice(rung)), [note], is_reachable=False)
    if budget.weigh:
        rung = climb.with_cheap_precision(climb.without_chance_gains(rung, limit))
    is_within = climb.verdict(rung).loss <= limit
    return Chosen(forms_of(climb.choice(rung)), is_measured_within=is_within)


def _ranking(fitted: Fitted, start: Choice, scope: frozenset[str]) -> Ranking:
    """The layers by their harm in the forms of `start`, with the price of each safer form."""
    key = frozenset(start.items()), scope
    if key in fitted.rankings:
        return fitted.rankings[key]
    settled = fitted.settled(start)
    estimated = priced(fitted, fitted.planned(start), estimate_layers(settled, scope))
    judge = fitted.judge
    verdict = _verdict(fitted, start)
    batches, measurements = ranking_effort(fitted, len(estimated))
    meter = HarmMeter(settled, _worst_batches(judge, verdict, batches), like=judge)
    costs = {x.name: sum(move.cost for move in steps_of(x)[:1]) for x in estimated}
    ranking = measured_where_costly(estimated, meter.loss_of, measurements, costs, meter.kinds)

    # Some harm shows on only a few samples, as when a predicted length changes by one frame. So
    # each layer is also given a little by its estimate, and none is taken to be harmless.
    unseen = UNSEEN_HARM * min(verdict.loss, fitted.settings.criteria.max_loss)
    total = sum(layer.error for layer in estimated) or 1
    extra = {layer.name: unseen * layer.error / total for layer in estimated}
    fitted.rankings[key] = [replace(x, error=x.error + extra[x.name]) for x in ranking]
    return fitted.rankings[key]


def _worst_batches(judge: Judge, verdict: Verdict, count: int) -> Samples:
    """The few batches that add most to the loss, such as the pictures with objects."""
    numbers = range(len(judge.samples))
    if len(numbers) <= count:
        return judge.samples
    without = [verdict.only([n for n in numbers if n != left_out]).loss for left_out in numbers]
    return judge.samples.subset(sorted(np.argsort(without, kind="stable")[:count].tolist()))
