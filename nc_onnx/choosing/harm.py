"""Measure the harm that each layer's quantization does to the model's outputs."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from nc_onnx.choosing.pricing import Ranking, estimate_layers, priced
from nc_onnx.data import Samples
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.fitted import Fitted
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.spill import spilling
from nc_onnx.graph.values import sole_consumer
from nc_onnx.measure.judge import Judge
from nc_onnx.precision.estimate import FEW_SAMPLES
from nc_onnx.precision.ladder import remedy_for
from nc_onnx.precision.ranking import MEASUREMENTS, Group, measured
from nc_onnx.quantizer.forms import Choice
from nc_onnx.quantizer.quantizer import apply_plan
from nc_onnx.quantizer.ties import tables_by_head

# These bound the time that a search takes. Work is counted in multiply-adds and not timed, so
# that equal inputs give equal models.
#: The work for one run of a judge, and the fewest and most batches that it gets.
_JUDGED_WORK = 1e11
JUDGED_BATCHES = (FEW_SAMPLES, 128)
#: The most batches that a ranking runs on.
RANKED_BATCHES = 8
#: The work for a whole ranking, and the fewest and most measurements that it makes.
_RANKING_WORK = 4e12
_MEASUREMENTS = (16, 96)
#: Building and loading a model takes about a millisecond for each node, which is this much work.
_WORK_PER_NODE = 3e7


def _within(count: float, bounds: tuple[int, int]) -> int:
    return int(min(max(count, bounds[0]), bounds[1]))


def affordable_judge(fitted: Fitted, bounds: tuple[int, int] = JUDGED_BATCHES) -> Judge:
    """A judge on as many batches as a search can afford, within these bounds.

    The fit has seen those batches, so the model does a little worse on others.
    """
    return fitted.judge(_within(_JUDGED_WORK / (fitted.work_per_batch + 1), bounds))


def affordable_measurements(fitted: Fitted, judge: Judge) -> int:
    """How many models a search's ranking may build and judge."""
    building = _WORK_PER_NODE * len(fitted.model.graph)
    each = building + fitted.work_per_batch * len(judge.samples)
    return _within(_RANKING_WORK / each, _MEASUREMENTS)


def measure_harm(
    context: Context, ranking: Ranking, judge: Judge, limit: int, deadline: float = math.inf
) -> Ranking:
    """Rank layers by the loss at the outputs when each alone is quantized.

    Args:
        context: A context whose plan is settled.
        ranking: The layers, in the order of their estimates.
        judge: It measures the loss.
        limit: The most models to build. With more layers, some are measured in groups.
        deadline: The `time.monotonic()` at which to give up with TimeoutError.
    """
    plan = context.plan
    layers = context.layers()
    tables = tables_by_head(layers)
    readers = {layer: sole_consumer(layer.output) for layer in layers}
    kinds = {x.name: (x.shape, reader and reader.op_type) for x, reader in readers.items()}

    def loss_of(group: Group) -> float:
        names = {*group, *(table.name for name in group for table in tables.get(name, ()))}
        alone = {name: form for name, form in plan.nodes.items() if name in names}
        model = copy_model(context.model)
        apply_plan(model, replace(plan, nodes=alone))
        return judge.verdict(model).loss

    return measured(ranking, loss_of, limit, deadline, kinds)


def rank(
    fitted: Fitted,
    samples: Samples,
    choice: Choice,
    only: Collection[str] | None = None,
    deadline: float = math.inf,
) -> Ranking:
    """The quantized layers of a fit, the most harmful first.

    Args:
        fitted: The fit.
        samples: A few samples to measure on.
        choice: The layers that take another form than the fit's own.
        only: The names of the layers to rank, or None for all.
        deadline: The `time.monotonic()` at which to give up with TimeoutError.
    """
    settings = fitted.settings
    judge = Judge(fitted.model, samples, settings.runtime, settings.criteria)
    with spilling(settings.spill):
        context = fitted.settled(choice)
        ranking = priced(fitted, context, estimate_layers(context, only, samples=samples))
        return measure_harm(context, ranking, judge, MEASUREMENTS, deadline)


def remedies(fitted: Fitted, names: Collection[str], samples: Samples) -> dict[str, str]:
    """For each of these layers, the cheapest safer form that removes most of its error."""
    context = fitted.planned({})
    ranking = priced(fitted, context, estimate_layers(context, names, samples=samples))
    return {layer.name: remedy_for(layer) for layer in ranking}
