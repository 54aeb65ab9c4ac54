"""Models that take and give integers, and fixed axes."""

import numpy as np
import onnx
import pytest

import nc_onnx
from tests.models import networks
from tests.models.builder import op_types, run, worst_sqnr_db
from tests.targets.models import branches, decibels, feed_forward


def through_integers(result, sample):
    """What a pipeline computes from the report's scales alone."""
    grids, levels = result.report.integer_io, sample["x"]
    if how := grids.get("x"):
        limits, levels = np.iinfo(how["type"]), np.rint(levels / how["scale"]) + how["zero_point"]
        levels = levels.clip(limits.min, limits.max).astype(how["type"])
    output = run(result.model, {"x": levels}, fused=result.report.target == "cpu")[0]
    if how := grids.get("y"):
        assert output.dtype == how["type"]
        return (np.float32(output) - how["zero_point"]) * how["scale"]
    return output


@pytest.mark.parametrize(
    ("build", "config", "target"),
    [
        (branches, "static_quant", "npu"),
        (branches, "static_quant", "qnn"),
        (branches, "static_quant", "cpu"),
        (feed_forward, "static_quant", "tensorrt"),
        (feed_forward, "dynamic_quant", "cpu"),
    ],
)
def test_the_reports_scales_read_the_integers(build, config, target):
    model, samples = build()
    result = nc_onnx.quantize(model, None, config, data=samples, target=target, integer_io=True)
    onnx.checker.check_model(result.model, full_check=True)
    assert list(result.report.integer_io) == ["x", "y"] and "zero point" in str(result.report)
    want = [run(model, sample)[0] for sample in samples[:8]]
    measured = decibels(want, [through_integers(result, sample) for sample in samples[:8]])
    assert measured > 25 and abs(measured - worst_sqnr_db(result.report)) < 2
    assert result.report.layer_errors


@pytest.mark.parametrize(("side", "name"), [("inputs", "x"), ("outputs", "y")])
def test_one_side_only_and_no_pair_is_added_to_those_there(side, name):
    model, samples = branches()
    floats, result = (
        nc_onnx.quantize(model, None, "static_quant", data=samples, target="npu", integer_io=wanted)
        for wanted in (False, side)
    )
    assert list(result.report.integer_io) == [name]
    assert op_types(result.model).total() == op_types(floats.model).total() - 1
    assert np.array_equal(through_integers(result, samples[0]), run(floats.model, samples[0])[0])


def test_refusals():
    with pytest.raises(nc_onnx.DataError, match="needs samples for the range of 'x'"):
        nc_onnx.quantize(feed_forward()[0], integer_io=True)
    with pytest.raises(nc_onnx.ConfigError, match="no float tensor"):
        nc_onnx.quantize(networks.decoder()[0], integer_io="inputs")
    with pytest.raises(nc_onnx.ConfigError, match="integer_io is True"):
        nc_onnx.quantize(feed_forward()[0], integer_io="yes")


def test_axes_are_set_on_request():
    model, samples = branches(batch="n")
    result = nc_onnx.quantize(model, None, "static_quant", data=samples, axes={"n": 2})
    assert result.model.graph.output[0].type.tensor_type.shape.dim[0].dim_value == 2
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "n"
    assert worst_sqnr_db(result.report) > 25
    for axes, problem in (({"m": 1}, "no free axis"), ({"n": "2"}, "whole number"), (3, "maps")):
        with pytest.raises(nc_onnx.ConfigError, match=problem):
            nc_onnx.quantize(model, axes=axes)
