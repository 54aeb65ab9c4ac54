"""Activations' scales, given and exported by tensor name."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nc_onnx
from nc_onnx import testing
from tests.compat.scripts import input_grid
from tests.models import networks
from tests.paths import ROOT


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


@pytest.mark.parametrize("network", [networks.resnet, networks.mobilenet, networks.encoder])
@pytest.mark.parametrize(
    ("target", "fields"),
    [
        ("cpu", {}),
        ("cpu", {"quant_format": "qoperator"}),
        ("cpu", {"activation_type": "int8", "add_qdq_pair_to_weight": True}),
        ("tensorrt", {}),
        ("npu", {}),
        ("openvino", {}),
    ],
)
def test_exported_scales_make_the_same_model_without_data(network, target, fields, tmp_path):
    (model, samples), path = network(), tmp_path / "scales.json"
    options = {"target": target, "verify": False}
    first = nc_onnx.quantize(model, config={"static_quant": fields}, data=samples, **options)
    first.save_scales(path)
    options["data"] = samples if target == "npu" else None  # to see which nodes must stay float
    again = nc_onnx.quantize(
        model, config={"static_quant": {**fields, "tensor_scales": path}}, **options
    )
    assert again.model == first.model
    assert again.report.recipe["static_quant"]["tensor_scales"] == first.scales


def test_a_file_of_version_1_is_read():
    path = ROOT / "tests/fixtures/scales_v1.json"
    result = nc_onnx.quantize(testing.mlp()[0], config={"static_quant": {"tensor_scales": path}})
    assert json.loads(path.read_text())["tensors"].items() <= result.scales.items()
    with pytest.raises(nc_onnx.ConfigError, match=r"report_v2\.json: This is not a file of scales"):
        static(path.with_name("report_v2.json"))


def test_tuned_and_pickled_results_have_scales_too():
    model, samples = testing.mlp()
    tuned = nc_onnx.tune(model, config="static_quant", data=samples, tolerable_loss=0.1)
    result = pickle.loads(pickle.dumps(tuned))
    assert (result.scales["x"]["scale"], result.scales["x"]["zero_point"]) == input_grid(
        result.model
    )
    assert nc_onnx.quantize(model, config="rtn").scales == {}
