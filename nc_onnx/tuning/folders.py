"""Tune an application: one model after another, each with those before it already quantized."""

from __future__ import annotations

import abc
import contextlib
import functools
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from nc_onnx.config import BaseConfig
from nc_onnx.errors import ConfigError, NothingToQuantizeError
from nc_onnx.fitting.stages import jobs_for
from nc_onnx.graph.loading import model_fingerprint
from nc_onnx.graph.saving import save_model
from nc_onnx.ops.layers import find_layers
from nc_onnx.ops.roles import integer_weight_count
from nc_onnx.run.application import Application
from nc_onnx.run.candidate import Candidate
from nc_onnx.run.chain import Chain, chain_of
from nc_onnx.run.folder import Folder
from nc_onnx.run.folder_output import copy_files
from nc_onnx.run.quantizing import Candidates, make_each, without_samples
from nc_onnx.run.run import Run
from nc_onnx.runtime.session import private_folder
from nc_onnx.tuning.exploring import Outcome, explore
from nc_onnx.tuning.problem import Problem
from nc_onnx.tuning.scorers import Evaluation, Scored, Scorer
from nc_onnx.tuning.workload import Workload


class _Together(Scorer):
    """Scores a whole folder, with the model in the place of the file that is being tuned."""

    #: The file that is being tuned.
    file = ""

    @abc.abstractmethod
    def settle(self, name: str, model: ir.Model) -> None:
        """Have later scores take this model for the file `name`."""


class _FolderByFunction(_Together):
    """The user's function, called on `stage`: a temporary copy of the folder."""

    def __init__(self, evaluation: Evaluation, folder: Folder, stage: Path) -> None:
        self.name = evaluation.name
        self.function = evaluation.function
        self._evaluation = evaluation
        self._float_score = functools.cache(lambda: evaluation(str(folder.path)))
        self._stage = stage
        copy_files(folder, folder.files, stage)

    def settle(self, name: str, model: ir.Model) -> None:
        (self._stage / name).chmod(0o600)  # The input's file may be read-only.
        save_model(model, self._stage / name)

    def score(self, workload: Workload, model: ir.Model, configs: Sequence[BaseConfig]) -> Scored:
        self.settle(self.file, model)
        return self._evaluation(str(self._stage))

    def baseline(self, workload: Workload, configs: Sequence[BaseConfig]) -> Scored:
        return self._float_score()


class _ChainByCloseness(_Together):
    """One minus the judge's loss at the outputs that leave the application."""

    # This is the name under which work folders hold a chain's scores.
    name = "eval_fn"

    def __init__(self, chain: Chain, models: dict[str, ir.Model]) -> None:
        self._chain = chain
        self._models = models

    def settle(self, name: str, model: ir.Model) -> None:
        self._models[name] = model

    def score(self, workload: Workload, model: ir.Model, configs: Sequence[BaseConfig]) -> Scored:
        return 1 - self._chain.loss({**self._models, self.file: model}), {}

    def baseline(self, workload: Workload, configs: Sequence[BaseConfig]) -> Scored:
        return 1.0, {}


def is_scored_together(app: Application, problem: Problem) -> bool:
    """Whether a score is that of the whole folder, and not of one model by itself."""
    feeding = app.eval_feeding or app.feeding
    return app.layout is not None and (problem.eval_fn is not None or feeding.is_chained)


def tune_each(
    app: Application, problem: Problem, given: object
) -> tuple[Candidates, dict[str, Outcome]]:
    """Search each model in turn, the largest first. Files without samples get the default recipe.

    Args:
        app: The models and their samples.
        problem: Its loss, size and time are shared out among the models.
        given: The model as the user gave it. If it is a file, `eval_fn` gets its path.

    Returns:
        Each model's quantized counterpart, and how each search ended.
    """
    is_file = app.layout is None and isinstance(given, str | os.PathLike)
    float_path = app.only_run("tune").source.path if is_file else None
    scored = app.eval_feeding or app.feeding
    fed = {**app.feeding.samples, **scored.samples} or app.runs
    tuned = app.largest_first(n for n in fed if app.layout is None or _has_work(app.runs[n]))
    if not tuned:
        raise NothingToQuantizeError("No model that the data reach has float weights to tune.")
    others = [name for name in app.runs if name not in tuned]
    outcomes: dict[str, Outcome] = {}
    sizes: dict[str, int] = {}
    settled: list[str] = []

    def search(name: str) -> Candidate:
        workload = Workload(app.runs[name], float_path)
        own = problem if app.layout is None else _share(problem, app, name, tuned, sizes)
        if together is not None:
            together.file = name
            together.others = " ".join(settled)
        outcome = explore(own, workload, together or problem.scorer(workload.scored_samples))
        if outcome.interrupted and len(app.runs) > 1:  # Half a folder is no result.
            raise KeyboardInterrupt
        outcomes[name] = outcome
        return outcome.candidate

    def make(name: str) -> Candidate:
        run = app.runs[name]
        sizes[name] = run.source.size  # That is what it takes if it is refused, and copied.
        if name in tuned:
            candidate = search(name)
        else:
            candidate = without_samples(lambda config: run.quantize(jobs_for(config)))
        sizes[name] = candidate.report.quantized_bytes
        if together is not None:
            together.settle(name, candidate.judged)
            settled.append(model_fingerprint(candidate.model)[:16])
        return candidate

    with contextlib.ExitStack() as stack:
        together = _joint_scorer(app, problem, stack) if is_scored_together(app, problem) else None
        return make_each(app, [*others, *tuned], make), outcomes


def _has_work(run: Run) -> bool:
    model = run.normalized
    return sum(layer.size for layer in find_layers(model)) > integer_weight_count(model)


def _joint_scorer(app: Application, problem: Problem, stack: contextlib.ExitStack) -> _Together:
    assert app.layout is not None
    if problem.cluster is not None:
        raise ConfigError("A folder that is scored as a whole cannot be tuned on a cluster.")
    if (evaluation := problem.evaluation) is not None:
        folder = app.layout.folder
        stage = stack.enter_context(private_folder()) / folder.path.name
        return _FolderByFunction(evaluation, folder, stage)
    if problem.metric not in (None, "auto", "closeness"):
        raise ConfigError("A chain is scored by closeness to float, or by an eval_fn.")
    chain = chain_of(app.eval_feeding or app.feeding, app.runs)
    return _ChainByCloseness(chain, {name: run.model for name, run in app.runs.items()})


def _share(
    problem: Problem, app: Application, name: str, tuned: list[str], sizes: dict[str, int]
) -> Problem:
    """One file's part of a folder's problem. `sizes` has the bytes of the files before it."""
    goal = problem.goal
    place = tuned.index(name)
    if goal.tolerable_loss is not None and is_scored_together(app, problem):
        # The loss counts from the float folder's score, so it includes that of the earlier files.
        goal = replace(goal, tolerable_loss=goal.tolerable_loss * (place + 1) / len(tuned))
    if goal.max_bytes is not None:
        spent = sum(size for other, size in sizes.items() if other != name)
        waiting = sum(app.runs[other].source.size for other in tuned[place:])
        share = app.runs[name].source.size / waiting
        goal = replace(goal, max_bytes=max(1, int(share * (goal.max_bytes - spent))))
    return replace(
        problem,
        goal=goal,
        started=time.monotonic(),
        time_budget=problem.time_budget and problem.time_budget / len(tuned),
        work_dir=problem.work_dir and Path(problem.work_dir, name),
    )
