"""A few quantized layers are measured without building the whole model, and give its numbers."""

from dataclasses import replace

import numpy as np
import pytest

from nc_onnx.choosing.harm import HarmMeter
from nc_onnx.choosing.splicing import SplitModel
from nc_onnx.config import as_config
from nc_onnx.fitting.settings import Arguments
from nc_onnx.fitting.stages import jobs_for
from nc_onnx.graph.loading import copy_model
from nc_onnx.measure.judge import Judge
from nc_onnx.quantizer.quantizer import apply_plan
from nc_onnx.run.application import Application
from nc_onnx.runtime.session import Session
from tests.models import applications, networks
from tests.models.applications import build, normal, weight
from tests.models.tuning_models import planted


def settled(case, config):
    config = as_config(config)
    app = Application.open(case[0], Arguments(threads=1), configs=config, data=case[1])
    return app.only_run("the test").fit(jobs_for(config)).settled({})


def loss_of_whole_model(context, names):
    model = copy_model(context.model)
    apply_plan(model, replace(context.plan, nodes={n: context.plan.nodes[n] for n in names}))
    settings = context.settings
    return (
        Judge(context.model, context.samples, settings.runtime, settings.criteria)
        .verdict(model)
        .loss
    )


def three_layers(middle, inputs="", outputs="", **constants):
    """`middle` makes c from b. The first layer's result skips over it."""
    text = f"""g (float[4, 64] x{inputs}) => (float[4, 64] y{outputs}) {{
        a = MatMul(x, A)  b = MatMul(a, B)  {middle}  d = Add(a, c)  y = MatMul(d, C) }}"""
    model = build(text, A=weight(0), B=weight(1), C=weight(2), D=weight(3), **constants)
    return model, [{"x": normal(seed, 4, 64)} for seed in range(4)]


def noisy():
    return three_layers("e = MatMul(b, D)  noise = RandomNormalLike(e)  c = Add(e, noise)")


def with_a_sequence():
    middle = "s = SequenceConstruct(a, b)  e = MatMul(b, D)  f = SequenceAt(s, one)  c = Add(e, f)"
    return three_layers(middle, one=np.int64(1))


def with_early_outputs():
    return three_layers("c = MatMul(b, D)", outputs=", float[4, 64] a, float[4, 64] x")


def stream():
    text = """g (float[4, 64] x, float[4, 64] state) => (float[4, 64] y, float[4, 64] new_state) {
        a = MatMul(state, A)  b = MatMul(x, B)  c = Add(a, b)  new_state = Tanh(c)
        y = MatMul(new_state, C) }"""
    model = build(text, A=weight(0), B=weight(1), C=weight(2))
    session = applications.session(model)
    feeds = [{"x": normal(0, 4, 64), "state": np.zeros((4, 64), "f")}]
    for seed in range(1, 6):
        feeds.append({"x": normal(seed, 4, 64), "state": session.run(None, feeds[-1])[1]})
    return model, feeds


@pytest.mark.parametrize(
    "case", [networks.encoder, noisy, with_a_sequence, with_early_outputs, stream]
)
def test_any_group_has_the_loss_that_it_has_in_a_whole_model(case):
    context = settled(case(), {"rtn": {"weight_bits": 4}})
    names = [layer.name for layer in context.layers() if context.plan.weight_spec(layer)]
    meter = HarmMeter(context, context.samples)
    rng = np.random.default_rng(0)
    for size in (1, 1, 2, len(names)):
        group = tuple(rng.choice(names, size, replace=False).tolist())
        expected = loss_of_whole_model(context, group)
        assert expected > 0
        assert meter.loss_of(group) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("case", [networks.resnet, networks.mobilenet])
def test_the_layers_together_answer_for_the_integer_operators_between_them(case):
    context = settled(case(), "static_quant")
    everything = tuple(layer.name for layer in context.layers())
    expected = loss_of_whole_model(context, context.plan.nodes)
    assert HarmMeter(context, context.samples).loss_of(everything) == pytest.approx(
        expected, rel=0.1
    )


def test_a_late_layer_costs_only_its_own_piece_and_the_rest(monkeypatch):
    context = settled(planted(48, ()), "dynamic_quant")
    feed = context.samples[0]
    floats = SplitModel(context.model, context.settings.runtime)
    floats.run(feed)
    opened = []
    ran = []
    plain_open, plain_run = Session.__init__, Session.run
    monkeypatch.setattr(
        Session, "__init__", lambda s, m, *a, **k: opened.append(m) or plain_open(s, m, *a, **k)
    )
    monkeypatch.setattr(Session, "run", lambda s, *a: ran.append(s) or plain_run(s, *a))
    alone = replace(context.plan, nodes={"layer44": context.plan.nodes["layer44"]})
    floats.spliced(alone, has_same_feeds=True).run(feed)
    assert len(ran) == 2
    assert len(opened) == 1 and len(opened[0].graph) < len(context.model.graph) / 8
