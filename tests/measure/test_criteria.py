"""What the user says about judging: kinds of output, and a function of their own."""

import json

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.cli import main
from nc_onnx.measure.rules import output_rules
from tests.measure.test_kinds import CASES
from tests.models.judged import batches, changed, finding, mlp, noisy, normal


def test_a_stated_kind_replaces_the_recognised_one():
    model, data = CASES["numbers"]()
    louder = changed(model, w2=lambda w: 2 * w)
    assert finding(model, louder, data).verdict == "inaccurate"
    found = finding(model, louder, data, output_kinds={"y": "Embedding"})
    assert (found.kind, found.verdict) == ("embedding", "accurate")


@pytest.mark.parametrize("kind", [kind for kind in output_rules if kind != "state"])
@pytest.mark.parametrize("name", ["numbers", "labels", "detections", "tokens"])
def test_any_kind_judges_any_output_or_says_why_not(kind, name):
    model, data = CASES[name]()
    try:
        report = nc_onnx.compare(model, model, data=data[:8], output_kinds={"y": kind})
    except nc_onnx.ConfigError as error:
        assert f"cannot be read as {kind!r}" in str(error)
    else:
        assert report.verdict != "inaccurate" and report.checks[0].findings[0].kind == kind


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_kinds": {"z": "logits"}}, "no output 'z'"),
        ({"output_kinds": {"y": "logit"}}, "'logits'"),
        ({"output_kinds": ["logits"]}, "names to kinds"),
        ({"agreement_fn": "f"}, "must be a function"),
        ({"agreement_fn": lambda want, got: None}, "must return a number"),
        ({"agreement_fn": max, "output_kinds": {"y": "set"}}, "leave output_kinds out"),
    ],
)
def test_bad_criteria_are_refused(arguments, message):
    model, data = CASES["numbers"]()
    with pytest.raises(nc_onnx.ConfigError, match=message):
        nc_onnx.compare(model, model, data=data, **arguments)


@pytest.mark.parametrize("counted", [np.equal, np.not_equal])
def test_a_function_may_count_hits_or_misses(counted):
    def signs(want, got):
        return counted(want[0] > 0, got[0] > 0).mean()

    model, data = CASES["numbers"]()
    pairs = [(changed(model, w2=lambda w: 3 * w), "accurate"), (noisy(model, 0.6), "inaccurate")]
    for other, word in pairs:
        report = nc_onnx.compare(model, other, data=data, agreement_fn=signs)
        assert report.verdict == word and "your function gives" in report.reason


def offset_classifier():
    """As numbers, its output is mostly each row's offset. As logits, two bits ruin it."""
    tail = "m = ReduceMean <axes=[1]> (x)  offset = Mul(m, k)  y = Add(l, offset)"
    return mlp("float[N,10] y", tail, k=8000.0), batches(8, 16, 64)


FLOORED = {"rtn": {"weight_bits": 2}, "mixed_precision": {"min_output_sqnr_db": 20}}


def test_a_stated_kind_steers_the_search_and_stays_in_the_recipe():
    model, data = offset_classifier()
    as_state = nc_onnx.quantize(model, None, FLOORED, data=data, output_kinds={"y": "state"})
    assert not as_state.report.raised_layers
    result = nc_onnx.quantize(model, None, FLOORED, data=data, output_kinds={"y": "logits"})
    assert result.report.raised_layers
    recipe = json.loads(json.dumps(result.report.recipe))
    again = nc_onnx.quantize(model, None, recipe, data=data)
    assert again.model == result.model and again.report.checks[0].findings[0].kind == "logits"


def test_a_function_steers_the_search():
    def top_1(want, got):
        return np.mean(want[0].argmax(1) == got[0].argmax(1))

    model, data = offset_classifier()
    report = nc_onnx.quantize(model, None, FLOORED, data=data, agreement_fn=top_1).report
    assert report.raised_layers and "judge" not in report.recipe


def test_kinds_alone_keep_the_default_recipe():
    model, data = offset_classifier()
    stated = nc_onnx.quantize(model, None, {"judge": {"output_kinds": {"y": "numbers"}}}, data=data)
    assert stated.model == nc_onnx.quantize(model, data=data).model


@pytest.mark.parametrize("is_argument", [False, True])
def test_tune_steers_by_a_stated_kind(is_argument):
    (model, data), stated = offset_classifier(), {"output_kinds": {"y": "logits"}}
    config = {"rtn": {"weight_bits": [2, 8]}, **({} if is_argument else {"judge": stated})}
    result = nc_onnx.tune(
        model, None, config, data=data, strategy="grid", **(stated if is_argument else {})
    )
    assert result.config.to_recipe()["judge"]["output_kinds"] == {"y": "logits"}
    assert [trial.met for trial in result.trials] == [False, True]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rtn": {}, "judge": {"output_kinds": {"z": "logits"}}}, "no output 'z'"),
        ({"rtn": {}, "judge": {"agreement_fn": "os:getcwd"}}, "no field 'agreement_fn'"),
    ],
)
def test_a_recipe_states_kinds_and_never_code(config, message, tmp_path):
    with pytest.raises(nc_onnx.ConfigError, match=message):
        nc_onnx.quantize(offset_classifier()[0], tmp_path / "q.onnx", config)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    model = offset_classifier()[0]
    onnx.save(model, "m.onnx")
    onnx.save(noisy(model, 0.6), "bad.onnx")
    np.save("x.npy", normal(64, 64))
    (tmp_path / "own_judging.py").write_text("def gap(a, b):\n    return abs(a[0] - b[0]).max()\n")


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("quantize m.onnx -o q.onnx --data x.npy --strict", 0),
        ("quantize m.onnx -o q.onnx --strict", 4),
        ("compare m.onnx m.onnx --data x.npy --strict", 0),
        ("compare m.onnx bad.onnx --data x.npy --strict", 4),
        ("compare m.onnx bad.onnx --data x.npy --output-kind y=logits", 0),
        ("compare m.onnx bad.onnx --data x.npy --output-kind y=logits --strict", 4),
        ("compare m.onnx bad.onnx --data x.npy --agreement-fn own_judging:gap --strict", 4),
        ("compare m.onnx bad.onnx --data x.npy --output-kind logits", 1),
        ("quantize m.onnx -o q.onnx --data x.npy --strict --no-verify", 1),
    ],
)
def test_strict_gates_on_the_verdict(files, tmp_path, command, status):
    assert main(command.split()) == status
    assert (tmp_path / "q.onnx").exists() == (command.startswith("quantize") and status != 1)
