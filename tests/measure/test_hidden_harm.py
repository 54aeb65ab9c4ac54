"""Ruined models that a plain average would pass, and good ones that it would fail."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import nc_onnx
from tests.models.builder import run_all, worst_sqnr_db
from tests.models.judged import batches, changed, finding, mlp, noisy, normal
from tests.models.written import written

ROWS = batches(8, 32, 64)
MEANS = np.float32([20, 45, 60, 100])


def deaf(model):
    """It gives one answer, whatever the input."""
    return changed(model, w2=np.zeros_like)


def verdicts(model, ruined, data=ROWS):
    others = noisy(model, 0.003), ruined
    return tuple(nc_onnx.compare(model, other, data=data).verdict for other in others)


AROUND_A_CONSTANT = {
    "kelvin": ("float[N,1] y", "y = Add(l, t)", 1, 290.0),
    "a vector": ("float[N] y", "s = Add(l, t)  y = ReduceMax <axes=[1], keepdims=0> (s)", 1, 290.0),
    "a mean for each column": ("float[N,4] y", "y = Add(l, t)", 4, MEANS),
    "a wide output": ("float[N,200] y", "y = Add(l, t)", 200, -50.0),
    "unsigned audio": (
        "uint8[N,80] y",
        "s = Mul(l, k)  u = Add(s, t)  y = Cast <to=2> (u)",
        80,
        128.0,
    ),
    "an embedding": ("float[N,32] y", "s = Add(l, t)  y = LpNormalization(s)", 32, 9 * normal(32)),
}


@pytest.mark.parametrize("name", AROUND_A_CONSTANT)
def test_what_all_samples_share_is_no_signal(name):
    outputs, tail, width, offset = AROUND_A_CONSTANT[name]
    model = mlp(outputs, tail, width, t=offset, k=10.0)
    assert verdicts(model, deaf(model)) == ("accurate", "inaccurate")


def test_an_output_that_never_varies_is_held_against_its_size():
    model = deaf(mlp("float[N,4] y", "y = Add(l, t)", 4, t=MEANS))
    assert finding(model, changed(model, t=lambda t: t * 1.001), ROWS).verdict == "accurate"


def test_one_loud_sample_does_not_hide_the_others():
    model = mlp("float[N,1] y", "y = Add(l, hum)", 1, hum=0.0)
    data = [{"x": x * (1e3 if index == 5 else 1)} for index, x in enumerate(normal(40, 1, 64))]
    assert verdicts(model, changed(model, hum=lambda _: 2), data) == ("accurate", "inaccurate")


def test_units_are_judged_apart_where_no_gap_divides_them():
    model = mlp("float[N,5] y", "y = Mul(l, units)", 5, units=[1.0, 5.0, 25.0, 125.0, 625.0])
    ruined = changed(model, w2=lambda w: w * (np.arange(5) > 1))
    assert verdicts(model, ruined) == ("accurate", "inaccurate")


@pytest.mark.parametrize(
    ("outputs", "tail"),
    [
        ("float[N,1] y", "y = Sigmoid(s)"),
        ("float[N,2] y", "p = MatMul(s, both)  y = Softmax(p)"),
        ("int64[N] y", "p = MatMul(s, both)  y = ArgMax <axis=1, keepdims=0> (p)"),
    ],
)
def test_a_classifier_that_loses_its_rare_class_is_inaccurate(outputs, tail):
    data = batches(8, 128, 64)
    w1, w2 = normal(64, 64) / 8, normal(64, 1, seed=2)
    scores = np.maximum(np.vstack([feed["x"] for feed in data]) @ w1, 0) @ w2
    text = f"""(float[N,64] x) => ({outputs}) {{ a = MatMul(x, w1)  b = Relu(a)  l = MatMul(b, w2)
        m = Sub(l, t)  s = Min(m, cap)  {tail} }}"""
    threshold = float(np.quantile(scores, 0.98))
    model = written(text, w1=w1, w2=w2, t=threshold, cap=99.0, both=[[-0.5, 0.5]])[0]
    assert verdicts(model, changed(model, cap=lambda _: -1), data) == ("accurate", "inaccurate")


def test_numbers_that_may_be_logits_are_not_passed_while_their_best_changes():
    """Each column has a close twin, so a slight error changes which is largest."""
    twins = np.repeat(normal(64, 4, seed=2), 2, 1)[:, [0, 2, 4, 6, 1, 3, 5, 7]]
    model = changed(mlp("float[N,8] y", "y = Identity(l)", 8), w2=lambda w: twins / 6 + w / 50)
    other = noisy(model, 0.01, "w2")
    report = nc_onnx.compare(model, other, data=ROWS)
    assert report.verdict == "unverified"
    assert "--output-kind y=numbers or --output-kind y=logits" in report.reason
    for kind, word in (("numbers", "accurate"), ("logits", "inaccurate")):
        assert finding(model, other, ROWS, output_kinds={"y": kind}).verdict == word


def test_a_ranking_of_all_items_is_judged_by_its_order():
    model = mlp("int64[N,20] y", "v, y = TopK(l, k)", 20, k=[20])
    assert verdicts(model, changed(model, w2=np.negative)) == ("accurate", "inaccurate")


@pytest.mark.parametrize("last", ["Identity(s)", "Clip(s, low, k)"])
def test_wide_integers_that_were_computed_in_float_are_numbers(last):
    tail = f"s = Mul(l, k)  c = {last}  y = Cast <to=6> (c)"
    model = mlp("int32[N,10] y", tail, k=30000.0, low=-30000.0)
    assert verdicts(model, noisy(model, 0.6)) == ("accurate", "inaccurate")


def test_a_float_model_that_gives_only_nan_verifies_nothing():
    model = mlp("float[N,10] y", "s = Sub(l, t)  y = Sqrt(s)", t=100.0)
    assert nc_onnx.compare(model, deaf(model), data=ROWS).verdict == "unverified"


def test_a_float_model_that_gives_only_zeros_verifies_nothing():
    model = mlp("float[N,10] y", "s = Sub(l, t)  y = Relu(s)", t=100.0)
    report = nc_onnx.compare(model, deaf(model), data=ROWS)
    assert report.verdict == "unverified" and "only zeros" in report.reason


@pytest.mark.parametrize("rows", [1, 16])
def test_copies_of_a_sample_are_no_more_evidence(rows):
    model = mlp("float[N,10] y", "y = Softmax(l)")
    data = [{"x": np.repeat(x, rows, 0)} for x in normal(3, 1, 64)] * 20
    report = nc_onnx.compare(model, noisy(model, 0.003), data=data)
    assert report.verdict == "unverified" and "it takes 8" in report.reason
    assert report.unchecked == ["57 of 60 batches only repeat other samples."]


def test_a_step_counter_does_not_vouch_for_the_state_beside_it():
    text = """(float[1,64] x, float[1,64] h, int64[1] n) => (float[1,64] h_out, int64[1] n_out) {
        a = MatMul(x, w1)  b = MatMul(h, w2)  c = Add(a, b)  h_out = Tanh(c)
        n_out = Add(n, one) }"""
    model = written(text, w1=(64, 64), w2=(64, 64), one=[1])[0]
    data, h, n = [], np.zeros((1, 64), np.float32), np.int64([0])
    for x in normal(32, 1, 64):
        data.append({"x": x, "h": h, "n": n})
        ((h, n),) = run_all(model, data[-1:])
    assert verdicts(model, noisy(model, 1), data) == ("accurate", "inaccurate")
    report = nc_onnx.compare(model, noisy(model, 0.2), data=data)
    assert report.verdict == "unverified" and "--output-kind h_out=state" in report.reason
    for kind, word in (("numbers", "inaccurate"), ("state", "unverified")):
        stated = {"h_out": kind}
        assert (
            nc_onnx.compare(model, noisy(model, 0.2), data=data, output_kinds=stated).verdict
            == word
        )


def test_random_inputs_do_not_condemn_a_model_calibrated_on_real_ones():
    model = mlp("float[N,100] y", "y = Identity(l)", 100)
    quiet = [{"x": feed["x"] / 100} for feed in ROWS]
    result = nc_onnx.quantize(model, None, "static_quant", data=quiet)
    report = nc_onnx.compare(model, result.model, data="random")
    assert worst_sqnr_db(result.report) > 30 > 10 > worst_sqnr_db(report)
    assert report.verdict == "unverified" and "random" in report.reason


def rounded_to(step, shape):
    """A model that passes its picture's first channel on, in steps of this size."""
    text = f"""(float[N,3,32,32] x) => (float{shape} y) {{
        a = Conv(x, first)  b = Div(a, step)  c = Round(b)  d = Mul(c, step)
        y = Reshape(d, to) }}"""
    first = np.float32([1, 0, 0]).reshape(1, 3, 1, 1)
    return written(text, first=first, step=step, to=[-1, *[1] * ("1," in shape), 32, 32])[0]


@pytest.mark.parametrize("shape", ["[N,1,32,32]", "[N,32,32]"])
def test_the_sky_of_a_depth_map_does_not_hide_what_is_near(shape):
    relief = gaussian_filter(normal(24, 3, 32, 32), (0, 0, 3, 3))
    metres = np.exp(1.5 + 1.6 * relief / relief.std()).clip(0.3, 80)
    exact = rounded_to(1e-4, shape)
    # Steps of 1.2 m are 3% of what varies, and change the average pixel by a fifth.
    coarse, fine = (finding(exact, rounded_to(step, shape), metres) for step in (1.2, 0.05))
    assert (coarse.verdict, fine.verdict) == ("inaccurate", "accurate")
    # In a map that fades to nothing, the smallest values need no precision.
    assert finding(exact, rounded_to(1.2, shape), metres - 0.3).verdict == "accurate"


def test_the_places_of_people_do_not_hide_their_keypoints():
    places = np.random.default_rng(0).uniform(100, 540, (200, 1, 2))
    points = np.float32(places + 10 * normal(200, 17, 2))
    text = """(float[N,17,2] x) => (float[N,17,2] y) {
        a = MatMul(x, eye)  b = Div(a, step)  c = Round(b)  y = Mul(c, step) }"""
    eye = np.eye(2, dtype=np.float32)
    exact, fine, coarse = (written(text, eye=eye, step=step)[0] for step in (1e-3, 0.5, 16.0))
    assert nc_onnx.compare(exact, fine, data=points).verdict == "accurate"
    assert nc_onnx.compare(exact, coarse, data=points).verdict != "accurate"
