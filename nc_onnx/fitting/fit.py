"""fit(): run a config's algorithms, through `algos_mapping`, up to the rounding of the weights."""

from __future__ import annotations

import itertools
import os
from typing import Any

import onnx_ir as ir

from nc_onnx.calibration.cache import need_for
from nc_onnx.calibration.calibrator import Calibrator
from nc_onnx.calibration.statistics import Statistics, summaries_for
from nc_onnx.config import BaseConfig, IntegerConfig, WeightOnlyConfig
from nc_onnx.errors import ConfigError, NothingToQuantizeError
from nc_onnx.fitting.checkpoint import round_resumably
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.deployment import settle_axes
from nc_onnx.fitting.fitted import Fitted
from nc_onnx.fitting.garbage import collector_paused, free_earlier_models
from nc_onnx.fitting.inputs import Inputs, data_source, hold_out, load_data, weighted_nodes
from nc_onnx.fitting.plain import run_function
from nc_onnx.fitting.prepare import prepare
from nc_onnx.fitting.refusals import without_weights
from nc_onnx.fitting.searches import Search
from nc_onnx.fitting.settings import Settings
from nc_onnx.fitting.stages import Job, Stage, jobs_for, run_stage, steps_of
from nc_onnx.graph.normalize import normalize
from nc_onnx.graph.source import Source
from nc_onnx.graph.spill import spilling
from nc_onnx.ops.conformance import check_source, custom_operators
from nc_onnx.ops.cost_tables import check_costs
from nc_onnx.quantizer.placement import activation_specs
from nc_onnx.quantizer.plan import Mode


def fit(
    jobs: list[Job],
    model: ir.Model,
    source: Source,
    settings: Settings,
    data: Any = None,
    statistics: Statistics | str | os.PathLike[str] | None = None,
) -> Fitted:
    """`model` is the caller's private copy, which is edited if nothing is to be compared to it."""
    configs = [_single(config) for _, config in jobs]
    check_costs(settings.target)
    data = data_source(configs, data)
    is_compared = data is not None or statistics is not None
    free_earlier_models(source.size)
    with spilling(settings.spill):
        with collector_paused():
            prepared = prepare(model, configs, settings, keep_source=is_compared)
        working = prepared.working
        notices = prepared.notices + check_source(working, settings.target)
        samples = None if data is None else load_data(data, prepared, settings, source)
        notices += settle_axes(working, samples, settings.target)
        fitted, unseen = hold_out(samples, settings)
        choice = "" if unseen is None or fitted is None else f"{len(fitted)} kept for fitting"
        if isinstance(statistics, str | os.PathLike):
            statistics = Statistics.load(statistics)
        summaries = {} if statistics is None else summaries_for(statistics, prepared.reference)
        calibrator = Calibrator(working, fitted, settings.options, summaries, choice)
        nodes = {**settings.siblings.nodes, **prepared.nodes}
        context = Context(working, settings, fitted, calibrator, nodes)
        context.plan.float32_nodes = prepared.float32_nodes
        context.warnings += [*notices, *(samples.notices if samples else ())]
        inputs = Inputs(
            source, prepared.reference if is_compared else None, samples, settings.criteria, unseen
        )
        given = custom_operators(working), weighted_nodes(working)
        narrowed = [(job[0], config) for job, config in zip(jobs, prepared.configs, strict=True)]
        search = Search(context, source)
        if prepared.has_trained_integers and not context.layers():
            context.configs = configs
            context.notes.append("Training left no float layer to quantize.")
            return Fitted(context, [], inputs, settings, *given, search)
        left = _dispatch(context, narrowed, search)
        return Fitted(context, left, inputs, settings, *given, search)


def _single(config: BaseConfig) -> BaseConfig:
    variants = config.expand()
    if len(variants) > 1 or variants[0].to_dict() != config.to_dict():
        raise ConfigError(
            f"The {config.name} config lists alternatives for a field. Pick one, or search them "
            "with tune or expand()."
        )
    return config


def _dispatch(context: Context, jobs: list[Job], search: Search) -> list[Job]:
    """Returns the jobs that are left once the plain functions at the start have run."""
    jobs = _with_recipes_chosen(context, jobs)
    context.configs = [config for _, config in jobs]
    before = list(itertools.takewhile(lambda job: not steps_of(job[0]), jobs))
    for function, config in before:
        context.model = run_function(context, context.model, function, config)
        context.calibrator.model = context.model
        context.calibrator.changed(repr(config.to_recipe()))
    if jobs := jobs[len(before) :]:
        if before:
            normalize(context.model)
        _run_stages(context, [job for job in jobs if steps_of(job[0])], search)
    return jobs


def _is_quantizer(job: Job) -> bool:
    """As opposed to an algorithm that prepares the graph for one, or fits its weights."""
    steps = steps_of(job[0])
    config = job[1]
    plans = isinstance(config, IntegerConfig | WeightOnlyConfig) and Stage.PLAN in steps
    return plans and Stage.REWRITE not in steps and not config.holds_out_samples


def _with_recipes_chosen(context: Context, jobs: list[Job]) -> list[Job]:
    """Replace each recipe by its choice. What the user also wrote takes the place of its like."""
    written = {config.name for _, config in jobs}
    has_recipe = any(Stage.RECIPE in steps_of(algorithm) for algorithm, _ in jobs)
    covered = (context.resolve(job[1]) for job in jobs if has_recipe and _is_quantizer(job))
    has_quantizer = any(all(x.name in nodes for x in context.layers()) for nodes in covered)
    chosen: list[Job] = []
    displaced: dict[str, BaseConfig] = {}
    for algorithm, config in jobs:
        if step := steps_of(algorithm).get(Stage.RECIPE):
            recipe = jobs_for(step.run(context, config))
            displaced |= {part.name: part for _, part in recipe if part.name in written}
            recipe = [job for job in recipe if job[1].name not in written]
            recipe = [job for job in recipe if not (has_quantizer and _is_quantizer(job))]
            chosen.extend(_with_recipes_chosen(context, recipe))
        else:
            chosen.append((algorithm, config))
    return [(job[0], _with_budget_of(displaced.get(job[1].name), job[1])) for job in chosen]


def _with_budget_of(displaced: BaseConfig | None, config: BaseConfig) -> BaseConfig:
    """A recipe's budget holds, whichever config takes the place of the part that carried it."""
    if (budget := getattr(displaced, "max_bytes", None)) is None:
        return config
    return config.replace(max_bytes=min(budget, getattr(config, "max_bytes", None) or budget))


def _run_stages(context: Context, jobs: list[Job], search: Search) -> None:
    for algorithm, config in jobs:
        steps = steps_of(algorithm)
        context.resolve(config)  # a bad selector fails here, before any long work
        context.fits_rounding |= Stage.ROUND in steps and config.holds_out_samples
        for step in steps.values():
            if step.needs is not None:
                context.calibrator.declare(step.needs(context, config))
    context._plan_all = lambda preview: run_stage(preview, jobs, Stage.PLAN)
    run_stage(context, jobs, Stage.REWRITE)
    context._plan_all = None
    context._preview = None
    run_stage(context, jobs, Stage.PLAN)
    if any(Stage.PLAN in steps_of(algorithm) for algorithm, _ in jobs):
        _require_work(context)
    run_stage(context, jobs, Stage.ADJUST)
    search.before_rounding()
    # Rounding sweeps over the samples, and can collect the activations' ranges on its way.
    specs = activation_specs(context.model, context.plan)
    context.calibrator.declare(need_for(*item) for item in specs.items())
    with context._settings.siblings.rounding(context):
        if context._settings.work_dir is None:
            run_stage(context, jobs, Stage.ROUND)
        else:
            round_resumably(context, jobs, context._settings.work_dir)


def _require_work(context: Context) -> None:
    if any(not e.optional and e.mode is not Mode.FLOAT for e in context.plan.nodes.values()):
        return
    names = " + ".join(config.name for config in context.configs)
    if not context.layers():
        raise without_weights(context.model)
    reasons = {entry.reason for entry in context.plan.nodes.values() if entry.reason}
    raise NothingToQuantizeError(
        f"There is nothing to quantize with {names}: every weighted node stays float "
        f"({'; '.join(sorted(reasons)) or 'the config selects none'}). Widen the selection, or "
        "use another algorithm."
    )
