"""Choose the forms that layers start in, from estimates alone, before any weight is fitted."""

from __future__ import annotations

import statistics
from dataclasses import replace

from nc_onnx.choosing.pricing import Estimates, estimate_layers, priced, work_per_batch
from nc_onnx.choosing.size import forms_within
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.fitted import Fitted
from nc_onnx.interface.vocabulary import is_language_model
from nc_onnx.ops.layers import Layer, LayerKind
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
        draft.work_per_batch = work_per_batch(context, estimates)
        noisy = _with_noisy_inputs(budget, estimates)
        in_blocks = _in_blocks(context, noisy)
        others = [layer.name for layer in noisy if layer.name not in in_blocks]
        # Pricing runs the whole model, which a huge one is spared unless it is needed.
        if others or budget.weigh:
            ranking = {layer.name: layer for layer in priced(draft, context, estimates)}
            if budget.weigh:
                forms.update(_at_negligible_cost(context, estimates, ranking))
            forms.update({name: remedy_for(ranking[name], stored=True) for name in others})
        forms.update(in_blocks)
    if budget.max_bytes is not None and budget.scope:
        return forms_within(draft, forms, reserved_bytes)
    return forms


def _with_noisy_inputs(budget: Budget, estimates: Estimates) -> list[Layer]:
    """The layers whose rounded input is too noisy, the worst first, as far as the budget goes."""
    limit = budget.max_input_noise
    room = budget.max_share * sum(each.multiply_adds for each in estimates.values())
    noisy = []
    for layer, found in sorted(estimates.items(), key=lambda item: -item[1].from_input):
        if limit is not None and found.from_input > limit and found.multiply_adds <= room:
            room -= found.multiply_adds
            noisy.append(layer)
    return noisy


def _in_blocks(context: Context, noisy: list[Layer]) -> dict[str, str]:
    """Blocks for a language model's noisy layers with row scales, and for all with their weights.

    Float arithmetic may be priced lower on a prompt, but decoding is bound by the bytes read.
    The branches of a merged decoder share their weights, which two forms would store twice.
    """
    keys = {layer.key for layer in noisy if context.plan.nodes[layer.name].rows is not None}
    if not keys or not is_language_model(context.model):
        return {}
    products = (layer for layer in context.layers() if layer.kind is LayerKind.LINEAR)
    names = (layer.name for layer in products if layer.key in keys)
    return {name: "blockwise" for name in names if name in context.budget.scope}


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
