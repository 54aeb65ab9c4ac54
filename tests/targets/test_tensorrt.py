"""The target `tensorrt`, against the rules in TensorRT's "Quantization Schemes"."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

import nc_onnx
from nc_onnx.numerics.grid import Grid
from nc_onnx.ops.conformance import violations
from nc_onnx.ops.targets import TARGETS
from tests.models import networks
from tests.models.builder import GraphBuilder, run, sqnr, value, worst_sqnr_db
from tests.models.pairs import Pairs
from tests.targets.models import branches, decibels, feed_forward

FLOAT8 = {"weight_type": "float8", "activation_type": "float8"}
HALF = onnx.TensorProto.FLOAT16


def quantized(case, config):
    return nc_onnx.quantize(case[0], None, config, data=case[1], target="tensorrt")


def blocks(model):
    return {a.i for node in model.graph.node for a in node.attribute if a.name == "block_size"}


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        ("rtn", {64}),
        ("gptq", {64}),
        ({"rtn": {"weight_group_size": 128}}, {128}),
        ({"rtn": {"weight_bits": 8}}, set()),
    ],
)
def test_block_sizes(config, sizes):
    model, samples = case = feed_forward()
    result = quantized(case, config).model
    assert blocks(result) == sizes and sqnr(model, result, samples)[0] > 18


@pytest.mark.parametrize("fields", [{}, {"weight_bits": 8}])
def test_other_block_sizes_are_refused(fields):
    config = {"rtn": {"weight_group_size": 16, **fields}}
    with pytest.raises(nc_onnx.ConfigError, match="weight_group_size=16 contradicts"):
        quantized(feed_forward(), config)
    foreign = nc_onnx.quantize(feed_forward()[0], None, config, target="onnx").model
    assert "in blocks of 16" in next(violations(ir.from_proto(foreign), TARGETS["tensorrt"]))


def test_weights_that_blocks_do_not_divide_get_8_bits():
    assert {x.form for x in quantized(branches(), "rtn").report.layers} == {"weight_only int8"}


def single_precision(model):
    onnx.checker.check_model(model, full_check=True)
    values = onnx.shape_inference.infer_shapes(model).graph.value_info
    return {v.name for v in values if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}


@pytest.mark.parametrize("config", [None, "rtn", {"static_quant": FLOAT8}])
def test_float16_stays_float16(config):
    result = quantized(feed_forward(np.float16), config)
    assert not single_precision(result.model) and not Pairs(result.model).of("Cast")
    assert worst_sqnr_db(result.report) > 18


def test_what_a_float16_model_computes_in_float32_stays_so():
    g = GraphBuilder()
    loud = g.op("MatMul", ["x", g.const("w", 300 * g.matrix(64, 64), np.float16)], "loud")
    wide = g.op("Cast", [loud], "wide", to=onnx.TensorProto.FLOAT)
    root = g.op("Sqrt", [g.op("Mul", [wide, wide], "square")], "root")
    g.op("Neg", [g.op("Cast", [root], "narrow", to=HALF)], "y")
    model = g.model([value("x", [4, 64], HALF)], [value("y", [4, 64], HALF)])
    samples = [{"x": np.float16(sample["x"])} for sample in g.samples([4, 64])]
    result = quantized((model, samples), "static_quant").model
    assert "square" in single_precision(result) and len(Pairs(result).of("Cast")) == 2
    assert sqnr(model, result, samples)[0] > 30


@pytest.mark.parametrize("build", [feed_forward, networks.resnet])
def test_float8_is_standard_pairs(build):
    model, samples = case = build()
    result = quantized(case, {"static_quant": FLOAT8})
    onnx.checker.check_model(result.model, full_check=True)
    zeros = Pairs(result.model).parameters(2)
    assert all(z.dtype == ml_dtypes.float8_e4m3fn and not np.float32(z).any() for z in zeros)
    got = ReferenceEvaluator(result.model).run(None, samples[0])[0]
    measured = decibels(run(model, samples[0])[0], got)
    assert measured > 20 and abs(worst_sqnr_db(result.report) - measured) < 3


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.floats(0.02, 1000))
def test_float8_keeps_three_bits_of_mantissa_and_saturates(number):
    level = Grid(nc_onnx.QuantType.QFloat8, True).round(np.float32([number]), 1, 0).item()
    assert level == pytest.approx(min(number, 448), rel=1 / 16)


@pytest.mark.parametrize(
    ("config", "target"),
    [
        ({"static_quant": {"weight_type": "float8"}}, "tensorrt"),
        ({"static_quant": {**FLOAT8, "reduce_range": True}}, "tensorrt"),
        ({"static_quant": FLOAT8}, "cpu"),
        ({"static_quant": FLOAT8, "gptq": {}}, "tensorrt"),
        ({"dynamic_quant": {"weight_type": "float8"}}, "cpu"),
    ],
)
def test_float8_where_it_cannot_work(config, target):
    model, samples = feed_forward()
    with pytest.raises(nc_onnx.ConfigError, match="float8"):
        nc_onnx.quantize(model, None, config, data=samples, target=target)
