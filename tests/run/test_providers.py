"""Whatever runs a model runs it on the execution providers that the user names."""

import numpy as np
import onnx
import onnxruntime
import pytest

import nc_onnx
from nc_onnx.cli import main
from tests.models.tuning_models import planted

CUDA = "CUDAExecutionProvider"
MODEL, SAMPLES = planted(3, (1,))


@pytest.fixture(autouse=True)
def only_cuda_is_asked_for(monkeypatch, tmp_path):
    """Stands in for a GPU: sessions run on the CPU, and record what they were asked for."""
    asked = []

    class Recording(onnxruntime.InferenceSession):
        def __init__(self, model, settings=None, providers=(), **options):
            asked.append(list(providers))
            super().__init__(model, settings, ["CPUExecutionProvider"], **options)

        def get_providers(self):
            return [CUDA, "CPUExecutionProvider"]

    monkeypatch.setattr(onnxruntime, "InferenceSession", Recording)
    available = [CUDA, *onnxruntime.get_available_providers()]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: available)
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    np.save("x.npy", np.stack([sample["x"] for sample in SAMPLES]))
    yield
    assert asked and [providers for providers in asked if providers != [CUDA]] == []


@pytest.mark.parametrize(
    "command",
    [
        "quantize m.onnx -o q.onnx --report r.html",
        "quantize m.onnx -o q.onnx --algo awq+gptq",
        "quantize m.onnx -o q.onnx --algo smooth_quant --method moving_average",
        "tune m.onnx -o q.onnx --algo static_quant --report r.html",
        "compare m.onnx m.onnx --report r.html",
        "batch m.onnx -o out",
    ],
)
def test_commands(command):
    assert main([*command.split(), "--data", "x.npy", "--provider", CUDA]) == 0


@pytest.mark.parametrize("metric", ["closeness", "accuracy"])
@pytest.mark.parametrize(
    "config", [{"rtn": {"providers": [CUDA]}}, {"static_quant": {"execution_provider": CUDA}}]
)
def test_tune_scores_where_the_config_says(config, metric):
    labelled = [(sample, sample["x"].argmax(-1)) for sample in SAMPLES]
    result = nc_onnx.tune(MODEL, None, config, data=labelled, metric=metric, max_trials=2)
    assert all(trial.score is not None for trial in result.trials)


def test_autotune_and_rank_layers():
    config = nc_onnx.StaticQuantConfig(execution_provider=CUDA)
    assert nc_onnx.autotune(MODEL, nc_onnx.TuningConfig(config), lambda path: 1, None, SAMPLES)
    ranking = nc_onnx.rank_layers(MODEL, "static_quant", data=SAMPLES, providers=[CUDA])
    assert ranking[0].name == "layer1"


def test_augment_and_adaptor():
    augment = nc_onnx.ONNXRTAugment(nc_onnx.ONNXModel(MODEL), SAMPLES, ["MatMul"], backend=CUDA)
    assert "layer0_y" in augment.dump_minmax()
    adaptor = nc_onnx.ONNXRTAdaptor({"backend": "onnxrt_cuda_ep", "device": "gpu"})
    choices = {node: each[0] for node, each in adaptor.query_fw_capability(MODEL)["opwise"].items()}
    quantized = adaptor.quantize({"op": choices}, MODEL, SAMPLES)
    assert adaptor.evaluate(quantized, SAMPLES) == 0
    assert adaptor.inspect_tensor(MODEL, SAMPLES, ["layer0"], inspect_type="all")["weight"]
