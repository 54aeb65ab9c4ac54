"""The nc-onnx command. Its modules import the heavy libraries only once a command runs."""

from __future__ import annotations

import argparse
import contextlib
import errno
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence

import nc_onnx
from nc_onnx.cli import algorithms, batch, compare, info, job, quantize, record, tune
from nc_onnx.cli.output import complain
from nc_onnx.cli.usage import Parser, examples
from nc_onnx.errors import NcOnnxError, NcOnnxWarning
from nc_onnx.files import guarded, reason
from nc_onnx.progress import show_progress

__all__ = ["main"]

_COMMANDS = (quantize, tune, compare, record, batch, job, info, algorithms)
# By role, the flags for files that are written after the work, and have to be checked before it.
_SIDE_OUTPUTS = {"report": "report", "statistics": "save_statistics"}


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="nc-onnx",
        description="Make an ONNX model smaller and faster, and measure the loss of accuracy.",
        epilog=examples("quantize model.onnx -o model.int8.onnx --data samples.npy"),
    )
    parser.add_argument("--version", action="version", version=f"nc-onnx {nc_onnx.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.register(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # This logs the Hub's notices, such as its advice to log in. A failure becomes our own error.
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(),
            show_progress(not getattr(args, "quiet", False)),
            guarded(**{role: getattr(args, flag, None) for role, flag in _SIDE_OUTPUTS.items()}),
        ):
            warnings.simplefilter("ignore", NcOnnxWarning)  # the summary lists them
            failed = nc_onnx.load_plugins() if getattr(args, "uses_plugins", True) else {}
            for name, why in failed.items():
                complain("warning", f"Plugin {name!r} failed to load ({why}).")
            status: int = args.run(args)
            sys.stdout.flush()
            return status
    except NcOnnxError as error:
        complain("error", str(error))
        return 1
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC):
            raise
        # Or Python would fail again as it flushes stdout on exit, and change the status.
        with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        if error.errno == errno.EPIPE:
            return 141
        complain("error", f"{reason(error)}. Free some space.")
        return 1
    except KeyboardInterrupt:
        complain("error", "Interrupted. Earlier outputs are intact.")
        return 130
