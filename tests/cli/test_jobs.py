"""nc-onnx batch and nc-onnx job."""

import json
from pathlib import Path

import onnx
import pytest

from nc_onnx.cli import main
from tests.models import networks
from tests.models.builder import sqnr
from tests.models.pairs import Pairs
from tests.paths import FIXTURES

MLP, SAMPLES = networks.mlp()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    for name in "ab":
        onnx.save(MLP, f"models/{name}.onnx")


def outputs(folder="out"):
    return sorted(path.name for path in Path(folder).glob("*"))


def test_batch_names_outputs_and_skips_existing(capsys):
    Path("out").mkdir()
    Path("out/a_int4.onnx").write_text("earlier")
    assert main(["batch", "models/*.onnx", "-o", "out", "-b", "4", "--skip-existing"]) == 0
    assert "1 skipped, 1 done" in capsys.readouterr().out
    assert Path("out/a_int4.onnx").read_text() == "earlier"
    assert 10 < min(sqnr(MLP, onnx.load("out/b_int4.onnx"), SAMPLES)) < 25


def test_batch_stops_or_continues_after_an_error(capsys):
    Path("models/a.onnx").write_text("junk")
    assert main(["batch", "models", "-o", "out"]) == 1
    assert "1 failed, 1 not run" in capsys.readouterr().out and not outputs()
    assert main(["batch", "models", "-o", "out", "--continue-on-error", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["counts"] == {"failed": 1, "done": 1}
    assert outputs() == ["b_int8.onnx"]


def test_batch_does_not_quantize_its_own_outputs():
    for _ in range(2):
        assert main(["batch", "models", "models/a.onnx", "-o", "models"]) == 0
    assert outputs("models") == ["a.onnx", "a_int8.onnx", "b.onnx", "b_int8.onnx"]


@pytest.mark.parametrize("models", ["models", "models/*.onnx"])
def test_batch_passes_over_the_resource_forks_of_macos(models):
    Path("models/._a.onnx").write_bytes(b"\0\5\26\7")
    assert main(["batch", models, "-o", "out"]) == 0
    assert outputs() == ["a_int8.onnx", "b_int8.onnx"]


def test_batch_refuses_clashes_and_empty_matches(capsys):
    onnx.save(MLP, "a.onnx")
    for models, message in [(["a.onnx", "models"], "both be written"), (["*.pb"], "No model")]:
        assert main(["batch", *models, "-o", "out"]) == 1
        assert message in capsys.readouterr().err and not outputs()


@pytest.mark.parametrize(
    ("command", "name"), [("job", "job-v1.toml"), ("config", "job-v1.yaml"), ("job", "job-v1.json")]
)
def test_job(command, name, tmp_path, monkeypatch, capsys):
    text = (FIXTURES / name).read_text()
    Path(name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    monkeypatch.chdir("models")
    assert main([command, str(tmp_path / name), "--dry-run"]) == 0
    assert "4 planned" in capsys.readouterr().out and not (tmp_path / "out").exists()
    assert main([command, str(tmp_path / name)]) == 0
    assert outputs("../out") == ["a4.onnx", "a_int8.onnx", "b_int8.onnx", "b_static.onnx"]
    four, eight = (sqnr(MLP, onnx.load(f"../out/{n}.onnx"), SAMPLES)[0] for n in ("a4", "a_int8"))
    assert four < 25 < eight
    static = Pairs(onnx.load("../out/b_static.onnx"))
    assert static.of("QuantizeLinear") and "MatMul_fc2" not in static.quantized_layers()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold keys"),
        ("bits: 8", "nothing to do"),
        ("version: 2", "Upgrade"),
        ("bitz: 8", "Did you mean 'bits'"),
        ("bits: 8\nbits: 4", "line 2 repeats 'bits'"),
        ("bits: many", "expected int"),
        ("version: '1'", "expected int"),
        ("method:", "has no value"),
        ("models: [", "not valid YAML"),
        ("models: !!python/name:os.getcwd", "not valid YAML"),
        ("models: [{input: models/a.onnx}]", "'output'"),
        ("models: [{input: models/a.onnx, output: models/a.onnx}]", "overwrite the input"),
        ("models: [{input: models/a.onnx, output: x.npy, data: x.npy}]", "overwrite the input"),
        ("models: [{input: models/a.onnx, output: job.yaml}]", "overwrite the input"),
        ("models: [{input: missing.onnx, output: q.onnx}]", "does not exist"),
        ("target: gpu\nbatch: {input_dir: models, output_dir: out}", "no target 'gpu'"),
    ],
)
def test_bad_job_files(text, message, capsys):
    Path("job.yaml").write_text(text)
    assert main(["job", "job.yaml", "--dry-run"]) == 1
    assert message in capsys.readouterr().err


def test_a_dry_run_checks_the_provider(capsys):
    assert main(["batch", "models", "-o", "out", "--dry-run", "--provider", "Abacus"]) == 1
    assert capsys.readouterr().err.count("'Abacus' is not available") == 1
