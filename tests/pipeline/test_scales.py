"""Activations' scales, given and exported by tensor name."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nc_onnx
from nc_onnx import testing
from tests.compat.scripts import input_grid


def static(scales, target="cpu", **fields):
    model, samples = testing.mlp(2)
    config = nc_onnx.StaticQuantConfig(tensor_scales=scales, **fields)
    return nc_onnx.quantize(model, config=config, data=samples, target=target, verify=False)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.floats(2.0**-16, 8, width=32), st.integers(0, 255), st.sampled_from(["int8", "uint8"]))
def test_a_given_scale_and_zero_point_are_written_exactly(scale, level, dtype):
    zero_point = level - 128 * (dtype == "int8")
    result = static({"x": {"scale": scale, "zero_point": zero_point, "type": dtype}})
    found = input_grid(result.model)
    assert (*found, found[1].dtype) == (scale, zero_point, np.dtype(dtype))


def test_a_bare_number_is_a_scale_with_the_zero_point_0():
    assert input_grid(static({"x": 0.03125}, "npu").model) == (0.03125, 0)


@pytest.mark.parametrize(
    ("scales", "target", "message"),
    [
        ({"hiden": 0.1}, "cpu", "Did you mean 'hidden'"),
        ({"x": 0.0}, "cpu", r"\['x'\]: the scale must be a positive"),
        ({"x": {"scale": 1, "zeropoint": 0}}, "cpu", "Did you mean 'zero_point'"),
        ({"x": {"scale": 1, "zero_point": 300}}, "cpu", "does not fit uint8"),
        ({"x": {"scale": 1, "zero_point": 3}}, "tensorrt", "contradicts the target"),
        ({"x": 0.03}, "npu", "nearest are the scale 0.03125"),
        ({"first": 0.1, "hidden": 0.2}, "cpu", r"\['first', 'hidden'\] share one scale"),
        ([0.1], "cpu", "expected a mapping"),
    ],
)
def test_scales_that_cannot_be_used_are_refused(scales, target, message):
    with pytest.raises(nc_onnx.ConfigError, match=message):
        static(scales, target)
