"""Each kind of output is recognised, and judged by what it means."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

import nc_onnx
from nc_onnx.data import load_samples
from nc_onnx.graph.loading import load_model
from nc_onnx.measure.criteria import Criteria
from nc_onnx.measure.judge import Judge
from nc_onnx.measure.rules import OutputRule, output_rules, register_output_rule
from nc_onnx.measure.verdict import ACCURATE_LOSS
from nc_onnx.runtime.emulation import Runtime
from nc_onnx.runtime.session import RuntimeOptions
from tests.models import judged
from tests.models.builder import run_all, worst_sqnr_db
from tests.models.judged import batches, changed, convnet, finding, mlp, noisy, normal
from tests.models.written import written

ROWS, PICTURES = batches(8, 16, 64), batches(32, 1, 3, 16, 16)
HEAD = {"w2": (1, 16, 1, 1)}
PICKED = "best, picks = TopK(top, k)  y = Gather(corners, picks)"
SUPPRESSED = """b3 = Unsqueeze(corners, zero)  s3 = Unsqueeze(top, first_two)
    found = NonMaxSuppression(b3, s3, k, half)  picks = Gather <axis=1> (found, two)
    kept = Gather(corners, picks)  padded = Concat <axis=0> (kept, zeros)
    y = Slice(padded, zero, k, zero)"""


def boxes(selection):
    grid = np.stack(np.meshgrid(np.arange(8), np.arange(8)), -1).reshape(64, 2) * 40.0
    return convnet(
        "float[20,4] y",
        f"""g = Conv(f, wb)  h = Reshape(g, by_side)  t = Transpose(h)  corners = Add(t, priors)
        m = Conv(f, w2)  n = Reshape(m, flat)  top = Sigmoid(n)  {selection}""",
        **HEAD,
        wb=(4, 16, 1, 1),
        by_side=[4, 64],
        flat=[64],
        k=[20],
        zero=[0],
        first_two=[0, 1],
        two=2,
        half=[0.5],
        zeros=np.zeros((20, 4), np.float32),
        priors=np.concatenate([grid, grid + 50], -1).astype(np.float32),
    )


def case(model, data=ROWS):
    return lambda: (model(), data)


CASES = {
    "numbers": case(lambda: mlp("float[N,10] y", "y = Identity(l)")),
    "numbers as pixels": case(
        lambda: convnet(
            "uint8[1,1,8,8] y",
            "g = Conv(f, w2)  h = Sigmoid(g)  k = Mul(h, white)  y = Cast <to=2> (k)",
            w2=normal(1, 16, 1, 1),
            white=255.0,
        ),
        PICTURES,
    ),
    "logits by their peak": lambda: judged.classifier(10),
    "logits by their mask": case(
        lambda: mlp("float[N,10] y", "y = Where(ok, l, fill)", ok=np.arange(10) < 7, fill=-1e9)
    ),
    "logits by their sum": lambda: judged.classifier(2),
    "logits as log-probabilities": case(lambda: mlp("float[N,10] y", "y = LogSoftmax(l)")),
    "probabilities": case(lambda: mlp("float[N,10] y", "y = Softmax(l)", gain=4)),
    "probabilities of one class": case(lambda: mlp("float[N,1] y", "y = Sigmoid(l)", 1, 2)),
    "probabilities in maps": case(
        lambda: mlp(
            "seq(map(int64, float[])) y",
            "p = Softmax(l)  y = ai.onnx.ml.ZipMap <classlabels_int64s=[5,3,4]> (p)",
            3,
        )
    ),
    "labels": case(lambda: mlp("int64[N] y", "y = ArgMax <axis=1, keepdims=0> (l)")),
    "labels in a sparse mask": case(
        lambda: convnet("bool[1,1,8,8] y", "g = Conv(f, w2)  y = Less(g, t)", **HEAD, t=-0.2),
        PICTURES,
    ),
    "embedding": case(lambda: mlp("float[N,32] y", "y = LpNormalization(l)", 32)),
    "scores": case(lambda: mlp("float[N,50] y", "s = Sub(l, t)  y = Sigmoid(s)", 50, 3, t=8.0)),
    "mask": case(
        lambda: convnet(
            "float[1,1,8,8] y",
            "g = Conv(f, w2, t)  y = Sigmoid(g)",
            w2=np.abs(normal(1, 16, 1, 1)) * 2,
            t=[-14.0],
        ),
        PICTURES,
    ),
    "multilabel": case(lambda: mlp("float[N,10] y", "y = Sigmoid(l)", gain=12)),
    "detections": case(judged.detector, PICTURES),
    "ctc": case(judged.recogniser, batches(8, 8, 24, 64)),
    "tokens": judged.language_model,
    "set of indices": case(
        lambda: mlp("float[N,20] v, int64[N,20] y", "v, y = TopK(l, k)", 200, k=[20])
    ),
    "set of boxes": case(lambda: boxes(PICKED), PICTURES),
    "set after suppression": case(lambda: boxes(SUPPRESSED), PICTURES),
}


def loss_of(model, data, **kinds):
    reference = load_model(model)
    samples = load_samples(data, reference)
    judge = Judge(reference, samples, Runtime(RuntimeOptions()), Criteria(kinds))
    return lambda other: judge.verdict(load_model(other, check_weights=False)).loss


@pytest.mark.parametrize("name", CASES)
def test_slight_noise_is_accurate_and_much_is_not(name):
    model, data = CASES[name]()
    good, bad = (nc_onnx.compare(model, noisy(model, s), data=data) for s in (0.001, 0.6))
    assert [each.kind for each in good.checks[0].findings] == [name.split()[0]]
    assert (good.verdict, bad.verdict) == ("accurate", "inaccurate")
    assert "inaccurate" not in str(good) and "inaccurate" in bad.warnings[0]
    for title, figure in bad.checks[0].findings[0].figures.items():
        assert figure.low <= figure.value <= figure.high
        assert figure.low < figure.high or title in ("worst_column", "lost_class")


@pytest.mark.parametrize("name", CASES)
def test_the_loss_is_zero_if_exact_and_on_one_scale(name):
    model, data = CASES[name]()
    loss = loss_of(model, data)
    assert loss(model) == 0
    assert loss(noisy(model, 0.003)) < ACCURATE_LOSS < loss(noisy(model, 0.3))


@pytest.mark.parametrize(
    "name", [n for n in CASES if not n.startswith(("labels", "set", "numbers "))]
)
def test_the_loss_follows_noise_power_and_adds_up(name):
    model, data = CASES[name]()
    loss = loss_of(model, data)
    one, other = loss(noisy(model, 0.004)), loss(noisy(model, 0.004, seed=4))
    assert loss(noisy(model, 0.008)) == pytest.approx(4 * one, rel=0.1)
    assert loss(noisy(noisy(model, 0.004), 0.004, seed=4)) == pytest.approx(one + other, rel=0.4)


@pytest.mark.parametrize(
    "name", [name for name in CASES if not name.startswith(("labels", "set", "numbers "))]
)
def test_nan_is_inaccurate_and_its_loss_is_finite(name):
    model, data = CASES[name]()
    broken = changed(
        model,
        **{
            "w2"
            if name.split()[0] not in ("tokens", "detections")
            else "w1"
            if name == "tokens"
            else "wc": lambda w: w * np.nan
        },
    )
    report = nc_onnx.compare(model, broken, data=data)
    assert report.verdict == "inaccurate" and "not finite" in report.reason
    assert 1e3 < loss_of(model, data)(broken) <= 1e6
    assert nc_onnx.Report.from_dict(report.to_dict()) == report


def test_the_loss_of_numbers_is_ten_times_the_square_of_their_error():
    model = written("(float[N,64] x) => (float[N,10] y) { y = MatMul(x, w) }", w=(64, 10))[0]
    louder = changed(model, w=lambda w: 1.1 * w)
    assert loss_of(model, ROWS, y="numbers")(louder) == pytest.approx(0.1, 0.05)


def test_top_1_and_kl_are_what_numpy_finds():
    model, data = CASES["numbers"]()
    other = noisy(model, 0.2)
    want, got = (
        log_softmax(np.vstack([o for (o,) in run_all(m, data)]), 1) for m in (model, other)
    )
    figures = finding(model, other, data, output_kinds={"y": "logits"}).figures
    kl = (np.exp(want) * (want - got)).sum(1)
    assert figures["agreement"].value == np.mean(want.argmax(1) == got.argmax(1))
    assert figures["kl"].value == pytest.approx(kl.mean(), 1e-3)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.floats(-100, 100), st.sampled_from([-1e4, -1e9, -np.inf]))
def test_logits_are_blind_to_offsets_and_fills(offset, fill):
    def build(offset, fill):
        tail = "s = Add(l, offset)  logits = Where(ok, s, fill)"
        return mlp("float[N,10] logits", tail, offset=offset, fill=fill, ok=np.arange(10) < 7)

    plain, loss = build(0.0, -1e9), loss_of(build(offset, fill), ROWS)
    assert loss(plain) < 1e-8
    assert loss(noisy(plain, 0.1)) == pytest.approx(loss_of(plain, ROWS)(noisy(plain, 0.1)), 1e-2)


def test_a_fill_is_no_signal_but_large_values_are():
    model, data = CASES["logits by their mask"]()
    assert worst_sqnr_db(nc_onnx.compare(model, noisy(model, 0.3), data=data)) < 15
    large = mlp("float[N,10] y", "y = Sub(l, t)", gain=1e5, t=1e6)
    other = changed(large, t=lambda t: 1.5 * t)
    assert worst_sqnr_db(nc_onnx.compare(large, other, data=data)) == pytest.approx(6, abs=0.5)


def test_a_tie_in_float_may_go_either_way():
    model = mlp("float[N,2] logits", "logits = MatMul(l, both)", 1, both=[[1.0, 1.0]])
    other = changed(model, both=lambda w: w + np.array([0, 1e-3]))
    found = finding(model, other, ROWS, output_kinds={"logits": "logits"})
    assert found.figures["agreement"].value == 1


def test_perplexity_is_that_of_the_samples_text():
    model, data = judged.language_model(offset=-100.0)
    other = noisy(model, 0.2)

    def perplexity(each):
        runs = zip(data, run_all(each, data), strict=True)
        picks = [log_softmax(y[0], 1)[range(47), f["input_ids"][0, 1:]] for f, (y,) in runs]
        return np.exp(-np.mean(picks))

    report = nc_onnx.compare(model, other, data=data)
    figures = report.checks[0].findings[0].figures
    assert figures["float_perplexity"].value == pytest.approx(perplexity(model), 1e-3)
    assert figures["perplexity"].value == pytest.approx(perplexity(other), 1e-3)
    assert worst_sqnr_db(report) > 40 and report.verdict != "accurate"


def test_one_scale_for_boxes_and_scores_loses_every_detection():
    pair = "step = Constant <value = float {2.0}> ()  q = QuantizeLinear(both, step)"
    broken = judged.detector(f"{pair}  y = DequantizeLinear(q, step)")
    report = nc_onnx.compare(judged.detector(), broken, data=PICTURES[:4])
    assert worst_sqnr_db(report) > 40
    assert report.verdict == "inaccurate" and "(F1) for 0.0%" in report.reason


def test_boxes_that_move_by_their_own_size_are_lost():
    model = judged.detector()
    moved = changed(model, priors=lambda p: p + np.array([[15], [15], [0], [0]]))
    report = nc_onnx.compare(model, moved, data=PICTURES)
    assert worst_sqnr_db(report) > 20 and report.verdict == "inaccurate"


def test_a_detector_that_sees_nothing_is_unverified():
    model = changed(judged.detector(), shy=lambda b: b - 20)
    report = nc_onnx.compare(model, noisy(model, 0.003), data=PICTURES)
    assert report.verdict == "unverified" and "no sample gives a score" in report.reason


def test_units_that_one_layer_writes_are_judged_apart():
    model = mlp("float[N,6] y", "y = Mul(l, units)", 6, units=[500.0] * 4 + [0.5] * 2)
    report = nc_onnx.compare(model, changed(model, w2=lambda w: w * (np.arange(6) < 4)), data=ROWS)
    assert report.checks[0].findings[0].figures["worst_column"].value == pytest.approx(4.5, abs=0.6)
    assert worst_sqnr_db(report) > 50 and report.verdict == "inaccurate"


def test_quiet_samples_count_as_much_as_loud_ones():
    model = mlp("float[N,32] y", "y = Add(l, hum)", 32, hum=0.0)
    data = [{"x": x * (1e-3 if index == 5 else 1)} for index, x in enumerate(normal(12, 1, 64))]
    report = nc_onnx.compare(model, changed(model, hum=lambda _: 2e-3), data=data)
    (found,) = report.checks[0].findings
    assert worst_sqnr_db(report) > 50 and report.verdict != "accurate"
    assert found.worst_batch == 5 and found.figures["sqnr_db"].worst < 0


def test_experts_that_top_k_picks_do_not_make_a_set():
    tail = """v, i = TopK(l, k)  e = Gather(table, i)
        s = ReduceSum <keepdims=0> (e, one)  y = Add(s, x)"""
    model = mlp("float[N,64] y", tail, k=[2], table=(10, 64), one=[1])
    assert finding(model, model, ROWS).kind == "numbers"


def test_an_encoder_s_mask_hides_none_of_the_decoder_s_tokens():
    text = """(float[N,target,16] x, int64[N,source] encoder_attention_mask)
        => (float[N,target,16] y) { h = MatMul(x, w)  y = Mul(h, k) }"""
    model = written(text, w=(16, 16), k=np.ones((8, 1), np.float32))[0]
    data = [{"x": normal(1, 8, 16), "encoder_attention_mask": np.int64([[1] * 4 + [0] * 4])}]
    other = changed(model, k=lambda k: np.where(np.arange(8)[:, None] < 4, k, -k))
    assert nc_onnx.compare(model, other, data=data).verdict == "inaccurate"


def test_a_plugin_s_rule_is_asked_first():
    @register_output_rule("signs")
    class Signs(OutputRule):
        @classmethod
        def recognizes(cls, output):
            return output.examples[0].shape[-1] == 10

        def measure(self, pair):
            return {"loss": pair.mean((pair.want > 0) != (pair.got > 0))}

    model, data = CASES["numbers"]()
    try:
        found = finding(model, changed(model, w2=lambda w: 3 * w), data)
    finally:
        del output_rules["signs"]
    assert (found.kind, found.verdict, found.figures["loss"].value) == ("signs", "accurate", 0)


def test_idle_classes_among_many_probabilities_change_no_figure():
    tail = "s = Add(l, idle)  y = Softmax(s)"
    idle = np.where(np.arange(3000) % 300 == 299, 0, -50).astype(np.float32)
    many = mlp("float[N,3000] y", tail, 3000, 3, idle=idle)
    other = noisy(many, 0.2)
    want, got = (np.vstack([y for (y,) in run_all(m, ROWS)])[:, 299::300] for m in (many, other))
    figures = finding(many, other, ROWS).figures
    assert figures["agreement"].value == np.mean(want.argmax(1) == got.argmax(1))
    assert figures["kl"].value == pytest.approx((want * np.log(want / got)).sum(1).mean(), 1e-2)


def test_a_comfortable_loss_keeps_confident_scores_within_a_twentieth():
    def scores(top):
        tail = "z = Mul(l, zero)  s = Add(z, odds)  y = Sigmoid(s)"
        odds = np.where(np.arange(50) == 0, np.log(top / (1 - top)), -9).astype(np.float32)
        return mlp("float[N,50] y", tail, 50, zero=0.0, odds=odds)

    loss = loss_of(scores(0.88), ROWS, y="scores")
    assert loss(scores(0.84)) < ACCURATE_LOSS < loss(scores(0.82))
