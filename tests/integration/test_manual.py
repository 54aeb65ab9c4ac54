"""The manual's examples that name public models, run on those models."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from tests.manual.pages import run_page
from tests.manual.stand_ins import SENTENCES, write_classifier
from tests.paths import ROOT

ZOO = Path(os.environ.get("ZOO", ROOT / "build/zoo")).absolute()


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a page. `model.onnx` stands for the reader's own model, and so stays a small one."""
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(
        "PATH", os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    )
    Path("examples").symlink_to(ROOT / "examples")
    Path("smollm2").symlink_to(ZOO / "genai-fp32")
    Path("clips").mkdir()
    for number, sentence in enumerate(SENTENCES.splitlines()[:12]):
        subprocess.run(["espeak-ng", "-s150", "-w", f"clips/{number}.wav", sentence], check=True)
    _, samples = write_classifier()
    return lambda page: run_page(ROOT / page, samples, skipped=("pip", "make"))


def test_the_tutorial_finds_the_related_sentence(run):
    found = run("docs/tutorial.md")
    boat, eggs = found["vectors"][1:] @ found["vectors"][0]
    assert boat > eggs + 0.2
    assert found["result"].report.verdict == "accurate"


@pytest.mark.parametrize(
    ("page", "output"),
    [
        ("README.md", "minilm-int8"),
        ("docs/data.md", "asr-int8"),
        ("docs/applications.md", "whisper-int8"),
        ("docs/language-models.md", "smollm2-chat"),
    ],
)
def test_a_page_ends_in_a_quantized_folder(run, page, output):
    run(page)
    largest = max(Path(output).rglob("*.onnx"), key=os.path.getsize)
    weights = map(onnx.numpy_helper.to_array, onnx.load(largest).graph.initializer)
    counts = [(weight.size, weight.itemsize == 1) for weight in weights]
    # The search may keep some layers in float32.
    assert sum(size for size, is_byte in counts if is_byte) > 0.9 * sum(size for size, _ in counts)


def test_an_address_may_name_a_file_and_a_revision(run, capsys):
    run("docs/models.md")
    assert "last_hidden_state" in capsys.readouterr().out
