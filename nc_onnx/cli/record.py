"""nc-onnx record"""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from nc_onnx.cli import options
from nc_onnx.cli.output import complain
from nc_onnx.errors import ConfigError
from nc_onnx.files import reason

_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
# A terminal sends these to the program as well.
_SHARED = ("SIGINT", "SIGQUIT")


def register(commands: options.Commands) -> None:
    summary = "Run a Python program, and note what it passes to onnxruntime, for --data."
    parser = commands.add_parser("record", help=summary, description=summary, allow_abbrev=False)
    parser.usage = "%(prog)s [options] -o FOLDER -- COMMAND ..."
    parser.epilog = "The exit status is the program's. A recording holds the program's data."
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="FOLDER", help="a new folder, or a recording")
    add("--max-calls", type=int, metavar="N", help="the calls to keep; default: 2048")
    add("--max-bytes", type=int, metavar="N", help="the bytes to keep; default: 250 million")
    add("-q", "--quiet", action="store_true", help="print no summary")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: python app.py")
    parser.set_defaults(run=run, uses_plugins=False)


def run(args: argparse.Namespace) -> int:
    from nc_onnx.recording.starting import MAX_BYTES, MAX_CALLS, environment, recording_into

    if not (command := args.command[args.command[:1] == ["--"] :]):
        raise ConfigError(
            "There is no command. Give it last: nc-onnx record -o calls -- python a.py"
        )
    calls = MAX_CALLS if args.max_calls is None else args.max_calls
    size = MAX_BYTES if args.max_bytes is None else args.max_bytes
    with recording_into(args.output, calls, size) as (folder, problems):
        status = _run_program(command, environment(folder, calls, size))
    for problem in problems:
        complain("warning", problem)
    if not problems and not args.quiet:
        with contextlib.suppress(OSError):  # the status must stay the program's
            print(f"nc-onnx: {args.output} holds {_summary(folder)}.", file=sys.stderr)
    if status < 0:
        with contextlib.suppress(OSError, ValueError):  # SIGKILL has no handler to remove
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status


def _run_program(command: Sequence[str], environment: Mapping[str, str]) -> int:
    started: list[subprocess.Popen[bytes]] = []
    early: list[int] = []

    def handle(number: int, frame: object) -> None:
        if not started:
            early.append(number)
        elif signal.Signals(number).name in _PASSED_ON or not _has_terminal():
            started[0].send_signal(number)

    with contextlib.ExitStack() as stack:
        for number in signal.Signals:
            # One that is ignored, as under nohup, stays ignored for the program.
            if number.name in _PASSED_ON + _SHARED and signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, handle))
        try:
            started.append(subprocess.Popen(command, env=environment, close_fds=False))
        except OSError as error:
            raise ConfigError(
                f"Cannot run {command[0]!r}: {reason(error)}. Give the command as you would type "
                "it, such as: python app.py"
            ) from error
        for missed in early:
            started[0].send_signal(missed)
        return started[0].wait()


def _has_terminal() -> bool:
    if sys.platform == "win32":
        return True
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _summary(folder: Path) -> str:
    from nc_onnx.recording.manifest import process_folders

    processes = process_folders(folder)
    runs = (file for process in processes for file in process.glob("*.jsonl"))
    calls = sum(file.read_bytes().count(b"\n") for file in runs)
    models = len({file.name for process in processes for file in process.glob("*.json")})
    size = sum(file.stat().st_size for process in processes for file in process.iterdir())
    return f"{calls:,} call(s) of {models} model(s), in {size / 1e6:.1f} MB"
