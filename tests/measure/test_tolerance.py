"""The tolerance: how it is given, and what it does to the verdict and the search."""

import argparse

import numpy as np
import pytest

import nc_onnx
from nc_onnx.cli.judging import tolerance_argument
from nc_onnx.measure.criteria import Criteria
from tests.measure.test_kinds import CASES, ROWS, loss_of
from tests.models.builder import run_all
from tests.models.judged import changed, mlp, noisy


@pytest.mark.parametrize("tolerance", [0, 1, 5, -0.1, float("nan"), "0.05", True, None])
def test_a_tolerance_that_is_no_share_is_refused(tolerance):
    with pytest.raises(nc_onnx.ConfigError, match=r"such as 0\.05 for 5%"):
        Criteria(tolerance=tolerance)


def test_a_recipe_s_tolerance_is_a_share_too():
    with pytest.raises(nc_onnx.ConfigError, match=r"such as 0\.05 for 5%"):
        nc_onnx.JudgeConfig(tolerance=5)


@pytest.mark.parametrize(("text", "share"), [("0.01", 0.01), (" 2 % ", 0.02), (None, None)])
def test_the_flag_takes_a_share_or_a_percentage(text, share):
    assert tolerance_argument(argparse.Namespace(tolerance=text)) == share


def test_the_flag_names_what_it_cannot_read():
    with pytest.raises(nc_onnx.ConfigError, match="not '0,05'"):
        tolerance_argument(argparse.Namespace(tolerance="0,05"))


def test_the_tolerance_is_the_relative_error_of_numbers():
    model = mlp("float[N,1] y", "y = Identity(l)", 1)
    scaled = changed(model, w2=lambda w: 1.02 * w)
    want = np.vstack([y for (y,) in run_all(model, ROWS)])
    error = 0.02 * np.sqrt(np.mean(want**2)) / want.std()
    for share, word in ((1.2, "accurate"), (0.8, "inaccurate")):
        judging = {"tolerance": share * error, "output_kinds": {"y": "numbers"}}
        report = nc_onnx.compare(model, scaled, data=ROWS, **judging)
        assert report.verdict == word and report.checks[0].tolerance == share * error
        assert report.checks[0].findings[0].figures["error"].value == pytest.approx(error, 0.03)


@pytest.mark.parametrize("name", CASES)
def test_a_model_at_the_loss_that_a_search_aims_for_is_not_inaccurate(name):
    model, data = CASES[name]()
    loss = loss_of(model, data)
    for tolerance in (0.02, 0.05):
        limit = Criteria(tolerance=tolerance).max_loss
        others = (noisy(model, size) for size in np.geomspace(0.3, 1e-4, 18))
        other = next(each for each in others if loss(each) <= limit)
        assert nc_onnx.compare(model, other, data=data, tolerance=tolerance).verdict != "inaccurate"


@pytest.mark.parametrize("name", CASES)
def test_a_tighter_tolerance_is_a_stricter_gate(name):
    model, data = CASES[name]()
    other = noisy(model, 0.05)
    words = [nc_onnx.compare(model, other, data=data, tolerance=t).verdict for t in (0.001, 0.6)]
    assert words[0] != "accurate" and words[1] == "accurate"
