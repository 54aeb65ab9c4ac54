"""Outputs and inputs whose layout could hide harm: flattened, packed, ranked or with time first."""

import numpy as np
import pytest

import nc_onnx
from tests.measure.test_lookalikes import judged, normal, verdicts, without
from tests.models.applications import build, weight

TARGETS = normal(64, 16) * np.append(1, np.full(15, 100))


@pytest.mark.parametrize(
    ("tail", "outputs", "shape"),
    [
        ("y = Reshape(z, shape)", "float[] y", [-1]),
        ("y = Reshape(z, shape)", "float[?, 1] y", [-1, 1]),
        ("y = Reshape(z, shape)", "float[?, 4] y", [-1, 4]),
        ("y = Transpose(z)", "float[16, ?] y", []),
        ("y = Transpose(z)", "float[a, b] y", []),
    ],
)
def test_a_small_column_counts_in_a_flattened_or_transposed_batch(tail, outputs, shape):
    constants = {"shape": np.array(shape)} if shape else {}
    ruined = without(TARGETS, np.s_[:, 0])
    ends = verdicts(TARGETS, ruined, tail, outputs, batch=8, **constants)
    assert ends == ("accurate", "inaccurate")


@pytest.mark.parametrize("lists", [1, 16])
@pytest.mark.parametrize("harm", ["reversed", "best dropped", "worst raised"])
def test_the_top_of_a_ranking_counts_however_long_the_list(lists, harm):
    scores = normal(lists, 400)
    ruined = scores.copy()
    for row, order in zip(ruined, np.argsort(-scores), strict=True):
        if harm == "reversed":
            row[order[:10]] = row[order[9::-1]]
        elif harm == "best dropped":
            row[order[:3]] = row[order[40]]
        else:
            row[order[-3:]] = row[order[0]]
    noisy = scores + 0.08 * normal(lists, 400, seed=1)
    shape = (400, 1) if lists == 1 else scores.shape
    good, bad = (
        judged(scores.reshape(shape), got.reshape(shape), output_kinds={"y": "ranking"})
        for got in (noisy, ruined)
    )
    assert (good.verdict, bad.verdict) == ("accurate", "inaccurate")
    assert "among the top 10" in bad.reason


SIGNS = "p = Greater(z, zero) c = Cast <to = 7> (p)"
PACKING = {"zero": np.float32(0), "places": 2 ** np.arange(8), "axes": np.array([2])}
BYTES = f"{SIGNS} m = Mul(c, places) s = ReduceSum <keepdims = 0> (m, axes) y = Cast <to = 2> (s)"


def test_the_low_bits_of_a_hash_count_like_the_high_ones():
    values = normal(64, 4, 8)
    flipped = values * np.where(np.arange(8) < 2, -1, 1)
    assert verdicts(values, flipped, BYTES, "uint8[] y", **PACKING) == ("accurate", "unverified")
    assert "--output-kind y=bits" in judged(values, flipped, BYTES, "uint8[] y", **PACKING).reason
    stated = judged(values, flipped, BYTES, "uint8[] y", output_kinds={"y": "bits"}, **PACKING)
    assert stated.verdict == "inaccurate"
    assert stated.checks[0].findings[0].figures["agreement"].value == pytest.approx(0.75)


def test_a_count_of_decisions_is_a_plain_number():
    values = normal(64, 400) + normal(64, 1, seed=2)
    noisy = values + 0.02 * normal(64, 400, seed=1)
    constants = {"zero": np.float32(0), "axes": np.array([1])}
    report = judged(values, noisy, f"{SIGNS} y = ReduceSum(c, axes)", "int64[] y", **constants)
    assert report.verdict == "accurate"


def test_neighbouring_ids_of_a_narrow_type_are_different_classes():
    logits = normal(256, 40) + 1.5 * (np.arange(40) < 2)
    swapped = logits[:, [1, 0, *range(2, 40)]]
    ids = np.append([0, 1], 8 + 6 * np.arange(38)).astype(np.uint8)
    arguments = "i = ArgMax <axis = 1> (z) y = Gather(ids, i)", "uint8[] y"
    assert verdicts(logits, swapped, *arguments, ids=ids) == ("accurate", "unverified")


def test_the_highest_of_a_sigmoids_values_must_stay_on_its_side_of_a_half():
    logits = 0.25 * normal(256, 1) + 0.02 * normal(256, 6, seed=2)
    noisy = logits + 0.13 * normal(256, 1, seed=3)
    tail = "p = Sigmoid(z) y = ReduceMax(p, axes)"
    assert verdicts(logits, noisy, tail, axes=np.array([1])) == ("accurate", "unverified")


PLACES = np.random.default_rng(0).uniform(20, 600, (16, 12, 2))
SCORES = np.random.default_rng(1).uniform(0.4, 1, (16, 12, 1))
# The columns of each row, a move that loses the object, and the last operator.
BOXES = {
    "score first": ([SCORES, PLACES, PLACES + 24], [0, 0, 18, 0, 18], "Identity"),
    "centre and size": ([PLACES, 20 + 0 * PLACES + SCORES, SCORES], [18, 18, 0, 0, 0], "Identity"),
    "whole pixels": ([PLACES, PLACES + 24], [18, 0, 18, 0], "Round"),
}


@pytest.mark.parametrize("name", BOXES)
def test_chosen_boxes_are_found_in_any_order_and_form(name):
    columns, move, last = BOXES[name]
    rows = np.concatenate([*columns, normal(16, 12, 1)], -1)
    tail = f"""s = Gather <axis = 2> (z, key) top, i = TopK(s, k) e = Unsqueeze(i, axes)
        u = GatherND <batch_dims = 1> (z, e) v = Gather <axis = 2> (u, kept) y = {last}(v)"""
    width = len(move)
    constants = {"key": np.array(width), "kept": np.arange(width), "axes": np.array([2])}
    ends = verdicts(rows, rows + np.append(move, 0), tail, batch=1, k=np.array([8]), **constants)
    assert ends == ("accurate", "inaccurate")


def recurrent(memory, inputs="float[?, ?, 8] x", state=""):
    text = f"""g ({inputs}) => (float[?, 1, ?, 16] y) {{
        r = Tanh(x) y = GRU <hidden_size = 16> (r, W, U{state}) }}"""
    return build(text, W=weight(0, 48, 8)[None], U=np.float32(memory) * weight(1, 48, 16)[None])


def test_a_recurrent_model_that_takes_time_first_keeps_its_sequences_whole():
    x = np.float32(normal(40, 12, 8))
    assert nc_onnx.compare(recurrent(3), recurrent(0), data=x).verdict == "inaccurate"
    close = nc_onnx.compare(recurrent(3), recurrent(3.003), data=x)
    assert close.verdict == "accurate" and "; 12 samples" in close.reason
    one = nc_onnx.compare(recurrent(3), recurrent(3.003), data=[{"x": x[:, :1]}])
    assert one.verdict == "unverified" and "; 1 sample" in one.reason


def test_the_first_state_is_divided_with_its_time_first_sequences():
    options = "float[?, ?, 8] x, float[1, ?, 16] h", ', "", "", h'
    data = {"x": np.float32(normal(40, 12, 8)), "h": np.float32(normal(1, 12, 16))}
    report = nc_onnx.compare(recurrent(3, *options), recurrent(3.003, *options), data=data)
    assert report.verdict == "accurate" and "; 12 samples" in report.reason


@pytest.mark.parametrize(
    ("axis", "batches", "word"), [(0, 1, "unverified"), (0, 8, "accurate"), (1, 1, "accurate")]
)
def test_rows_that_affect_each_other_are_one_sample(axis, batches, word):
    text = "g (float[?, 2, 8] x) => (float[?, 2, 8] y) { c = CumSum(x, axis) y = MatMul(c, W) }"
    gains = np.float32([1, 1.001])
    models = [build(text, W=gain * weight(0, 8, 8), axis=np.array(axis)) for gain in gains]
    data = [{"x": x} for x in np.float32(normal(batches, 40, 2, 8))]
    assert nc_onnx.compare(*models, data=data).verdict == word
