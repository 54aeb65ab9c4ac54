"""The target `openvino`, run on OpenVINO."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest

import nc_onnx
from tests.models import networks
from tests.models.builder import GraphBuilder, run, worst_sqnr_db
from tests.models.pairs import Pairs
from tests.paths import ROOT
from tests.targets.models import branches, decibels, feed_forward


def compiled(model, **settings):
    core = pytest.importorskip("openvino").Core()
    read = core.read_model(model.SerializeToString(), b"")
    return core.compile_model(read, "CPU", {"INFERENCE_PRECISION_HINT": "f32", **settings})


def precisions(model, *kinds):
    layers = (op.get_rt_info() for op in compiled(model).get_runtime_model().get_ops())
    kept = [facts for facts in layers if facts["layerType"].astype(str) in kinds]
    return [facts["runtimePrecision"].astype(str) for facts in kept]


@pytest.mark.parametrize("build", [feed_forward, branches, networks.resnet])
def test_the_default_runs_on_integers_and_the_report_is_openvinos(build):
    pytest.importorskip("openvino")
    model, samples = build()
    # At the default tolerance, a noisy first layer may stay in float.
    result = nc_onnx.quantize(model, data=samples, target="openvino", tolerance=0.1)
    found, report = precisions(result.model, "Convolution", "FullyConnected"), result.report
    assert found and set(found) <= {"u8", "i8"}
    assert decibels(run(model, samples[0])[0], compiled(result.model)(samples[0])[0]) > 28
    assert report.runtime.startswith("OpenVINO") and not report.emulated and report.speedup
    assert report.integer_layers == len(found)
    assert {layer.kernel for layer in report.layers} <= {"Convolution", "FullyConnected", ""}


def test_pairs_stand_only_where_openvino_uses_them():
    model, samples = branches("SiLU")
    result = nc_onnx.quantize(model, None, "static_quant", data=samples, target="openvino").model
    pairs = Pairs(result)
    sources = sorted(pairs.source(node) for node in pairs.of("QuantizeLinear"))
    assert sources == ["", "AveragePool", "GlobalAveragePool", "Mul", "Mul", "Mul", "Sigmoid"]
    joined = {pairs.behind(pairs.of("Concat")[0], index)[1].item() for index in (0, 1)}
    assert len(joined) == 1
    assert set(precisions(result, "Concatenation", "Convolution")) == {"u8"}


def test_a_raised_layer_is_reported_as_openvinos_float_kernel():
    pytest.importorskip("openvino")
    model, samples = branches()
    config = {"static_quant": {}, "mixed_precision": {"layers": {"Conv_last": "float_compute"}}}
    report = nc_onnx.quantize(model, None, config, data=samples, target="openvino").report
    layers = {layer.name: (layer.kernel, layer.integer) for layer in report.layers}
    assert layers["Conv_last"] == ("Convolution", False)
    assert layers["Conv_stem"] == ("Convolution", True)


def test_a_model_that_openvino_refuses_is_not_called_accurate():
    pytest.importorskip("openvino")
    g = GraphBuilder()
    g.op("Add", [g.linear("x", "h"), g.op("Det", [g.op("EyeLike", ["x"], "eye")], "one")], "y")
    model, samples = g.case([16, 16], {"y": [16, 16]})
    report = nc_onnx.quantize(model, None, "static_quant", data=samples, target="openvino").report
    assert report.verdict == "unverified" and report.emulated and worst_sqnr_db(report) > 30
    assert any("does not run on OpenVINO" in text and "Det" in text for text in report.warnings)


def test_without_openvino_the_same_model_is_emulated(monkeypatch):
    model, samples = feed_forward()
    installed = nc_onnx.quantize(model, data=samples, target="openvino").model
    monkeypatch.setitem(sys.modules, "openvino", None)
    result = nc_onnx.quantize(model, data=samples, target="openvino")
    assert result.model == installed
    assert result.report.emulated and result.report.speedup is None
    assert "not installed" in str(result.report) and np.isfinite(worst_sqnr_db(result.report))


def test_we_never_import_its_telemetry(tmp_path):
    pytest.importorskip("openvino")
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('imported')")
    script = "from nc_onnx.runtime.devices import openvino; openvino._import_openvino().Core()"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_tuning_times_its_trials_on_openvino(monkeypatch):
    openvino, compiled_for = pytest.importorskip("openvino"), []
    compile_model = openvino.Core.compile_model

    def counting(core, model, device, config):
        compiled_for.append(device)
        return compile_model(core, model, device, config)

    monkeypatch.setattr(openvino.Core, "compile_model", counting)
    model, samples = feed_forward()
    nc_onnx.quantize(model, None, "static_quant", data=samples, target="openvino")
    for_the_report = len(compiled_for)
    result = nc_onnx.tune(
        model, None, "static_quant", data=samples, target="openvino", max_trials=1
    )
    assert result.trials[0].speedup and len(compiled_for) == 2 * for_the_report + 2


WITHOUT_VNNI = """
import numpy as np, nc_onnx
from tests.models.builder import GraphBuilder, worst_sqnr_db
g = GraphBuilder()
g.op("MatMul", ["x", g.const("w", g.rng.uniform(-1, 1, (128, 128)))], "y")
model, samples = g.case([16, 128], {"y": [16, 128]})
report = nc_onnx.quantize(model, None, "static_quant", data=samples, target="openvino").report
print(report.emulated, worst_sqnr_db(report))
"""


def test_products_limit_pairs_and_do_not_saturate_without_vnni():
    pytest.importorskip("openvino")
    model, samples = feed_forward()
    pairs = Pairs(
        nc_onnx.quantize(model, None, "static_quant", data=samples, target="openvino").model
    )
    levels = pairs.behind(pairs.of("MatMul")[0], 1)[0].astype(int)
    assert np.abs(levels).max() > 64 and np.abs(levels[::2] + levels[1::2]).max() <= 128
    # OpenVINO chooses its float type apart from oneDNN, so both need the limit.
    environment = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2"}
    command = [sys.executable, "-c", WITHOUT_VNNI]
    emulated, sqnr_db = subprocess.check_output(command, env=environment, cwd=ROOT).split()
    assert emulated == b"False" and float(sqnr_db) > 36


def small_network(seed):
    """Two to four products on a few rows, with or without biases and activation functions."""
    g = GraphBuilder(seed)
    rows = int(g.rng.integers(1, 9))
    widths = g.rng.integers(8, 65, g.rng.integers(3, 6)).tolist()
    last = "x"
    for index, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        if g.rng.random() < 0.5:
            last = g.linear(last, f"h{index}", inputs, outputs)
        else:
            weight = g.const(f"w{index}", g.matrix(inputs, outputs).T)
            last = g.op("Gemm", [last, weight], f"h{index}", transB=1)
        if g.rng.random() < 0.3:
            last = g.op("Add", [last, g.const(f"b{index}", g.normal(outputs))], f"biased{index}")
        gate = str(g.rng.choice(["Relu", "Relu", "Identity", "Tanh", "Mish"]))
        last = g.op(gate, [last], f"gated{index}")
    return g.case([rows, widths[0]], {last: [rows, widths[-1]]}, opset=18), len(widths) - 1


@pytest.mark.parametrize("seed", range(8))
def test_small_products_are_not_fused_into_the_kernel_that_gives_noise(seed):
    (model, samples), layers = small_network(seed)
    config = {"static_quant": {"per_channel": seed % 2 == 0, "quantize_all": seed % 4 == 3}}
    result = nc_onnx.quantize(model, None, config, data=samples, target="openvino", verify=False)
    found = compiled(result.model, INFERENCE_NUM_THREADS=1)(samples[0])[0]
    assert decibels(run(model, samples[0])[0], found) > 20
    assert len(precisions(result.model, "FullyConnected")) == layers
    assert set(precisions(result.model, "FullyConnected")) <= {"u8", "i8"}
    # Only processors with VNNI fuse, so on others the form is all that shows the fix.
    pairs = Pairs(result.model)
    ends = [node for node in pairs.of("QuantizeLinear") if pairs.source(node) == "LeakyRelu"]
    assert len(ends) >= layers - 1


def test_a_result_is_verified_at_the_default_precision(monkeypatch):
    openvino = pytest.importorskip("openvino")
    compile_model = openvino.Core.compile_model
    settings = set()

    def noting(core, model, device, config):
        settings.update(config)
        return compile_model(core, model, device, config)

    monkeypatch.setattr(openvino.Core, "compile_model", noting)
    model, samples = feed_forward()
    report = nc_onnx.quantize(model, None, "static_quant", data=samples, target="openvino").report
    default = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    assert settings and "INFERENCE_PRECISION_HINT" not in settings
    assert report.runtime.endswith(default)


def test_safe_pairs_leaves_convolutions_within_the_range_that_cannot_saturate():
    model, samples = branches()
    config = {"static_quant": {"safe_pairs": True}}
    pairs = Pairs(nc_onnx.quantize(model, None, config, data=samples, target="openvino").model)
    assert all(
        np.abs(pairs.behind(conv, 1)[0].astype(int)).max() <= 64 for conv in pairs.of("Conv")
    )
    assert np.abs(pairs.behind(pairs.of("Gemm")[0], 1)[0].astype(int)).max() > 64
