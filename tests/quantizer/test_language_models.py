import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nc_onnx
from nc_onnx import RTNConfig
from nc_onnx.graph.loading import load_model
from nc_onnx.graph.normalize import storable_as_float16
from tests.models import networks
from tests.models.builder import GraphBuilder, op_types, sqnr
from tests.models.kernels import optimized_op_types
from tests.models.shipped import built_decoder, divergence, token_ids

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")


def floats_in(model, dtype):
    return sum(np.prod(t.dims) for t in model.graph.initializer if t.data_type == dtype)


@pytest.mark.parametrize(("bits", "limit"), [(2, 6), (4, 1.2), (8, 0.007)])
def test_a_table_behind_a_transpose_is_stored_once_at_any_width(bits, limit):
    source = built_decoder()
    model = nc_onnx.quantize(source, config=RTNConfig(weight_bits=bits, tied_bits=bits)).model
    large = [t for t in model.graph.initializer if np.prod(t.dims) >= 1024 * 64 * bits // 8]
    (head,) = (node for node in model.graph.node if "logits" in node.output)
    assert len(large) == 1 and onnx.helper.get_node_attr_value(head, "bits") == bits
    assert divergence(source, model, token_ids()) < limit


@pytest.mark.parametrize("magnitude", [1e-9, 1, 1e9])
def test_scales_are_stored_in_16_bits_and_widened_once(magnitude):
    g = GraphBuilder()
    g.op("MatMul", ["x", g.const("w", g.matrix(256, 64) * magnitude)], "y")
    source, samples = g.case([4, 256], {"y": [4, 64]})
    model = nc_onnx.quantize(source, config=RTNConfig(weight_bits=8)).model
    assert floats_in(model, onnx.TensorProto.FLOAT16) == 512
    assert floats_in(model, onnx.TensorProto.FLOAT) <= 1
    assert optimized_op_types(load_model(model)) == {"MatMulNBits": 1}
    assert sqnr(source, model, samples)[0] > 41


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(-40, 30), st.integers(0, 60))
def test_no_usual_scale_loses_more_than_float16_must(exponent, spread):
    scales = np.exp2(exponent - np.linspace(0, spread, 300), dtype=np.float32)
    error = np.abs(storable_as_float16(scales) / scales - 1)
    assert error[:269].max() <= 2.0**-11


def test_attention_keeps_a_float16_cache_and_the_rest_is_widened():
    source = built_decoder(np.float16)
    model = nc_onnx.quantize(source, config=RTNConfig(weight_bits=8)).model
    attention = [node for node in model.graph.node if node.op_type == "GroupQueryAttention"]
    for number, node in enumerate(attention):
        assert node.input[3:5] == [f"past_key_values.{number}.{n}" for n in ("key", "value")]
        assert node.output[1:] == [f"present.{number}.{n}" for n in ("key", "value")]
    made = {node.output[0] for node in model.graph.node if node.op_type == "MatMulNBits"}
    casts = [n for n in model.graph.node if n.op_type == "Cast" and n.input[0] in made]
    assert len(casts) == len(attention) + 1 and op_types(model)["MatMulNBits"] == 11
    assert divergence(source, model, token_ids()) < 0.007


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_token_ids_are_enough_where_the_head_size_is_symbolic(dtype):
    source = built_decoder(dtype)
    result = nc_onnx.quantize(source, None, {"gptq": {"weight_bits": 8}}, data=token_ids())
    assert result.report.decode_speedup and result.report.outputs[0].sqnr_db > 25
    report = nc_onnx.compare(result.model, result.model, data="random")
    assert report.outputs[0].sqnr_db > 100


@pytest.mark.parametrize("partner", [{}, {"gptq": {}}])
def test_a_searched_scale_gives_the_largest_weight_the_spare_level(partner):
    g = GraphBuilder()
    g.op("MatMul", ["x", g.const("w", g.rng.laplace(size=(200, 64)))], "y")
    source, samples = g.case([64, 200], {"y": [64, 64]})
    plain, searched = (
        nc_onnx.quantize(source, None, config, data=samples, verify=False).model
        for config in ("rtn", {"rtn": {"scale_search": True}, **partner})
    )
    assert sqnr(source, searched, samples)[0] > sqnr(source, plain, samples)[0] + 0.5
    assert floats_in(searched, onnx.TensorProto.FLOAT16) == 7 * 64


def test_the_scale_search_is_refused_where_it_cannot_work():
    with pytest.raises(nc_onnx.ConfigError, match="scale_search"):
        RTNConfig(scale_search=True, weight_sym=False)
    with pytest.raises(nc_onnx.ConfigError, match="negative scales"):
        nc_onnx.quantize(networks.encoder()[0], None, RTNConfig(scale_search=True), target="onnx")
