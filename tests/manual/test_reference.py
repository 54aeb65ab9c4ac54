"""The reference pages name everything that is public, and the manual uses nothing private."""

import argparse
import importlib
import re

import pytest

import nc_onnx
import nc_onnx_algorithms
from nc_onnx import cli, compat
from tests.paths import ROOT

PUBLIC = [
    "nc_onnx",
    *(f"nc_onnx.{name}" for name in ("tuning", "plugin", "utility", "testing", "compat")),
    *(f"nc_onnx.compat.{name}" for name in compat.__all__),
]


def words_in_code(page):
    spans = re.findall(r"`([^`\n]+)`", (ROOT / "docs" / page).read_text(encoding="utf-8"))
    return {word for span in spans for word in span.split()}


@pytest.mark.parametrize("module", PUBLIC)
def test_every_export_exists_and_is_in_the_api_reference(module):
    exported = {}
    exec(f"from {module} import *", exported)
    names = set(importlib.import_module(module).__all__)
    assert names <= exported.keys()
    assert names - words_in_code("api.md") == set()


def test_every_config_class_is_in_the_api_reference():
    for name in (name for name in nc_onnx_algorithms.__all__ if name.endswith("Config")):
        assert getattr(nc_onnx, name) is getattr(nc_onnx_algorithms, name)
        assert {name, getattr(nc_onnx, name).name} <= words_in_code("api.md")


def test_the_manual_names_every_command_and_no_flag_that_is_gone():
    parser = cli._parser()
    (commands,) = (a.choices for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    actions = [action for each in (parser, *commands.values()) for action in each._actions]
    assert commands.keys() <= words_in_code("cli.md")
    assert all(action.help for action in actions if action.option_strings)
    ours = (page.name for page in ROOT.glob("docs/*.md") if page.name != "migration.md")
    named = {word for page in ours for word in words_in_code(page) if word.startswith("--")}
    assert named - {"--"} <= {flag for action in actions for flag in action.option_strings}


def test_the_manual_and_the_examples_import_only_public_modules():
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.py")]
    for file in files:
        text = file.read_text(encoding="utf-8")
        imported = re.findall(r"^\s*(?:from|import) (nc_onnx\b[\w.]*)", text, re.M)
        assert set(imported) <= {*PUBLIC, "nc_onnx.olive", "nc_onnx_algorithms"}, file.name
