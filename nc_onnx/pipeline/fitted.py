"""A fit as a value, from which any choice of forms is built without fitting again."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx_ir as ir

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import BaseConfig, ComposableConfig
from nc_onnx.graph.loading import copy_model, model_fingerprint
from nc_onnx.graph.normalize import finalize
from nc_onnx.graph.spill import spilling
from nc_onnx.measure.closeness import decibels
from nc_onnx.measure.judge import Judge
from nc_onnx.ops.conformance import check_result, provider_warnings
from nc_onnx.pipeline.context import Context
from nc_onnx.pipeline.garbage import collector_paused
from nc_onnx.pipeline.inputs import Inputs, weighted_nodes
from nc_onnx.pipeline.plain import run_function
from nc_onnx.pipeline.settings import Settings
from nc_onnx.pipeline.stages import Job, Stage, run_stage, steps_of
from nc_onnx.precision.estimate import FEW_SAMPLES
from nc_onnx.precision.ladder import Budget, Ladder, Move, Point, moves_of, remedy_for
from nc_onnx.precision.ranking import MEASUREMENTS, Group, LayerSensitivity, estimated, measured
from nc_onnx.quantizer.forms import Choice
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan, WeightKey
from nc_onnx.quantizer.quantizer import apply_plan
from nc_onnx.quantizer.ties import tables_by_head
from nc_onnx.report.model import LayerReport
from nc_onnx.runtime.data import Samples

_MEASUREMENTS_FOR_A_FLOOR = 48
# At most this share of the weights returns to float32, which keeps the file half the size.
_FLOAT_WEIGHT_SHARE = 0.3
# Where a floor is out of reach, the search settles for this much over the least loss: 1 dB.
_NEARLY = 1.26


@dataclass
class Built:
    """A quantized model, and what became of each layer."""

    model: ir.Model
    layers: list[LayerReport]
    raised: list[str]
    #: The float graph's name for each node that was renamed. None if no plan tells them all.
    origins: dict[str, str] | None
    notes: list[str]
    warnings: list[str]


@dataclass(frozen=True, eq=False)
class Fitted:
    """The rewritten float graph, and all that was learnt from the data."""

    context: Context
    #: The staged algorithms, and the plain functions that were written after the first of them.
    jobs: list[Job]
    inputs: Inputs
    settings: Settings
    #: What the model had before any algorithm ran.
    custom_operators: set[str]
    layers: list[LayerReport]
    #: The weights that other choices have had rounded.
    _rounded: set[WeightKey] = field(default_factory=set)

    @property
    def model(self) -> ir.Model:
        return self.context.model

    @property
    def recipe(self) -> BaseConfig:
        return ComposableConfig(self.context.configs)

    @property
    def statistics(self) -> Statistics:
        return Statistics(self._fingerprint, self.context.calibrator.summaries)

    @cached_property
    def _fingerprint(self) -> str:
        return "" if self.inputs.reference is None else model_fingerprint(self.inputs.reference)

    def build(self, choice: Choice | None = None, *, last: bool = False) -> Built:
        """The model with some layers in other forms. The `last` build may use the fit up."""
        choice, settings = choice or {}, self.settings
        with spilling(settings.spill):
            built = self._emit(self._settled(choice, last and self.context.samples is None))
            if self.context._floor is not None:
                built = self._within(built, choice, *self.context._floor)
            for function, config in (job for job in self.jobs if not steps_of(job[0])):
                built.model = run_function(self.context, built.model, function, config)
            finalize(built.model)
        check_result(built.model, settings.target, self.custom_operators)
        providers = [p if isinstance(p, str) else p[0] for p in settings.options.providers]
        built.warnings.extend(provider_warnings(built.model, providers))
        return built

    def _settled(self, choice: Choice, in_place: bool = False) -> Context:
        """A context with its plan complete. Only weights in a form new to them are rounded."""
        base = self.context
        with collector_paused():
            context = base._fork(base.model if in_place else copy_model(base.model))
        if choice:
            context.choose(choice)
            fresh = {
                layer.name: (layer.key, spec)
                for layer in context.layers()
                if (spec := context.plan.weight_spec(layer))
                and spec != base.plan.weight_spec(layer)
            }
            context._only = {name for name, key in fresh.items() if key not in self._rounded}
            if context._only:
                run_stage(context, self.jobs, Stage.ROUND)
            self._rounded.update(fresh.values())
            context._only = None
        if self.jobs:
            context.settle()
            run_stage(context, self.jobs, Stage.CORRECT)
        return context

    def _emit(self, context: Context) -> Built:
        if not self.jobs:
            return Built(context.model, [*self.layers], [], None, context.notes, context.warnings)
        plan, layers = context.plan, weighted_nodes(context.model)
        raised = [x.name for x in layers if x.name in plan.nodes and plan.nodes[x.name].raised]
        with collector_paused():
            origins = apply_plan(context.model, plan, self.settings.options.threads)
        layers = [_describe(layer, plan) for layer in layers]
        return Built(context.model, layers, raised, origins, context.notes, context.warnings)

    @cached_property
    def _judge(self) -> Judge:
        """On samples that were fitted to, so unseen ones come out a little worse."""
        samples = self.context.few_samples("A limit on the loss", FEW_SAMPLES)
        return Judge(self.context.model, samples, self.settings.runtime)

    def _within(self, built: Built, choice: Choice, max_loss: float, scope: set[str]) -> Built:
        """`built`, or else the model that raises the fewest more layers to keep to `max_loss`."""
        start = Point({}, self._judge.verdict(built.model).loss)
        if Budget(max_loss).is_met(start.loss, 0):
            return built

        def score(more: dict[str, str]) -> Point:
            model = self._emit(self._settled({**choice, **more})).model
            return Point(more, self._judge.verdict(model).loss)

        ranking = self.rank(self._judge, choice, scope, _MEASUREMENTS_FOR_A_FLOOR)
        ladder = Ladder(_mostly_integer(moves_of(ranking), ranking), score, start)
        point = ladder.climb(Budget(max_loss))
        if (least := point.loss or 0.0) > max_loss:
            point = ladder.climb(Budget(least * _NEARLY))
        if point.choice:
            built = self._emit(self._settled({**choice, **point.choice}))
        if (reached := point.loss or 0.0) > max_loss:
            built.notes.append(
                f"Raising layers brought the worst output to {decibels(1, reached):.1f} dB, short "
                f"of {decibels(1, max_loss):.3g} dB."
            )
        return built

    def rank(
        self,
        judge: Judge,
        choice: Choice,
        only: Collection[str] | None = None,
        limit: int = MEASUREMENTS,
        deadline: float = math.inf,
    ) -> list[LayerSensitivity]:
        """The quantized layers, the most harmful first, as `judge` finds with each one alone."""
        with spilling(self.settings.spill):
            context = self._settled(choice)
            plan, tables = context.plan, tables_by_head(context.layers())

            def error_of(group: Group) -> float:
                names = {*group, *(x.name for name in group for x in tables.get(name, ()))}
                alone = {name: form for name, form in plan.nodes.items() if name in names}
                apply_plan(model := copy_model(context.model), replace(plan, nodes=alone))
                return judge.verdict(model).loss

            return measured(_estimated(context, judge.samples, only), error_of, limit, deadline)

    def remedies(self, names: Collection[str], samples: Samples) -> dict[str, str]:
        """The form that the ladder would give each of these layers."""
        context = self.context._fork(self.context.model)
        return {layer.name: remedy_for(layer) for layer in _estimated(context, samples, names)}


def _estimated(
    context: Context, samples: Samples, only: Collection[str] | None
) -> list[LayerSensitivity]:
    """A tied table goes where its head goes, and so is no layer of its own."""
    context.samples, every = samples, context.layers()
    tied = {table for tables in tables_by_head(every).values() for table in tables}
    layers = {x.name: x for x in every if context.plan.weight_spec(x) and x not in tied}
    chosen = [layer for name, layer in layers.items() if only is None or name in only]
    return estimated(context.plan, chosen, context._estimates(chosen))


def _mostly_integer(moves: list[Move], ranking: list[LayerSensitivity]) -> list[Move]:
    sizes = {layer.name: layer.weights for layer in ranking}
    room, kept = _FLOAT_WEIGHT_SHARE * sum(sizes.values()), []
    for move in moves:
        if (size := sizes[move.layer] * (move.form == "fp32")) <= room:
            room -= size
            kept.append(move)
    return kept


def _describe(layer: LayerReport, plan: Plan) -> LayerReport:
    entry = plan.nodes.get(layer.name, NodePlan(Mode.FLOAT, reason="the config does not select it"))
    if entry.weight is None:
        return replace(layer, form=entry.mode.value, reason=entry.reason)
    form = f"{entry.mode.value} {entry.weight.grid.dtype.value}"
    groups = f", groups of {entry.weight.group_size}" if entry.weight.group_size else ""
    return replace(layer, form=form + groups, reason=entry.reason)
