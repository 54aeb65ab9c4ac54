"""A run: one float model with its samples, from which quantized models are made."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import onnx_ir as ir

from nc_onnx.calibration.statistics import Key, Statistics, Summary, summaries_for
from nc_onnx.choosing.first_forms import first_forms
from nc_onnx.choosing.search import choose
from nc_onnx.config import BaseConfig, as_config
from nc_onnx.data import Samples
from nc_onnx.errors import ConfigError, ModelError, suggest
from nc_onnx.fitting.drafting import draft
from nc_onnx.fitting.fitted import Fitted
from nc_onnx.fitting.garbage import free_earlier_models
from nc_onnx.fitting.integer_cache import integer_caches
from nc_onnx.fitting.settings import Arguments, Settings, Siblings, fits_to_samples
from nc_onnx.fitting.shared_weights import SharedWeights
from nc_onnx.fitting.stages import JUDGE, Job
from nc_onnx.fitting.weight_store import WeightStore
from nc_onnx.fitting.work_folder import WorkFolder
from nc_onnx.graph.loading import copy_model, model_fingerprint
from nc_onnx.graph.normalize import normalize
from nc_onnx.graph.saving import serialized_size
from nc_onnx.graph.source import Source
from nc_onnx.graph.spill import spilling
from nc_onnx.interface.signature import Signature
from nc_onnx.measure.criteria import Criteria
from nc_onnx.measure.judge import Judge
from nc_onnx.measure.rules.base import TOLERANCE
from nc_onnx.precision.budget import Budget, OverBudgetError
from nc_onnx.progress import announce
from nc_onnx.quantizer.forms import Choice
from nc_onnx.report.model import Report
from nc_onnx.run.candidate import Candidate
from nc_onnx.run.holding_out import Split, hold_out
from nc_onnx.run.sampling import batches_to_search_on
from nc_onnx.runtime.spool import KeyedSpool

StatisticsSource = Statistics | str | os.PathLike[str]

# How often a size search is repeated to make room for what later steps add to the model.
_RETRIES = 2
_BUDGET_FIELDS = ("max_bytes", "bits_per_weight")


@dataclass(frozen=True, eq=False)
class Run:
    """One float model and its samples, read and checked. `Application.open` makes it."""

    #: The float model, with the inputs and outputs that the user asked for.
    model: ir.Model
    source: Source
    arguments: Arguments
    samples: Samples | None = None
    #: Samples that are only for scoring. Without others, verification uses them too.
    eval_samples: Samples | None = None
    #: None unless the model is one of several in a folder.
    siblings: Siblings | None = None
    #: Whether the result has external data unless the user says otherwise, as its source has.
    keeps_external_data: bool = False
    #: Whether `model` has other inputs or outputs than the user's file.
    is_converted: bool = False
    _splits: dict[int | None, Split] = field(default_factory=dict, init=False)

    @cached_property
    def normalized(self) -> ir.Model:
        """A copy of the model in which its layers can be found."""
        model = copy_model(self.model)
        normalize(model)
        return model

    @cached_property
    def _float_runs(self) -> KeyedSpool:
        """The outputs of `model` that searches have computed. Verification takes them from here."""
        return KeyedSpool(self.settings().options.in_memory)

    def settings(self, *configs: BaseConfig) -> Settings:
        """The settings that the arguments and these configs give this model."""
        parts = [part for config in configs for part in config.parts]
        settings = Settings(parts, self.arguments, self.siblings)
        if self.siblings is None:
            settings.criteria.check_names(self.model)
        elif unknown := sorted(settings.criteria.kinds.keys() - self.siblings.outputs):
            hint = suggest(unknown[0], sorted(self.siblings.outputs))
            raise ConfigError(f"No model of the folder has the output {unknown[0]!r}. {hint}")
        settings.criteria = settings.criteria.of(self.model, self.source.path or None)
        if settings.external_data is None and self.keeps_external_data:
            settings.external_data = True
        return settings

    def split(self, settings: Settings) -> Split | None:
        """The samples that a fit with these settings uses, and those that it holds out."""
        if self.samples is None:
            return None
        limit = settings.sampling_size
        samples = self.samples[:limit] if limit else self.samples
        if not (settings.fits_to_samples and self.arguments.holds_out):
            return Split(samples)
        if limit not in self._splits:
            self._splits[limit] = hold_out(samples, self.model, settings.options)
        return self._splits[limit]

    def to_verify_on(self, settings: Settings) -> Split | None:
        """The samples on which a model that was fitted with these settings is verified."""
        if self.samples is None and self.eval_samples is not None:
            return Split(self.eval_samples)
        return self.split(settings)

    def fit(
        self,
        jobs: list[Job],
        statistics: StatisticsSource | None = None,
        *,
        shared: SharedWeights | None = None,
        reserved_bytes: int = 0,
        in_place: bool = False,
    ) -> Fitted:
        """Run the algorithms, up to and including the rounding of the weights.

        Args:
            jobs: The algorithms, each with its config.
            statistics: Those of an earlier calibration of this model, or their file.
            shared: The weights of a folder's earlier files, to take integers from and add to.
            reserved_bytes: What a size search must leave of its budget.
            in_place: Whether to edit `model` itself, after which this run is of no more use.
        """
        announce(f"Quantizing with {' + '.join(config.name for _, config in jobs)}")
        settings = self.settings(*(config for _, config in jobs))
        split = self.split(settings)
        samples = split.samples if split else None
        seen = split.seen if split else None
        if isinstance(statistics, str | os.PathLike):
            statistics = Statistics.load(statistics)
        summaries = {} if statistics is None else summaries_for(statistics, self.model)
        folder = None if settings.work_dir is None else WorkFolder(settings.work_dir)
        free_earlier_models(self.source.size)
        with spilling(settings.spill):
            model = self.model if in_place else copy_model(self.model)
            planned = draft(jobs, model, self.source.size, settings, samples, seen, summaries)
            planned.make_judge = self._judge_for
            forms = first_forms(planned, reserved_bytes + planned.context.finishing_bytes)
            return planned.round_weights(forms, WeightStore(shared, folder))

    def _judge_for(self, fitted: Fitted) -> Judge:
        """The judge for a fit's searches. Like verification, it compares with the user's model."""
        settings = fitted.settings
        split = self.split(settings)
        assert split is not None
        samples = batches_to_search_on(split, fitted, Signature(self.model))
        arguments = samples, settings.runtime, settings.criteria
        try:
            return Judge(self.model, *arguments, float_runs=self._float_runs)
        except ModelError:
            # onnxruntime lacks most bfloat16 kernels, which the normalised graph no longer needs.
            return Judge(fitted.model, *arguments)

    def build(
        self,
        fitted: Fitted,
        named: Choice | None = None,
        recipe: BaseConfig | None = None,
        *,
        budget: Budget | None = None,
        last: bool = False,
    ) -> Candidate:
        """Choose the forms of a fit's layers within its budget, and build that model.

        Args:
            fitted: One of this run's fits.
            named: The layers that take another form than the fit's own.
            recipe: The config from which `quantize` would make this model, if not the fit's.
            budget: The limits on the loss, if not the fit's.
            last: Whether the fit may be used up.
        """
        limits = budget or fitted.context.budget
        chosen = choose(fitted, named or {}, limits)
        announce("Building the quantized model")
        built = fitted.build(chosen.forms, last=last)
        settings = fitted.settings
        recipe = recipe or fitted.recipe
        algorithms = " + ".join(part.name for part in recipe.parts)
        report = Report(
            self.source.size,
            serialized_size(built.model, fitted.has_external_data),
            recipe.to_recipe(),
            " ".join([f"{algorithms}.", *built.context.notes, *chosen.notes]),
            settings.target.name,
            layers=built.layers,
            warnings=built.context.warnings,
            raised_layers=built.raised,
            rewrites=dict(built.context.rewrites),
            integer_io=built.integer_io,
        )
        report.recipe.update(_as_recipe(settings.criteria))
        reference = None if fitted.model is self.model else self.model
        return Candidate(
            model=built.model,
            report=report,
            settings=settings,
            reference=reference,
            normalized=lambda: self.normalized if built.origins is None else fitted.model,
            split=self.to_verify_on(settings),
            origins=built.origins,
            fitted=lambda: fitted,
            work_per_batch=fitted.work_per_batch,
            float_runs=self._float_runs if fitted.verdicts else None,
            unfinished=partial(fitted.trial, chosen.forms),
            offers=[] if built.integer_io else built.offers,
            # This must not refer to the fit, which a result would then keep alive.
            statistics=partial(_statistics, reference, fitted.context.calibrator.summaries),
            activations=built.activations.copy,
            is_fitted=self.samples is not None and fits_to_samples(recipe.parts),
            # Integer inputs, outputs and caches add an error that no search has seen.
            is_known_good=chosen.is_measured_within
            and not (built.integer_io or integer_caches(built.model)),
            meets_budget=chosen.is_reachable,
        )

    def quantize(
        self,
        jobs: list[Job],
        statistics: StatisticsSource | None = None,
        *,
        shared: SharedWeights | None = None,
        last: bool = False,
    ) -> Candidate:
        """Fit and build. The arguments are those of `fit`.

        If this is the `last` use of the run and nothing will be compared to the float model, it is
        quantized in place, which spares a large model's memory.
        """
        # A model over its budget is made again, from the float one.
        has_budget = any(getattr(c, name, None) for _, c in jobs for name in _BUDGET_FIELDS)
        in_place = last and self.samples is None and statistics is None and not has_budget
        reserved = 0
        retries = 0 if in_place else _RETRIES
        while True:
            fitted = self.fit(
                jobs, statistics, shared=shared, reserved_bytes=reserved, in_place=in_place
            )
            try:
                return self.build(fitted, last=in_place)
            except OverBudgetError as error:
                # Biases, shared weights and rewrites come after the size search, which spends all.
                if not retries or not fitted.context.budget.scope:
                    raise
                retries -= 1
                # With less than the spare bytes more, the search would choose the same again.
                reserved += error.excess + fitted.spare_bytes
                shared = None

    def unchanged(self, description: str) -> Candidate:
        """The float model as its own result."""
        size = self.source.size
        report = Report(size, size, description=description)
        if self.settings().integer_io:
            report.warnings.append("It is not quantized, so it keeps its float inputs and outputs.")
        return self.given(self.model, report, is_unchanged=True)

    def given(self, model: ir.Model, report: Report, *, is_unchanged: bool = False) -> Candidate:
        """A model that was made elsewhere, to be verified on all of the samples."""
        settings = self.settings()
        return Candidate(
            model=model,
            report=report,
            settings=settings,
            reference=self.model,
            normalized=lambda: self.normalized,
            split=self.to_verify_on(settings),
            verifies_all=True,
            is_unchanged=is_unchanged,
        )


def _as_recipe(criteria: Criteria) -> dict[str, Any]:
    """What the user stated about judging. It steered the search, so the recipe needs it."""
    stated: dict[str, Any] = {"output_kinds": dict(criteria.kinds)} if criteria.kinds else {}
    if criteria.tolerance != TOLERANCE:
        stated["tolerance"] = criteria.tolerance
    return as_config({JUDGE: stated}).to_recipe() if stated else {}


def _statistics(reference: ir.Model | None, summaries: dict[Key, Summary]) -> Statistics:
    return Statistics("" if reference is None else model_fingerprint(reference), summaries)
