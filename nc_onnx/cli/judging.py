"""Flags for how a model is judged, and for what its verdict does to the exit status."""

from __future__ import annotations

import argparse
import os
import pkgutil
import sys
from typing import Any

import nc_onnx
from nc_onnx.cli.output import complain
from nc_onnx.errors import ConfigError

NOT_ACCURATE = 4


def add_judging_options(parser: argparse.ArgumentParser, *, strict: bool = True) -> None:
    add = parser.add_argument_group("verification").add_argument
    add(
        "--tolerance",
        metavar="SHARE",
        help="the share of answers that may change, or the relative error of numbers "
        "(default: 0.05)",
    )
    add(
        "--output-kind",
        action="append",
        metavar="NAME=KIND",
        help="say that an output holds logits, an embedding, numbers or another kind; repeatable",
    )
    add(
        "--agreement-fn",
        metavar="MODULE:FUNCTION",
        help="measure agreement with this function of the float and the quantized outputs",
    )
    if strict:
        summary = f"exit with {NOT_ACCURATE} unless the verdict is 'accurate'"
        add("--strict", action="store_true", help=summary)


def judging_arguments(args: argparse.Namespace) -> dict[str, Any]:
    kinds: dict[str, str] = {}
    for text in args.output_kind or ():
        name, _, kind = (part.strip() for part in text.rpartition("="))
        if not name or not kind:
            raise ConfigError(f"--output-kind takes NAME=KIND, such as y=logits, not {text!r}.")
        if kinds.setdefault(name, kind) != kind:
            raise ConfigError(f"--output-kind gives {name!r} two kinds. Give it one.")
    function = args.agreement_fn
    return {
        "output_kinds": kinds or None,
        "agreement_fn": None if function is None else import_function("--agreement-fn", function),
    }


def tolerance_argument(args: argparse.Namespace) -> float | None:
    """Return the share that --tolerance gives, as in 0.05 or 5%, or None if the flag is absent."""
    if args.tolerance is None:
        return None
    text = args.tolerance.strip()
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise ConfigError(f"--tolerance takes a share, such as 0.05 or 5%, not {text!r}.") from None


def import_function(flag: str, reference: str) -> Any:
    if ":" not in reference.strip(":"):
        raise ConfigError(f"{flag} takes MODULE:FUNCTION, such as scoring:top1, not {reference!r}.")
    # As `python -m` would, but last, so that no file here can stand in for a library.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(reference)
    except Exception as error:  # importing runs the user's code
        raise ConfigError(
            f"Cannot import {flag} {reference} ({type(error).__name__}: {error}). The module must "
            "be installed, or in the current folder."
        ) from error


def exit_status(args: argparse.Namespace, report: nc_onnx.Report) -> int:
    if not args.strict or report.verdict == "accurate":
        return 0
    complain("error", f"The model is {report.verdict}: {report.reason}.")
    return NOT_ACCURATE
