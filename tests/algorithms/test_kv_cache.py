"""An int8 key/value cache: its scales, its verdict, its report, and where it is refused."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from packaging.version import Version

import nc_onnx
from nc_onnx import ConfigError, Report
from nc_onnx.cli import main
from nc_onnx.graph.loading import load_model
from nc_onnx.ops.releases import oldest_runtime
from tests.models import networks
from tests.models.builder import run
from tests.models.shipped import built_decoder, merged_decoder, token_ids
from tests.models.writers import (
    empty_caches,
    mean_kl,
    prompt_outputs,
    rescaled,
    stepped_logits,
    with_rotation,
    writer,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning"),
    pytest.mark.skipif(Version(onnxruntime.__version__) < Version("1.29"), reason="no kernel"),
]
AUTO = {"auto": {"kv_cache_bits": 8}}
IDS = list(token_ids(12, 40)[:, None])


@pytest.fixture(scope="module")
def source():
    return with_rotation(writer())


@pytest.fixture(scope="module")
def result(source):
    return nc_onnx.quantize(source, None, AUTO, data=IDS)


def cache_types(model):
    values = [*model.graph.input[2:], *model.graph.output[1:]]
    return {value.type.tensor_type.elem_type for value in values}


def cache_alone(source, **options):
    return nc_onnx.quantize(source, None, "kv_cache", data=IDS, verify=False, **options).model


def test_the_cache_is_int8_and_decoding_through_it_follows_float(source, result):
    assert cache_types(result.model) == {onnx.TensorProto.INT8}
    ids = token_ids(2, 60, seed=9)
    assert mean_kl(stepped_logits(source, ids, 5), stepped_logits(result.model, ids, 5)) < 0.01
    assert result.report.verdict == "accurate" and result.report.min_runtime == "1.27"
    assert "token by token" in [check.group for check in result.report.checks]
    assert not any("not token by token" in note for note in result.report.unchecked)


def test_the_recipe_makes_the_same_model(source, result):
    again = nc_onnx.quantize(source, None, result.report.recipe, data=IDS, verify=False)
    assert again.model == result.model


def test_the_report_gives_both_sides(result):
    report = Report.from_dict(result.report.to_dict(layer_errors=True))
    cache = report.cache
    assert (cache.bytes_per_token, cache.float_bytes_per_token) == (128, 512)
    assert cache.tokens == 512  # The model has no more positions.
    assert min(cache.prompt_ms, cache.float_prompt_ms, cache.decode_ms, cache.float_decode_ms) > 0
    assert "at 512 tokens" in str(report) and "at 512 tokens" in report.to_html()
    assert report.decode_speedup and any(each.own_sqnr_db for each in report.layer_errors)


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("interleaved", [0, 1])
def test_keys_are_not_clipped_where_they_turn_further_than_in_the_samples(inside, interleaved):
    source = with_rotation(writer(), inside=inside, interleaved=interleaved)
    model = cache_alone(source)
    ids = token_ids(1, 500, seed=9)
    want, got = prompt_outputs(source, ids), prompt_outputs(model, ids)
    scales = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}
    scale = scales["past_key_values.0.key.scale"]
    assert scale.shape == (1, 2, 1, 16) and scale.max() > 2 * scale.min()
    assert np.abs(got[1] * scale - want[1]).max() < 1.5
    assert mean_kl(want[0][:, -100:], got[0][:, -100:]) < 0.005


def test_a_first_token_that_is_always_the_same_falls_near_a_level():
    source = writer()
    ids = token_ids(12, 40)
    ids[:, 0] = 7
    model = nc_onnx.quantize(source, None, "kv_cache", data=ids, verify=False).model
    (scale,) = (t for t in model.graph.initializer if t.name == "past_key_values.1.value.scale")
    levels = prompt_outputs(source, ids)[4] / numpy_helper.to_array(scale)
    error = np.abs(levels - np.rint(levels))
    assert error[:, :, 0].mean() < 0.5 * error[:, :, 1:].mean()


@pytest.mark.parametrize("factor", [1, 30, 0.1])
def test_compare_sees_scales_that_round_or_clip_too_much(source, result, factor):
    model = copy.deepcopy(result.model)
    for tensor in model.graph.initializer:
        if tensor.name.startswith("past_key_values"):
            rescaled(model, tensor.name, factor)
    report = nc_onnx.compare(source, model, data=IDS)
    assert (report.verdict == "accurate") == (factor == 1)
    ids = np.concatenate(IDS)
    truth = mean_kl(stepped_logits(source, ids, 9), stepped_logits(model, ids, 9))
    (check,) = (check for check in report.checks if check.group == "token by token")
    assert check.findings[0].figures["kl"].value == pytest.approx(truth, rel=0.05)


@pytest.mark.parametrize("last_logits", [False, True])
def test_compare_sees_scales_that_suit_only_short_samples(source, last_logits):
    short = list(token_ids(12, 24)[:, None])
    config = {"kv_cache": {}, **({"last_logits": {}} if last_logits else {})}
    model = nc_onnx.quantize(source, None, config, data=short, verify=False).model
    assert nc_onnx.compare(source, model, data=short).verdict == "accurate"

    keys = prompt_outputs(source, np.concatenate(short))[1::2]
    for layer, seen in enumerate(keys):
        (scale,) = (t for t in model.graph.initializer if t.name.endswith(f"{layer}.key.scale"))
        peaks = np.abs(seen).max((0, 2), keepdims=True)
        scale.CopyFrom(numpy_helper.from_array(peaks / 127, scale.name))
    report = nc_onnx.compare(source, model, data=short)
    assert report.checks[0].verdict == "accurate"
    assert report.verdict != "accurate" and "in a long context" in report.reason


def test_the_steps_of_a_real_run_feed_the_model_its_own_cache(source, result):
    ids = token_ids(1, 24)
    steps = [{"input_ids": ids[:, :8]}]
    for end in range(8, 24):
        presents = prompt_outputs(source, ids[:, :end])[1:]
        names = (value.name for value in source.graph.input[2:])
        steps.append(
            {"input_ids": ids[:, end : end + 1], **dict(zip(names, presents, strict=True))}
        )
    report = nc_onnx.compare(source, result.model, data=steps)
    assert report.checks[0].findings[0].figures["kl"].value < 0.01
    assert min(output.sqnr_db for output in report.outputs if output.is_cache) > 25


def test_a_float16_model_gets_one_too():
    source = with_rotation(writer(np.float16))
    model = cache_alone(source)
    assert cache_types(model) == {onnx.TensorProto.INT8}
    assert oldest_runtime(load_model(model))[0] == "1.29"
    assert nc_onnx.compare(source, model, data=IDS).verdict == "accurate"


def test_it_keeps_within_a_budget_without_fitting_twice(source):
    steps = []
    config = {"auto": {"kv_cache_bits": 8, "last_logits": True, "max_bytes": 200_000}}
    progress = lambda step, done, total: steps.append(step)  # noqa: E731
    result = nc_onnx.quantize(source, None, config, data=IDS[:4], verify=False, progress=progress)
    assert 180_000 < result.model.ByteSize() <= 200_000
    assert cache_types(result.model) == {onnx.TensorProto.INT8}
    assert prompt_outputs(result.model, IDS[0])[0].shape == (1, 1, 1024)
    assert sum(step.startswith("Quantizing with auto") for step in steps) == 1


@pytest.mark.parametrize("flags", [[], ["--bits", "8"]])
def test_the_flag_works_on_a_folder_whose_other_model_has_no_cache(flags, source, tmp_path):
    (tmp_path / "in").mkdir()
    onnx.save(source, tmp_path / "in/model.onnx")
    onnx.save(networks.resnet()[0], tmp_path / "in/vision.onnx")
    np.save(tmp_path / "ids.npy", np.concatenate(IDS[:4]))
    command = ["quantize", tmp_path / "in", "-o", tmp_path / "out", "--data", tmp_path / "ids.npy"]
    assert main([*map(str, command), "--kv-cache-bits", "8", "--no-verify", *flags]) == 0
    assert cache_types(onnx.load(tmp_path / "out/model.onnx")) == {onnx.TensorProto.INT8}


@pytest.mark.parametrize(
    ("models", "message"), [(merged_decoder, "no model of the folder"), (writer, "2 models")]
)
def test_a_folder_needs_exactly_one_model_with_the_operator(models, message, tmp_path):
    for name in ("prompt.onnx", "steps.onnx"):
        onnx.save(models(), tmp_path / name)
    with pytest.raises(ConfigError, match=message):
        nc_onnx.quantize(tmp_path, None, {"rtn": {}, "kv_cache": {}}, data=IDS)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (merged_decoder, {"data": IDS}, "GroupQueryAttention, which this model lacks"),
        (built_decoder, {}, "needs samples"),
        (writer, {"data": IDS, "min_runtime": "1.26"}, "needs onnxruntime 1.27"),
        (writer, {"data": IDS, "target": "tensorrt"}, "no kernel"),
        (writer, {"data": IDS, "integer_io": True}, "integer_io"),
    ],
)
def test_it_is_refused_where_it_cannot_work(make, options, message):
    with pytest.raises(ConfigError, match=message):
        nc_onnx.quantize(make(), None, {"rtn": {}, "kv_cache": {}}, **options)


def test_a_cache_is_not_rounded_twice(result):
    with pytest.raises(ConfigError, match="holds integers already"):
        nc_onnx.quantize(result.model, None, AUTO, data=IDS)


def test_the_refusal_comes_before_the_model_writes_any_text():
    steps = []
    with pytest.raises(ConfigError, match=r"needs onnxruntime 1\.29"):
        nc_onnx.quantize(
            writer(np.float16),
            None,
            AUTO,
            min_runtime="1.28",
            progress=lambda step, done, total: steps.append(step),
        )
    assert set(steps) <= {"Loading the model"}


def test_other_widths_are_refused():
    with pytest.raises(ConfigError, match="kv_cache_bits"):
        nc_onnx.AutoConfig(kv_cache_bits=4)


@pytest.mark.parametrize("options", [{}, {"kv_cache_bits": 8, "last_logits": True}])
def test_a_cache_of_a_sliding_windows_size_is_quantized_and_stays_so(options):
    window = 8
    source = with_rotation(writer())
    for node in source.graph.node:
        if node.op_type == "GroupQueryAttention":
            sliding = {"local_window_size": window, "sliding_window_cache": 1}
            node.attribute.extend(onnx.helper.make_attribute(*item) for item in sliding.items())
    result = nc_onnx.quantize(source, None, {"auto": options}, data=IDS)
    assert result.report.verdict == "accurate"

    ids = token_ids(1, 40, seed=9)
    logits = []
    for model in (source, result.model):
        buffers = {
            name: np.zeros((1, 2, window, empty.shape[-1]), empty.dtype)
            for name, empty in empty_caches(model, 1).items()
        }
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), **buffers}
        scores, *presents = run(model, feed)
        assert {present.shape[2] for present in presents} == {window}
        logits.append(scores[:, -1])
    assert mean_kl(*logits) < 0.02
