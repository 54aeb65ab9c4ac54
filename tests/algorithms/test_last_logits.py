"""Logits for the last position only: what the model gives, and how it is judged."""

import copy

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.helper import make_node

import nc_onnx
from nc_onnx import ConfigError
from nc_onnx.cli import main
from tests.models import networks
from tests.models.builder import GraphBuilder, run, value
from tests.models.shipped import merged_decoder, token_ids
from tests.models.writers import (
    empty_caches,
    mean_kl,
    prompt_outputs,
    rescaled,
    stepped_logits,
    with_rotation,
    writer,
)

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")
IDS = list(token_ids(12, 40)[:, None])
LENGTHS = np.array([40, 3, 22, 35])
MASK = (np.arange(40) < LENGTHS[:, None]).astype(np.int64)


@pytest.fixture(scope="module")
def source():
    return with_rotation(writer())


@pytest.fixture(scope="module")
def result(source):
    return nc_onnx.quantize(source, None, {"auto": {"last_logits": True}}, data=IDS)


def picking(model, position):
    """As another tool would make it: a plain pick of one position at the output."""
    model = copy.deepcopy(model)
    model.graph.node[-1].output[0] = "all_logits"
    model.graph.initializer.append(numpy_helper.from_array(np.array([position]), "position"))
    model.graph.node.append(make_node("Gather", ["all_logits", "position"], ["logits"], axis=1))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1
    return model


def uncached():
    """A causal model without a cache or a mask."""
    g = GraphBuilder()
    rows = g.op("Gather", [g.const("table", g.normal(1024, 64)), "input_ids"], "rows")
    sums = g.op("CumSum", [rows, g.const("one", 1, np.int64)], "sums")
    g.op("MatMul", [g.op("Sin", [sums], "hidden"), g.const("w", 4 * g.matrix(64, 1024))], "logits")
    ids = value("input_ids", ["batch", "length"], onnx.TensorProto.INT64)
    return g.model([ids], [value("logits", ["batch", "length", 1024])])


def test_it_gives_the_last_logits_of_the_same_model_without_the_option(source, result):
    recipe = dict(result.report.recipe)
    del recipe["last_logits"]
    whole = nc_onnx.quantize(source, None, recipe, data=IDS, verify=False).model
    ids = token_ids(3, 20, seed=9)
    want, got = prompt_outputs(whole, ids), prompt_outputs(result.model, ids)
    assert got[0].shape == (3, 1, 1024)
    assert result.model.graph.output[0].type.tensor_type.shape.dim[1].dim_value == 1
    assert mean_kl(want[0][:, -1:], got[0]) < 1e-4
    np.testing.assert_allclose(got[-1], want[-1], atol=1e-5)
    assert mean_kl(stepped_logits(whole, ids, 5), stepped_logits(result.model, ids, 5)) < 1e-4
    assert result.report.rewrites["skip_unread_rows"] == 1


@pytest.mark.parametrize("width", [40, 50])
def test_each_row_of_a_padded_batch_gets_the_logits_of_its_last_real_token(source, width):
    model = nc_onnx.quantize(source, None, "last_logits").model
    ids = token_ids(4, width)
    mask = np.pad(MASK, [(0, 0), (0, width - 40)])
    want = prompt_outputs(source, ids, mask)[0][np.arange(4), LENGTHS - 1]
    np.testing.assert_allclose(prompt_outputs(model, ids, mask)[0][:, 0], want, atol=1e-3)


def test_several_tokens_after_a_cache_give_the_logits_of_the_last(source):
    model = nc_onnx.quantize(source, None, "last_logits").model
    ids = token_ids(1, 20)
    caches = dict(zip(empty_caches(model, 1), prompt_outputs(model, ids[:, :12])[1:], strict=True))
    got = run(model, {"input_ids": ids[:, 12:], "attention_mask": np.ones_like(ids), **caches})[0]
    np.testing.assert_allclose(got, prompt_outputs(source, ids)[0][:, -1:], atol=1e-3)


def test_the_verdict_rests_on_many_tokens_of_each_sample(source, result):
    report = nc_onnx.compare(source, result.model, data=IDS)
    assert report.verdict == result.report.verdict == "accurate"
    ids = np.concatenate(IDS)
    truth = mean_kl(stepped_logits(source, ids, 9), stepped_logits(result.model, ids, 9))
    assert report.checks[0].findings[0].figures["kl"].value == pytest.approx(truth, rel=0.05)
    assert any("last position only" in note for note in report.unchecked)
    assert not report.outputs[0].variable_length and report.outputs[0].sqnr_db > 25
    assert any(each.own_sqnr_db for each in result.report.layer_errors)


@pytest.mark.parametrize("make", [writer, uncached])
@pytest.mark.parametrize(
    ("position", "factor", "verdict"),
    [(-1, 1, "accurate"), (0, 1, "inaccurate"), (-1, -1, "inaccurate")],
)
def test_compare_judges_the_pick_and_the_weights_of_another_tools_model(
    make, position, factor, verdict
):
    source = make()
    model = rescaled(picking(source, position), "w" if make is uncached else "head_w", factor)
    assert nc_onnx.compare(source, model, data=IDS).verdict == verdict


def test_padding_in_the_samples_is_not_held_against_a_plain_pick(source):
    data = [{"input_ids": token_ids(4, 40, seed), "attention_mask": MASK} for seed in range(3)]
    report = nc_onnx.compare(source, picking(source, -1), data=data)
    assert report.verdict == "accurate"
    assert report.checks[0].findings[0].figures["kl"].value < 1e-6


def test_a_few_single_tokens_are_too_little_evidence(source):
    data = [{"input_ids": token_ids(4, 40, n), "attention_mask": MASK[:, ::-1]} for n in range(3)]
    report = nc_onnx.compare(source, picking(source, -1), data=data)
    assert report.verdict == "unverified" and "only 12 tokens" in report.reason


def test_a_function_of_the_users_gets_logits_of_one_shape(source, result):
    def same_token(want, got):
        assert want[0].shape == got[0].shape
        return np.mean(want[0].argmax(-1) == got[0].argmax(-1))

    report = nc_onnx.compare(source, result.model, data=IDS, agreement_fn=same_token, tolerance=0.2)
    assert report.verdict == "accurate"


def test_a_model_without_a_mask_gives_its_last_position():
    source = uncached()
    result = nc_onnx.quantize(
        source, None, {"rtn": {"weight_bits": 8}, "last_logits": {}}, data=IDS
    )
    feed = {"input_ids": token_ids(2, 9)}
    assert mean_kl(run(source, feed)[0][:, -1:], run(result.model, feed)[0]) < 0.01
    assert result.report.verdict == "accurate"


def test_a_head_inside_a_branch_is_not_spared_and_the_report_says_so():
    report = nc_onnx.quantize(
        merged_decoder(), None, {"rtn": {}, "last_logits": {}}, data=IDS
    ).report
    assert any("spares no layer" in warning for warning in report.warnings)


def test_the_flag_leaves_a_folders_other_models_whole(source, tmp_path):
    (tmp_path / "in").mkdir()
    onnx.save(source, tmp_path / "in/model.onnx")
    onnx.save(networks.resnet()[0], tmp_path / "in/vision.onnx")
    command = ["quantize", str(tmp_path / "in"), "-o", str(tmp_path / "out"), "--data", "none"]
    assert main([*command, "--last-logits"]) == 0
    assert prompt_outputs(onnx.load(tmp_path / "out/model.onnx"), IDS[0])[0].shape == (1, 1, 1024)


def test_a_model_that_scores_no_tokens_is_refused():
    with pytest.raises(ConfigError, match="last_logits needs a language model"):
        nc_onnx.quantize(networks.resnet()[0], None, {"auto": {"last_logits": True}})
