"""The manual's examples run on small models, and its links lead somewhere."""

import json
import re
import tomllib
from pathlib import Path

import onnx
import pytest

import nc_onnx
from nc_onnx import registry
from tests.hub.conftest import hub  # noqa: F401
from tests.manual import stand_ins
from tests.manual.pages import PAGES, blocks, commands, has_examples, run_page
from tests.models.builder import sqnr
from tests.paths import ROOT

LINKED = [*PAGES, ROOT / "CHANGELOG.md"]


@pytest.fixture
def workspace(hub):  # noqa: F811
    """A folder with all that the examples read. What a page registers is undone afterwards."""
    stand_ins.write_the_others(hub)
    before = [table.copy() for table in registry._tables]
    yield stand_ins.write_classifier()
    for table, entries in zip(registry._tables, before, strict=False):
        table.clear()
        table.update(entries)


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run_and_leave_the_model_alone(page, workspace):
    model, samples = workspace
    run_page(page, samples)
    assert onnx.load("model.onnx") == model
    if Path("model.int8.onnx").exists():
        assert sqnr(model, onnx.load("model.int8.onnx"), [{"x": samples}])[0] > 20


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_other_blocks_are_valid(page):
    """Extras and targets of make exist, files parse, and no code hides under another language."""
    extras = re.findall(r'^        "(\w+)": ', (ROOT / "setup.py").read_text(), re.M)
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for language, code in blocks(page):
        assert language in ("python", "sh", "json", "toml", "text")
        if language == "toml":
            assert tomllib.loads(code)
        if language == "json" and "version" in json.loads(code):
            assert nc_onnx.BaseConfig.from_json_string(code)
        for program, *words in commands(code) if language == "sh" else ():
            if program == "pip":
                assert set(re.findall(r"\w+", words[-1])) <= set(extras)
            if program == "make":
                assert {word for word in words if "=" not in word} <= set(targets)


@pytest.mark.parametrize("page", LINKED, ids=lambda page: page.name)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        linked = page.parent / (name or page.name)
        assert linked.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8").lower(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}


def test_the_readme_and_the_site_list_every_page():
    readme, site = ((ROOT / name).read_text("utf-8") for name in ("README.md", "mkdocs.yml"))
    for page in PAGES[1:]:
        assert f"(docs/{page.name})" in readme and f"- {page.name}" in site
