"""The benchmark's generated models can be measured."""

import sys

import pytest

from benchmarks import plan, steps


@pytest.mark.skipif(sys.platform != "linux", reason="The peak memory is read from /proc.")
@pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")
@pytest.mark.parametrize("case", plan.SCALING)
def test_each_case_gives_its_figures(case):
    figures = steps.perform(None, "scaling", case, "16")
    assert figures["seconds"] > 0 and figures["peak_mb"] > 0
