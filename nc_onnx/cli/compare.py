"""The command `nc-onnx compare`."""

from __future__ import annotations

import argparse

import nc_onnx
from nc_onnx.cli import judging, options
from nc_onnx.cli.deployment import add_deployment_options, deployment_arguments
from nc_onnx.cli.output import show


def register(commands: options.Commands) -> None:
    summary = "Measure a quantized model, from any tool, against its float original."
    use = "model.onnx model.int8.onnx --data samples.npy --strict"
    parser = options.add_command(commands, "compare", summary, "FLOAT QUANTIZED", use)
    parser.add_argument(
        "float_model", metavar="FLOAT", help="the original file, folder or hf://ORG/NAME"
    )
    parser.add_argument("quantized_model", metavar="QUANTIZED", help="the file or folder to check")
    parser.add_argument("--target", default="cpu", metavar="NAME", help="where the model will run")
    options.add_report_option(parser)
    add_deployment_options(parser, integer_io=False)
    options.add_data_options(parser)
    judging.add_judging_options(parser)
    options.add_runtime_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    report = nc_onnx.compare(
        args.float_model,
        args.quantized_model,
        target=args.target,
        data=options.data_source(args),
        tolerance=judging.tolerance_argument(args),
        **deployment_arguments(args),
        **judging.judging_arguments(args),
        **options.runtime_arguments(args),
    )
    if args.report:
        report.save(args.report)
    show(args, report.to_dict(), *str(report).splitlines())
    return judging.exit_status(args, report)
