import json

import numpy as np
import onnx
import pytest

from nc_onnx import ConfigError, DataError, ModelError, ONNXModel, ONNXRTAdaptor, ONNXRTAugment
from tests.models import networks
from tests.models.applications import build, weight
from tests.models.builder import GraphBuilder, op_types, run_all, sqnr
from tests.paths import FIXTURES

SETTINGS = {
    "qdq": {"format": "QDQ"},
    "operators": {"device": "cpu", "backend": "default", "graph_optimization": {"level": None}},
    "dynamic": {"approach": "post_training_dynamic_quant"},
}


def quantized(adaptor, model, samples, option=0, **extra):
    choices = {k: v[option] for k, v in adaptor.query_fw_capability(model)["opwise"].items()}
    return adaptor.quantize({"op": choices, **extra}, model, [(s, 0) for s in samples])


def conv_and_matmul():
    g = GraphBuilder()
    g.linear(g.op("Relu", [g.conv("x", "c")], "r"), "y", 8, 8)
    return g.case([1, 4, 8, 8], {"y": [1, 4, 8, 8]})


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("name", ["resnet", "mobilenet", "mlp", "encoder"])
def test_the_first_options_give_a_close_model_that_can_be_recovered(name, settings):
    model, samples = getattr(networks, name)()
    before = model.SerializeToString()
    result = quantized(ONNXRTAdaptor(SETTINGS[settings]), model, samples)
    onnx.checker.check_model(result.model)
    assert 12 < min(sqnr(model, result.model, samples)) < 70
    assert result.model.ByteSize() < 1.6 * len(before) and model.SerializeToString() == before
    stored = json.loads(json.dumps(result.q_config))
    assert ONNXRTAdaptor().recover(model, stored).model == result.model


def test_the_last_options_are_float():
    model, samples = networks.resnet()
    assert min(sqnr(model, quantized(ONNXRTAdaptor(), model, samples, -1).model, samples)) > 90


def test_recipes_and_calibration_limits():
    model, samples = conv_and_matmul()
    adaptor = ONNXRTAdaptor({"recipes": {"first_conv_or_matmul_quantization": False}})
    kinds = op_types(quantized(adaptor, model, samples).model)
    assert kinds["Conv"] == kinds["QLinearMatMul"] == 1
    two = quantized(adaptor, model, samples[:2]).model
    assert two != quantized(adaptor, model, samples).model
    assert two == quantized(adaptor, model, samples, calib_iteration=2).model
    assert two == quantized(adaptor, model, samples, calib_sampling_size=2).model


class Gap:
    def __init__(self, compare_label):
        self.compare_label = compare_label

    def reset(self):
        self.gaps = []

    def update(self, predictions, labels):
        self.gaps.append(np.abs(predictions[0] - np.squeeze(labels)).max())

    def result(self):
        return max(self.gaps)


def test_evaluate():
    model, samples = conv_and_matmul()
    adaptor, loader = ONNXRTAdaptor(), [(sample, 0) for sample in samples]
    expected = np.array(run_all(model, samples))
    assert adaptor.evaluate(model, loader) == 0
    doubled = adaptor.evaluate(model, loader, lambda p: ([p[0][0] * 2], p[1]), [Gap(True)], None, 2)
    assert doubled == pytest.approx(2 * np.abs(expected[:2]).max())
    result, metrics = quantized(adaptor, model, samples), [Gap(True), Gap(False)]
    with pytest.raises(ConfigError, match="fp32_baseline"):
        adaptor.evaluate(result, loader, metrics=metrics)
    assert adaptor.evaluate(model, loader, metrics=metrics, fp32_baseline=True)[1] == 0
    gap = np.abs(np.array(run_all(result.model, samples)) - expected).max()
    assert adaptor.evaluate(result, loader, metrics=metrics)[1] == pytest.approx(gap)


@pytest.mark.parametrize("settings", SETTINGS)
def test_inspect_and_set_tensors(settings, tmp_path):
    model, samples = conv_and_matmul()
    adaptor = ONNXRTAdaptor({**SETTINGS[settings], "workspace_path": tmp_path})
    result, nodes = quantized(adaptor, model, samples), [("Conv_c", "Conv"), "MatMul_y"]
    real = adaptor.inspect_tensor(model, samples, nodes, [1], "all")
    seen = adaptor.inspect_tensor(result, samples, nodes, [1], "all", save_to_disk=True)
    (wanted,), (found,) = real["activation"], seen["activation"]
    np.testing.assert_allclose(found["MatMul_y"]["y"], wanted["MatMul_y"]["y"], atol=0.1)
    weight = seen["weight"]["Conv_c"]["c_w"]
    np.testing.assert_allclose(weight, real["weight"]["Conv_c"]["c_w"], atol=0.01)
    assert (np.load(tmp_path / "inspect_result.npz")["weight/Conv_c/c_w"] == weight).all()
    assert "MatMul_y" in adaptor.inspect_tensor(result, samples)["activation"][0]

    new = {k: v / 2 for tensors in real["weight"].values() for k, v in tensors.items()}
    with pytest.raises(DataError, match="shape"):
        adaptor.set_tensor(result, {**new, "y_w": np.ones(3)})
    with pytest.raises(ModelError, match="c_w"):
        adaptor.set_tensor(result, {"c_ww": weight})
    adaptor.save(adaptor.set_tensor(result, new), tmp_path)
    expected = adaptor.set_tensor(model, new).model
    assert sqnr(model, expected, samples)[0] < 5
    assert sqnr(expected, onnx.load(tmp_path / "best_model.onnx"), samples)[0] > 20


def test_a_stored_q_config():
    model, samples = conv_and_matmul()
    stored = json.loads((FIXTURES / "q_config_v1.json").read_text())
    recovered = ONNXRTAdaptor().recover(model, stored).model
    assert op_types(recovered)["QLinearConv"] == 1 and sqnr(model, recovered, samples)[0] > 25
    with pytest.raises(ConfigError, match="version 1"):
        ONNXRTAdaptor().recover(model, {**stored, "version": 2})
    with pytest.raises(ConfigError, match="another model"):
        ONNXRTAdaptor().recover(networks.mlp()[0], stored)


@pytest.mark.parametrize(
    "settings",
    [
        {"aproach": ""},
        {"approach": "qat"},
        {"format": "qdqq"},
        {"device": "gpu"},
        {"recipes": {"x": 1}},
    ],
)
def test_bad_settings(settings):
    with pytest.raises(ConfigError):
        ONNXRTAdaptor(settings)


def test_padded_ids_get_the_mask_that_the_models_files_imply(tmp_path):
    model = build(
        """g (int64[b, t] input_ids, int64[b, t] attention_mask) => (float[b, t, 64] y) {
            e = Gather(E, input_ids)  h = MatMul(e, W)  m = Cast<to = 1>(attention_mask)
            last = Constant<value_ints = [2]>()  column = Unsqueeze(m, last)
            y = Mul(h, column) }""",
        E=weight(0),
        W=weight(1),
    )
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text('{"pad_token_id": 1}')
    loader, seen = [({"input_ids": np.array([[5, 6, 1, 1]])}, 0)], []

    def postprocess(pair):
        seen.append(pair[0][0])
        return pair

    ONNXRTAdaptor().evaluate(tmp_path / "model.onnx", loader, postprocess)
    augment = ONNXRTAugment(ONNXModel(tmp_path / "model.onnx"), loader, ["Mul"])
    seen += [readings["y"][0] for readings in augment.read_tensors(["y"])]
    assert [list(y[0].any(1)) for y in seen] == [[True, True, False, False]] * 2
