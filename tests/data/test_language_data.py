import json

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx import DataError
from nc_onnx.cli import main
from nc_onnx.data import load_samples
from nc_onnx.graph.loading import load_model
from tests.models import networks
from tests.models.builder import GraphBuilder, value
from tests.models.shipped import built_decoder, logits_of

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")


def write_folder(folder, model_name="model.onnx"):
    (folder / model_name).parent.mkdir(parents=True)
    onnx.save(built_decoder(), folder / model_name)
    vocabulary = {f"w{i}": i for i in range(1024)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    lines = (" ".join(f"w{i}" for i in range(n, n + 20)) for n in range(5))
    (folder.parent / "text.TXT").write_text("\n".join(lines))
    return folder / model_name, folder.parent / "text.TXT"


@pytest.mark.parametrize("name", ["model.onnx", "onnx/model.onnx"])
def test_the_tokenizer_is_found_beside_the_model_or_above_it(name, tmp_path):
    model, text = write_folder(tmp_path / "in", name)
    model.rename(tmp_path / "blob")
    model.symlink_to(tmp_path / "blob")  # as in a download cache
    assert nc_onnx.quantize(model, None, "rtn", data=text).report.samples == 5
    assert nc_onnx.compare(model, model, data=nc_onnx.TextFile(text, max_length=10)).samples == 10
    with pytest.raises(DataError, match=r"no tokenizer\.json beside the model"):
        nc_onnx.quantize(built_decoder(), data=text)


def test_the_command_takes_a_folder_and_a_text(tmp_path, capsys):
    _, text = write_folder(tmp_path / "in")
    command = ["quantize", tmp_path / "in", "-o", tmp_path / "out", "--data", text, "--json"]
    assert main([*map(str, command), "--max-length", "10"]) == 0
    assert "windows" in capsys.readouterr().out and (tmp_path / "out/tokenizer.json").exists()


@pytest.mark.parametrize("is_huge", [False, True])
def test_generated_text_is_drawn_from_the_models_own_odds(is_huge, monkeypatch):
    monkeypatch.setattr("nc_onnx.graph.spill.HUGE_MODEL_BYTES", 0 if is_huge else 2**31)
    monkeypatch.setattr("nc_onnx.graph.pieces._LARGE_BYTES", 1000)
    model = built_decoder(tied=False)
    samples = load_samples("Generated", load_model(model), limit=4)
    ids = np.concatenate([feed["input_ids"] for feed in samples])
    assert ids.shape == (4, 256) and "wrote itself" in samples.notices[0]
    logits = logits_of(model, ids)[:, :-1]
    odds = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    surprise = -np.take_along_axis(odds, ids[:, 1:, None], -1).mean()
    assert surprise == pytest.approx(-(np.exp(odds) * odds).sum(-1).mean(), rel=0.1)


def counter(length, positions=64, looks_ahead=False):
    """A model without a cache, which is sure that token n + 1 follows token n."""
    g = GraphBuilder()
    g.op("Gather", [g.const("table", 50 * np.roll(np.eye(16), 1, 1)), "input_ids"], "rows")
    places = g.op(
        "CumSum",
        [
            g.op("Pow", ["input_ids", g.const("zero", 0, np.int64)], "ones"),
            g.const("one", 1, np.int64),
        ],
        "places",
    )
    g.op("Gather", [g.const("positions", np.zeros((positions + 1, 16))), places], "offsets")
    mean = g.op("ReduceMean", ["rows"], "mean", axes=[1])
    g.op("Add", ["rows", mean if looks_ahead else "offsets"], "logits")
    ids = value("input_ids", ["batch", length], onnx.TensorProto.INT64)
    return load_model(g.model([ids], [value("logits", ["batch", length, 16])]))


@pytest.mark.parametrize(
    ("length", "positions", "want"), [("n", 64, 48), ("n", 12, 12), (20, 64, 20)]
)
def test_a_model_without_a_cache_writes_as_far_as_it_can(length, positions, want):
    ids = load_samples("generated", counter(length, positions), limit=2)[1]["input_ids"]
    assert ids.shape == (1, want) and (np.diff(ids) % 16 == 1).all()


def test_other_models_are_refused():
    with pytest.raises(DataError, match="looks at later tokens"):
        load_samples("generated", counter("n", looks_ahead=True))
    with pytest.raises(DataError, match="predicts the next token"):
        nc_onnx.quantize(networks.resnet()[0], data="generated")
