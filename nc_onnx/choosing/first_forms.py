"""Choose the forms that layers start in, from estimates alone, before any weight is fitted."""

from __future__ import annotations

import statistics
from dataclasses import replace

from nc_onnx.choosing.pricing import Estimates, estimate_layers, priced, work_per_batch
from nc_onnx.choosing.size import forms_within
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.fitted import Fitted
from nc_onnx.ops.layers import LayerKind
from nc_onnx.ops.roles import before_last_layer
from nc_onnx.precision.budget import Budget
from nc_onnx.precision.constants import ALL_NEGLIGIBLE_COST, NEGLIGIBLE_COST
from nc_onnx.precision.ladder import affordable, choice_of, remedy_for, steps_of
from nc_onnx.precision.ranking import LayerSensitivity
from nc_onnx.quantizer.forms import Choice, named_form
from nc_onnx.quantizer.plan import NodePlan


def first_forms(draft: Fitted, reserved_bytes: int = 0) -> Choice:
    """The layers that the budget moves from their planned form before their weights are fitted.

    Args:
        draft: A fit whose weights are not rounded yet.
        reserved_bytes: What to leave of a size budget, for whatever is added to the model later.
    """
    context = draft.context
    budget = context.budget
    forms: dict[str, str | NodePlan] = {}
    if budget.needs_samples:
        estimates = estimate_layers(context, budget.scope)
        ranking = {layer.name: layer for layer in priced(draft, context, estimates)}
        draft.work_per_batch = work_per_batch(context, estimates)
        if budget.weigh:
            forms.update(_at_negligible_cost(context, estimates, ranking))
        forms.update(_with_noisy_inputs(budget, estimates, ranking))
    if budget.max_bytes is not None and budget.scope:
        return forms_within(draft, forms, reserved_bytes)
    return forms


def _with_noisy_inputs(
    budget: Budget, estimates: Estimates, ranking: dict[str, LayerSensitivity]
) -> dict[str, str]:
    """Safer forms for the layers whose rounded input is too noisy, the worst first."""
    limit = budget.max_input_noise
    room = budget.max_share * sum(each.multiply_adds for each in estimates.values())
    forms = {}
    for layer, found in sorted(estimates.items(), key=lambda item: -item[1].from_input):
        if limit is not None and found.from_input > limit and found.multiply_adds <= room:
            room -= found.multiply_adds
            forms[layer.name] = remedy_for(ranking[layer.name], stored=True)
    return forms


def _at_negligible_cost(
    context: Context, estimates: Estimates, ranking: dict[str, LayerSensitivity]
) -> dict[str, NodePlan]:
    """Safer forms that cost next to nothing, for tables, last layers and the noisier others."""
    inner = before_last_layer(context.model)
    usual = statistics.median([each.noise for each in estimates.values()] or [0])
    moves = [
        move
        for layer, found in estimates.items()
        if layer.kind is LayerKind.TABLE
        or found.noise >= usual
        or inner.isdisjoint(layer.output.consumers())
        for move in steps_of(ranking[layer.name])
        if ranking[layer.name].safer[move.form][1] <= NEGLIGIBLE_COST
    ]
    moves.sort(key=lambda move: -move.gain / move.cost)
    choice = choice_of(affordable(moves, ALL_NEGLIGIBLE_COST, lambda move: move.cost))
    # No limit called for these forms, so the report does not list their layers as raised.
    return {
        layer.name: replace(
            named_form(layer, choice[layer.name], context.target),
            raised=False,
            reason="more precise at next to no cost",
        )
        for layer in estimates
        if layer.name in choice
    }
