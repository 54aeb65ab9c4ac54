"""The command `nc-onnx algorithms`."""

from __future__ import annotations

import argparse
import inspect

import nc_onnx
from nc_onnx.cli import options
from nc_onnx.cli.output import show


def register(commands: options.Commands) -> None:
    summary = "List the installed algorithms; with --json, their fields and defaults too."
    options.add_command(commands, "algorithms", summary, "", "--json").set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    configs = nc_onnx.registered_configs()
    listed = []
    for name in sorted(nc_onnx.algos_mapping):
        parameters = inspect.signature(configs[name]).parameters if name in configs else {}
        texts = (
            configs[name].__doc__ if name in configs else "",
            nc_onnx.algos_mapping[name].__doc__,
        )
        # A dataclass without a docstring is given its signature as one.
        text = next((t for t in texts if t and not t.partition("(")[0].isidentifier()), "")
        listed.append(
            {
                "name": name,
                "summary": text.strip().partition("\n")[0],
                "fields": {
                    field: p.default if isinstance(p.default, str | int | float) else None
                    for field, p in parameters.items()
                },
            }
        )
    document = {"algorithms": listed, "failed_plugins": nc_onnx.load_plugins()}
    show(args, document, *("{name:<16} {summary}".format(**entry) for entry in listed))
    return 0
