"""Run a config's algorithms, through `algos_mapping`, on a normalised model."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from nc_onnx.calibration.calibrator import need_for
from nc_onnx.config import BaseConfig, ComposableConfig
from nc_onnx.errors import NothingToQuantizeError
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.normalize import normalize
from nc_onnx.pipeline.compare import weighted_nodes
from nc_onnx.pipeline.context import Context
from nc_onnx.pipeline.garbage import collector_paused
from nc_onnx.pipeline.plain import run_function
from nc_onnx.pipeline.stages import Stage, StagedAlgorithm
from nc_onnx.quantizer.placement import activation_specs
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan
from nc_onnx.quantizer.quantizer import apply_plan
from nc_onnx.registry import algos_mapping
from nc_onnx.report.model import LayerReport

Job = tuple[Callable[..., Any], BaseConfig]


@dataclass
class Outcome:
    """What ran, and what became of each layer. The model itself is the context's."""

    recipe: BaseConfig
    layers: list[LayerReport] = field(default_factory=list)
    raised: list[str] = field(default_factory=list)
    origins: dict[str, str] = field(default_factory=dict)
    #: The float graph after the algorithms' rewrites, which per-layer errors are measured against.
    reference: ir.Model | None = None


def jobs_for(config: BaseConfig) -> list[Job]:
    return [(algos_mapping[algos_mapping.find(part.name)], part) for part in config.parts]


def dispatch(context: Context, jobs: list[Job]) -> Outcome:
    """Plain functions run before or after all the staged algorithms, as they were written."""
    jobs = _with_recipes_chosen(context, jobs)
    context.configs = [config for _, config in jobs]
    outcome = Outcome(ComposableConfig(context.configs), weighted_nodes(context.model))
    staged = [(job[0], job[1]) for job in jobs if isinstance(job[0], StagedAlgorithm)]
    before = list(itertools.takewhile(lambda job: not isinstance(job[0], StagedAlgorithm), jobs))
    for function, config in before:
        run_function(context, function, config)
    if staged:
        if before:
            normalize(context.model)
        _run_stages(context, staged)
        outcome.layers = [_describe(layer, context.plan) for layer in weighted_nodes(context.model)]
        raised = {name for name, entry in context.plan.nodes.items() if entry.raised}
        outcome.raised = [layer.name for layer in outcome.layers if layer.name in raised]
        with collector_paused():
            if context.samples is not None:
                outcome.reference = copy_model(context.model)
            outcome.origins = apply_plan(context.model, context.plan)
    for function, config in jobs[len(before) :]:
        if not isinstance(function, StagedAlgorithm):
            run_function(context, function, config)
    return outcome


def _with_recipes_chosen(context: Context, jobs: list[Job]) -> list[Job]:
    """Replace each recipe by its choice. A config that the user also wrote stays theirs."""
    written = {config.name for _, config in jobs}
    chosen: list[Job] = []
    for algorithm, config in jobs:
        if isinstance(algorithm, StagedAlgorithm) and Stage.RECIPE in algorithm.steps:
            recipe = jobs_for(algorithm.steps[Stage.RECIPE].run(context, config))
            recipe = [job for job in recipe if job[1].name not in written]
            chosen.extend(_with_recipes_chosen(context, recipe))
        else:
            chosen.append((algorithm, config))
    return chosen


def _run_stages(context: Context, jobs: list[tuple[StagedAlgorithm, BaseConfig]]) -> None:
    for algorithm, config in jobs:
        context.resolve(config)  # a bad selector fails here, before any long work
        for step in algorithm.steps.values():
            if step.needs is not None:
                context.calibrator.declare(step.needs(context, config))
    by_priority = sorted(jobs, key=lambda job: -job[1].priority)
    for stage in Stage:
        for algorithm, config in jobs if stage is Stage.PLAN else by_priority:
            if stage is not Stage.RECIPE and stage in algorithm.steps:
                algorithm.steps[stage].run(context, config)
        if stage is Stage.PLAN and any(stage in algorithm.steps for algorithm, _ in jobs):
            _require_work(context)
        if stage is Stage.ADJUST:
            # Rounding sweeps over the samples, and can collect the activations' ranges on its way.
            specs = activation_specs(context.model, context.plan)
            context.calibrator.declare(need_for(*item) for item in specs.items())
        if stage is Stage.ROUND:
            context.settle()


def _require_work(context: Context) -> None:
    if any(not e.optional and e.mode is not Mode.FLOAT for e in context.plan.nodes.values()):
        return
    names = " + ".join(config.name for config in context.configs)
    if not context.layers():
        raise NothingToQuantizeError(
            "There is nothing to quantize: the model has no Conv, MatMul, Gemm, recurrent or "
            "embedding node with a constant float weight. Export it with its weights as constants."
        )
    reasons = {entry.reason for entry in context.plan.nodes.values() if entry.reason}
    raise NothingToQuantizeError(
        f"There is nothing to quantize with {names}: every weighted node stays float "
        f"({'; '.join(sorted(reasons)) or 'the config selects none'}). Widen the selection, or "
        "use another algorithm."
    )


def _describe(layer: LayerReport, plan: Plan) -> LayerReport:
    entry = plan.nodes.get(layer.name, NodePlan(Mode.FLOAT, reason="the config does not select it"))
    if entry.weight is None:
        return replace(layer, form=entry.mode.value, reason=entry.reason)
    form = f"{entry.mode.value} {entry.weight.grid.dtype.value}"
    groups = f", groups of {entry.weight.group_size}" if entry.weight.group_size else ""
    return replace(layer, form=form + groups, reason=entry.reason)
