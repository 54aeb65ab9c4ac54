"""Rewrite rules, and the user's names for the layers that they merge, replace or split."""

import logging
from collections import defaultdict

import numpy as np
import pytest

import nc_onnx
from nc_onnx import ConfigError, registry
from nc_onnx.graph.loading import copy_model, load_model
from nc_onnx.graph.saving import to_proto
from nc_onnx.plugin import (
    GraphEditor,
    Match,
    RewriteRule,
    Stage,
    apply_rules,
    array_of,
    is_op,
    name_of,
    originals_of,
    register_stage,
)
from tests.models.builder import op_types, run, sqnr
from tests.models.written import written

NAMES = ["query", "key", "head"]


def network():
    text = """(float[8,64] x) => (float[8,16] y) {
        [query] q = MatMul(x, wq)
        [key] k = MatMul(x, wk)
        [gate] g = Mul(q, k)
        [head] y = Gemm(g, wh) }"""
    return written(text, wq=(64, 32), wk=(64, 32), wh=(32, 16))


class MergeProducts(RewriteRule):
    """One MatMul and a Split, for all the MatMuls of one input."""

    name = "merge_products"

    def find(self, context, nodes):
        readers = defaultdict(list)
        for layer in context.layers():
            if is_op(layer.node, "MatMul"):
                readers[layer.input].append(layer.node)
        return [Match(replaced=found) for found in readers.values() if len(found) > 1]

    def replace(self, context, editor, match):
        weights = [array_of(node.inputs[1]) for node in match.replaced]
        inputs = [name_of(match.replaced[0].inputs[0]), editor.constant("w", np.hstack(weights))]
        merged = editor.add("MatMul", inputs, "merged", name="merged_product")
        widths = editor.constant("widths", [weight.shape[1] for weight in weights])
        outputs = [name_of(node.outputs[0]) for node in match.replaced]
        editor.write("Split", [merged, widths], outputs, axis=-1)


class GemmAsMatMul(RewriteRule):
    name = "gemm_as_matmul"

    def find(self, context, nodes):
        return [Match(replaced=[node]) for node in nodes if is_op(node, "Gemm")]

    def replace(self, context, editor, match):
        (node,) = match.replaced
        inputs = [name_of(value) for value in node.inputs]
        editor.write("MatMul", inputs, [name_of(node.outputs[0])], name="new_name")


class HalveProducts(RewriteRule):
    """Two MatMuls and a Concat for each MatMul."""

    name = "halve_products"

    def find(self, context, nodes):
        return [Match(replaced=[node]) for node in nodes if is_op(node, "MatMul")]

    def replace(self, context, editor, match):
        (node,) = match.replaced
        halves = [
            editor.add("MatMul", [name_of(node.inputs[0]), editor.constant("w", half)], "half")
            for half in np.hsplit(array_of(node.inputs[1]), 2)
        ]
        editor.write("Concat", halves, [name_of(node.outputs[0])], axis=-1)


@pytest.fixture
def quantize():
    """Quantize the network, with the given rules as an algorithm of the sum."""
    nc_onnx.load_plugins()
    before = [table.copy() for table in registry._tables]

    def with_rules(rules, config, **options):
        step = rules if callable(rules) else lambda c, own: apply_rules(c, own, rules)
        register_stage("rules", Stage.REWRITE)(step)
        model, samples = network()
        return nc_onnx.quantize(model, None, {"rules": {}, **config}, data=samples, **options)

    yield with_rules
    for table, entries in zip(registry._tables, before, strict=False):
        table.clear()
        table.update(entries)


def forms(result):
    return {layer.name: layer.form for layer in result.report.layers}


def merge_regardless(context, config):
    """A step that merges without asking the selectors."""
    rule = MergeProducts()
    with context.editing() as editor:
        for match in rule.find(context, ()):
            editor.in_place_of(*match.replaced)
            rule.replace(context, editor, match)


RULES = {
    "merged": [MergeProducts()],
    "renamed": [GemmAsMatMul()],
    "split": [HalveProducts()],
    "all in turn": [MergeProducts(), GemmAsMatMul(), HalveProducts()],
}


@pytest.mark.parametrize("rules", RULES.values(), ids=RULES)
@pytest.mark.parametrize("quantizer", ["dynamic_quant", "static_quant", "gptq"])
def test_the_report_lists_the_users_layers(quantize, rules, quantizer):
    model, samples = network()
    plain = quantize([], {quantizer: {}})
    result = quantize(rules, {quantizer: {}})
    assert min(sqnr(model, result.model, samples)) > min(sqnr(model, plain.model, samples)) - 3
    described = [
        [(x.name, x.op_type, x.weights, x.form, x.integer) for x in each.report.layers]
        for each in (result, plain)
    ]
    assert described[0] == described[1]
    assert list(result.report.rewrites) == [rule.name for rule in rules]
    assert not plain.report.rewrites


@pytest.mark.parametrize(("rules", "names"), [("merged", ["query", "head"]), ("renamed", NAMES)])
def test_layer_errors_and_rankings_use_the_users_names(quantize, rules, names):
    model, samples = network()
    result = quantize(RULES[rules], {"dynamic_quant": {}})
    assert [entry.name for entry in result.report.layer_errors] == names
    assert all(25 < entry.own_sqnr_db < 60 for entry in result.report.layer_errors)
    ranking = nc_onnx.rank_layers(model, result.report.recipe, data=samples)
    assert sorted(layer.name for layer in ranking) == sorted(names)


@pytest.mark.parametrize("rules", ["merged", "split", "all in turn"])
@pytest.mark.parametrize(
    "fields",
    [
        {"nodes_to_quantize": ["query", "key"]},
        {"nodes_to_quantize": ["op_type:MatMul"]},
        {"op_types_to_quantize": ["MatMul"]},
        {"white_list": ["query|key"]},
        {"nodes_to_exclude": ["head"]},
    ],
)
def test_selectors_go_by_the_users_names_and_types(quantize, rules, fields):
    result = quantize(RULES[rules], {"dynamic_quant": fields})
    assert forms(result) == {"query": "dynamic int8", "key": "dynamic int8", "head": "fp32"}
    (head,) = (node for node in result.model.graph.node if node.name == "head")
    assert head.op_type in ("Gemm", "MatMul")


@pytest.mark.parametrize("rules", RULES.values(), ids=RULES)
def test_an_override_follows_its_layers(quantize, rules):
    local = {"query|key": {"weight_bits": 8}, "op_type:Gemm": {"weight_group_size": 16}}
    config = {"rtn": {"global": {}, "local": local}}
    assert forms(quantize(rules, config)) == forms(quantize([], config))
    assert len(set(forms(quantize(rules, config)).values())) == 2


DISAGREEING = {
    "excluded": {"rtn": {"nodes_to_exclude": ["key"]}},
    "not selected": {"rtn": {"nodes_to_quantize": ["query", "head"]}},
    "overridden": {"rtn": {"global": {}, "local": {"key": {"weight_bits": 8}}}},
}


@pytest.mark.parametrize("config", DISAGREEING.values(), ids=DISAGREEING)
def test_a_rule_does_not_merge_layers_that_a_config_treats_differently(quantize, config):
    result = quantize(RULES["merged"], config)
    assert result.model == quantize([], config).model
    assert not result.report.rewrites


def test_if_a_step_merges_regardless_an_exclusion_wins(quantize):
    result = quantize(merge_regardless, DISAGREEING["excluded"])
    assert op_types(result.model)["Split"] == 1
    assert [name for name, form in forms(result).items() if form == "fp32"] == ["query", "key"]


@pytest.mark.parametrize("case", ["not selected", "overridden"])
def test_if_a_step_merges_regardless_other_differences_are_refused(quantize, case):
    with pytest.raises(ConfigError, match=r"merged 'query' and 'key'.*rtn treats"):
        quantize(merge_regardless, DISAGREEING[case])


@pytest.mark.parametrize(
    ("rules", "layers", "raised"),
    [
        ("merged", {"key": "fp32"}, ["query", "key"]),
        ("merged", {"query": "fp32", "key": "blockwise"}, ["query", "key"]),
        ("merged", {"query": "float_compute", "key": "fp32"}, ["query", "key"]),
        ("renamed", {"head": "fp32"}, ["head"]),
        ("split", {"key": "fp32"}, ["key"]),
    ],
)
def test_raising_a_layer_raises_every_node_that_stands_for_it(quantize, rules, layers, raised):
    result = quantize(RULES[rules], {"dynamic_quant": {}, "mixed_precision": {"layers": layers}})
    assert result.report.raised_layers == raised
    assert [name for name, form in forms(result).items() if form == "fp32"] == raised
    assert op_types(result.model)["MatMul"] == (2 if rules == "split" else 1)


def test_a_search_reports_the_users_names_and_its_recipe_repeats(quantize):
    config = {"dynamic_quant": {}, "mixed_precision": {"min_layer_sqnr_db": 90, "max_share": 1}}
    result = quantize(RULES["all in turn"], config)
    assert result.report.raised_layers == NAMES
    assert quantize(RULES["all in turn"], result.report.recipe).model == result.model


def test_a_failed_check_leaves_the_graph_and_logs_its_reason(quantize, caplog):
    class Refusing(MergeProducts):
        def check(self, context, match):
            return "it would be slower"

    with caplog.at_level(logging.DEBUG, "nc_onnx"):
        result = quantize([Refusing()], {"rtn": {}})
    assert result.model == quantize([], {"rtn": {}}).model
    assert "merge_products skips ['query', 'key']: it would be slower." in caplog.text


def test_of_overlapping_matches_the_first_is_replaced(quantize):
    class Twice(MergeProducts):
        def find(self, context, nodes):
            return 2 * super().find(context, nodes)

    result = quantize([Twice()], {"rtn": {}})
    assert result.model == quantize(RULES["merged"], {"rtn": {}}).model


def test_provenance_survives_copies_and_is_not_saved():
    proto, samples = network()
    saved = []
    for is_recorded in (False, True):
        editor = GraphEditor(load_model(proto))
        head = editor.nodes["head"]
        (editor.in_place_of if is_recorded else editor.beside)(head)
        GemmAsMatMul().replace(None, editor, Match(replaced=[head]))
        editor.commit()
        copied = copy_model(editor.model)
        saved.append(to_proto(copied))
    assert originals_of(copied.graph[-1]) == (("head", "Gemm", 0),)
    assert saved[0] == saved[1]
    np.testing.assert_allclose(run(saved[1], samples[0])[0], run(proto, samples[0])[0], atol=1e-5)


def test_records_of_an_earlier_edit_do_not_reach_a_new_run():
    editor = GraphEditor(load_model(network()[0]))
    head = editor.nodes["head"]
    editor.in_place_of(head)
    GemmAsMatMul().replace(None, editor, Match(replaced=[head]))
    editor.commit()
    config = {"rtn": {"nodes_to_exclude": ["new_name"]}}
    result = nc_onnx.quantize(editor.model, None, config, verify=False)
    assert forms(result)["new_name"] == "fp32"
