"""The calls that Neural Compressor's manual shows, with the import changed."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import nc_onnx
from nc_onnx import testing
from nc_onnx.compat import neural_compressor
from nc_onnx.compat.neural_compressor import data_reader
from nc_onnx.compat.neural_compressor.algorithms import Smoother
from nc_onnx.compat.neural_compressor.quantization import (
    QuantFormat,
    config,
    matmul_4bits_quantizer,
    matmul_nbits_quantizer,
    quantize,
    tuning,
)
from tests.compat.scripts import constants
from tests.models.builder import op_types, sqnr
from tests.models.written import written

LEVEL = onnxruntime.GraphOptimizationLevel


class DataReader(data_reader.CalibrationDataReader):
    def __init__(self, samples):
        self.samples = samples
        self.rewind()

    def get_next(self):
        return next(self.left, None)

    def rewind(self):
        self.left = iter(self.samples)


@pytest.fixture
def outliers():
    """A layer in whose input every 16th channel is 100 times as large, and its samples."""
    sizes = np.where(np.arange(64) % 16, 1, 100).astype(np.float32)
    weight = np.random.default_rng(1).standard_normal((64, 32), np.float32) / sizes[:, None]
    model, samples = written("(float[8,64] x) => (float[8,32] y) { y = MatMul(x, w) }", w=weight)
    return model, [{"x": sample["x"] * sizes} for sample in samples]


def quantized(model, settings, folder):
    quantize(model, folder / "q.onnx", settings)
    return onnx.load(folder / "q.onnx")


def test_the_packages_modules_are_not_taken_for_ours():
    assert (neural_compressor.config, neural_compressor.tuning) == (config, tuning)
    assert tuning.TuningConfig(sampler=tuning.default_sampler).max_trials == 100


@pytest.mark.parametrize(
    "options",
    [
        {"SmoothQuantAlpha": 0.5, "SmoothQuantFolding": True},
        {
            "SmoothQuantAlpha": "auto",
            "SmoothQuantCalibIter": 1,
            "AutoAlphaArgs": {"alpha_min": 0.3, "alpha_max": 0.7, "attn_method": "min"},
        },
    ],
    ids=["fixed", "auto"],
)
def test_smooth_quant_in_extra_options(options, outliers, tmp_path):
    model, samples = outliers
    results = {}
    for is_on in (False, True):
        extra = {"SmoothQuant": is_on, **options}
        settings = config.StaticQuantConfig(DataReader(samples), extra_options=extra)
        results[is_on] = quantized(model, settings, tmp_path)
        assert op_types(results[is_on])["QLinearMatMul"] == 1
    assert sqnr(model, results[True], samples)[0] > sqnr(model, results[False], samples)[0] + 10
    assert settings == nc_onnx.BaseConfig.from_json_string(settings.to_json_string())
    assert settings.calibration_sampling_size == 100


@pytest.mark.parametrize("smooths", [False, True])
def test_a_static_config_overrides_one_node(smooths, tmp_path):
    model, samples = testing.mlp()
    options = {"SmoothQuant": smooths, "OpTypesToExcludeOutputQuantization": ["MatMul"]}
    settings = config.StaticQuantConfig(
        DataReader(samples), per_channel=True, extra_options=options
    )
    settings.set_local("second", config.StaticQuantConfig(per_channel=False))
    result = quantized(model, settings, tmp_path)
    products = [node for node in result.graph.node if node.op_type == "QLinearMatMul"]
    assert [constants(result)[node.input[4]].size > 1 for node in products] == [False, True]


def test_a_smoother_returns_the_same_function_in_float(outliers, tmp_path):
    model, samples = outliers
    smoother = Smoother(model, DataReader(samples), providers=["CPUExecutionProvider"])
    smoothed = smoother.transform(alpha=0.7)
    onnx.checker.check_model(smoothed, full_check=True)
    assert sqnr(model, smoothed, samples)[0] > 100
    assert smoother.transform(alpha=0.7) == smoothed != smoother.transform(alpha=0.3)
    static = config.StaticQuantConfig(DataReader(samples), quant_format=QuantFormat.QDQ)
    before, after = (quantized(each, static, tmp_path) for each in (model, smoothed))
    assert sqnr(model, after, samples)[0] > sqnr(model, before, samples)[0] + 10
    with pytest.raises(nc_onnx.ConfigError, match="percentile"):
        smoother.transform(percentile=90)


def test_the_weight_only_quantizers():
    model, samples = testing.mlp()
    nbits = matmul_nbits_quantizer
    rtn = nbits.RTNWeightOnlyQuantConfig(ratios={}, layer_wise_quant=True)
    gptq = matmul_4bits_quantizer.GPTQWeightOnlyQuantConfig(DataReader(samples))
    for quantizer in (
        nbits.MatMulNBitsQuantizer(model, n_bits=4, block_size=32, algo_config=rtn),
        matmul_4bits_quantizer.MatMul4BitsQuantizer(model, block_size=32, algo_config=gptq),
    ):
        quantizer.process()
        assert op_types(quantizer.model)["MatMulNBits"] == 2
        assert sqnr(model, quantizer.model, samples)[0] > 15
    assert config.RTNConfig(ratios={}) == config.RTNConfig()
    with pytest.raises(nc_onnx.ConfigError, match="ratios"):
        config.RTNConfig(ratios={"w": 0.9})


@pytest.mark.parametrize(
    "config_set",
    [
        config.get_woq_tuning_config(),
        config.RTNConfig(weight_sym=[False, True], weight_group_size=[32, 128]),
        [config.SmoothQuantConfig(alpha=np.arange(0.1, 0.5, 0.05).tolist())],
    ],
    ids=["predefined", "rtn", "alphas"],
)
def test_autotune_stops_at_the_first_good_trial_and_each_has_config_json(config_set, tmp_path):
    model, samples = testing.mlp()
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    scores = iter([1.0, 0.5, 0.9])
    seen = []

    def eval_fn(path):
        assert "llama" in Path(path).with_name("config.json").read_text()
        seen.append(onnx.load(path))
        return next(scores)

    best = tuning.autotune(
        model_input=str(tmp_path / "model.onnx"),
        tune_config=tuning.TuningConfig(config_set=config_set, tolerable_loss=0.2, max_trials=10),
        eval_fn=eval_fn,
        calibration_data_reader=DataReader(samples),
    )
    assert len(seen) == 3 and sqnr(seen[2], best, samples) == [np.inf]


@pytest.mark.parametrize(
    ("level", "folds"), [(LEVEL.ORT_DISABLE_ALL, False), (LEVEL.ORT_ENABLE_ALL, True)]
)
def test_autotune_follows_the_optimization_level(level, folds):
    settings = tuning.TuningConfig(config_set=config.DynamicQuantConfig())
    best = tuning.autotune(testing.convnet()[0], settings, lambda _: 1, optimization_level=level)
    assert ("BatchNormalization" not in op_types(best)) == folds
