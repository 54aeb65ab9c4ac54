"""An input with a default value stays an input. A weight that is listed as an input does not."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest

import nc_onnx
from tests.models import applications, networks
from tests.models.builder import op_types, sqnr, value
from tests.models.written import written


def listing(model, names):
    """A copy of the model, in which these initializers are inputs too."""
    model = copy.deepcopy(model)
    for tensor in model.graph.initializer:
        if tensor.name in names:
            model.graph.input.append(value(tensor.name, tensor.dims, tensor.data_type))
    return model


def with_default(text, name, other, **constants):
    """A model whose input `name` has a default, its samples, and a feed of another value."""
    model, samples = written(text, **constants)
    dtype = onnx.numpy_helper.to_array(model.graph.initializer[list(constants).index(name)]).dtype
    return listing(model, [name]), samples, {name: np.asarray(other, dtype)}


def feedable(model):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return [item.name for item in session.get_overridable_initializers()]


ENDS = "(float[N,64] x) => (float[N,64] y)"
IMAGES = "(float[1,8,6,6] x) => (float[1,8,6,6] y)"
OTHER = np.random.default_rng(1).normal(0, 0.125, (64, 64))
CASES = {
    "gain": with_default(
        f"{ENDS} {{ a = Mul(x, gain) y = MatMul(a, w) }}", "gain", [0.5], gain=[1.0], w=(64, 64)
    ),
    "temperature": with_default(
        f"{ENDS} {{ a = MatMul(x, w) y = Div(a, heat) }}", "heat", 3.0, heat=1.0, w=(64, 64)
    ),
    "bias": with_default(f"{ENDS} {{ y = Gemm(x, w, b) }}", "b", OTHER[0] * 4, b=(64,), w=(64, 64)),
    "conv_bias": with_default(
        f"{IMAGES} {{ a = Conv(x, w, b) r = Relu(a) y = Conv(r, v) }}",
        "b",
        np.full(8, -0.4),
        b=np.zeros(8, np.float32),
        w=(8, 8, 1, 1),
        v=(8, 8, 1, 1),
    ),
    "bound": with_default(
        f"{IMAGES} {{ a = Conv(x, w) r = Clip(a, low) y = Conv(r, v) }}",
        "low",
        0.5,
        low=0.0,
        w=(8, 8, 1, 1),
        v=(8, 8, 1, 1),
    ),
    "adapter": with_default(
        f"{ENDS} {{ a = MatMul(x, w) b = MatMul(x, extra) y = Add(a, b) }}",
        "extra",
        OTHER,
        extra=np.zeros((64, 64), np.float32),
        w=(64, 64),
    ),
    "twin_of_a_weight": with_default(
        f"{ENDS} {{ a = MatMul(x, w) t = Transpose(extra) b = MatMul(x, t) y = Add(a, b) }}",
        "extra",
        -OTHER,
        extra=np.float32(OTHER),
        w=np.float32(OTHER),
    ),
    "count": with_default(
        "(float[N,64] x) => (float[N,K] y) { a = MatMul(x, w) y, at = TopK(a, k) }",
        "k",
        [9],
        k=[3],
        w=(64, 64),
    ),
    "switch": with_default(
        f"""{ENDS} {{ a = MatMul(x, w) y = If(flag) <
            then_branch = yes () => (float[N,64] p) {{ p = Neg(a) }},
            else_branch = no () => (float[N,64] q) {{ q = Abs(a) }}> }}""",
        "flag",
        False,
        flag=True,
        w=(64, 64),
    ),
    "float16": with_default(
        "(float16[N,64] x) => (float16[N,64] y) { a = Mul(x, gain) y = MatMul(a, w) }",
        "gain",
        [0.5],
        gain=[1.0],
        w=(64, 64),
        dtype=np.float16,
    ),
}
CONFIGS = {
    "default": None,
    "static": {"smooth_quant": {}, "static_quant": {}, "bias_correction": {}},
    "gptq": {"gptq": {"weight_bits": 8}},
    "half": "half_precision",
}


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("case", CASES)
def test_feeding_it_takes_effect_and_leaving_it_out_gives_the_default(case, config):
    model, samples, other = CASES[case]
    result = nc_onnx.quantize(model, None, CONFIGS[config], data=samples).model
    assert feedable(result) == list(other)
    assert sqnr(model, result, samples)[0] > 25
    assert sqnr(model, result, [{**sample, **other} for sample in samples])[0] > 20


def test_its_type_stays_when_the_inputs_become_integers():
    model, samples, _ = CASES["gain"]
    result = nc_onnx.quantize(model, None, "static_quant", data=samples, integer_io="inputs")
    assert list(result.report.integer_io) == ["x"] and feedable(result.model) == ["gain"]


def test_a_first_state_stays_when_the_weights_are_constant_nodes():
    model, samples = written(f"{ENDS} {{ a = Add(x, state) y = MatMul(a, w) }}", state=(1, 64))
    weight = onnx.numpy_helper.from_array(np.float32(OTHER))
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=weight))
    result = nc_onnx.quantize(listing(model, ["state"]), data=samples)
    assert feedable(result.model) == ["state"] and result.report.shrink > 2


@pytest.mark.parametrize("ir_version", [3, 8])
@pytest.mark.parametrize("network", [networks.resnet, networks.encoder])
def test_an_export_that_lists_its_weights_is_quantized_like_any_other(network, ir_version):
    model, samples = network()
    listed = listing(model, [tensor.name for tensor in model.graph.initializer])
    listed.ir_version = ir_version
    wanted, found = (nc_onnx.quantize(x, data=samples, verify=False).model for x in (model, listed))
    assert found.graph.input == wanted.graph.input and op_types(found) == op_types(wanted)
    assert sqnr(wanted, found, samples)[0] == np.inf


def test_such_an_export_is_known_after_a_tool_added_a_constant_and_a_free_input():
    text = f"{ENDS} {{ a = Add(x, shift) b = Gemm(a, w, bias) y = Reshape(b, shape) }}"
    model, samples = written(text, shift=(1, 64), w=(64, 64), bias=(64,), shape=[-1, 64])
    model = listing(model, ["w", "bias"])
    model.graph.input.append(value("shift", ["rows", 64]))
    result = nc_onnx.quantize(model, data=samples)
    assert feedable(result.model) == ["shift"] and result.report.shrink > 2


def test_such_an_export_is_known_after_an_optimiser_replaced_one_weight():
    text = f"{ENDS} {{ a = MatMul(x, u) b = MatMul(a, v) y = MatMul(b, fused) }}"
    model, samples = written(text, u=(64, 64), v=(64, 64), fused=(64, 64))
    result = nc_onnx.quantize(listing(model, ["u", "v"]), data=samples)
    assert not feedable(result.model) and result.report.shrink > 2.5


def recorded(folder, model, feeds):
    with nc_onnx.record(folder):
        session = onnxruntime.InferenceSession(model.SerializeToString())
        for feed in feeds:
            session.run(None, feed)
    return folder


@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize("config", ["static_quant", {"gptq": {}, "static_quant": {}}], ids=str)
def test_calibration_sees_the_values_that_some_samples_feed(tmp_path, config, is_recorded):
    model, samples, _ = CASES["gain"]
    loud = [{**sample, "gain": np.float32([6])} for sample in samples]
    data = recorded(tmp_path, model, samples + loud) if is_recorded else samples + loud
    result = nc_onnx.quantize(model, None, config, data=data)
    assert sqnr(model, result.model, loud)[0] > 25


@pytest.mark.parametrize("is_recorded", [False, True])
def test_feeding_a_listed_weight_is_refused_with_a_remedy_that_works(tmp_path, is_recorded):
    model, samples, other = CASES["gain"]
    export = listing(model, ["w"])
    feeds = [{**sample, **other} for sample in samples]
    data = recorded(tmp_path, export, feeds) if is_recorded else feeds
    with pytest.raises(nc_onnx.DataError, match="To keep 'gain' an input, remove the others"):
        nc_onnx.quantize(export, data=data)
    del export.graph.input[-1]
    assert feedable(nc_onnx.quantize(export, data=feeds).model) == ["gain"]


def test_large_first_states_are_not_taken_for_listed_weights():
    text = """g (float[1, 96, 64] x, float[1, 96, 64] h, float[1, 96, 64] c)
        => (float[1, 96, 64] y) { s = Add(x, h)  p = MatMul(s, W)  y = Add(p, c) }"""
    zeros = np.zeros((1, 96, 64), np.float32)
    model = applications.build(text, h=zeros, c=zeros, W=applications.weight(0))
    result = nc_onnx.quantize(model, None, "dynamic_quant", data=applications.normal(0, 8, 96, 64))
    assert [value.name for value in result.model.graph.input] == ["x", "h", "c"]
    assert "No sample sets the input 'h'" in result.report.unchecked[0]


@pytest.mark.parametrize("config", CONFIGS)
def test_it_stays_an_input_even_if_nothing_reads_it(config):
    model = applications.linear()
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1, np.float32), "spare"))
    samples = applications.normal(0, 16, 64)
    result = nc_onnx.quantize(listing(model, ["spare"]), None, CONFIGS[config], data=samples)
    assert feedable(result.model) == ["spare"]
