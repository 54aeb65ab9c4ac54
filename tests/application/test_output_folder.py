"""An output folder ships nothing private, and replaces an earlier one without loss."""

import errno
import json
import os
import stat
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.cli import main
from tests.application.test_folders import contents
from tests.models.applications import linear, normal, session, weight

posix_only = pytest.mark.skipif(os.name != "posix", reason="reads POSIX permissions")
SAMPLES = normal(0, 16, 64)


def write(path, content=b"x", mode=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    if mode is not None:
        os.chmod(path, mode)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.fixture(autouse=True)
def app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("app/config.json", b"{}")
    onnx.save(linear(0), "app/a.onnx")
    onnx.save(linear(1), "app/b.onnx", save_as_external_data=True, location="b.onnx_data")


def test_samples_hidden_files_and_checkpoints_stay_behind():
    write("app/samples/notes.txt")
    np.save("app/samples/0.npy", SAMPLES)
    with nc_onnx.record("app/calls"):
        session(Path("app/a.onnx")).run(None, {"x": SAMPLES})
    with zipfile.ZipFile("app/weights.bin", "w") as archive:
        archive.writestr("data.pkl", bytes(20_000))
    for name in (".env", ".svn/entries", "model.safetensors", "env/pyvenv.cfg", ".DS_Store"):
        write(f"app/{name}")
    write("app/model-00001-of-00002.safetensors")
    write("app/best.pt", bytes(20_000))
    write("app/.venv/test.onnx", linear(2).SerializeToString())
    write("app/modules.json", json.dumps([{"path": ""}, {"path": "2_Dense"}]).encode())
    np.savez("app/arrays.npz", W=weight(0))
    write("app/saved/variables.data-00000-of-00001", bytes(20_000))
    kept = {
        "lang/model.bin": b"x",
        "voices/one.bin": bytes(20_000),
        "speaker.pt": b"x",
        "2_Dense/model.safetensors": b"x",
    }
    for name, content in kept.items():
        write(f"app/{name}", content)

    report = nc_onnx.quantize("app", "out", "rtn", data="app/samples").report
    models = {"a.onnx", "b.onnx", "b.onnx_data"}
    assert contents(Path("out")).keys() == {*models, *kept, "config.json", "modules.json"}
    checkpoints = "best.pt", "model-00001-of-00002.safetensors", "model.safetensors", "weights.bin"
    checkpoints += "arrays.npz", "saved/variables.data-00000-of-00001"
    for shown in (str(report), report.to_html()):
        assert ".env, .svn, .venv: hidden" in shown and "calls: a recording" in shown
    assert report.left_out == {
        **dict.fromkeys([".env", ".svn", ".venv"], "hidden"),
        **dict.fromkeys(checkpoints, "float weights in another format"),
        "calls": "a recording",
        "env": "a Python environment",
        "samples": "samples",
    }


def test_samples_beside_the_models_stay_behind_one_by_one():
    for name in ("a", "b", "scored"):
        np.save(f"app/{name}.npy", SAMPLES)
    data = {"a.onnx": "app/a.npy", "b.onnx": np.load("app/b.npy", mmap_mode="r")}
    result = nc_onnx.tune("app", "out", "dynamic_quant", data=data, eval_data="app/scored.npy")
    assert list(result.report.left_out) == ["a.npy", "b.npy", "scored.npy"]
    assert not list(Path("out").glob("*.npy")) and Path("out/config.json").exists()


@posix_only
def test_each_file_and_subfolder_keeps_its_mode():
    write("app/private/run.sh")
    modes = {"a.onnx": 0o600, "b.onnx": 0o444, "b.onnx_data": 0o640, "config.json": 0o604}
    modes |= {"private/run.sh": 0o750, "private": 0o700, ".": 0o710}
    for name, mode in modes.items():
        os.chmod(f"app/{name}", mode)
    for _ in range(2):
        nc_onnx.quantize("app", "out", "rtn")
        assert {name: mode_of(f"out/{name}") for name in modes} == modes


def test_the_current_folder_stays_the_current_folder(monkeypatch):
    os.mkdir("here")
    monkeypatch.chdir("here")
    for bits in "84":
        assert main(["quantize", "../app", "-o", ".", "--bits", bits, "--report", "r.json"]) == 0
    assert sorted(os.listdir()) == ["a.onnx", "b.onnx", "b.onnx_data", "config.json", "r.json"]
    assert nc_onnx.Report.load("r.json").parts["a.onnx"].quantized_bytes == os.path.getsize(
        "a.onnx"
    )


def test_a_mount_point_is_written_from_within(monkeypatch, tmp_path):
    (mount := tmp_path / "mount").joinpath("lost+found").mkdir(parents=True)
    rename = Path.rename

    def within_one_file_system(origin, destination):
        if origin.is_relative_to(mount) != Path(destination).is_relative_to(mount):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(origin, destination)

    monkeypatch.setattr(Path, "rename", within_one_file_system)
    nc_onnx.quantize("app", "plain", "rtn")
    inode = mount.stat().st_ino
    for _ in range(2):
        nc_onnx.quantize("app", mount, "rtn")
        assert contents(mount) == contents(Path("plain")) and mount.stat().st_ino == inode
        if (mount / "lost+found").exists():
            (mount / "lost+found").rmdir()


def test_an_earlier_output_keeps_what_was_added_to_it():
    options = {"data": SAMPLES, "work_dir": "out/work"}
    nc_onnx.quantize("app", "out", "gptq", external_data=True, **options)
    added = {"notes.txt": b"mine", ".DS_Store": b"", ".git/HEAD": b"ref", ".env": b"mine"}
    for name, content in added.items():
        write(f"out/{name}", content)
    for folder in ("app", "out"):
        np.save(f"{folder}/samples.npy", SAMPLES)
        write(f"{folder}/model.safetensors")
    report = nc_onnx.quantize("app", "out", "gptq", **{**options, "data": "app/samples.npy"}).report
    assert "resumed" in report.parts["a.onnx"].description
    found = {n: c for n, c in contents(Path("out")).items() if not n.startswith("work/")}
    assert added.items() <= found.items()
    assert found.keys() - added.keys() == contents(Path("app")).keys() - {"samples.npy"}
    write("out/older.onnx")
    with pytest.raises(nc_onnx.OutputError, match=r"older\.onnx"):
        nc_onnx.quantize("app", "out")


def test_the_draft_of_a_killed_run_does_not_block_the_next():
    write("out/.nc-onnx-0123456789abcdef.tmp", b"")
    nc_onnx.quantize("app", "out")
    assert session(Path("out/a.onnx")).run(None, {"x": SAMPLES})[0].any()


def test_a_users_file_with_the_name_of_an_input_is_not_replaced():
    write("project/config.json", b"mine")
    with pytest.raises(nc_onnx.OutputError, match=r"config\.json"):
        nc_onnx.quantize("app", "project")
    assert contents(Path("project")) == {"config.json": b"mine"}


@pytest.mark.parametrize("failing", range(8))
def test_a_failure_while_files_are_moved_puts_the_earlier_ones_back(failing, monkeypatch):
    nc_onnx.quantize("app", "out", {"rtn": {"weight_bits": 8}})
    write("out/notes.txt")
    earlier, rename, calls = contents(Path("out")), Path.rename, iter(range(100))

    def unreliable(origin, destination):
        if next(calls) == failing:
            raise KeyboardInterrupt
        return rename(origin, destination)

    monkeypatch.setattr(Path, "rename", unreliable)
    with pytest.raises(KeyboardInterrupt):
        nc_onnx.quantize("app", "out", "rtn")
    assert contents(Path("out")) == earlier


@pytest.mark.parametrize("name", ["", "a.onnx"], ids=["folder", "file"])
@pytest.mark.parametrize("entry", [nc_onnx.quantize, nc_onnx.tune])
def test_nothing_is_replaced_until_it_is_verified(entry, name):
    paths = Path("app", name), Path("out", name)
    nc_onnx.quantize(*paths, {"rtn": {"weight_bits": 4}})
    earlier, steps = contents(Path("out")), []

    def progress(step, done, total):
        steps.append(step)
        assert contents(Path("out")) == earlier

    entry(*paths, "dynamic_quant", data=SAMPLES, work_dir="work", progress=progress)
    assert "Verifying" in steps and contents(Path("out")) != earlier


def test_a_users_float_model_does_not_make_a_folder_an_earlier_output():
    write("project/a.onnx", linear(7).SerializeToString())
    before = contents(Path("project"))
    with pytest.raises(nc_onnx.OutputError, match=r"a\.onnx"):
        nc_onnx.quantize("app", "project")
    assert contents(Path("project")) == before


def test_a_later_save_does_not_replace_the_file_that_an_input_links_to():
    stored = nc_onnx.quantize(linear(7)).model.SerializeToString()
    write("store/c.onnx", stored)
    Path("app/c.onnx").symlink_to("../store/c.onnx")
    result = nc_onnx.quantize("app")
    with pytest.raises(nc_onnx.OutputError, match="overwrite the input"):
        result.save("store")
    assert contents(Path("store")) == {"c.onnx": stored}


@posix_only
def test_a_private_model_gives_private_results():
    os.chmod("app/a.onnx", 0o600)
    nc_onnx.tune("app/a.onnx", "q/a.onnx", data=SAMPLES, external_data=True, work_dir="work")
    assert {mode_of(file) for file in Path("q").glob("a.onnx*")} == {0o600}
    assert mode_of("work") == 0o700


def test_a_tuned_folders_recipe_stays_inside_the_current_folder(monkeypatch):
    os.mkdir("here")
    monkeypatch.chdir("here")
    result = nc_onnx.tune("../app", ".", "dynamic_quant", data=SAMPLES)
    assert result.recipe_path.parent == Path.cwd() and sorted(os.listdir("..")) == ["app", "here"]
