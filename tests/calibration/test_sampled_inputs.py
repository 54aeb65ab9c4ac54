"""The estimates of one fit share their passes over the model, and never read stale rows."""

import numpy as np
import onnx_ir as ir
import pytest

import nc_onnx
from nc_onnx.calibration.calibrator import Calibrator
from nc_onnx.calibration.sampled_inputs import InputStore, SampledInput
from nc_onnx.data import Samples
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.settings import Arguments, Settings
from nc_onnx.graph.normalize import normalize
from nc_onnx.ops.layers import find_layers
from tests.models import networks


@pytest.mark.parametrize("network", ["encoder", "decoder", "resnet", "mlp"])
def test_shared_rows_give_the_model_that_fresh_ones_give(network, monkeypatch):
    model, samples = getattr(networks, network)()
    shared = nc_onnx.quantize(model, data=samples, verify=False).model
    monkeypatch.setattr(InputStore, "has", lambda *args: False)
    assert nc_onnx.quantize(model, data=samples, verify=False).model == shared


def test_rows_are_taken_anew_after_a_rewrite_of_their_tensor():
    model, samples = networks.mlp()
    model = ir.from_proto(model)
    normalize(model)
    settings = Settings([], Arguments(), None)
    calibrator = Calibrator(model, samples, settings.options)
    context = Context(model, settings, Samples(samples), calibrator, {})
    first, second, *_ = context.layers()

    def rows():
        return dict(context.sampled_inputs("test", [second]))[second].rows[0]

    before = rows()
    context.set_constant(first.node, 1, first.from_matrix(0 * first.matrix()))
    calibrator.changed("silenced", [second.input.name])
    assert before.std(axis=1).any() and not np.ptp(rows(), axis=1).any()


def test_zero_points_and_estimates_take_one_pass(monkeypatch):
    passes = []
    fill = InputStore.fill
    monkeypatch.setattr(InputStore, "fill", lambda *args: passes.append(fill(*args)))
    model, samples = networks.encoder()
    config = {"dynamic_quant": {"row_scales": True}, "mixed_precision": {}}
    nc_onnx.quantize(model, None, config, data=samples, verify=False)
    assert len(passes) == 1


def test_rows_with_nan_do_not_spoil_the_others():
    layer = find_layers(ir.from_proto(networks.mlp()[0]))[0]
    rows = np.arange(3.0)[:, None] * np.ones(layer.columns)
    rows[1, 0] = np.nan
    sampled = SampledInput([], [])
    sampled.add(layer, [rows], seed=0)
    np.testing.assert_array_equal(sampled.rows, [rows[None, [0, 2]]])
    np.testing.assert_array_equal(sampled.extremes, [[0, 2]])
    assert sampled.positions == 3
