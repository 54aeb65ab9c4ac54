"""Under the default recipe, a row's result does not depend on the other rows of its batch."""

from __future__ import annotations

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import nc_onnx
from nc_onnx import ConfigError, DynamicQuantConfig, ONNXRTAugment
from tests.models.builder import GraphBuilder, all_graphs, run, run_all, value

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")

#: Wide enough for integers to be faster than float.
WIDTH = 512
BY_ROWS = DynamicQuantConfig(row_scales=True)


def op_types(model):
    return [node.op_type for graph in all_graphs(model.graph) for node in graph.node]


def error(got, want):
    return np.linalg.norm(got.astype(float) - want) / np.linalg.norm(want.astype(float))


def dense(g, source, name, rank=3):
    weight = g.const(f"{name}_w", g.matrix(WIDTH, WIDTH))
    bias = g.const(f"{name}_b", g.normal(WIDTH, std=0.3))
    if rank != 2 or g.rng.random() < 0.3:
        return g.op("Add", [g.op("MatMul", [source, weight], f"{name}_product"), bias], name)
    transposes = int(g.rng.integers(2))
    if transposes:
        source = g.op("Transpose", [source], f"{name}_columns")
    terms = {"alpha": 0.8, "beta": 1.5, "transB": int(g.rng.integers(2))}
    return g.op("Gemm", [source, weight, bias], name, transA=transposes, **terms)


def norm(g, source, name):
    gain = g.const(f"{name}_gain", 1 + g.normal(WIDTH, std=0.1))
    return g.op("LayerNormalization", [source, gain], name)


def norm_in_parts(g, source, name):
    squares = g.op("Pow", [source, g.const(f"{name}_two", 2)], f"{name}_squares")
    mean = g.op("ReduceMean", [squares], f"{name}_mean", axes=[-1])
    mean = g.op("Add", [mean, g.const(f"{name}_epsilon", 1e-6)], f"{name}_padded")
    return g.op("Div", [source, g.op("Sqrt", [mean], f"{name}_root")], name)


def residual(g, source, name, rank=3, normalize=norm):
    branch = dense(g, normalize(g, source, f"{name}_norm"), f"{name}_branch", rank)
    return g.op("Add", [source, branch], name)


def branched(g, source, name, rank):
    bodies = {}
    for seed, side in enumerate(("then_branch", "else_branch")):
        inner = GraphBuilder(seed)
        bodies[side] = inner.graph([], [value(dense(inner, source, name + side, rank), None)])
    is_any = g.op("Cast", [g.op("Size", [source], f"{name}_n")], f"{name}_if", to=TensorProto.BOOL)
    return g.op("If", [is_any], name, **bodies)


def einsum(g, source, name, rank):
    axes = "abc"[: rank - 1]
    weight = g.const(f"{name}_w", g.matrix(WIDTH, WIDTH))
    return g.op("Einsum", [source, weight], name, equation=f"{axes}i,oi->{axes}o")


def after(op_type):
    return lambda g, x, name, rank: dense(g, g.op(op_type, [x], f"{name}_in"), name, rank)


BLOCKS = (
    *(dense, residual, branched, einsum),
    *map(after, ("Relu", "LeakyRelu", "Tanh", "Sigmoid", "Softmax")),
    lambda g, x, name, rank: dense(g, norm(g, x, f"{name}_in"), name, rank),
)


def generated(seed):
    """A chain of blocks whose rows are independent in float, with the shape of one sample."""
    g = GraphBuilder(seed)
    rank = 2 + seed % 3
    shape = [*(3, 2)[: rank - 2], WIDTH]
    last = dense(g, "x", "first", rank)
    for index, block in enumerate((seed % len(BLOCKS), g.rng.integers(len(BLOCKS)))):
        last = BLOCKS[block](g, last, f"block{index}", rank)
    dims = ["batch", *shape]
    return g.model([value("x", dims)], [value(last, dims)], opset=(17, 18, 21)[seed % 3]), shape


def neighbours(row):
    """Rows that would spoil a scale that they shared."""
    yield from (row * np.float32(factor) for factor in (0, 1e3, 1e12, np.nan, np.inf))
    for number in (1e6, np.nan, -np.inf):
        spiked = row.copy()
        spiked[..., 9] = number
        yield spiked


def assert_rows_stay_apart(model, x, tolerance):
    """Each batch has the first row of `x` before or after a bad one."""
    alone = run(model, {"x": x[:1]})[0][0]
    for place in (0, 1):
        batches = [{"x": np.stack([x[0], bad][:: 1 - 2 * place])} for bad in neighbours(x[1])]
        for (together,) in run_all(model, batches):
            assert error(together[place], alone) <= tolerance


@pytest.mark.parametrize("seed", range(20))
def test_a_row_is_the_same_beside_any_other(seed):
    model, shape = generated(seed)
    x = GraphBuilder(seed).normal(24, *shape)
    target = ("cpu", "onnx", "web", "cpu-armv8")[seed // 5]
    data = x if seed % 2 == seed // 10 else None
    quantized = nc_onnx.quantize(model, data=data, target=target, verify=False).model
    assert any("MatMulInteger" in op_type for op_type in op_types(quantized)) or target == "onnx"
    assert_rows_stay_apart(quantized, x, 1e-3)
    if target != "cpu-armv8":  # whose weights saturate on x86 without VNNI
        assert error(run(quantized, {"x": x})[0], run(model, {"x": x})[0]) < 0.05


@pytest.mark.parametrize("normalize", [norm, norm_in_parts])
def test_a_norm_does_not_bound_a_stream_with_large_constant_channels(normalize):
    """Those take up a usual row's length, so the rest of a large row lies far beyond it."""
    g = GraphBuilder()
    constant = g.const("constant", np.repeat([3000, -3000, 0], [1, 1, WIDTH - 2]))
    normed = normalize(g, g.op("Add", [dense(g, "x", "first"), constant], "stream"), "normed")
    gains = g.const("gains", np.repeat([0.05, 180], [2, WIDTH - 2]))
    g.op("Add", [dense(g, g.op("Mul", [normed, gains], "gained"), "branch"), "stream"], "sum")
    g.op("Sub", ["sum", constant], "y")
    model = g.model([value("x", ["batch", 4, WIDTH])], [value("y", ["batch", 4, WIDTH])])
    x = g.normal(24, 4, WIDTH)
    quantized = nc_onnx.quantize(model, data=x, verify=False).model
    assert_rows_stay_apart(quantized, x, 1e-3)
    assert np.isnan(run(quantized, {"x": x[:1] * np.nan})[0]).all()


def test_a_nan_that_arises_inside_the_model_is_not_turned_into_numbers():
    g = GraphBuilder()
    shifted = g.op("Add", [dense(g, "x", "first"), g.const("level", 3)], "shifted")
    dense(g, g.op("Log", [shifted], "log"), "y")
    model = g.model([value("x", ["batch", 2, WIDTH])], [value("y", None)])
    feed = {"x": g.normal(16, 2, WIDTH)}
    want, got = (np.isnan(run(m, feed)[0]) for m in (model, nc_onnx.quantize(model).model))
    assert 0.1 < want.mean() < 0.99 and np.mean(want == got) > 0.9


def test_large_columns_that_no_weight_reads_do_no_harm_without_data():
    g = GraphBuilder()
    units = np.geomspace(0.1, 1000, WIDTH, dtype=np.float32)
    weight = g.normal(WIDTH, WIDTH) / units[:, None]
    weight[-20:] = 0
    g.op("MatMul", ["x", g.const("w", weight)], "y")
    model = g.model([value("x", ["batch", WIDTH])], [value("y", ["batch", WIDTH])])
    feed = {"x": g.normal(32, WIDTH) * units}
    result = nc_onnx.quantize(model)
    assert result.report.shrink > 2
    assert error(run(result.model, feed)[0], run(model, feed)[0]) < 0.03


@pytest.mark.parametrize("has_data", [False, True])
def test_a_narrow_product_on_columns_in_different_units_is_still_balanced(has_data):
    g = GraphBuilder()
    units = np.geomspace(1, 1000, 100, dtype=np.float32)
    g.op("MatMul", ["x", g.const("w", g.normal(100, 20) / units[:, None])], "y")
    model = g.model([value("x", ["batch", 100])], [value("y", ["batch", 20])])
    x = g.normal(256, 100) * units
    result = nc_onnx.quantize(model, data=x if has_data else None)
    assert result.report.shrink > 2
    assert error(run(result.model, {"x": x})[0], run(model, {"x": x})[0]) < 0.05


def product(shape, weight_shape=(WIDTH, WIDTH), opset=17):
    g = GraphBuilder()
    g.op("MatMul", ["x", g.const("w", g.normal(*weight_shape))], "y")
    return g.model([value("x", shape)], [value("y", None)], opset)


@pytest.mark.parametrize("target", ["cpu", "onnx"])
@pytest.mark.parametrize("opset", [9, 12, 13, 18])
@pytest.mark.parametrize(
    ("shape", "weight"),
    [((32,), (32, 8)), ((5, 32), (32, 1)), ((2, 5, 32), (2, 32, 8)), ((5, 32), (3, 32, 8))],
)
def test_any_rank_and_opset(shape, weight, opset, target):
    model = product(shape, weight, opset)
    quantized = nc_onnx.quantize(model, None, BY_ROWS, target=target, verify=False).model
    feed = {"x": GraphBuilder(1).normal(*shape)}
    assert "ReduceMax" in op_types(quantized)
    assert error(run(quantized, feed)[0], run(model, feed)[0]) < 0.04


@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_zeros_nan_and_empty_batches(target):
    model = product(["batch", "length", WIDTH])
    quantized = nc_onnx.quantize(model, None, BY_ROWS, target=target, verify=False).model
    for shape in ((0, 3, WIDTH), (2, 0, WIDTH), (2, 3, WIDTH)):
        zeros = np.zeros(shape, np.float32)
        np.testing.assert_array_equal(run(quantized, {"x": zeros})[0], zeros)
    # Each row has one NaN, at a place of its own.
    x = np.where(np.eye(WIDTH), np.nan, 1).astype(np.float32)[None]
    assert np.isnan(run(quantized, {"x": x})[0]).all()


def test_a_few_huge_frames_do_not_ruin_the_rest_without_data():
    model = product([1, "frames", WIDTH])
    x = GraphBuilder(1).normal(1, 50, WIDTH)
    x[:, :2] *= 1000
    got, want = (run(each, {"x": x})[0] for each in (nc_onnx.quantize(model).model, model))
    assert error(got[:, 2:], want[:, 2:]) < 0.02


def test_the_top_level_does_not_saturate():
    g = GraphBuilder()
    g.op("MatMul", [g.op("Relu", ["x"], "r"), g.const("w", np.ones((WIDTH, WIDTH)))], "y")
    model = g.model([value("x", ["batch", WIDTH])], [value("y", None)])
    quantized = nc_onnx.quantize(model, verify=False).model
    assert "MatMulIntegerToFloat" in op_types(quantized)
    assert "ReduceMin" not in op_types(quantized)
    levels = max(map(onnx.numpy_helper.to_array, quantized.graph.initializer), key=np.size)
    assert 255 * (levels[::2].astype(int) + levels[1::2]).max() < 2**15
    np.testing.assert_allclose(run(quantized, {"x": np.ones((2, WIDTH), "f")})[0], WIDTH, 1e-2)


def recurrent(op_type, gates):
    def build(g):
        weights = [g.const(name, g.normal(1, gates * 32, 32, std=0.2)) for name in "wr"]
        steps = g.op("Transpose", ["x"], "steps", perm=[1, 0, 2])
        states = g.op(op_type, [steps, *weights], "states", hidden_size=32)
        g.op("Transpose", [states], "y", perm=[2, 0, 1, 3])

    return build


def attention(g):
    operands = [g.const("w", g.matrix(32, 96)), g.const("b", g.normal(96))]
    g.op("Attention", ["x", *operands], "y", domain="com.microsoft", num_heads=2)


def convolution(g):
    g.op("Conv", ["x", g.const("w", g.normal(8, 4, 3))], "y")


@pytest.mark.parametrize("has_data", [False, True])
@pytest.mark.parametrize(
    "build", [recurrent("LSTM", 4), recurrent("GRU", 3), attention, convolution]
)
def test_other_kinds_of_layer(build, has_data):
    g = GraphBuilder()
    build(g)
    model = g.model([value("x", ["batch", 4, 32])], [value("y", None)])
    x = g.normal(24, 4, 32)
    # Naming a type would give `dynamic_quant` its integer kernel.
    config = {"auto": {"op_types_to_quantize": [node.op_type for node in g.nodes]}}
    quantized = nc_onnx.quantize(model, None, config, data=x if has_data else None, verify=False)
    assert_rows_stay_apart(quantized.model, x, 1e-3)


def test_a_float16_model():
    g = GraphBuilder()
    g.op("MatMul", ["x", g.const("w", g.matrix(WIDTH, WIDTH), np.float16)], "y")
    x, y = (value(name, ["batch", WIDTH], TensorProto.FLOAT16) for name in "xy")
    model = g.model([x], [y])
    quantized = nc_onnx.quantize(model).model
    batch = (g.normal(3, WIDTH) * [[1], [1000], [np.nan]]).astype(np.float16)
    got, want = (run(each, {"x": batch})[0] for each in (quantized, model))
    assert "MatMulIntegerToFloat" in op_types(quantized)
    assert max(error(got[row], want[row]) for row in (0, 1)) < 0.02


def gelu_network():
    g = GraphBuilder()
    gelu = g.op("Gelu", [dense(g, "x", "up")], "gelu")
    g.op("Add", [dense(g, gelu, "left"), dense(g, gelu, "right")], "y")
    dims = ["batch", 8, WIDTH]
    return g.model([value("x", dims)], [value("y", dims)], 20, 9), g.normal(48, 8, WIDTH)


@pytest.mark.parametrize("target", ["cpu", "cpu-vnni", "onnx"])
def test_the_report_and_the_recipe_know_the_form(target):
    model, x = gelu_network()
    result = nc_onnx.quantize(model, data=x, target=target)
    assert result.report.verdict == "accurate"
    assert op_types(result.model).count("QuantizeLinear") == 2  # two products share one
    compared = nc_onnx.compare(model, result.model, data=x, target=target)
    for report in (result.report, compared):
        assert [layer.integer for layer in report.layers] == [True] * 3
        assert all(33 < layer.own_sqnr_db < 50 for layer in report.layer_errors)
    again = nc_onnx.quantize(model, None, result.report.recipe, data=x, target=target)
    assert again.model.SerializeToString() == result.model.SerializeToString()


@pytest.mark.parametrize(("opset", "release"), [(17, "1.17"), (23, "1.23")])
def test_row_scales_need_no_newer_runtime_than_the_float_model(opset, release):
    model = product(["batch", WIDTH], opset=opset)
    x = GraphBuilder(1).normal(24, WIDTH)
    result = nc_onnx.quantize(model, data=x, min_runtime=release)
    assert "MatMulIntegerToFloat" in op_types(result.model)
    assert 33 < result.report.layer_errors[0].own_sqnr_db < 50


@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_a_layers_input_and_weight_can_be_inspected(target):
    model = product([2, WIDTH])
    x = GraphBuilder(1).normal(2, WIDTH)
    quantized = nc_onnx.quantize(model, None, BY_ROWS, target=target, verify=False).model
    (name,) = (node.name for node in quantized.graph.node if "Integer" in node.op_type)
    augment = ONNXRTAugment(nc_onnx.ONNXModel(quantized), [({"x": x}, 0)], [], white_nodes=[name])
    dumped = augment.dump_tensor(activation=True, weight=True)
    (weight,) = next(iter(dumped["weight"].values())).values()
    assert error(weight, onnx.numpy_helper.to_array(model.graph.initializer[0])) < 0.03


def test_samples_move_the_zero_point_of_a_one_sided_tensor():
    model, x = gelu_network()
    want = run(model, {"x": x})[0]
    fitted, blind = (nc_onnx.quantize(model, None, BY_ROWS, data=data).model for data in (x, None))
    assert error(run(fitted, {"x": x})[0], want) < 0.97 * error(run(blind, {"x": x})[0], want)


@pytest.mark.parametrize("has_data", [False, True])
@pytest.mark.parametrize(
    ("shape", "outputs", "is_integer"),
    [
        (["batch", 2000, 16], 16, False),
        (["batch", 1024], 8, False),
        (["batch", 8], 1024, False),
        ([1, 64], 64, False),
        ([1, 192], 512, False),
        (["batch", 512], 512, True),
        ([1, 512], 512, True),
    ],
)
def test_a_product_computes_in_float_where_that_is_faster(shape, outputs, is_integer, has_data):
    model = product(shape, (shape[-1], outputs))
    data = GraphBuilder(1).normal(8, *shape[1:]) if has_data else None
    quantized = nc_onnx.quantize(model, data=data, verify=False).model
    assert ("MatMulIntegerToFloat" in op_types(quantized)) is is_integer
    weight = max(quantized.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    assert weight.data_type == onnx.TensorProto.INT8
    readers = [node.op_type for node in quantized.graph.node if "x" in node.input]
    assert is_integer or readers == ["MatMul"]


def test_products_of_two_activations_take_no_row_scales():
    with pytest.raises(ConfigError, match="matmul_const_b_only"):
        DynamicQuantConfig(row_scales=True, matmul_const_b_only=False)


@pytest.mark.parametrize("min_runtime", [None, "1.32"])
def test_inputs_with_equal_rows_in_the_samples_may_be_broadcast_later(min_runtime):
    g = GraphBuilder()
    total = g.op("Add", [dense(g, "x", "a"), dense(g, "other", "b")], "total")
    dense(g, total, "y")
    inputs = [value("x", ["n", "t", WIDTH]), value("other", ["n", "s", WIDTH])]
    model = g.model(inputs, [value("y", ["n", "t", WIDTH])], 21, 10)
    data = [{"x": g.normal(1, 200, WIDTH), "other": g.normal(1, 200, WIDTH)}]
    config = {"dynamic_quant": {"row_scales": True}, "streamline": {}}
    result = nc_onnx.quantize(model, None, config, data=data, min_runtime=min_runtime, verify=False)
    assert result.report.rewrites["round_in_one_pass"] == 3
    feed = {"x": g.normal(2, 5, WIDTH), "other": g.normal(2, 1, WIDTH)}
    assert error(run(result.model, feed)[0], run(model, feed)[0]) < 0.04
