"""Choose each layer's width for the least loss within a number of bytes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from nc_onnx.choosing.effort import size_ranking_effort
from nc_onnx.choosing.harm import HarmMeter
from nc_onnx.choosing.pricing import Ranking, estimate_layers, work_per_batch
from nc_onnx.config import WeightFormat
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.fitted import Fitted
from nc_onnx.graph.normalize import finalize
from nc_onnx.graph.saving import serialized_size
from nc_onnx.graph.values import name_of
from nc_onnx.ops.layers import Layer
from nc_onnx.precision.budget import NoRoomError
from nc_onnx.precision.costs import bytes_of
from nc_onnx.precision.ladder import affordable, choice_of, moves_of
from nc_onnx.precision.ranking import estimated
from nc_onnx.quantizer.forms import WIDTHS, Choice, safer_forms
from nc_onnx.quantizer.plan import Mode, NodePlan

# A wider form is worth its bytes only if it leaves at most this share of the layer's error.
_WORTH_BYTES = 0.97
# The forms that each start may give a layer, the widest first.
_STARTS = (["int8/-1"], ["int4/128", "int4/64"], ["int2/128", "int2/64"], list(WIDTHS), ["fp32"])
# A node takes about this many bytes, and its weight's name three times.
_NODE_BYTES = 85


def forms_within(draft: Fitted, given: Choice, reserved_bytes: int) -> Choice:
    """Start all layers at the widest form that fits the budget, and spend the rest where it helps.

    Args:
        draft: A fit whose weights are not rounded yet. Its budget has `max_bytes`.
        given: Forms that were chosen before this search, and that it starts from.
        reserved_bytes: What to leave of the budget, for whatever is added to the model later.
    """
    budget = draft.context.budget
    assert budget.max_bytes is not None

    def room_with(choice: Choice) -> int:
        """The bytes that are left of the budget. Sizes are only predicted, so this builds."""
        model = draft.trial(choice)
        finalize(model)
        return allowed - reserved_bytes - serialized_size(model, draft.has_external_data)

    allowed = budget.max_bytes
    shortfalls = []
    for smaller in _starts(draft.planned(given), budget.scope):
        start = {**given, **smaller}
        room: float = room_with(start)
        if room >= 0:
            break
        shortfalls.append(-int(room))
    else:
        raise NoRoomError(
            f"No model fits in {allowed:,} bytes. The least possible here is "
            f"{allowed + min(shortfalls):,}: raise the budget, or exclude fewer layers."
        )

    draft.spare_bytes = int(room)
    ranking = _ranking(draft, start)
    while raised := _spend(ranking, room):
        choice: dict[str, str | NodePlan] = {**start, **raised}
        is_all_float = list(raised.values()).count("fp32") == len(ranking)
        excess = 1 if is_all_float else -room_with(choice)
        if excess <= 0:
            draft.spare_bytes = -excess
            return choice
        room = min(room, _cost_of(raised, ranking)) - excess
    return start


def _ranking(draft: Fitted, start: Choice) -> Ranking:
    """The layers by their harm in these forms, with the bytes that each wider form adds."""
    context = draft.settled(start)
    estimates = estimate_layers(context, context.budget.scope, ["fp32", *WIDTHS])

    def added_bytes(layer: Layer, form: NodePlan) -> float:
        return _written(layer, form) - _written(layer, context.plan.nodes[layer.name])

    ranking = estimated(context.plan, estimates, added_bytes)
    if context.samples is None:
        return ranking
    draft.work_per_batch = work_per_batch(context, estimates)
    batches, measurements = size_ranking_effort(draft)
    meter = HarmMeter(context, context.few_samples("mixed_precision", batches))
    return meter.ranked(ranking, measurements)


def _starts(context: Context, scope: frozenset[str]) -> Iterator[Choice]:
    """The plan as it is, and then ever smaller ones. A tiny weight is smallest in float32."""
    layers = [x for x in context.layers() if x.name in scope and context.plan.weight_spec(x)]
    start: dict[str, NodePlan] = {}
    yield {}
    for menu in _STARTS:
        before = dict(start)
        for layer in layers:
            now = start.get(layer.name, context.plan.nodes[layer.name])
            forms = safer_forms(layer, now, context.target, menu).values()
            best = min((now, *forms), key=lambda form: _written(layer, form))
            if best is not now:
                start[layer.name] = replace(best, raised=False)
        floats = sum(form.mode is Mode.FLOAT for form in start.values())
        if start != before and floats < len({layer.name for layer in layers}):
            yield dict(start)


def _written(layer: Layer, form: NodePlan) -> float:
    """The bytes of a weight and of the nodes that decode it, which outweigh a small one."""
    if form.weight is None:
        nodes = 0
    elif form.mode is not Mode.WEIGHT_ONLY:
        nodes = 5
    elif form.storage is WeightFormat.Cast:
        nodes = 4 if form.weight.grid.dtype.bits >= 8 and not form.weight.group_size else 8
    else:
        nodes = 2
    return bytes_of(layer, form) + nodes * (_NODE_BYTES + 3 * len(name_of(layer.source)))


def _cost_of(choice: dict[str, str], ranking: Ranking) -> float:
    """The bytes that a choice adds. A form that is both better and smaller subtracts some."""
    return sum(x.safer[choice[x.name]][1] for x in ranking if x.name in choice)


def _spend(ranking: Ranking, room: float) -> dict[str, str]:
    """Take the best moves that fit in `room` bytes, and then give each layer what the rest buys."""
    choice = choice_of(affordable(moves_of(ranking, _WORTH_BYTES), room, lambda move: move.cost))
    room -= _cost_of(choice, ranking)
    for layer in (layer for layer in ranking if layer.error > 0):
        left, spent = layer.safer.get(choice.get(layer.name, ""), (1.0, 0.0))
        better = {
            form: (rest, cost)
            for form, (rest, cost) in layer.safer.items()
            if rest < left * _WORTH_BYTES and max(cost - spent, 0) <= room
        }
        if better:
            choice[layer.name] = min(better, key=better.__getitem__)
            room -= better[choice[layer.name]][1] - spent
    return choice
