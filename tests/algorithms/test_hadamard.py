import numpy as np
import pytest
from onnx import TensorProto

import nc_onnx
from nc_onnx import ConfigError, NcOnnxWarning
from tests.models import networks
from tests.models.builder import GraphBuilder, op_types, run, sqnr, value
from tests.models.shipped import built_decoder, divergence, logits_of, token_ids

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")
EIGHT = {"rtn": {"weight_bits": 8}}


@pytest.mark.parametrize("kept", [0, 10**9])
@pytest.mark.parametrize("tied", [False, True])
def test_the_float_model_computes_the_same(tied, kept, monkeypatch):
    monkeypatch.setattr("nc_onnx_algorithms.hadamard._KEPT_WEIGHTS", kept)
    source, ids = built_decoder(tied=tied), token_ids(2)
    model = nc_onnx.quantize(source, config="hadamard").model
    np.testing.assert_allclose(logits_of(model, ids), logits_of(source, ids), atol=2e-3)
    assert op_types(model)["Reshape"] == 2 * (9 + tied)  # gate and up share theirs


def test_outliers_cost_less_and_the_same_layers_get_integer_kernels():
    source, ids = built_decoder(), token_ids()
    plain, mixed = (nc_onnx.quantize(source, None, c) for c in (EIGHT, {"hadamard": {}, **EIGHT}))
    assert divergence(source, mixed.model, ids) < 0.7 * divergence(source, plain.model, ids)
    assert mixed.report.layers == plain.report.layers
    assert sum(np.prod(t.dims) >= 1024 * 64 for t in mixed.model.graph.initializer) == 1


@pytest.mark.parametrize("network", [networks.encoder, networks.decoder])
def test_exported_transformers(network):
    source, samples = network()
    model = nc_onnx.quantize(source, config={"hadamard": {"block_size": 16}}).model
    assert op_types(model)["MatMul"] > op_types(source)["MatMul"]
    assert min(sqnr(source, model, samples)) > 90


@pytest.mark.parametrize("leading", [(), (3,), (2, 5), (1, 0), (2, 1, 3)])
@pytest.mark.parametrize("has_rank", [False, True])
def test_any_rank_and_an_empty_input_keep_their_shape(leading, has_rank):
    g = GraphBuilder()
    g.linear("x", "y", 64, 8)
    axes = list("abc"[: len(leading)])
    shapes = ([*axes, 64], [*axes, 8]) if has_rank else (None, None)
    source = g.model([value("x", shapes[0])], [value("y", shapes[1])])
    model = nc_onnx.quantize(source, config="hadamard").model
    feed = {"x": g.normal(*leading, 64)}
    np.testing.assert_allclose(run(model, feed)[0], run(source, feed)[0], atol=1e-4, strict=True)
    assert op_types(model)["Shape"] == (not has_rank)


def test_a_weight_that_something_else_reads_is_left_alone():
    g = GraphBuilder()
    g.linear("x", "y", 64, 8)
    g.op("Mul", ["y_w", "z"], "other")
    inputs = [value("x", [2, 64]), value("z", [1], TensorProto.FLOAT)]
    source = g.model(inputs, [value("y", [2, 8]), value("other", [64, 8])])
    with pytest.warns(NcOnnxWarning, match="hadamard changed nothing"):
        nc_onnx.quantize(source, config="hadamard")
    with pytest.raises(ConfigError, match="block_size"):
        nc_onnx.HadamardConfig(block_size=48)
