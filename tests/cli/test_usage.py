"""Help, usage errors and sizes on the command line."""

import argparse
import re
import shlex

import numpy as np
import onnx
import pytest

from nc_onnx.cli import main
from nc_onnx.cli.usage import size
from tests.released.commands import command

COMMANDS = ("", "quantize", "tune", "compare", "batch", "job", "info", "algorithms")


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]>
        g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }"""
    )
    random = np.random.default_rng(0)
    weight = random.normal(size=(64, 64)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    for name in ("model", "encoder", "decoder"):
        onnx.save(model, f"{name}.onnx")
    np.save("samples.npy", random.normal(size=(128, 64)).astype(np.float32))
    np.savez("other.npz", a=np.load("samples.npy"), b=np.zeros(128))
    return tmp_path


@pytest.mark.parametrize("name", COMMANDS)
def test_the_examples_of_each_help_run(files, name):
    (files / "job.toml").write_text('[[models]]\ninput = "model.onnx"\noutput = "job.onnx"\n')
    command("quantize model.onnx -o model.int8.onnx")
    uses = re.findall(r"^  nc-onnx (.*)", command(f"{name} --help"), re.M)
    assert uses and [main(shlex.split(use)) for use in uses] == [0] * len(uses)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: COMMAND"),
        ("quantise m.onnx", "Did you mean 'quantize'?"),
        ("quantize m.onnx", "required: -o/--output"),
        ("quantize m.onnx -o q --calib x", "no option '--calib'. Did you mean .*--data"),
        ("quantize m.onnx -o q --tolerence=1%", "Did you mean --tolerance?"),
        ("quantize m.onnx -o q --max-bytes fifty", "like 50MB"),
        ("info a.onnx b.onnx", "'b.onnx' is one argument too many"),
        ("tune m.onnx -o q --objective small", "Did you mean 'smallest'?"),
    ],
)
def test_a_usage_error_is_one_line_and_a_hint(capsys, line, message):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    error, hint = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and re.search(message, error) and "--help" in hint


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--bits 16", "--algo half_precision"),
        ("--bits 12", "Choose from: 2, 3"),
        ("--target CUDA", "choose 'tensorrt'"),
        ("--data other.npz", "Name each array after its input"),
    ],
)
def test_a_common_mistake_gets_its_remedy(files, capsys, flags, message):
    assert main(f"quantize model.onnx -o q.onnx {flags}".split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "count"),
    [("4096", 4096), ("50MB", 50 * 10**6), ("1.5 GiB", 3 * 2**29), ("4.35k", 4350), ("7b", 7)],
)
def test_sizes_take_units(text, count):
    assert size(text) == count


@pytest.mark.parametrize("text", ["1.5", "-3MB", "MB", "1,5MB", "5 bits"])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match="is no size"):
        size(text)


def test_a_budget_with_a_unit_is_kept(files):
    command("quantize model.onnx -o q.onnx --max-bytes 4kB --data samples.npy")
    assert (files / "q.onnx").stat().st_size <= 4000
