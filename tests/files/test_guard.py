"""No output replaces a file that its run reads or writes, whichever way the run was started."""

import json
import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from PIL import Image

import nc_onnx
from nc_onnx import OutputError, quantize
from nc_onnx.cli import main
from nc_onnx.compat import quantize_rs, quark
from tests.models.builder import sqnr, worst_sqnr_db
from tests.models.written import written

MODEL, SAMPLES = written(
    "(float[1,3,8,8] x) => (float[1,64,6,6] y) { y = Conv(x, w) }", w=(64, 3, 3, 3)
)
INPUTS = ["m.onnx", "m.onnx_data", "data/0.npy", "recipe.json", "soft", "hard", "new/../m.onnx"]
OPTIONS = {"config": "recipe.json", "data": "data"}


def contents():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


@pytest.fixture(autouse=True)
def inputs_stay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy = onnx.load_from_string(MODEL.SerializeToString())
    onnx.save(copy, "m.onnx", save_as_external_data=True, location="m.onnx_data")
    Path("data").mkdir()
    np.save("data/0.npy", np.concatenate([sample["x"] for sample in SAMPLES]))
    Path("recipe.json").write_text('{"static_quant": {}}')
    Path("soft").symlink_to("m.onnx_data")
    Path("hard").hardlink_to("data/0.npy")
    before = contents()
    yield
    assert before.items() <= contents().items()


def with_quark(output):
    config = quark.Config(global_quant_config=quark.QuantizationConfig())
    quark.ModelQuantizer(config).quantize_model("m.onnx", output, calibration_data_path="data")


RUNS = {
    "quantize": lambda path: quantize("m.onnx", path, **OPTIONS),
    "wrapped": lambda path: quantize(nc_onnx.ONNXModel("m.onnx"), path, **OPTIONS),
    "tune": lambda path: nc_onnx.tune("m.onnx", path, **OPTIONS),
    "tune's recipe": lambda path: nc_onnx.tune("m.onnx", recipe_path=path, **OPTIONS),
    "quark": with_quark,
    "quantize_rs": lambda path: quantize_rs.quantize_with_calibration("m.onnx", path, "data"),
}


@pytest.mark.parametrize("run", RUNS)
def test_no_run_writes_over_an_input(run):
    for path in INPUTS:
        if path != "recipe.json" or run not in ("quark", "quantize_rs"):
            with pytest.raises(nc_onnx.NcOnnxError, match="overwrite the input"):
                RUNS[run](path)


@pytest.mark.parametrize("run", [quantize, nc_onnx.tune])
def test_no_later_save_writes_over_a_file_of_the_run(run, monkeypatch):
    result = run("m.onnx", "q.onnx", external_data=True, **OPTIONS)
    outputs = [*map(str, Path().glob("q.onnx*"))]
    assert len(outputs) == 2
    with monkeypatch.context() as patch:
        patch.chdir("data")
        for saved in (result, result.report, result.statistics):
            for path in INPUTS + outputs * (saved is not result):
                with pytest.raises(OutputError, match="overwrite"):
                    saved.save(f"../{path}")
    for _ in range(2):
        result.save("q.onnx")
        result.report.save("report.json")
    with pytest.raises(OutputError, match="overwrite the report"):
        result.statistics.save("report.json")


def test_a_comparison_keeps_both_models():
    quantize("m.onnx", "q.onnx", **OPTIONS)
    report = nc_onnx.compare("m.onnx", "q.onnx", data="data")
    for path in ("q.onnx", "m.onnx_data", "data/0.npy"):
        with pytest.raises(OutputError):
            report.save(path)


@pytest.mark.parametrize(
    "command",
    [
        "quantize m.onnx -o q.onnx --config recipe.json --report",
        "quantize m.onnx -o q.onnx --config recipe.json --save-statistics",
        "tune m.onnx -o q.onnx --config recipe.json --save-recipe",
        "tune m.onnx -o q.onnx --config recipe.json --report",
    ],
)
def test_a_command_refuses_before_it_writes_anything(command, capsys):
    before = contents()
    for path in (*INPUTS, "q.onnx"):
        assert main([*command.split(), path, "--data", "data"]) == 1
        assert "overwrite" in capsys.readouterr().err and contents() == before


@pytest.mark.parametrize("output", ["m.onnx_data", "data/0.npy"])
def test_a_job_keeps_what_its_later_models_read(output, capsys):
    onnx.save(MODEL, "first.onnx")
    models = [
        {"input": "first.onnx", "output": output},
        {"input": "m.onnx", "output": "q.onnx", "data": "data"},
    ]
    Path("job.json").write_text(json.dumps({"models": models}))
    assert main(["job", "job.json"]) == 1
    assert "overwrite the input" in capsys.readouterr().err


def test_images_mapped_arrays_and_libraries_are_inputs_too():
    Path("ops.so").touch()
    with pytest.raises(OutputError):
        quantize(MODEL, "ops.so", custom_op_libraries=["ops.so"])
    Image.new("RGB", (8, 8), "red").save("red.png")
    mapped = np.load("data/0.npy", mmap_mode="r")
    for output, data in [("red.png", nc_onnx.ImageFolder(".")), ("data/0.npy", {"x": mapped})]:
        with pytest.raises(OutputError):
            quantize(MODEL, output, data=data)


def test_what_loses_nothing_is_allowed():
    for _ in range(2):
        quantize("m.onnx", "data/q.onnx", **OPTIONS).statistics.save("s.json")
    line = "quantize m.onnx -o q.onnx --config recipe.json --statistics s.json"
    assert main([*line.split(), "--save-statistics", "s.json"]) == 0

    def score(path):
        report = nc_onnx.compare("m.onnx", path, data="data")
        report.save("trial.json")
        return min(worst_sqnr_db(report), 30)

    assert nc_onnx.tune("m.onnx", "q.onnx", eval_fn=score, **OPTIONS).goal_met


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    options = {"config": "~/recipe.json", "data": "~/data"}
    result = quantize("~/m.onnx", "~/out/q.onnx", external_data=True, **options)
    result.report.save("~/out/report.json")
    result.statistics.save("~/out/s.json")
    nc_onnx.tune("~/m.onnx", work_dir="~/work", recipe_path="~/out/r.json", **options)
    assert main(["batch", "~/*.onnx", "-o", "~/many", "--bits", "8"]) == 0
    assert result.path == tmp_path / "out/q.onnx" and len(os.listdir("out")) == 5
    assert os.listdir("work") and os.listdir("many") and not Path("~").exists()
    with pytest.raises(OutputError):
        quantize("m.onnx", "~/m.onnx")


@pytest.mark.parametrize("platform", sorted({sys.platform, "win32"}))
def test_two_writers_of_one_output_leave_a_whole_model(platform, monkeypatch):
    """Windows is imitated by taking its path through our code, with this system's file lock."""
    monkeypatch.setattr("nc_onnx.files._writing.sys", SimpleNamespace(platform=platform))
    model, samples = written("(float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=(64, 64))
    first, second = (
        quantize(model, None, {"dynamic_quant": {"per_channel": each}}) for each in (True, False)
    )
    first.save("q.onnx", external_data=True)
    other = threading.Thread(target=lambda: first.save("q.onnx", external_data=True))
    replace = os.replace

    def let_the_other_in(source, target):
        replace(source, target)
        if Path(target).name == "q.onnx" and other.ident is None:
            other.start()
            other.join(0.3)

    monkeypatch.setattr(os, "replace", let_the_other_in)
    second.save("q.onnx", external_data=True)
    other.join()
    assert sqnr(model, onnx.load("q.onnx"), samples)[0] > 30
    assert len(list(Path().glob("q.onnx*"))) == 2
