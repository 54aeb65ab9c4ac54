"""The default weighs what a form costs in loss against what it saves."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import nc_onnx
from nc_onnx.plugin import Stage, register_stage
from tests.models import networks
from tests.models.builder import GraphBuilder, run_all, sqnr
from tests.models.tuning_models import planted


def forms(result):
    return {layer.name: layer.form for layer in result.report.layers}


@pytest.mark.parametrize("hidden", [False, True])
def test_rare_scores_keep_their_confidence(hidden):
    """One pixel of each picture is an object, and its values are the largest in every layer."""
    g = GraphBuilder()
    signs = np.sign(g.normal(40, 32))
    mixing = np.linalg.qr(g.normal(32, 32))[0]
    x = g.op("Relu", [g.op("Conv", ["x", g.const("mixing", mixing[..., None, None])], "a")], "h")
    if hidden:
        same = g.const("same", np.eye(32)[..., None, None])
        x = g.op("Relu", [g.op("Conv", [x, same], "b")], "k")
    head = [g.const("w", 0.28 * signs[..., None, None]), g.const("bias", [-9.0] + [-12.0] * 39)]
    g.op("Sigmoid", [g.op("Conv", [x, *head], "logits")], "y")
    model, _ = g.case((1, 32, 64, 64), {"y": (1, 40, 64, 64)})
    pictures = 0.3 * g.normal(24, 1, 32, 64, 64)
    pictures[:, 0, :, 20, 20] = mixing.T @ (2.7 * signs[0]) * 16 / (signs[0] > 0).sum()
    samples = [{"x": picture} for picture in pictures]
    quantized = nc_onnx.quantize(model, data=samples[:16], verify=False).model
    want, got = (np.array(run_all(m, samples[16:]))[:, 0, 0, 0, 20, 20] for m in (model, quantized))
    assert want.min() > 0.85
    np.testing.assert_allclose(got, want, atol=0.05)


def test_a_tiny_table_stays_precise():
    g = GraphBuilder()
    words = g.op("Gather", [g.const("words", g.normal(4000, 64)), "x"], "by_word", name="words")
    kind = g.op("Mod", ["x", g.const("two", 2, np.int64)], "kind")
    kinds = g.op("Gather", [g.const("kinds", g.normal(2, 64)), kind], "by_kind", name="kinds")
    g.linear(g.op("Add", [words, kinds], "sum"), "y", 64, 64)
    model = g.model([g.value("x", (16,), 7)], [g.value("y", (16, 64))])
    samples = [{"x": g.rng.integers(0, 4000, 16)} for _ in range(8)]
    found = forms(nc_onnx.quantize(model, data=samples, verify=False))
    assert found["kinds"] == "fp32" and "int8" in found["words"]


def test_without_data_the_product_after_a_gelu_stays_on_integers_and_is_accurate():
    g = GraphBuilder()
    active = g.op("Gelu", [g.linear("x", "up", 256, 512)], "active")
    g.linear(active, "y", 512, 256)
    model, samples = g.case((32, 256), {"y": (32, 256)}, opset=20)
    for sample in samples:
        sample["x"][0] *= 50
    safe, plain = (nc_onnx.quantize(model, None, c, verify=False) for c in (None, "dynamic_quant"))
    assert sorted(forms(safe).values()) == ["dynamic int8", "dynamic int8"]
    assert sqnr(model, safe.model, samples)[0] > sqnr(model, plain.model, samples)[0]


@pytest.mark.parametrize("has_data", [False, True])
def test_columns_in_different_units_are_seen_in_the_weights(has_data):
    g, units = GraphBuilder(), np.geomspace(0.01, 1000, 16, dtype="f")
    first = g.op("MatMul", ["x", g.const("w", g.matrix(16, 128) / units[:, None])], "first")
    g.linear(g.op("Relu", [first], "active"), "y", 128, 128)
    model, samples = g.case((32, 16), {"y": (32, 128)})
    samples = [{"x": sample["x"] * units} for sample in samples]
    result = nc_onnx.quantize(model, data=samples if has_data else None, verify=False)
    assert sqnr(model, result.model, samples)[0] > 30


@pytest.mark.parametrize("channels", [3, 8])
def test_a_convolutions_safe_pairs_follow_the_kernels_order(channels):
    g = GraphBuilder()
    g.conv("x", "y", channels, 16)
    model, samples = g.case((1, channels, 8, 8), {"y": (1, 16, 8, 8)})
    config = {"static_quant": {"safe_pairs": True}, "gptq": {}}
    result = nc_onnx.quantize(model, None, config, data=samples, verify=False)
    tensors = map(numpy_helper.to_array, result.model.graph.initializer)
    levels = next(array for array in tensors if array.ndim == 4).astype(int)
    summed = levels.transpose(0, 2, 3, 1).reshape(16, -1)
    assert np.abs(levels).max() > 100 and np.abs(summed[:, :-1:2] + summed[:, 1::2]).max() <= 128
    assert min(sqnr(model, result.model, samples)) > 33


def test_few_samples_do_not_narrow_channels_that_they_left_quiet():
    g = GraphBuilder()
    hidden = g.op("Relu", [g.conv("x", "first", 16, 32)], "hidden")
    g.conv(g.op("Relu", [g.conv(hidden, "second", 32, 32)], "more"), "y", 32, 16)
    model, _ = g.case((1, 16, 8, 8), {"y": (1, 16, 8, 8)})
    samples = [
        {"x": g.normal(1, 16, 8, 8) * g.rng.lognormal(0, 0.7, (16, 1, 1)).astype("f")}
        for _ in range(48)
    ]
    plain = {"static_quant": {"calibrate_method": "mse"}}
    smoothed, alone = (
        sqnr(model, nc_onnx.quantize(model, None, c, data=samples[:8]).model, samples[8:])[0]
        for c in ({"smooth_quant": {"alpha": "per_channel"}, **plain}, plain)
    )
    assert smoothed > alone - 0.5


def test_builds_of_one_fit_do_not_change_each_other(request):
    """Steps of the released kind, which know nothing of `select`'s limit or of being run again."""
    request.addfinalizer(lambda: nc_onnx.algos_mapping.pop("meddling"))

    @register_stage("meddling", Stage.CORRECT)
    def widen(context, config):
        for layer in filter(context.plan.weight_spec, context.layers()):
            weight = context.plan.weight(layer)
            context.set_weight(
                layer,
                type(weight)(weight.spec, weight.levels, weight.scale * 1.003, weight.zero_point),
            )

    def twice(search):
        first = search.run({"static_quant": {}, "gptq": {}, "meddling": {}})
        search.run(search.raised(first, {"layer2": "fp32", "layer3": "float_compute"}))
        trials.append(search.run(search.raised(first, {"layer2": "fp32"})))

    (model, samples), trials = planted(5, (2,)), []
    nc_onnx.tune(model, data=samples, strategy=twice)
    alone = nc_onnx.tune(model, None, trials[0].recipe, data=samples, max_trials=1)
    assert trials[0].loss == pytest.approx(alone.best.loss, rel=1e-3)


@pytest.mark.parametrize("build", [networks.resnet, networks.encoder])
def test_equal_inputs_give_equal_models_with_any_threads(build):
    model, samples = build()
    one, two = (nc_onnx.quantize(model, data=samples, threads=n, verify=False) for n in (1, 2))
    assert forms(one) == forms(two)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_pool_after_a_float_layer_is_not_moved_onto_the_slow_integer_kernel(form, tmp_path):
    g = GraphBuilder()
    active = g.op("Relu", [g.conv("x", "stem")], "active")
    g.conv(g.op("MaxPool", [active], "pooled", kernel_shape=[2, 2], strides=[2, 2]), "y")
    model, samples = g.case((1, 4, 8, 8), {"y": (1, 4, 4, 4)})
    static = {"quant_format": form, "nodes_to_exclude": [model.graph.node[0].name]}
    result = nc_onnx.quantize(model, None, {"static_quant": static}, data=samples, verify=False)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(result.model.SerializeToString(), options)
    order = [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]
    assert order.index("MaxPool") < order.index("QuantizeLinear") and "QLinearConv" in order
    assert sqnr(model, result.model, samples)[0] > 30


def test_a_convolution_that_is_a_small_part_of_the_work_gets_no_fixed_scale():
    g = GraphBuilder()
    tokens = g.op(
        "Reshape", [g.conv("x", "patches", 64, 64), g.const("rows", [-1, 64], np.int64)], "t"
    )
    g.linear(g.op("Relu", [g.linear(tokens, "up", 64, 2048)], "active"), "y", 2048, 2048)
    model, samples = g.case((1, 64, 8, 8), {"y": (64, 2048)})
    result = nc_onnx.quantize(model, data=samples[:2], verify=False)
    assert "static_quant" not in result.report.recipe


def test_a_tiny_networks_one_region_keeps_its_first_convolution():
    g = GraphBuilder()
    first = g.op("Relu", [g.conv("x", "stem", 3, 32)], "first")
    g.conv(g.op("Relu", [g.conv(first, "middle", 32, 32)], "second"), "y", 32, 32)
    model, samples = g.case((1, 3, 16, 16), {"y": (1, 32, 16, 16)})
    report = nc_onnx.quantize(model, data=samples).report
    assert "3 of 3 layers gain most from fixed scales" in report.description
    assert all(x.integer or x.reason == "more precise at next to no cost" for x in report.layers)
