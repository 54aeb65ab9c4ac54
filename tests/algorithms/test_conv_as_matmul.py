"""A Conv that is written as a matrix product computes the same, on inputs of any shape."""

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx import ConfigError, ConvAsMatMulConfig, DynamicQuantConfig
from nc_onnx.plugin import Target
from tests.models.builder import GraphBuilder, op_types, run, sqnr, value
from tests.models.written import written

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")


def rewritten(model, **fields):
    result = nc_onnx.quantize(model, None, ConvAsMatMulConfig(**fields), verify=False).model
    onnx.checker.check_model(result, full_check=True)
    return result


def assert_same(model, result, feed):
    for got, want in zip(run(result, feed), run(model, feed), strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, atol=2e-5, rtol=1e-4)


def random_conv(g, source, output, rank):
    kernel = g.rng.integers(1, 5, rank)
    attributes = {"strides": g.rng.integers(1, 4, rank).tolist()}
    mode = g.rng.choice(["NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    if mode == "NOTSET":
        attributes["pads"] = (g.rng.integers(0, 4, 2 * rank) * g.rng.integers(2)).tolist()
        attributes["dilations"] = g.rng.integers(1, 3, rank).tolist()
    else:
        attributes["auto_pad"] = str(mode)
        attributes["strides"] = np.minimum(attributes["strides"], kernel).tolist()
    inputs = [source, g.const(f"{output}_w", g.normal(3, 3, *kernel, std=kernel.prod() ** -0.5))]
    if g.rng.integers(2):
        inputs.append(g.const(f"{output}_b", g.normal(3)))
    return g.op("Conv", inputs, output, **attributes)


@pytest.mark.parametrize("seed", range(36))
def test_random_convs_compute_the_same_at_any_length(seed):
    g = GraphBuilder(seed)
    rank = 1 + seed % 3
    gain = g.const("gain", g.normal(3, *[1] * rank))
    hidden = g.op("Tanh", [random_conv(g, "x", "first", rank)], "hidden")
    random_conv(g, g.op("Mul", [hidden, gain], "scaled"), "y", rank)
    lengths = [int(g.rng.integers(25, 30)) if g.rng.random() < 0.3 else None for _ in range(rank)]
    inputs = [value("x", ["batch", 3, *lengths])]
    model = g.model(inputs, [value("y", [None] * (rank + 2))], opset=(13, 18, 21)[seed // 3 % 3])
    result = rewritten(model)
    assert (op_types(result)["Conv"], op_types(result)["Transpose"]) == (0, 2)
    for batch in (1, 2, 0):
        shape = [length or int(g.rng.integers(25, 32)) for length in lengths]
        assert_same(model, result, {"x": g.normal(batch, 3, *shape)})


GELU = "s = Div(a, root) e = Erf(s) g = Add(e, one) p = Mul(a, g) b = Mul(p, half)"
NORM = """t = Transpose<perm = [0, 2, 1]>(a) n = LayerNormalization(t, scale)
    u = Transpose<perm = [0, 2, 1]>(n) b = Relu(u)"""


@pytest.mark.parametrize(
    ("between", "outputs", "transposes"),
    [
        (GELU, "", 2),
        (NORM, "", 2),
        ("r = Relu(a) b = Add(r, x)", "", 2),
        ("b = PRelu(a, slopes)", "", 2),
        ("b = Clip(a, , one)", "", 2),
        ("b = Relu(a)", ", float[N,8,T] b", 3),
        ("r = Relu(a) k = Transpose<perm = [0, 2, 1]>(r) b = Neg(r)", ", float[N,T,8] k", 2),
        ("b = Softmax<axis = 1>(a)", "", 4),
        ("m = ReduceMean<axes = [2]>(a) b = Sub(a, m)", "", 4),
    ],
)
def test_channels_stay_last_between_the_products(between, outputs, transposes):
    text = f"""(float[N,8,T] x) => (float[N,8,S] y{outputs}) {{
        a = Conv<pads = [1, 1]>(x, w) {between} y = Conv<strides = [2]>(b, v) }}"""
    numbers = {"root": 2**0.5, "one": 1.0, "half": 0.5}
    model, _ = written(text, w=(8, 8, 3), v=(8, 8, 2), scale=(8,), slopes=(8, 1), **numbers)
    result = rewritten(model)
    assert op_types(result)["Transpose"] == transposes
    assert_same(model, result, {"x": GraphBuilder().normal(2, 8, 13)})


def test_a_conv_in_a_branch_is_rewritten_there():
    text = """(float[1,8,T] x, bool c) => (float[1,8,S] y) { y = If(c) <
        then_branch = a () => (float[1,8,S] p) { p = Conv<strides = [2]>(x, w) },
        else_branch = b () => (float[1,8,T] q) { q = Neg(x) }> }"""
    model, samples = written(text, w=(8, 8, 3))
    result = rewritten(model)
    assert not op_types(result)["Conv"]
    for feed in samples[:2]:
        assert_same(model, result, feed)


def named_convs():
    text = """(float[1,32,T] x) => (float[1,32,S] y) {
        [first] a = Conv<strides = [2]>(x, w, bias) b = Relu(a)
        [grouped] c = Conv<group = 2>(b, halves) [last] y = Conv(c, v) }"""
    model, _ = written(text, w=(32, 32, 3), halves=(32, 16, 1), v=(32, 32, 2), bias=(32,))
    return model, GraphBuilder().samples((1, 32, 40))


def test_selectors_and_the_report_keep_the_names_of_the_convs():
    model, samples = named_convs()
    config = ConvAsMatMulConfig() + DynamicQuantConfig(nodes_to_exclude=["last"])
    result = nc_onnx.quantize(model, None, config, data=samples)
    layers = [(x.name, x.op_type, x.integer) for x in result.report.layers]
    assert layers == [("first", "Conv", True), ("grouped", "Conv", False), ("last", "Conv", False)]
    assert op_types(result.model)["Conv"] == 2
    assert "first" in {layer.name for layer in result.report.layer_errors}

    raised = {"conv_as_matmul": {}, "dynamic_quant": {"op_types_to_quantize": ["Conv"]}}
    raised["mixed_precision"] = {"layers": {"last": "fp32"}}
    report = nc_onnx.quantize(model, None, raised, data=samples).report
    assert [x.form.split()[0] for x in report.layers[::2]] == ["dynamic", "fp32"]


def test_only_the_named_convs_are_rewritten_and_a_wrong_name_is_refused():
    model, _ = named_convs()
    assert op_types(rewritten(model, layers=["last"]))["Conv"] == 2
    with pytest.raises(ConfigError, match=r"no Conv 'frist'.*first"):
        rewritten(model, layers=["frist"])
    with pytest.raises(ConfigError, match="in groups"):
        rewritten(model, layers=["grouped"])


def speech(loudness, activation="Elu"):
    """Strided Convs on frames whose loudness varies by this factor."""
    g = GraphBuilder()
    source = "x"
    for name in ("a", "b", "y"):
        weight = g.const(f"{name}_w", g.normal(128, 128, 3, std=384**-0.5))
        source = g.op("Conv", [source, weight], name, strides=[2])
        source = g.op(activation, [source], f"{name}_active") if name != "y" else source
    model = g.model([value("x", ["N", 128, "T"])], [value("y", ["N", 128, "S"])])

    def clip(length):
        gains = np.ones(length, np.float32)
        gains[g.rng.integers(length, size=2)] = loudness
        return {"x": g.normal(1, 128, length) * gains}

    return model, [clip(400 + 7 * index) for index in range(8)], [clip(333), clip(901)]


#: Floats are slow here, so that a small model gains as a wide one does.
COSTS = {"float_conv": 4, "float_product": 4}
CHEAP = Target("cheap", "a processor", prefers={"reduce_range": True}, costs=COSTS)


def test_the_default_takes_products_where_fixed_scales_are_noisy():
    model, samples, unseen = speech(loudness=40)
    result = nc_onnx.quantize(model, data=samples, target=CHEAP, verify=False)
    assert result.report.recipe["conv_as_matmul"]["layers"] == ["Conv_a", "Conv_b", "Conv_y"]
    assert [layer.form for layer in result.report.layers] == ["dynamic int8"] * 3
    static = nc_onnx.quantize(model, None, "static_quant", data=samples, verify=False)
    assert sqnr(model, result.model, unseen)[0] > sqnr(model, static.model, unseen)[0] + 8
    again = nc_onnx.quantize(
        model, None, result.report.recipe, data=samples, target=CHEAP, verify=False
    )
    assert again.model == result.model


def test_with_the_users_own_quantizer_the_default_keeps_its_convs():
    model, samples, _ = speech(loudness=40)
    config = {"auto": {}, "static_quant": {}}
    result = nc_onnx.quantize(model, None, config, data=samples, target=CHEAP, verify=False)
    assert op_types(result.model)["Conv"] == 3
    assert "conv_as_matmul" not in result.report.recipe


@pytest.mark.parametrize(
    ("loudness", "activation", "target"),
    [(1, "Elu", CHEAP), (40, "Relu", CHEAP), (40, "Elu", "cpu"), (40, "Elu", "npu")],
    ids=["fixed scales do", "one integer region", "too narrow to pay", "no run-time scales"],
)
def test_the_default_keeps_other_convs(loudness, activation, target):
    model, samples, _ = speech(loudness, activation)
    result = nc_onnx.quantize(model, data=samples, target=target, verify=False)
    assert op_types(result.model)["Conv"] == 3
