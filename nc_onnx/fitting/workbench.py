"""Try other forms on a fitted context: build them, size them, estimate and measure their harm."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from nc_onnx.data import Samples
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.garbage import collector_paused
from nc_onnx.fitting.stages import Job, Stage, run_stage
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.values import sole_consumer
from nc_onnx.numerics.weights import QuantizedWeight
from nc_onnx.ops.layers import Layer, LayerKind
from nc_onnx.precision.costs import Work, bytes_of
from nc_onnx.precision.estimate import FEW_SAMPLES, Estimate, estimate, estimate_from_weight
from nc_onnx.precision.ladder import Move, steps_of
from nc_onnx.precision.ranking import MEASUREMENTS, Group, LayerSensitivity, estimated, measured
from nc_onnx.quantizer.forms import SAFER, Choice, named_form
from nc_onnx.quantizer.plan import NodePlan, Plan, WeightKey
from nc_onnx.quantizer.quantizer import apply_plan
from nc_onnx.quantizer.ties import tables_by_head

# A file that is 1% larger counts as much as a model that is this many percent slower.
_BYTES_WEIGHT = 2.0
_NOISE_AFTER_FITTING = 0.5
# After each of the first moves, the layers this near to it in the graph's order are priced anew.
_REPRICED_MOVES = 100
_NEARBY = 4


class Workbench:
    """`jobs` round the weights that a choice changes. Without any, they are rounded to nearest."""

    def __init__(self, context: Context, jobs: list[Job]) -> None:
        self.context = context
        self._jobs = jobs
        #: The weights that other choices have had rounded. None stands for nearest rounding.
        self._rounded: dict[WeightKey, QuantizedWeight | None] = {}

    @cached_property
    def work(self) -> Work:
        return self.context._work()

    def planned(self, choice: Choice) -> Context:
        """A context on the same graph, to read plans from."""
        context = self.context._fork(self.context.model)
        context.choose(choice)
        return context

    def settled(self, choice: Choice, in_place: bool = False) -> Context:
        """A context with its plan complete. Only weights in a form new to them are rounded."""
        base = self.context
        with collector_paused():
            context = base._fork(base.model if in_place else copy_model(base.model))
        if choice:
            context.choose(choice)
            self._round_changed(context)
        context.settle()
        run_stage(context, self._jobs, Stage.CORRECT)
        return context

    def _round_changed(self, context: Context) -> None:
        plan = context.plan
        before = self.context.plan
        changed = {
            layer.name: (layer.key, spec)
            for layer in context.layers()
            if (spec := plan.weight_spec(layer)) and spec != before.weight_spec(layer)
        }

        def restore() -> None:
            known = ((key, self._rounded.get(key)) for key in changed.values())
            plan._weights.clear()
            plan._weights.update({key: w for key, w in known if w} | before._weights)

        restore()
        context._only = {name for name, key in changed.items() if key not in self._rounded}
        if context._only:
            run_stage(context, self._jobs, Stage.ROUND)
            self._rounded.update({changed[n]: plan._weights.get(changed[n]) for n in context._only})
            restore()  # a step that ignores `select` has rounded the others again too
        context._only = None

    def model(self, choice: Choice) -> ir.Model:
        context = self.settled(choice)
        with collector_paused():
            apply_plan(context.model, context.plan, context.runtime.threads)
        return context.model

    def estimates(
        self,
        context: Context,
        only: Collection[str] | None,
        menu: Collection[str] = SAFER,
        samples: Samples | None = None,
    ) -> dict[Layer, Estimate]:
        """A tied table goes where its head goes, and so is no layer of its own."""
        context.samples, every = samples or context.samples, context.layers()
        tied = {table for tables in tables_by_head(every).values() for table in tables}
        named = {x.name: x for x in every if context.plan.weight_spec(x) and x not in tied}
        layers = [layer for name, layer in named.items() if only is None or name in only]
        products = [x for x in layers if x.kind in (LayerKind.CONV, LayerKind.LINEAR)]
        found = {}
        if context.samples is not None:
            blocks = context.blocks("mixed_precision", products, at_most=FEW_SAMPLES)
            found = estimate(context.plan, blocks, menu)
        return {x: found.get(x) or estimate_from_weight(context.plan, x, menu) for x in layers}

    def _pricing(self, plan: Plan) -> Callable[[Layer, NodePlan], float]:
        """What a form would add to `plan` as that then stands, in shares of the time and bytes."""
        own = {layer.name: layer for layer in self.context.layers()}
        forms = {x.key: (x, plan.nodes[x.name]) for x in own.values() if x.name in plan.nodes}
        size = sum(bytes_of(*pair) for pair in forms.values())
        time = self.work.total(plan) or 1

        def price(layer: Layer, form: NodePlan) -> float:
            more = bytes_of(layer, form) - bytes_of(layer, plan.nodes[layer.name])
            slower = max(self.work.of_layer(own[layer.name], form, plan), 0)
            return _BYTES_WEIGHT * more / size + slower / time

        return price

    def priced(self, context: Context, estimates: dict[Layer, Estimate]) -> list[LayerSensitivity]:
        fitting = _NOISE_AFTER_FITTING if self._jobs and context.fits_rounding else 1.0
        return estimated(context.plan, estimates, self._pricing(context.plan), fitting)

    def moves(self, context: Context, ranking: list[LayerSensitivity]) -> list[Move]:
        """The ladder's moves. A layer costs less to raise once its neighbours compute in float."""
        plan = replace(context.plan, nodes=dict(context.plan.nodes))
        price = self._pricing(plan)
        layers = {x.name: x for x in context.layers()}
        names = list(layers)
        taken = list[Move]()
        waiting = {x.name: steps for x in ranking if x.error > 0 and (steps := steps_of(x))}
        while waiting and len(taken) < _REPRICED_MOVES:
            move = max((own[0] for own in waiting.values()), key=lambda m: m.gain / m.cost)
            taken.append(waiting[move.layer].pop(0))
            plan.nodes[move.layer] = named_form(layers[move.layer], move.form, plan.target)
            waiting = {name: own for name, own in waiting.items() if own}
            place = names.index(move.layer)
            for name in waiting.keys() & names[max(place - _NEARBY, 0) : place + _NEARBY + 1]:
                form = named_form(layers[name], waiting[name][0].form, plan.target)
                waiting[name][0] = replace(
                    waiting[name][0], cost=max(price(layers[name], form), 1e-9)
                )
        rest = (move for own in waiting.values() for move in own)
        return taken + sorted(rest, key=lambda move: -move.gain / move.cost)

    def measured(
        self,
        context: Context,
        ranking: list[LayerSensitivity],
        loss_of: Callable[[ir.Model], float],
        limit: int = MEASUREMENTS,
        deadline: float = math.inf,
    ) -> list[LayerSensitivity]:
        """The ranking by each layer's effect on the outputs, under a settled context's plan."""
        plan = context.plan
        layers = context.layers()
        tables = tables_by_head(layers)
        readers = {layer: sole_consumer(layer.output) for layer in layers}
        kinds = {x.name: (x.shape, reader and reader.op_type) for x, reader in readers.items()}

        def error_of(group: Group) -> float:
            names = {*group, *(x.name for name in group for x in tables.get(name, ()))}
            alone = {name: form for name, form in plan.nodes.items() if name in names}
            apply_plan(model := copy_model(context.model), replace(plan, nodes=alone))
            return loss_of(model)

        return measured(ranking, error_of, limit, deadline, kinds)
