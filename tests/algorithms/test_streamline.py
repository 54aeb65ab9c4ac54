"""The float rewrites that make a quantized transformer faster keep what it computes."""

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.graph.loading import load_model
from nc_onnx.plugin import Target
from nc_onnx_algorithms import CLEConfig, HalfPrecisionConfig, StreamlineConfig
from tests.models import networks
from tests.models.builder import GraphBuilder, op_types, run, sqnr, value
from tests.models.kernels import optimized_op_types
from tests.models.written import written


def gelu(form, opset=17, one=1.0, output="negated"):
    g = GraphBuilder()
    half, root = g.const("half", 0.5), g.const("root", 2**0.5)
    if form == "operator":
        g.op("Gelu", ["x"], "h")
    else:
        scaling = ("Mul", [g.const("inverse", 2**-0.5), "x"]) if form == "gate" else None
        scaled = g.op(*(scaling or ("Div", ["x", root])), "scaled")
        gate = g.op("Add", [g.op("Erf", [scaled], "erf"), g.const("one", one)], "gate")
        inner, last = {
            "product": (["x", gate], half),
            "gate": ([half, gate], "x"),
            "input": (["x", half], gate),
        }[form]
        g.op("Mul", [g.op("Mul", inner, "inner"), last], "h")
    g.linear("h", "y", 64, 4)
    g.op("Neg", ["h"], "negated")
    outputs = [value(output, [8, 64]), value("y", [8, 4])]
    feed = {"x": np.linspace(-8, 8, 512, dtype=np.float32).reshape(8, 64)}
    return g.model([value("x", [8, 64])], outputs, opset=opset), feed


def streamlined(model, **fields):
    return nc_onnx.quantize(model, None, StreamlineConfig(**fields), verify=False).model


@pytest.mark.parametrize(
    ("form", "opset"),
    [("product", 13), ("gate", 18), ("input", 17), ("product", 21), ("operator", 20)],
)
def test_gelu_becomes_one_kernel_within_its_stated_error(form, opset):
    model, feed = gelu(form, opset)
    result = streamlined(model)
    assert 1e-4 < np.abs(run(result, feed)[0] - run(model, feed)[0]).max() < 5e-4
    kernels = optimized_op_types(load_model(result))
    assert kernels["FastGelu"] + kernels["Gelu"] == 1 and not kernels["Tanh"] + kernels["Mul"]
    assert {node.domain for node in result.graph.node} == {""}


def test_what_only_resembles_gelu_or_is_excluded_or_is_an_output_stays_exact():
    lookalike, feed = gelu("product", one=1.1)
    model, _ = gelu("product")
    erf = next(node.name for node in model.graph.node if node.op_type == "Erf")
    for source, fields in [
        (lookalike, {}),
        (gelu("product", output="h")[0], {}),
        (model, {"gelu": False}),
        (model, {"nodes_to_exclude": [erf]}),
    ]:
        np.testing.assert_array_equal(
            run(streamlined(source, **fields), feed)[0], run(source, feed)[0]
        )


def test_a_gelu_that_another_config_excludes_stays_float():
    model, _ = gelu("product")
    names = [node.name for node in model.graph.node if node.op_type != "MatMul"]
    half = HalfPrecisionConfig(nodes_to_exclude=names)
    alone, both = (
        nc_onnx.quantize(model, None, config, verify=False).model
        for config in (half, half + StreamlineConfig())
    )
    assert both == alone


def test_statistics_of_the_tanh_form_are_not_taken_for_the_exact_ones():
    (model, feed), static = gelu("product"), nc_onnx.StaticQuantConfig()
    options = {"data": [feed], "verify": False}
    earlier = nc_onnx.quantize(model, None, static + StreamlineConfig(), **options).statistics
    reused = nc_onnx.quantize(model, None, static, statistics=earlier, **options)
    assert reused.model == nc_onnx.quantize(model, None, static, **options).model


@pytest.mark.parametrize(("layers", "expansions"), [("aa", 1), ("ab", 0), ("abba", 2)])
def test_a_mask_is_expanded_once_for_each_input_even_if_their_lengths_share_a_name(
    layers, expansions
):
    g, shape = GraphBuilder(), [2, 3, "length", 5]
    for index, source in enumerate(layers):
        masked = g.op("Add", ["mask", g.linear(source, f"scores{index}", 5, 5)], f"masked{index}")
        g.op("Softmax", [masked], f"y{index}", axis=-1)
    inputs = [value("a", shape), value("b", shape), value("mask", [2, 1, 1, 5])]
    model = g.model(inputs, [value(f"y{index}", shape) for index in range(len(layers))])
    result = streamlined(model)
    assert op_types(result)["Expand"] == expansions
    assert not op_types(streamlined(model, masks=False))["Expand"]
    # With more layers, onnxruntime itself trusts the name, and shares their buffers.
    other = 7 if len(layers) == 2 else 4
    feed = {"a": g.normal(2, 3, 4, 5), "b": g.normal(2, 3, other, 5), "mask": g.normal(2, 1, 1, 5)}
    for got, want in zip(run(result, feed), run(model, feed), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-6)


def test_the_default_recipe_streamlines_an_encoder_for_the_cpu_only():
    model, samples = networks.encoder()
    result = nc_onnx.quantize(model, data=samples, verify=False)
    kernels = optimized_op_types(load_model(result.model))
    assert kernels["FastGelu"] == op_types(model)["Erf"] and not kernels["Erf"]
    portable = nc_onnx.quantize(model, data=samples, target="onnx", verify=False)
    assert "streamline" not in portable.report.recipe


def test_the_tuner_tries_exact_gelu_before_it_raises_layers(tmp_path):
    model, samples = networks.encoder()

    def needs_exact_gelu(path):
        return 0.5 if op_types(onnx.load(path))["Tanh"] else 1.0

    result = nc_onnx.tune(model, tmp_path / "tuned.onnx", data=samples, eval_fn=needs_exact_gelu)
    assert result.goal_met and [trial.score for trial in result.trials] == [0.5, 1.0]
    assert result.trials[1].recipe["mixed_precision"]["layers"] is None


def attention(order=(0, 2, 1, 3)):
    """Values whose channels differ a thousandfold, mixed by given weights, then projected."""
    g = GraphBuilder()
    spread = g.rng.permutation(np.geomspace(0.01, 10, 16))
    values = g.op("MatMul", ["x", g.const("v", g.matrix(16, 16) * spread)], "values")
    split = g.op("Reshape", [values, g.const("heads", [0, 0, 4, 4], np.int64)], "split")
    mixed = g.op("MatMul", ["weights", g.op("Transpose", [split], "t", perm=[0, 2, 1, 3])], "mixed")
    back = g.op("Transpose", [mixed], "back", perm=list(order))
    merged = g.op("Reshape", [back, g.const("flat", [0, 0, 16], np.int64)], "merged")
    g.op("MatMul", [merged, g.const("o", g.matrix(16, 16) / spread[:, None])], "y")
    shapes = {"x": (8, 4, 16), "weights": (8, 4, 4, 4)}
    samples = [
        {name: g.normal(*shape).astype("f") for name, shape in shapes.items()} for _ in range(8)
    ]
    return g.model([value(*item) for item in shapes.items()], [value("y", (8, 4, 16))]), samples


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 1, 2, 3), (0, 2, 3, 1)])
def test_rescaling_through_attention_keeps_the_function(order):
    model, samples = attention(order)
    result = nc_onnx.quantize(model, None, CLEConfig(), verify=False)
    assert min(sqnr(model, result.model, samples)) > 100


@pytest.mark.parametrize("quantizer", ["dynamic_quant", "static_quant"])
def test_smoothing_folds_into_the_values_of_attention(quantizer):
    model, samples = attention()
    fields = {"matmul_const_b_only": False}
    plain, smooth = (
        nc_onnx.quantize(
            model, None, {**extra, quantizer: fields}, data=samples, verify=False
        ).model
        for extra in ({}, {"smooth_quant": {"alpha": 0.5}})
    )
    assert not any("merged_smooth" in node.output[0] for node in smooth.graph.node)
    assert min(sqnr(model, smooth, samples)) > min(sqnr(model, plain, samples)) + 15


def inverted_block(middle="m = Relu(d)", outputs=""):
    text = f"""(float[1,8,6,6] x) => (float[1,8,6,6] y{outputs}) {{
        a = Conv(x, up, bias) b = HardSwish(a)
        [depthwise] d = Conv<group = 24, pads = [1,1,1,1]>(b, taps, bias)
        {middle} y = Conv(m, down) }}"""
    convs = {"up": (24, 8, 1, 1), "down": (8, 24, 1, 1), "taps": (24, 1, 3, 3)}
    others = {"mix": (24, 24, 1, 1), "one": (1, 24, 1, 1), "gain": (24, 1, 1), "bias": (24,)}
    return written(text, **convs, **others)


def groups_of(model):
    return max(a.i for node in model.graph.node for a in node.attribute if a.name == "group")


@pytest.mark.parametrize(
    ("middle", "outputs", "groups"),
    [
        ("m = Relu(d)", "", 32),
        ("m = Mul(d, gain)", "", 32),
        ("p = GlobalAveragePool(d) e = Conv(p, mix) g = Sigmoid(e) m = Mul(d, g)", "", 32),
        ("e = Conv(d, one) g = Sigmoid(e) m = Mul(d, g)", "", 24),
        ("m = Softmax<axis = 1>(d)", "", 24),
        ("m = Relu(d)", ", float[1,24,6,6] b", 24),
    ],
)
def test_depthwise_channels_are_widened_where_that_changes_nothing(middle, outputs, groups):
    model, samples = inverted_block(middle, outputs)
    wide = nc_onnx.quantize(model, None, StreamlineConfig(channels=True), verify=False).model
    onnx.checker.check_model(wide, full_check=True)
    assert groups_of(wide) == groups
    np.testing.assert_allclose(run(wide, samples[0])[0], run(model, samples[0])[0], atol=1e-5)


@pytest.mark.parametrize("more", [{}, {"gptq": {}, "smooth_quant": {"op_types": ["Conv"]}}])
def test_widened_channels_are_quantized_as_well_as_the_others(more):
    model, samples = inverted_block()
    plain, wide = (
        nc_onnx.quantize(
            model, None, {"static_quant": {}, "streamline": {"channels": on}, **more}, data=samples
        )
        for on in (False, True)
    )
    assert (groups_of(plain.model), groups_of(wide.model)) == (24, 32)
    assert all(layer.integer for layer in wide.report.layers)
    assert min(sqnr(model, wide.model, samples)) > min(sqnr(model, plain.model, samples)) - 1
    assert all(layer.own_sqnr_db > 25 for layer in wide.report.layer_errors)


@pytest.mark.parametrize(("static_cost", "groups"), [(0, 32), (1e3, 24)])
def test_the_default_widens_a_plain_network_only_if_it_is_static(static_cost, groups):
    kinds = ("static_conv", "static_depthwise_odd", "static_call", "quantize", "layout")
    target = Target("priced", "a processor", costs=dict.fromkeys(kinds, static_cost))
    model, samples = inverted_block()
    result = nc_onnx.quantize(model, data=samples, target=target, verify=False)
    assert groups_of(result.model) == groups


def test_an_excluded_layer_is_not_widened():
    config = StreamlineConfig(channels=True, nodes_to_exclude=["depthwise"])
    assert groups_of(nc_onnx.quantize(inverted_block()[0], None, config, verify=False).model) == 24


def test_the_report_names_the_rules_that_acted_and_omits_an_idle_streamline():
    model, samples = networks.encoder()
    report = nc_onnx.quantize(model, data=samples, verify=False).report
    assert "streamline" in report.recipe
    assert report.rewrites["gelu_tanh_form"] == op_types(model)["Erf"]
    assert "widen_depthwise" not in report.rewrites
    model, samples = networks.mlp()
    report = nc_onnx.quantize(model, data=samples, verify=False).report
    assert "streamline" not in report.recipe and not report.rewrites


def test_a_selector_of_gelus_nodes_applies_to_the_tanh_form():
    model, _ = gelu("product", opset=21)
    parts = [node.name for node in model.graph.node if node.op_type in ("Div", "Erf", "Add", "Mul")]
    config = HalfPrecisionConfig(nodes_to_quantize=parts) + StreamlineConfig()
    nodes = nc_onnx.quantize(model, None, config, verify=False).model.graph.node
    (tanh_form,) = (node for node in nodes if node.op_type == "Gelu")
    (cast,) = (node for node in nodes if node.output[0] == tanh_form.input[0])
    assert (cast.op_type, cast.attribute[0].i) == ("Cast", onnx.TensorProto.FLOAT16)


def convs_before_products():
    """Static Convs of 24 channels, then dynamic products. A GELU follows one of each."""
    text = """(float[1,8,16,16] x) => (float[1,64,8] y) {
        [up] a = Conv(x, wu) b = Relu(a)
        [depthwise] d = Conv<group = 24, pads = [1,1,1,1]>(b, taps) m = Relu(d)
        [down] c = Conv<strides = [2,2]>(m, wd)
        s1 = Div(c, root) e1 = Erf(s1) g1 = Add(e1, one) p1 = Mul(c, g1) h1 = Mul(p1, half)
        flat = Reshape(h1, shape) n = LayerNormalization(flat, gain)
        [hidden] h = MatMul(n, wh)
        s2 = Div(h, root) e2 = Erf(s2) g2 = Add(e2, one) p2 = Mul(h, g2) h2 = Mul(p2, half)
        [head] y = MatMul(h2, wy) }"""
    convs = {"wu": (24, 8, 1, 1), "taps": (24, 1, 3, 3), "wd": (64, 24, 1, 1)}
    numbers = {"root": 2**0.5, "one": 1.0, "half": 0.5, "shape": [1, 64, 64]}
    return written(text, wh=(64, 64), wy=(64, 8), gain=np.ones(64, "f"), **convs, **numbers)


def test_a_mixed_recipe_gets_the_rewrites_of_both_its_static_and_its_dynamic_layers():
    kinds = ("static_conv", "static_depthwise_odd", "static_call", "quantize", "layout")
    costs = dict.fromkeys(kinds, 0)
    target = Target("priced", "a processor", prefers={"reduce_range": True}, costs=costs)
    model, samples = convs_before_products()
    result = nc_onnx.quantize(model, data=samples, target=target, verify=False)
    assert "depthwise" in result.report.recipe["dynamic_quant"]["nodes_to_exclude"]
    assert groups_of(result.model) == 32
    kernels = optimized_op_types(load_model(result.model))
    assert kernels["FastGelu"] == 1 and not kernels["Tanh"]
    assert min(sqnr(model, result.model, samples)) > 25


@pytest.mark.parametrize(("also_static", "groups"), [([], 32), (["depthwise"], 24)])
def test_a_layer_counts_as_excluded_only_if_no_quantizer_takes_it(also_static, groups):
    model, samples = convs_before_products()
    config = {
        "dynamic_quant": {"nodes_to_exclude": ["up", "depthwise", "down"]},
        "static_quant": {"nodes_to_exclude": also_static},
        "streamline": {"channels": True},
    }
    result = nc_onnx.quantize(model, None, config, data=samples, verify=False)
    assert groups_of(result.model) == groups
