"""The manual's Python samples run, and its links lead somewhere."""

import re
import shlex

import numpy as np
import onnx
import pytest

from nc_onnx import cli, registry
from tests.models.builder import GraphBuilder, sqnr, value
from tests.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHAPE = ["N", 3, 16, 16]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A folder with `model.onnx` and `samples.npy`. What a page registers is undone afterwards."""
    g = GraphBuilder()
    hidden = g.op("Relu", [g.conv("x", "conv1", 3, 16)], "relu1")
    hidden = g.op("Relu", [g.conv(hidden, "conv2", 16, 32)], "relu2")
    pooled = g.op("Flatten", [g.op("GlobalAveragePool", [hidden], "pool")], "flat")
    g.op("Gemm", [pooled, g.const("fc_w", g.matrix(32, 10)), g.const("fc_b", g.normal(10))], "y")
    model = g.model([value("x", SHAPE)], [value("y", ["N", 10])])
    # Each picture has a colour of its own. Pooling would make plain noise all alike.
    samples = g.normal(16, 3, 16, 16) / 2 + g.normal(16, 3, 1, 1)
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "model.onnx")
    np.save("samples.npy", samples)
    before = [table.copy() for table in registry._tables]
    yield model, samples
    for table, entries in zip(registry._tables, before, strict=False):
        table.clear()
        table.update(entries)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_samples_run_and_leave_the_model_alone(page, workspace):
    model, samples = workspace
    namespace = {"samples": samples, "__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)
    assert onnx.load("model.onnx") == model


def test_the_readme_command_works(workspace):
    model, samples = workspace
    lines = "".join(blocks(ROOT / "README.md", "sh")).splitlines()
    command = next(line for line in lines if line.startswith("nc-onnx quantize"))
    assert cli.main(shlex.split(command, comments=True)[1:]) == 0
    assert sqnr(model, onnx.load("model.int8.onnx"), [{"x": samples}])[0] > 30


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_fragments_compile(page):
    """These need files or libraries that the tests lack, so they are not run."""
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("nc-onnx "):
            assert cli._parser().parse_args(shlex.split(line, comments=True)[1:]).run
    for block in blocks(page, "py") if page.name != "api.md" else ():  # that one has signatures
        compile(block, str(page), "exec")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_sections_resolve(page):
    links = re.findall(r"\]\(([^):#\s]*)#([^)\s]+)\)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        text = (page.parent / (name or page.name)).read_text(encoding="utf-8").lower()
        titles = re.findall(r"^#+ (.*)", text, re.M)
        assert anchor in {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_the_readme_lists_the_page(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text(encoding="utf-8")
