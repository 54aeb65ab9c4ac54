"""The commands, their flags, and the keys that they print with --json."""

import contextlib
import io
import json
import os
import re
from unittest import mock

from nc_onnx.cli import main


def command(line):
    """What `nc-onnx LINE` prints. It runs in this process, which spares the imports."""
    out = io.TextIOWrapper(io.BytesIO(), "utf-8")
    errors = io.StringIO()
    with (
        mock.patch.dict(os.environ, COLUMNS="200", NO_COLOR="1"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(errors),
    ):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
    assert not status, errors.getvalue()
    out.seek(0)
    return out.read()


def flags_of(name):
    """{flag: whether it takes a value}, from the help."""
    flags = {}
    for line in re.findall(r"^  (-\S+(?: \S+)*)", command(f"{name} --help"), re.M):
        spellings = [part.split() for part in line.split(", ")]
        flags.update({words[0]: len(spellings[-1]) > 1 for words in spellings})
    return flags


def describe_commands():
    listed = re.findall(r"^    (\w+)(?: \((\w+)\))?", command("--help"), re.M)
    return {name: flags_of(name) for name in ("", *(n for pair in listed for n in pair if n))}


def flag_breaks(name, old):
    new = flags_of(name)
    for flag, takes_value in old.items():
        if flag not in new:
            yield f"{flag} is gone"
        elif new[flag] != takes_value:
            yield f"{flag} {'no longer takes' if takes_value else 'now needs'} a value"


def printed_keys():
    """Runs each command once. Returns the keys that each prints with --json."""
    lines = (
        "quantize model.onnx -o q.onnx --config recipe.json --data samples.npy",
        "compare model.onnx q.onnx --data samples.npy --report page.html",
        "tune model.onnx -o t.onnx --data samples.npy --algo rtn --bits 8",
        "batch model.onnx -o many --bits 8",
        "config job.toml --dry-run",
        "info model.onnx",
        "algorithms",
    )
    return {line.split()[0]: sorted(json.loads(command(f"{line} --json"))) for line in lines}
