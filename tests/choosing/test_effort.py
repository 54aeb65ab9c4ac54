"""The default's search does nothing twice, and prices a move where it costs most."""

from collections import Counter

import numpy as np
import pytest

import nc_onnx
from nc_onnx.choosing import effort
from nc_onnx.choosing.pricing import estimate_layers, priced
from nc_onnx.choosing.whole_ranges import sizing_the_outputs
from nc_onnx.config import as_config
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.settings import Arguments
from nc_onnx.fitting.stages import jobs_for
from nc_onnx.graph.loading import load_model
from nc_onnx.measure import judge
from nc_onnx.run import sampling
from nc_onnx.run.application import Application
from nc_onnx.runtime.emulation import Runtime
from tests.models import networks
from tests.models.applications import build, normal, weight
from tests.models.builder import sqnr
from tests.models.tuning_models import planted


@pytest.mark.parametrize("is_large", [False, True])
def test_the_search_and_verification_run_the_float_model_once_between_them(monkeypatch, is_large):
    if is_large:  # Then each takes only some of the batches.
        monkeypatch.setattr(effort, "JUDGED_WORK", 0)
        monkeypatch.setattr(sampling, "WORK_BUDGET", 2e9)
    float_sessions = []
    runs = Counter()
    plain_open, plain_timed = Runtime.open_float, judge.timed

    def open_float(runtime, model):
        float_sessions.append(plain_open(runtime, model))
        return float_sessions[-1]

    def timed(session, feed, *others):
        runs[feed["x"].tobytes()] += session in float_sessions
        return plain_timed(session, feed, *others)

    monkeypatch.setattr(Runtime, "open_float", open_float)
    monkeypatch.setattr(judge, "timed", timed)
    model = build("g (float[4, 64] x) => (float[4, 64] y) { y = MatMul(x, W) }", W=weight(0))
    report = nc_onnx.quantize(model, data=[normal(seed, 4, 64) for seed in range(37)]).report
    assert report.verdict == "accurate"
    assert list(runs.values()) == [1] * (10 if is_large else 37)


def test_raising_layers_takes_no_further_sweep_over_the_samples(monkeypatch):
    sweeps = Counter()
    plain = Context.sweep
    monkeypatch.setattr(
        Context, "sweep", lambda c, name, **k: sweeps.update([name]) or plain(c, name, **k)
    )
    model, samples = planted(12, (3, 8))
    config = {
        "static_quant": {"safe_pairs": True},
        "gptq": {},
        "mixed_precision": {"min_output_sqnr_db": 20},
    }
    result = nc_onnx.quantize(model, None, config, data=samples, verify=False)
    assert {"layer3", "layer8"} <= set(result.report.raised_layers)
    assert sqnr(model, result.model, samples)[0] > 20
    assert sweeps == {"mixed_precision": 1, "gptq": 1}


def test_a_move_is_priced_on_the_processor_where_it_costs_most():
    def prices(target):
        model, samples = networks.wide_resnet()
        config = as_config({"static_quant": {"safe_pairs": True}})
        app = Application.open(model, Arguments(target=target), configs=config, data=samples[:1])
        fitted = app.only_run("the test").fit(jobs_for(config))
        context = fitted.planned({})
        ranking = priced(fitted, context, estimate_layers(context, None))
        return {layer.name: layer.safer["float_compute"][1] for layer in ranking}

    anywhere = prices("cpu")
    assert anywhere == pytest.approx(prices("cpu-vnni"))
    assert sum(anywhere.values()) > 1


def test_only_values_that_reach_an_output_with_their_size_need_whole_ranges():
    text = """g (float[4, 64] x) => (float[4, 64] y) {
        a = MatMul(x, W)  b = LayerNormalization(a, ones)  c = MatMul(b, W)
        d = MatMul(x, W)  size = Shape(a)  e = Add(c, d)  y = Reshape(e, size) }"""
    model = load_model(build(text, W=weight(0), ones=np.ones(64, "f")))
    assert sizing_the_outputs(model) & {"a_node", "c_node", "d_node"} == {"c_node", "d_node"}
