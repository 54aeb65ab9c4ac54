"""A float model that amplifies its own rounding is neither condemned nor chased."""

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.run import examination, sampling
from tests.models.applications import build, linear, normal, session, weight

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")
DATA = [normal(seed, 16, 64) for seed in range(10, 20)]


def model(gain=1e9, head=1.0, second=1.0):
    """A fifth of `y` is a phase, which a high `gain` makes depend on the last bit of a product."""
    text = """g (float[b, 64] x) => (float[b, 64] y, float[b, 64] z) {
        pitch = MatMul(x, A) turns = Mul(pitch, GAIN) phase = Sin(turns) part = Mul(phase, SHARE)
        plain = MatMul(x, B) y = Add(plain, part) z = MatMul(x, C) }"""
    weights = {"A": weight(0), "B": head * weight(1), "C": second * weight(2)}
    return build(text, GAIN=np.float32(gain), SHARE=np.float32(0.2), **weights)


KINDS = {"y": "numbers", "z": "numbers"}


def test_the_default_gives_a_small_model_and_says_why_it_cannot_be_verified():
    report = nc_onnx.quantize(model(), data=DATA, output_kinds=KINDS).report
    assert report.verdict == "unverified" and "the float model is unstable" in report.reason
    assert not report.raised_layers and report.shrink > 2.5


@pytest.mark.parametrize(
    ("gain", "changes"),
    [(1e9, {"head": -1.0}), (1e9, {"second": 1.2}), (1.0, {"head": 1.2})],
    ids=["far beyond the instability", "in a stable output", "in a stable model"],
)
def test_an_error_that_no_instability_explains_is_inaccurate(gain, changes):
    report = nc_onnx.compare(model(gain), model(gain, **changes), data=DATA, output_kinds=KINDS)
    assert report.verdict == "inaccurate"


def test_a_steep_but_stable_model_gets_the_precision_that_it_needs():
    report = nc_onnx.quantize(model(gain=300), data=DATA, output_kinds=KINDS).report
    assert report.verdict == "accurate" and report.raised_layers


def test_a_stable_output_gets_its_precision_beside_an_unstable_one():
    text = """g (float[b, 64] x) => (float[b, 64] y, float[b, 64] z) {
        a = MatMul(x, A) fast = Mul(a, HIGH) phase = Sin(fast) b = MatMul(x, B) y = Add(b, phase)
        c = MatMul(x, C) slow = Mul(c, LOW) wave = Sin(slow) d = MatMul(x, D) z = Add(d, wave) }"""
    weights = {name: weight(seed) * (5 if name in "BD" else 1) for seed, name in enumerate("ABCD")}
    both = build(text, HIGH=np.float32(1e9), LOW=np.float32(300), **weights)
    result = nc_onnx.quantize(both, data=DATA, output_kinds=KINDS)
    want, got = (session(each).run(["z"], {"x": DATA[0]})[0] for each in (both, result.model))
    assert np.std(got - want) < 0.03 * np.std(want)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        # As the leaves of a decision tree are found, when it is written as products.
        (
            "passed = Greater(x, ZERO) votes = Cast<to=1>(passed) count = MatMul(votes, A) "
            "is_leaf = Equal(count, ONE) h = Cast<to=1>(is_leaf)",
            np.eye(64) / 2 + np.eye(64, k=1) / 2,
        ),
        # The first cosine is exactly 1.
        (
            "sign = Sign(x) cosine = MatMul(sign, A) h = Acos(cosine)",
            np.diag([1] + 63 * [0.3]),
        ),
    ],
    ids=["exact counts", "the edge of a domain"],
)
def test_exact_arithmetic_is_no_instability(nodes, first):
    text = f"g (float[b, 64] x) => (float[b, 64] y) {{ {nodes} y = MatMul(h, B) }}"
    constants = {"A": np.float32(first), "ZERO": np.float32(0), "ONE": np.float32(1)}
    good, bad = (build(text, B=gain * weight(0), **constants) for gain in (1, 1.5))
    assert nc_onnx.compare(good, bad, data=DATA).verdict == "inaccurate"


def test_random_numbers_are_no_instability_on_a_second_look(monkeypatch):
    monkeypatch.setattr(sampling, "WORK_BUDGET", 10 * sampling._WORK_OF_ANY_BATCH)
    monkeypatch.setattr(examination, "lacks_only_samples", lambda *_: True)
    text = """g (float[b, 64] x) => (float[b, 64] y) {
        noise = RandomNormalLike(x) plain = MatMul(x, A) y = Add(plain, noise) }"""
    data = [normal(seed, 1, 64) for seed in range(40)]
    config = {"rtn": {"weight_bits": 2}}
    report = nc_onnx.quantize(build(text, A=weight(0)), None, config, data=data).report
    assert (report.verdict, report.checks[0].samples) == ("inaccurate", 40)


@pytest.mark.parametrize(("gain", "verdict"), [(1, "unverified"), (-1, "inaccurate")])
def test_an_unstable_file_excuses_only_its_own_share_of_a_chain(gain, verdict, tmp_path):
    first = linear(5, "u", "x")
    changed = build(
        "g (float[b, 64] u) => (float[b, 64] x) { x = MatMul(u, W) }", W=gain * 1.001 * weight(5)
    )
    for name, files in {"float": (first, model()), "other": (changed, model(1.001e9))}.items():
        (tmp_path / name).mkdir()
        for file, each in zip(("first.onnx", "second.onnx"), files, strict=True):
            onnx.save(each, tmp_path / name / file)

    with nc_onnx.record(calls := tmp_path / "calls"):
        head, tail = (session(tmp_path / "float" / file) for file in ("first.onnx", "second.onnx"))
        for batch in DATA:
            tail.run(None, {"x": head.run(None, {"u": batch})[0]})
    report = nc_onnx.compare(tmp_path / "float", tmp_path / "other", data=calls, output_kinds=KINDS)
    assert report.verdict == verdict and "as a chain" in report.reason


def test_nothing_excuses_a_model_that_fails_the_users_own_function():
    def agrees(want, got):
        return np.array_equal(want[0], got[0])

    report = nc_onnx.compare(linear(0), linear(1), data=DATA, agreement_fn=agrees)
    assert report.verdict == "inaccurate"
