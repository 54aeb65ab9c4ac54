"""The report names the rewrites that acted, and the operators that take the time."""

import json

import pytest

import nc_onnx
from nc_onnx.graph.loading import load_model
from nc_onnx.runtime.profiling import _by_operator, operator_times
from nc_onnx.runtime.session import RuntimeOptions
from tests.models import networks
from tests.models.kernels import optimized_op_types
from tests.models.written import written


def test_rewrites_and_operators_are_in_the_text_the_page_and_the_json(tmp_path):
    model, samples = networks.encoder()
    report = nc_onnx.quantize(model, data=samples).report
    places = f"gelu_tanh_form ({report.rewrites['gelu_tanh_form']} places)"
    first = report.operators[0]
    assert places in str(report) and f"{first.op_type} {first.share:.0%}" in str(report)
    page = report.to_html()
    assert places in page and all(f"<code>{x.op_type}</code>" in page for x in report.operators)
    report.save(tmp_path / "report.json")
    stored = json.loads((tmp_path / "report.json").read_text())
    assert stored["rewrites"] == report.rewrites
    assert stored["operators"][0].keys() == {"op_type", "nodes", "share"}
    assert nc_onnx.Report.load(tmp_path / "report.json").operators == report.operators


def test_the_operators_are_those_that_the_runtime_runs():
    model, samples = networks.resnet()
    result = nc_onnx.quantize(model, None, "static_quant", data=samples)
    operators = {each.op_type: each for each in result.report.operators}
    fused = optimized_op_types(load_model(result.model))
    assert operators["QLinearConv"].nodes == fused["QLinearConv"] > 1
    shares = [each.share for each in result.report.operators]
    assert shares == sorted(shares, reverse=True) and 0.5 < sum(shares) < 1.001


@pytest.mark.parametrize("options", [{"verify": False}, {"target": "npu"}, {"in_memory": True}])
def test_no_operators_are_claimed_where_they_cannot_be_measured(options):
    model, samples = networks.mlp()
    report = nc_onnx.quantize(model, None, "static_quant", data=samples, **options).report
    assert report.operators == [] and "Time in" not in str(report)


def test_the_nodes_of_a_branch_count_once():
    text = """(float[4] x, bool c) => (float[4] y) {
        y = If<then_branch = yes() => (float[4] a) { a = Exp(x) },
               else_branch = no() => (float[4] b) { b = Neg(x) }>(c) }"""
    model, samples = written(text)
    times = operator_times(load_model(model), RuntimeOptions(), samples[0], runs=2)
    assert {name: nodes for name, (nodes, _) in times.items()} == {"Exp": 1}


def test_each_node_counts_with_its_quickest_run_and_all_its_turns():
    def run(first, *turns):
        nodes = [("a", first), *(("b", turn) for turn in turns)]
        events = [
            {"name": f"{name}_kernel_time", "dur": duration, "args": {"op_name": "Conv"}}
            for name, duration in nodes
        ]
        return [*events, {"name": "model_run"}]

    assert _by_operator([*run(9000, 250, 250), *run(1000, 250, 4000)]) == {"Conv": (2, 1.5)}
