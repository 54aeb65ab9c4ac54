"""nc-onnx record, on programs in processes of their own."""

import os
import signal
import subprocess
import sys
import types

import onnx
import pytest

from nc_onnx.cli import main, record
from tests.models.applications import linear
from tests.recording.test_recording import recorded

START = """
import os, sys
assert "numpy" not in sys.modules
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
def call(value):
    return session.run(None, {"x": np.full((1, 64), value, np.float32)})[0].sum()
"""
RECORD = [sys.executable, "-m", "nc_onnx", "record", "-q", "-o", "calls", "--"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(linear(), "model.onnx")


def values():
    return [feed["x"][0, 0] for feed in recorded("calls", "model.onnx")]


def test_the_program_behaves_as_it_does_alone(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("print('the site starts')")
    path = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", ".")])
    script = START + "print(call(int(input())), sys.argv, sys.path, 'nc_onnx' in sys.modules)\n"
    command = [sys.executable, "-c", script + "sys.exit(7)", "-o", "--", "x"]
    options = {"env": {**os.environ, "PYTHONPATH": path}, "input": b"5", "capture_output": True}
    alone, watched = (subprocess.run(c, **options) for c in (command, RECORD + command))
    assert (watched.returncode, watched.stderr) == (7, alone.stderr)
    assert watched.stdout.split(b"\n", 1)[1] == alone.stdout  # our own Python has a site too
    assert values() == [5]


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")
def test_forks_are_recorded_and_a_killed_program_leaves_its_calls():
    script = "call(1)\nif not os.fork(): call(2); os._exit(0)\nos.wait(); call(3)\n"
    command = [sys.executable, "-c", START + script + "os.kill(os.getpid(), 9)"]
    assert subprocess.run(RECORD + command).returncode == -signal.SIGKILL
    assert sorted(values()) == [1, 2, 3]


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_program(number):
    script = f"import signal, sys\nsignal.signal({int(number)}, lambda *_: sys.exit(5))\n"
    command = [sys.executable, "-c", script + "print(flush=True); sys.stdin.read()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # A shell starts its background jobs with SIGINT ignored, which the recorder respects.
    pipes["preexec_fn"] = lambda: signal.signal(number, signal.SIG_DFL)
    with subprocess.Popen(RECORD + command, start_new_session=True, **pipes) as recorder:
        recorder.stdout.readline()
        recorder.send_signal(number)
        assert recorder.wait(60) == 5


def test_a_program_without_calls_or_that_cannot_start_is_said_so(capsys):
    assert main(["record", "-o", "calls", "--", sys.executable, "-c", "pass"]) == 0
    assert "No call was recorded" in capsys.readouterr().err
    assert main(["record", "-o", "calls", "--", "./model.onnx"]) == 1
    assert "Cannot run './model.onnx'" in capsys.readouterr().err
    assert main(["record", "-o", "calls"]) == 1
    assert "no command" in capsys.readouterr().err


def test_on_windows_the_program_is_the_one_on_the_path(monkeypatch):
    monkeypatch.setattr(record, "sys", types.SimpleNamespace(platform="win32"))
    monkeypatch.setattr(record.shutil, "which", {"python": "venv/python.EXE"}.get)
    assert record._located(["python", "app.py"]) == ["venv/python.EXE", "app.py"]
    assert record._located(["missing"]) == ["missing"]
