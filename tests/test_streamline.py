"""The float rewrites that make a quantized transformer faster keep what it computes."""

import numpy as np
import pytest

import nc_onnx
from nc_onnx.graph.loading import load_model
from nc_onnx.runtime.kernels import optimized_op_types
from nc_onnx_algorithms import CLEConfig, StreamlineConfig
from tests.models import networks
from tests.models.builder import GraphBuilder, op_types, run, sqnr, value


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


def masked_scores(rows):
    g, names = GraphBuilder(), [f"s{index}" for index in range(len(rows))]
    for name in names:
        masked = g.op("Add", ["mask", g.linear(name, f"{name}_scores", 5, 5)], f"{name}_masked")
        g.op("Softmax", [masked], f"{name}_y", axis=-1)
    shapes = {name: [2, 3, count, 5] for name, count in zip(names, rows, strict=True)}
    inputs = [value(name, shape) for name, shape in {**shapes, "mask": [2, 1, 1, 5]}.items()]
    return g.model(inputs, [value(f"{name}_y", shape) for name, shape in shapes.items()])


@pytest.mark.parametrize(
    ("rows", "expansions"),
    [(["a", "a"], 1), (["a", "b"], 0), (["a", "b", "b", "a"], 2), ([None] * 2, 0)],
)
def test_a_mask_is_expanded_once_for_each_number_of_queries(rows, expansions):
    model, random = masked_scores(rows), np.random.default_rng(0)
    result = streamlined(model)
    assert op_types(result)["Expand"] == expansions
    assert not op_types(streamlined(model, masks=False))["Expand"]
    feed = {"mask": random.normal(size=(2, 1, 1, 5)).astype("f")}
    for index, name in enumerate(rows):
        count = {"a": 4, "b": 7, None: 2 + index}[name]
        feed[f"s{index}"] = random.normal(size=(2, 3, count, 5)).astype("f")
    for got, want in zip(run(result, feed), run(model, feed), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-6)


def test_the_default_recipe_streamlines_an_encoder_for_the_cpu_only():
    model, samples = networks.encoder()
    result = nc_onnx.quantize(model, data=samples, verify=False)
    kernels = optimized_op_types(load_model(result.model))
    assert kernels["FastGelu"] == op_types(model)["Erf"] and not kernels["Erf"]
    portable = nc_onnx.quantize(model, data=samples, target="onnx", verify=False)
    assert "streamline" not in portable.report.recipe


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
