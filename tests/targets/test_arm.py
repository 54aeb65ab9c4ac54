"""What can be checked about Arm on any processor. tests/arm runs the results there."""

import numpy as np
import onnxruntime as ort
import pytest

import nc_onnx
from tests.models.builder import op_types, run, sqnr
from tests.models.written import written
from tests.targets.forms import outlier_layer, rtn
from tests.targets.models import decibels, feed_forward


def packed_layers(model):
    return [node for node in model.graph.node if node.op_type == "MatMulNBits"]


@pytest.mark.parametrize("group", [32, 128, -1])
@pytest.mark.parametrize("columns", [96, 200, 512])
def test_symmetric_four_bits_have_zero_points_that_change_no_value(group, columns):
    text = f"(float[4,{columns}] x) => (float[4,24] y) {{ y = MatMul(x, w) }}"
    model, samples = written(text, w=(columns, 24))
    result = nc_onnx.quantize(model, None, rtn(4, weight_group_size=group)).model
    found = run(result, samples[0])[0]
    unoptimised = ort.SessionOptions()
    unoptimised.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(result.SerializeToString(), unoptimised)
    assert decibels(found, session.run(None, samples[0])[0] + 1e-9) > 35

    (layer,) = packed_layers(result)
    block = next(item.i for item in layer.attribute if item.name == "block_size")
    assert len(layer.input) == (4 if block >= 32 else 3)
    del layer.input[3:]
    assert decibels(found, run(result, samples[0])[0] + 1e-9) > 35


def test_those_zero_points_take_no_room_in_the_file():
    result = nc_onnx.quantize(outlier_layer()[0], None, "rtn").model
    stored = [tensor for tensor in result.graph.initializer if "zero_point" in tensor.name]
    assert [len(tensor.raw_data) for tensor in stored] == [1]


def test_the_target_without_dot_products_writes_no_blockwise_kernel():
    model, samples = feed_forward()
    result = nc_onnx.quantize(model, None, rtn(8), target="cpu-armv8")
    assert not op_types(result.model)["MatMulNBits"]
    assert result.report.shrink > 3 and sqnr(model, result.model, samples)[0] > 35


def test_without_dot_products_the_report_calls_blockwise_kernels_float(monkeypatch):
    model, _ = feed_forward()
    for missing, integer_layers in ((["ASIMDDP", "SVE"], 0), (["SVE"], 2)):
        features = {"SIMD Extensions": {"not found": missing}}
        monkeypatch.setattr(np, "show_config", lambda mode, features=features: features)
        assert nc_onnx.quantize(model, None, "rtn").report.integer_layers == integer_layers
