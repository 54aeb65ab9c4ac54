"""What plugins can register, and what becomes of their mistakes."""

from dataclasses import replace

import numpy as np
import pytest

import nc_onnx
from nc_onnx import registry, testing
from nc_onnx.ops.table import OPERATORS
from nc_onnx.plugin import (
    Need,
    Operator,
    Role,
    Stage,
    register_operator,
    register_stage,
    round_weight,
)
from tests.compat.scripts import constants, input_grid
from tests.models.builder import GraphBuilder, op_types, sqnr


@pytest.fixture(autouse=True)
def registrations_undone():
    tables = [OPERATORS, *registry._tables]
    before = [table.copy() for table in tables]
    yield
    for table, entries in zip(tables, before, strict=False):
        table.clear()
        table.update(entries)


def run(step, quantizer="rtn"):
    register_stage("mine", Stage.ROUND)(step)
    model, samples = testing.mlp()
    return nc_onnx.quantize(model, config={quantizer: {}, "mine": {}}, data=samples, verify=False)


MISTAKES = {
    "off the grid -8 to 7": lambda w, m: replace(w, levels=w.levels * 2, scale=w.scale / 2),
    "not finite": lambda w, m: replace(w, scale=w.scale * np.nan),
    "levels of shape": lambda w, m: replace(w, levels=w.levels[:, :-1]),
    "scale of shape": lambda w, m: replace(w, scale=w.scale[:, 0]),
    "fraction or NaN in levels": lambda w, m: replace(w, levels=w.levels / 2),
    "zero_point from 9": lambda w, m: replace(w, zero_point=w.zero_point + 9),
    "where the plan has": lambda w, m: round_weight(m, replace(w.spec, group_size=16)),
}


@pytest.mark.parametrize("through_the_plan", [False, True])
@pytest.mark.parametrize("fault", MISTAKES)
def test_a_bad_weight_names_the_plugin_and_the_layer(fault, through_the_plan):
    def step(context, config):
        layer = context.layers()[1]
        weight = MISTAKES[fault](context.plan.weight(layer), layer.matrix())
        (context.plan if through_the_plan else context).set_weight(layer, weight)

    with pytest.raises(nc_onnx.PluginError, match=f"'mine' set for 'second' .*{fault}"):
        run(step)


@pytest.mark.parametrize("quantizer", ["rtn", "dynamic_quant", "static_quant"])
@pytest.mark.parametrize("field", ["scale", "zero_point", "levels"])
def test_a_weight_in_float64_gives_the_same_model(field, quantizer):
    def step(context, config):
        for layer in context.layers():
            weight = context.plan.weight(layer)
            values = getattr(weight, field)
            context.set_weight(layer, replace(weight, **{field: values.astype(np.float64)}))

    model, samples = testing.mlp()
    plain = nc_onnx.quantize(model, config=quantizer, data=samples, verify=False)
    assert sqnr(plain.model, run(step, quantizer).model, samples)[0] > 30


def test_an_unknown_kind_of_statistic_is_refused():
    with pytest.raises(nc_onnx.ConfigError, match="Did you mean 'histogram'"):
        run(lambda context, config: context.statistics([Need("hidden", "histograms")]))


def test_an_observer_takes_settings():
    @nc_onnx.register_observer("share")
    def share(histogram, grid, of_range=1.0):
        return histogram.low * of_range, histogram.high * of_range

    def scale(method):
        stored = nc_onnx.StaticQuantConfig(calibrate_method=method).to_json_string()
        model, samples = testing.mlp()
        config = nc_onnx.BaseConfig.from_json_string(stored)
        return input_grid(nc_onnx.quantize(model, config=config, data=samples, verify=False).model)[
            0
        ]

    assert scale({"share": {"of_range": 0.5}}) == pytest.approx(scale("share") / 2)
    space = nc_onnx.StaticQuantConfig(calibrate_method=["mse", {"share": {"of_range": 0.5}}])
    assert len(space.expand()) == 2
    with pytest.raises(nc_onnx.ConfigError, match=r"'share' .*'k'\. Its settings: of_range"):
        scale({"share": {"k": 3}})


def bilinear():
    """An Einsum that is no matrix product. Its weight's middle axis has the channels."""
    g = GraphBuilder()
    weight = g.normal(16, 8, 16) * np.geomspace(1e-3, 1, 8, dtype="f")[:, None]
    hidden = g.linear("x", "h")
    g.op("Einsum", [hidden, g.const("w", weight), "x"], "y", equation="bi,ioj,bj->bo")
    return g.case([4, 16], {"y": [4, 8]})


@pytest.mark.parametrize(("target", "pairs"), [("cpu", 1), ("tensorrt", 2)])
def test_a_registered_operator_is_a_layer_with_its_own_channels(target, pairs):
    register_operator(Operator("Einsum", Role.WEIGHTED, weights=(1,), channel_axes=lambda *_: (1,)))
    model, samples = bilinear()
    result = nc_onnx.quantize(model, config="static_quant", data=samples, target=target)
    assert "int8" in result.report.layers[1].form
    assert constants(result.model)["w_scale"].size == 8
    assert op_types(result.model)["QuantizeLinear"] == pairs
    assert sqnr(model, result.model, samples, fused=target == "cpu")[0] > 30


def test_a_custom_operators_weight_is_stored_as_integers():
    g = GraphBuilder()
    g.op("Dense", ["x", g.const("w", g.matrix(16, 8))], "y", domain="com.acme")
    model, _ = g.case([4, 16], {"y": [4, 8]})
    by_column = {"weights": (1,), "channel_axes": lambda *_: (1,)}
    register_operator(Operator("Dense", Role.WEIGHTED, "com.acme", **by_column))
    result = nc_onnx.quantize(model, config="dynamic_quant", verify=False).model
    assert "w" not in constants(result)
    node = next(node for node in result.graph.node if node.op_type == "Dense")
    node.op_type, node.domain = "MatMul", ""
    model.graph.node[0].op_type, model.graph.node[0].domain = "MatMul", ""
    assert sqnr(model, result, g.samples([4, 16]))[0] > 40


def test_a_registered_mover_carries_integers_between_layers():
    g = GraphBuilder()
    g.conv(g.op("Compress", [g.conv("x", "a"), g.const("keep", [1, 0], bool)], "b", axis=3), "y")
    model, samples = g.case([1, 4, 4, 4], {"y": [1, 4, 4, 1]})
    register_operator(Operator("Compress", Role.MOVER))
    config = {"static_quant": {"quant_format": "qoperator"}}
    result = nc_onnx.quantize(model, config=config, data=samples).model
    assert op_types(result)["QuantizeLinear"] == 1 and sqnr(model, result, samples)[0] > 28


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (Operator("Conv", Role.WEIGHTED, "com.acme", weights=(1,)), "built-in"),
        (Operator("Dense", Role.WEIGHTED), "weights"),
        (Operator("Swish", Role.ARITHMETIC, static_form="QSwish"), "static_form"),
        ("Dense", "takes an Operator"),
    ],
)
def test_a_row_that_cannot_be_followed_is_refused(row, message):
    with pytest.raises(nc_onnx.ConfigError, match=message):
        register_operator(row)


@pytest.mark.parametrize("quantizer", ["static_quant", "dynamic_quant"])
def test_a_rounding_step_reads_the_quantized_models_tensors(quantizer):
    seen = {}

    def step(context, config):
        value = context.layers()[-1].input
        for quantized in (False, True):
            sweep = context.sweep("mine", quantized=quantized)
            seen[quantized] = np.array([found["features"][0] for found in sweep.advance([value])])
            sweep.finish()

    run(step, quantizer)
    assert 1e-4 < np.abs(seen[True] - seen[False]).max() < 0.2
