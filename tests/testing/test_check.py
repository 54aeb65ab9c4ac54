"""check_algorithm passes our algorithms, and catches the ways in which a plugin goes wrong."""

from dataclasses import replace

import numpy as np
import pytest

import nc_onnx
import nc_onnx_algorithms
from nc_onnx import testing
from nc_onnx.plugin import Mode, Stage, register_stage

BUILT_IN = sorted(
    name
    for name, config in nc_onnx.registered_configs().items()
    if config.__module__.split(".")[0] in ("nc_onnx", nc_onnx_algorithms.__name__)
)
QUICKER = {"adaround": {"iterations": 30}}
# The check has no decoder, so these have only their own tests.
FOR_DECODERS = ("kv_cache", "last_logits")


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name not in FOR_DECODERS])
def test_our_own_algorithms_pass(name):
    # A Conv computes in float beside some quantizers, and its product rounds the input too.
    tolerance = {"tolerance_db": 9} if name == "conv_as_matmul" else {}
    gains = testing.check_algorithm({name: QUICKER.get(name, {})}, **tolerance)
    if name == "gptq":
        assert np.mean([gain for label, gain in gains.items() if label.endswith("rtn")]) > 0.5
        assert {label.split(", ")[1] for label in gains} >= {"cpu", "onnx", "tensorrt", "npu"}


@pytest.fixture
def check():
    def run(step, stage=Stage.ROUND):
        register_stage("faulty", stage)(step)
        return testing.check_algorithm("faulty", targets=["cpu"])

    yield run
    del nc_onnx.algos_mapping["faulty"]


def planned(context):
    return [layer for layer in context.layers() if context.plan.weight_spec(layer)]


def test_a_crash_beside_one_quantizer_is_named(check):
    def step(context, config):
        assert all(context.form(layer).mode is not Mode.DYNAMIC for layer in planned(context))

    with pytest.raises(
        nc_onnx.PluginError, match="mlp, cpu, dynamic_quant: AssertionError"
    ) as info:
        check(step)
    assert "static_quant" not in str(info.value)


def test_harm_is_measured(check):
    def step(context, config):
        for layer in planned(context):
            weight = context.plan.weight(layer)
            context.set_weight(layer, replace(weight, scale=weight.scale * np.float32(1.1)))

    with pytest.raises(nc_onnx.PluginError, match="dB worse than without it"):
        check(step)


def test_chance_is_noticed(check):
    def step(context, config):
        layer = context.layers()[-1]
        values = layer.from_matrix(layer.matrix()) + np.random.default_rng().normal(0, 1e-5)
        context.set_constant(layer.node, layer.index, values)

    with pytest.raises(nc_onnx.PluginError, match="gives another model"):
        check(step, Stage.REWRITE)


def test_refusing_everything_is_no_pass(check):
    def step(context, config):
        raise nc_onnx.ConfigError("no")

    with pytest.raises(nc_onnx.PluginError, match="refused every combination"):
        check(step)
