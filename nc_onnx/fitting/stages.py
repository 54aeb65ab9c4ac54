"""Staged algorithms: steps that share one graph, one plan and one calibration."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from nc_onnx.calibration.statistics import Need
from nc_onnx.config import BaseConfig
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.contract import check_weights
from nc_onnx.progress import announce
from nc_onnx.registry import algos_mapping

Job = tuple[Callable[..., Any], BaseConfig]


class Stage(IntEnum):
    """When a step runs."""

    RECIPE = 0  # returns the config to run in its place
    REWRITE = 1  # changes the float graph, and not what it computes
    PLAN = 2  # says how each node is quantized
    ADJUST = 3  # revises that
    ROUND = 4  # chooses the integer weights; afterwards the activations' scales are fixed
    CORRECT = 5  # makes up for the error that is left


@dataclass(frozen=True)
class Step:
    run: Callable[[Context, Any], Any]
    needs: Callable[[Context, Any], Iterable[Need]] | None = None


class Staged:
    """An algorithm made of steps."""

    def __init__(self, name: str) -> None:
        self.name = self.__name__ = name
        self.steps: dict[Stage, Step] = {}


def jobs_for(config: BaseConfig) -> list[Job]:
    return [(algos_mapping[algos_mapping.find(part.name)], part) for part in config.parts]


def steps_of(algorithm: object) -> dict[Stage, Step]:
    """A plain function has none."""
    return algorithm.steps if isinstance(algorithm, Staged) else {}


def run_stage(context: Context, jobs: list[Job], stage: Stage) -> None:
    """Planners run in the order of the sum, and other steps by priority."""
    ordered = jobs if stage is Stage.PLAN else sorted(jobs, key=lambda job: -job[1].priority)
    for algorithm, config in ordered:
        if stage in steps_of(algorithm):
            announce(f"{config.name}: {stage.name.lower()}", logging.DEBUG)
            before = dict(context.plan._weights)
            steps_of(algorithm)[stage].run(context, config)
            check_weights(context, config.name, before, planned=stage >= Stage.ROUND)
