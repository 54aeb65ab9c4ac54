"""What each safer form of a layer would gain, and what it would cost in time and bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace

from nc_onnx.calibration.sampled_inputs import FEW_SAMPLES
from nc_onnx.data import Samples
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.fitted import Fitted
from nc_onnx.ops.layers import Layer, LayerKind
from nc_onnx.precision.constants import BYTES_WEIGHT, NOISE_AFTER_FITTING
from nc_onnx.precision.costs import bytes_of
from nc_onnx.precision.estimate import (
    Estimate,
    estimate,
    estimate_from_weight,
)
from nc_onnx.precision.ladder import Move, steps_of
from nc_onnx.precision.ranking import LayerSensitivity, estimated
from nc_onnx.precision.regions import regions_that_pay
from nc_onnx.quantizer.forms import SAFER, named_form, stay_float
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan
from nc_onnx.quantizer.ties import tables_by_head

Estimates = dict[Layer, Estimate]
#: Layers, the most harmful first.
Ranking = list[LayerSensitivity]

# After each of this many moves, the layers near the one that moved are priced anew.
_REPRICED_MOVES = 100
# "Near" means at most this many layers away, in the graph's order.
_NEARBY = 4


def estimate_layers(
    context: Context,
    only: Collection[str] | None,
    menu: Collection[str] = SAFER,
    samples: Samples | None = None,
) -> Estimates:
    """Estimate the noise that each quantized layer adds to its own output.

    A tied table takes the form of its output layer, and so has no estimate of its own.

    Args:
        context: A fork of the fit's context, whose plan has the forms to estimate.
        only: The names of the layers to estimate, or None for all.
        menu: The other forms to estimate each layer in.
        samples: Samples to use in place of the context's. Without any, the weights alone count.
    """
    context.samples = samples or context.samples
    every = context.layers()
    tied = {table for tables in tables_by_head(every).values() for table in tables}
    named = {x.name: x for x in every if context.plan.weight_spec(x) and x not in tied}
    layers = [layer for name, layer in named.items() if only is None or name in only]
    products = [x for x in layers if x.kind in (LayerKind.CONV, LayerKind.LINEAR)]
    found = {}
    if context.samples is not None:
        inputs = context.sampled_inputs("mixed_precision", products)
        found = {layer: estimate(context.plan, layer, rows, menu) for layer, rows in inputs}
    return {x: found.get(x) or estimate_from_weight(context.plan, x, menu) for x in layers}


def work_per_batch(context: Context, estimates: Estimates) -> float:
    """The multiply-adds that the estimated layers make for one batch."""
    batches = min(FEW_SAMPLES, len(context.samples or [None]))
    return sum(each.multiply_adds for each in estimates.values()) / batches


def _pricing(fitted: Fitted, plan: Plan) -> Callable[[Layer, NodePlan], float]:
    """A function that prices a form against `plan`, in shares of the model's time and bytes.

    A model may run on any processor of its target. Leaving integers costs most on those with the
    fastest integer kernels, so their times count.
    """
    work = fitted.work.with_fastest_integers()
    own = {layer.name: layer for layer in fitted.context.layers()}
    forms = {x.key: (x, plan.nodes[x.name]) for x in own.values() if x.name in plan.nodes}
    size = sum(bytes_of(*pair) for pair in forms.values())
    time = work.total(plan) or 1

    def price(layer: Layer, form: NodePlan) -> float:
        larger = bytes_of(layer, form) - bytes_of(layer, plan.nodes[layer.name])
        slower = max(work.of_layer(own[layer.name], form, plan), 0)
        return BYTES_WEIGHT * larger / size + slower / time

    return price


def priced(fitted: Fitted, context: Context, estimates: Estimates) -> Ranking:
    """Rank layers by their estimates, with the price of each safer form under a context's plan."""
    will_be_fitted = fitted.store is not None and context.fits_rounding
    noise_left = NOISE_AFTER_FITTING if will_be_fitted else 1.0
    return estimated(context.plan, estimates, _pricing(fitted, context.plan), noise_left)


def raised_form(layer: Layer, name: str, plan: Plan) -> NodePlan:
    """A safer form for a layer whose weight has been fitted in the form that `plan` gives it.

    Float arithmetic keeps those integers if they have a full 8 bits for each channel. Fitting
    others would gain little, and take one more pass over the samples.
    """
    form = named_form(layer, name, plan.target)
    now = plan.weight_spec(layer)
    if name != "float_compute" or now is None or form.weight is None:
        return form
    is_as_fine = now.per_channel >= form.weight.per_channel and now.grid == form.weight.grid
    return replace(form, weight=now) if is_as_fine else form


def ordered_moves(fitted: Fitted, context: Context, ranking: Ranking) -> list[Move]:
    """The moves to safer forms, the most gain for the cost first.

    Each move is priced on the model that the moves before it leave. The first layer to leave an
    integer region adds conversions on both of its sides. Its neighbours then cost less to raise,
    and what is left of a broken region may cost nothing.
    """
    plan = replace(context.plan, nodes=dict(context.plan.nodes))
    price = _pricing(fitted, plan)
    layers = {layer.name: layer for layer in context.layers()}
    names = list(layers)
    taken: list[Move] = []
    waiting = {x.name: steps for x in ranking if x.error > 0 and (steps := steps_of(x))}
    while waiting and len(taken) < _REPRICED_MOVES:
        move = max((own[0] for own in waiting.values()), key=lambda m: m.gain / m.cost)
        taken.append(waiting[move.layer].pop(0))
        before = plan.nodes[move.layer]
        plan.nodes[move.layer] = named_form(layers[move.layer], move.form, plan.target)
        if not waiting[move.layer]:
            del waiting[move.layer]
        place = names.index(move.layer)
        for name in waiting.keys() & names[max(place - _NEARBY, 0) : place + _NEARBY + 1]:
            # Only layers that round their inputs share any conversions.
            if {before.mode, plan.nodes[name].mode} <= {Mode.STATIC, Mode.DYNAMIC}:
                step = waiting[name][0]
                cost = price(layers[name], named_form(layers[name], step.form, plan.target))
                waiting[name][0] = replace(step, cost=max(cost, 1e-9))
    rest = (move for own in waiting.values() for move in own)
    return taken + sorted(rest, key=lambda move: -move.gain / move.cost)


def faster_on_integers(context: Context, layers: list[Layer], least_gain: float) -> list[Layer]:
    """Pick the static layers whose regions are predicted to run faster than in float.

    Args:
        context: A context whose plan has the layers in static forms.
        layers: The layers to pick from.
        least_gain: The share of the model's time that the picked layers must save together. If
            they save less, none is picked.
    """
    work = context.work()
    plan = context.plan
    paying = regions_that_pay(work, plan)

    def time_with_float(floats: list[Layer]) -> float:
        forms = dict.fromkeys((layer.name for layer in floats), stay_float(""))
        return work.total(replace(plan, nodes=plan.nodes | forms))

    best = time_with_float([layer for layer in layers if layer.name not in paying])
    if best < (1 - least_gain) * time_with_float(layers):
        return [layer for layer in layers if layer.name in paying]
    return []


def faster_in_float(context: Context, layers: list[Layer]) -> list[Layer]:
    """Pick the matrix products that are predicted to run faster in float than as planned.

    Args:
        context: A context whose plan has the layers in dynamic forms.
        layers: The MatMul and Gemm layers to pick from. Those that read one tensor share its
            quantizer, and are picked together.
    """
    if not layers:
        return []
    work = context.work()
    readers = defaultdict(list)
    for layer in layers:
        readers[layer.input, layer.input_axis].append(layer)
    slowed = (group for group in readers.values() if work.is_faster_in_float(group, context.plan))
    return [layer for group in slowed for layer in group]
