"""A fit, from which a model with any choice of forms is built without fitting again."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx_ir as ir

from nc_onnx.calibration.cache import need_for
from nc_onnx.config import BaseConfig, ComposableConfig
from nc_onnx.data import Samples
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.garbage import collector_paused
from nc_onnx.fitting.integer_io import Grids, use_integer_io
from nc_onnx.fitting.layer_reports import raised_layers, weighted_nodes, with_form
from nc_onnx.fitting.plain import run_function
from nc_onnx.fitting.settings import Settings
from nc_onnx.fitting.stages import Job, Stage, run_stage, stages_of
from nc_onnx.fitting.weight_store import WeightStore
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.normalize import finalize
from nc_onnx.graph.saving import serialized_size
from nc_onnx.graph.spill import spilling
from nc_onnx.measure.judge import Judge
from nc_onnx.measure.verdict import Verdict
from nc_onnx.numerics.grid import TensorScale
from nc_onnx.ops.conformance import check_result, provider_warnings
from nc_onnx.precision.budget import OverBudgetError
from nc_onnx.precision.costs import Work
from nc_onnx.precision.ranking import LayerSensitivity
from nc_onnx.quantizer.forms import Choice
from nc_onnx.quantizer.placement import activation_specs
from nc_onnx.quantizer.quantizer import apply_plan
from nc_onnx.report.model import LayerReport
from nc_onnx.runtime.providers import provider_name


@dataclass(frozen=True)
class Offer:
    """A rewrite that a FINISH step left for the user to ask for. See `Context.offer`."""

    sentence: str
    step: Callable[[Context], object]
    #: A context on its own copy of the model, from before that was tidied.
    context: Context

    def build(self) -> ir.Model:
        """The model with the rewrite."""
        context = self.context.fork(copy_model(self.context.model))
        self.step(context)
        finalize(context.model)
        return context.model


@dataclass
class Built:
    """A quantized model, and what became of each layer."""

    model: ir.Model
    layers: list[LayerReport]
    #: The names of the layers that got a safer form than their config asks for.
    raised: list[str]
    #: The float graph's name for each node that was renamed. None if a plain function built it.
    origins: dict[str, str] | None
    #: The context that it was written from, which has the notes and warnings for the report.
    context: Context
    #: How each static activation is quantized, by its name in the float graph.
    activations: dict[str, TensorScale] = field(default_factory=dict)
    integer_io: Grids = field(default_factory=dict)
    offers: list[Offer] = field(default_factory=list)


@dataclass(eq=False)
class Fitted:
    """The rewritten float graph, its plan, and all that was learnt from the data.

    It starts as a draft, whose models have their weights rounded to nearest. `round_weights` gives
    the real fit. Building a model never searches, and does not change what is built next.
    """

    context: Context
    #: The staged algorithms, and the plain functions that were written after the first of them.
    jobs: list[Job]
    #: All of the user's samples, including those that are held out of fitting.
    samples: Samples | None
    #: The custom operators and the layers that the model had before any algorithm ran.
    custom_operators: set[str]
    layers: list[LayerReport]
    #: Whether the weights will be saved in a file of their own, which takes a few more bytes.
    has_external_data: bool
    #: The fitted weights. A draft has none.
    store: WeightStore | None = None
    #: The multiply-adds of one batch, once a search has counted them.
    work_per_batch: float = 0.0
    #: What a size search could not spend, since no wider form fitted into it.
    spare_bytes: int = 0
    #: Makes `judge`. The run that the fit belongs to sets this.
    make_judge: Callable[[Fitted], Judge] | None = None
    #: What searches have measured: the verdict on each choice, and rankings of the layers.
    verdicts: dict[Hashable, Verdict] = field(default_factory=dict, init=False)
    rankings: dict[Hashable, list[LayerSensitivity]] = field(default_factory=dict, init=False)
    _latest_trial: tuple[Choice, Built] | None = field(default=None, init=False)

    @property
    def model(self) -> ir.Model:
        return self.context.model

    @property
    def settings(self) -> Settings:
        return self.context.settings

    @property
    def recipe(self) -> BaseConfig:
        """The config that ran, with any automatic choices made."""
        return ComposableConfig(self.context.configs)

    @cached_property
    def work(self) -> Work:
        """The target's estimate of the time that the graph takes under any plan."""
        return self.context.work()

    @cached_property
    def judge(self) -> Judge:
        """The judge of its searches. The fit has seen those batches, so others fare a bit worse."""
        assert self.make_judge is not None
        return self.make_judge(self)

    def round_weights(self, forms: Choice, store: WeightStore) -> Fitted:
        """Run the ROUND stage on a draft, which must not be used afterwards.

        Args:
            forms: The layers that are to start in another form than the plan's.
            store: Where fitted weights are looked up and kept.
        """
        context = self.context
        if self.jobs:
            context.choose(forms)
            # Rounding sweeps over the samples, and can collect the activations' ranges on its way.
            specs = activation_specs(context.model, context.plan)
            context.calibrator.declare(need_for(*item) for item in specs.items())
            store.round_all(context, self.jobs)
        return replace(self, store=store)

    def planned(self, choice: Choice) -> Context:
        """A context on the fit's own graph with these forms in its plan. It is only for reading."""
        context = self.context.fork(self.model)
        context.choose(choice)
        return context

    def settled(self, choice: Choice, in_place: bool = False) -> Context:
        """A context with these forms and a complete plan, on a copy of the graph."""
        with collector_paused():
            context = self.context.fork(self.model if in_place else copy_model(self.model))
        if choice:
            context.choose(choice)
            if self.store is not None:
                self.store.round_changed(context, self.context.plan, self.jobs)
        context.settle()
        if self.store is not None:
            run_stage(context, self.jobs, Stage.CORRECT)
        return context

    def trial(self, choice: Choice) -> ir.Model:
        """An unfinished model with these forms, for a search to measure."""
        self._latest_trial = None  # This frees its weights before the next model's are made.
        built = self._write(choice)
        self._latest_trial = dict(choice), built
        return built.model

    def build(self, choice: Choice | None = None, *, last: bool = False) -> Built:
        """The finished model, checked against its budget and its target. Nothing may edit it.

        Args:
            choice: The layers that take another form than the plan's.
            last: Whether the fit may be used up, which saves a copy of the graph.
        """
        choice = choice or {}
        settings = self.settings
        latest = self._latest_trial
        self._latest_trial = None
        with spilling(settings.spill):
            # A search often ends on the model that it measured last.
            built = latest[1] if latest and latest[0] == choice else self._write(choice, last)
            self._finish(built)
            for algorithm, config in self.jobs:
                if not stages_of(algorithm):
                    built.model = run_function(self.context, built.model, algorithm, config)
            finalize(built.model)
            if settings.integer_io:
                built.integer_io = use_integer_io(
                    built.model,
                    settings.integer_io,
                    self.samples,
                    settings.target,
                    settings.options,
                )
        self._check_size(built.model)
        check_result(built.model, settings.target, self.custom_operators)
        providers = list(map(provider_name, settings.options.providers))
        built.context.warnings.extend(provider_warnings(built.model, providers))
        return built

    def _finish(self, built: Built) -> None:
        """Run the FINISH stage on the quantized graph."""
        context = built.context
        with collector_paused():
            run_stage(context, self.jobs, Stage.FINISH)
            for sentence, step in context.offers.items():
                built.offers.append(Offer(sentence, step, context.fork(copy_model(built.model))))
        # Only now can a rewrite know that it changed nothing, and leave the recipe.
        self.context.configs = context.configs

    def _write(self, choice: Choice, in_place: bool = False) -> Built:
        """Have `Quantizer` write the plan's nodes."""
        if not self.jobs:
            model = self.model if in_place else copy_model(self.model)
            return Built(model, [*self.layers], [], None, self.context.fork(model))
        context = self.settled(choice, in_place)
        plan = context.plan
        layers = weighted_nodes(context.model)
        raised = raised_layers(layers, plan)
        with collector_paused():
            origins = apply_plan(context.model, plan, self.settings.options.threads)
        layers = [with_form(layer, plan) for layer in layers]
        return Built(context.model, layers, raised, origins, context, plan.activations)

    def _check_size(self, model: ir.Model) -> None:
        """Trained integers, named layers and plain functions are beyond the size search's reach."""
        allowed = self.context.budget.max_bytes
        if allowed is None or (size := serialized_size(model, self.has_external_data)) <= allowed:
            return
        error = OverBudgetError(
            f"The model takes {size:,} bytes where {allowed:,} are allowed, since not all of it "
            "is the budget's to choose. Raise the budget, or combine it with less."
        )
        error.excess = size - allowed
        raise error
