"""Outputs that look like one task and are another. The wrong guess must not pass a ruined model."""

import numpy as np
import pytest

import nc_onnx
from tests.models.applications import build


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def judged(want, got, tail="y = Identity(z)", outputs="float[] y", batch=32, **constants):
    """The report on two models whose last layer gives `want` and `got` as z, before `tail`."""
    kinds = constants.pop("output_kinds", None)
    x = np.concatenate([want, got], -1).astype(np.float32)
    sizes = ", ".join(map(str, x.shape[1:]))
    text = f"g (float[n, {sizes}] x) => ({outputs}) {{ z = MatMul(x, W) {tail} }}"
    picks = np.split(np.eye(x.shape[-1], dtype=np.float32), 2, axis=1)
    models = [build(text, W=pick, **constants) for pick in picks]
    data = [{"x": x[start : start + batch]} for start in range(0, len(x), batch)]
    return nc_onnx.compare(*models, data=data, output_kinds=kinds)


def verdicts(want, ruined, *arguments, **constants):
    """The verdict on a model that is all but exact, and that on the ruined one."""
    close = want + 1e-3 * want.std(0) * normal(*want.shape, seed=1)
    return tuple(judged(want, got, *arguments, **constants).verdict for got in (close, ruined))


def without(values, place):
    changed = values.copy()
    changed[place] = 0
    return changed


def peaked(classes, width):
    return 8 * np.eye(width)[classes] + 0.5 * normal(*np.shape(classes), width) - 1


CLASSES = np.random.default_rng(2).integers(0, 10, 256)
TARGETS = normal(64, 3) * [100, 1, 100]
SQUEEZE = {"tail": "y = Reshape(z, flat)", "flat": np.array([-1]), "batch": 1}


@pytest.mark.parametrize("layout", [SQUEEZE, {"tail": "y = Transpose(z)"}])
def test_columns_are_found_wherever_the_batch_is(layout):
    assert verdicts(TARGETS, without(TARGETS, np.s_[:, 1]), **layout) == ("accurate", "inaccurate")


def test_a_sequence_that_gives_time_first_is_judged_step_by_step():
    steps = normal(64, 48, 2) * np.linspace(1, 30, 48)[:, None]
    tail = "y = Transpose <perm = [1, 0, 2]> (z)"
    assert verdicts(steps, without(steps, np.s_[:, 0]), tail) == ("accurate", "inaccurate")


def test_squeezed_logits_are_one_samples_classes():
    logits = peaked(CLASSES, 10)[:64] + 6
    stated = {"output_kinds": {"y": "logits"}, **SQUEEZE}
    assert verdicts(logits, logits[:, ::-1], **stated) == ("accurate", "inaccurate")


def test_a_small_variable_on_a_middle_axis_counts():
    values = normal(64, 12, 3, 20).cumsum(-1).cumsum(1) * np.array([100, 1, 100])[:, None]
    assert verdicts(values, without(values, np.s_[:, :, 1])) == ("accurate", "inaccurate")


def test_a_blank_border_does_not_condemn_a_picture():
    x = np.float32(1 + normal(16, 3, 32, 32))
    x[..., :4] *= 1e-3
    text = "g (float[n, 3, 32, 32] x) => (float[] y) { z = Conv(x, W) y = Add(z, noise) }"
    noise = np.float32(2e-3 * normal(32, 32, seed=1))
    weight = np.ones((1, 3, 1, 1), np.float32)
    models = [build(text, W=weight, noise=each) for each in (0 * noise, noise)]
    assert nc_onnx.compare(*models, data=x, output_kinds={"y": "numbers"}).verdict == "accurate"


def test_a_forecast_that_has_the_shape_of_a_picture_keeps_its_small_variable():
    values = normal(32, 12, 20, 16).cumsum(1) * np.append(np.full(15, 100), 1)
    assert verdicts(values, without(values, np.s_[..., 15])) == ("accurate", "inaccurate")


@pytest.mark.parametrize("batch", [1, 8, 12])
def test_a_stated_axis_is_the_models_own_at_any_size_of_batch(batch):
    logits = peaked(CLASSES[:240].reshape(24, 10) % 8, 8)
    options = {"rows": np.array([-1, 8]), "batch": batch, "output_kinds": {"y": "logits:1"}}
    ends = verdicts(logits, np.roll(logits, 1, -1), "y = Reshape(z, rows)", **options)
    assert ends == ("accurate", "inaccurate")


@pytest.mark.parametrize("keeps", [0, 1])
def test_one_graph_is_one_sample_however_many_nodes_it_has(keeps):
    nodes = normal(64, 12)
    tail = f"y = ReduceMean <keepdims = {keeps}> (z, axes)"
    pooled = {"tail": tail, "axes": np.array([0]), "batch": 64}
    report = judged(nodes, 1.001 * nodes, **pooled)
    assert report.verdict == "unverified" and "; 1 sample" in report.reason


def test_chosen_boxes_must_stay_on_their_objects():
    places = np.random.default_rng(0).uniform(0, 600, (16, 20, 2))
    scores = np.random.default_rng(1).uniform(0.4, 1, (16, 20, 1))
    rows = np.concatenate([places, places + 30, scores], -1)
    tail = """s = Gather <axis = 2> (z, last) top, i = TopK(s, k) e = Unsqueeze(i, axes)
        y = GatherND <batch_dims = 1> (z, e)"""
    constants = {"last": np.array(4), "k": np.array([10]), "axes": np.array([2])}
    moved = rows + np.array([20, 0, 20, 0, 0])
    assert verdicts(rows, moved, tail, batch=2, **constants) == ("accurate", "inaccurate")


def test_the_first_item_counts_after_a_lookup_of_its_id():
    logits = peaked(CLASSES, 10)
    swapped = logits + 20 * np.eye(10)[np.argsort(logits)[:, -2]]
    arguments = "top, i = TopK(z, k) y = Gather(ids, i)", "int64[] y"
    constants = {"k": np.array([5]), "ids": 100 + np.arange(10)}
    assert verdicts(logits, swapped, *arguments, **constants) == ("accurate", "inaccurate")


def test_a_saturated_confidence_is_read_as_a_probability():
    logits = peaked(CLASSES, 10)
    arguments = "p = Softmax(z) u, y = TopK(p, k)", "int64[] y, float[] u"
    noisy = logits + 0.2 * normal(256, 10, seed=1)
    ends = [judged(logits, got, *arguments, k=np.array([1])).verdict for got in (noisy, logits / 4)]
    assert ends == ["accurate", "inaccurate"]


def test_a_layer_on_the_largest_values_gives_plain_numbers():
    values = normal(128, 24)
    tail = "top, places = TopK(z, k) s = MatMul(top, V) y = Add(s, level)"
    constants = {"k": np.array([8]), "V": np.float32(normal(8, 12)), "level": np.float32(290)}
    assert verdicts(values, 0 * values + 1, tail, **constants) == ("accurate", "inaccurate")


@pytest.mark.parametrize("count", [1, 5])
def test_the_first_of_the_top_classes_counts(count):
    logits = peaked(CLASSES, 10)
    second = np.argsort(logits)[:, -2]
    swapped = logits + 20 * np.eye(10)[second] * (np.arange(256) % 4 == 0)[:, None]
    arguments = "top, y = TopK(z, k)", "int64[] y"
    assert verdicts(logits, swapped, *arguments, k=np.array([count])) == ("accurate", "inaccurate")


def test_four_quantiles_beside_another_head_are_no_boxes():
    quantiles = 50 + 10 * normal(64, 12, 1) + [-6, -2, 2, 6]
    heads = np.concatenate([quantiles, 2 * normal(64, 12, 2, seed=3) + [0, 1]], -1)
    ruined = heads + 5 * normal(64, 12, 1, seed=4) * [0, 0, 0, 0, 1, 1]
    arguments = "y, u = Split <axis = -1> (z, sizes)", "float[] y, float[] u"
    assert verdicts(heads, ruined, *arguments, sizes=np.array([4, 2])) == ("accurate", "inaccurate")


RATES = np.where(normal(256, 6) > 2, 0.4, 0.02 * np.abs(normal(256, 6, seed=5)))
CLICKS = np.where(np.arange(400)[:, None] % 40, normal(400, 1) - 4.5, 3)
FRAMES = np.where(normal(32, 50) < 0.3, 0, np.random.default_rng(6).integers(1, 11, (32, 50)))
FRAMES[::4, 7] = 11
TAGS = peaked(FRAMES, 12)
CURVES = normal(128, 24).cumsum(1)
LOOKALIKES = {
    "small rates, not rare events": (RATES, 1.2 * RATES, "y = Relu(z)"),
    "a ranking, not a classifier": (CLICKS, np.where(CLICKS < 0, -4.5, CLICKS), "y = Sigmoid(z)"),
    "shares, not a classifier": (0.7 * normal(512, 8), 0.85 * normal(512, 8), "y = Softmax(z)"),
    "peaks, not logits": (peaked(CLASSES, 10), peaked(CLASSES, 10) + 2, "y = Identity(z)"),
    "tags, not speech": (TAGS, TAGS - 9 * np.eye(12)[11], "y = Identity(z)"),
    "a curve, not an embedding": (CURVES, without(CURVES, np.s_[:, 0]), "y = LpNormalization(z)"),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_harm_that_only_a_less_likely_reading_sees_leaves_the_verdict_open(name):
    want, ruined, tail = LOOKALIKES[name]
    assert verdicts(want, ruined, tail) == ("accurate", "unverified")
    assert "--output-kind y=" in judged(want, ruined, tail).reason


def test_one_output_that_is_named_like_a_cache_is_judged():
    values = normal(64, 6, 8)
    tail = "present_value, u = Split <axis = -1> (z, sizes)"
    arguments = tail, "float[n, 6, 4] present_value, float[n, 6, 4] u"
    ruined = without(values, np.s_[..., :4])
    assert judged(values, ruined, *arguments, sizes=np.array([4, 4])).verdict == "inaccurate"


def test_counts_that_are_cast_to_integers_are_numbers():
    counts = 500 + 100 * normal(128, 3)
    arguments = "m = Max(z, zero) y = Cast <to = 7> (m)", "int64[] y"
    ends = verdicts(counts, 1.2 * counts, *arguments, zero=np.float32(0))
    assert ends == ("accurate", "inaccurate")


def test_rows_without_a_result_or_without_variation_are_no_evidence():
    mostly_negative = (1 + np.abs(normal(64, 4))) * np.where(np.arange(64) < 3, 1, -1)[:, None]
    report = judged(mostly_negative, 1.001 * mostly_negative, "y = Log(z)")
    assert report.verdict == "unverified" and "; 3 samples" in report.reason
    one_row = normal(1, 4) * (1 + 1e-7 * normal(64, 4, seed=1))
    report = judged(one_row, 1.001 * one_row)
    assert report.verdict == "unverified" and "the same for all of them" in report.reason


def test_a_class_that_only_the_fitted_samples_show_still_counts():
    x = np.float32(0.1 * normal(512, 64) + np.eye(64)[np.arange(512) % 3])
    x[10:500:41, 3] = 200
    weight = np.float32(0.05 * normal(64, 4))
    weight[:3] += 8 * np.eye(3, 4) - 4 * np.eye(4)[3]
    weight[3] = [0, 0, 0, 0.1]
    weight[4, 3] = 40
    x[:, 4] = 0
    text = "g (float[n, 64] x) => (float[n, 4] y) { z = MatMul(x, W) y = Softmax(z) }"
    data = [{"x": rows} for rows in np.split(x, 64)]
    config = {"dynamic_quant": {}, "gptq": {}}
    report = nc_onnx.quantize(build(text, W=weight), None, config, data=data).report
    checks = {check.group: check.verdict for check in report.checks}
    assert (checks["held out"], checks["all"]) == ("accurate", "inaccurate")
    assert report.verdict == "inaccurate"


@pytest.mark.parametrize("lost", [2, 3])
def test_the_first_four_classes_of_a_detectors_head_are_no_box(lost):
    """On a coarse level, a head without boxes gives its common classes many middling scores."""
    logits = 1.8 * normal(32, 130, 10) + np.r_[-2.5, -4.5, -2.5, -4.5, [-7.0] * 6]
    ruined = logits.copy()
    ruined[..., lost] = np.minimum(ruined[..., lost], -1)
    assert verdicts(logits, ruined, "y = Sigmoid(z)") == ("accurate", "inaccurate")


@pytest.mark.parametrize("layout", ["small, by centre", "large, by corners"])
def test_boxes_in_shares_of_the_picture_are_no_scores(layout):
    rng = np.random.default_rng(0)
    low, high = (0, 0.1) if layout.startswith("large") else (0, 1)
    first = rng.uniform(low, high, (32, 130, 2))
    second = rng.uniform(0.5, 1, first.shape) / (1 if layout.startswith("large") else 50)
    scores = 1 / (1 + np.exp(7 - 2.5 * normal(32, 130, 6)))
    rows = np.concatenate([first, second, scores], -1)
    assert judged(rows, rows).checks[0].findings[0].kind == "detections"
