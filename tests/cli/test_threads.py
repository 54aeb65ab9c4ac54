"""--threads reaches the sessions of every command that runs a model."""

import onnx
import onnxruntime
import pytest

from nc_onnx import testing
from nc_onnx.cli import main

COMMANDS = [
    "quantize m.onnx -o q.onnx --algo rtn",
    "compare m.onnx m.onnx",
    "tune m.onnx -o q.onnx --algo rtn --max-trials 1",
    "batch m.onnx -o out --algo rtn",
]


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(testing.mlp()[0], "m.onnx")


@pytest.mark.parametrize("command", COMMANDS)
def test_no_session_has_more_threads_than_were_given(command, monkeypatch):
    counts, start = set(), onnxruntime.InferenceSession.__init__

    def watched(self, model, sess_options=None, *args, **options):
        counts.add(sess_options.intra_op_num_threads)
        start(self, model, sess_options, *args, **options)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", watched)
    main([*command.split(), "--data", "random", "--threads", "1"])
    assert counts == {1}


def test_a_negative_count_is_refused(capsys):
    assert main([*COMMANDS[0].split(), "--threads", "-1"]) != 0
    assert "threads must be" in capsys.readouterr().err
