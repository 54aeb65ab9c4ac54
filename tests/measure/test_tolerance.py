"""The tolerance: how it is given, and what it does to the verdict and the search."""

import argparse

import pytest

import nc_onnx
from nc_onnx.cli.judging import tolerance_argument
from nc_onnx.measure.criteria import Criteria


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
