"""The command `nc-onnx quantize`."""

from __future__ import annotations

import argparse
from typing import Any

import nc_onnx
from nc_onnx.cli import judging, options
from nc_onnx.cli.deployment import add_deployment_options, deployment_arguments
from nc_onnx.cli.output import show
from nc_onnx.cli.recipe import add_recipe_options, recipe_from
from nc_onnx.errors import ConfigError


def register(commands: options.Commands) -> None:
    parser = options.add_command(
        commands,
        "quantize",
        "Quantize a model and measure the result.",
        "MODEL -o OUT",
        "model.onnx -o model.int8.onnx --data samples.npy",
        "model.onnx -o model.int4.onnx --algo gptq --bits 4 --data samples.npy",
    )
    options.add_model_options(parser)
    parser.add_argument("--no-verify", action="store_true", help="do not run the result")
    parser.add_argument(
        "--work-dir", metavar="FOLDER", help="keeps quantized weights, so that a run can resume"
    )
    parser.add_argument("--statistics", metavar="FILE", help="reuse saved calibration statistics")
    parser.add_argument("--save-statistics", metavar="FILE", help="save calibration statistics")
    options.add_report_option(parser)
    add_recipe_options(parser)
    add_deployment_options(parser)
    options.add_data_options(parser)
    judging.add_judging_options(parser)
    options.add_runtime_options(parser)
    parser.set_defaults(run=run)


def _folder_recipe(args: argparse.Namespace) -> Any:
    """--config may give each file a recipe of its own, as `tune` saves them."""
    from nc_onnx.run.application import read_configs

    if not isinstance(named := read_configs(args.config, args.model), dict):
        return recipe_from(args)
    if recipe_from(argparse.Namespace(**{**vars(args), "config": None})) is not None:
        raise ConfigError(f"{args.config} has a recipe for each file. Change those, not by flags.")
    return named


def run(args: argparse.Namespace) -> int:
    if args.strict and args.no_verify:
        raise ConfigError("--strict needs a verdict, which --no-verify skips. Give one of them.")
    from nc_onnx.run.folder import is_folder

    if is_folder(args.model) and args.save_statistics:
        raise ConfigError("Statistics belong to one model. Leave out --save-statistics.")
    result = nc_onnx.quantize(
        args.model,
        args.output,
        _folder_recipe(args) if is_folder(args.model) else recipe_from(args),
        data=options.data_source(args),
        target=args.target,
        verify=not args.no_verify,
        statistics=args.statistics,
        external_data=args.external_data,
        work_dir=args.work_dir,
        tolerance=judging.tolerance_argument(args),
        **deployment_arguments(args),
        **judging.judging_arguments(args),
        **options.runtime_arguments(args),
    )
    if args.save_statistics:
        result.statistics.save(args.save_statistics)
    if args.report:
        result.report.save(args.report)
    show(args, result.report.to_dict(), *str(result.report).splitlines(), f"Saved    {args.output}")
    return judging.exit_status(args, result.report)
