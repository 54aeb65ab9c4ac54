"""The faults that users of quantizers report most often, each with the right behaviour."""

import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import to_array

import nc_onnx
from nc_onnx.errors import ConfigError, NcOnnxWarning
from tests.models import awkward, networks, oddities, traps
from tests.models.builder import all_graphs, op_types, run, run_all, sqnr, worst_sqnr_db
from tests.models.oddities import CONV, IMAGE, ROWS, K, W
from tests.models.written import written

QOPERATOR = {"static_quant": {"quant_format": "qoperator"}}


def quantized(case, config="static_quant", **options):
    model, samples = case
    return nc_onnx.quantize(model, None, config, data=samples, **{"verify": False, **options})


def constants(model):
    return {t.name: to_array(t) for graph in all_graphs(model.graph) for t in graph.initializer}


def nodes(model, op_type):
    return [n for graph in all_graphs(model.graph) for n in graph.node if n.op_type == op_type]


def input_scale(model):
    (node,) = (node for node in nodes(model, "QuantizeLinear") if node.input[0] == "x")
    return constants(model)[node.input[1]].item()


def test_dynamic_mode_leaves_conv_alone_and_the_report_names_the_kernels():
    result = quantized(networks.resnet(), "dynamic_quant", verify=True)
    assert "ConvInteger" not in op_types(result.model)
    assert {layer.op_type: layer.integer for layer in result.report.layers} == {
        "Conv": False,
        "Gemm": True,
    }
    assert all(layer.kernel and (layer.integer or layer.reason) for layer in result.report.layers)
    assert result.report.speedup > 0


def test_lost_accuracy_is_measured_and_warned_of():
    case = networks.mlp()
    with pytest.warns(NcOnnxWarning, match="dB"):
        result = quantized(case, {"rtn": {"weight_bits": 2}}, verify=True)
    assert worst_sqnr_db(result.report) == pytest.approx(
        sqnr(case[0], result.model, case[1])[0], abs=1
    )


def test_batch_norm_is_folded_first():
    assert "BatchNormalization" not in op_types(quantized(awkward.unfolded_batch_norm()).model)


def test_no_private_part_of_onnxruntime_is_imported():
    import nc_onnx_algorithms

    for package in (nc_onnx, nc_onnx_algorithms):
        for file in Path(package.__file__).parent.rglob("*.py"):
            lines = [line.strip() for line in file.read_text("utf-8").splitlines()]
            assert not any(
                line.startswith(("from onnxruntime.", "import onnxruntime.")) for line in lines
            ), file


def test_detection_post_processing_stays_float():
    model = quantized(awkward.detection_head(), QOPERATOR).model
    assert op_types(model)["QLinearConv"] and op_types(model)["Concat"]
    assert not {"QLinearConcat", "QLinearSigmoid", "QLinearMul"} & set(op_types(model))


def test_percentiles_of_samples_that_differ_in_shape_match_numpy():
    model, _ = written("(float[N,16] x) => (float[N,16] y) { y = MatMul(x, w) }", w=W)
    rng = np.random.default_rng(0)
    arrays = [rng.exponential(size=(rows, 16)).astype(np.float32) for rows in (300, 7, 900, 41)]
    config = {"static_quant": {"calibrate_method": "percentile", "percentile": 99.0}}
    result = quantized((model, [{"x": array} for array in arrays]), config)
    expected = np.percentile(np.concatenate(arrays), 99.0)
    assert input_scale(result.model) * 255 == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("method", ["minmax", "entropy"])
def test_calibration_keeps_no_activations_and_loses_no_extreme(method):
    text = "(float[64,16] x) => (float[64,16] y) { m = MatMul(x, w) y = MatMul(m, v) }"
    model, samples = written(text, w=(16, 1024), v=(1024, 16))
    extreme = {"x": np.full((64, 16), 255, np.float32)}
    peaks = []
    for data in (samples, [extreme, *samples * 16]):
        tracemalloc.start()
        result = quantized((model, data), {"static_quant": {"calibrate_method": method}})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 16 * 64 * 1024 * 4  # of 128 activations
    assert method != "minmax" or input_scale(result.model) >= 1


@pytest.mark.parametrize(("bits", "shrink"), [(8, 3.4), (4, 6), (2, 9)])
def test_weights_are_stored_packed_and_a_float_one_says_why(tmp_path, bits, shrink):
    text = '(float[1,256] x) => (float[1,1] y) { m = MatMul(x, w) ["head"] y = MatMul(m, v) }'
    model, _ = written(text, w=(256, 256), v=(256, 1))
    config = {"rtn": {"weight_bits": bits, "nodes_to_exclude": ["head"]}}
    report = nc_onnx.quantize(model, tmp_path / "q.onnx", config, verify=False).report
    assert report.quantized_bytes == (tmp_path / "q.onnx").stat().st_size
    assert report.quantized_bytes * shrink < model.ByteSize()
    assert "excludes" in report.layers[-1].reason


@pytest.mark.parametrize("config", [QOPERATOR, "dynamic_quant"])
def test_default_weights_cannot_saturate_a_cpu_without_vnni(config):
    model = quantized(awkward.saturating_products(), config).model
    weights = [a for a in constants(model).values() if a.dtype == np.int8 and a.ndim > 1]
    assert weights and all(2 * 255 * np.abs(w.astype(int)).max() < 2**15 for w in weights)


def test_failed_shape_inference_needs_no_preparation():
    report = quantized(awkward.contrib_op_hides_types(), verify=True).report
    assert report.integer_layers == len(report.layers) > 0


@pytest.mark.parametrize("weights", ["int8", "uint8"])
def test_a_dynamic_conv_on_request_has_a_kernel(weights):
    case = written(f"{IMAGE} {{ y = {CONV}(x, k, b) }}", k=K, b=(4,))
    config = {"dynamic_quant": {"op_types_to_quantize": ["Conv"], "weight_type": weights}}
    model = quantized(case, config).model
    assert op_types(model)["ConvInteger"] == 1
    assert sqnr(case[0], model, case[1])[0] > 30


def test_an_old_opset_is_converted_with_its_nodes_and_ir_version():
    model = quantized(traps.at_opset(7)).model
    (opset,) = (entry for entry in model.opset_import if not entry.domain)
    assert opset.version >= 13
    assert model.ir_version >= onnx.helper.find_min_ir_version_for([opset])
    onnx.checker.check_model(model, full_check=True)


@pytest.mark.parametrize("config", ["static_quant", QOPERATOR])
@pytest.mark.parametrize(
    "build",
    [
        awkward.if_branches,
        traps.nested_functions,
        *(traps.CASES[name] for name in ("loop_body", "if_in_loop", "scan_body")),
        oddities.CASES["conv_read_in_branches"],
    ],
)
def test_layers_in_bodies_get_calibrated_integer_kernels(build, config):
    result = quantized(build(), config, verify=True)
    assert result.report.layers
    assert not [x for x in result.report.layers if not x.integer or "static" not in x.form]
    assert "DynamicQuantizeLinear" not in op_types(result.model)


def test_a_branch_that_calibration_never_took_stays_accurate_and_says_so():
    model, samples = oddities.CASES["branch_never_taken"]()
    result = quantized((model, samples))
    other = [{"x": 100 * sample["x"], "c": np.array(False)} for sample in samples]
    assert sqnr(model, result.model, other)[0] > 30
    assert sum("no calibration sample" in layer.reason for layer in result.report.layers) == 1


def test_each_reader_of_a_shared_bias_gets_its_own():
    model = quantized(traps.shared_bias()).model
    biases = [a for a in constants(model).values() if a.dtype == np.int32 and a.any()]
    assert len(biases) == 2 and not np.array_equal(*biases)


@pytest.mark.parametrize("build", [awkward.bias_overflows_int32, awkward.zero_ranges])
def test_biases_fit_and_scales_are_positive(build):
    model = quantized(build()).model
    stored = constants(model)
    scales = [stored[node.input[1]] for node in nodes(model, "DequantizeLinear")]
    assert scales and all((np.isfinite(scale) & (scale > 0)).all() for scale in scales)
    biases = [array for array in stored.values() if array.dtype == np.int32]
    assert all(np.abs(bias.astype(np.int64)).max() < 2**31 - 1 for bias in biases)


@pytest.mark.parametrize(
    "build", [awkward.unnamed_nodes, awkward.colliding_names, traps.if_in_loop]
)
def test_names_are_unique_in_all_scopes(build):
    every = [node for graph in all_graphs(quantized(build()).model.graph) for node in graph.node]
    for names in ([node.name for node in every], [name for node in every for name in node.output]):
        assert all(names) and len(set(names)) == len(names)


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
@pytest.mark.parametrize("activations", ["int8", "uint8"])
def test_a_symmetric_range_does_not_replace_a_relu(form, activations):
    text = (
        f"(float[2,4,6,6] x) => (float[2,4,6,6] y, float[2,4,6,6] r) {{ m = {CONV}(x, k) r = "
        f"Relu(m) y = {CONV}(r, k) }}"
    )
    case = written(text, k=K)
    options = {"quant_format": form, "activation_type": activations, "activation_symmetric": True}
    model = quantized(case, {"static_quant": options}).model
    assert min(outputs[1].min() for outputs in run_all(model, case[1])) == 0
    assert min(sqnr(case[0], model, case[1])) > 20


@pytest.mark.parametrize(
    ("config", "independent"), [("static_quant", True), ("rtn", True), ("dynamic_quant", False)]
)
def test_only_dynamic_results_depend_on_the_batch(config, independent):
    case = written("(float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", w=(32, 32))
    model, rows = quantized(case, config).model, case[1][0]["x"]
    alone, together = (run(model, {"x": x})[0][:4] for x in (rows, np.vstack([rows, 50 * rows])))
    assert np.allclose(alone, together, atol=1e-5) == independent


def test_shape_arithmetic_is_never_quantized():
    model = quantized(traps.shape_arithmetic(), {"static_quant": {"quantize_all": True}}).model
    from_shapes = {node.output[0] for node in nodes(model, "Shape")}
    assert from_shapes
    for node in model.graph.node:
        if node.input and node.input[0] in from_shapes:
            assert node.op_type != "QuantizeLinear"
            from_shapes.update(node.output)


@pytest.mark.parametrize("name", ["mask_minus_10000", "mask_lowest_float"])
def test_masks_stay_out_of_ranges_even_if_everything_is_asked_for(name):
    everything = {"quantize_all": True, "extra_op_types_to_quantize": ["*"]}
    model = quantized(traps.CASES[name](), {"static_quant": everything}).model
    assert max(constants(model)[node.input[1]] for node in nodes(model, "QuantizeLinear")) < 1


@pytest.mark.parametrize("config", ["static_quant", "dynamic_quant", "rtn"])
def test_exclusion_takes_original_names_and_patterns_and_refuses_a_miss(config):
    case = written(f'{ROWS} {{ ["a/fc.1"] m = Gemm(x, w) ["b/fc"] y = Gemm(m, v) }}', w=W, v=W)
    weight = constants(case[0])["w"]
    for selector in ("a/fc.1", "a/.*"):
        stored = constants(quantized(case, {config: {"nodes_to_exclude": [selector]}}).model)
        assert np.array_equal(stored["w"], weight) and "v" not in stored
    with pytest.raises(ConfigError, match="c/fc"):
        quantized(case, {config: {"nodes_to_exclude": ["c/fc"]}})


@pytest.mark.parametrize(
    "build",
    [
        awkward.float16_model,
        awkward.constant_node_weights,
        traps.weights_behind_cast_and_transpose,
        *(oddities.CASES[name] for name in ("fused_conv", "fused_gemm", "fused_matmul")),
        oddities.CASES["attention"],
    ],
)
def test_weights_of_any_type_or_origin_reach_integer_kernels(build):
    report = quantized(build(), verify=True).report
    assert report.integer_layers == len(report.layers) > 0


def test_the_channel_axis_follows_the_operator():
    sizes = np.array([1, 1e-3, 1e3, 1], np.float32)
    kernel = np.random.default_rng(0).normal(size=K).astype(np.float32) * sizes[:, None, None]
    case = written(f"{IMAGE} {{ y = ConvTranspose<pads=[1,1,1,1]>(x, k) }}", k=kernel)
    expected, actual = (run(model, case[1][0])[0] for model in (case[0], quantized(case).model))
    assert (np.abs(actual - expected).max(axis=(0, 2, 3)) < 0.2 * sizes).all()


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_runtime_unpacks_what_was_packed(bits, symmetric):
    # Three groups and a part: the zero points of a row do not fill their last byte.
    model, _ = written("(float[N,72] x) => (float[N,5] y) { y = MatMul(x, w) }", w=(72, 5))
    options = {"weight_bits": bits, "weight_sym": symmetric, "weight_group_size": 16}
    packed, plain = (
        nc_onnx.quantize(model, None, {"rtn": options | more}, verify=False).model
        for more in ({"accuracy_level": 1}, {"weight_format": "cast"})
    )
    assert op_types(packed)["MatMulNBits"] == 1 and "MatMulNBits" not in op_types(plain)
    feed, weight = {"x": np.eye(72, dtype=np.float32)}, constants(model)["w"]
    np.testing.assert_allclose(run(packed, feed)[0], run(plain, feed)[0], atol=1e-6)
    assert np.abs(run(packed, feed)[0] - weight).max() < 2 * np.abs(weight).max() / (2**bits - 1)


def test_the_cpu_target_sets_the_integer_accuracy_level():
    for node in nodes(quantized(networks.mlp(), "rtn").model, "MatMulNBits") or [None]:
        assert onnx.helper.get_node_attr_value(node, "accuracy_level") == 4


def test_the_input_is_unchanged_and_no_temporary_file_remains(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model, samples = networks.resnet()
    before = model.SerializeToString(), [sample["x"].tobytes() for sample in samples]
    result = nc_onnx.quantize(model, data=iter(samples))
    assert (model.SerializeToString(), [sample["x"].tobytes() for sample in samples]) == before
    assert not list(tmp_path.iterdir())
    assert sqnr(model, result.model, samples)[0] > 20
