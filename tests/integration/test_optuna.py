"""The Optuna example finds a front, and saves a model from it."""

import runpy
import sys

import onnx

from tests.models.builder import sqnr
from tests.paths import ROOT


def test_the_example_trades_size_against_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["optuna_search.py", str(output := tmp_path / "out.onnx")])
    names = runpy.run_path(str(ROOT / "examples/optuna_search.py"), run_name="__main__")
    losses, sizes = zip(*(trial.values for trial in names["front"]), strict=True)
    assert len(set(sizes)) >= 3
    assert list(losses) == sorted(losses, reverse=True)
    assert output.stat().st_size == names["smallest"].values[1] < sizes[-1]
    assert sqnr(names["model"], onnx.load(output), names["samples"][16:])[0] > 16
