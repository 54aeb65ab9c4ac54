"""What a report says of where it was measured, and a target's own Runtime."""

import numpy as np
import onnx_ir as ir
import pytest

import nc_onnx
from nc_onnx.ops.conformance import provider_warnings
from nc_onnx.plugin import Kernel, Runtime, Target
from tests.models import awkward, networks
from tests.models.builder import op_types, run, sqnr, worst_sqnr_db
from tests.models.processors import without_vnni
from tests.targets.models import branches, feed_forward


@pytest.mark.parametrize("target", ["tensorrt", "npu", "web"])
def test_the_cpus_kernels_and_speed_are_not_another_targets(target):
    model, samples = branches()
    report = nc_onnx.quantize(model, None, "static_quant", data=samples, target=target).report
    assert report.emulated and report.speedup is None and worst_sqnr_db(report) > 25
    assert not any(layer.kernel or layer.reason for layer in report.layers)
    for text in (str(report), report.to_html()):
        assert f"speed and kernels on {target} were not measured" in text
    stored = nc_onnx.Report.from_dict(report.to_dict())
    assert (stored.runtime, stored.emulated, stored.min_runtime) == (report.runtime, True, "1.17")


def test_a_target_brings_its_own_runtime():
    class Negating(Runtime):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.name = "a mirror"

        def open(self, model):
            session = super().open(model)
            run = session.run
            session.run = lambda *arguments: [-output for output in run(*arguments)]
            return session

        def kernels(self, model):
            return {node.name: Kernel("Mirrored", True) for node in model.graph}

    model, samples = feed_forward()
    target = Target("mirror", "gets every sign wrong", runtime=Negating)
    report = nc_onnx.quantize(model, None, "static_quant", data=samples, target=target).report
    assert report.verdict == "inaccurate" and report.runtime == "a mirror"
    assert {layer.kernel for layer in report.layers} == {"Mirrored"}


@pytest.mark.parametrize("config", [None, "rtn"])
def test_the_web_gets_no_matmul_nbits(config):
    model, samples = networks.decoder()
    result = nc_onnx.quantize(model, None, config, data=samples, target="web").model
    assert "MatMulNBits" not in op_types(result) and sqnr(model, result, samples)[0] > 10


def test_the_web_warns_of_what_webgpu_and_coreml_leave():
    model, samples = feed_forward()
    result = nc_onnx.quantize(model, None, "dynamic_quant", data=samples, target="web")
    assert any("WebGPU and CoreML" in x and "MatMulInteger" in x for x in result.report.warnings)
    packed = {"rtn": {"weight_format": "matmul_nbits"}}
    result = nc_onnx.quantize(model, None, packed, data=samples, target="web")
    assert all("computes in float" in layer.reason for layer in result.report.layers)
    assert not provider_warnings(ir.from_proto(result.model), ["WebGpuExecutionProvider"])
    assert (
        "MatMulNBits"
        in provider_warnings(ir.from_proto(result.model), ["CoreMLExecutionProvider"])[0]
    )


def test_tuning_does_not_time_the_cpu_for_another_target():
    model, samples = feed_forward()
    result = nc_onnx.tune(model, None, "static_quant", data=samples, target="tensorrt")
    assert result.report.speedup is None and all(t.speedup is None for t in result.trials)
    with pytest.raises(nc_onnx.ConfigError, match="speed cannot be measured"):
        nc_onnx.tune(model, data=samples, target="tensorrt", objective="fastest")


def test_cpu_vnni_is_the_same_model_on_a_processor_without_vnni(monkeypatch):
    model, samples = awkward.saturating_products()
    here = nc_onnx.quantize(model, data=samples, target="cpu-vnni", verify=False).model
    without_vnni(monkeypatch)
    assert nc_onnx.quantize(model, data=samples, target="cpu-vnni", verify=False).model == here


@pytest.mark.parametrize("size", [16, 32])
def test_two_bits_are_reported_as_integer_only_where_they_are(size):
    pytest.importorskip("onnxruntime", "1.32")
    model, samples = feed_forward()
    fields = {"weight_bits": 2, "weight_group_size": size}
    plain, fast = (
        nc_onnx.quantize(model, None, {"rtn": {**fields, "accuracy_level": level}})
        for level in (1, 4)
    )
    is_same = np.array_equal(run(plain.model, samples[0])[0], run(fast.model, samples[0])[0])
    assert is_same or size == 32
    assert fast.report.integer_layers == (2 if size == 32 else 0)


def test_webgpu_takes_eight_bit_blocks():
    config = {"rtn": {"weight_bits": 8, "weight_format": "matmul_nbits"}}
    result = nc_onnx.quantize(feed_forward()[0], None, config, target="web")
    assert not any("WebGPU" in warning for warning in result.report.warnings)
    assert any("CoreML" in warning for warning in result.report.warnings)
