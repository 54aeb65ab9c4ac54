"""The command `nc-onnx batch`."""

from __future__ import annotations

import argparse

from nc_onnx.cli import options
from nc_onnx.cli.recipe import add_recipe_options, recipe_from
from nc_onnx.cli.tasks import Task, add_task_options, find_models, name_outputs, run_tasks
from nc_onnx.files import expanded


def register(commands: options.Commands) -> None:
    summary = "Quantize many models with one recipe."
    use = "encoder.onnx decoder.onnx -o quantized --bits 8"
    parser = options.add_command(commands, "batch", summary, "MODEL ... -o FOLDER", use)
    parser.add_argument(
        "models", nargs="+", metavar="MODEL", help="a file, folder, wildcard or hf://ORG/NAME"
    )
    parser.add_argument(
        "-o", "--output", required=True, metavar="FOLDER", help="where NAME_intBITS.onnx go"
    )
    parser.add_argument("--no-verify", action="store_true", help="do not run the results")
    add_task_options(parser)
    add_recipe_options(parser)
    options.add_data_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from nc_onnx.ops.targets import get_target

    config = recipe_from(args)
    data = options.data_source(args)
    target = get_target(args.target)
    models = [model for pattern in args.models for model in find_models(pattern)]
    pairs = name_outputs(models, expanded(args.output), config).items()
    verify = not args.no_verify
    return run_tasks([Task(*pair, config, target.name, data, verify) for pair in pairs], args)
