"""Run a strategy on one model, and hand over the best model that it found."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, fields

import onnx_ir as ir

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import BaseConfig
from nc_onnx.data import Samples
from nc_onnx.files import expanded
from nc_onnx.fitting.settings import fits_to_samples
from nc_onnx.fitting.stages import config_of, jobs_for
from nc_onnx.graph.loading import model_fingerprint
from nc_onnx.measure.rules.base import TOLERANCE
from nc_onnx.numerics.grid import TensorScale
from nc_onnx.precision.recipes import raised_layers
from nc_onnx.quantizer.plan import Mode
from nc_onnx.report.model import Report, TrialReport
from nc_onnx.run.candidate import Candidate
from nc_onnx.tuning.cluster import Cluster, connected
from nc_onnx.tuning.goal import Goal, Trial, pareto_front
from nc_onnx.tuning.journal import Journal
from nc_onnx.tuning.problem import Problem
from nc_onnx.tuning.recipes import key_of
from nc_onnx.tuning.runner import Runner
from nc_onnx.tuning.scorers import ByAccuracy, Figures, Scorer
from nc_onnx.tuning.search import Search
from nc_onnx.tuning.speed import timer_for
from nc_onnx.tuning.trials import SHARED_FIT, OutOfBudget, Trials, Winner
from nc_onnx.tuning.workload import Workload


@dataclass(frozen=True)
class Outcome:
    """How the search on one model ended."""

    #: The best model, still to be verified. Its report has the trials.
    candidate: Candidate
    best: Trial
    #: The config from which `quantize` makes the best model again.
    config: BaseConfig
    trials: list[Trial]
    baseline: float
    baseline_figures: Figures
    #: Whether Ctrl-C ended the search.
    interrupted: bool
    #: What the user should know about the search itself. The candidate's report has these too.
    warnings: list[str]


def explore(problem: Problem, workload: Workload, scorer: Scorer) -> Outcome:
    """Run the problem's strategy until it ends, runs out of budget, or is interrupted."""
    configs = problem.distinct_configs
    if problem.work_dir is None:
        journal = Journal(None, {})
    else:
        journal = Journal(expanded(problem.work_dir), _identity(workload, scorer))
    timer = timer_for(workload, problem.goal) if problem.thorough else None
    with contextlib.ExitStack() as stack:
        runner = Runner(workload, scorer)
        if problem.cluster is not None:
            runner = Cluster(stack.enter_context(connected(problem.cluster)), runner)
        first = (configs or [])[:1]
        limits = problem.max_trials, problem.deadline
        trials = Trials(runner, journal, problem.goal, *limits, timer, first)
        search = Search(trials, configs)
        why = "there was nothing more to try"
        interrupted = False
        try:
            try:
                problem.drive(search)
            except OutOfBudget as stop:
                why = str(stop)
            winner = trials.winner(confirm=problem.thorough)
        except KeyboardInterrupt:
            if trials.best is None:
                raise
            why = "it was interrupted"
            interrupted = True
            winner = trials.winner(confirm=False)
            trials.warnings.append("The search was interrupted. This is the best model so far.")
            if problem.thorough and winner.entry.reused:
                trials.warnings.append(SHARED_FIT)

    best = winner.trial
    missed = [] if best.met else [_miss(problem.goal, best, trials.baseline, why)]
    warnings = [*missed, *trials.warnings, *_speed_warnings(problem.goal, best)]
    return Outcome(
        _candidate(search, trials, winner, warnings),
        best,
        trials.config_of(best),
        trials.finished,
        trials.baseline,
        journal.baseline_figures,
        interrupted,
        warnings,
    )


def _candidate(search: Search, trials: Trials, winner: Winner, warnings: list[str]) -> Candidate:
    """The best model as `quantize` would have handed it to verification, with the trials added."""
    workload = trials.runner.workload
    run = workload.run
    asked = trials.asked_of(winner.trial)
    config = trials.config_of(winner.trial)
    jobs = jobs_for(config)

    report = Report.from_dict(winner.entry.report)
    front = pareto_front(trials.finished)
    report.trials = [_reported(trial, trial in front) for trial in trials.finished]
    report.goal_met = winner.trial.met
    by_search = search.raised_layers.get(key_of(asked), [])
    raised = [*by_search, *raised_layers(winner.trial.recipe), *report.raised_layers]
    report.raised_layers = list(dict.fromkeys(raised))
    report.warnings = [*warnings, *report.warnings]

    def rebuilt() -> Candidate:
        """The model may come from a work folder or a cluster, so it is built once more."""
        return workload.rebuild(jobs) or workload.build(jobs)

    def activations() -> dict[str, TensorScale]:
        return dict(rebuilt().activations())

    def unfinished() -> ir.Model:
        make = rebuilt().unfinished
        return winner.model if make is None else make()

    is_static = any(layer.form.startswith(Mode.STATIC) for layer in report.layers)
    statistics = trials.statistics(config) or Statistics()
    settings = run.settings(config_of(jobs_for(asked)))
    return Candidate(
        model=winner.model,
        report=report,
        settings=settings,
        reference=run.model,
        normalized=lambda: run.normalized,
        split=run.to_verify_on(settings),
        origins=winner.entry.origins,
        fitted=lambda: workload.fit(jobs),
        unfinished=unfinished,
        statistics=lambda: statistics,
        activations=activations if is_static else dict,
        is_fitted=run.samples is not None and fits_to_samples(config.parts),
    )


def _reported(trial: Trial, pareto: bool) -> TrialReport:
    shared = {f.name: getattr(trial, f.name) for f in fields(TrialReport) if f.name != "pareto"}
    shared["recipe"] = trial.recipe if pareto else {}
    return TrialReport(**shared, pareto=pareto)


def _identity(workload: Workload, scorer: Scorer) -> dict[str, str]:
    """All that a stored score depends on, but the user's function, which `Trials` tries out."""
    run = workload.run
    settings = run.settings()
    criteria = settings.criteria
    scored = workload.scored_samples if scorer.uses_samples else None
    labels = scored.labels if scored and isinstance(scorer, ByAccuracy) else None
    stated = " by agreement_fn" if criteria.function else ""
    stated += "".join(f" {name}={kind}" for name, kind in sorted(criteria.kinds.items()))
    options = {
        "min_runtime": settings.target.min_runtime,
        "integer_io": settings.integer_io,
        "tolerance": criteria.tolerance != TOLERANCE and criteria.tolerance,
    }
    return {
        "model": model_fingerprint(run.model),
        "data": run.samples.fingerprint() if run.samples else "",
        "evaluation data": scored.fingerprint() if scored else "",
        "labels": Samples([{"label": x} for x in labels]).fingerprint() if labels else "",
        "metric": scorer.name + stated,
        "target": settings.target.name,
        "providers": repr(settings.options.providers),
        "external_data": repr(run.arguments.external_data),
        "options": " ".join(f"{name}={value}" for name, value in options.items() if value),
    }


def _miss(goal: Goal, best: Trial, baseline: float, why: str) -> str:
    if not goal.fits(best.bytes):
        found = f"takes {best.bytes:,} bytes where {goal.max_bytes:,} are allowed"
    elif not goal.is_fast_enough(best.speedup):
        found = f"has {best.speedup:.2f} times float's speed where {goal.min_speedup} is needed"
    else:
        found = (
            f"scores {best.score:.6g} against the float model's {baseline:.6g}, a loss of "
            f"{best.loss:.3g} where {goal.tolerable_loss} is tolerable"
        )
    return f"The goal was not met: the best model {found}. The search ended because {why}."


def _speed_warnings(goal: Goal, best: Trial) -> Iterator[str]:
    low, high = best.speedup_range or (0, 0)
    if goal.min_speedup is not None and low < goal.min_speedup <= high:
        yield (
            f"The best model's speedup lies between {low:.2f} and {high:.2f}, so noise may have "
            f"decided whether it reaches {goal.min_speedup}. Tune again on a quieter machine."
        )
