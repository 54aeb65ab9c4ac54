"""A float model that amplifies its own rounding is neither condemned nor chased."""

import numpy as np
import pytest

import nc_onnx
from tests.models.applications import build, normal, weight

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")
DATA = [normal(seed, 16, 64) for seed in range(10, 20)]


def model(gain=1e9, head=1.0, second=1.0):
    """A fifth of `y` is a phase, which a high `gain` makes depend on the last bit of a product."""
    text = """g (float[b, 64] x) => (float[b, 64] y, float[b, 64] z) {
        pitch = MatMul(x, A) turns = Mul(pitch, GAIN) phase = Sin(turns) part = Mul(phase, SHARE)
        plain = MatMul(x, B) y = Add(plain, part) z = MatMul(x, C) }"""
    weights = {"A": weight(0), "B": head * weight(1), "C": second * weight(2)}
    return build(text, GAIN=np.float32(gain), SHARE=np.float32(0.2), **weights)


KINDS = {"y": "numbers", "z": "numbers"}


def test_the_default_gives_a_small_model_and_says_why_it_cannot_be_verified():
    report = nc_onnx.quantize(model(), data=DATA, output_kinds=KINDS).report
    assert report.verdict == "unverified" and "the float model is unstable" in report.reason
    assert not report.raised_layers and report.shrink > 2.5


@pytest.mark.parametrize(
    ("gain", "changes"),
    [(1e9, {"head": -1.0}), (1e9, {"second": 1.2}), (1.0, {"head": 1.2})],
    ids=["far beyond the instability", "in a stable output", "in a stable model"],
)
def test_an_error_that_no_instability_explains_is_inaccurate(gain, changes):
    report = nc_onnx.compare(model(gain), model(gain, **changes), data=DATA, output_kinds=KINDS)
    assert report.verdict == "inaccurate"


def test_a_steep_but_stable_model_gets_the_precision_that_it_needs():
    report = nc_onnx.quantize(model(gain=300), data=DATA, output_kinds=KINDS).report
    assert report.verdict == "accurate" and report.raised_layers
