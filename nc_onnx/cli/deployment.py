"""Flags for where the result will run, which all the commands that quantize or compare share."""

from __future__ import annotations

import argparse
from typing import Any


def add_deployment_options(parser: argparse.ArgumentParser, *, integer_io: bool = True) -> None:
    """Add the flags. A command that only measures a model has no use for `integer_io`."""
    add = parser.add_argument_group("deployment").add_argument
    add("--min-runtime", metavar="RELEASE", help="the oldest onnxruntime to run on")
    add("--axis", action="append", type=_axis, metavar="NAME=SIZE", help="fix a free input axis")
    if integer_io:
        add("--integer-io", choices=("inputs", "outputs", "both"), help="take or give integers")
    add("--in-memory", action="store_true", help="write no temporary files")


def deployment_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """The flags as keyword arguments of `quantize`, `tune` or `compare`."""
    sides = {"integer_io": args.integer_io or False} if "integer_io" in args else {}
    axes = dict(args.axis or ())
    return {"min_runtime": args.min_runtime, "axes": axes, "in_memory": args.in_memory, **sides}


def _axis(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not like batch=1")
    return name.strip(), int(size)
