"""Whole runs that are repeated, killed, or short of disk space."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.cli import main
from nc_onnx.graph import saving
from tests.models import networks
from tests.models.builder import sqnr, worst_sqnr_db
from tests.models.written import written
from tests.paths import ROOT

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")
ARGUMENTS = ["quantize", "model.onnx", "-o", "out/q.onnx", "--algo", "rtn", "--no-verify", "-q"]
REPEATED = """
import hashlib, warnings
import nc_onnx
from tests.models import networks
from tests.run.test_any_model import ALGORITHMS, BASIC
warnings.simplefilter("ignore")
for build in (networks.resnet, networks.decoder):
    model, samples = build()
    for config in (*BASIC.values(), *ALGORITHMS.values()):
        result = nc_onnx.quantize(model, None, config, data=samples, verify=False)
        print(hashlib.sha256(result.model.SerializeToString()).hexdigest())
"""
FULL_DISK = "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
SIGNALLED = "os.fsync = lambda file: os.kill(os.getpid(), signal.{})"


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def test_the_same_inputs_give_the_same_bytes_in_another_process():
    first, second = (
        python(REPEATED, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in ("1", "2")
    )
    assert first.returncode == 0, first.stderr
    assert first.stdout and first.stdout == second.stdout


@posix_only
@pytest.mark.parametrize(
    ("accident", "status", "message", "options"),
    [
        (FULL_DISK, 1, "enough free space", []),
        (FULL_DISK, 1, "enough free space", ["--external-data"]),
        (SIGNALLED.format("SIGINT"), 130, "Interrupted", ["--external-data"]),
        (SIGNALLED.format("SIGTERM"), -15, "", ["--external-data"]),
        (SIGNALLED.format("SIGKILL"), -9, "", ["--external-data"]),
    ],
)
def test_an_accident_leaves_the_earlier_output_whole(
    tmp_path, monkeypatch, accident, status, message, options
):
    monkeypatch.chdir(tmp_path)
    model, samples = written(
        "(float[1,256] x) => (float[1,256] y) { y = MatMul(x, w) }", w=(256, 256)
    )
    onnx.save(model, "model.onnx")
    assert main([*ARGUMENTS, "--bits", "8", "--external-data"]) == 0
    before = {file: file.read_bytes() for file in Path("out").iterdir()}
    assert len(before) == 2

    code = (
        "import os, resource, signal, sys; from nc_onnx.cli import main; "
        f"signal.signal(signal.SIGINT, signal.default_int_handler); {accident}; sys.exit(main())"
    )
    done = python(code, *ARGUMENTS, "--bits", "4", *options)
    assert done.returncode == status and message in done.stderr and "Traceback" not in done.stderr
    assert {file: file.read_bytes() for file in before} == before
    assert status == -signal.SIGKILL or set(Path("out").iterdir()) == set(before)
    assert sqnr(model, onnx.load("out/q.onnx"), samples)[0] > 35


TERMINATED = """
import os, signal, nc_onnx
from tests.models import networks
model, samples = networks.mlp()
nc_onnx.quantize(model, None, "rtn")
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

def end(path):
    print(os.listdir(os.environ["TMPDIR"]), flush=True)
    os.kill(os.getpid(), signal.SIGTERM)

nc_onnx.tune(model, None, "rtn", eval_fn=end)
"""


@posix_only
def test_sigterm_ends_a_program_and_leaves_no_temporary_file(tmp_path):
    done = python(TERMINATED, cwd=ROOT, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert done.returncode == -signal.SIGTERM and "nc-onnx-" in done.stdout, done.stderr
    assert not list(tmp_path.glob("nc-onnx-*"))


@posix_only
@pytest.mark.parametrize(("width", "limit"), [(256, 10_000), (8, 100)], ids=["weights", "graph"])
def test_a_full_temporary_folder_is_not_blamed_on_the_model(width, limit):
    import resource

    model, _ = written("(float[1,K] x) => (float[1,K] y) { y = MatMul(x, w) }", w=(width, width))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        with pytest.raises(nc_onnx.OutputError, match=r"TMPDIR.*free space"):
            nc_onnx.quantize(model, None, "dynamic_quant")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@posix_only
@pytest.mark.parametrize("config", ["static_quant", "dynamic_quant", {"rtn": {"weight_bits": 8}}])
def test_a_large_model_in_a_hugging_face_cache_gets_external_data(tmp_path, monkeypatch, config):
    monkeypatch.setattr(saving, "EXTERNAL_DATA_BYTES", 1000)
    model, samples = written(
        "(float[1,256] x) => (float[1,256] y) { y = MatMul(x, w) }", w=(256, 256)
    )
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    copy = onnx.load_from_string(model.SerializeToString())
    onnx.save(copy, blobs / "model.onnx", save_as_external_data=True, location="weights")
    for name, blob in (("model.onnx", "a" * 40), ("weights", "b" * 64)):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    output = tmp_path / "out" / "q.onnx"
    report = nc_onnx.quantize(snapshot / "model.onnx", output, config, data=samples).report
    assert len(list(output.parent.iterdir())) == 2
    assert min(worst_sqnr_db(report), *sqnr(model, onnx.load(output), samples)) > 30


def test_wrong_samples_are_refused_before_anything_is_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, samples = networks.resnet()
    onnx.save(model, "model.onnx")
    np.save("last.npy", np.concatenate([sample["x"] for sample in samples]).transpose(0, 2, 3, 1))
    assert main([*ARGUMENTS, "--data", "last.npy"]) == 1
    assert "NHWC" in capsys.readouterr().err and not Path("out").exists()
