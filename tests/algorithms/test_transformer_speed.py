"""Attention as one operator, unread rows and packed tokens keep what a transformer computes."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import nc_onnx
from nc_onnx.cli import main
from nc_onnx.graph.loading import load_model
from nc_onnx.plugin import Target
from nc_onnx.run import offers
from nc_onnx_algorithms import StreamlineConfig
from tests.models import encoders
from tests.models.builder import GraphBuilder, op_types, run, run_all, sqnr, value
from tests.models.encoders import encoder, feed_with, right_padded, unusual_feeds
from tests.models.kernels import optimized_op_types

#: Nodes cost nothing here, so that every rewrite pays even for a tiny model.
EAGER = Target("eager", "", prefers={"reduce_range": True}, costs={"float_call": 0})
ROWS = nc_onnx.DynamicQuantConfig(row_scales=True)


def rewritten(model, data=None, target=EAGER, min_runtime=None, quantizer=None, **fields):
    config = StreamlineConfig(**fields)
    config = config if quantizer is None else quantizer + config
    options = {"target": target, "min_runtime": min_runtime, "verify": False}
    result = nc_onnx.quantize(model, None, config, data=data, **options)
    onnx.checker.check_model(result.model, full_check=False)
    return result


def assert_same(model, other, feeds, *, only_real=False, atol=2e-5):
    for feed, [want], [got] in zip(
        feeds, run_all(model, feeds), run_all(other, feeds), strict=True
    ):
        assert got.shape == want.shape
        places = feed["attention_mask"] > 0 if only_real else ...
        # A mask of -10,000 leaves the scores of a row that is all padding only three digits.
        is_empty = not feed["attention_mask"].any(axis=1).all()
        np.testing.assert_allclose(got[places], want[places], atol=atol * (200 if is_empty else 1))


@pytest.mark.parametrize("style", encoders.STYLES)
@pytest.mark.parametrize("head", ["first", "last", "mean"])
def test_a_pooled_model_gives_the_same_results_for_any_shape_and_mask(style, head):
    model = encoder(style, head)
    result = rewritten(model, right_padded(1))
    acted = result.report.rewrites
    assert "pack_tokens" in acted and ("skip_unread_rows" in acted) == (head != "mean")
    assert acted.get("fuse_attention") == (None if style == "rotary" else 2)
    assert_same(model, result.model, unusual_feeds())


@pytest.mark.parametrize("head", ["filled sum", "product"])
def test_other_masked_poolings_are_packed_without_any_samples(head):
    model = encoder("script", head)
    result = rewritten(model)
    assert "pack_tokens" in result.report.rewrites
    assert_same(model, result.model, unusual_feeds(1), atol=1e-4)


@pytest.mark.parametrize("style", ["script", "dynamo", "filled", "tensorflow"])
def test_an_older_runtime_gets_packed_tokens_without_the_operator(style):
    model = encoder(style)
    result = rewritten(model, right_padded(1), min_runtime="1.18")
    assert {"pack_tokens", "skip_unread_rows"} <= result.report.rewrites.keys()
    assert "Attention" not in op_types(result.model) and result.report.min_runtime <= "1.18"
    assert_same(model, result.model, unusual_feeds(2))


@pytest.mark.parametrize("length", [1, 2, 3])
def test_a_sample_of_very_few_tokens_does_not_fix_their_number(length):
    model = encoder()
    result = rewritten(model, [feed_with(np.ones((1, length)), np.random.default_rng(0))])
    assert {"fuse_attention", "pack_tokens", "skip_unread_rows"} <= result.report.rewrites.keys()
    assert_same(model, result.model, unusual_feeds())


def test_queries_that_see_nothing_keep_their_results_under_two_masks():
    model = encoder("stacked", "tokens")
    result = rewritten(model)
    assert result.report.rewrites["fuse_attention"] == 2
    assert_same(model, result.model, unusual_feeds())


@pytest.mark.parametrize(("batch", "is_fused"), [("batch", True), ("texts", False), (None, False)])
def test_a_memory_with_a_batch_of_its_own_can_still_be_broadcast(batch, is_fused):
    e = encoders.Encoder("script", 32, 0)
    query, key, values = (
        e("Transpose", e("Reshape", e.dense(name, 32, 32), [0, 0, 4, 8]), perm=order)
        for name, order in [("x", [0, 2, 1, 3]), ("memory", [0, 2, 3, 1]), ("memory", [0, 2, 1, 3])]
    )
    mixed = e("MatMul", e("Softmax", e("MatMul", query, key)), values)
    e.g.op("Reshape", [e("Transpose", mixed, perm=[0, 2, 1, 3]), e.constant([0, 0, 32])], "y")
    inputs = [value("x", ["batch", "tokens", 32]), value("memory", [batch, "keys", 32])]
    model = e.g.model(inputs, [value("y", ["batch", "tokens", 32])], 17, 8)
    result = rewritten(model, [{"x": e.g.normal(1, 6, 32), "memory": e.g.normal(1, 6, 32)}])
    assert ("fuse_attention" in result.report.rewrites) == is_fused
    feed = {"x": e.g.normal(5, 3, 32), "memory": e.g.normal(5 if is_fused else 1, 9, 32)}
    np.testing.assert_allclose(run(result.model, feed)[0], run(model, feed)[0], atol=2e-5)


def test_a_fixed_shape_is_packed_too():
    model = encoder(shape=(1, 32))
    result = rewritten(model)
    assert {"fuse_attention", "pack_tokens", "skip_unread_rows"} <= result.report.rewrites.keys()
    rng = np.random.default_rng(0)
    feeds = [feed_with([np.arange(32) < length], rng) for length in (1, 7, 32)]
    assert_same(model, result.model, feeds)


def test_the_layers_get_only_the_rows_that_are_needed():
    model = rewritten(encoder()).model
    products = [node.output[0] for node in model.graph.node if node.op_type == "MatMul"]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in products)
    feed = feed_with(np.arange(9) < np.array([[2], [9], [4]]), np.random.default_rng(0))
    rows = sorted(len(tensor) for tensor in run(model, feed)[1:])
    # The first block, and the keys and values of the last, read the 15 real tokens.
    assert rows == [3] * 5 + [15] * 8


@pytest.mark.parametrize("head", ["tokens", "tags"])
def test_padded_positions_of_an_output_are_kept_unless_the_user_gives_them_up(head):
    model = encoder("script", head)
    default = rewritten(model)
    assert "pack_tokens" not in default.report.rewrites
    assert_same(model, default.model, unusual_feeds())
    stated = rewritten(model, skip_padding=True)
    assert "pack_tokens" in stated.report.rewrites
    assert_same(model, stated.model, unusual_feeds(), only_real=True)
    feed = right_padded(1)[0]
    assert not run(stated.model, feed)[0][feed["attention_mask"] == 0].any()


@pytest.mark.parametrize("head", ["mixing", "unmasked sum"])
def test_padding_that_reaches_real_positions_is_never_left_out(head):
    model = encoder("script", head)
    for quantizer in (ROWS, None):
        with pytest.warns(nc_onnx.NcOnnxWarning, match="skip_padding could not be followed.*Sum"):
            result = rewritten(model, quantizer=quantizer, skip_padding=True)
    assert "pack_tokens" not in result.report.rewrites
    assert_same(model, result.model, unusual_feeds(), atol=2e-4)


def test_each_rewrite_has_a_switch_and_a_tiny_model_is_not_packed():
    off = {"attention": False, "unread_rows": False, "skip_padding": False, "masks": False}
    off["norms"] = False
    assert not rewritten(encoder(), **off).report.rewrites
    assert "pack_tokens" not in rewritten(encoder(), target="cpu").report.rewrites


@pytest.mark.parametrize("mode", ["mean_tokens", "cls_token"])
def test_a_folder_that_declares_a_pooling_is_packed(tmp_path, mode):
    model = encoder("script", "tokens")
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "1_Pooling").mkdir()
    pooling = {f"pooling_mode_{mode}": True, "word_embedding_dimension": 32}
    (tmp_path / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    result = rewritten(tmp_path / "model.onnx")
    assert "pack_tokens" in result.report.rewrites
    assert_same(model, result.model, unusual_feeds(), only_real=True)
    left_padded = unusual_feeds()[4]
    first = [run(each, left_padded)[0][:, 0] for each in (model, result.model)]
    assert np.allclose(*first, atol=1e-4) == (mode == "cls_token")


def test_one_sequence_cannot_spoil_another():
    model = encoder("biased", "mean")
    table = onnx.numpy_helper.to_array(model.graph.initializer[0]).copy()
    table[0] = 3e38  # The norm overflows on this token.
    name = model.graph.initializer[0].name
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(table, name))
    feed = {
        "ids": np.array([[1, 0, 2], [3, 4, 5]]),
        "attention_mask": np.array([[1] * 3, [0, 1, 1]]),
    }
    want, got = (run(each, feed)[0][1] for each in (model, rewritten(model).model))
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("style", ["script", "tensorflow", "dynamo"])
@pytest.mark.parametrize("min_runtime", [None, "1.24"])
def test_a_quantized_model_keeps_its_error_and_runs_without_complaint(style, min_runtime, capfd):
    if min_runtime and onnxruntime.__version__.startswith("1.23"):
        pytest.skip("This release has no QuantizeLinear at opset 23.")
    model = encoder(style, "mean", width=64)
    feeds = [*right_padded(4, seed=5), *unusual_feeds()[:7]]
    plain = nc_onnx.quantize(model, None, ROWS, target=EAGER, verify=False).model
    result = rewritten(model, quantizer=ROWS, min_runtime=min_runtime)
    assert {"fuse_attention", "pack_tokens", "shorten_row_scales"} <= result.report.rewrites.keys()
    assert result.report.min_runtime == (min_runtime or "1.23")
    blocks = [a for node in result.model.graph.node for a in node.attribute if "block" in a.name]
    assert bool(blocks) == bool(min_runtime) and result.report.rewrites["round_in_one_pass"] >= 8
    assert sqnr(model, result.model, feeds)[0] > sqnr(model, plain, feeds)[0] - 1.5
    session = onnxruntime.InferenceSession(result.model.SerializeToString())
    for feed in feeds:
        session.run(None, feed)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("opset", [17, 21])
@pytest.mark.parametrize("activation", ["Relu", "Tanh"])
def test_shorter_row_scales_round_alike_and_keep_zeros_and_nan(opset, activation):
    g = GraphBuilder()
    g.linear(g.op(activation, [g.linear("x", "h", 64, 64)], "a"), "y", 64, 8)
    model = g.model([value("x", ["n", 64])], [value("y", ["n", 8])], opset, 10)
    plain = nc_onnx.quantize(model, None, ROWS, target=EAGER, verify=False).model
    result = rewritten(model, quantizer=ROWS)
    assert result.report.rewrites["shorten_row_scales"] == 2
    assert ("Div" in op_types(result.model)) == (opset == 17)
    x = g.normal(40, 64) * np.float32(10.0) ** g.rng.integers(-20, 2, (40, 1)).astype(np.float32)
    x[0] = 0
    x[1, 17] = np.nan
    x[2] = -np.abs(x[2])
    want, got = (run(each, {"x": x})[0] for each in (plain, result.model))
    assert not got[0].any() and np.isnan(got[1]).all() == np.isnan(want[1]).all()
    errors = np.abs(got - want)[2:].max(axis=1) / np.abs(want[2:]).max(axis=1)
    assert np.median(errors) < 1e-5 and errors.max() < 0.02


def test_the_default_packs_and_still_measures_each_layer():
    model = encoder(width=64)
    report = nc_onnx.quantize(model, data=right_padded(24), target=EAGER).report
    assert {"fuse_attention", "skip_unread_rows", "pack_tokens"} <= report.rewrites.keys()
    assert report.verdict != "inaccurate"
    measured = [each for each in report.layer_errors if each.accumulated_sqnr_db is not None]
    assert len(measured) == len(report.layer_errors) == 15


@pytest.mark.parametrize("config", [None, ROWS + StreamlineConfig()])
def test_the_report_suggests_skip_padding_with_its_gain(monkeypatch, config):
    seen = []

    def latencies(sessions, feed, rounds):
        seen.append([session.run(feed)[0][feed["attention_mask"] == 0] for session in sessions])
        return [3.0, 2.0]

    monkeypatch.setattr(offers, "latencies", latencies)
    rng = np.random.default_rng(0)
    texts = [feed_with(np.ones((1, length)), rng) for length in rng.integers(3, 20, 24)]
    model = encoder(head="tokens", width=64)
    report = nc_onnx.quantize(model, None, config, data=texts, target=EAGER).report
    [sentence] = report.suggestions
    assert "--skip-padding" in sentence and "1.50 times" in sentence and sentence in str(report)
    assert seen[-1][0].any() and not seen[-1][1].any()


@pytest.mark.parametrize("more", [[], ["--bits-per-weight", "14"]])
def test_the_command_skips_padding_with_or_without_a_budget(tmp_path, more):
    model = encoder(head="tokens", width=64)
    onnx.save(model, tmp_path / "model.onnx")
    output = tmp_path / "out.onnx"
    main(["quantize", str(tmp_path / "model.onnx"), "-o", str(output), "--skip-padding", *more])
    feed = right_padded(1)[0]
    want, got = (run(each, feed)[0] for each in (model, onnx.load(output)))
    is_real = feed["attention_mask"] > 0
    assert not got[~is_real].any() and np.abs(got - want)[is_real].max() < 0.2


def optimized_encoder(operator, mask):
    """What onnxruntime's transformer optimizer makes of a BERT with one block."""
    g = GraphBuilder()
    width = 64

    def fused(op_type, inputs, outputs, **attributes):
        node = onnx.helper.make_node(op_type, inputs, outputs, domain="com.microsoft", **attributes)
        g.nodes.append(node)

    ids, keys = (g.op("Cast", [name], f"{name}32", to=6) for name in ("ids", "attention_mask"))
    gain, bias = g.const("gain", 1 + g.normal(width) / 9), g.const("bias", g.normal(width) / 9)
    tables = [g.const(name, g.normal(64, width)) for name in ("words", "places")]
    fused("EmbedLayerNormalization", [ids, "", *tables, "", gain, bias, keys], ["x", "lengths"])
    biases = g.const("biases", g.normal(3 * width))
    if operator == "Attention":
        inputs = ["x", g.const("weights", g.matrix(width, 3 * width))]
    else:
        inputs = [g.linear("x", name, width, width) for name in "qkv"]
    sums = g.op("ReduceSum", [keys, g.const("along", [1], np.int64)], "sums", keepdims=0)
    masks = {"lengths": "lengths", "keys": keys, "sums": sums}
    fused(operator, [*inputs, biases, masks[mask]], ["a"], num_heads=4)
    fused(
        "SkipLayerNormalization", [g.linear("a", "o", width, width), "x", gain, bias, bias], ["h"]
    )
    g.op("Gather", ["h", g.const("first", 0, np.int64)], "y", axis=1)
    inputs = [value(name, ["batch", "tokens"], 7) for name in ("ids", "attention_mask")]
    return g.model(inputs, [value("y", ["batch", width])], opset=14)


@pytest.mark.parametrize("operator", ["Attention", "MultiHeadAttention"])
@pytest.mark.parametrize("mask", ["lengths", "keys", "sums"])
def test_a_model_that_onnxruntime_has_fused_gets_the_same_rewrites(operator, mask):
    model = optimized_encoder(operator, mask)
    result = rewritten(model)
    wanted = {"unfuse_attention", "fuse_attention", "skip_unread_rows", "pack_tokens"}
    assert result.report.rewrites.keys() == {*wanted, "split_skip_norm"}
    assert_same(model, result.model, unusual_feeds())
    quantized = rewritten(model, quantizer=ROWS)
    assert quantized.report.rewrites.keys() >= wanted and quantized.report.shrink > 2
    assert op_types(quantized.model)["MatMulIntegerToFloat"] == 4
    assert sqnr(model, quantized.model, right_padded(seed=1))[0] > 30


@pytest.mark.parametrize("quantizer", [None, ROWS])
@pytest.mark.parametrize(
    "fields", [{}, {"unread_rows": False}, {"unread_rows": False, "skip_padding": False}]
)
def test_an_empty_batch_still_gives_an_empty_result(quantizer, fields):
    result = rewritten(optimized_encoder("Attention", "keys"), quantizer=quantizer, **fields)
    assert "fuse_attention" in result.report.rewrites
    feed = feed_with(np.ones((0, 5)), np.random.default_rng(0))
    assert run(result.model, feed)[0].shape == (0, 64)


def test_all_three_projections_are_packed_where_no_row_wise_node_comes_before():
    model = rewritten(optimized_encoder("Attention", "keys"), unread_rows=False).model
    products = [node.output[0] for node in model.graph.node if node.op_type == "MatMul"]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in products)
    feed = feed_with(np.arange(9) < np.array([[2], [9], [4]]), np.random.default_rng(0))
    assert [len(tensor) for tensor in run(model, feed)[1:]] == [15] * 4


def test_the_runtime_cannot_fuse_a_residual_sum_with_its_norm():
    model = encoder("window", "tokens", shape=(1, 16))
    assert optimized_op_types(load_model(model))["SkipLayerNormalization"]
    result = rewritten(model).model
    assert not optimized_op_types(load_model(result))["SkipLayerNormalization"]
    assert_same(model, result, right_padded(2, batch=1, length=16))


def test_rows_without_blocks_round_alike_when_two_inputs_differ_in_length():
    """The samples give both inputs one length, which must not make them share zero points."""
    g = GraphBuilder()
    for name in "ab":
        g.linear(g.op("Tanh", [g.linear(name, f"{name}h", 64, 64)], f"{name}t"), f"{name}y", 64, 8)
    inputs = [value(name, ["batch", f"{name}_tokens", 64]) for name in "ab"]
    model = g.model(inputs, [value(f"{name}y", ["batch", None, 8]) for name in "ab"], 23, 10)
    data = [{name: g.normal(1, 6, 64) for name in "ab"}]
    plain = rewritten(model, data, quantizer=ROWS, row_scales=False).model
    result = rewritten(model, data, quantizer=ROWS).model
    assert "Div" not in op_types(result)
    assert sum(node.op_type == "ConstantOfShape" for node in result.graph.node) < 4
    for batch, first, second in [(3, 2, 9), (1, 5, 1), (2, 0, 4)]:
        feed = {"a": g.normal(batch, first, 64), "b": g.normal(batch, second, 64)}
        feed["b"][0, 0] = 0
        feed["b"][-1, -1] *= 1e6
        for want, got in zip(run(plain, feed), run(result, feed), strict=True):
            np.testing.assert_allclose(got, want, atol=0.02)


@pytest.mark.parametrize("lengths", [[5, 5, 5, 6], [2, 7, 7, 2, 2, 7], [3, 3], [1, 4, 4]])
def test_neighbours_of_one_length_attend_together_and_stay_apart(lengths):
    model = encoder("script", "mean")
    feed = feed_with(np.arange(7) < np.array(lengths)[:, None], np.random.default_rng(0))
    assert_same(model, rewritten(model).model, [feed])
