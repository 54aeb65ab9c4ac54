"""What plugins can register, and what becomes of their mistakes."""

from dataclasses import replace

import numpy as np
import pytest

import nc_onnx
from nc_onnx import registry, testing
from nc_onnx.plugin import Need, Stage, register_stage, round_weight


@pytest.fixture(autouse=True)
def registrations_undone():
    before = [table.copy() for table in registry._tables]
    yield
    for table, entries in zip(registry._tables, before, strict=False):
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


def test_an_unknown_kind_of_statistic_is_refused():
    with pytest.raises(nc_onnx.ConfigError, match="Did you mean 'histogram'"):
        run(lambda context, config: context.statistics([Need("hidden", "histograms")]))
