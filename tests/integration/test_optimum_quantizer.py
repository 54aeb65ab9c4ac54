"""optimum's ORTQuantizer runs on our classes, in place of onnxruntime's."""

import warnings

import numpy as np
import onnx
import pytest
from optimum.onnxruntime import ORTQuantizer, configuration, quantization

import nc_onnx
from nc_onnx.compat import onnxruntime as ours
from nc_onnx.compat.onnxruntime.onnx_quantizer import ONNXQuantizer
from tests.models import networks
from tests.models.builder import op_types, sqnr

Auto = configuration.AutoQuantizationConfig
Method = configuration.CalibrationMethod
CONFIGS = {
    "dynamic": lambda: Auto.avx512(is_static=False, per_channel=True, reduce_range=True),
    "dynamic, unsigned": lambda: Auto.avx2(is_static=False),
    "pairs": lambda: Auto.avx512(is_static=True, per_channel=True, reduce_range=True),
    "pairs for TensorRT": lambda: Auto.tensorrt(per_channel=True),
    "operators": lambda: configuration.QuantizationConfig(
        True, configuration.QuantFormat.QOperator, per_channel=True, reduce_range=True
    ),
}


def quantized(source, config, rows, method, folder):
    quantizer = ORTQuantizer.from_pretrained(source)
    ranges = None
    if config.is_static:
        calibration = configuration.CalibrationConfig(
            "", "", "", len(rows), method, 2048, 128, 99.999
        )
        types = config.operators_to_quantize
        ranges = quantizer.fit(rows, calibration, str(source / "augmented"), types, batch_size=2)
    quantizer.quantize(config, folder, calibration_tensors_range=ranges)
    return onnx.load(folder / "model_quantized.onnx")


@pytest.mark.parametrize(
    ("name", "method"),
    [*((name, Method.MinMax) for name in CONFIGS), ("pairs", Method.Percentile)],
    ids=str,
)
def test_optimum_gets_as_close_a_model_from_us(name, method, tmp_path, monkeypatch):
    model, samples = networks.encoder()
    source = tmp_path / "float"
    source.mkdir()
    onnx.save(model, source / "model.onnx")
    (source / "config.json").write_text('{"model_type": "bert"}')
    # optimum's data sets hold one sample a row, as lists.
    rows = [{key: np.asarray(x)[0].tolist() for key, x in feed.items()} for feed in samples]
    theirs = quantized(source, CONFIGS[name](), rows, method, tmp_path / "theirs")

    monkeypatch.setattr(quantization, "ONNXQuantizer", ONNXQuantizer)
    monkeypatch.setattr(quantization, "QDQQuantizer", ours.QDQQuantizer)
    monkeypatch.setattr(configuration, "create_calibrator", ours.create_calibrator)
    with warnings.catch_warnings(action="error", category=nc_onnx.NcOnnxWarning):
        result = quantized(source, CONFIGS[name](), rows, method, tmp_path / "ours")
    kernels = {"MatMulInteger", "QLinearMatMul", "QuantizeLinear"}
    assert kernels & op_types(result).keys() == kernels & op_types(theirs).keys()
    assert result != theirs
    assert sqnr(model, result, samples)[0] > sqnr(model, theirs, samples)[0] - 1
