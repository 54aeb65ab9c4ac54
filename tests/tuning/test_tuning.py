import json
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nc_onnx
from nc_onnx import (
    ConfigError,
    DataError,
    NcOnnxWarning,
    RTNConfig,
    StaticQuantConfig,
    TuningConfig,
    TuningError,
    autotune,
    tune,
)
from nc_onnx.calibration.calibrator import Calibrator
from nc_onnx.cli import main
from nc_onnx.precision.ranking import measured
from nc_onnx.registry import algos_mapping, config_classes
from nc_onnx.tuning import Experiment, Goal, LayerSensitivity
from nc_onnx.tuning.journal import Journal
from nc_onnx.tuning.strategies import strategies
from tests.models import networks
from tests.models.builder import op_types, run_all, sqnr, worst_sqnr_db
from tests.models.tuning_models import Fidelity, as_stored, planted, scripted
from tests.paths import ROOT
from tests.report.test_formats import holds

PLAIN = {"static_quant": {"per_channel": False}}
WIDTHS = RTNConfig(weight_bits=[2, 4, 8])


@pytest.fixture(scope="module")
def small():
    return planted(5, (2,))


def test_exactly_the_planted_layers_are_raised(tmp_path):
    model, samples = planted()
    before, evaluate = model.SerializeToString(), Fidelity(model, samples)
    result = tune(model, tmp_path / "out.onnx", PLAIN, data=samples, eval_fn=evaluate)
    assert result.goal_met and result.report.goal_met
    assert sorted(result.report.raised_layers) == ["layer19", "layer33", "layer7"]
    assert evaluate.calls <= 8
    assert sqnr(model, onnx.load(result.path), samples)[0] >= 20
    assert [t.score for t in result.report.trials] == [t.score for t in result.trials]
    assert model.SerializeToString() == before


@pytest.mark.parametrize(
    ("network", "config"),
    [(networks.wide_resnet, None), (networks.encoder, PLAIN), (networks.decoder, None)],
)
def test_the_recipe_alone_gives_the_same_bytes(network, config, tmp_path):
    model, samples = network()
    onnx.save(model, source := tmp_path / "model.onnx")
    plain = nc_onnx.quantize(model, None, config, data=samples, verify=False).model
    judge = Experiment(model, eval_data=samples).judge
    error = judge(plain)
    result = tune(source, tmp_path / "out.onnx", config, data=samples, tolerable_loss=error / 3)
    assert result.goal_met and len(result.trials) > 1
    assert judge(result.model) <= error / 3
    assert min(sqnr(model, result.model, samples)) > min(sqnr(model, plain, samples)) + 3
    nc_onnx.quantize(
        source, tmp_path / "again.onnx", result.recipe_path, data=samples, verify=False
    )
    assert (tmp_path / "again.onnx").read_bytes() == result.path.read_bytes()


def test_a_winner_changed_by_shared_statistics_is_rebuilt_and_scored(small, monkeypatch):
    model, samples = small
    collect, runs = Calibrator._collect, []

    def drifting(self, missing):
        collect(self, missing)
        runs.append(missing)
        for summary in self.summaries.values() if len(runs) == 1 else ():
            summary.high *= 1.001

    monkeypatch.setattr(Calibrator, "_collect", drifting)
    evaluate = Fidelity(model, samples)
    result = tune(model, None, PLAIN, data=samples, eval_fn=evaluate, tolerable_loss=0.001)
    assert evaluate.calls == len(result.trials) + 2
    assert result.model == nc_onnx.quantize(model, None, result.config, data=samples).model
    assert result.best.loss == pytest.approx(
        10 ** (-sqnr(model, result.model, samples)[0] / 10), 0.01
    )


def test_trials_share_one_calibration_and_one_reading_of_the_data(small, monkeypatch):
    model, samples = small
    collect, runs = Calibrator._collect, []
    monkeypatch.setattr(Calibrator, "_collect", lambda *args: runs.append(collect(*args)))
    space = StaticQuantConfig(iter(samples), per_channel=[True, False], reduce_range=[True, False])
    result = tune(model, None, space, eval_fn=scripted(1, 0.8, 0.5, 0.6, 0.7), strategy="grid")
    assert (len(result.trials), len(runs), result.best.number) == (4, 1, 1)


def test_statistics_are_not_shared_between_sample_counts(small):
    model, samples = small
    space = StaticQuantConfig(calibration_sampling_size=[1, 8])
    found = autotune(model, TuningConfig(space), scripted(1, 0, 1), None, samples)
    assert found == nc_onnx.quantize(model, None, space.expand()[1], data=samples).model


@pytest.mark.parametrize(
    ("options", "scores", "loss"),
    [
        ({}, (1.0, 0.98, 0.99), 0.01),
        ({}, (-2.0, -2.1, -2.01), 0.005),
        ({}, (0.0, -0.02, -0.005), 0.005),
        ({"loss": "absolute", "tolerable_loss": 1}, (50, 48, 49.5), 0.5),
        ({"higher_is_better": False}, (10.0, 10.2, np.float32(9)), -0.1),
    ],
)
def test_loss(small, options, scores, loss):
    result = tune(small[0], None, WIDTHS, eval_fn=scripted(*scores), **options)
    assert [trial.met for trial in result.trials] == [False, True]
    assert result.best.loss == pytest.approx(loss)


@settings(derandomize=True, max_examples=50)
@given(
    st.integers(-99, 99),
    st.integers(1, 99),
    st.booleans(),
    st.sampled_from(["relative", "absolute"]),
)
def test_a_worse_score_is_a_positive_loss(baseline, step, higher, kind):
    goal, worse = Goal(0, kind, higher), -step if higher else step
    assert not goal.is_met(goal.loss_of(baseline + worse, baseline), 1)
    assert goal.is_met(goal.loss_of(baseline - worse, baseline), 1)


def test_a_miss_returns_the_best_model_and_says_so(small, tmp_path):
    evaluate = scripted(1, RuntimeError("boom"), 0.9, float("nan"))
    with pytest.warns(NcOnnxWarning, match="goal was not met.*max_trials"):
        result = tune(small[0], tmp_path / "out.onnx", WIDTHS, eval_fn=evaluate, max_trials=3)
    assert not result.goal_met and result.report.goal_met is False
    assert "boom" in result.trials[0].error and "finite" in result.trials[2].error
    assert onnx.load(result.path) == nc_onnx.quantize(small[0], None, RTNConfig()).model


def test_without_a_baseline_or_any_model_it_raises(small, tmp_path):
    with pytest.raises(TuningError, match=r"float model.*boom"):
        tune(small[0], eval_fn=scripted(OSError("boom")))
    with pytest.raises(TuningError, match="calibration samples") as caught:
        tune(small[0], tmp_path / "out.onnx", PLAIN, eval_fn=scripted(1))
    assert len(caught.value.trials) == 1 and not list(tmp_path.iterdir())


def test_the_time_budget_ends_the_search(small, monkeypatch):
    real, elapsed = time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: real() + elapsed[0])

    def slow(path):
        elapsed[0] += 1000
        return 1 / elapsed[0]

    result = tune(small[0], None, WIDTHS, eval_fn=slow, time_budget=3500)
    assert len(result.trials) == 2 and "time budget" in result.report.warnings[0]
    assert len(tune(small[0], None, WIDTHS, eval_fn=slow, time_budget=1).trials) == 1


def test_objectives():
    model, samples = planted(6, ())
    space = RTNConfig(weight_bits=[8, 4, 2])
    options = {"data": samples, "tolerable_loss": 0.1}
    first = tune(model, None, space, **options)
    smallest = tune(model, None, space, objective="smallest", **options)
    assert smallest.goal_met and smallest.best.bytes < 0.7 * first.best.bytes
    limit = int(smallest.best.bytes * 1.3)
    within = tune(model, None, space, objective="most_accurate", max_bytes=limit, **options)
    assert within.goal_met and within.report.raised_layers
    assert within.model.ByteSize() <= limit and within.best.loss < smallest.best.loss
    none_fit = tune(model, None, space, data=samples, tolerable_loss=None, max_bytes=100)
    assert not none_fit.goal_met and none_fit.best.number == 3
    assert tune(model, objective="smallest", **options).best.bytes <= smallest.best.bytes


def test_accuracy_on_labels():
    model, samples = networks.mlp()
    labels = [outputs[0].argmax(-1) for outputs in run_all(model, samples)]
    labels[0] = labels[0] + 1
    result = tune(model, data=list(zip(samples, labels, strict=True)), metric="accuracy")
    assert result.baseline == 7 / 8
    found = [outputs[0].argmax(-1) for outputs in run_all(result.model, samples)]
    assert result.best.score == np.mean(np.array(found) == np.array(labels))


def test_a_third_party_algorithm_is_tuned_and_its_layers_raised(small, request):
    request.addfinalizer(lambda: (algos_mapping.pop("snap"), config_classes.pop("snap")))

    @nc_onnx.register_config(algo_name="snap")
    @dataclass
    class SnapConfig(nc_onnx.BaseConfig):
        step: float = 0.1

    @nc_onnx.register_algo("snap")
    def snap(model, config):
        chosen = config.to_config_mapping((n.name, n.op_type) for n in model.graph.node)
        weights = {n.input[1] for n in model.graph.node if (n.name, "MatMul") in chosen}
        for tensor in (t for t in model.graph.initializer if t.name in weights):
            array = np.round(onnx.numpy_helper.to_array(tensor) / config.step) * config.step
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
        return model

    model, samples = small
    result = tune(model, None, SnapConfig(step=[0.05, 0.001]), data=samples, tolerable_loss=1e-3)
    assert [t.description for t in result.trials[:2]] == ["snap(step=0.05)", "snap(step=0.001)"]
    assert result.goal_met and result.report.raised_layers == ["layer2"]


def test_a_registered_strategy(small, request):
    request.addfinalizer(lambda: strategies.pop("backwards"))

    @nc_onnx.register_strategy("backwards")
    def backwards(search):
        for config in search.configs[::-1] * 2:
            search.run(config)

    result = tune(small[0], None, WIDTHS, eval_fn=scripted(1, 0, 1, 0), strategy="backwards")
    assert [trial.recipe["rtn"]["weight_bits"] for trial in result.trials] == [8, 4, 2]
    assert result.best.number == 2


def test_ranking_gives_the_real_error_of_each_layer_alone(small):
    model, samples = small
    ranking = nc_onnx.rank_layers(model, "dynamic_quant", data=samples[:4])
    assert len(ranking) == 5 and ranking[0].name == "layer2"
    alone = {"dynamic_quant": {"nodes_to_quantize": [ranking[1].name]}}
    decibels = sqnr(model, nc_onnx.quantize(model, None, alone).model, samples[:4])[0]
    assert ranking[1].error == pytest.approx(10 * 10 ** (-decibels / 10), rel=0.05)


def test_ranking_many_layers_takes_a_bounded_number_of_measurements():
    names, calls = tuple(map(str, range(20_000))), []
    harmful = {"5", "777", "19999"}

    def error_of(group):
        calls.append(group)
        return len(harmful.intersection(group)) + 1e-6 * len(group)

    ranking = measured([LayerSensitivity(name, 0, 1) for name in names], error_of)
    assert {layer.name for layer in ranking[:3]} == harmful and len(calls) <= 160


def test_external_data(small, tmp_path):
    model, samples = small
    result = tune(
        model, tmp_path / "out.onnx", PLAIN, data=samples, external_data=True, tolerable_loss=0.03
    )
    assert len(list(tmp_path.glob("*.data"))) == 1 and result.report.raised_layers == ["layer2"]
    assert sqnr(model, onnx.load(result.path), samples)[0] >= 30


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "relativ"},
        {"objective": "cheapest"},
        {"tolerable_loss": float("nan")},
        {"tolerable_loss": None},
        {"max_trials": 0},
        {"time_budget": -1},
        {"strategy": "bayes"},
        {"eval_fn": 3},
        {"eval_fn": len, "metric": "accuracy"},
        {"higher_is_better": False},
        {"metric": "accuracy"},
        {"config": []},
        {"config": {"rtn": {"convert_nchw_to_nhwc": True}}},
        {"data": None},
        {"target": "toaster"},
        {"cluster": ""},
    ],
)
def test_bad_arguments(small, options):
    with pytest.raises((ConfigError, DataError)):
        tune(small[0], **{"data": small[1], **options})


def test_a_killed_run_resumes(small, tmp_path):
    model, samples = small
    options = {"data": samples, "tolerable_loss": 1e-4}
    whole = tune(model, None, PLAIN, eval_fn=(uninterrupted := Fidelity(*small)), **options)
    assert len(whole.trials) > 2
    script = f"""
import os, nc_onnx
from tests.models.tuning_models import Fidelity, as_stored, planted
model, samples = planted(5, (2,))
score = Fidelity(model, samples)
nc_onnx.tune(model, None, {PLAIN}, data=samples, tolerable_loss=1e-4, work_dir={str(tmp_path)!r},
             eval_fn=score, progress=lambda *_: score.calls == 3 and os._exit(9))
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 9
    evaluate = Fidelity(*small)
    for resumes in (1, 2):  # Each scores the float model and the best one again.
        resumed = tune(model, None, PLAIN, eval_fn=evaluate, work_dir=tmp_path, **options)
        assert evaluate.calls == uninterrupted.calls - 3 + 2 * resumes
        assert resumed.model == whole.model
        assert [t.score for t in resumed.trials] == [t.score for t in whole.trials]
    assert len(list(tmp_path.glob("model-*"))) == 1
    with pytest.raises(ConfigError, match="different data"):
        tune(model, data=samples[1:], eval_fn=evaluate, work_dir=tmp_path)
    with pytest.raises(ConfigError, match="different model"):
        tune(planted(4, ())[0], data=samples, eval_fn=evaluate, work_dir=tmp_path)


def test_a_resumed_run_takes_a_new_goal(small, tmp_path):
    tune(small[0], None, WIDTHS, eval_fn=scripted(1, 0.8, 0.9, 1), work_dir=tmp_path)
    evaluate = scripted(1, 1, 0.9)  # The float model, the earlier best, and the new best.
    result = tune(small[0], None, WIDTHS, eval_fn=evaluate, work_dir=tmp_path, tolerable_loss=0.1)
    assert not evaluate.remaining
    assert result.model == nc_onnx.quantize(small[0], None, RTNConfig()).model


def test_the_stored_form_of_a_run(tmp_path):
    state = json.loads((ROOT / "tests/fixtures/tuning_v1.json").read_text())
    model = shutil.copy(ROOT / "tests/fixtures/tuning_v1.onnx", tmp_path)

    def resume(**changes):
        (tmp_path / "tuning.json").write_text(json.dumps({**state, **changes}))
        return tune(model, None, WIDTHS, eval_fn=as_stored, work_dir=tmp_path)

    result = resume()
    assert result.baseline == 1 and result.trials[0].score == 0.5
    (tmp_path / "tuning.json").write_text(json.dumps(state))
    Journal(tmp_path, state["made_for"]).save()
    saved = json.loads((tmp_path / "tuning.json").read_text())
    # The keys of trials and rankings gain the fields that configs have gained.
    assert list(saved["trials"].values()) == list(state["trials"].values())
    assert holds(list(state["rankings"].values()), list(saved["rankings"].values()))
    upgraded = {**state, "version": 3, "baseline_figures": {}, "scoring": {}}
    assert {**saved, "trials": state["trials"], "rankings": state["rankings"]} == upgraded
    assert WIDTHS.expand()[0].to_recipe() == json.loads(next(iter(saved["trials"])))
    assert result.trials[0].seconds == next(iter(state["trials"].values()))["seconds"]
    with pytest.raises(DataError, match="version 99"):
        resume(version=99)
    with pytest.raises(DataError, match="not the state"):
        resume(trials={"{}": {"digest": "../elsewhere"}})


def test_closeness_that_version_1_stored_is_scored_again(small, tmp_path):
    def run():
        return tune(small[0], None, WIDTHS, data=small[1], work_dir=tmp_path, tolerable_loss=1e-3)

    fresh = run()
    state = json.loads((tmp_path / "tuning.json").read_text())
    for entry in state["trials"].values():
        entry["score"] = 1.0
    (tmp_path / "tuning.json").write_text(json.dumps({**state, "version": 1}))
    resumed = run()
    assert not fresh.trials[0].met and resumed.model == fresh.model
    assert [trial.score for trial in resumed.trials] == [trial.score for trial in fresh.trials]


def test_autotune(small):
    model = small[0]
    seen = []

    def evaluate(path, scores):
        seen.append(op_types(onnx.load(path))["MatMulNBits"])
        return scores.pop(0)

    config = TuningConfig([RTNConfig(weight_bits=2), WIDTHS])
    found = autotune(model, config, evaluate, ([1, 0.5, 1],))
    assert seen == [0, 5, 5] and found == nc_onnx.quantize(model, None, RTNConfig()).model
    with pytest.warns(NcOnnxWarning, match="goal was not met"):
        assert autotune(model, config, scripted(1, 0.1, 0.3, 0.2)) is None
    with pytest.warns(NcOnnxWarning, match="goal was not met"):
        assert autotune(model, TuningConfig(WIDTHS, max_trials=2), scripted(1, 0.1, 0.3)) == found
    middle = TuningConfig(WIDTHS, sampler=lambda configs: [1])
    assert autotune(model, middle, scripted(1, 1)) == found
    assert autotune(model, TuningConfig(), scripted(1, 1)) == nc_onnx.quantize(model).model


def test_command(small, tmp_path, monkeypatch, capsys):
    model, samples = small
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    onnx.save(model, "model.onnx")
    x = np.concatenate([sample["x"] for sample in samples])
    labels = np.concatenate([outputs[0].argmax(-1) for outputs in run_all(model, samples)])
    np.savez("labelled.npz", x=x, labels=labels)
    command = ["tune", "model.onnx", "-o", "out.onnx", "--data", "labelled.npz"]

    assert main([*command, "--algo", "static_quant", "--json", "--report", "out.html"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["goal_met"] and "layer2" in report["raised_layers"]
    assert all((64 * trial["score"]).is_integer() for trial in report["trials"])
    assert "layer2" in Path("out.html").read_text() and Path("out.recipe.json").exists()

    Path("tune_scoring.py").write_text("from os.path import getsize as size")
    assert main([*command, "--eval", "tune_scoring:size", "--max-trials", "1"]) == 3
    assert "goal was not met" in capsys.readouterr().err
    assert main([*command, "--eval", "tune_scoring:size", "--lower-is-better"]) == 0
    assert main([*command, "--eval", "tune_scoring:absent"]) == 1
    assert main([*command, "--save-recipe", "model.onnx"]) == 1


@pytest.mark.parametrize("example", ["tuning.py", "adaptor_loop.py"])
def test_example(example, tmp_path):
    command = [sys.executable, ROOT / "examples" / example]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "At higher precision: layer3\n" in done.stdout


@pytest.mark.parametrize(
    "measure", [{"min_layer_sqnr_db": 25, "max_share": 0.5}, {"min_output_sqnr_db": 15}]
)
def test_layers_that_a_recipe_raises_by_itself_are_reported(small, measure):
    model, samples = small
    recipe = {**PLAIN, "mixed_precision": measure}
    report = nc_onnx.quantize(model, None, recipe, data=samples, verify=False).report
    assert report.raised_layers == ["layer2"]
    tuned = tune(model, None, recipe, data=samples, tolerable_loss=0.05)
    assert len(tuned.trials) == 1 and tuned.report.raised_layers == ["layer2"]


def test_a_met_goal_does_not_hide_that_the_model_is_inaccurate(small):
    model, samples = small
    report = tune(model, None, RTNConfig(weight_bits=2), data=samples, tolerable_loss=100).report
    assert report.goal_met and report.shrink > 3 and worst_sqnr_db(report) < 15
    (warning,) = (text for text in report.warnings if "slower" not in text)
    assert "is inaccurate" in warning


def test_layers_are_ranked_on_real_samples_if_there_are_any(small):
    model, samples = small
    with pytest.warns(NcOnnxWarning) as caught:
        autotune(model, TuningConfig(tolerable_loss=0, max_trials=2), Fidelity(model, samples))
    assert sum("ranked on random inputs" in str(each.message) for each in caught) == 1
    report = tune(model, None, "dynamic_quant", eval_data=samples, tolerable_loss=0.005).report
    assert report.raised_layers == ["layer2"] and worst_sqnr_db(report) > 23
    assert not any("random" in text for text in report.warnings)
    with pytest.warns(NcOnnxWarning, match="random data"):
        nc_onnx.rank_layers(model, "rtn", data="random")


@pytest.mark.parametrize("kind", ["eval_fn", "agreement_fn"])
def test_stored_scores_serve_only_a_function_that_gives_them_again(small, tmp_path, kind):
    """The function is one object in both runs. Only a value that it reads has changed."""
    model, samples = small
    limit, fidelity = [10.0], Fidelity(*small)
    functions = {
        "eval_fn": lambda path: float(1 - fidelity(path) < limit[0]),
        "agreement_fn": lambda want, got: np.mean(abs(want[0] - got[0]) < limit[0]),
    }
    options = {"data": samples, "work_dir": tmp_path, "strategy": "grid", kind: functions[kind]}
    assert tune(model, None, "rtn", **options).goal_met
    stored = (tmp_path / "tuning.json").read_bytes()
    limit[0] = 1e-6
    with pytest.raises(ConfigError, match="scoring function was another"):
        tune(model, None, "rtn", **options)
    assert (tmp_path / "tuning.json").read_bytes() == stored


def test_trials_run_again_if_our_own_metric_has_changed(small, tmp_path):
    options = {"data": small[1], "work_dir": tmp_path, "strategy": "grid"}
    first = tune(small[0], None, "rtn", **options)
    state = json.loads((tmp_path / "tuning.json").read_text())
    next(iter(state["trials"].values()))["score"] = 1.0
    (tmp_path / "tuning.json").write_text(json.dumps(state))
    again = tune(small[0], None, "rtn", **options)
    assert again.best.score == first.best.score and not again.goal_met


def test_a_size_goal_gets_the_size_search():
    model, samples = planted(5, ())
    size = nc_onnx.quantize(model, None, "rtn", verify=False).report.quantized_bytes - 1000
    goal = {"max_bytes": size, "tolerable_loss": None, "objective": "most_accurate"}
    result = tune(model, data=samples, **goal)
    assert result.goal_met and result.model.ByteSize() <= size


def test_trials_run_again_for_a_function_that_agrees_only_on_the_best(small, tmp_path):
    def lenient(path):
        return 1.0 if as_stored(path) == 0.5 else as_stored(path)

    options = {"work_dir": tmp_path, "strategy": "grid", "objective": "smallest"}
    assert tune(small[0], None, WIDTHS, eval_fn=as_stored, **options).best.number == 2
    assert tune(small[0], None, WIDTHS, eval_fn=lenient, **options).best.number == 1


def test_an_interrupted_search_that_met_no_goal_keeps_the_earlier_output(small, tmp_path):
    (output := tmp_path / "out.onnx").write_bytes(b"earlier")
    result = tune(small[0], output, WIDTHS, eval_fn=scripted(1, 0.1, KeyboardInterrupt()))
    assert output.read_bytes() == b"earlier" and result.path.name == "out.interrupted.onnx"
    assert onnx.load(result.path) == result.model and result.recipe_path.exists()
