"""The interfaces of quantize-rs and Neural Compressor, and the core fields added for others."""

import numpy as np
import onnx
import pytest
from onnxruntime import GraphOptimizationLevel

import nc_onnx
from nc_onnx.compat import neural_compressor, quantize_rs
from tests.models import networks
from tests.models.builder import op_types, sqnr, worst_sqnr_db
from tests.models.pairs import Pairs

MLP, SAMPLES = networks.mlp()


@pytest.fixture
def paths(tmp_path):
    onnx.save(MLP, tmp_path / "in.onnx")
    return str(tmp_path / "in.onnx"), str(tmp_path / "out.onnx")


def first_weight(path):
    pairs = Pairs(onnx.load(path))
    return pairs.behind(pairs.node("Gemm_fc1"), 1)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(("bits", "floor"), [(8, 30), (4, 10)])
def test_quantize(paths, bits, floor, per_channel):
    assert quantize_rs.quantize(*paths, bits=bits, per_channel=per_channel) is None
    levels, scale, _ = first_weight(paths[1])
    assert (levels.dtype, levels.min(), levels.max()) == (
        np.int8,
        -(2 ** (bits - 1)),
        2 ** (bits - 1) - 1,
    )
    assert scale.shape == ((64,) if per_channel else ())
    result = onnx.load(paths[1])
    assert op_types(result)["DequantizeLinear"] == 3 and not op_types(result)["QuantizeLinear"]
    assert min(sqnr(MLP, result, SAMPLES)) > floor


@pytest.mark.parametrize("function", [quantize_rs.quantize, quantize_rs.quantize_with_calibration])
def test_later_keywords(paths, function):
    function(*paths, bits=4, native_int4=True, symmetric=True)
    levels, _, zero_point = first_weight(paths[1])
    assert (levels.dtype.name, int(zero_point)) == ("int4", 0)
    function(*paths, layer_bits={"fc1_w": 4}, excluded_layers=["MatMul_fc2"])
    assert len(np.unique(first_weight(paths[1])[0])) == 16
    assert "MatMul_fc2" not in Pairs(onnx.load(paths[1])).quantized_layers()
    function(*paths, min_elements=32 * 64 + 1)
    assert Pairs(onnx.load(paths[1])).quantized_layers() == {"MatMul_fc2"}


def test_each_method_really_quantizes_activations(paths, tmp_path):
    data = np.random.default_rng(0).standard_t(3, (512, 32)).astype(np.float32)
    np.save(tmp_path / "data.npy", data)
    scales = {}
    for method in ("minmax", "Percentile", "entropy", "MSE"):
        quantize_rs.quantize_with_calibration(*paths, str(tmp_path / "data.npy"), method=method)
        result = onnx.load(paths[1])
        scales[method] = float(Pairs(result).activations(1)[0])
        assert min(sqnr(MLP, result, SAMPLES)) > 12
    assert scales["minmax"] == pytest.approx(np.ptp(data) / 255)
    kept = np.ptp(np.percentile(data, [0.1, 99.9]))
    assert scales["Percentile"] == pytest.approx(kept / 255, rel=0.05)
    assert len(set(scales.values())) > 2


@pytest.mark.parametrize("shape", [None, [3, 16, 16]])
@pytest.mark.parametrize("per_channel", [False, True])
def test_random_samples(paths, shape, per_channel):
    model, _ = networks.resnet()
    onnx.save(model, paths[0])
    with pytest.warns(nc_onnx.NcOnnxWarning, match="random"):
        quantize_rs.quantize_with_calibration(
            *paths, num_samples=8, sample_shape=shape, per_channel=per_channel
        )
    uniform = [{"x": np.random.default_rng(1).random((2, 3, 16, 16), np.float32)}]
    assert min(sqnr(model, onnx.load(paths[1]), uniform)) > 20


def test_model_info(paths):
    expected = quantize_rs.ModelInfo(MLP.graph.name, 0, len(MLP.graph.node), ["x"], ["y"])
    assert quantize_rs.model_info(paths[0]) == expected


def test_failures_are_runtime_errors(paths, tmp_path):
    (tmp_path / "junk.onnx").write_text("not a model")
    calibrated = quantize_rs.quantize_with_calibration
    for message, call in [
        ("Failed to load model", lambda: quantize_rs.model_info(tmp_path / "missing.onnx")),
        ("Failed to load model", lambda: quantize_rs.quantize(tmp_path / "junk.onnx", paths[1])),
        ("Unknown method", lambda: calibrated(*paths, method="best")),
        ("4 or 8", lambda: quantize_rs.quantize(*paths, bits=3)),
        ("no node or weight", lambda: quantize_rs.quantize(*paths, excluded_layers=["fc9"])),
        ("overwrite the input", lambda: quantize_rs.quantize(paths[0], paths[0])),
        ("Cannot read samples", lambda: calibrated(*paths, calibration_data=paths[0])),
        ("shape", lambda: calibrated(*paths, sample_shape=[5])),
    ]:
        with pytest.raises(RuntimeError, match=message) as caught:
            call()
        assert isinstance(caught.value, nc_onnx.NcOnnxError)
    assert not (tmp_path / "out.onnx").exists()


def test_neural_compressor_quantize(paths):
    model, samples = networks.resnet()
    config = neural_compressor.StaticQuantConfig(samples)
    assert neural_compressor.quantize(model, paths[1], config) is None
    result = onnx.load(paths[1])
    assert op_types(result)["QLinearConv"] and not op_types(result)["BatchNormalization"]
    assert min(sqnr(model, result, samples)) > 20
    neural_compressor.quantize(model, paths[1], config, GraphOptimizationLevel.ORT_DISABLE_ALL)
    assert op_types(onnx.load(paths[1]))["BatchNormalization"]
    neural_compressor.quantize(*paths, neural_compressor.DynamicQuantConfig())
    assert op_types(onnx.load(paths[1]))["MatMulInteger"] == 3


def test_neural_compressor_dispatcher(paths):
    by_object = neural_compressor._quantize(MLP, neural_compressor.RTNConfig())
    assert op_types(by_object)["MatMulNBits"] == 3
    assert by_object == neural_compressor._quantize(paths[0], {"rtn": {}})
    assert op_types(neural_compressor._quantize(MLP, {"gptq": {}}, SAMPLES))["MatMulNBits"] == 3


def test_hqq_lowers_the_weights_error():
    def error(algorithm):
        fields = {"weight_sym": False, "weight_group_size": -1, "storage_type": "uint8"}
        result = nc_onnx.quantize(MLP, None, {algorithm: fields}, target="onnx", verify=False)
        pairs = Pairs(result.model)
        levels, scale, zero = pairs.behind(pairs.node("Gemm_fc1"), 1)
        restored = (levels.astype(np.float32) - zero[:, None]) * scale[:, None]
        return np.abs(restored - Pairs(MLP).constants["fc1_w"]).mean()

    assert error("hqq") < 0.97 * error("rtn")


@pytest.mark.parametrize("algorithm", ["auto", "static_quant", "rtn"])
def test_the_reported_recipe_reproduces_graph_options(algorithm):
    model, samples = networks.resnet()
    fields = {"min_elements": 500, "convert_nchw_to_nhwc": True, "fold_batch_norm": False}
    first = nc_onnx.quantize(model, None, {algorithm: fields}, data=samples)
    again = nc_onnx.quantize(model, None, first.report.recipe, data=samples, verify=False)
    assert first.model == again.model and worst_sqnr_db(first.report) > 12
    assert all((layer.form == "fp32") == (layer.weights < 500) for layer in first.report.layers)
