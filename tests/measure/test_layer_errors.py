"""Per-layer error: the right figures, for any format, at no cost until it is asked for."""

import copy
import json

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from onnx.numpy_helper import from_array, to_array

import nc_onnx
from nc_onnx.report import advice
from nc_onnx.run import analysis
from tests.models import networks, traps
from tests.models.builder import GraphBuilder, worst_sqnr_db
from tests.models.random_graphs import graphs

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.errors.NcOnnxWarning")

STATIC = {"static_quant": {"calibrate_method": "minmax"}}
FORMATS = {
    "qdq": STATIC,
    "qoperator": {"static_quant": {"calibrate_method": "minmax", "quant_format": "qoperator"}},
    "dynamic": {"dynamic_quant": {}},
    "nbits": {"rtn": {"weight_bits": 8}},
}


def quantized(model, samples, config=STATIC):
    return nc_onnx.quantize(model, None, config, data=samples, verify=False).model


def errors_of(model, candidate, samples):
    return nc_onnx.compare(model, candidate, data=samples).layer_errors


def decibels(wanted, got):
    return 10 * np.log10(np.sum(wanted**2) / np.sum((wanted - got) ** 2))


def chain(depth=4, sensitive=()):
    """MatMuls. A sensitive one reads a huge channel that its weight then ignores."""
    g, x = GraphBuilder(), "x"
    for index in range(depth):
        weight = np.linalg.qr(g.normal(32, 32))[0]
        if index in sensitive:
            gain = np.where(np.arange(32) == 0, 300.0, 1.0)
            x = g.op(
                "Mul", [g.op("Tanh", [x], f"t{index}"), g.const(f"g{index}", gain)], f"s{index}"
            )
            weight = 1.5 * weight / gain[:, None]
        x = g.op("MatMul", [x, g.const(f"w{index}", weight)], f"y{index}", name=f"layer{index}")
    return g.case((64, 32), {x: (64, 32)})


def with_weights(model, **changes):
    changed = copy.deepcopy(model)
    for tensor in changed.graph.initializer:
        if tensor.name in changes:
            array = changes[tensor.name](to_array(tensor)).astype(np.float32)
            tensor.CopyFrom(from_array(array, tensor.name))
    return changed


def test_own_and_accumulated_error_equal_numpy():
    model, samples = chain(2)
    coarse = with_weights(model, w0=lambda w: (w * 16).round() / 16, w1=lambda w: w.round(2))
    (a, b), (qa, qb) = (map(to_array, m.graph.initializer) for m in (model, coarse))
    x = samples[0]["x"]
    first, second = errors_of(model, coarse, samples[:1])
    assert first.own_sqnr_db == pytest.approx(decibels(x @ a, x @ qa), abs=0.02)
    assert second.own_sqnr_db == pytest.approx(decibels(x @ a @ b, x @ a @ qb), abs=0.02)
    assert second.accumulated_sqnr_db == pytest.approx(decibels(x @ a @ b, x @ qa @ qb), abs=0.02)
    assert second.own_sqnr_db > second.accumulated_sqnr_db + 10


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("network", [networks.resnet, networks.encoder])
def test_every_layer_is_measured_in_every_format(network, form):
    model, samples = network()
    errors = errors_of(model, quantized(model, samples, FORMATS[form]), samples[:2])
    assert [entry.note for entry in errors] == [""] * len(errors)
    assert 22 < min(entry.own_sqnr_db for entry in errors) < 60
    assert min(entry.accumulated_sqnr_db for entry in errors) > 15


@pytest.mark.parametrize("case", ["loop_body", "if_in_loop", "gru", "gemm_options"])
def test_layers_in_bodies_and_unusual_layers_are_measured(case):
    model, samples = traps.CASES[case]()
    errors = errors_of(model, quantized(model, samples), samples)
    assert errors
    assert all(22 < entry.own_sqnr_db < 70 for entry in errors)


@pytest.mark.parametrize("form", FORMATS)
def test_names_do_not_matter(form):
    model, samples = networks.mlp()
    candidate = quantized(model, samples, FORMATS[form])
    expected = errors_of(model, candidate, samples)
    names = {"x": "x", "y": "y", "": ""}
    for node in candidate.graph.node:
        node.name = ""
        for tensors in (node.input, node.output):
            tensors[:] = [names.setdefault(name, f"v{len(names)}") for name in tensors]
    for tensor in candidate.graph.initializer:
        tensor.name = names[tensor.name]
    del candidate.graph.value_info[:]
    report = nc_onnx.compare(model, candidate, data=samples)
    assert report.layer_errors == expected
    assert report.integer_layers == 3


def test_a_batch_norm_that_the_other_tool_left_unfolded_is_no_error():
    model, samples = networks.resnet()
    assert all(entry.own_sqnr_db > 90 for entry in errors_of(model, model, samples[:1]))


def test_rescaled_channels_are_no_error():
    model, samples = chain(2)
    factors = np.geomspace(0.5, 2, 32)
    rescaled = with_weights(model, w0=lambda w: w * factors, w1=lambda w: w / factors[:, None])
    for entry in errors_of(model, quantized(rescaled, samples), samples):
        assert entry.own_sqnr_db > 28
        assert entry.accumulated_sqnr_db > 28
        assert "rescaled" in entry.note


def test_rotated_layers_get_no_figure():
    model, samples = chain(3)
    turn = np.linalg.qr(np.random.default_rng(1).normal(size=(32, 32)))[0]
    rotated = with_weights(model, w0=lambda w: w @ turn, w1=lambda w: turn.T @ w)
    first, second, third = errors_of(model, quantized(rotated, samples), samples)
    assert first.own_sqnr_db is second.own_sqnr_db is None
    assert "not matched" in first.note
    assert third.own_sqnr_db > 30


def test_quantize_measures_against_its_own_rewrite():
    model, samples = networks.decoder()
    config = {"rotation": {}, "dynamic_quant": {}}
    errors = nc_onnx.quantize(model, None, config, data=samples).report.layer_errors
    assert len(errors) >= 16
    assert all(entry.own_sqnr_db > 25 and not entry.note for entry in errors)


def test_the_warning_names_the_planted_layers_and_its_remedy_works():
    model, samples = chain(12, sensitive=(3, 9))
    with pytest.warns(nc_onnx.NcOnnxWarning) as caught:
        nc_onnx.quantize(model, None, STATIC, data=samples)
    (message,) = (str(w.message) for w in caught if "inaccurate" in str(w.message))
    remedy = json.loads(message[message.index("{") :])
    assert set(remedy["mixed_precision"]["layers"]) == {"layer3", "layer9"}
    raised = nc_onnx.quantize(model, None, {**STATIC, **remedy}, data=samples).report
    assert worst_sqnr_db(raised) > 8
    # Their rows differ 300-fold, which 8-bit weights cannot hold, so the next advice goes further.
    further = advice.remedy(raised)
    assert further["mixed_precision"]["layers"] == {"layer3": "fp32", "layer9": "fp32"}
    assert worst_sqnr_db(nc_onnx.quantize(model, None, further, data=samples).report) > 22


def test_compare_does_not_explain_a_collapse_away():
    model, samples = chain(4, sensitive=(2,))
    report = nc_onnx.compare(model, quantized(model, samples), data=samples)
    (culprit,) = advice.culprits(report)
    assert (culprit.name, culprit.note) == ("layer2", "")
    assert culprit.own_sqnr_db < 6


def test_the_distribution_shows_what_is_clipped():
    model, samples = chain(1)
    wider = [{"x": 3 * samples[0]["x"]}]
    (entry,) = errors_of(model, quantized(model, samples[:1]), wider)
    seen, x, fitted = entry.input, wider[0]["x"], samples[0]["x"]
    assert (seen.low, seen.high) == (x.min(), x.max())
    assert seen.counts == pytest.approx(np.histogram(x, len(seen.counts))[0], abs=3)
    assert [seen.clip_low, seen.clip_high] == pytest.approx([fitted.min(), fitted.max()], abs=0.03)
    assert seen.clipped == pytest.approx(np.mean((x < fitted.min()) | (x > fitted.max())), abs=0.01)


def test_a_loss_between_layers_is_located():
    model, samples = chain(3)
    damaged = copy.deepcopy(model)
    damaged.graph.node[2].input[0] = "signs"
    damaged.graph.node.insert(2, onnx.helper.make_node("Round", ["y1"], ["signs"]))
    report = nc_onnx.compare(model, damaged, data=samples)
    assert "at 'layer2'" in advice.unexplained_drop(report)
    assert "at 'layer2'" in report.warnings[0]


def test_nothing_is_measured_until_it_is_asked_for(monkeypatch):
    calls, measure = [], analysis.measure_layers
    monkeypatch.setattr(
        analysis, "measure_layers", lambda *a, **k: calls.append(1) or measure(*a, **k)
    )
    model, samples = chain()
    report = nc_onnx.quantize(model, None, STATIC, data=samples).report
    assert str(report)
    assert report.to_dict()["layer_errors"] == []
    assert copy.deepcopy(report) == report
    assert not calls
    assert len(report.layer_errors) == len(report.to_dict()["layer_errors"]) == 4
    assert "layer3" in report.to_html()
    assert len(calls) == 1


@settings(max_examples=8, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(graphs())
def test_random_graphs_show_no_false_error(case):
    model, samples = case
    for form in ("qdq", "qoperator"):
        errors = errors_of(model, quantized(model, samples, FORMATS[form]), samples)
        assert min(entry.own_sqnr_db for entry in errors) > 15
