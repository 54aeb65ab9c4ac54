"""A language model that is given no data writes its own, is fitted to it, and gets a verdict."""

import json

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.cli import main
from nc_onnx.data import _generated, load_samples
from nc_onnx.graph.loading import load_model, read_model
from tests.models import networks
from tests.models.builder import value
from tests.models.shipped import built_decoder, divergence, token_ids
from tests.models.writers import rescaled, writer

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    """As for a large model."""
    monkeypatch.setattr(_generated, "_WORK", 1)


def ids_of(samples):
    return np.concatenate([feed["input_ids"] for feed in samples])


def test_the_default_is_verified_on_its_own_text_and_says_so():
    source = writer()
    result = nc_onnx.quantize(source)
    report = result.report
    assert report.verdict == "accurate"
    assert "windows of 64 tokens that the float model wrote itself" in report.reason
    assert {check.group: check.samples for check in report.checks}["held out"] == 8
    assert not any("samples lack" in warning for warning in report.warnings)
    assert divergence(source, result.model, token_ids()) < 0.01
    assert nc_onnx.quantize(source, None, report.recipe, data="generated").model == result.model


def test_a_config_that_fits_to_samples_gets_text_and_an_honest_verdict():
    report = nc_onnx.quantize(writer(), None, {"gptq": {"weight_bits": 2}}).report
    assert report.verdict == "inaccurate" and "wrote itself" in report.reason


@pytest.mark.parametrize(("config", "data"), [(None, "none"), ("rtn", None)])
def test_no_text_is_written_if_it_is_declined_or_of_no_use(config, data, monkeypatch):
    monkeypatch.delattr(_generated, "_Writer")
    report = nc_onnx.quantize(writer(), None, config, data=data).report
    assert report.verdict == "unverified" and not report.checks and not report.unchecked


def test_the_command_writes_text_for_a_folder_unless_told_not_to(tmp_path):
    (tmp_path / "in").mkdir()
    onnx.save(writer(), tmp_path / "in/model.onnx")
    command = ["quantize", str(tmp_path / "in"), "--strict", "-o"]
    assert main([*command, str(tmp_path / "checked")]) == 0
    assert main([*command, str(tmp_path / "quick"), "--data", "none"]) == 4


def test_a_model_that_repeats_itself_is_never_accurate_on_its_own_text():
    stuck = built_decoder()
    default = nc_onnx.quantize(stuck)
    assert (
        default.report.verdict == "unverified" and "repeats itself" in default.report.unchecked[0]
    )
    assert default.model == nc_onnx.quantize(stuck, data="none").model
    report = nc_onnx.compare(stuck, stuck, data="generated")
    assert report.verdict == "unverified" and "repeats itself" in report.reason


def test_a_model_that_knows_only_a_few_tokens_is_never_accurate_on_its_own_text():
    few = rescaled(writer(), "head_w", 0.1)
    few.graph.node[-1].output[0] = "flat"
    bias = np.where(np.arange(1024) < 5, 50, 0).astype(np.float32)
    few.graph.initializer.append(onnx.numpy_helper.from_array(bias, "bias"))
    few.graph.node.append(onnx.helper.make_node("Add", ["flat", "bias"], ["logits"]))
    assert "repeats itself" in nc_onnx.compare(few, few, data="generated").reason


def test_noise_from_random_weights_leaves_the_verdict_open():
    report = nc_onnx.quantize(writer(sharpness=0.01)).report
    assert report.verdict == "unverified" and "noise" in report.reason and report.checks


def test_the_decoder_of_an_encoder_is_told_why_it_gets_no_text():
    model = writer()
    model.graph.input.append(value("encoder_hidden_states", ["batch_size", "frames", 64]))
    report = nc_onnx.quantize(model).report
    assert report.verdict == "unverified" and "what its encoder reads" in report.unchecked[0]


def test_other_models_hear_nothing_of_text():
    assert nc_onnx.quantize(networks.resnet()[0]).report.unchecked == []


def test_a_larger_model_writes_less(monkeypatch):
    monkeypatch.setattr(_generated, "_WORK", 32 * 100 * 200_000)
    models = (load_model(writer(layers=layers)) for layers in (1, 4))
    small, large = (load_samples("generated", model, limit=1).written.length for model in models)
    assert 64 <= large < 100 < small <= 256


@pytest.mark.parametrize(
    ("tokenizer", "starts"),
    [
        (None, 32),
        ({"post_processor": {"processors": [{"special_tokens": {"<s>": {"ids": [7]}}}]}}, 32),
        ({"post_processor": None}, 8),
    ],
)
def test_windows_open_with_the_start_token_as_the_tokenizer_would_have_it(
    tokenizer, starts, tmp_path
):
    onnx.save(writer(), tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"bos_token_id": 7}))
    if tokenizer:
        (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    model, source = read_model(tmp_path / "model.onnx")
    ids = ids_of(load_samples("generated", model, source=source))
    assert (ids[:, 0] == 7).sum() == starts and len(np.unique(ids[:, :2], axis=0)) > 24
