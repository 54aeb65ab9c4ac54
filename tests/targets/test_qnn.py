"""The target `qnn`, run on Qualcomm's simulator."""

import numpy as np
import onnxruntime as ort
import pytest

import nc_onnx
from nc_onnx.runtime.providers import require_provider
from tests.models import networks
from tests.models.builder import GraphBuilder, run, sqnr, value, worst_sqnr_db
from tests.models.pairs import Pairs
from tests.targets.models import branches, decibels, feed_forward, scales_around


def on_htp(model, feed):
    """It raises if any node would run on the CPU."""
    plugin = pytest.importorskip("onnxruntime_qnn")
    require_provider(plugin.EP_NAME)
    settings = ort.SessionOptions()
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options = {"backend_path": plugin.get_qnn_htp_path(), "soc_model": "60", "htp_arch": "73"}
    devices = [device for device in ort.get_ep_devices() if device.ep_name == plugin.EP_NAME]
    settings.add_provider_for_devices(devices, {**options, "offload_graph_io_quantization": "0"})
    return ort.InferenceSession(model.SerializeToString(), settings).run(None, feed)[0]


def quantized(case, config="static_quant", **options):
    options = {"verify": False, **options}
    return nc_onnx.quantize(case[0], None, config, data=case[1], target="qnn", **options)


def normalized():
    """Attention under a mask of float32's lowest value, and a LayerNormalization."""
    g = GraphBuilder()
    queries, keys = (g.linear("x", name, 64, 64) for name in "qk")
    scores = g.op("MatMul", [queries, g.op("Transpose", [keys], "kt", perm=[0, 2, 1])], "scores")
    hidden = g.op("Sub", [g.const("one", 1), "mask"], "hidden")
    mask = g.op("Mul", [hidden, g.const("lowest", np.finfo(np.float32).min)], "bias")
    scaled = g.op("Div", [scores, g.const("root", 8)], "scaled")
    shares = g.op("Softmax", [g.op("Add", [scaled, mask], "masked")], "shares")
    mixed = g.linear(g.op("MatMul", [shares, "x"], "mixed"), "out", 64, 64)
    terms = [mixed, g.const("gain", g.normal(64)), g.const("shift", g.normal(64))]
    g.linear(g.op("LayerNormalization", terms, "normal"), "y", 64, 64)
    model = g.model([value("x", [1, 8, 64]), value("mask", [1, 1, 8])], [value("y", [1, 8, 64])])
    padded = np.float32([[[1] * 6 + [0] * 2]])
    return model, [{**sample, "mask": padded} for sample in g.samples([1, 8, 64])]


def uneven_gelu():
    """A few loud channels, which smoothing would want a Mul for, after a GELU in parts."""
    g = GraphBuilder()
    loud = g.const("up_w", g.matrix(64, 64) * np.where(np.arange(64) % 16, 1, 20))
    up = g.op("MatMul", ["x", loud], "up")
    erf = g.op("Erf", [g.op("Div", [up, g.const("root", 2**0.5)], "scaled")], "erf")
    gated = g.op("Mul", [up, g.op("Add", [erf, g.const("one", 1)], "gate")], "gated")
    quiet = g.const("down_w", g.matrix(64, 64) / np.where(np.arange(64) % 16, 1, 20)[:, None])
    g.op("MatMul", [g.op("Mul", [gated, g.const("half", 0.5)], "gelu"), quiet], "y")
    return g.case([1, 32, 64], {"y": [1, 32, 64]})


@pytest.mark.parametrize(
    ("build", "floor"),
    [(uneven_gelu, 18), (branches, 34), (networks.mobilenet, 24), (normalized, 28)],
)
@pytest.mark.parametrize("config", [None, {"static_quant": {"activation_type": "uint16"}}])
def test_every_node_runs_on_the_htp(build, floor, config):
    model, samples = case = build()
    result = quantized(case, config).model
    assert decibels(run(model, samples[0])[0], on_htp(result, samples[0])) > floor


def test_the_report_has_the_simulators_numbers_and_no_speed(capfd):
    pytest.importorskip("onnxruntime_qnn")
    report = quantized(feed_forward(), verify=True).report
    assert "HTP simulator" in report.runtime and not report.emulated and report.speedup is None
    assert [(x.kernel, x.integer) for x in report.layers] == [("MatMul on the HTP", True)] * 2
    assert worst_sqnr_db(report) > 35 and not report.warnings and not capfd.readouterr().out


def test_a_node_left_to_the_cpu_is_named():
    pytest.importorskip("onnxruntime_qnn")
    g = GraphBuilder()
    g.linear(g.op("Erf", [g.linear("x", "h")], "odd"), "y")
    report = quantized(g.case([4, 16], {"y": [4, 16]}), verify=True).report
    assert any("leaves nodes to the CPU" in text and "Erf_odd" in text for text in report.warnings)


@pytest.mark.parametrize("raised", [{}, {"Gemm_y": "wide"}, {"Conv_last": "wide"}])
def test_pooling_shares_its_scale_and_a_node_has_one_type(raised):
    model, samples = case = branches()
    result = quantized(case, {"static_quant": {}, "mixed_precision": {"layers": raised}}).model
    for op_type in ("AveragePool", "GlobalAveragePool"):
        (before, after) = scales_around(result, op_type)
        assert before == pytest.approx(after)
    pairs = Pairs(result)
    wide = {n.output[0] for n in pairs.of("Conv") if pairs.behind(n, 0)[2].dtype == np.uint16}
    assert len(wide) == {"": 0, "Gemm_y": 1, "Conv_last": 3}["".join(raised)]
    assert decibels(run(model, samples[0])[0], on_htp(result, samples[0])) > 30


def test_the_ladder_raises_to_16_bits_and_not_to_floats():
    model, samples = case = branches()
    plain = sqnr(model, quantized(case).model, samples)[0]
    config = {"static_quant": {}, "mixed_precision": {"min_output_sqnr_db": 60}}
    result = quantized(case, config)
    assert np.dtype(np.uint16) in {zero.dtype for zero in Pairs(result.model).activations(2)}
    assert sqnr(model, result.model, samples)[0] > plain + 1


def dimensions(value):
    return [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]


def test_free_axes_take_the_size_that_all_samples_have():
    graph = quantized(branches(batch="n")).model.graph
    assert (dimensions(graph.input[0]), dimensions(graph.output[0])) == ([1, 3, 8, 8], [1, 64])


def test_axes_that_vary_stay_free_with_a_warning():
    model, samples = feed_forward(rows="tokens")
    result = quantized((model, [*samples[:7], {"x": samples[7]["x"][:, :9]}]), verify=True)
    assert dimensions(result.model.graph.input[0]) == [1, "tokens", 256]
    assert any("axes={'tokens'" in text for text in result.report.warnings)
    assert worst_sqnr_db(result.report) > 35


def test_windows_on_x86_has_no_simulator_and_emulates(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Windows")
    monkeypatch.setattr("platform.machine", lambda: "AMD64")
    model, samples = branches()
    report = nc_onnx.quantize(model, None, "static_quant", data=samples, target="qnn").report
    assert report.emulated and report.runtime.startswith("onnxruntime ")
    assert worst_sqnr_db(report) > 30 and "does not run" not in str(report)
