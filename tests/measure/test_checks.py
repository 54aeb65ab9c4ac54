"""Which samples a verdict rests on, what it says it did not see, and what it costs."""

from collections import Counter

import numpy as np
import pytest

import nc_onnx
from nc_onnx.report.advice import is_slower
from nc_onnx.run import examination, sampling
from nc_onnx.runtime.session import Session
from tests.models import judged, networks
from tests.models.builder import run, run_all, sqnr, worst_sqnr_db
from tests.models.judged import batches, changed, mlp, noisy, normal
from tests.models.written import written

PLAIN = ("float[N,32] y", "y = Identity(l)", 32)


def groups(report):
    return {check.group: check.samples for check in report.checks}


def test_seen_and_held_out_samples_are_reported_apart():
    model, data = mlp(*PLAIN), batches(64, 4, 64)
    result = nc_onnx.quantize(model, None, {"gptq": {"weight_bits": 8}}, data=data)
    report = result.report
    assert groups(report) == {"all": 256, "held out": 16, "seen in fitting": 240}
    assert report.verdict == "accurate"
    first = "Verdict  accurate: as plain numbers (assumed) at a tolerance of 5%, the error is "
    assert str(report).startswith(first)
    assert (report.samples, report.held_out) == (4, True)
    assert worst_sqnr_db(report) == pytest.approx(sqnr(model, result.model, data[8::16])[0], 1e-3)


def test_a_fit_that_holds_only_on_its_own_samples_is_not_accurate():
    data = batches(16, 8, 64)
    data[8] = {"x": 50 * data[8]["x"]}
    config = {"static_quant": {}, "gptq": {}}
    report = nc_onnx.quantize(mlp(*PLAIN), None, config, data=data).report
    assert report.checks[2].verdict == "accurate"
    assert report.verdict == "inaccurate"


def test_a_figure_that_hangs_on_rare_rows_takes_all_the_samples():
    model, data = mlp("float[N,10] y", "y = Softmax(l)", gain=16), batches(200, 1, 64)
    result = nc_onnx.quantize(model, None, {"gptq": {"weight_bits": 8}}, data=data)
    assert (result.report.samples, result.report.held_out) == (200, False)
    assert worst_sqnr_db(result.report) == pytest.approx(sqnr(model, result.model, data)[0], 1e-3)


def test_the_budget_limits_verification_but_not_compare(monkeypatch):
    monkeypatch.setattr(sampling, "WORK_BUDGET", 20 * sampling._WORK_OF_ANY_BATCH)
    model, data = mlp(*PLAIN), batches(64, 1, 64)
    result = nc_onnx.quantize(model, None, {"gptq": {"weight_bits": 8}}, data=data)
    assert groups(result.report) == {"all": 20, "held out": 4, "seen in fitting": 16}
    assert groups(nc_onnx.compare(model, result.model, data=data)) == {"all": 64}


def test_an_open_verdict_takes_more_of_the_samples(monkeypatch):
    monkeypatch.setattr(sampling, "WORK_BUDGET", 40 * sampling._WORK_OF_ANY_BATCH)
    model, data = mlp(*PLAIN), batches(200, 1, 64)
    rare = run(model, data[0])[0]

    def agrees(want, got):
        """Only the first sample's answer changes."""
        return np.array_equal(want[0], got[0]) or not np.allclose(want[0], rare, atol=1e-3)

    def verified():
        report = nc_onnx.quantize(model, None, "rtn", data=data, agreement_fn=agrees).report
        return groups(report)["all"], report.verdict

    assert verified() == (160, "accurate")
    monkeypatch.setattr(examination, "SECOND_LOOK", 1)
    assert verified() == (40, "unverified")


def test_verification_runs_each_model_little_more_than_once_a_sample(monkeypatch):
    monkeypatch.setattr("nc_onnx.measure.timing._SPARE_SECONDS", 0)
    runs, plain_run = Counter(), Session.run
    monkeypatch.setattr(Session, "run", lambda s, *a: runs.update([s]) or plain_run(s, *a))
    model = mlp(*PLAIN)
    nc_onnx.compare(model, noisy(model, 0.01), data=batches(24, 1, 64))
    floats, quantized, profiled = runs.values()
    # Timing takes up to five rounds if the quantized model seems slower.
    assert 24 < floats == quantized <= 30
    assert profiled <= 3


@pytest.mark.parametrize(
    ("data", "cause"),
    [(None, "nothing was measured"), (batches(3, 1, 64), "8"), ("random", "random")],
)
def test_too_little_evidence_is_unverified(data, cause):
    report = nc_onnx.quantize(mlp(*PLAIN), None, {"rtn": {"weight_bits": 8}}, data=data).report
    assert report.verdict == "unverified" and cause in report.reason


def test_intervals_cover_the_truth():
    model = mlp("float[N,10] logits", "logits = Identity(l)")
    other, everything = noisy(model, 0.1), [{"x": normal(20000, 64, seed=99)}]
    stated = {"output_kinds": {"logits": "logits"}}
    truth = judged.finding(model, other, everything, **stated).figures
    covered = Counter()
    for seed in range(10, 30):
        figures = judged.finding(
            model, other, [{"x": normal(100, 64, seed=seed)}], **stated
        ).figures
        covered.update(n for n, f in figures.items() if f.low <= truth[n].value <= f.high)
    assert len(covered) == 3 and min(covered.values()) >= 16


def test_run_time_scales_are_tried_in_a_realistic_batch():
    model, rows = mlp(*PLAIN), normal(160, 1, 64)
    rows[7] *= 300
    result = nc_onnx.quantize(model, None, "dynamic_quant", data=[{"x": row} for row in rows])
    assert [check.verdict for check in result.report.checks] == ["accurate", "inaccurate"]
    assert result.report.verdict == "inaccurate"
    assert "160 samples in one batch" in result.report.reason


def test_both_models_draw_the_same_random_numbers_and_the_result_keeps_its_own():
    model = mlp("float[N,32] y", "n = RandomNormalLike(l)  y = Add(l, n)", 32)
    result = nc_onnx.quantize(model, data=batches(16, 1, 64))
    assert result.report.verdict == "accurate" and not result.report.raised_layers
    (draw,) = (node for node in result.model.graph.node if node.op_type == "RandomNormalLike")
    assert not draw.attribute


@pytest.mark.parametrize("taken", [[False], [False, True]])
def test_a_branch_that_no_sample_took_is_named(taken):
    text = """(float[N,64] x, bool[1] cached) => (float[N,64] y) { y = If(cached) <
        then_branch = later () => (float[N,64] p) { p = MatMul(x, a) },
        else_branch = first () => (float[N,64] q) { q = MatMul(x, b) }> }"""
    feed = {"cached": lambda index: np.array([taken[index % len(taken)]])}
    model, data = written(text, a=(64, 64), b=(64, 64), feed=feed)
    said = " ".join(nc_onnx.quantize(model, data=data).report.warnings)
    assert ("then branch" in said and "'cached' is true" in said) == (True not in taken)
    assert "else branch" not in said


def cell():
    text = """(float[N,64] x, float[N,64] state) => (float[N,64] y, float[N,64] stateN) {
        a = MatMul(x, w1)  b = MatMul(state, turn)  stateN = Add(a, b)  y = MatMul(stateN, w2) }"""
    turn = np.linalg.qr(normal(64, 64))[0] * np.float32(0.999)
    return written(text, w1=(64, 64), w2=(64, 64), turn=turn)


def stream(model, steps=60):
    state, feeds, outputs = np.zeros((1, 64), np.float32), [], []
    for x in normal(steps, 1, 64):
        feeds.append({"x": x, "state": state})
        y, state = run(model, feeds[-1])
        outputs.append(y)
    return feeds, np.array(outputs)


def test_state_is_rolled_forward():
    model = cell()[0]
    other = changed(model, turn=lambda turn: 0.98 * turn)
    (feeds, want), got = stream(model), stream(other)[1]
    report = nc_onnx.compare(model, other, data=feeds)
    real = 10 * np.log10(np.sum(want**2) / np.sum((want - got) ** 2))
    assert sqnr(model, other, feeds)[0] > real + 20
    assert worst_sqnr_db(report) == pytest.approx(real, abs=0.1)
    assert report.verdict == "inaccurate"
    assert {each.output for each in report.checks[0].findings} == {"y", "stateN"}


def test_state_that_cannot_be_rolled_is_named():
    model, data = cell()
    assert "'state' looks like state" in nc_onnx.compare(model, model, data=data).warnings[0]


def test_a_decoder_is_timed_on_its_prompt_and_on_one_more_token(monkeypatch):
    model, samples = networks.decoder(cache=True)
    lengths, plain_run = set(), Session.run

    def noting(session, feed, *names):
        past = next(value for name, value in feed.items() if name.startswith("past"))
        lengths.add((feed["input_ids"].shape[1], past.shape[2]))
        return plain_run(session, feed, *names)

    monkeypatch.setattr(Session, "run", noting)
    report = nc_onnx.compare(model, model, data=samples[:1])
    prompt = samples[0]["input_ids"].shape[1]
    assert lengths == {(prompt, 0), (1, prompt)}
    assert report.decode_speedup > 0 and "\nDecoding " in str(report)
    assert "not token by token" in report.unchecked[0]


def test_a_slow_prompt_is_no_fault_if_decoding_is_faster():
    times = {"float_latency_ms": 10, "quantized_latency_ms": 14, "float_decode_ms": 3}
    assert not is_slower(nc_onnx.Report(4, 1, **times, quantized_decode_ms=1))
    assert is_slower(nc_onnx.Report(4, 1, **times, quantized_decode_ms=4))


def test_a_large_constant_that_stays_float_is_listed_with_its_share():
    model = mlp("float[N,64] y", "y = Div(l, bulk)", 64, bulk=np.exp(normal(100, 64)))
    result = nc_onnx.quantize(model, None, {"rtn": {"weight_bits": 8, "weight_group_size": 16}})
    (constant,) = result.report.float_constants
    assert (constant.name, constant.bytes) == ("bulk", 25600)
    assert f"bulk stays float, {25600 / result.model.ByteSize():.0%} of the file" in str(
        result.report
    )


def test_the_default_s_floor_protects_a_model_that_ends_in_argmax():
    model = mlp("int64[N] y", "y = ArgMax <axis=1, keepdims=0> (l)")
    data = [{"x": x * np.where(np.arange(64) == 0, 300, 1).astype("f")} for x in normal(16, 64, 64)]
    model = changed(model, w1=lambda w: w * np.where(np.arange(64) == 0, 1 / 300, 1)[:, None])
    config = {"static_quant": {}, "mixed_precision": {"min_output_sqnr_db": 20}}
    plain, floored = (nc_onnx.quantize(model, None, c, data=data) for c in ("static_quant", config))
    want, got = (np.array(run_all(each, data)) for each in (model, floored.model))
    assert plain.report.outputs[0].agreement < 0.6
    assert floored.report.raised_layers and np.mean(want == got) > 0.9
