"""Run the examples of the manual's pages, in the current folder."""

import glob
import re
import shlex
import subprocess
import sys
from pathlib import Path

from nc_onnx import cli
from tests.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
#: These install or build this package, or export a model. The workspace has what they would give.
SETUP = ("pip", "make", "optimum-cli")


def blocks(page):
    """Each block's language and code, in order."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def commands(code):
    return [shlex.split(line, comments=True) for line in code.splitlines()]


def has_examples(page):
    return any(language in ("python", "sh") for language, _ in blocks(page))


def run_command(words):
    words = [sys.executable if word == "python" else word for word in words]
    words = [name for word in words for name in sorted(glob.glob(word)) or [word]]
    if words[0] != "nc-onnx":
        return subprocess.run(words).returncode
    try:
        return cli.main(words[1:])
    except SystemExit as stop:
        return stop.code


def run_page(page, samples, skipped=SETUP):
    """Run all examples of a page in order, and return the variables of those in Python."""
    namespace = {"samples": samples, "__name__": "__main__"}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif language == "sh":
            for words in commands(code):
                assert words[0] in skipped or run_command(words) == 0, words
        elif language == "toml" and "[[models]]" in code:
            Path("job.toml").write_text(code, encoding="utf-8")
    return namespace
