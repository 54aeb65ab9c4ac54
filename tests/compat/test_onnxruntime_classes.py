"""onnxruntime's calibrators and quantizer classes, as optimum and transformers.js call them."""

import inspect
import warnings

import numpy as np
import onnx
import pytest
from onnxruntime import quantization as peer
from onnxruntime.quantization import onnx_quantizer as peer_quantizer
from onnxruntime.quantization.CalTableFlatBuffers.TrtTable import TrtTable

import nc_onnx
from nc_onnx import testing
from nc_onnx.compat import onnxruntime as oq
from nc_onnx.compat.onnxruntime import matmul_4bits_quantizer, quant_utils, registry
from nc_onnx.compat.onnxruntime.matmul_4bits_quantizer import MatMul4BitsQuantizer
from nc_onnx.compat.onnxruntime.onnx_quantizer import ONNXQuantizer
from tests.compat.scripts import Reader, input_grid, weight_types
from tests.models import networks
from tests.models.builder import op_types, sqnr
from tests.models.written import written

SIGNED = oq.QuantType.QInt8
UNSIGNED = oq.QuantType.QUInt8


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    """onnxruntime's calibrators write a model into the working directory."""
    monkeypatch.chdir(tmp_path)


def calibrated(module, model, *readers, **settings):
    onnx.save(model, "float.onnx")
    calibrator = module.create_calibrator("float.onnx", **settings)
    for samples in readers:
        calibrator.collect_data(Reader(samples))
    return calibrator.compute_data()


def ends(entry):
    return [float(np.asarray(end).item()) for end in entry.range_value]


def with_pairs(model, ranges, types=()):
    return oq.QDQQuantizer(model, True, True, SIGNED, UNSIGNED, ranges, [], [], types, {})


def test_the_quantizer_has_onnxruntimes_parameters_and_its_registries_their_types():
    classes = ONNXQuantizer, peer_quantizer.ONNXQuantizer
    ours, theirs = (list(inspect.signature(cls).parameters) for cls in classes)
    assert ours == theirs
    for name in registry.__all__:
        assert getattr(registry, name).keys() == getattr(peer.registry, name).keys()


@pytest.mark.parametrize(
    "options",
    [{}, {"symmetric": True}, {"moving_average": True, "averaging_constant": 0.3}],
    ids=["plain", "symmetric", "moving average"],
)
def test_ranges_from_two_readers_are_onnxruntimes(options):
    model, samples = testing.convnet(8)
    halves = samples[:4], samples[4:]
    theirs = calibrated(peer, model, *halves, extra_options=options)
    ours = calibrated(oq, model, *halves, extra_options=options)
    assert len(theirs.keys()) > 5
    for tensor in theirs:
        assert ends(ours[tensor]) == pytest.approx(ends(theirs[tensor]), rel=1e-4, abs=1e-5), tensor


def test_histogram_methods_clip_an_outlier_and_count_every_reader():
    model, samples = testing.mlp(64)
    samples[0]["x"][0, 0] = 100
    for method, options in (("Percentile", {"percentile": 99.0}), ("Entropy", {"num_bins": 128})):
        settings = {"calibrate_method": oq.CalibrationMethod[method], "extra_options": options}
        whole = calibrated(oq, model, samples, **settings)
        assert 2 < whole["x"].highest < 50
        assert calibrated(oq, model, samples[:9], samples[9:], **settings) == whole


def einsum():
    """Its product reads a tensor that only the normalised graph has."""
    text = """(float[4,2,32] x) => (float[4,64] y) {
        a = Identity(x) y = Einsum <equation="bhi,hio->bo"> (a, w) }"""
    return written(text, w=(2, 32, 64))


@pytest.mark.parametrize(
    ("build", "types"),
    [
        (testing.convnet, ["Conv"]),
        (testing.convnet, list(registry.QDQRegistry)),
        (networks.mobilenet, list(registry.QDQRegistry)),
        (testing.transformer, list(registry.QDQRegistry)),
        (testing.mlp, ["MatMul"]),
        (einsum, []),
    ],
)
def test_calibrating_and_then_quantizing_gives_the_model_of_one_call(build, types):
    model, samples = build()
    before = model.SerializeToString()
    result = with_pairs(model, calibrated(oq, model, samples, op_types_to_calibrate=types), types)
    result.quantize_model()
    settings = {"per_channel": True, "reduce_range": True, "activation_type": UNSIGNED}
    settings |= {"calibrate_method": "MinMax", "calibration_cache_path": "cache.json"}
    oq.quantize_static(model, "one.onnx", Reader(samples), op_types_to_quantize=types, **settings)
    one = onnx.load("one.onnx")
    assert op_types(result.model.model) == op_types(one)
    assert sqnr(model, result.model.model, samples)[0] > sqnr(model, one, samples)[0] - 1
    assert model.SerializeToString() == before


def test_ranges_may_be_onnxruntimes_or_edited_or_plain_pairs():
    model, samples = testing.mlp()
    ours = calibrated(oq, model, samples)
    ours["x"] = oq.TensorData(lowest=0.0, highest=25.5)
    assert input_grid(with_pairs(model, ours).quantize_model()) == (pytest.approx(0.1), 0)
    theirs = calibrated(peer, model, samples)
    pairs = {tensor: ends(theirs[tensor]) for tensor in theirs}
    static = oq.QuantizationMode.QLinearOps, True
    for ranges in (theirs, pairs):
        quantizer = ONNXQuantizer(model, True, True, *static, SIGNED, UNSIGNED, ranges, [], [], [])
        result = quantizer.quantize_model()
        assert op_types(result)["QLinearMatMul"] == 2 and sqnr(model, result, samples)[0] > 25


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        (None, "has no ranges"),
        ({"x": (-1, 1)}, "lacks a tensor"),
        ({"x": (1, -1)}, "low end first"),
        ({"x": 3.0}, "two numbers"),
    ],
)
def test_unusable_ranges_are_named(ranges, message):
    with pytest.raises(nc_onnx.DataError, match=message):
        with_pairs(testing.mlp()[0], ranges).quantize_model()


def test_a_calibrator_without_data_says_so():
    calibrator = oq.create_calibrator(testing.mlp()[0])
    with pytest.raises(nc_onnx.DataError, match="collect_data"):
        calibrator.compute_data()
    with pytest.raises(nc_onnx.DataError, match="No samples"):
        calibrator.collect_data(Reader([]))


def test_the_calls_of_transformers_js():
    model, samples = testing.transformer()
    with warnings.catch_warnings(action="error"):
        quantizer = ONNXQuantizer(
            model,
            None,
            True,
            mode=oq.QuantizationMode.IntegerOps,
            static=False,
            weight_qType=SIGNED,
            activation_qType=UNSIGNED,
            tensors_range=None,
            nodes_to_quantize=[],
            nodes_to_exclude=[],
            op_types_to_quantize=set(registry.IntegerOpsRegistry.keys()),
            extra_options={"EnableSubgraph": True, "MatMulConstBOnly": True},
        )
        quantizer.quantize_model()
    assert "float32" not in weight_types(quantizer.model.model)
    assert sqnr(model, quantizer.model.model, samples)[0] > 22
    blocks = MatMul4BitsQuantizer(
        model=model, block_size=32, is_symmetric=True, accuracy_level=None
    )
    blocks.process()
    assert op_types(blocks.model.model)["MatMulNBits"] == 7


def test_the_manuals_example_of_four_bits(tmp_path):
    source, samples = testing.mlp()
    onnx.save(source, "float.onnx", save_as_external_data=True)
    model = quant_utils.load_model_with_shape_infer(tmp_path / "float.onnx")
    inner = {node.output[0] for node in model.graph.node} - {model.graph.output[0].name}
    assert inner <= {value.name for value in model.graph.value_info}
    settings = matmul_4bits_quantizer.DefaultWeightOnlyQuantConfig(
        block_size=32,
        is_symmetric=True,
        accuracy_level=4,
        quant_format=quant_utils.QuantFormat.QOperator,
        op_types_to_quantize=("MatMul", "Gather"),
        quant_axes=(("MatMul", 0), ("Gather", 1)),
    )
    quantizer = MatMul4BitsQuantizer(
        model, nodes_to_exclude=None, nodes_to_include=None, algo_config=settings
    )
    quantizer.process()
    quantizer.model.save_model_to_file("int4.onnx", True)
    result = onnx.load("int4.onnx")
    assert op_types(result)["MatMulNBits"] == 2
    assert sqnr(onnx.load("float.onnx"), result, samples)[0] > 15


def test_onnxruntime_reads_the_table_and_it_has_each_largest_magnitude(tmp_path):
    model, samples = testing.mlp()
    samples[0]["x"][0, 0] = -50
    ranges = calibrated(oq, model, samples)
    oq.write_calibration_table(ranges, dir=tmp_path / "new")
    table = TrtTable.GetRootAs((tmp_path / "new" / "calibration.flatbuffers").read_bytes(), 0)
    rows = [table.Dict(index) for index in range(table.DictLength())]
    peaks = {row.Key().decode(): float(row.Value()) for row in rows}
    assert peaks == {tensor: max(np.abs(ends(entry))) for tensor, entry in ranges.items()}
    assert peaks["x"] == 50
    assert "x 50.0" in (tmp_path / "new" / "calibration.cache").read_text().splitlines()
    loaded = peer.load_tensors_data(tmp_path / "new" / "calibration.json")
    assert {name: ends(loaded[name]) for name in loaded} == {n: ends(ranges[n]) for n in ranges}
