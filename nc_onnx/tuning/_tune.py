"""The entry point `tune`, which searches for a quantized model that meets a goal."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from nc_onnx.config import BaseConfig, ConfigLike, as_config
from nc_onnx.files import expanded, guarded
from nc_onnx.fitting.settings import Arguments
from nc_onnx.graph.loading import ModelSource
from nc_onnx.graph.model import ONNXModel
from nc_onnx.measure.criteria import AgreementFunction
from nc_onnx.ops.targets import Target
from nc_onnx.progress import Progress, announce, reporting
from nc_onnx.report.model import Report, TrialReport
from nc_onnx.run.application import write_configs
from nc_onnx.run.folder import PathLike, is_folder
from nc_onnx.run.quantizing import deliver, warn
from nc_onnx.run.result import OneModel, QuantizationResult, WholeFolder
from nc_onnx.run.verify import Verification
from nc_onnx.runtime.session import Provider
from nc_onnx.tuning.exploring import Outcome
from nc_onnx.tuning.folders import is_scored_together, tune_each
from nc_onnx.tuning.goal import Goal, LossKind, Objective, Trial, pareto_front
from nc_onnx.tuning.problem import Problem
from nc_onnx.tuning.recipes import given_configs
from nc_onnx.tuning.scorers import Evaluate
from nc_onnx.tuning.strategies import Strategy

_Trial = TypeVar("_Trial", Trial, TrialReport)


class TuningResult(QuantizationResult):
    """The best model or folder that was found, whether or not it meets the goal.

    Attributes:
        goal_met: Whether it meets the goal.
        baseline: The float model's score.
        baseline_figures: All of the float model's figures, if `eval_fn` names them.
        best: Its trial.
        trials: All trials, in the order in which they ran.
        pareto: The trials that no other beats on loss, size and speed, the most accurate first.
            It is empty for a folder of several models.
        interrupted: Whether Ctrl-C ended the search.
        config: The config from which `quantize` makes it again. A folder has one for each file.
        recipe_path: Where that config was saved as JSON.
    """

    def __init__(
        self,
        content: OneModel | WholeFolder,
        report: Report,
        outcomes: Mapping[str, Outcome],
        lead: Outcome,
    ) -> None:
        super().__init__(content, report)
        self.goal_met = lead.best.met
        self.baseline = lead.baseline
        self.baseline_figures = lead.baseline_figures
        self.best = lead.best
        self.trials = lead.trials
        self.pareto = pareto_front(lead.trials) if len(report.parts) <= 1 else []
        self.interrupted = lead.interrupted
        self.config: BaseConfig | dict[str, BaseConfig] = lead.config
        self.recipe_path: Path | None = None
        if isinstance(content, WholeFolder):
            self.best = replace(lead.best, recipe=report.recipe, bytes=report.quantized_bytes)
            self.trials = _in_one_list({name: each.trials for name, each in outcomes.items()})
            self.config = {name: as_config(recipe) for name, recipe in report.recipe.items()}
            report.goal_met = self.goal_met
            report.trials = _in_one_list({name: report.parts[name].trials for name in outcomes})


def _in_one_list(trials: Mapping[str, list[_Trial]]) -> list[_Trial]:
    named = ((name, trial) for name, own in trials.items() for trial in own)
    return [
        replace(trial, number=number, description=f"{name}: {trial.description}")
        for number, (name, trial) in enumerate(named, 1)
    ]


def _recipe_beside(output: PathLike, is_a_folder: bool) -> str:
    """Where the recipe goes by default. It stays inside a folder whose parent is not the user's."""
    if not is_a_folder:
        return f"{os.path.splitext(output)[0]}.recipe.json"
    folder = os.path.abspath(expanded(output))
    if folder == os.getcwd() or os.path.ismount(folder):
        return os.path.join(folder, "nc-onnx.recipe.json")
    return f"{folder}.recipe.json"


def tune(
    model: ModelSource | ONNXModel,
    output: PathLike | None = None,
    config: ConfigLike | Iterable[ConfigLike] | None = None,
    *,
    data: Any = None,
    eval_fn: Evaluate | None = None,
    eval_data: Any = None,
    metric: Literal["closeness", "accuracy", "auto"] | None = None,
    tolerable_loss: float | None = 0.01,
    loss: LossKind = "relative",
    higher_is_better: bool = True,
    objective: Objective = "first",
    max_bytes: int | None = None,
    strategy: str | Strategy = "mixed_precision",
    max_trials: int = 100,
    time_budget: float | None = None,
    work_dir: PathLike | None = None,
    cluster: Any = None,
    recipe_path: PathLike | None = None,
    target: str | Target = "cpu",
    providers: Sequence[Provider] | None = None,
    custom_op_libraries: Sequence[PathLike] = (),
    external_data: bool | None = None,
    min_runtime: str | None = None,
    axes: Mapping[str, int] | None = None,
    integer_io: bool | str = False,
    in_memory: bool = False,
    threads: int = 0,
    output_kinds: Mapping[str, str] | None = None,
    agreement_fn: AgreementFunction | None = None,
    tolerance: float | None = None,
    min_speedup: float | None = None,
    score: str | None = None,
    progress: Progress | None = None,
) -> TuningResult:
    """Search for a quantized model that meets a goal. Check the result's `goal_met`.

    Args:
        model: A file or folder, a ModelProto or its bytes. It is never changed.
        output: Where to save the best model, if anywhere.
        config: A config or a list of them, with list-valued fields as alternatives. By default,
            the automatic recipe and its variations.
        data: Samples for calibration, for ranking layers, and for `metric`.
        eval_fn: Takes a model's path, or a folder's, and returns its score, or a dict of figures.
        score: Which of those figures is the score.
        eval_data: Samples for `metric`, in place of `data`. Without `data`, they rank layers too.
        metric: The score without `eval_fn`: "closeness" to the float model (the default),
            "accuracy" on labels, or "auto", which is accuracy if there are labels.
        tolerable_loss: How much worse than the float model's the score may be.
        loss: Whether that is "relative" to the float model's score, or "absolute".
        higher_is_better: False if `eval_fn` returns an error, such as perplexity.
        objective: Of the models that meet the goal: "first", "smallest", "fastest" or
            "most_accurate".
        max_bytes: The largest model that meets the goal.
        min_speedup: The least speed that meets it, as a multiple of the float model's.
        strategy: "mixed_precision", "grid", another registered name, or `fn(search)`.
        max_trials: The most configs to try.
        time_budget: The seconds within which trials must fit.
        work_dir: A folder that keeps finished trials, so that the same call resumes.
        cluster: A Dask client, or a scheduler's address, to run the trials on.
        recipe_path: Where to save the best config. By default, OUTPUT's name with .recipe.json.
        target, providers, custom_op_libraries, external_data, threads, progress: As for `quantize`.
        min_runtime, axes: As for `quantize`.
        integer_io: As for `quantize`. Trials are scored through a wrapper that takes and gives
            floats, so that `eval_fn` can run them as it runs the float model.
        in_memory: As for `quantize`. It rules out `eval_fn`, `work_dir` and `cluster`.
        output_kinds, agreement_fn: As for `quantize`. "closeness" follows them.
        tolerance: As for `quantize`. It sets the verdict and the automatic recipe, not the goal.
    """
    arguments = Arguments.among(locals())
    if not recipe_path and isinstance(output, str | os.PathLike):
        recipe_path = _recipe_beside(output, is_folder(model))
    with reporting(progress), guarded(recipe=recipe_path) as guard:
        problem = Problem(
            configs=None if config is None else given_configs(config),
            goal=Goal(tolerable_loss, loss, higher_is_better, objective, max_bytes, min_speedup),
            strategy=strategy,
            max_trials=max_trials,
            eval_fn=eval_fn,
            score=score,
            metric=metric,
            time_budget=time_budget,
            work_dir=work_dir,
            cluster=cluster,
        )
        app = problem.open(model, arguments, data, eval_data, output)
        candidates, outcomes = tune_each(app, problem, model)
        # Scored together, the last file's best trial is the folder's. Otherwise the worst is.
        searches = list(outcomes.values())
        worst = max(searches, key=lambda each: (not each.best.met, each.best.loss or 0))
        lead = searches[-1] if is_scored_together(app, problem) else worst
        result = TuningResult(*deliver(app, Verification(app, candidates)), outcomes, lead)
        if result.interrupted and not result.goal_met and output and expanded(output).exists():
            # The user stopped a search that had found nothing good enough to replace their model.
            place = expanded(output).absolute()
            output = place.with_name(f"{place.stem}.interrupted{place.suffix}")
            recipe_path = _recipe_beside(output, is_folder(model))
            result.report.warnings.append(f"The earlier output is kept. This one is {output}.")
        if output is not None:
            announce("Saving")
            result.save(output)
        if recipe_path is not None:
            with guard.writing("recipe", recipe_path):
                if isinstance(result.config, BaseConfig):
                    result.config.to_json_file(recipe_path)
                else:
                    write_configs(recipe_path, result.report.recipe)
            result.recipe_path = expanded(recipe_path)
    warn(result.report)
    return result
