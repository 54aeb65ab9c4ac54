"""Windows neither replaces nor deletes a file that is mapped. These tests imitate that on Linux."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

import nc_onnx
from tests.models.builder import sqnr
from tests.models.written import written

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps"),
    pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning"),
]


@pytest.fixture
def case(tmp_path, monkeypatch):
    """A model in model.onnx and its samples, in a folder where mapped files cannot be changed."""

    def refusing(function, path_count):
        def call(*arguments, **options):
            mapped = Path("/proc/self/maps").read_text()
            for path in arguments[:path_count]:
                if f"{os.path.realpath(path)}\n" in mapped:
                    raise PermissionError(13, "The file is being used by another process", path)
            return function(*arguments, **options)

        return call

    for name, path_count in (("replace", 2), ("rename", 2), ("unlink", 1)):
        monkeypatch.setattr(os, name, refusing(getattr(os, name), path_count))
    monkeypatch.setattr("nc_onnx.run.counterparts.sys", SimpleNamespace(platform="win32"))
    monkeypatch.chdir(tmp_path)
    model, samples = written(
        "(float[4,256] x) => (float[4,256] y) { y = MatMul(x, w) }", w=(256, 256)
    )
    onnx.save(model, "model.onnx")
    return model, samples


def test_tuning_moves_no_mapped_file(case):
    model, samples = case
    nc_onnx.tune("model.onnx", "out.onnx", data=samples, max_trials=2, external_data=True)
    assert sqnr(model, onnx.load("out.onnx"), samples)[0] > 25


@pytest.mark.parametrize(
    "config", ["dynamic_quant", {"rtn": {"weight_format": "dequantize_linear"}}]
)
def test_a_report_that_is_kept_does_not_lock_the_output(config, case):
    _, samples = case
    first = nc_onnx.quantize("model.onnx", "out.onnx", config, data=samples, external_data=True)
    report = nc_onnx.compare("model.onnx", "out.onnx", data=samples)
    for again in (config, {"rtn": {"weight_bits": 8}}):
        nc_onnx.quantize("model.onnx", "out.onnx", again, external_data=True)
    assert len(list(Path().glob("out.onnx*"))) == 2
    assert report.outputs[0].sqnr_db == pytest.approx(first.report.outputs[0].sqnr_db, abs=1)
    assert len(report.layer_errors) == 1
