"""A fit as a value, from which any choice of forms is built without fitting again."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx_ir as ir

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import BaseConfig, ComposableConfig
from nc_onnx.data import Samples
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.garbage import collector_paused
from nc_onnx.fitting.inputs import Inputs, weighted_nodes
from nc_onnx.fitting.plain import run_function
from nc_onnx.fitting.searches import Search
from nc_onnx.fitting.settings import Settings
from nc_onnx.fitting.stages import Job, steps_of
from nc_onnx.fitting.workbench import Workbench
from nc_onnx.graph.loading import copy_model, model_fingerprint
from nc_onnx.graph.normalize import finalize
from nc_onnx.graph.spill import spilling
from nc_onnx.measure.judge import Judge
from nc_onnx.numerics.grid import TensorScale
from nc_onnx.ops.conformance import check_result, provider_warnings
from nc_onnx.precision.ladder import remedy_for
from nc_onnx.precision.ranking import MEASUREMENTS, LayerSensitivity
from nc_onnx.quantizer.forms import Choice
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan
from nc_onnx.quantizer.quantizer import apply_plan
from nc_onnx.report.model import LayerReport
from nc_onnx.runtime.providers import provider_name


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
    #: How each static activation is quantized, by its name in the float graph.
    activations: dict[str, TensorScale] = field(default_factory=dict)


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
    search: Search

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
        choice = choice or {}
        settings = self.settings
        with spilling(settings.spill):
            built = self._emit(choice, last and self.context.samples is None)
            more, notes = self.search.after(self._bench, choice, built.model)
            if more:
                named = {name: form for name, form in more.items() if isinstance(form, str)}
                built = self._emit({**more, **choice, **named})
            built.notes.extend(notes)
            for function, config in (job for job in self.jobs if not steps_of(job[0])):
                built.model = run_function(self.context, built.model, function, config)
            finalize(built.model)
        self.search.check_size(built.model)
        check_result(built.model, settings.target, self.custom_operators)
        providers = list(map(provider_name, settings.options.providers))
        built.warnings.extend(provider_warnings(built.model, providers))
        return built

    @cached_property
    def _bench(self) -> Workbench:
        return Workbench(self.context, self.jobs)

    def _emit(self, choice: Choice, in_place: bool = False) -> Built:
        if not self.jobs:
            model = self.model if in_place else copy_model(self.model)
            return Built(
                model, [*self.layers], [], None, [*self.context.notes], [*self.context.warnings]
            )
        context = self._bench.settled(choice, in_place)
        plan = context.plan
        layers = weighted_nodes(context.model)
        raised = [x.name for x in layers if x.name in plan.nodes and plan.nodes[x.name].raised]
        with collector_paused():
            origins = apply_plan(context.model, plan, self.settings.options.threads)
        layers = [_describe(layer, plan) for layer in layers]
        told = context.notes, context.warnings
        return Built(context.model, layers, raised, origins, *told, plan.activations)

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
            context = self._bench.settled(choice)
            bench = self._bench
            ranking = bench.priced(context, bench.estimates(context, only, samples=judge.samples))
            return bench.measured(
                context, ranking, lambda m: judge.verdict(m).loss, limit, deadline
            )

    def remedies(self, names: Collection[str], samples: Samples) -> dict[str, str]:
        """The form that the ladder would give each of these layers."""
        context = self._bench.planned({})
        bench = self._bench
        ranking = bench.priced(context, bench.estimates(context, names, samples=samples))
        return {layer.name: remedy_for(layer) for layer in ranking}


def _describe(layer: LayerReport, plan: Plan) -> LayerReport:
    entry = plan.nodes.get(layer.name, NodePlan(Mode.FLOAT, reason="the config does not select it"))
    if entry.weight is None:
        return replace(layer, form=entry.mode.value, reason=entry.reason)
    form = f"{entry.mode.value} {entry.weight.grid.dtype.value}"
    groups = f", groups of {entry.weight.group_size}" if entry.weight.group_size else ""
    return replace(layer, form=form + groups, reason=entry.reason)
