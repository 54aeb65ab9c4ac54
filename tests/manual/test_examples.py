"""The examples that need no download run, and do what they say."""

import importlib
import runpy
import sys
import tomllib

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx import testing
from nc_onnx.registry import ENTRY_POINT_GROUP, config_classes
from tests.models import networks
from tests.models.builder import sqnr
from tests.paths import ROOT

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize("script", ["quick_start.py", "low_level.py"])
def test_scripts_write_a_small_accurate_model(script, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [script, str(output := tmp_path / "out.onnx")])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    source = importlib.import_module("_network")
    assert output.stat().st_size < source.network().ByteSize() / 3
    assert sqnr(source.network(), onnx.load(output), source.samples(4))[0] > 25


@pytest.fixture
def plugin(monkeypatch):
    """Import what the plugin's entry point names, as discovery would."""
    project = tomllib.loads((EXAMPLES / "plugin/pyproject.toml").read_text())["project"]
    (module,) = project["entry-points"][ENTRY_POINT_GROUP].values()
    monkeypatch.syspath_prepend(EXAMPLES / "plugin")
    yield importlib.import_module(module)
    del sys.modules[module]
    for name in ("prune", "clip_search"):
        del nc_onnx.algos_mapping[name], config_classes[name]


def test_the_plain_plugin_honours_overrides(plugin):
    config = plugin.PruneConfig(fraction=0.5).set_local("Gemm_fc1", "fp32")
    model = nc_onnx.quantize(networks.mlp()[0], config=config, verify=False).model
    weights = [onnx.numpy_helper.to_array(t) for t in model.graph.initializer if len(t.dims) == 2]
    assert sorted(np.mean(weight == 0) for weight in weights) == pytest.approx(
        [0, 0.5, 0.5], abs=0.01
    )


def test_the_staged_plugin_improves_on_rtn(plugin):
    model, samples = networks.mlp()
    rtn = nc_onnx.RTNConfig(weight_bits=2)
    plain, clipped = (
        nc_onnx.quantize(model, config=config, data=samples, verify=False).model
        for config in (rtn, rtn + plugin.ClipSearchConfig())
    )
    assert sqnr(model, clipped, samples)[0] > sqnr(model, plain, samples)[0] + 1
    with pytest.raises(nc_onnx.ConfigError, match="refines another"):
        nc_onnx.quantize(model, config="clip_search", data=samples)


def test_the_propagating_plugin_beats_gptq_and_passes_the_check():
    runpy.run_path(str(EXAMPLES / "propagate.py"))
    try:
        model, samples = testing.mlp(72)
        plain, propagated = (
            nc_onnx.quantize(model, config=config, data=samples[:64], verify=False).model
            for config in ("gptq", "propagate")
        )
        assert sqnr(model, propagated, samples[64:])[0] > sqnr(model, plain, samples[64:])[0] + 0.2
        assert np.mean(list(testing.check_algorithm("propagate", targets=["cpu"]).values())) > 0.5
    finally:
        del nc_onnx.algos_mapping["propagate"], config_classes["propagate"]
