"""Measure the harm that each layer's quantization does to the model's outputs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import replace

import onnx_ir as ir

from nc_onnx.choosing.pricing import Ranking, estimate_layers, priced
from nc_onnx.choosing.splicing import SplitModel
from nc_onnx.data import Samples
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.fitted import Fitted
from nc_onnx.graph.spill import spilling
from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import name_of, sole_consumer
from nc_onnx.measure.judge import Judge
from nc_onnx.ops.layers import layers_of
from nc_onnx.precision.ladder import remedy_for
from nc_onnx.precision.ranking import MEASUREMENTS, Group, measured
from nc_onnx.quantizer.forms import Choice
from nc_onnx.quantizer.plan import Mode
from nc_onnx.quantizer.ties import tables_by_head


class HarmMeter:
    """Measures the loss at the model's outputs when only some layers are quantized.

    Args:
        context: A context whose plan is settled.
        samples: The batches to measure on.
        like: A judge that has seen more batches, and so knows better what the outputs are.
    """

    def __init__(self, context: Context, samples: Samples, like: Judge | None = None) -> None:
        settings = context.settings
        self._plan = context.plan
        self._floats = SplitModel(context.model, settings.runtime)
        self._judge = Judge(
            context.model, samples, settings.runtime, settings.criteria, session=self._floats
        )
        if like is not None:
            self._judge.parts = like.parts
        self._companions = _companions(context)
        readers = {layer: sole_consumer(layer.output) for layer in context.layers()}
        #: For each layer in the graph's order, a key that layers of about the same harm share.
        self.kinds: dict[str, Hashable] = {
            layer.name: (layer.shape, reader and reader.op_type)
            for layer, reader in readers.items()
        }

    def loss_of(self, group: Group) -> float:
        """The loss with these layers in their planned forms, and all others in float."""
        names = [*group, *(name for layer in group for name in self._companions.get(layer, ()))]
        forms = {name: self._plan.nodes[name] for name in names if name in self._plan.nodes}
        is_stream = any(self._judge.links)
        alone = replace(self._plan, nodes=forms)
        return self._judge.verdict(self._floats.spliced(alone, has_same_feeds=not is_stream)).loss

    def ranked(self, ranking: Ranking, limit: int, deadline: float = math.inf) -> Ranking:
        """Rank layers by the loss when each alone is quantized.

        Args:
            ranking: The layers, in the order of their estimates.
            limit: The most measurements to make. With more layers, some are measured in groups.
            deadline: The `time.monotonic()` at which to give up with TimeoutError.
        """
        return measured(ranking, self.loss_of, limit, deadline, self.kinds)


def _companions(context: Context) -> dict[str, list[str]]:
    """By a layer's name, the nodes that are quantized only because it is.

    Those are the tables that share its weight, and the integer operators that follow it, such as a
    residual Add, whose rounding would otherwise be blamed on no layer.
    """
    companions = defaultdict[str, list[str]](list)
    for head, tables in tables_by_head(context.layers()).items():
        companions[head] += [table.name for table in tables]
    #: The nearest static layer before each static node, with that layer's place in the graph.
    owners: dict[ir.Node, tuple[int, str]] = {}
    for place, node in enumerate(all_nodes(context.model)):
        form = context.plan.nodes.get(name_of(node))
        if form is None or form.mode is not Mode.STATIC:
            continue
        if layers := layers_of(node):
            owners[node] = owners[layers[0].output.producer() or node] = place, name_of(node)
        elif before := [owners[each] for each in node.predecessors() if each in owners]:
            owners[node] = max(before)
            companions[owners[node][1]].append(name_of(node))
    return companions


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
    with spilling(fitted.settings.spill):
        context = fitted.settled(choice)
        ranking = priced(fitted, context, estimate_layers(context, only, samples=samples))
        return HarmMeter(context, samples).ranked(ranking, MEASUREMENTS, deadline)


def remedies(fitted: Fitted, names: Collection[str], samples: Samples) -> dict[str, str]:
    """For each of these layers, the cheapest safer form that removes most of its error."""
    context = fitted.planned({})
    ranking = priced(fitted, context, estimate_layers(context, names, samples=samples))
    return {layer.name: remedy_for(layer) for layer in ranking}
