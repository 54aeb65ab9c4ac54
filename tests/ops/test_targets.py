"""Each target's rules hold in the output, whichever algorithm wrote it."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import HealthCheck, given, settings

import nc_onnx
from nc_onnx.ops.conformance import provider_warnings, violations
from nc_onnx.ops.targets import TARGETS
from nc_onnx.registry import algos_mapping, config_classes
from tests.models import awkward, networks
from tests.models.builder import GraphBuilder, sqnr, worst_sqnr_db
from tests.models.pairs import Pairs
from tests.models.processors import without_vnni
from tests.models.random_graphs import graphs


def quantized(case, config=None, target="cpu"):
    model, samples = case
    return nc_onnx.quantize(model, None, config, data=samples, target=target, verify=False).model


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("network", ["resnet", "mobilenet", "encoder"])
def test_the_default_recipe_works_on_every_target(network, target):
    model, samples = case = getattr(networks, network)()
    result = quantized(case, target=target)
    onnx.checker.check_model(result, full_check=True)
    assert min(sqnr(model, result, samples)) > 12
    assert TARGETS[target].contrib_ops or {node.domain for node in result.graph.node} == {""}


@settings(max_examples=10, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(graphs())
def test_accelerator_targets_on_random_graphs(case):
    for target in ("tensorrt", "npu"):
        assert min(sqnr(case[0], quantized(case, "static_quant", target), case[1])) > 10


@pytest.mark.parametrize(("target", "peak"), [("cpu", 64), ("onnx", 64), ("cpu-vnni", 127)])
def test_weight_range(target, peak):
    pairs = Pairs(quantized(networks.resnet(), "static_quant", target))
    assert {np.abs(pairs.behind(conv, 1)[0]).max() for conv in pairs.of("Conv")} == {peak}


def test_tensorrt_placement():
    pairs = Pairs(quantized(networks.resnet(), "static_quant", "tensorrt"))
    assert all(zero.dtype == np.int8 and not zero.any() for zero in pairs.parameters(2))
    assert all(len(pairs.readers(n)) == 1 for n in pairs.of("QuantizeLinear", "DequantizeLinear"))
    for layer in pairs.of("Conv", "Gemm"):
        assert pairs.is_paired(layer, 0) and pairs.is_paired(layer, 1)
        assert pairs.constants[layer.input[2]].dtype == np.float32
    addends = [{pairs.source(add, 0), pairs.source(add, 1)} for add in pairs.of("Add")]
    assert addends == [{"Conv", "DequantizeLinear"}] * 2
    assert {pairs.source(relu) for relu in pairs.of("Relu")} == {"Conv", "Add"}


def test_npu_placement():
    pairs = Pairs(quantized(networks.resnet(), "static_quant", "npu"))
    assert all(scale.shape == () and np.log2(scale) % 1 == 0 for scale in pairs.parameters(1))
    assert all(zero.dtype == np.int8 and zero == 0 for zero in pairs.parameters(2))
    for node in pairs.of("Conv", "Gemm", "Add", "GlobalAveragePool"):
        assert all(pairs.is_paired(node, index) for index in range(len(node.input)))
        assert [reader.op_type for reader in pairs.readers(node)] in (["Relu"], ["QuantizeLinear"])


@pytest.mark.parametrize("target", ["tensorrt", "npu"])
@pytest.mark.parametrize("other", ["gptq", "smooth_quant", "cle", "bias_correction"])
def test_refinements_keep_to_the_target(other, target):
    model, samples = case = networks.mlp()
    assert min(sqnr(model, quantized(case, {other: {}, "static_quant": {}}, target), samples)) > 18


@pytest.mark.parametrize(
    ("target", "config"),
    [
        ("tensorrt", {"static_quant": {"activation_type": "uint8"}}),
        ("tensorrt", {"static_quant": {"quant_format": "qoperator"}}),
        ("tensorrt", {"static_quant": {"quantize_bias": True}}),
        ("tensorrt", {"static_quant": {"local": {"Gemm_fc1": {"weight_symmetric": False}}}}),
        ("tensorrt", {"smooth_quant": {"activation_symmetric": False}}),
        ("tensorrt", {"dynamic_quant": {}}),
        ("tensorrt", {"rtn": {"weight_bits": 2}}),
        ("tensorrt", {"rtn": {"weight_format": "cast"}}),
        ("tensorrt", {"gptq": {"weight_sym": False}}),
        ("npu", {"static_quant": {"per_channel": True}}),
        ("npu", {"static_quant": {"activation_type": "uint16"}}),
        ("npu", {"awq": {}}),
        ("npu", {"rtn": {"per_channel": False}}),
        ("onnx", {"rtn": {"weight_format": "matmul_nbits"}}),
    ],
)
def test_contradictions_are_errors(target, config, tmp_path):
    model, samples = networks.mlp()
    with pytest.raises(nc_onnx.ConfigError, match="contradicts the target"):
        nc_onnx.quantize(model, tmp_path / "out.onnx", config, data=samples, target=target)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("target", "config", "problem"),
    [
        ("onnx", "rtn", "not a standard operator"),
        ("tensorrt", "dynamic_quant", "integer operator"),
        ("tensorrt", "static_quant", "activations of type uint8"),
        ("tensorrt", {"static_quant": {"activation_type": "int8"}}, "int32 bias"),
        ("tensorrt", {"static_quant": {"activation_type": "int8"}}, "feeds several nodes"),
        ("npu", "static_quant", "asymmetric zero point"),
        ("npu", "static_quant", "more than one scale"),
    ],
)
def test_a_plain_function_is_checked_too(target, config, problem, tmp_path):
    case = networks.resnet()
    foreign = quantized(case, config)
    assert any(problem in text for text in violations(ir.from_proto(foreign), TARGETS[target]))

    @nc_onnx.register_config(algo_name="foreign")
    @dataclass
    class ForeignConfig(nc_onnx.BaseConfig):
        pass

    nc_onnx.register_algo("foreign")(lambda model, quant_config: foreign)
    try:
        with pytest.raises(nc_onnx.ConfigError, match="result contradicts the target"):
            nc_onnx.quantize(case[0], tmp_path / "out.onnx", ForeignConfig(), target=target)
    finally:
        del algos_mapping["foreign"], config_classes["foreign"]
    assert not list(tmp_path.iterdir())


def test_custom_operators_of_the_float_model():
    g = GraphBuilder()
    g.op("QuickGelu", [g.linear("x", "h")], "y", domain="com.microsoft")
    model, samples = g.case([4, 16], {"y": [4, 16]})
    with pytest.raises(nc_onnx.ModelError, match="QuickGelu"):
        nc_onnx.quantize(model, None, "rtn", target="onnx")
    with pytest.warns(nc_onnx.NcOnnxWarning, match="own kernels for com.microsoft.QuickGelu"):
        nc_onnx.quantize(model, None, "static_quant", data=samples, target="tensorrt")


@pytest.mark.parametrize(
    ("config", "target", "provider", "expected"),
    [
        ("dynamic_quant", "cpu", "CUDA", "to the CPU"),
        ("static_quant", "cpu", "CUDA", "computes in float"),
        ("static_quant", "cpu", "Tensorrt", "target='tensorrt'"),
        ("static_quant", "tensorrt", "Tensorrt", None),
        ("rtn", "cpu", "CUDA", None),
        ("dynamic_quant", "cpu", "CPU", None),
    ],
)
def test_providers_that_cannot_run_the_format(config, target, provider, expected):
    model = ir.from_proto(quantized(networks.mlp(), config, target))
    found = provider_warnings(model, [f"{provider}ExecutionProvider", "CPUExecutionProvider"])
    assert [expected in text for text in found] == [True] if expected else not found


@pytest.mark.parametrize("target", ["tensorrt", "npu", "cpu-vnni"])
def test_a_model_for_other_hardware_is_not_judged_by_saturating_cpu_kernels(target, monkeypatch):
    without_vnni(monkeypatch)
    model, samples = awkward.saturating_products()
    report = nc_onnx.quantize(model, None, "static_quant", data=samples, target=target).report
    assert worst_sqnr_db(report) > 35
    assert report.layer_errors[0].own_sqnr_db > 35
    loss = report.checks[0].findings[0].figures["loss"].value
    goal = {"data": samples, "target": target, "tolerable_loss": 1.1 * loss}
    tuned = nc_onnx.tune(model, None, "static_quant", **goal)
    assert tuned.trials[0].met and worst_sqnr_db(tuned.report) > 35
