"""The quantize, info, algorithms and compare commands."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.cli import main
from tests.models.applications import linear
from tests.models.builder import op_types, sqnr
from tests.models.operator_cases import CASES


@pytest.fixture
def case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, samples = CASES["Relu"][0]()
    onnx.save(model, "model.onnx")
    (tmp_path / "data").mkdir()
    for index, sample in enumerate(samples):
        np.save(f"data/{index}.npy", sample["x"])
    return model, samples


def as_json(capsys, command):
    assert main([*command.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_quantize_then_compare_and_info(case, capsys):
    report = as_json(
        capsys, "quantize model.onnx -o out.onnx --data data --algo static_quant --format qoperator"
    )
    quantized = onnx.load("out.onnx")
    assert op_types(quantized)["QLinearConv"] == 1
    assert list(report["recipe"]) == ["static_quant"]
    (output,) = as_json(capsys, "compare model.onnx out.onnx --data data")["outputs"]
    assert output["sqnr_db"] == pytest.approx(sqnr(case[0], quantized, case[1])[0], abs=1)
    assert as_json(capsys, "info out.onnx")["quantized"]


def test_a_config_file(case):
    nc_onnx.RTNConfig(weight_bits=8).to_json_file("recipe.json")
    assert main(["quantize", "model.onnx", "-o", "out.onnx", "--config", "recipe.json"]) == 0
    assert 35 < sqnr(case[0], onnx.load("out.onnx"), case[1])[0] < 60


def test_info(case, capsys):
    facts = as_json(capsys, "info model.onnx")
    assert facts["inputs"] == [{"name": "x", "type": "float", "shape": [2, 4, 6, 6]}]
    assert (facts["operators"], facts["float_weights"], facts["quantized"]) == (
        {"Conv": 1, "Relu": 1},
        144,
        False,
    )
    assert main(["info", "model.onnx"]) == 0
    assert "x float [2, 4, 6, 6]" in capsys.readouterr().out


@pytest.mark.parametrize("config", ["rtn", {"rtn": {"weight_bits": 8}}, "dynamic_quant"])
def test_info_knows_a_quantized_model(config, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    nc_onnx.quantize(linear(), "small.onnx", config, verify=False)
    assert as_json(capsys, "info small.onnx")["quantized"]


def test_algorithms(capsys):
    listed = {entry["name"]: entry for entry in as_json(capsys, "algorithms")["algorithms"]}
    assert listed.keys() == nc_onnx.algos_mapping.keys()
    assert listed["rtn"]["fields"]["weight_bits"] == 4
    assert all(entry["summary"] for entry in listed.values())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("info missing.onnx", "does not exist"),
        ("info data/0.npy", "not an ONNX model"),
        ("quantize model.onnx -o out.onnx --algo rtm", "Did you mean 'rtn'"),
        ("quantize model.onnx -o out.onnx --algo static_quant", "--data"),
        ("quantize model.onnx -o out.onnx --config missing.json", "missing.json"),
        ("quantize model.onnx -o model.onnx", "model.onnx"),
        ("compare model.onnx missing.onnx", "does not exist"),
    ],
)
def test_a_users_error_is_one_message(case, capsys, command, message):
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err
    assert onnx.load("model.onnx") == case[0]


_HELP = """
import contextlib, sys
from nc_onnx.cli import main
for command in ["", *"quantize tune compare batch job config info algorithms".split()]:
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
sys.exit(" ".join({"numpy", "onnx", "onnxruntime", "onnx_ir", "scipy"} & set(sys.modules)) or 0)
"""


def test_help_imports_no_heavy_library():
    done = subprocess.run([sys.executable, "-c", _HELP], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("usage: nc-onnx") == 9


@pytest.mark.skipif(os.name != "posix", reason="Windows reports a closed pipe otherwise")
def test_a_closed_pipe_ends_the_command_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "nc_onnx", "algorithms"]
    buffered = {**os.environ, "PYTHONUNBUFFERED": ""}
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, env=buffered)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")
