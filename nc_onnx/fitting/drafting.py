"""Run a config's algorithms, through `algos_mapping`, up to a complete plan."""

from __future__ import annotations

import itertools
from dataclasses import replace

import onnx_ir as ir

from nc_onnx.calibration.calibrator import Calibrator
from nc_onnx.calibration.statistics import Key, Summary
from nc_onnx.config import BaseConfig, IntegerConfig, WeightOnlyConfig
from nc_onnx.data import Samples
from nc_onnx.errors import ConfigError, NothingToQuantizeError
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.fitted import Fitted
from nc_onnx.fitting.garbage import collector_paused
from nc_onnx.fitting.layer_reports import weighted_nodes
from nc_onnx.fitting.plain import run_function
from nc_onnx.fitting.prepare import prepare
from nc_onnx.fitting.refusals import without_weights
from nc_onnx.fitting.settings import Settings
from nc_onnx.fitting.stages import Job, Stage, jobs_for, run_stage, stages_of
from nc_onnx.graph.normalize import normalize
from nc_onnx.graph.saving import EXTERNAL_DATA_BYTES
from nc_onnx.ops.conformance import custom_operators
from nc_onnx.ops.cost_tables import check_costs
from nc_onnx.quantizer.plan import Mode


def draft(
    jobs: list[Job],
    model: ir.Model,
    float_bytes: int,
    settings: Settings,
    samples: Samples | None,
    seen: Samples | None,
    summaries: dict[Key, Summary],
) -> Fitted:
    """Rewrite the graph and plan each layer's form. No weight is fitted yet.

    Args:
        jobs: The algorithms, each with its config.
        model: A private copy of the float model, which is changed.
        float_bytes: The size of the user's model.
        settings: The run's settings.
        samples: All of the user's samples, if there are any.
        seen: Those that the algorithms may see. The others are held out for verification.
        summaries: Statistics from an earlier calibration.
    """
    configs = [check_single(config) for _, config in jobs]
    check_costs(settings.target)
    with collector_paused():
        prepared = prepare(model, configs, settings, samples)
    # Saved statistics serve only a fit that saw the same samples, and this names them.
    choice = "" if seen is None or seen is samples else f"{len(seen)} kept for fitting"
    calibrator = Calibrator(model, seen, settings.options, summaries, choice)
    nodes = {**(settings.siblings.nodes if settings.siblings else {}), **prepared.nodes}
    context = Context(model, settings, seen, calibrator, nodes)
    context.plan.float32_nodes = prepared.float32_nodes
    context.warnings += prepared.notices
    operators = custom_operators(model)
    layers = weighted_nodes(model)

    if prepared.has_trained_integers and not context.layers():
        context.configs = configs
        context.notes.append("Training left no float layer to quantize.")
        jobs = []
    else:
        algorithms = (algorithm for algorithm, _ in jobs)
        jobs = _dispatch(context, list(zip(algorithms, prepared.configs, strict=True)))

    # A config keeps its budget even where it had no layer to search.
    sizes = (getattr(each, "max_bytes", None) for each in (context.budget, *context.configs))
    context.budget = replace(context.budget, max_bytes=min(filter(None, sizes), default=None))
    asked = settings.external_data
    has_external_data = float_bytes > EXTERNAL_DATA_BYTES if asked is None else asked
    return Fitted(context, jobs, samples, operators, layers, has_external_data)


def check_single(config: BaseConfig) -> BaseConfig:
    """Refuse a config that is a search space. Returns it otherwise."""
    variants = config.expand()
    if len(variants) > 1 or variants[0].to_dict() != config.to_dict():
        raise ConfigError(
            f"The {config.name} config lists alternatives for a field. Pick one, or search them "
            "with tune or expand()."
        )
    return config


def _dispatch(context: Context, jobs: list[Job]) -> list[Job]:
    """Run the plain functions at the start of the sum, and plan the other jobs. Returns those."""
    jobs = _with_recipes_chosen(context, jobs)
    context.configs = [config for _, config in jobs]
    context.quantizers = [job[1] for job in jobs if _is_quantizer(job)]
    before = list(itertools.takewhile(lambda job: not stages_of(job[0]), jobs))
    for function, config in before:
        context.model = run_function(context, context.model, function, config)
        context.calibrator.model = context.model
        context.calibrator.changed(repr(config.to_recipe()))
    if jobs := jobs[len(before) :]:
        if before:
            normalize(context.model)
        _plan(context, [job for job in jobs if stages_of(job[0])])
    return jobs


def _is_quantizer(job: Job) -> bool:
    """Whether the job decides the layers' forms, and neither rewrites nor fits anything."""
    steps = stages_of(job[0])
    config = job[1]
    plans = isinstance(config, IntegerConfig | WeightOnlyConfig) and Stage.PLAN in steps
    return plans and Stage.REWRITE not in steps and not config.holds_out_samples


def _with_recipes_chosen(context: Context, jobs: list[Job]) -> list[Job]:
    """Replace each recipe, such as "auto", by the configs that it chooses.

    A config that the user wrote beside the recipe replaces the recipe's config of the same name,
    and a quantizer that covers all layers replaces the recipe's quantizers.
    """
    written = {config.name for _, config in jobs}
    has_recipe = any(Stage.RECIPE in stages_of(algorithm) for algorithm, _ in jobs)
    covering = [
        job[1] for job in jobs if has_recipe and _is_quantizer(job) and _covers_all(context, job[1])
    ]
    # A recipe reads this, to leave out the rewrites that only its own quantizers would gain by.
    context.quantizers += covering
    chosen: list[Job] = []
    displaced: dict[str, BaseConfig] = {}
    for algorithm, config in jobs:
        if step := stages_of(algorithm).get(Stage.RECIPE):
            recipe = jobs_for(step.run(context, config))
            displaced |= {part.name: part for _, part in recipe if part.name in written}
            recipe = [job for job in recipe if job[1].name not in written]
            recipe = [job for job in recipe if not (covering and _is_quantizer(job))]
            chosen.extend(_with_recipes_chosen(context, recipe))
        else:
            chosen.append((algorithm, config))
    return [(job[0], _with_budget_of(displaced.get(job[1].name), job[1])) for job in chosen]


def _covers_all(context: Context, config: BaseConfig) -> bool:
    nodes = context.resolve(config)
    return all(layer.name in nodes for layer in context.layers())


def _with_budget_of(displaced: BaseConfig | None, config: BaseConfig) -> BaseConfig:
    """Give the user's config the size budget of the recipe's config that it replaces."""
    if (budget := getattr(displaced, "max_bytes", None)) is None:
        return config
    return config.replace(max_bytes=min(budget, getattr(config, "max_bytes", None) or budget))


def _plan(context: Context, jobs: list[Job]) -> None:
    """Run the stages REWRITE, PLAN and ADJUST."""
    for algorithm, config in jobs:
        steps = stages_of(algorithm)
        context.resolve(config)  # a bad selector fails here, before any long work
        context.fits_rounding |= Stage.ROUND in steps and config.holds_out_samples
        for step in steps.values():
            if step.needs is not None:
                context.calibrator.declare(step.needs(context, config))
    with context.previewing(lambda preview: run_stage(preview, jobs, Stage.PLAN)):
        run_stage(context, jobs, Stage.REWRITE)
    run_stage(context, jobs, Stage.PLAN)
    if any(Stage.PLAN in stages_of(algorithm) for algorithm, _ in jobs):
        _require_work(context)
    run_stage(context, jobs, Stage.ADJUST)


def _require_work(context: Context) -> None:
    """Refuse a plan that leaves every layer in float."""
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
