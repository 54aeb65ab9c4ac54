"""Fitted samples do not vouch for a model that the held-out ones put in doubt, nor fail it."""

import numpy as np
import onnx_ir as ir
import pytest

import nc_onnx
from nc_onnx.data import Samples
from nc_onnx.measure.criteria import Criteria
from nc_onnx.measure.judge import Judge
from nc_onnx.measure.overfitting import has_overfitted
from nc_onnx.runtime.emulation import Runtime
from nc_onnx.runtime.session import RuntimeOptions
from tests.models.applications import build, normal, weight
from tests.run.test_raising import error, layers

SEEN = range(4, 20)
UNSEEN = range(4)


def adding(share):
    """The second input is the error that a model makes on each sample."""
    graph = "g (float[b, 8] x, float[b, 8] e) => (float[b, 8] y) { m = Mul(e, S) y = Add(x, m) }"
    return build(graph, S=np.float32(share))


def is_overfitted(kind, x, errors):
    samples = Samples([{"x": x[n, None], "e": np.float32(errors[n, None])} for n in range(20)])
    exact, erring = (ir.from_proto(adding(share)) for share in (0, 1))
    judge = Judge(exact, samples, Runtime(RuntimeOptions()), Criteria(kinds={"y": kind}))
    return has_overfitted(judge.verdict(erring), SEEN, UNSEEN)


@pytest.mark.parametrize(
    ("seen", "unseen", "expected"),
    [(0.02, 0.045, True), (0.005, 0.035, True), (0.002, 0.012, False), (0.04, 0.03, False)],
)
def test_the_more_the_fitted_samples_flatter_the_more_room_the_others_need(seen, unseen, expected):
    sizes = np.repeat([unseen, seen], [4, 16])[:, None]
    assert is_overfitted("numbers", normal(0, 20, 8), sizes * np.sign(normal(1, 20, 8))) is expected


@pytest.mark.parametrize("seed", range(4))
def test_a_model_far_under_the_tolerance_stays_small_however_well_it_fits(seed):
    model = layers(normal(seed, 256, 256) / 16, normal(seed + 9, 256, 256) / 16)
    data = [normal(100 * seed + n, 8, 256) for n in range(12)]
    report = nc_onnx.quantize(model, data=data).report
    assert report.verdict == "accurate" and report.shrink > 3.5


def test_few_samples_of_an_unsteady_loss_need_more_room():
    """Either way the held-out ones are a little worse, and at four fifths of the tolerance."""
    signs = np.sign(normal(1, 20, 8))
    steady = np.repeat([0.04, 0.039], [4, 16])[:, None]
    assert not is_overfitted("numbers", normal(0, 20, 8), steady * signs)
    unsteady = np.tile([2, 0.1, 0.1, 0.1], 5)[:, None] * steady
    assert is_overfitted("numbers", normal(0, 20, 8), unsteady * signs)
    assert not is_overfitted("numbers", normal(0, 20, 8), unsteady * signs / 3)


def test_one_close_call_among_the_held_out_is_no_overfitting():
    """It holds most of the loss, and could as well have been among the fitted samples."""
    x = np.float32(np.eye(8)[np.arange(20) % 8] * 6 + 0.3 * normal(0, 20, 8))
    x[[0, 9], :2] = 6.1, 6
    errors = 0.1 * normal(1, 20, 8)
    errors[[0, 9], :2] = (0.2, -0.2), (0.3, -0.3)
    assert not is_overfitted("logits", x, errors)
    errors[:4] = 10 * normal(2, 4, 8)
    assert is_overfitted("logits", x, errors)


@pytest.mark.parametrize(
    ("batches", "rows", "held_out"), [(8, 1, 2), (20, 1, 4), (20, 2, 4), (20, 8, 8), (96, 1, 6)]
)
def test_four_samples_are_held_out_if_that_is_at_most_a_quarter(batches, rows, held_out):
    data = [normal(n, rows, 64) for n in range(batches)]
    report = nc_onnx.quantize(layers(weight(0)), None, "gptq", data=data).report
    assert {check.group: check.samples for check in report.checks}["held out"] == held_out


@pytest.mark.parametrize(("axis", "held_out"), [(0, 1), (1, 4)])
def test_more_are_held_out_only_if_some_layer_gets_few_rows(axis, held_out):
    """A mean over the batch of one keeps its 256 tokens, and a mean over those leaves one row."""
    steps = "h = MatMul(x, W) m = ReduceMean(h, axes) v = Identity(V) y = MatMul(m, v)"
    graph = f"g (float[1, 256, 64] x) => (float[1, t, 64] y) {{ {steps} }}"
    data = [normal(n, 1, 256, 64) for n in range(20)]
    model = build(graph, W=weight(0), V=weight(1), axes=np.array([axis]))
    report = nc_onnx.quantize(model, None, "gptq", data=data).report
    assert {check.group: check.samples for check in report.checks}["held out"] == held_out


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("seed", range(4))
def test_few_fitted_samples_do_not_vouch_for_new_ones(seed, rows):
    """Rounding is fitted to a dozen rows of 64 values, on which it leaves far less error."""
    model = layers(*(weight(10 * seed + n) for n in range(3)), between="Tanh")
    data = [normal(n, rows, 64) for n in range(16 // rows)]
    options = {"data": data, "output_kinds": {"y": "numbers"}}
    config = {"gptq": {"weight_bits": 6, "weight_group_size": -1}}
    fresh = error(model, nc_onnx.quantize(model, None, config, **options).model, normal(9, 500, 64))
    report = nc_onnx.quantize(model, None, config, tolerance=0.98 * fresh, **options).report
    assert report.verdict == "unverified" and "held out" in report.reason
    report = nc_onnx.quantize(model, None, config, tolerance=3 * fresh, **options).report
    assert report.verdict == "accurate"


@pytest.mark.parametrize(
    ("worst", "verdict"), [(0.03, "accurate"), (0.056, "unverified"), (0.09, "inaccurate")]
)
def test_chance_excuses_a_column_only_if_it_is_the_likely_cause(worst, verdict):
    x = normal(0, 100, 8)
    errors = np.sign(normal(1, 100, 8)) * [worst, *[0.02] * 7] * x.std(0)
    data = [{"x": x, "e": np.float32(errors)}]
    report = nc_onnx.compare(adding(0), adding(1), data=data, output_kinds={"y": "numbers"})
    assert report.verdict == verdict
    assert verdict == "accurate" or "column 0" in report.reason


def test_held_out_samples_without_a_result_vouch_for_nothing():
    graph = "g (float[b, 64] x) => (float[b, 64] y) { r = Sqrt(x) y = MatMul(r, W) }"
    data = [np.abs(normal(n, 1, 64)) for n in range(20)]
    options = {"config": {"gptq": {"weight_bits": 8}}, "output_kinds": {"y": "numbers"}}
    model = build(graph, W=weight(0))
    assert nc_onnx.quantize(model, data=data, **options).report.verdict == "accurate"
    for place in (2, 7, 12, 17):
        data[place] *= -1
    report = nc_onnx.quantize(model, data=data, **options).report
    assert report.verdict == "unverified" and "give no result" in report.reason


@pytest.mark.parametrize("hits", [(), (2,)])
def test_a_detector_that_finds_nothing_in_the_fitted_samples_is_unverified(hits):
    graph = """g (float[1, 20, 64] x) => (float[k, 4] boxes, float[k] scores) {
        p = MatMul(x, P) xy = Sigmoid(p) far = Add(xy, one) all = Concat<axis=2>(xy, far)
        l = MatMul(x, L) low = Sub(l, three) s = Sigmoid(low) t = Transpose<perm=[0, 2, 1]>(s)
        kept = NonMaxSuppression(all, t, most, half, half) i = Gather<axis=1>(kept, two)
        rows = Squeeze(all) boxes = Gather(rows, i) flat = Squeeze(s) scores = Gather(flat, i)
    }"""
    numbers = {"one": np.float32(1), "three": np.float32(3), "half": np.float32([0.5])}
    counts = {"most": np.array([10]), "two": np.array(2)}
    model = build(graph, P=normal(0, 64, 2) / 8, L=normal(1, 64, 1), **numbers, **counts)
    data = [normal(n, 1, 20, 64) * (1 if n in hits else 0.01) for n in range(20)]
    assert nc_onnx.quantize(model, data=data).report.verdict == "unverified"
