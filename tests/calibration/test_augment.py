"""ONNXRTAugment, ONNXModel and saved statistics."""

import copy
import json

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array

import nc_onnx
from nc_onnx import ConfigError, DataError, NcOnnxError, ONNXModel, ONNXRTAugment, Statistics
from tests.models import awkward, networks, traps
from tests.models.builder import GraphBuilder, op_types, run, sqnr, value
from tests.models.operator_cases import (
    CASES,
    IMAGE,
    INT8,
    PER_CHANNEL,
    q_config,
    quantizer_for,
    types_in,
)
from tests.paths import FIXTURES


def ranges_in(statistics):
    """The smallest and largest value that was seen in each tensor of the float model."""
    return {
        key.need.tensor: (summary.low, summary.high)
        for key, summary in statistics._summaries.items()
        if key.need.kind != "channels" and summary.usable and not key.rewrites
    }


def network(seed=0):
    g = GraphBuilder(seed)
    g.conv(g.op("Relu", [g.conv("x", "a")], "r"), "y")
    return g.case(IMAGE, {"y": IMAGE})


def augment_of(model, samples, types=("Conv",), **options):
    loader = None if samples is None else [(sample, 0) for sample in samples]
    return ONNXRTAugment(ONNXModel(model), loader, list(types), **options)


@pytest.mark.parametrize(
    ("selection", "options", "added"),
    [
        ({}, {}, {"x", "a_w", "a_b", "a", "r", "y_w", "y_b"}),
        ({}, {"activation_only": True}, {"a"}),
        ({"black_nodes": ["Conv_a"]}, {"weight_only": True}, {"y_w", "y_b"}),
        (
            {"black_nodes": ["Conv_a"], "white_nodes": ["Conv_a", "Relu_r"]},
            {"activation_only": True},
            {"a", "r"},
        ),
    ],
)
def test_augment_graph_adds_outputs_to_a_copy(selection, options, added):
    model, samples = network()
    before, augment = copy.deepcopy(model), augment_of(model, None, **selection)
    assert augment.augment_graph(**options) is None
    augmented = augment.augmented_model
    assert sorted(output.name for output in augmented.graph.output) == sorted({"y", *added})
    assert op_types(augmented) == op_types(model)
    onnx.checker.check_model(augmented, full_check=True)
    assert len(run(augmented, samples[0])) == len(added) + 1
    assert augment.model == model == before


@pytest.mark.parametrize("form", [lambda s: s, lambda s: s["x"], lambda s: [s["x"]]])
def test_intermediate_outputs_of_the_chosen_batches(form):
    model, samples = network()
    augment = augment_of(model, [form(s) for s in samples], ["Relu"], iterations=[1, 3])
    with pytest.raises(ConfigError, match="augment_graph"):
        augment.get_intermediate_outputs()
    augment.augment_graph()
    names, tensors = augment.get_intermediate_outputs()
    assert names == ["y", "a", "r"]
    np.testing.assert_allclose(tensors["y"], [run(model, samples[i])[0] for i in (1, 3)], atol=1e-5)
    np.testing.assert_array_equal(tensors["r"], np.maximum(tensors["a"], 0))
    assert augment.get_intermediate_outputs("naive")[1]["a"] == [
        [a.min(), a.max()] for a in tensors["a"]
    ]


def test_ranges_cover_batches_of_any_shape_and_skip_empty_ones():
    g = GraphBuilder()
    g.op("Neg", ["x"], "y", name="")
    model = g.model([value("x", ["n"])], [value("y", ["n"])])
    samples = [np.float32(values) for values in ([1, 2], [], [-3, 0, 1])]
    augment = augment_of(model, samples, ["Neg"])
    ranges = augment.dump_minmax()
    assert ranges == {"x": (-3, 2), "y": (-2, 3)}
    assert type(ranges["x"][0]) is float
    assert augment.get_intermediate_outputs("naive")[1]["x"] == [[1, 2], [-3, 1]]


@pytest.mark.parametrize("method", ["percentile", "kl", "mse"])
def test_other_observers_clip_an_outlier(method):
    g = GraphBuilder()
    g.op("Neg", ["x"], "y")
    model, x = g.model([value("x", ["n"])], [value("y", ["n"])]), g.normal(400_000)
    x[0] = 100
    augment = augment_of(model, [x], ["Neg"])
    assert 2 < augment.dump_minmax(method)["x"][1] < 100
    by_node = augment.dump_calibration({"Neg_y": {"activation": {"algorithm": method}}})
    assert by_node == augment.dump_calibration({}, method) != augment.dump_calibration({})


def test_parameters_take_their_type_from_the_producer():
    model, samples = network()
    augment = augment_of(model, samples)
    ranges = augment.dump_minmax()
    parameters = augment.dump_calibration({"Conv_y": {"activation": INT8}, "calib_iteration": 8})
    assert parameters["y"] == [0, pytest.approx(np.abs(ranges["y"]).max() / 127)]
    assert parameters["a"] == [0, pytest.approx(ranges["a"][1] / 255)]  # narrowed by the Relu
    assert [type(p) for name in "ya" for p in parameters[name]] == [
        np.int8,
        np.float32,
        np.uint8,
        np.float32,
    ]
    with pytest.raises(ValueError, match="None"):
        augment.calculate_quantization_params({}, None)
    thresholds = {"x": [-1, 3]}
    reduced = augment_of(model, None, reduce_range=True)
    assert reduced.calculate_quantization_params({}, thresholds)["x"] == [32, np.float32(4 / 127)]


def fused(**attributes):
    return make_node("FusedConv", ["x", "w"], ["c"], **attributes)


@pytest.mark.parametrize(
    ("last", "after", "low", "high", "expected"),
    [
        (None, None, 1, 51, (0, 0.2)),
        (None, None, -55, 200, (55, 1)),
        (None, None, 0, 0, (0, 1)),
        (None, make_node("Relu", ["c"], ["y"]), -9, 51, (0, 0.2)),
        (None, make_node("Clip", ["c", "low", "high"], ["y"]), -9, 51, (0, 2 / 255)),
        (None, make_node("Clip", ["c", "x", "high"], ["y"]), -55, 200, (55, 1)),
        (fused(activation="Relu"), None, -9, 51, (0, 0.2)),
        (fused(activation="Clip", activation_params=[0.0, 51.0]), None, 0, 3, (0, 0.2)),
    ],
)
def test_scale_and_zero_point(last, after, low, high, expected):
    augment = augment_of(CASES["Clip"][0]()[0], None)
    assert augment.calculate_scale_zeropoint(
        last, after, low, high, "asym", 2, 255
    ) == pytest.approx(expected)


def test_symmetric_uint8_is_centred_for_a_one_sided_range():
    augment = augment_of(network()[0], None)
    assert augment.calculate_scale_zeropoint(None, None, 0, 51, "sym", 2, 255) == [
        128,
        np.float32(0.4),
    ]
    with pytest.raises(DataError, match="No scale"):
        augment.calculate_scale_zeropoint(None, None, 0, np.inf, "sym", 2, 255)


def test_bad_arguments():
    model, samples = network()
    with pytest.raises(ConfigError, match="ONNXModel"):
        ONNXRTAugment(model, None, [])
    with pytest.raises(ConfigError, match="Did you mean 'Conv_a'"):
        augment_of(model, samples, white_nodes=["Conv_aa"]).augment_graph()
    with pytest.raises(DataError, match="dataloader"):
        augment_of(model, None).dump_minmax()
    with pytest.raises(NcOnnxError, match="NoSuchProvider"):
        augment_of(model, samples, backend=["NoSuchProvider"]).dump_minmax()


def test_dump_tensor_keeps_every_output_of_the_white_nodes():
    model, samples = CASES["Split"][0]()
    augment = augment_of(model, samples[:2], white_nodes=["Split_ab"])
    dump = augment.dump_tensor()
    assert list(dump) == ["activation"]
    assert [{node: list(t) for node, t in batch.items()} for batch in dump["activation"]] == [
        {"Split_ab": ["a", "b"]}
    ] * 2


def exported_network():
    """Its tensors are named as PyTorch names them."""
    g = GraphBuilder()
    features = g.op(
        "MaxPool", [g.conv("x", "/conv_output_0")], "/pool_output_0", kernel_shape=[2, 2]
    )
    features = g.op("Flatten", [features], "/flat_output_0")
    g.op("Tanh", [g.linear(features, "/fc_output_0", 100, 32)], "y")
    return g.case(IMAGE, {"y": [2, 32]})


@pytest.mark.parametrize(
    "form", ["qdq", "qlinearops", "dynamic", "matmul_nbits", "cast", "dequantize_linear"]
)
def test_a_quantized_model_dumps_real_values_under_the_original_names(form):
    model, samples = exported_network()
    white = [node.name for node in model.graph.node[:-1]]
    if form in ("qdq", "qlinearops", "dynamic"):
        config = q_config(
            model, PER_CHANNEL, quant_mode="dynamic" if form == "dynamic" else "static"
        )
        quantized = quantizer_for(
            model, samples, form.replace("dynamic", "qdq"), config
        ).quantize_model()
    else:
        config = {
            "rtn": {"weight_bits": 8 if form == "dequantize_linear" else 4, "weight_format": form}
        }
        quantized = nc_onnx.quantize(model, config=config, verify=False).model
    dumps = [
        augment_of(m, samples[:1], white_nodes=white).dump_tensor(weight=True)
        for m in (model, quantized)
    ]
    for expected, actual in ([d["activation"][0] for d in dumps], [d["weight"] for d in dumps]):
        assert {n: list(t) for n, t in actual.items()} == {n: list(t) for n, t in expected.items()}
        for node, tensors in expected.items():
            for name, array in tensors.items():
                assert np.linalg.norm(actual[node][name] - array) < 0.2 * np.linalg.norm(array)
    ranges = augment_of(quantized, samples, white_nodes=white).dump_minmax()
    assert ranges["x"] == pytest.approx(augment_of(model, samples).dump_minmax()["x"], abs=0.05)


def test_saved_statistics_replace_the_samples(tmp_path):
    model, samples = network()
    augment = augment_of(model, samples)
    ranges = augment.dump_minmax("percentile")
    augment.statistics.save(path := tmp_path / "statistics.json")
    onnx.save(model, tmp_path / "model.onnx")
    later = augment_of(tmp_path / "model.onnx", None)
    later.statistics = Statistics.load(path)
    assert later.dump_minmax("percentile") == ranges
    reused = nc_onnx.quantize(
        tmp_path / "model.onnx", config="static_quant", statistics=path, verify=False
    )
    assert (
        reused.model
        == nc_onnx.quantize(model, config="static_quant", data=samples, verify=False).model
    )


def test_statistics_never_describe_another_model():
    (model, samples), (other, _) = network(), network(seed=1)
    augment = augment_of(model, samples)
    before = augment.dump_minmax()["a"]
    with pytest.raises(DataError, match="another model"):
        nc_onnx.quantize(other, config="static_quant", statistics=augment.statistics)
    with pytest.raises(DataError, match="another model"):
        augment_of(other, samples).statistics = augment.statistics
    augment.model_wrapper.set_initializer("a_b", [100] * 4)
    assert augment.dump_minmax()["a"][0] > before[1]


def batch_norm_after_matmul():
    g = GraphBuilder()
    biased = g.op("Add", [g.linear("x", "product"), g.const("b", g.normal(16))], "biased")
    parameters = [g.const(name, g.rng.uniform(2, 5, 16)) for name in ("g", "beta", "mean", "var")]
    g.linear(g.op("BatchNormalization", [biased, *parameters], "normal"), "y")
    return g.case([4, 16], {"y": [4, 16]})


ODD_MODELS = {
    "matmul_norm": batch_norm_after_matmul,
    **awkward.CASES,
    **traps.CASES,
    "resnet": networks.resnet,
    "encoder": networks.encoder,
}


@pytest.mark.parametrize("case", ODD_MODELS)
def test_ranges_of_a_raw_model_hold_for_its_normalised_form(case):
    model, samples = ODD_MODELS[case]()
    augment = augment_of(model, samples[:2], op_types(model))
    augment.dump_minmax()
    raw = ranges_in(augment.statistics)
    result = nc_onnx.quantize(model, config="static_quant", data=samples[:2], verify=False)
    measured = ranges_in(result.statistics)
    for name in raw.keys() & measured.keys():
        assert raw[name] == pytest.approx(measured[name], rel=0.01, abs=1e-3), name


@pytest.mark.parametrize("build", [networks.resnet, batch_norm_after_matmul])
def test_statistics_from_before_batch_norm_folding_give_the_same_model(build):
    model, samples = build()
    augment = augment_of(model, samples, op_types(model))
    augment.dump_minmax()
    fresh, reused = (
        nc_onnx.quantize(model, config="static_quant", data=samples, verify=False, statistics=known)
        for known in (None, augment.statistics)
    )
    assert min(sqnr(fresh.model, reused.model, samples)) > 35


def test_statistics_of_format_version_1_still_load(tmp_path):
    statistics = Statistics.load(FIXTURES / "statistics-v1.json")
    assert ranges_in(statistics) == {"x": (-1, 2), "y": (-2, 1)}
    statistics.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(
        (FIXTURES / "statistics-v1.json").read_text()
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "Upgrade"),
        ("histogram", "sketch", "Unknown kind"),
        ("[1, 1]", "[1]", "length"),
        ("{", "", "not a file of"),
    ],
)
def test_damaged_statistics_are_refused(tmp_path, old, new, message):
    (path := tmp_path / "bad.json").write_text(
        (FIXTURES / "statistics-v1.json").read_text().replace(old, new)
    )
    with pytest.raises(DataError, match=message):
        Statistics.load(path)


def test_edits_to_the_callers_proto_survive_calibration():
    model, samples = network()
    augment = augment_of(model, samples)
    augment.dump_minmax()
    model.graph.node[1].op_type = "Tanh"
    assert types_in(augment.model_wrapper.model) == ["Conv", "Tanh", "Conv"]


def test_the_wrapper_edits_sorts_prunes_and_saves(tmp_path):
    model, samples = network()
    expected, wrapper = run(model, samples[0])[0], ONNXModel(model)
    relu = wrapper.get_node("Relu_r")
    assert [n.name for n in (*wrapper.get_parents(relu), *wrapper.get_children(relu))] == [
        "Conv_a",
        "Conv_y",
    ]
    wrapper.remove_nodes([relu])
    wrapper.add_nodes([make_node("Max", ["a", "zero"], ["r"]), make_node("Neg", ["a"], ["spare"])])
    wrapper.add_initializers(from_array(np.float32(0), name) for name in ("zero", "unused"))
    wrapper.topological_sort()
    wrapper.remove_unused_constant()
    onnx.checker.check_model(model, full_check=True)
    assert wrapper.get_initializer("unused") is None
    assert "Neg" in types_in(model)
    assert to_array(wrapper.get_initializer("zero")) == 0
    wrapper.save(path := tmp_path / "saved.onnx")
    np.testing.assert_allclose(run(onnx.load(path), samples[0])[0], expected, atol=1e-5)
    with pytest.raises(NcOnnxError):
        ONNXModel(ONNXModel(path)).save(path)
