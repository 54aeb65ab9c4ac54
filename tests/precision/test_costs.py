"""The time that a plan is predicted to take."""

from dataclasses import replace

import numpy as np
import pytest

import nc_onnx
from nc_onnx.config import as_config
from nc_onnx.fitting.settings import Arguments
from nc_onnx.fitting.stages import jobs_for
from nc_onnx.graph.loading import load_model
from nc_onnx.graph.normalize import normalize
from nc_onnx.ops.cost_tables import costs_of
from nc_onnx.ops.layers import find_layers
from nc_onnx.ops.targets import get_target
from nc_onnx.precision.costs import Work
from nc_onnx.precision.regions import regions_that_pay
from nc_onnx.precision.sizes import Sizes
from nc_onnx.quantizer.forms import named_form
from nc_onnx.quantizer.plan import Plan
from nc_onnx.run.application import Application
from tests.models import awkward, networks, traps
from tests.models.applications import build, weight
from tests.models.kernels import optimized_op_types
from tests.models.written import written


def fitted(case, config="static_quant", target="cpu"):
    config = as_config(config)
    app = Application.open(case[0], Arguments(target=target), configs=config, data=case[1][:1])
    return app.only_run("the test").fit(jobs_for(config))


def planned(case, config="static_quant", target="cpu"):
    context = fitted(case, config, target).context
    return Work(context.model, context.target, case[1][0]), context.plan


def speed(work, plan):
    return work.total(Plan(plan.target)) / work.total(plan)


def chain(middle="b = Relu(a)", size="1,64,28,28", **constants):
    body = f"[first] a = Conv<pads = [1,1,1,1]>(x, v) {middle} [last] y = Conv(b, w)"
    text = f"(float[{size}] x) => (float[n,c,h,k] y) {{{body}}}"
    return written(text, v=(64, 64, 3, 3), w=(32, 64, 1, 1), **constants)


def test_multiply_adds_and_conversions_are_counted():
    work, plan = planned(chain())
    amounts, positions = work.amounts(plan), 28 * 28
    assert amounts["static_conv"] == positions * 64 * (64 * 9 + 32)
    assert (amounts["quantize"], amounts["dequantize"]) == (positions * 64, positions * 32)
    assert work.amounts(Plan(plan.target))["float_conv"] == amounts["static_conv"]


@pytest.mark.parametrize(
    "network", [networks.resnet, networks.mobilenet, lambda: chain("b = Tanh(a)")]
)
def test_conversions_are_those_that_onnxruntime_runs(network):
    made = fitted(network())
    kernels = optimized_op_types(made.build().model)
    context = made.context
    for kind, op_type in [("quantize", "QuantizeLinear"), ("dequantize", "DequantizeLinear")]:
        costs = dict.fromkeys(costs_of(context.target), 0) | {kind: 1}
        work = Work(context.model, replace(context.target, costs=costs))
        assert sum(map(bool, work.by_node(context.plan).values())) == kernels[op_type]


def test_sizes_come_from_the_sample_or_else_from_a_guess():
    model, samples = chain(size="n,64,rows,columns")
    context = fitted((model, samples)).context
    for sample, positions in [(samples[0], 4 * 4 * 4), (None, 224 * 224)]:
        amounts = Work(context.model, context.target, sample).amounts(context.plan)
        assert amounts["static_conv_result"] == positions * (64 + 32)


def test_a_size_that_depends_on_values_is_measured():
    body = "kept = Compress<axis = 0>(x, keep) y = MatMul(kept, w)"
    feed = {"keep": lambda index: np.arange(10) < 3}
    case = written(
        f"(float[10,16] x, bool[10] keep) => (float[n,8] y) {{{body}}}", feed=feed, w=(16, 8)
    )
    work, plan = planned(case, "dynamic_quant")
    assert work.amounts(plan)["static_product"] == 3 * 16 * 8


@pytest.mark.parametrize("config", ["static_quant", "dynamic_quant", "rtn"])
@pytest.mark.parametrize("network", [awkward.if_branches, traps.loop_body, networks.mlp])
def test_any_graph_has_a_price_with_and_without_a_sample(network, config):
    work, plan = planned(network(), config)
    assert work.total(plan) > 0 and Work(work.model, plan.target).total(plan) > 0


def test_integers_gain_more_with_vnni():
    plain, vnni = (speed(*planned(chain(), target=name)) for name in ("cpu", "cpu-vnni"))
    assert 1.4 < plain < 2 < vnni < 4


@pytest.mark.parametrize(("rows", "pays"), [(1, True), (256, False)])
def test_blockwise_products_pay_only_where_reading_weights_takes_the_time(rows, pays):
    text = f"(float[{rows},512] x) => (float[{rows},512] y) {{ y = MatMul(x, w) }}"
    assert (speed(*planned(written(text, w=(512, 512)), {"rtn": {"weight_bits": 8}})) > 1) == pays


@pytest.mark.parametrize("network", [networks.resnet, networks.mobilenet, networks.mlp])
def test_the_price_of_one_layer_is_the_change_in_the_total(network):
    work, static = planned(network())
    for layer in find_layers(work.model):
        form = named_form(layer, "float_compute", static.target)
        raised = replace(static, nodes={**static.nodes, layer.name: form})
        change = pytest.approx(work.total(raised) - work.total(static), rel=0.02)
        assert work.of_layer(layer, form, static) == change
        assert -work.of_layer(layer, static.nodes[layer.name], raised) == change


@pytest.mark.parametrize(("activation", "paying"), [("Relu", {"thin"}), ("Tanh", set())])
def test_an_operator_that_needs_floats_costs_only_its_own_region(activation, paying):
    middle = f"c = {activation}(a) [thin] d = Conv<group = 64>(c, u) e = {activation}(d) "
    case = chain(middle + "[wide] b = Conv(e, v)", u=(64, 1, 1, 1))
    assert regions_that_pay(*planned(case)) == {"first", "wide", "last", *paying}


@pytest.mark.parametrize("target", ["npu", "tensorrt"])
def test_every_region_pays_on_an_accelerator(target):
    work, plan = planned(networks.mobilenet(), target=target)
    assert regions_that_pay(work, plan) == {layer.name for layer in find_layers(work.model)}


def test_a_target_may_set_its_own_costs():
    slow = replace(get_target("cpu"), costs={"static_conv": 3.0})
    assert regions_that_pay(*planned(chain(), target=slow)) == set()


@pytest.mark.parametrize(
    ("costs", "message"),
    [({"static_cnov": 3}, "static_conv"), ({"quantize": -1}, "-1"), ({"layout": "2"}, "'2'")],
)
def test_costs_that_could_not_count_are_refused(costs, message):
    with pytest.raises(nc_onnx.ConfigError, match=message):
        nc_onnx.quantize(chain()[0], None, "rtn", target=replace(get_target("cpu"), costs=costs))


def test_a_table_of_positions_counts_only_as_far_as_the_text_goes():
    text = """g (float[b, n, 64] x) => (float[b, n, 32] y) {
        n = Shape<start = 1, end = 2>(x) used = Slice(POSITIONS, ZERO, n)
        h = Add(x, used) y = MatMul(h, W) }"""
    model = build(text, POSITIONS=weight(0, 512), ZERO=np.int64([0]), W=weight(1, 64, 32))
    normalize(model := load_model(model))
    sizes = Sizes(model, {"x": np.zeros((1, 14, 64), np.float32)}, None, may_run=False)
    assert sizes.multiply_adds(model) == 14 * 64 * 32
