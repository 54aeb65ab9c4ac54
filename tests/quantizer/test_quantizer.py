"""Quantizer's methods, called singly and in sequence with NodeProtos."""

import copy

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array, to_array

from nc_onnx import ConfigError, NcOnnxWarning, ONNXModel, QuantizationMode, Quantizer, QuantType
from nc_onnx.graph.loading import load_model
from nc_onnx.graph.saving import to_proto
from nc_onnx.numerics.grid import Grid
from nc_onnx.numerics.weights import WeightSpec
from nc_onnx.ops.targets import get_target
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan
from nc_onnx.quantizer.quantizer import apply_plan
from tests.models.builder import GraphBuilder, op_types, run, sqnr, value
from tests.models.operator_cases import (
    CASES,
    IMAGE,
    INT8,
    PER_CHANNEL,
    UINT8,
    calibrate,
    q_config,
    quantizer_for,
    types_in,
)

STEPS = (
    "insert_qdq",
    "remove_redundant_pairs",
    "convert_qdq_to_operator_oriented",
    "merge_dedicated_qdq_pair",
)


def two_convs(opset=13):
    g = GraphBuilder()
    g.conv(g.conv("x", "a"), "y")
    return g.case(IMAGE, {"y": IMAGE}, opset)


def arrays(model):
    return {tensor.name: to_array(tensor) for tensor in model.graph.initializer}


def queued(quantizer):
    return [node.op_type for node in quantizer.new_nodes]


def check(model, quantized, samples, floor=25):
    onnx.checker.check_model(quantized, full_check=True)
    assert min(sqnr(model, quantized, samples)) > floor


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("mode", ["qdq", "qlinearops"])
def test_each_step_leaves_a_working_model_in_the_callers_proto(mode, opset, caplog):
    model, samples = two_convs(opset)
    config, edited = q_config(model, PER_CHANNEL), copy.deepcopy(model)
    parameters = calibrate(model, samples, config)
    quantizer = Quantizer(edited, config, mode, True, parameters, ["Conv"], reduce_range=True)
    counts = []
    for step in STEPS:
        getattr(quantizer, step)()
        check(model, edited, samples)
        counts.append(op_types(edited)["QuantizeLinear"])
    assert counts == ([4, 3, 3, 3] if mode == "qdq" else [4, 3, 1, 1])
    assert quantizer.model.model is edited
    whole = quantizer_for(model, samples, mode, config).quantize_model()
    assert sqnr(whole, edited, samples) == [np.inf]
    assert not caplog.records


def test_repeating_the_steps_changes_nothing():
    quantizer = quantizer_for(*CASES["Relu"][0]())
    once = op_types(quantizer.quantize_model())
    assert op_types(quantizer.quantize_model()) == once


def test_a_path_or_a_wrapper_is_accepted_and_the_file_is_not_changed(tmp_path):
    model, samples = two_convs()
    onnx.save(model, path := tmp_path / "model.onnx")
    config = {**q_config(model), "calib_iteration": 1}
    parameters = calibrate(model, samples, config)
    for source in (str(path), ONNXModel(path)):
        quantizer = Quantizer(
            source, config, QuantizationMode.QLinearOps, True, parameters, ["Conv"]
        )
        assert op_types(quantizer.quantize_model())["QLinearConv"] == 2
    assert op_types(source.model)["QLinearConv"] == 2
    assert onnx.load(path) == model


def test_ir_version_3_with_initializers_as_inputs():
    model, samples = two_convs(opset=8)
    model.ir_version = 3
    model.graph.input.extend(value(t.name, list(t.dims)) for t in model.graph.initializer)
    quantizer = quantizer_for(model, samples)
    quantizer.insert_qdq()
    check(model, quantizer.model.model, samples)
    assert quantizer.check_opset_version() == quantizer.opset_version == 11
    assert quantizer.model.input() == ["x"]


def test_the_default_domain_must_be_imported_once():
    model, _ = two_convs()
    model.opset_import.add(domain="ai.onnx", version=12)
    with pytest.raises(ValueError, match="exactly once"):
        Quantizer(model, {}, "qdq", True, {}, [])


def test_predicates_follow_the_config_before_and_after_renaming():
    g = GraphBuilder()
    g.conv(g.conv(g.conv(g.conv(g.conv("x", "a"), "a_quant"), "c"), "d"), "y")
    model, samples = g.case(IMAGE, {"y": IMAGE})
    config = {
        "Conv_a": q_config(model)["Conv_a"],
        "Conv_c": q_config(model, quant_mode="dynamic")["Conv_c"],
        "Conv_d": "fp16",
        "Conv_y": "fp32",
    }
    quantizer = quantizer_for(model, samples, config=config, fallback_list=["fp32", "fp16"])
    for _ in range(2):
        nodes = [node for node in quantizer.model.nodes() if node.op_type == "Conv"]
        assert [quantizer.should_quantize(n) for n in nodes] == [True, False, True, False, False]
        assert [quantizer.should_convert(n) for n in nodes] == [False, False, True, False, False]
        assert [quantizer.should_cast(n) for n in nodes] == [True, False, True, True, False]
        quantizer.insert_qdq()
    quantized = quantizer.quantize_model()
    check(model, quantized, samples)
    assert arrays(quantized)["a_quant_w"].dtype == np.float32


def test_a_node_without_a_name_is_known_by_its_output():
    model, samples = two_convs()
    for node in model.graph.node:
        node.name = ""
    named = Quantizer(copy.deepcopy(model), {}, "qdq", True, {}, []).quantize_model()
    quantizer = quantizer_for(model, samples, config=q_config(named))
    assert quantizer.should_quantize(model.graph.node[1])
    check(model, quantizer.quantize_model(), samples)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mode": "qdg"}, "Did you mean 'qdq'"),
        ({"quantization_params": {}}, "no .zero_point, scale. for the tensor 'x'"),
        ({"quantization_params": {"x": [np.uint8(0)]}}, "must be .zero_point, scale."),
        ({"quantization_params": {"x": [np.float32(0.1), np.uint8(3)]}}, "Expected a zero point"),
        ({"quantization_params": {"x": [np.uint8(0), "big"]}}, "finite positive scale"),
        ({"q_config": {"Conv_a": "fp16"}}, "fallback_list"),
        ({"q_config": {"Conv_a": {"weight": {"scheme": "symm"}}}}, "Did you mean 'sym'"),
    ],
)
def test_bad_arguments_are_value_errors(changes, message):
    model, _ = two_convs()
    arguments = {"q_config": q_config(model), "mode": "qdq", "quantization_params": None, **changes}
    with pytest.raises(ValueError, match=message):
        Quantizer(model, static=True, op_types_to_quantize=["Conv"], **arguments).quantize_model()


def test_a_misspelt_node_name_is_reported():
    with pytest.warns(NcOnnxWarning, match="Did you mean 'Conv_a'"):
        Quantizer(two_convs()[0], {"Conv_aa": "fp32"}, "qdq", True, None, [])


def test_unlisted_types_get_symmetric_int8_weights_and_reduce_range_halves_them():
    model, samples = two_convs()
    config = q_config(model, UINT8)
    parameters = calibrate(model, samples, config)
    for types, reduced, expected in (
        ([], False, ("int8", 127)),
        ([], True, ("int8", 64)),
        (["Conv"], True, ("uint8", 127)),
    ):
        quantizer = Quantizer(
            copy.deepcopy(model), config, "qdq", True, parameters, types, reduce_range=reduced
        )
        levels = arrays(quantizer.quantize_model())["a_w_quantized"]
        assert (levels.dtype.name, np.abs(levels.astype(int)).max()) == expected


@pytest.mark.parametrize("mode", ["qdq", "qlinearops"])
def test_tensors_quantized_by_hand_are_kept_by_quantize_model(mode):
    model, samples = two_convs()
    quantizer, node = quantizer_for(model, samples, mode), model.graph.node[0]
    assert quantizer.quantize_inputs(node, [0]) is None
    assert queued(quantizer) == ["QuantizeLinear", "DequantizeLinear"]
    quantizer.quantize_weights_per_channel(node, [1], 3, "sym", 0)
    assert [(a.name, a.i) for a in quantizer.new_nodes[-1].attribute] == [("axis", 0)]
    quantizer.quantize_bias_tensor(node)
    quantizer.quantize_outputs(node)
    assert len(quantizer.new_nodes) == 6
    entry = quantizer.quantized_value_map["a"]
    assert (entry.q_name, entry.scale_name, entry.zp_name) == (
        "a_quantized",
        "a_scale",
        "a_zero_point",
    )
    quantized = quantizer.quantize_model()
    check(model, quantized, samples)
    stored = arrays(quantized)
    assert (stored["a_w_scale"].shape, stored["y_w_scale"].shape) == ((4,), ())
    assert op_types(quantized)["QLinearConv"] == (0 if mode == "qdq" else 2)


def test_constants_can_take_the_activations_type():
    model, samples = two_convs()
    for use_weight_type, dtype in ((True, np.int8), (False, np.uint8)):
        quantizer = quantizer_for(model, samples)
        quantizer.quantize_inputs(model.graph.node[0], initializer_use_weight_qType=use_weight_type)
        assert arrays(quantizer.model.model)["a_w_quantized"].dtype == dtype


def test_direct_int8_reuses_the_first_inputs_parameters():
    model, samples = CASES["Add"][0]()
    quantizer, add = quantizer_for(model, samples), model.graph.node[-1]
    quantizer.quantize_inputs(add, direct_int8=True)
    quantizer.quantize_outputs(add, direct_int8=True)
    stored = arrays(quantizer.model.model)
    assert stored["a_scale"] == stored["b_scale"] == stored["y_scale"]


def test_dynamic_outputs_stay_float_and_the_bias_is_rounded_in_the_graph():
    model, samples = two_convs()
    node = model.graph.node[0]
    config = {node.name: q_config(model, quant_mode="dynamic")[node.name]}
    quantizer = quantizer_for(model, samples, config=config)
    quantizer.quantize_outputs(node)
    assert not quantizer.new_nodes
    quantizer.quantize_inputs(node, [0, 1])
    quantizer.quantize_bias_tensor(node)
    assert {"DynamicQuantizeLinear", "Round"} <= set(queued(quantizer))
    check(model, quantizer.quantize_model(), samples)


def test_the_bias_is_int32_at_the_product_of_the_scales():
    model, samples = two_convs()
    quantizer = quantizer_for(model, samples, reduce_range=False)
    with pytest.raises(ConfigError, match="before its bias"):
        quantizer.quantize_bias("a_b", "x", "a_w")
    names = quantizer.quantize_weight_per_channel("a_w", 3, "sym", 0)
    assert names == ("a_w_quantized", "a_w_zero_point", "a_w_scale")
    name, entry = quantizer.quantize_bias("a_b", "x", "a_w", beta=0.5)
    stored, floats = arrays(quantizer.model.model), arrays(model)
    np.testing.assert_allclose(
        stored["a_w_scale"], np.abs(floats["a_w"]).max((1, 2, 3)) / 127, 1e-6
    )
    scale = quantizer.quantization_params["x"][1] * stored["a_w_scale"] * 0.5
    np.testing.assert_allclose(stored[entry.scale_name], scale, 1e-6)
    np.testing.assert_array_equal(stored[name], np.rint(floats["a_b"] / scale))
    assert stored[name].dtype == np.int32
    assert not stored[entry.zp_name].any()


@pytest.mark.parametrize("weight", [INT8, PER_CHANNEL])
def test_a_huge_bias_does_not_overflow(weight):
    g = GraphBuilder()
    g.op("Conv", ["x", g.const("w", g.kernel(4, 4, 1) * 1e-7), g.const("b", [9, -7, 5, 3])], "y")
    model, samples = g.case(IMAGE, {"y": IMAGE})
    quantizer = quantizer_for(model, samples, "qlinearops", q_config(model, weight))
    check(model, quantizer.quantize_model(), samples, floor=40)


def test_weight_queries():
    model, samples = CASES["Reshape"][0]()
    quantizer = quantizer_for(model, samples)
    assert [quantizer.is_valid_quantize_weight(n) for n in ("c_w", "ints2", "c")] == [
        True,
        False,
        False,
    ]
    quantizer.quantize_outputs(model.graph.node[0])
    assert quantizer.is_valid_quantize_weight("c")
    with pytest.raises(ValueError, match="not a float32 initializer"):
        quantizer.quantize_weight_per_channel("c", 3, "sym", 0)
    with pytest.raises(ValueError, match="no axis 4"):
        quantizer.quantize_weight_per_channel("c_w", 3, "sym", 4)
    assert Quantizer.tensor_proto_to_array(from_array(np.float32([1, 2]))).tolist() == [1, 2]
    with pytest.raises(ValueError, match="float32"):
        Quantizer.tensor_proto_to_array(from_array(np.float16([1])))


def test_get_bias_add_nodes_adds_along_the_channel_axis():
    model, samples = two_convs()
    quantizer = quantizer_for(model, samples)
    assert quantizer.get_bias_add_nodes(model.graph.node[0], "a_w", "x", "a_b") == "a_bias_add"
    assert queued(quantizer) == ["Reshape", "Add"]
    edited = quantizer.model.model
    edited.graph.node.extend(quantizer.new_nodes)
    edited.graph.output.append(value("a_bias_add", IMAGE))
    expected = samples[0]["x"] + arrays(model)["a_b"][:, None, None]
    np.testing.assert_array_equal(run(edited, samples[0])[1], expected)
    quantizer.new_nodes = []
    assert not queued(quantizer)


def test_dequantize_tensor_writes_the_float_name():
    model, samples = two_convs()
    quantizer = quantizer_for(model, samples)
    quantizer.quantize_weight_per_channel("a_w", 3, "sym", 0)
    quantizer.dequantize_tensor(model.graph.node[0], "a_w")
    (node,) = quantizer.new_nodes
    assert (node.input[0], node.output) == ("a_w_quantized", ["a_w"])
    quantizer.remove_redundant_pairs()
    assert "a_w" not in arrays(quantizer.model.model)
    check(model, quantizer.model.model, samples)


@pytest.mark.parametrize(
    ("fallback", "dtype", "floor", "ceiling"), [("fp16", 10, 55, 90), ("bf16", 16, 40, 60)]
)
def test_fallbacks_cast_and_cancelling_casts_are_removed(fallback, dtype, floor, ceiling):
    model, samples = two_convs(opset=11)
    config = dict.fromkeys(["Conv_a", "Conv_y"], fallback)
    quantizer = Quantizer(copy.deepcopy(model), config, "qdq", True, None, [], ["fp32", fallback])
    quantizer.insert_qdq()
    before = op_types(quantizer.model.model)["Cast"]
    cast = quantizer.quantize_model()
    check(model, cast, samples, floor)
    assert sqnr(model, cast, samples)[0] < ceiling
    assert op_types(cast)["Cast"] == before - 2
    assert {tensor.data_type for tensor in cast.graph.initializer} == {dtype}


def test_dtype_cast_alone_raises_the_opset_and_can_change_the_interface():
    model, samples = two_convs(opset=11)
    quantizer = Quantizer(copy.deepcopy(model), {}, "qdq", True, None, [])
    quantizer.dtype_cast(model.graph.node[0], "bf16")
    check(model, quantizer.quantize_model(), samples, floor=40)
    quantizer = Quantizer(copy.deepcopy(model), {}, "qdq", True, None, [])
    for node in model.graph.node:
        quantizer.dtype_cast(node, "fp16", keep_io_types=False)
    (result,) = run(quantizer.quantize_model(), {"x": samples[0]["x"].astype(np.float16)})
    assert result.dtype == np.float16
    np.testing.assert_allclose(result, run(model, samples[0])[0], atol=0.02)


def test_pairs_are_merged_or_dedicated_to_each_consumer():
    model, samples = CASES["Add"][0]()
    results = [
        quantizer_for(model, samples, dedicated_qdq_pair=d).quantize_model() for d in (False, True)
    ]
    assert [sum("x" in node.input for node in m.graph.node) for m in results] == [1, 2]
    check(*results, samples, floor=35)


def test_pairs_on_weights_and_float_outputs():
    model, samples = two_convs()
    options = {"add_qdq_pair_to_weight": True, "optypes_to_exclude_output_quant": ["Conv"]}
    quantized = quantizer_for(model, samples, **options).quantize_model()
    check(model, quantized, samples)
    assert arrays(quantized)["a_w"].dtype == np.float32
    assert types_in(quantized)[-1] == "Conv"


@pytest.mark.parametrize("case", ["Relu", "Clip"])
def test_a_clamp_stays_if_its_producers_range_is_wider(case):
    model, samples = CASES[case][0]()
    parameters = {**calibrate(model, samples, {}), "c": [np.uint8(128), np.float32(0.04)]}
    quantized = quantizer_for(model, samples, "qlinearops", parameters=parameters).quantize_model()
    check(model, quantized, samples)
    assert run(quantized, samples[0])[0].min() == 0


def test_a_requantization_to_another_scale_is_kept():
    g, zero = GraphBuilder(), "zero"
    g.const(zero, 128, np.uint8)
    source = "x"
    for output, scale in (("a", 0.05), ("b", 0.05), ("y", 0.5)):
        parameters = [g.const(f"{output}_s", scale), zero]
        levels = g.op("QuantizeLinear", [source, *parameters], f"{output}_q")
        source = g.op("DequantizeLinear", [levels, *parameters], output)
    model, samples = g.case(IMAGE, {"y": IMAGE})
    result = Quantizer(copy.deepcopy(model), {}, "qdq", True, None, []).quantize_model()
    assert [n.name for n in result.graph.node if n.op_type == "QuantizeLinear"] == [
        "QuantizeLinear_a_q",
        "QuantizeLinear_y_q",
    ]
    np.testing.assert_allclose(run(result, samples[0])[0], samples[0]["x"], atol=0.28)


def test_gather_output_is_read_with_the_tables_scale():
    model, samples = CASES["Gather-narrow"][0]()
    parameters = {"y": [np.uint8(3), np.float32(5)]}
    quantizer = quantizer_for(model, samples, "qlinearops", parameters=parameters)
    check(model, quantizer.quantize_model(), samples, floor=30)


def test_a_gathered_constant_that_another_node_also_reads():
    g = GraphBuilder()
    weight = g.const("w", g.normal(2, 4, 6, 6))
    rows = g.op("Gather", [weight, g.const("order", [1, 0], np.int64)], "rows")
    g.op("Add", [g.op("Add", ["x", weight], "sum"), rows], "y")
    model, samples = g.case(IMAGE, {"y": IMAGE})
    check(model, quantizer_for(model, samples, "qlinearops").quantize_model(), samples)


def weight_only_plan():
    entry = NodePlan(Mode.WEIGHT_ONLY, WeightSpec(Grid(QuantType.QInt8, symmetric=True)))
    return Plan(get_target("cpu"), {"MatMul_y": entry})


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_a_plan_stands_in_for_q_config_with_any_number_of_threads(threads):
    g = GraphBuilder()
    g.linear("x", "y", 256, 256)
    proto, samples = g.case([2, 256], {"y": [2, 256]})
    model = load_model(proto)
    apply_plan(model, weight_only_plan(), threads)
    built = Quantizer(load_model(proto), weight_only_plan()).quantize_model()
    assert built == to_proto(model)
    assert arrays(built)["y_w_quantized"].dtype == np.int8
    assert sqnr(proto, built, samples)[0] > 35


def test_a_plan_refuses_the_arguments_that_it_would_override():
    with pytest.raises(ConfigError, match="A Plan holds every decision"):
        Quantizer(two_convs()[0], weight_only_plan(), reduce_range=True)
