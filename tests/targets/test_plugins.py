"""Targets and execution providers that other packages bring."""

import os
import subprocess
import sys
from importlib import metadata

import pytest

import nc_onnx
from tests.models.builder import worst_sqnr_db
from tests.targets.models import branches

LISTS_TARGETS = """
import nc_onnx
from nc_onnx.ops.targets import get_target
print(get_target("toaster").description)
try:
    get_target("kettle")
except nc_onnx.ConfigError as error:
    print(error)
"""


def test_an_entry_point_registers_a_target(tmp_path):
    source = "from nc_onnx.plugin import Target\nTOASTER = Target('toaster', 'warm')\nKETTLE = 3\n"
    (tmp_path / "kitchen.py").write_text(source)
    (info := tmp_path / "kitchen-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: kitchen\nVersion: 1\n")
    points = "[nc_onnx.targets]\ntoaster = kitchen:TOASTER\nkettle = kitchen:KETTLE\n"
    (info / "entry_points.txt").write_text(points)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-c", LISTS_TARGETS]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("warm\n")
    assert "Plugin 'kettle' failed to load" in done.stdout and "takes a Target" in done.stdout


def test_a_plugin_provider_can_be_named():
    plugin = pytest.importorskip("onnxruntime_qnn")
    model, samples = branches()
    quantized = nc_onnx.quantize(model, None, "static_quant", data=samples, target="npu").model
    options = {"backend_path": plugin.get_qnn_htp_path(), "soc_model": 60, "htp_arch": 73}
    there = nc_onnx.compare(
        model, quantized, data=samples[:1], providers=[(plugin.EP_NAME, options)]
    )
    here = nc_onnx.compare(model, quantized, data=samples[:1])
    assert 20 < worst_sqnr_db(there) != worst_sqnr_db(here)


@pytest.mark.parametrize(
    ("builds", "cause"),
    [
        (["onnxruntime"], "Install its plugin"),
        (["onnxruntime", "onnxruntime-gpu"], "onnxruntime and onnxruntime-gpu install into one"),
    ],
)
def test_a_missing_provider_names_the_cause(builds, cause, monkeypatch):
    monkeypatch.setattr(metadata, "packages_distributions", lambda: {"onnxruntime": builds})
    with pytest.raises(nc_onnx.ConfigError, match=cause):
        nc_onnx.quantize(branches()[0], providers=["CUDAExecutionProvider"])
