"""A recording is private, is replaced whole, and never costs the user a file."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.cli import main
from nc_onnx.recording import replacing
from nc_onnx.recording.reading import is_recording
from nc_onnx.recording.tap.store import Store
from tests.models import applications as apps
from tests.models.applications import linear, session
from tests.recording.test_command import START
from tests.recording.test_recording import FIXTURE, recorded

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs modes, fork and signals")
LITTER = [".DS_Store", "._recording.json", "._0.jsonl", "Thumbs.db", "desktop.ini"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(linear(), "model.onnx")


def call(*values):
    runner = session(linear())
    for value in values:
        runner.run(None, {"x": np.full((2, 64), value, np.float32)})


def record(*values, folder="calls"):
    with nc_onnx.record(folder):
        call(*values)


def values(folder="calls"):
    return [feed["x"][0, 0] for feed in recorded(folder, linear())]


def contents(folder="calls"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def command(script, folder="calls"):
    return main(["record", "-o", folder, "--", sys.executable, "-c", START + script])


@pytest.mark.parametrize(
    "text", ['{"speaker": "Ann"}', '{"version": 1, "clips": []}', '{"version": 3}', "[1]", "", "a"]
)
def test_a_users_own_manifest_is_refused_and_is_no_recording(text):
    os.mkdir("calls")
    Path("calls/recording.json").write_text(text)
    with pytest.raises(nc_onnx.OutputError, match="did not write"):
        record(1)
    assert contents() == {Path("calls/recording.json"): text.encode()}
    assert not is_recording("calls")


def test_a_manifest_that_the_program_writes_meanwhile_stays():
    record(1)
    with pytest.warns(nc_onnx.NcOnnxWarning, match="not be replaced"), nc_onnx.record("calls"):
        call(2)
        Path("calls/recording.json").write_text("mine")
    assert Path("calls/recording.json").read_text() == "mine"


@pytest.mark.parametrize("version", [1, 2])
def test_only_our_own_files_go_with_an_earlier_recording(version):
    shutil.copytree(FIXTURE.with_name(f"recording-v{version}"), "calls")
    folders = [Path("calls"), *(path for path in Path("calls").rglob("*") if path.is_dir())]
    names = "notes.txt", "labels.jsonl", "clips/0.jsonl", "process-2024-01/0.jsonl"
    own = [folder / name for folder in folders for name in names]
    for file in own:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine\n")
    assert len(recorded("calls", apps.decoder())) == 6
    record(1)
    assert values() == [1]
    assert [file.read_text() for file in own] == ["mine\n"] * len(own)
    assert len(list(Path("calls").rglob("*.bin"))) == 1


def test_what_the_system_leaves_blocks_nothing_and_the_working_directory_stays(monkeypatch):
    os.makedirs("volume/lost+found")
    monkeypatch.chdir("volume")
    before = os.stat(".").st_ino
    for value in (1, 2):
        for folder in [Path(), *Path().glob("take-*"), *Path().glob("take-*/process-*")]:
            for name in LITTER:
                (folder / name).write_bytes(b"\0\5\26\7\n")
        assert value == 1 or values(".") == [1]
        record(value, folder=".")
    assert values(".") == [2]
    assert len(list(Path().glob("take-*"))) == 1
    assert os.stat(os.getcwd()).st_ino == before


@pytest.mark.parametrize("ending", [KeyboardInterrupt(), RuntimeError(), SystemExit(1)])
def test_a_recording_that_is_cut_short_costs_neither_the_earlier_calls_nor_its_own(ending):
    record(1, 2, 3)
    warned = pytest.warns(nc_onnx.NcOnnxWarning, match="cut short")
    with warned as said, pytest.raises(type(ending)), nc_onnx.record("calls"):
        call(4)
        raise ending
    assert values() == [1, 2, 3]
    (take,) = (take for take in Path("calls").glob("take-*") if take.name in str(said[0].message))
    assert values(take) == [4]
    record(5)
    assert values() == [5] and not take.exists()


def test_a_server_that_is_stopped_replaces_a_shorter_recording():
    record(1)
    with pytest.raises(KeyboardInterrupt), nc_onnx.record("calls"):
        call(2, 3)
        raise KeyboardInterrupt
    assert values() == [2, 3]


def test_a_command_that_fails_or_makes_no_call_keeps_the_earlier_recording(capsys):
    record(1, 2)
    before = contents()
    assert command("pass") == 0
    assert contents() == before
    assert command("call(3); sys.exit(4)") == 4
    assert values() == [1, 2]
    assert capsys.readouterr().err.count("is kept") == 2


def full_disk(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("written", [[], [4]])
def test_a_full_disk_keeps_the_earlier_recording(monkeypatch, written):
    record(1, 2, 3)
    with pytest.warns(nc_onnx.NcOnnxWarning) as said, nc_onnx.record("calls"):
        call(*written)
        monkeypatch.setattr(Store, "write", full_disk)
        call(5, 6, 7, 8)
    assert "could not be written" in str(said[0].message)
    assert values() == [1, 2, 3]


def test_a_disk_that_is_full_before_or_after_the_calls_keeps_it_too(monkeypatch):
    record(1)
    with pytest.warns(nc_onnx.NcOnnxWarning, match="No space"), nc_onnx.record("calls"):
        call(2)
        monkeypatch.setattr(replacing, "_write", full_disk)
    before = contents()
    with pytest.raises(nc_onnx.OutputError, match="No space"):
        record(3)
    assert contents() == before
    assert values() == [1]


def test_an_interruption_at_any_step_leaves_one_whole_recording(monkeypatch):
    """Once interrupted, no later change reaches the disk, as after a kill."""
    steps_left = 0

    def counted(function):
        def change(*arguments, **keywords):
            nonlocal steps_left
            steps_left -= 1
            if steps_left < 0:
                raise KeyboardInterrupt
            return function(*arguments, **keywords)

        return change

    outcomes = []
    while steps_left <= 0:
        record(1, 2)
        steps_left = len(outcomes)
        with monkeypatch.context() as patch:
            for name in ("mkdir", "replace", "unlink", "rmdir", "fsync"):
                patch.setattr(os, name, counted(getattr(os, name)))
            try:
                record(3, 4, 5)
            except KeyboardInterrupt:
                assert steps_left < 0
        outcomes.append(tuple(values()))
    assert set(outcomes) == {(1, 2), (3, 4, 5)}
    assert len(list(Path("calls").glob("take-*"))) == 1


@posix_only
def test_a_killed_block_leaves_its_calls_or_the_earlier_recording():
    script = "import nc_onnx\nwith nc_onnx.record('calls'): call({}); os.kill(os.getpid(), 9)"
    for value in (1, 2):
        subprocess.run([sys.executable, "-c", START + script.format(value)])
        assert values() == [1]
    record(3)
    assert values() == [3]
    assert len(list(Path("calls").glob("take-*"))) == 1


def test_a_second_recorder_is_refused_before_its_program_runs(capsys):
    with nc_onnx.record("calls"):
        call(1)
        assert command("open('ran', 'w')") == 1
        call(2)
    assert "Another program is being recorded" in capsys.readouterr().err
    assert values() == [1, 2] and not os.path.exists("ran")


@posix_only
@pytest.mark.parametrize("exists", [False, True])
def test_only_the_owner_can_read_a_recording_from_its_first_byte(exists):
    def shared():
        return [path for path in Path("calls").rglob("*") if path.stat().st_mode & 0o077]

    umask = os.umask(0)
    try:
        if exists:
            os.mkdir("calls")
        with nc_onnx.record("calls"):
            call(1)
            subprocess.run([sys.executable, "-c", START + "call(2)"], check=True)
            assert shared() == []
        assert values() == [1, 2]
        assert command("call(3)") == 0
    finally:
        os.umask(umask)
    assert values() == [3] and shared() == []
    assert os.stat("calls").st_mode & 0o777 == (0o777 if exists else 0o700)


def test_a_child_is_recorded_until_the_block_ends_and_the_environment_comes_back():
    before = dict(os.environ)
    script = START + "call(1); print(flush=True); sys.stdin.read(); call(2)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with nc_onnx.record("calls"):
        child = subprocess.Popen([sys.executable, "-c", script], **pipes)
        child.stdout.readline()
    child.communicate()
    assert child.returncode == 0
    assert values() == [1]
    assert dict(os.environ) == before


def test_a_recording_inside_another_takes_nothing_from_it():
    with nc_onnx.record("calls"):
        assert command("call(1)", "inner") == 0
    assert values() == values("inner") == [1]


@posix_only
def test_a_fork_that_leaves_the_block_does_not_end_the_recording():
    script = """import nc_onnx
with nc_onnx.record("calls"):
    if os.fork():
        os.wait(); call(2)
    else:
        call(1)
os._exit(0)  # at a normal exit, the fork would wait for onnxruntime's threads, which it lacks
"""
    subprocess.run([sys.executable, "-c", START + script], check=True)
    assert sorted(values()) == [1, 2]
