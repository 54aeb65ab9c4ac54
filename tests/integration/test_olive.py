"""The pass runs in a real Olive workflow."""

import logging
import os

import onnx
import pytest

from nc_onnx import testing
from tests.models.builder import op_types, sqnr

# Olive sends a first event even with its telemetry off, unless it finds itself in CI.
os.environ.update(CI="1", OLIVE_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")

SCRIPT = """
from olive.data.registry import Registry

from nc_onnx import testing


@Registry.register_dataset()
def images():
    return [({"x": image}, 0) for sample in testing.convnet()[1] for image in sample["x"]]
"""


@pytest.fixture
def workflow(tmp_path, monkeypatch):
    from olive.workflows import run

    from nc_onnx.olive import package_config

    monkeypatch.chdir(tmp_path)
    onnx.save(testing.convnet()[0], "float.onnx")
    (tmp_path / "user.py").write_text(SCRIPT)

    def quantized(**parameters):
        images = {"name": "images", "user_script": "user.py"}
        images |= {
            "load_dataset_config": {"type": "images"},
            "dataloader_config": {"batch_size": 2},
        }
        config = {
            "input_model": {"type": "ONNXModel", "model_path": "float.onnx"},
            "data_configs": [images],
            "passes": {"quantize": {"type": "NcOnnxQuantization", **parameters}},
            "output_dir": "out",
        }
        run(config, package_config=package_config())
        (path,) = (tmp_path / "out").rglob("*.onnx")
        return onnx.load(path)

    return quantized


def test_a_workflow_calibrates_on_its_data_config(workflow):
    model, samples = testing.convnet()
    result = workflow(data_config="images", recipe={"static_quant": {}}, threads=1)
    assert op_types(result)["QuantizeLinear"] >= 4
    assert sqnr(model, result, samples)[0] > 25


def test_external_data_reaches_the_output_and_warnings_reach_olives_log(workflow, tmp_path, caplog):
    logging.getLogger("olive.passes.nc_onnx").addHandler(caplog.handler)
    model, samples = testing.convnet()
    result = workflow(recipe={"rtn": {"weight_bits": 8}}, save_as_external_data=True)
    assert list((tmp_path / "out").rglob("*.data"))
    assert sqnr(model, result, samples)[0] > 30
    assert any(r.name.startswith("olive") and "needs data" in r.message for r in caplog.records)
