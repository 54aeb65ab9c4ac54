"""What quantize() does with no config."""

import numpy as np
import pytest
from onnx import numpy_helper

import nc_onnx
from tests.models import networks
from tests.models.builder import GraphBuilder, sqnr


@pytest.mark.parametrize(
    ("build", "quantizer", "plain"),
    [(networks.wide_resnet, "static_quant", 4), (networks.encoder, "dynamic_quant", 3)],
)
def test_it_beats_the_plain_algorithm_on_fast_kernels(build, quantizer, plain):
    model, samples = build()
    # The resnet's error is near the default tolerance, at which some layers would be raised.
    result = nc_onnx.quantize(model, data=samples, tolerance=0.07)
    baseline = nc_onnx.quantize(model, None, quantizer, data=samples, verify=False)
    assert quantizer in result.report.recipe and quantizer in result.report.description
    assert (
        min(sqnr(model, result.model, samples)) > min(sqnr(model, baseline.model, samples)) + plain
    )
    products = [layer for layer in result.report.layers if layer.op_type != "Gather"]
    # The encoder's products are too narrow to gain from integers.
    fast = [x for x in products if x.integer or x.reason == "at this size, float is faster"]
    assert sum(x.weights for x in fast) > 0.9 * sum(x.weights for x in products)


def mobile_network_with_float_activations():
    model, samples = networks.mobilenet()
    for node in model.graph.node:
        node.op_type = node.op_type.replace("HardSwish", "Elu")
    return model, samples


def test_a_mobile_network_stores_integers_and_computes_in_float():
    model, samples = mobile_network_with_float_activations()
    result = nc_onnx.quantize(model, data=samples)
    convs = [layer for layer in result.report.layers if layer.op_type == "Conv"]
    assert all(layer.form.startswith("weight_only") for layer in convs)
    assert min(sqnr(model, result.model, samples)) > 35


def test_held_out_samples_do_not_shape_the_model():
    model, samples = networks.mlp()
    changed = list(samples)
    changed[len(samples) // 2] = {"x": 3 * samples[0]["x"]}
    first, second = (nc_onnx.quantize(model, data=data) for data in (samples, changed))
    assert first.report.held_out and first.model == second.model
    assert first.report.outputs != second.report.outputs


@pytest.mark.parametrize("build", [networks.resnet, networks.mobilenet, networks.encoder])
def test_the_reported_recipe_makes_the_same_model(build):
    model, samples = build()
    result = nc_onnx.quantize(model, data=samples)
    again = nc_onnx.quantize(model, None, result.report.recipe, data=samples, verify=False)
    assert again.model == result.model


def test_exclusions_reach_every_part_of_the_recipe():
    model, samples = networks.resnet()
    name = next(node.name for node in model.graph.node if node.op_type == "Conv")
    report = nc_onnx.quantize(
        model, None, {"auto": {"nodes_to_exclude": [name]}}, data=samples
    ).report
    assert [layer.name for layer in report.layers if layer.form == "fp32"] == [name]


def test_without_data_it_says_that_nothing_was_measured():
    model, samples = networks.encoder()
    with pytest.warns(nc_onnx.NcOnnxWarning, match="not measured"):
        result = nc_onnx.quantize(model)
    assert list(result.report.recipe) == ["dynamic_quant", "streamline"]
    assert min(sqnr(model, result.model, samples)) > 20


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_statistics_stand_in_for_data(target):
    model, samples = networks.wide_resnet()
    options = {"target": target, "verify": False}
    earlier = nc_onnx.quantize(model, None, "static_quant", data=samples, **options)
    result = nc_onnx.quantize(model, statistics=earlier.statistics, **options)
    assert result.model == earlier.model


def test_a_table_as_long_as_a_hidden_layer_is_wide_is_no_vocabulary():
    g = GraphBuilder()
    looked_up = g.op("Gather", [g.const("positions", g.normal(1024, 16)), "x"], "looked_up")
    g.linear(g.op("Relu", [g.linear(looked_up, "up", 16, 1024)], "hidden"), "y", 1024, 16)
    model = g.model([g.value("x", (4,), 7)], [g.value("y", (4, 16))])
    assert list(nc_onnx.quantize(model, verify=False).report.recipe) == ["dynamic_quant"]


def test_adding_gptq_keeps_the_eight_bits_of_a_mobile_network():
    model, samples = mobile_network_with_float_activations()
    result = nc_onnx.quantize(model, None, {"auto": {}, "gptq": {}}, data=samples, verify=False)
    assert {layer.form for layer in result.report.layers} == {"weight_only int8"}


def test_a_classifier_may_read_the_mean_of_an_unclamped_convolution():
    g = GraphBuilder()
    features = g.conv(g.op("Relu", [g.conv("x", "first")], "hidden"), "features")
    g.linear(g.op("ReduceMean", [features], "mean", axes=[2, 3], keepdims=0), "y", 4, 8)
    model, samples = g.case((1, 4, 6, 6), {"y": (1, 8)})
    result = nc_onnx.quantize(model, data=samples, verify=False)
    assert min(sqnr(model, result.model, samples)) > 30


def test_safe_pairs_use_more_than_seven_bits_and_never_saturate():
    g = GraphBuilder()
    g.linear("x", "y", 513, 256)
    model, _ = g.case((64, 513), {"y": (64, 256)})
    samples = [{"x": g.rng.uniform(0.9, 1, (64, 513)).astype("f")} for _ in range(8)]
    # So little varies in these inputs that the default tolerance would raise the layer.
    result = nc_onnx.quantize(model, data=samples, verify=False, tolerance=0.5)
    tensors = map(numpy_helper.to_array, result.model.graph.initializer)
    levels = next(array for array in tensors if array.shape == (513, 256)).astype(int)
    assert np.abs(levels).max() > 100 and np.abs(levels[:512:2] + levels[1::2]).max() <= 128
    assert min(sqnr(model, result.model, samples)) > 45
