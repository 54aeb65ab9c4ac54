"""tune(): search for a quantized model that meets a goal."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

import onnx_ir as ir

from nc_onnx.config import BaseConfig, ConfigLike
from nc_onnx.errors import ConfigError, NcOnnxWarning
from nc_onnx.files import expanded, guarded
from nc_onnx.fitting.inputs import Inputs
from nc_onnx.fitting.settings import Arguments
from nc_onnx.fitting.stages import jobs_for
from nc_onnx.graph.loading import ModelSource, load_model
from nc_onnx.graph.model import ONNXModel
from nc_onnx.measure.criteria import AgreementFunction
from nc_onnx.numerics.grid import TensorScale
from nc_onnx.ops.targets import Target
from nc_onnx.precision.recipes import raised_layers
from nc_onnx.progress import Progress, reporting
from nc_onnx.quantizer.plan import Mode
from nc_onnx.report.advice import add_warnings
from nc_onnx.report.model import Report, TrialReport
from nc_onnx.run.folder import is_folder
from nc_onnx.run.result import PathLike, QuantizationResult
from nc_onnx.run.verify import examine
from nc_onnx.runtime.session import Provider
from nc_onnx.tuning.ending import Ending
from nc_onnx.tuning.folders import tune_folder
from nc_onnx.tuning.goal import Goal, LossKind, Objective, Trial, pareto_front
from nc_onnx.tuning.metrics import Evaluate
from nc_onnx.tuning.recipes import given_configs, is_staged
from nc_onnx.tuning.session import Problem, explore
from nc_onnx.tuning.strategies import Strategy
from nc_onnx.tuning.workload import Workload


class TuningResult(QuantizationResult):
    """The best model that was found, whether or not it meets the goal."""

    def __init__(self, model: ir.Model, report: Report, ending: Ending, workload: Workload) -> None:
        statistics = ending.statistics
        is_static = any(layer.form.startswith(Mode.STATIC) for layer in report.layers)
        activations = partial(_activations, workload, ending.config) if is_static else dict
        super().__init__(model, report, lambda: statistics, workload.source, activations)
        self.goal_met: bool = ending.winner.met
        #: The float model's score.
        self.baseline: float = ending.baseline
        #: All of the float model's figures, if `eval_fn` names them.
        self.baseline_figures: dict[str, float | None] = ending.baseline_figures
        self.best: Trial = ending.winner
        self.trials: list[Trial] = ending.trials
        #: The trials that no other beats on loss, size and speed, the most accurate first.
        self.pareto: list[Trial] = pareto_front(ending.trials)
        #: Whether Ctrl-C ended the search.
        self.interrupted: bool = ending.interrupted
        #: The config from which `quantize` makes this model again.
        self.config: BaseConfig = ending.config
        #: Where that config was saved as JSON.
        self.recipe_path: Path | None = None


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
    threads: int = 0,
    output_kinds: Mapping[str, str] | None = None,
    agreement_fn: AgreementFunction | None = None,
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
        output_kinds, agreement_fn: As for `quantize`. "closeness" follows them.
    """
    given = dict(locals())
    if output is not None and not isinstance(output, str | os.PathLike):
        raise ConfigError(f"output must be a path, not {output!r}. Pass configs as config=.")
    goal = Goal(tolerable_loss, loss, higher_is_better, objective, max_bytes, min_speedup)
    running = target, providers, custom_op_libraries, external_data, False, threads
    arguments = Arguments(*running, output_kinds, agreement_fn)
    if is_folder(model):
        with reporting(progress):
            return cast(TuningResult, tune_folder(tune, arguments, **given))
    if output is not None and not recipe_path:
        recipe_path = os.path.splitext(output)[0] + ".recipe.json"
    with reporting(progress), guarded(model=output, recipe=recipe_path) as guard:
        configs = None if config is None else given_configs(config)
        problem = Problem(
            model,
            configs,
            goal,
            data,
            eval_fn,
            strategy,
            max_trials,
            eval_data,
            metric,
            time_budget,
            arguments,
            score,
        )
        with explore(problem, work_dir, cluster, thorough=True) as ending:
            best = load_model(ending.path, check_weights=False)
            report = Report.from_dict(ending.entry.report)
            result = TuningResult(best, report, ending, problem.workload)
            if output is not None:
                result.save(output, external_data=any(ending.path.parent.glob("*.data")))
            if recipe_path is not None:
                with guard.writing("recipe", recipe_path):
                    result.config.to_json_file(recipe_path)
                result.recipe_path = expanded(recipe_path)
            _complete(result.report, problem.workload, best, ending)
    for message in result.report.warnings:
        warnings.warn(message, NcOnnxWarning, stacklevel=2)
    return result


def _activations(workload: Workload, config: BaseConfig) -> dict[str, TensorScale]:
    """The winner may come from a work folder or a cluster, so it is built once more."""
    jobs = jobs_for(config)
    fitted = workload.earlier_fit(jobs) or workload.fit(jobs)
    return fitted.build(raised_layers(config.to_recipe())).activations


def _reported(trial: Trial, pareto: bool) -> TrialReport:
    shared = {f.name: getattr(trial, f.name) for f in fields(TrialReport) if f.name != "pareto"}
    shared["recipe"] = trial.recipe if pareto else {}
    return TrialReport(**shared, pareto=pareto)


def _complete(report: Report, workload: Workload, best: ir.Model, ending: Ending) -> None:
    """Verify the winner, and add that and the trials to its report as it was built."""
    jobs = jobs_for(ending.config)
    built = report.warnings
    report.warnings = []
    fitted = workload.earlier_fit(jobs)
    fit = (lambda: fitted or workload.fit(jobs)) if is_staged(ending.config) else None
    inputs = Inputs(
        workload.source,
        workload.model,
        workload.real_samples,
        workload.settings(ending.config).criteria,
    )
    examine(
        report, best, ending.entry.origins, inputs, workload.settings(ending.config).runtime, fit
    )
    report.warnings.clear()  # without samples, `eval_fn` has measured it
    front = pareto_front(ending.trials)
    report.trials = [_reported(trial, trial in front) for trial in ending.trials]
    report.goal_met = ending.winner.met
    report.raised_layers = list(dict.fromkeys([*ending.raised_layers, *report.raised_layers]))
    add_warnings(report)
    report.warnings = list(dict.fromkeys([*ending.warnings, *built, *report.warnings]))
