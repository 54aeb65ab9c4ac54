"""The stages of a fit, in which algorithms share one graph, one plan and one calibration."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import onnx_ir as ir

from nc_onnx.calibration.statistics import Need
from nc_onnx.config import BaseConfig, ComposableConfig, as_config
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.contract import check_weights
from nc_onnx.fitting.settings import Settings
from nc_onnx.progress import announce
from nc_onnx.registry import algos_mapping

#: An entry of `algos_mapping`, with its config.
Job = tuple[Callable[..., Any], BaseConfig]
#: The part of a config that says how to judge the result, and nothing of how to quantize.
JUDGE = "judge"


class Stage(IntEnum):
    """When a step of an algorithm runs."""

    RECIPE = 0  # Returns the config to run in its place.
    REWRITE = 1  # Changes the float graph, but not what it computes.
    PLAN = 2  # Says how each node is quantized.
    ADJUST = 3  # Revises the plan.
    ROUND = 4  # Chooses the integer weights. Afterwards the activations' scales are fixed.
    CORRECT = 5  # Makes up for the error that is left.
    FINISH = 6  # Changes the quantized graph for speed, but not what it computes.


@dataclass(frozen=True)
class StageStep:
    """What an algorithm does in one stage, and the statistics that it will ask for."""

    run: Callable[[Context, Any], Any]
    needs: Callable[[Context, Any], Iterable[Need]] | None = None
    check: Callable[[ir.Model, Settings, Any], None] | None = None


def jobs_for(config: BaseConfig) -> list[Job]:
    """Look up each part of a config. One that only says how to judge gets the default recipe."""
    parts = config.parts
    if all(part.name == JUDGE for part in parts):
        parts = [as_config("auto"), *parts]
    return [(algos_mapping[algos_mapping.find(part.name)], part) for part in parts]


def config_of(jobs: list[Job]) -> BaseConfig:
    """The sum of the jobs' configs."""
    return ComposableConfig([config for _, config in jobs])


def stages_of(algorithm: object) -> Mapping[Stage, StageStep]:
    """The steps of a staged algorithm, by stage. A plain function has none."""
    return getattr(algorithm, "stage_steps", {})


def check_model(model: ir.Model, settings: Settings, configs: Iterable[BaseConfig]) -> None:
    """Let each config's algorithm refuse a model that it cannot take, before any data is read."""
    for config in configs:
        for step in stages_of(algos_mapping.get(config.name)).values():
            if step.check is not None:
                step.check(model, settings, config)


def run_stage(context: Context, jobs: list[Job], stage: Stage) -> None:
    """Run one stage of all jobs: PLAN in the order of the sum, and the others by priority.

    FINISH goes from the lowest priority up, so that the first to rewrite has the last word.
    """
    sign = 1 if stage is Stage.FINISH else -1
    ordered = jobs if stage is Stage.PLAN else sorted(jobs, key=lambda job: sign * job[1].priority)
    for algorithm, config in ordered:
        if stage in stages_of(algorithm):
            announce(f"{config.name}: {stage.name.lower()}", logging.DEBUG)
            before = dict(context.plan.fitted_weights)
            stages_of(algorithm)[stage].run(context, config)
            check_weights(context, config.name, before, planned=stage >= Stage.ROUND)
