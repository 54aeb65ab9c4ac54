"""Recorded calls as samples."""

import numpy as np
import onnx_ir as ir
import pytest

import nc_onnx
from nc_onnx.data import load_samples
from nc_onnx.errors import DataError
from tests.models import applications


def with_default_gain():
    text = """g (float[b, 64] x, float[1] gain) => (float[b, 64] y) {
        loud = Mul(x, gain) y = MatMul(loud, W) }"""
    return applications.build(text, W=applications.weight(0), gain=np.ones(1, np.float32))


@pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")
@pytest.mark.parametrize("is_recorded", [False, True])
def test_calibration_uses_the_value_given_for_an_input_with_a_default(tmp_path, is_recorded):
    feeds = [{"x": x, "gain": np.float32([6])} for x in applications.normal(1, 20, 1, 64)]
    with nc_onnx.record(tmp_path / "calls"):
        session = applications.session(with_default_gain())
        want = [session.run(None, feed)[0] for feed in feeds]
    data = tmp_path / "calls" if is_recorded else feeds
    result = nc_onnx.quantize(with_default_gain(), None, "static_quant", data=data)
    quantized = applications.session(result.model)
    got = [quantized.run(None, feed)[0] for feed in feeds]
    assert np.linalg.norm(np.subtract(got, want)) < 0.05 * np.linalg.norm(want)


def test_an_input_with_a_default_may_be_left_out_and_takes_no_label():
    samples = load_samples([(np.ones(64), np.ones(1))], ir.from_proto(with_default_gain()))
    assert list(samples[0]) == ["x"] and samples.labels is not None


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_recorded_inputs_are_checked_like_any_others(tmp_path, value, message):
    inputs = applications.normal(0, 5, 1, 64)
    inputs[3, 0, 7] = value
    with nc_onnx.record(tmp_path / "calls"):
        session = applications.session(applications.linear())
        for x in inputs:
            session.run(None, {"x": x})
    with pytest.raises(DataError, match=f"call 4.*'x' contains {message}"):
        load_samples(tmp_path / "calls", ir.from_proto(applications.linear()))
