"""A model with Constant nodes, as torch's classic exporter writes them, is known again."""

import json
import shutil

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import nc_onnx
from nc_onnx.graph.loading import copy_model, load_model, model_fingerprint
from tests.models.builder import sqnr
from tests.paths import ROOT

# Release 0.1 wrote the statistics and the tuning folder that lie beside the model.
STORED = ROOT / "tests" / "fixtures" / "constants-v1"
MODEL = STORED / "model.onnx"
SAMPLES = np.float32(np.arange(32 * 16).reshape(32, 16) * 7 % 23 - 11) / 8


def test_reading_a_constant_or_skipping_the_checks_leaves_the_fingerprint():
    model = load_model(MODEL)
    before = model_fingerprint(model)
    for node in model.graph:
        for value in node.inputs:
            ir.convenience.get_const_tensor(value)
    others = (model, copy_model(model), load_model(model), load_model(MODEL, check_weights=False))
    assert set(map(model_fingerprint, others)) == {before}


def test_another_value_in_a_constant_is_another_model():
    statistics = nc_onnx.quantize(MODEL, None, "static_quant", data=SAMPLES).statistics
    other = onnx.load(MODEL)
    other.graph.node[1].attribute[0].t.float_data[0] = 0.25
    with pytest.raises(nc_onnx.DataError, match="another model"):
        nc_onnx.quantize(other, None, "static_quant", statistics=statistics)


def test_saved_statistics_give_the_same_model(tmp_path):
    first = nc_onnx.quantize(MODEL, None, "static_quant", data=SAMPLES)
    first.statistics.save(tmp_path / "statistics.json")
    for source in (MODEL, onnx.load(MODEL)):
        again = nc_onnx.quantize(
            source, None, "static_quant", statistics=tmp_path / "statistics.json"
        )
        assert again.model == first.model


def test_tune_builds_a_second_static_trial_from_the_statistics_of_the_first():
    config = nc_onnx.StaticQuantConfig(per_channel=[False, True])
    scores = iter([1.0, 0.5])
    result = nc_onnx.tune(
        MODEL, None, config, data=SAMPLES, strategy="grid", eval_fn=lambda _: next(scores, 1.0)
    )
    assert len(result.trials) >= 2 and not any(trial.error for trial in result.trials)


@pytest.mark.parametrize("name", ["quantize.json", "augment.json"])
def test_statistics_of_the_last_release_open(name):
    result = nc_onnx.quantize(MODEL, None, "static_quant", data=SAMPLES, statistics=STORED / name)
    assert sqnr(onnx.load(MODEL), result.model, [{"x": SAMPLES[:4]}])[0] > 25


def test_a_tuning_folder_of_the_last_release_is_known_as_the_model_s_own(tmp_path):
    """Another model's would be refused. Its closeness is on an older scale, and is redone."""
    folder = shutil.copytree(STORED / "tuning", tmp_path / "tuning")
    (stored,) = json.loads((folder / "tuning.json").read_text())["trials"].values()
    result = nc_onnx.tune(MODEL, None, "dynamic_quant", data=SAMPLES, work_dir=folder, max_trials=1)
    assert result.goal_met and result.trials[0].score < stored["score"]
