"""Normalisations, angles and spectrograms stay in float32, and so does what float16 cannot hold."""

import numpy as np
import pytest

import nc_onnx
from nc_onnx.graph.loading import load_model
from nc_onnx.graph.normalize import normalize
from nc_onnx.graph.saving import to_proto
from nc_onnx.graph.true_half import with_true_half
from nc_onnx.ops.fragile import fragile_nodes
from nc_onnx.runtime.emulation import Runtime
from nc_onnx.runtime.session import RuntimeOptions
from tests.models import networks
from tests.models.builder import sqnr, worst_sqnr_db
from tests.models.written import written

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")
RNG = np.random.default_rng(0)
TOKENS = "(float[1,16,64] x) => (float[1,16,64] y)"
MEAN = "ReduceMean <axes=[-1]>"
NORMS = {
    "layer": f"""m = {MEAN} (a) d = Sub(a, m) p = Pow(d, two) v = {MEAN} (p) e = Add(v, eps)
        s = Sqrt(e) n = Div(d, s)""",
    "rms": f"""p = Mul(a, a) v = {MEAN} (p) e = Add(v, eps) s = Sqrt(e) r = Reciprocal(s)
        n = Mul(a, r)""",
    "moments": f"""m = {MEAN} (a) p = Mul(a, a) q = {MEAN} (p) mm = Mul(m, m) v = Sub(q, mm)
        e = Add(v, eps) s = Sqrt(e) r = Div(two, s) d = Sub(a, m) n = Mul(d, r)""",
    "length": "s = ReduceL2 <axes=[-1]> (a) e = Max(s, eps) n = Div(a, e)",
}


def fragile(model):
    graph = load_model(model)
    normalize(graph)
    return {node.outputs[0].name for node in fragile_nodes(graph)}


def uneven(index):
    return (RNG.standard_normal((1, 16, 64)) * np.exp(RNG.normal(0, 0.7, (16, 1)))).astype("f")


@pytest.mark.parametrize("name", NORMS)
def test_a_written_out_normalisation_on_an_npu(name):
    text = f"{TOKENS} {{ a = MatMul(x, w) {NORMS[name]} h = Mul(n, gain) y = MatMul(h, u) }}"
    values = {"w": (64, 64), "u": (64, 64), "gain": np.linspace(0.8, 1.2, 64, dtype="f")}
    model, samples = written(text, feed={"x": uneven}, two=2.0, eps=1e-5, **values)
    inside = {node.output[0] for node in model.graph.node} - {"a", "h", "y"}
    assert inside - {"d"} <= fragile(model) <= inside
    result = nc_onnx.quantize(model, data=samples, target="npu")
    assert sqnr(model, result.model, samples)[0] > 20


def test_a_timestep_embedding_on_an_npu():
    model, samples = written(
        """(float[1,1] t) => (float[1,32] y) { angle = Mul(t, frequency) s = Sin(angle)
            c = Cos(angle) k = Concat <axis=1> (s, c) y = MatMul(k, w) }""",
        feed={"t": lambda index: np.float32([[index * 131 + 7]])},
        frequency=(1e-4 ** (np.arange(32)[None] / 32)).astype("f"),
        w=(64, 32),
    )
    result = nc_onnx.quantize(model, data=samples, target="npu")
    assert sqnr(model, result.model, samples)[0] > 25


def test_fourier_features_stay_exact_and_hidden_sine_layers_are_quantized():
    model, samples = written(
        """(float[8,4] x) => (float[8,64] y) { angle = MatMul(x, basis) s = Sin(angle)
            h = MatMul(s, w) z = Sin(h) y = MatMul(z, v) }""",
        basis=RNG.normal(0, 60, (4, 64)).astype("f"),
        w=(64, 64),
        v=(64, 64),
    )
    assert fragile(model) == {"angle", "s", "z"}
    assert sqnr(model, nc_onnx.quantize(model).model, samples)[0] > 28


def voice(index):
    phase = 2 * np.pi * (100 + 20 * index) / 16000 * np.arange(1024)
    tones = sum(np.sin(phase * harmonic) / harmonic**2 for harmonic in range(1, 12))
    return (0.3 * tones + 1e-3 * RNG.standard_normal(1024)).astype("f")[None, None]


ANGLES = 2 * np.pi * np.arange(65)[:, None, None] * np.arange(128) / 128
POWER = """r = Conv <strides=[64]> (x, real) i = Conv <strides=[64]> (x, imaginary)
    r2 = Mul(r, r) i2 = Pow(i, two) power = Add(r2, i2) t = Transpose <perm=[0,2,1]> (power)"""
FRONT_ENDS = {
    "log mel": f"{POWER} m = MatMul(t, bank) e = Add(m, floor) l = Log(e)",
    "magnitudes": f"{POWER} l = Sqrt(t)",
    "operator": """s = Transpose <perm=[0,2,1]> (x) z = STFT(s, hop, window)
        t = ReduceSumSquare <axes=[-1], keepdims=0> (z) m = MatMul(t, bank) e = Max(m, floor)
        l = Log(e)""",
}


@pytest.mark.parametrize(("target", "config"), [("cpu", None), ("cpu", "rtn"), ("npu", None)])
@pytest.mark.parametrize("name", FRONT_ENDS)
def test_a_spectrogram_front_end_stays_float(name, target, config):
    window = np.hanning(128)
    model, samples = written(
        f"(float[1,1,1024] x) => (float[1,15,32] y) {{ {FRONT_ENDS[name]} y = MatMul(l, w) }}",
        feed={"x": voice},
        real=(np.cos(ANGLES) * window).astype("f"),
        imaginary=(np.sin(ANGLES) * window).astype("f"),
        bank=np.maximum(1 - np.abs(np.arange(65)[:, None] - np.arange(65)) / 2, 0).astype("f"),
        window=window.astype("f"),
        hop=np.array(64),
        two=2.0,
        floor=1e-6,
        w=(65, 32),
    )
    data = samples if target == "npu" else None
    result = nc_onnx.quantize(model, None, config, data=data, target=target)
    *front, last = result.report.layers
    assert all(layer.form == "fp32" and "spectrogram" in layer.reason for layer in front)
    assert last.form != "fp32"
    assert sqnr(model, result.model, samples)[0] > (15 if config else 22)


@pytest.mark.parametrize("build", [networks.resnet, networks.mobilenet, networks.mlp])
def test_ordinary_networks_have_nothing_fragile(build):
    assert not fragile(build()[0])


def overflowing(scale):
    """`big` leaves float16's range, and the layer after it brings the values back."""
    return written(
        f"""{TOKENS} {{ ["before"] a = MatMul(x, w) ["grows"] big = Mul(a, factor)
            ["shrinks"] b = Mul(big, inverse) ["after"] y = MatMul(b, v) }}""",
        feed={"x": lambda index: RNG.normal(0, 10, (1, 16, 64)).astype("f")},
        w=(64, 64),
        v=(64, 64),
        factor=scale,
        inverse=1 / scale,
    )


def in_true_half(model):
    return to_proto(with_true_half(load_model(model)))


@pytest.mark.parametrize("scale", [1e4, 1e-8])
def test_half_precision_keeps_the_nodes_at_risk_in_float32(scale):
    model, samples = overflowing(scale)
    result = nc_onnx.quantize(model, None, "half_precision", data=samples)
    assert [layer.form for layer in result.report.layers] == ["fp16", "fp16"]
    assert sqnr(model, in_true_half(result.model), samples)[0] > 55
    assert 55 < worst_sqnr_db(result.report) < sqnr(model, result.model, samples)[0]


def test_the_judges_runtime_shows_an_overflow_that_this_processor_would_hide():
    model, samples = overflowing(1e4)
    unchecked = load_model(nc_onnx.quantize(model, None, "half_precision").model)
    assert not np.isfinite(Runtime(RuntimeOptions()).open(unchecked).run(samples[0])[0]).all()
    assert nc_onnx.compare(model, unchecked, data=samples).verdict == "inaccurate"
