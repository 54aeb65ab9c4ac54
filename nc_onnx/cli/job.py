"""The command `nc-onnx job`."""

from __future__ import annotations

import argparse

from nc_onnx.cli import options
from nc_onnx.cli.tasks import add_task_options, run_tasks
from nc_onnx.files import expanded


def register(commands: options.Commands) -> None:
    summaries = {
        "job": "Quantize the models that a TOML, YAML or JSON file lists.",
        "config": "Another name for job.",
    }
    for name, summary in summaries.items():
        parser = options.add_command(commands, name, summary, "FILE", "job.toml --dry-run")
        parser.add_argument("file", metavar="FILE", help="a .toml, .yaml, .yml or .json job file")
        add_task_options(parser)
        parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from nc_onnx.cli.job_file import read_job

    return run_tasks(read_job(expanded(args.file)), args)
