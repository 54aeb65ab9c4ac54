"""The command `nc-onnx tune`."""

from __future__ import annotations

import argparse
from typing import Any

import nc_onnx
from nc_onnx.cli import judging, options
from nc_onnx.cli.deployment import add_deployment_options, deployment_arguments
from nc_onnx.cli.output import complain, show
from nc_onnx.cli.recipe import add_recipe_options, recipe_from
from nc_onnx.cli.usage import size

GOAL_MISSED = 3
INTERRUPTED = 130
# Flags that `tune` takes under the same name.
_GOAL = ("tolerable_loss", "loss", "objective", "max_bytes", "min_speedup", "score")
_SEARCH = ("strategy", "max_trials", "time_budget", "work_dir", "target", "external_data")


def register(commands: options.Commands) -> None:
    parser = options.add_command(
        commands,
        "tune",
        "Search for a model that meets a goal.",
        "MODEL -o OUT",
        "model.onnx -o tuned.onnx --data samples.npy --max-bytes 50MB",
        note=f"A missed goal still writes the best model, and exits with {GOAL_MISSED}.",
    )
    options.add_model_options(parser)
    parser.add_argument(
        "--save-recipe",
        metavar="FILE",
        help="where the recipe goes (default: OUT with .recipe.json)",
    )
    options.add_report_option(parser)

    add = parser.add_argument_group("goal").add_argument
    add("--eval", metavar="MODULE:FUNCTION", help="takes a model's path and returns its score")
    add("--score", metavar="NAME", help="which figure is the score, if --eval returns several")
    add("--eval-data", metavar="PATH", help="samples to score on, in place of --data")
    add(
        "--metric",
        choices=("closeness", "accuracy"),
        help="default: accuracy if the samples have labels, and otherwise closeness to float",
    )
    add(
        "--tolerable-loss",
        type=loss,
        default=0.01,
        metavar="X",
        help="how far the score may fall, or none (default: 0.01)",
    )
    add(
        "--loss",
        choices=("relative", "absolute"),
        default="relative",
        help="how that fall is counted (default: relative)",
    )
    add("--lower-is-better", action="store_true", help="the score is an error")
    add("--max-bytes", type=size, metavar="SIZE", help="the largest model to accept, such as 50MB")
    add("--min-speedup", type=float, metavar="X", help="the least speed to accept, over float's")
    add(
        "--objective",
        choices=("first", "smallest", "fastest", "most_accurate"),
        default="first",
        help="which of the models that meet the goal to find",
    )

    add = parser.add_argument_group("search").add_argument
    add("--strategy", default="mixed_precision", metavar="NAME", help="mixed_precision or grid")
    add(
        "--max-trials",
        type=int,
        default=100,
        metavar="N",
        help="the most models to try (default: 100)",
    )
    add("--time-budget", type=float, metavar="SECONDS", help="the time for trials")
    add("--work-dir", metavar="FOLDER", help="keeps finished trials; the same command resumes")
    add("--scheduler", metavar="ADDRESS", help="run the trials on this Dask cluster")

    add_recipe_options(parser, has_max_bytes=True)
    add_deployment_options(parser)
    options.add_data_options(parser)
    judging.add_judging_options(parser, strict=False)
    options.add_runtime_options(parser)
    parser.set_defaults(run=run)


def loss(text: str) -> float | None:
    return None if text.lower() == "none" else float(text)


def _line(trial: Any) -> str:
    from nc_onnx.report.text import format_bytes

    speed = f", {trial.speedup:.2f}x float's speed" if trial.speedup else ""
    return f"trial {trial.number}: loss {trial.loss:.3g}, {format_bytes(trial.bytes)}{speed}"


def run(args: argparse.Namespace) -> int:
    # The text and image options describe both sets of samples.
    eval_args = argparse.Namespace(**{**vars(args), "data": args.eval_data})
    result = nc_onnx.tune(
        args.model,
        args.output,
        recipe_from(args),
        data=options.data_source(args) if args.data or not args.eval_data else None,
        eval_fn=None if args.eval is None else judging.import_function("--eval", args.eval),
        eval_data=options.data_source(eval_args) if args.eval_data else None,
        metric=args.metric or ("auto" if args.eval is None else None),
        higher_is_better=not args.lower_is_better,
        cluster=args.scheduler,
        recipe_path=args.save_recipe,
        **{name: getattr(args, name) for name in (*_GOAL, *_SEARCH)},
        tolerance=judging.tolerance_argument(args),
        **deployment_arguments(args),
        **judging.judging_arguments(args),
        **options.runtime_arguments(args),
    )
    if args.report:
        result.report.save(args.report)
    lines = [
        *str(result.report).splitlines(),
        f"Score    {result.best.score:.6g}, against the float model's {result.baseline:.6g}",
        *(f"{'' if n else 'Pareto':9}{_line(trial)}" for n, trial in enumerate(result.pareto)),
        f"Saved    {result.path}, and its recipe as {result.recipe_path}",
    ]
    show(args, result.report.to_dict() if args.json else None, *lines)
    if result.interrupted:
        complain("error", "Interrupted. The best model so far has been saved.")
        return INTERRUPTED
    if not result.goal_met:
        complain("error", "The goal was not met. The best model that was found has been saved.")
    return 0 if result.goal_met else GOAL_MISSED
