"""Weights that a Loop or Scan only hands on become constants that its body reads."""

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.graph.loading import load_model
from nc_onnx.graph.normalize import normalize
from nc_onnx.ops.layers import find_layers
from nc_onnx.runtime.session import Session
from tests.models.builder import GraphBuilder, run, sqnr
from tests.models.written import written

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")
MATRIX = "float[96,96]"


def cell(op_type, seed):
    """A recurrent cell whose states, two of them weights, come in a random order."""
    rng = np.random.default_rng(seed)
    # onnxruntime's Scan loses a state that its body gives back without an Identity.
    is_direct = rng.integers(2) and op_type == "Loop"
    # For each state: its type, its first value, and its names in the body's inputs and outputs.
    states = [
        ("float[N,96]", "h0", "h", "next"),
        (MATRIX, "w0", "w", "w" if is_direct else "w_again"),
        (MATRIX, "turned", "u", "u_again"),
        ("float[96]", "b0", "b", "b_next"),
    ]
    states = [states[index] for index in rng.permutation(len(states))]
    starts = ", ".join(state[1] for state in states)
    finals = ", ".join(f"{state[2]}_last" for state in states)
    inputs, outputs = (", ".join(f"{s[0]} {s[place]}" for s in states) for place in (2, 3))
    steps = """a = MatMul(frame, w) c = MatMul(h, u) d = Sum(a, c, b) next = Tanh(d)
        each = Identity(next) w_again = Identity(w) v = Identity(u) u_again = Identity(v)
        b_next = Neg(b)"""
    if op_type == "Loop":
        node = f"""s = Shape(x) n = Gather(s, zero) {finals}, all = Loop(n, yes, {starts}) <
            body = cell (int64 i, bool go, {inputs}) => (bool more, {outputs}, float[N,96] each) {{
            more = Identity(go) frame = Gather(x, i) {steps} }}>"""
    else:
        node = f"""{finals}, all = Scan({starts}, x) <num_scan_inputs = 1,
            body = cell ({inputs}, float[N,96] frame) => ({outputs}, float[N,96] each) {{
            {steps} }}>"""
    more = f", {MATRIX} w_last" if seed % 3 == 2 else ""
    text = f"""(float[T,N,96] x, float[N,96] h0) => (float[N,96] h_last, float[T,N,96] all{more}) {{
        turned = Transpose(u0) {node} }}"""
    return written(text, w0=(96, 96), u0=(96, 96), b0=(96,), zero=0, yes=True)


def feed(steps, batch):
    g = GraphBuilder(steps)
    return {"x": g.normal(steps, batch, 96), "h0": g.normal(batch, 96)}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("op_type", ["Loop", "Scan"])
def test_carried_weights_become_layers_and_the_function_stays(op_type, seed):
    model, _ = cell(op_type, seed)
    normalised = load_model(model)
    normalize(normalised)
    assert len(find_layers(normalised)) == 2
    for each in (feed(1, 2), feed(7, 3)):
        for got, want in zip(Session(normalised).run(each), run(model, each), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5, strict=True)


@pytest.mark.parametrize("config", [None, "dynamic_quant", "static_quant"])
@pytest.mark.parametrize("op_type", ["Loop", "Scan"])
def test_a_cell_with_carried_weights_is_quantized(op_type, config):
    model, samples = cell(op_type, 0)
    result = nc_onnx.quantize(model, None, config, data=samples)
    onnx.checker.check_model(result.model, full_check=True)
    assert model.ByteSize() / result.model.ByteSize() > 3
    assert min(sqnr(model, result.model, [feed(9, 1)])) > 22


def test_weights_are_followed_through_nested_loops_and_swapped_ones_stay_states():
    text = f"""(float[2,96] x) => (float[2,96] y) {{
        y, w1, p1, q1 = Loop(two, yes, x, w0, p0, q0) <body = outer (
            int64 i, bool go, float[2,96] h, {MATRIX} w, {MATRIX} p, {MATRIX} q
        ) => (bool go, float[2,96] out, {MATRIX} w, {MATRIX} p2, {MATRIX} q2) {{
            g, w3 = Loop(two, yes, h, w) <body = inner (
                int64 j, bool on, float[2,96] k, {MATRIX} v
            ) => (bool on, float[2,96] next, {MATRIX} v) {{ next = MatMul(k, v) }}>
            out = MatMul(g, p) p2 = Identity(q) q2 = Identity(p) }}> }}"""
    model, samples = written(text, w0=(96, 96), p0=(96, 96), q0=(96, 96), two=2, yes=True)
    normalised = load_model(model)
    normalize(normalised)
    assert [layer.source.name for layer in find_layers(normalised)] == ["w0"]
    got = Session(normalised).run(samples[0])[0]
    np.testing.assert_allclose(got, run(model, samples[0])[0], atol=1e-5)
