"""Which kernels onnxruntime's CPU provider gives our models."""

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.graph.loading import load_model
from tests.models import networks
from tests.models.builder import GraphBuilder, op_types, run, sqnr
from tests.models.kernels import optimized_op_types
from tests.models.operator_cases import CASES, IMAGE
from tests.models.processors import without_vnni
from tests.models.written import written

FLOAT_PRODUCTS = {"Conv", "FusedConv", "MatMul", "FusedMatMul", "Gemm", "FusedGemm"}


def kernels(case, algorithm="static_quant", floor=20, **fields):
    model, samples = case
    quantized = nc_onnx.quantize(
        model, config={algorithm: fields}, data=samples, verify=False
    ).model
    onnx.checker.check_model(quantized, full_check=True)
    assert min(sqnr(model, quantized, samples)) > floor
    return quantized, optimized_op_types(load_model(quantized))


def between_convs(op_type, operands=lambda g, source: (), **attributes):
    g = GraphBuilder()
    source = g.conv("x", "a")
    g.conv(g.op(op_type, [source, *operands(g, source)], "middle", **attributes), "y")
    return g.case(IMAGE, {"y": [None] * 4})


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
@pytest.mark.parametrize("network", [networks.resnet, networks.mobilenet, networks.mlp])
def test_every_layer_gets_an_integer_kernel(network, form):
    _, found = kernels(network(), floor=15, quant_format=form)
    assert not FLOAT_PRODUCTS & set(found)
    assert not {"Relu", "Clip"} & set(found)


@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        ("Conv", "QLinearConv"),
        ("MatMul", "MatMulIntegerToFloat"),
        ("MatMul-Add", "QGemm"),
        ("Gemm", "QGemm"),
        ("Gemm-beta", "QGemm"),
        ("Gemm-no-bias", "QGemm"),
    ],
)
def test_single_layers(case, kernel):
    assert kernel in kernels(CASES[case][0]())[1]


@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        (between_convs("Add", lambda g, source: [g.conv(source, "b")]), "QLinearAdd"),
        (between_convs("Mul", lambda g, source: [g.conv(source, "b")]), "QLinearMul"),
        (between_convs("Concat", lambda g, source: [g.conv(source, "b")], axis=2), "QLinearConcat"),
        (between_convs("AveragePool", kernel_shape=[2, 2]), "QLinearAveragePool"),
        (between_convs("GlobalAveragePool"), "QLinearGlobalAveragePool"),
        (between_convs("Sigmoid"), "QLinearSigmoid"),
        (between_convs("LeakyRelu"), "QLinearLeakyRelu"),
        (between_convs("MaxPool", kernel_shape=[2, 2]), "MaxPool"),
        (
            between_convs("Reshape", lambda g, _: [g.const("shape", [2, 4, 9, 4], np.int64)]),
            "Reshape",
        ),
        (between_convs("Resize", lambda g, _: ["", g.const("scales", [1, 1, 2, 2])]), "Resize"),
    ],
)
def test_operators_between_convs_stay_on_integers(case, kernel):
    _, found = kernels(case)
    assert kernel in found
    assert (found["QuantizeLinear"], found["DequantizeLinear"]) == (1, 1)


MOVERS = {
    "Slice": ("b = Slice(a, start, end, axis)", 4, {"start": [2], "end": [6], "axis": [1]}),
    "Split": ("c, d = Split<axis = 1>(a) b = Add(c, d)", 4, {}),
    "GatherElements": ("b = GatherElements(a, at)", 8, {"at": np.zeros((1, 8, 2, 2), np.int64)}),
    "DepthToSpace": ("b = DepthToSpace<blocksize = 2>(a)", 2, {}),
    "SpaceToDepth": ("b = SpaceToDepth<blocksize = 2>(a)", 32, {}),
    "Expand": ("b = Expand(a, shape)", 8, {"shape": [2, 1, 1, 1]}),
    "Tile": ("b = Tile(a, times)", 16, {"times": [1, 2, 1, 2]}),
    "ReduceMax": ("b = ReduceMax<axes = [1]>(a)", 1, {}),
    "ReduceMin": ("b = ReduceMin<axes = [2]>(a)", 8, {}),
}


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
@pytest.mark.parametrize("op_type", MOVERS)
def test_operators_that_move_values_pass_integers_on(op_type, form):
    text, channels, constants = MOVERS[op_type]
    body = f"a = Conv(x, v) {text} y = Conv(b, w)"
    signature = "(float[1,4,6,6] x) => (float[n,4,h,k] y)"
    case = written(f"{signature} {{{body}}}", v=(8, 4, 1, 1), w=(4, channels, 1, 1), **constants)
    _, found = kernels(case, floor=28, quant_format=form)
    assert (found[op_type], found["QLinearConv"]) == (1, 2)
    assert (found["QuantizeLinear"], found["DequantizeLinear"]) == (1, 1)


@pytest.mark.parametrize("op_type", ["Tanh", "Softsign", "Elu"])
def test_an_operator_without_a_kernel_costs_one_round_trip(op_type):
    _, found = kernels(between_convs(op_type))
    assert (found["QLinearConv"], found["QuantizeLinear"]) == (2, 2)


def test_dynamic_quantization_fuses():
    assert "DynamicQuantizeMatMul" in kernels(CASES["MatMul"][0](), "dynamic_quant")[1]


def test_a_dynamic_lstm_with_a_zero_point_per_channel_still_runs():
    quantized, _ = kernels(
        CASES["LSTM"][0](), "dynamic_quant", weight_type="uint8", per_channel=True
    )
    assert any(t.data_type == onnx.TensorProto.UINT8 for t in quantized.graph.initializer)


def test_a_weight_only_conv_is_decoded_once_at_load():
    quantized, found = kernels(CASES["Conv"][0](), "rtn", weight_bits=8)
    assert "Cast" in op_types(quantized)
    assert found == {"Conv": 1}


@pytest.mark.parametrize(
    ("fields", "stored", "floor"),
    [
        ({"activation_type": "uint16"}, "UINT16", 38),
        ({"activation_type": "int16", "weight_type": "int16"}, "INT16", 70),
        ({"weight_type": "int4"}, "INT4", 14),
        ({"weight_type": "uint4", "activation_type": "uint16"}, "UINT4", 14),
    ],
)
@pytest.mark.parametrize("case", ["Relu", "Gemm", "MatMul-Add"])
def test_16_bit_activations_and_4_bit_weights(case, fields, stored, floor):
    quantized, found = kernels(CASES[case][0](11), floor=floor, **fields)
    assert getattr(onnx.TensorProto, stored) in {t.data_type for t in quantized.graph.initializer}
    assert "QLinearConv" not in found


def test_default_weights_cannot_saturate_a_pair_sum(monkeypatch):
    without_vnni(monkeypatch)
    g = GraphBuilder()
    g.op("MatMul", ["x", g.const("w", np.ones((64, 8)))], "y")
    model, feed = g.case([4, 64], {"y": [4, 8]})[0], {"x": np.ones((4, 64), np.float32)}
    default, full_range = (
        nc_onnx.quantize(model, None, {"static_quant": fields}, data=[feed], verify=False).model
        for fields in ({}, {"reduce_range": False})
    )
    np.testing.assert_allclose(run(default, feed)[0], 64, rtol=0.01)
    np.testing.assert_allclose(run(full_range, feed)[0], 32.4, rtol=0.01)
