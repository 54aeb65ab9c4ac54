import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import nc_onnx
from nc_onnx import DataError
from tests.models import networks
from tests.models.builder import GraphBuilder, op_types, run, sqnr, value
from tests.models.shifted import WIDTH, normed
from tests.models.shipped import built_decoder, logits_of, token_ids

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")


def centred(source, samples):
    """The float result, and whether anything was moved."""
    result = nc_onnx.quantize(source, config="centring", data=samples, verify=False)
    return result.model, "moved into the bias" in result.report.description


def with_large_vectors(source, seed):
    """A copy whose biases and shifts have a large constant added to each channel."""
    model = type(source)()
    model.CopyFrom(source)
    rng = np.random.default_rng(seed)
    added = {node.input[-1] for node in model.graph.node if "Layer" in node.op_type}
    added |= {name for node in model.graph.node if node.op_type == "Add" for name in node.input}
    for tensor in model.graph.initializer:
        if tensor.name in added and len(tensor.dims) == 1 and tensor.data_type == TensorProto.FLOAT:
            array = numpy_helper.to_array(tensor) + rng.normal(size=tensor.dims).astype("f")
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return model


@pytest.mark.parametrize("seed", range(3))
def test_a_post_norm_encoder_computes_the_same(seed):
    source, samples = networks.encoder()
    source = with_large_vectors(source, seed)
    model, acted = centred(source, samples)
    assert acted
    assert min(sqnr(source, model, samples)) > 80


def test_fused_norms_compute_the_same():
    source = built_decoder(centred=True)
    for tensor in source.graph.initializer:
        if tensor.name.endswith("_s"):
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor) * 40, tensor.name)
            )
    model, acted = centred(source, token_ids())
    assert acted
    ids = token_ids(2, seed=7)
    np.testing.assert_allclose(logits_of(model, ids), logits_of(source, ids), atol=2e-2)


@pytest.mark.parametrize(("bias", "alpha"), [(True, None), (False, None), (True, 0.5)])
def test_a_shift_adds_no_error_to_the_product_after_it(bias, alpha):
    shift = np.random.default_rng(0).normal(size=WIDTH) * 6
    config = {"centring": {}, "dynamic_quant": {"row_scales": True}}
    errors = []
    for source, samples in (normed(each, bias=bias, alpha=alpha) for each in (shift, 0 * shift)):
        model = nc_onnx.quantize(source, None, config, data=samples, verify=False).model
        errors.append(np.square(run(model, samples[0])[0] - run(source, samples[0])[0]).mean())
    assert errors[0] < 1.3 * errors[1]


def test_the_default_centres_any_model_and_adds_no_node_for_it():
    source, samples = normed(np.random.default_rng(0).normal(size=WIDTH) * 6)
    result = nc_onnx.quantize(source, data=samples)
    recipe = dict(result.report.recipe)
    del recipe["centring"]
    plain = nc_onnx.quantize(source, None, recipe, data=samples).model
    assert sqnr(source, result.model, samples)[0] > sqnr(source, plain, samples)[0] + 3
    assert op_types(result.model).total() <= op_types(plain).total()


def test_a_budget_centres_too():
    source, samples = normed(np.random.default_rng(0).normal(size=WIDTH) * 6)
    result = nc_onnx.quantize(source, None, {"auto": {"bits_per_weight": 10}}, data=samples)
    recipe = dict(result.report.recipe)
    del recipe["centring"]
    plain = nc_onnx.quantize(source, None, recipe, data=samples).model
    unseen = [{"x": np.random.default_rng(1).normal(size=(1, 64, WIDTH)).astype(np.float32)}]
    assert sqnr(source, result.model, unseen)[0] > sqnr(source, plain, unseen)[0]
    assert result.model.ByteSize() <= 10 * WIDTH * 1024 / 8


def test_a_tensor_that_is_also_an_output_keeps_its_mean():
    source, samples = normed(np.full(WIDTH, 5.0), also_output=True)
    model, acted = centred(source, samples)
    assert not acted
    assert min(sqnr(source, model, samples)) > 100


def test_a_mean_is_left_where_one_quiet_row_would_become_loud():
    """A decoder's first token is such a row, and all the others attend to it."""
    g = GraphBuilder()
    g.op("Add", ["x", g.const("shift", np.full(WIDTH, 0.6))], "shifted")
    g.linear("shifted", "y", WIDTH, WIDTH)
    g.op("Add", ["y", g.const("bias", g.normal(WIDTH))], "z")
    source = g.model([value("x", [1, 32, WIDTH])], [value("z", [1, 32, WIDTH])])
    samples = [{"x": g.normal(1, 32, WIDTH)} for _ in range(4)]
    assert centred(source, samples)[1]
    for sample in samples:
        sample["x"][0, 0] = g.normal(WIDTH, std=0.1) - 0.6
    assert not centred(source, samples)[1]


def test_what_all_tokens_share_adds_no_error_in_a_tied_head():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(1024, WIDTH)) / 8
    mean = np.r_[130, -50, 40, np.zeros(WIDTH - 3)]
    ids = token_ids(16)
    errors = []
    for inner, outer in ((mean, np.zeros(1024)), (0 * mean, table @ mean)):
        g = GraphBuilder()
        g.op("Gather", [g.const("table", table), "input_ids"], "rows")
        operands = [g.linear("rows", "x", WIDTH, WIDTH), g.const("gain", np.full(WIDTH, 2))]
        g.op("LayerNormalization", [*operands, g.const("inner", inner)], "normed")
        g.op("MatMul", ["normed", g.op("Transpose", ["table"], "head")], "scores")
        g.op("Add", ["scores", g.const("outer", outer)], "logits")
        inputs = [value("input_ids", ["batch", "length"], TensorProto.INT64)]
        source = g.model(inputs, [value("logits", ["batch", "length", 1024])], opset=17)
        model = nc_onnx.quantize(source, data=ids).model
        gap = run(model, {"input_ids": ids})[0] - run(source, {"input_ids": ids})[0]
        errors.append(gap.var(-1).mean())
    assert errors[0] < 1.5 * errors[1]


def test_it_needs_samples():
    with pytest.raises(DataError, match="centring needs calibration samples"):
        nc_onnx.quantize(normed(np.ones(WIDTH))[0], config="centring")
