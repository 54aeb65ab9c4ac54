"""Normalising folds zero Pads, and writes gates as runtimes fuse them."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nc_onnx.graph.loading import load_model
from nc_onnx.graph.normalize import normalize
from tests.models.builder import run
from tests.models.written import written

NUMBERS = {"zero": 0.0, "half": 0.5, "one": 1.0, "three": 3.0, "six": 6.0, "sixth": 1 / 6}
CLIPPED = "s = Add(x, three) c = Clip(s, zero, six)"


def normalized(body, size="2,7,8", outputs="float[n,c,h,k] y", opset=18, **constants):
    """The operators that are left, once the results are seen to be the same."""
    text = f"(float[1,{size}] x) => ({outputs}) {{{body}}}"
    original, samples = written(text, opset, **NUMBERS, **constants)
    normalize(model := load_model(original))
    onnx.checker.check_model(result := ir.to_proto(model), full_check=True)
    feed = {"x": 3 * samples[0]["x"]}
    for want, got in zip(run(original, feed), run(result, feed), strict=True):
        np.testing.assert_allclose(got, want, rtol=2e-6, atol=4e-6)
    return [node.op_type for node in model.graph]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    amounts=st.lists(st.integers(0, 3), min_size=4, max_size=4),
    own=st.sampled_from(
        [
            "pads = [1, 0, 0, 2]",
            *(f'auto_pad = "{r}"' for r in ("VALID", "SAME_UPPER", "SAME_LOWER")),
        ]
    ),
    stride=st.integers(1, 3),
)
def test_a_zero_pad_joins_the_padding_of_its_conv(amounts, own, stride):
    body = f"p = Pad(x, pads) y = Conv<{own}, strides = [{stride}, {stride}]>(p, w)"
    pads = [0, 0, *amounts[:2], 0, 0, *amounts[2:]]
    assert normalized(body, pads=pads, w=(3, 2, 3, 4)) == ["Conv"]


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ('p = Pad(x, two, "", axis) y = Conv(p, w)', "Conv"),
        ("all = Concat<axis = 0>(four, four) p = Pad(x, all, zero) y = Conv(p, w)", "Conv"),
        ("q = Pad(x, pads) p = Pad(q, pads) y = Conv(p, w)", "Conv"),
        ("p = Pad(x, pads) a = Conv(p, w) b = Conv(p, w) y = Add(a, b)", "Conv Conv Add"),
        ("p = Pad(x, pads) a = Conv(p, w) y = Add(a, p)", "Pad Conv Add"),
        ("p = Pad(x, pads, one) y = Conv(p, w)", "Pad Conv"),
        ('p = Pad<mode = "reflect">(x, pads) y = Conv(p, w)', "Pad Conv"),
        ("p = Pad(x, crop) y = Conv(p, w)", "Pad Conv"),
        ("p = Pad(x, channel) y = Conv(p, wide)", "Pad Conv"),
        ('p = Pad(x, pads) y = Conv<auto_pad = "SAME_UPPER">(p, big)', "Conv"),
        ('p = Pad(x, pads) y = Conv<auto_pad = "SAME_UPPER", strides = [2,2]>(p, big)', "Pad Conv"),
    ],
)
def test_only_a_pad_that_is_the_convs_own_is_folded(body, left):
    pads = {"two": [1, 2], "four": [0, 0, 1, 2], "pads": [0, 0, 1, 1] * 2, "axis": [-1]}
    pads |= {"crop": [0, 0, -1, 1] * 2, "channel": [0, 1, 0, 0] * 2}
    weights = {"w": (2, 2, 1, 1), "wide": (2, 4, 1, 1), "big": (2, 2, 3, 3)}
    assert normalized(body, "2,rows,columns", **pads, **weights) == left.split()


@pytest.mark.parametrize("opset", [12, 18])
@pytest.mark.parametrize(
    ("body", "left"),
    [
        (f"{CLIPPED} m = Mul(x, c) y = Div(m, six)", "HardSigmoid Mul"),
        (f"{CLIPPED} m = Mul(c, x) y = Mul(sixth, m)", "HardSigmoid Mul"),
        (f"{CLIPPED} g = Div(c, six) y = Mul(x, g)", "HardSigmoid Mul"),
        (f"{CLIPPED} d = Div(x, six) y = Mul(d, c)", "HardSigmoid Mul"),
        (
            "d = Div(x, six) s = Add(half, d) c = Clip(s, zero, one) y = Mul(x, c)",
            "HardSigmoid Mul",
        ),
        (f"{CLIPPED} y = Div(c, six)", "HardSigmoid"),
        (f"{CLIPPED} m = Mul(x, c) y = Mul(m, typed)", "HardSigmoid Mul Mul"),
        (f"{CLIPPED} m = Mul(x, c) d = Div(m, six) y = Mul(d, half)", "HardSigmoid Mul Mul"),
        (f"{CLIPPED} m = Mul(c, x) d = Mul(m, half) y = Div(d, three)", "HardSigmoid Mul"),
        (f"{CLIPPED} y = Mul(x, c)", "Add Clip Mul"),
        (f"{CLIPPED} y = Div(six, c) ", "Add Clip Div"),
        (f"{CLIPPED} g = Div(c, six) y = Add(g, c)", "Add Clip Div Add"),
        ("y = Clip(x, zero, one)", "Clip"),
        ("m = Mul(one, x) g = Sigmoid(m) y = Mul(x, g)", "Sigmoid Mul"),
        ("y = Mul(one, x)", "Identity"),
    ],
)
def test_hard_swish_in_any_spelling(body, left, opset):
    assert normalized(body, opset=opset, typed=0.16667) == left.split()


def test_a_factor_of_one_that_adds_axes_stays():
    ones = np.ones([1] * 4, np.float32)
    assert normalized("y = Mul(x, ones)", "5", ones=ones) == ["Mul"]


def test_a_tensor_inside_a_gate_that_is_an_output_keeps_its_values():
    body, outputs = f"{CLIPPED} y = Div(c, six)", "float[1,5] y, float[1,5] s"
    assert normalized(body, "5", outputs) == ["Add", "HardSigmoid"]


@pytest.mark.parametrize(("axes", "left"), [([3, -2], "GlobalAveragePool"), ([3], "ReduceMean")])
def test_the_mean_of_a_squeeze_is_a_pool(axes, left):
    body = "p = ReduceMean(x, axes) y = Conv(p, w)"
    assert normalized(body, axes=axes, w=(2, 2, 1, 1)) == [left, "Conv"]
