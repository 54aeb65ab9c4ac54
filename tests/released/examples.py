"""The Python examples of a release's manual. They run in the folder of its stored files."""

import json
import os
import re
import subprocess
import sys
import tempfile

# In a process of their own, since examples register things. Each page gets a fresh folder.
EXAMPLES = """
import contextlib, json, shutil, sys, numpy
for page, blocks in json.load(sys.stdin).items():
    with contextlib.chdir(shutil.copytree(".", f"{sys.argv[1]}/{page}")):
        namespace = {"__name__": "__main__", "samples": numpy.load("samples.npy")}
        for block in blocks:
            exec(compile(block, page, "exec"), namespace)
"""


def run(pages):
    with tempfile.TemporaryDirectory() as scratch:
        return subprocess.run(
            [sys.executable, "-c", EXAMPLES, scratch],
            input=json.dumps(pages),
            capture_output=True,
            text=True,
            env={**os.environ, "HF_HUB_OFFLINE": "1"},
        )


def self_contained(manual):
    """The ```python blocks of each page that needs no download, and only the stored files."""
    programs = {}
    for page, text in manual.pages.items():
        blocks = re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)
        if blocks and run({page: blocks}).returncode == 0:
            programs[page] = blocks
    return programs
