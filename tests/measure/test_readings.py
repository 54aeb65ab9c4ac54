"""What settles how an output is read: its values, the model's folder, or the user. Never a name."""

import json
import shlex

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.cli import main
from nc_onnx.measure.rules import OutputRule, output_rules, register_output_rule
from tests.models.judged import batches, changed, finding, mlp, noisy, normal
from tests.models.tasks import TASKS, feeds
from tests.models.written import written

ROWS = batches(8, 16, 64)


def compared(task, change, **arguments):
    """The report on a generated task's model, against one whose values went through `change`."""
    values = TASKS[task].values(np.random.default_rng(0))
    models = (TASKS[task].model(each) for each in (values, change(values)))
    return nc_onnx.compare(*models, data=feeds(len(values)), **arguments)


@pytest.mark.parametrize("name", ["y", "logits", "class_scores"])
def test_a_name_is_no_evidence(name):
    model = mlp(f"float[N,10] {name}", f"{name} = Identity(l)")
    report = nc_onnx.compare(model, changed(model, w2=lambda w: 1.17 * w), data=ROWS)
    assert report.verdict == "unverified"
    assert f"--output-kind {name}=numbers or --output-kind {name}=logits" in report.reason


def test_the_flags_in_a_reason_can_be_typed_and_settle_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = mlp("float[N,10] y", "y = Identity(l)")
    model.graph.output[0].name = model.graph.node[-1].output[0] = "a $(b); c=1"
    onnx.save(model, "m.onnx")
    onnx.save(changed(model, w2=lambda w: 1.17 * w), "q.onnx")
    np.save("x.npy", normal(128, 64))
    doubt = nc_onnx.compare("m.onnx", "q.onnx", data="x.npy").checks[0].findings[0].doubt
    words = shlex.split(doubt[doubt.index("--output-kind") :])
    command = ["compare", "m.onnx", "q.onnx", "--data", "x.npy", "--strict"]
    assert [main([*command, *flag]) for flag in ([], words[:2], words[3:5])] == [4, 4, 0]


def test_values_that_look_like_logits_bear_noise_and_no_gain():
    noise = normal(400, 10)
    assert compared("peaked logits", lambda v: v + 0.4 * noise).verdict == "accurate"
    louder = compared("peaked logits", lambda v: 1.17 * v)
    assert louder.verdict == "unverified" and "in size by +17.0%" in louder.reason


@pytest.mark.parametrize(("kind", "word"), [("logits:1", "inaccurate"), ("logits:-1", "accurate")])
def test_a_stated_axis_holds_the_classes(kind, word):
    """An offset for each channel changes which channel is largest, and not which column is."""
    offsets = 3 * normal(14, 1, 1)
    report = compared("more classes than columns", lambda v: v + offsets, output_kinds={"y": kind})
    assert report.verdict == word and f"along axis {kind[7:]} (stated)" in report.reason


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("logits:0", "no axis 0 beside the batch's"),
        ("logits:last", "such as logits:1"),
        ("logits:2", "no axis 2"),
        ("audio:1", "takes nothing after it"),
        ("embedding:men", "'mean'"),
        ("objects", "an output of boxes"),
    ],
)
def test_a_kind_that_cannot_be_meant_is_refused(kind, message):
    model = mlp("float[N,10] y", "y = Identity(l)")
    with pytest.raises(nc_onnx.ConfigError, match=message):
        nc_onnx.compare(model, model, data=ROWS, output_kinds={"y": kind})


def test_one_lost_class_among_many_is_inaccurate():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(32, 50, 40)) + 9 * np.eye(40)[rng.integers(40, size=(32, 50))]
    models = (TASKS["tags"].model(v) for v in (values, values - 20 * np.eye(40)[7]))
    found = finding(*models, feeds(32))
    assert found.figures["agreement"].value > 0.95
    assert found.verdict == "inaccurate" and "class 7 is lost" in found.summary


def declared(folder, task, change, files, place="."):
    """The deciding finding for a task's model that lies in a folder with these JSON files."""
    values = TASKS[task].values(np.random.default_rng(0))
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    (folder / place).mkdir(exist_ok=True)
    onnx.save(TASKS[task].model(values), path := folder / place / "model.onnx")
    return finding(path, TASKS[task].model(change(values)), feeds(len(values)))


def config(architecture, labels, **fields):
    names = {str(label): f"LABEL_{label}" for label in range(labels)}
    return {"config.json": {"architectures": [architecture], "id2label": names, **fields}}


HEAD = "BertForSequenceClassification"
TWO_PARTS = {"is_encoder_decoder": True, "encoder": {"hidden_size": 7}, "decoder": {"d_model": 9}}


@pytest.mark.parametrize("place", [".", "onnx"])
@pytest.mark.parametrize(
    ("task", "files", "kind", "word"),
    [
        ("flat logits", config(HEAD, 10), "logits", "accurate"),
        ("flat logits", config(HEAD, 10, problem_type="regression"), "numbers", "inaccurate"),
        (
            "flat logits",
            config(HEAD, 10, problem_type="multi_label_classification"),
            "multilabel",
            "accurate",
        ),
        ("ranking", config(HEAD, 1), "numbers", "inaccurate"),
        ("ranking", config(HEAD, 1, sentence_transformers={}), "ranking", "accurate"),
        ("tags", config("BertForTokenClassification", 7), "logits", "accurate"),
        (
            "more classes than columns",
            config("SegformerForSemanticSegmentation", 14),
            "logits",
            "accurate",
        ),
        ("speech recognition", config("Wav2Vec2ForCTC", 0, vocab_size=16), "ctc", "accurate"),
        ("flat logits", config("CLIPModel", 0, projection_dim=10), "embedding", "accurate"),
        ("tags", config("VisionEncoderDecoderModel", 0, **TWO_PARTS), "features", "accurate"),
    ],
)
def test_the_architecture_in_a_config_settles_the_kind(task, files, kind, word, place, tmp_path):
    found = declared(tmp_path, task, lambda v: 1.17 * v, files, place)
    assert (found.kind, found.verdict, found.basis) == (kind, word, "from config.json")


@pytest.mark.parametrize(
    ("files", "place"),
    [
        (config(HEAD, 3), "."),
        (config(HEAD, 10), "other"),
        ({"config.json": "{not json"}, "."),
        ({"config.json": [1], "modules.json": {"a": 1}}, "."),
        ({"config.json": {"architectures": 3}, "modules.json": [3]}, "."),
    ],
)
def test_a_file_that_does_not_speak_of_the_output_settles_nothing(files, place, tmp_path):
    found = declared(tmp_path, "flat logits", lambda v: 1.17 * v, files, place)
    assert (found.verdict, found.basis) == ("unverified", "assumed")


def test_logits_as_wide_as_an_encoder_are_not_taken_for_its_features(tmp_path):
    parts = {**TWO_PARTS, "decoder": {"d_model": 9, "vocab_size": 7}}
    files = config("VisionEncoderDecoderModel", 0, **parts)
    assert declared(tmp_path, "tags", lambda v: 1.17 * v, files, ".").basis == "assumed"


@pytest.mark.parametrize(
    ("mode", "word"), [("cls_token", "inaccurate"), ("mean_tokens", "accurate"), ("", "unverified")]
)
def test_the_pooling_of_sentence_transformers_settles_an_embedding(mode, word, tmp_path):
    """The first two tokens are blended, which leaves the mean of all nearly as it was."""

    def blended(values):
        units = values / np.linalg.norm(values, axis=2, keepdims=True)
        return np.concatenate([0.8 * units[:, :2] + 0.2 * units[:, 1::-1], units[:, 2:]], 1)

    files = {
        "modules.json": [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}],
        "1_Pooling/config.json": {"word_embedding_dimension": 32, f"pooling_mode_{mode}": True},
    }
    assert declared(tmp_path, "tokens' embeddings", blended, files).verdict == word


@pytest.mark.parametrize(("task", "extra"), [("detect", 0), ("pose", 6)])
def test_the_metadata_of_ultralytics_settles_a_crowded_detector(task, extra):
    """Half of the anchors see an object, so the values alone do not show a detector."""
    values = np.abs(normal(16, 6 + extra, 40)) * 50 + 10
    values[:, 4:6] = np.random.default_rng(0).random((16, 2, 40))
    model = TASKS["picture"].model(values)
    assert finding(model, model, feeds(16)).kind == "numbers"
    onnx.helper.set_model_props(model, {"task": task, "names": "{0: 'cat', 1: 'dog'}"})
    findings = nc_onnx.compare(model, model, data=feeds(16)).checks[0].findings
    assert [each.kind for each in findings] == ["detections", "numbers"][: 1 + bool(extra)]
    assert findings[0].basis == "from the model's metadata"


def test_a_frame_that_is_fed_back_still_counts():
    text = """(float[N,32] x) => (float[N,32] frame, float[N,1] stop) {
        z = MatMul(x, w)  h = Tanh(z)  frame = MatMul(h, p)  stop = ReduceMax <axes=[1]> (one) }"""
    turn = np.linalg.qr(normal(32, 32))[0]
    model = written(text, w=1.3 * turn, p=turn.T, one=np.ones((1, 1), np.float32))[0]
    data = [{"x": normal(1, 32)}]
    for _ in range(15):
        data.append({"x": np.tanh(data[-1]["x"] @ (1.3 * turn)) @ turn.T})
    assert nc_onnx.compare(model, noisy(model, 0.5, "p"), data=data).verdict == "inaccurate"


def test_a_plugin_s_rule_may_claim_several_outputs_and_align_them():
    @register_output_rule("peaks")
    class Peaks(OutputRule):
        aligns = True

        @classmethod
        def claim(cls, outputs):
            return (outputs, np.hstack) if len(outputs) == 2 else None

        def measure(self, pair):
            return {"loss": pair.mean((pair.want.max(1) - pair.got.max(1)) ** 2)}

    def two_outputs(tail):
        return mlp("float[N,10] y, float[N,C] z", f"y = Identity(l)  z = {tail}")

    try:
        found = finding(two_outputs("Neg(l)"), two_outputs("Concat <axis=1> (l, l)"), ROWS)
        same = finding(two_outputs("Identity(l)"), two_outputs("Concat <axis=1> (l, l)"), ROWS)
    finally:
        del output_rules["peaks"]
    assert (found.output, found.kind, found.verdict) == ("y, z", "peaks", "inaccurate")
    assert same.verdict == "accurate"
