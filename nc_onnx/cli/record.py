"""The command `nc-onnx record`, which runs a program and records its calls to onnxruntime."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from nc_onnx.cli import options
from nc_onnx.cli.output import complain
from nc_onnx.cli.usage import examples, size
from nc_onnx.errors import ConfigError
from nc_onnx.files import reason

# These signals are passed on to the program.
_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
# A terminal sends these to the program as well.
_SHARED = ("SIGINT", "SIGQUIT")


def register(commands: options.Commands) -> None:
    """Add the command and its options to the parser's `commands`."""
    summary = "Run a Python program, and record its calls to onnxruntime, for --data."
    parser = commands.add_parser("record", help=summary, description=summary)
    parser.usage = "%(prog)s [options] -o FOLDER -- COMMAND ..."
    note = "The exit status is the program's. A recording holds the program's data."
    parser.epilog = examples("record -o calls -- python app.py", note=note)
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="FOLDER", help="a new folder, or a recording")
    add("--max-calls", type=int, metavar="N", help="the calls to keep; default: 2048")
    add("--max-bytes", type=size, metavar="SIZE", help="the most data to keep; default: 250MB")
    add("-q", "--quiet", action="store_true", help="print no summary")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: python app.py")
    parser.set_defaults(run=run, uses_plugins=False)


def run(args: argparse.Namespace) -> int:
    """Record the program that `args` names, and return its exit status."""
    from nc_onnx.recording.replacing import new_take
    from nc_onnx.recording.starting import MAX_BYTES, MAX_CALLS, check_limits, recording_variables

    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise ConfigError(
            "There is no command. Give it last: nc-onnx record -o calls -- python a.py"
        )
    max_calls = MAX_CALLS if args.max_calls is None else args.max_calls
    max_bytes = MAX_BYTES if args.max_bytes is None else args.max_bytes
    check_limits(max_calls, max_bytes)
    with new_take(args.output) as take:
        status = _run_program(command, os.environ | recording_variables(take, max_calls, max_bytes))
        take.is_complete = status == 0
    for problem in take.problems:
        complain("warning", problem)
    if not take.problems and not args.quiet:
        with contextlib.suppress(OSError):  # the status must stay the program's
            print(f"nc-onnx: {args.output} holds {_summary(take.folder)}.", file=sys.stderr)
    if status < 0:  # A signal ended the program, so the same one ends this process.
        with contextlib.suppress(OSError, ValueError):  # SIGKILL has no handler to remove
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status


def _run_program(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Run the program to its end, and pass it the signals that this process gets."""
    started: list[subprocess.Popen[bytes]] = []
    early_signals: list[int] = []

    def handle(number: int, frame: object) -> None:
        if not started:
            early_signals.append(number)
        elif signal.Signals(number).name in _PASSED_ON or not _has_terminal():
            started[0].send_signal(number)

    with contextlib.ExitStack() as stack:
        for number in signal.Signals:
            # One that is ignored, as under nohup, stays ignored for the program.
            if number.name in _PASSED_ON + _SHARED and signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, handle))
        try:
            started.append(subprocess.Popen(_located(command), env=environment, close_fds=False))
        except OSError as error:
            raise ConfigError(
                f"Cannot run {command[0]!r}: {reason(error)}. Give the command as you would type "
                "it, such as: python app.py"
            ) from error
        for missed in early_signals:
            started[0].send_signal(missed)
        return started[0].wait()


def _located(command: Sequence[str]) -> Sequence[str]:
    """The command with the program that a shell would run.

    Windows seeks a bare `python` beside the running interpreter before it tries PATH, and so misses
    a virtual environment's. Nor does it find a launcher that ends in .cmd.
    """
    program = shutil.which(command[0]) if sys.platform == "win32" else None
    return [program or command[0], *command[1:]]


def _has_terminal() -> bool:
    """Whether this process is in a terminal's foreground, where Ctrl-C reaches the program too."""
    if sys.platform == "win32":
        return True
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _summary(take: Path) -> str:
    from nc_onnx.recording.manifest import count_calls, recorded_files

    files = recorded_files(take)
    models = {file.name for file in files if file.suffix == ".json"}
    size = sum(file.stat().st_size for file in files)
    return f"{count_calls(take):,} call(s) of {len(models)} model(s), in {size / 1e6:.1f} MB"
