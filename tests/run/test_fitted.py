"""One fit serves many choices of forms, and every part of a sum has its effect."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nc_onnx
from nc_onnx import ConfigError, GPTQConfig, ONNXRTAugment
from nc_onnx.ops.targets import TARGETS
from nc_onnx.plugin import Stage, Target, register_stage, register_target
from nc_onnx.precision.budget import Budget
from nc_onnx.precision.ladder import Ladder, Move, Point
from tests.models import networks
from tests.models.builder import GraphBuilder, sqnr, worst_sqnr_db
from tests.models.processors import without_vnni
from tests.models.tuning_models import planted

WITH_SHARE = {"static_quant": {}, "mixed_precision": {"max_share": 0.1}}


def quantize(case, config, **options):
    return nc_onnx.quantize(case[0], None, config, data=case[1], **{"verify": False, **options})


def decibels(case, config):
    return sqnr(case[0], quantize(case, config).model, case[1])[0]


def correlated():
    g = GraphBuilder()
    g.linear(g.op("Relu", [g.linear("x", "hidden", 64, 64)], "active"), "y", 64, 64)
    model, _ = g.case((64, 64), {"y": (64, 64)})
    mixing = g.normal(16, 64) * np.geomspace(0.2, 5, 64, dtype="f")
    return model, [{"x": g.normal(64, 16) @ mixing} for _ in range(4)]


@pytest.fixture
def own_step():
    yield "own_step"
    nc_onnx.algos_mapping.pop("own_step", None)


def test_a_ladder_rewrites_once_and_rounds_only_what_changed(own_step):
    (model, samples), rewrites, rounded = planted(6, (2,)), [], []
    register_stage(own_step, Stage.REWRITE)(lambda context, config: rewrites.append(1))
    register_stage(own_step, Stage.ROUND)(
        lambda context, config: rounded.append([x.name for x, _ in context.select(config)])
    )

    def raise_some(search):
        first = search.run({own_step: {}, "static_quant": {}, "gptq": {}})
        search.run(search.raised(first, {"layer2": "blockwise"}))
        search.run(search.raised(first, {"layer2": "blockwise", "layer4": "float_compute"}))
        search.run(search.raised(first, {"layer1": "fp32"}))
        assert len(rewrites) == 1 and rounded[1:] == [["layer2"], ["layer4"]]

    result = nc_onnx.tune(model, data=samples, strategy=raise_some)
    assert len(result.trials) == 4 and not any(trial.error for trial in result.trials)
    assert result.model == quantize((model, samples), result.config).model


def test_every_calibration_run_is_onnxrtaugments(monkeypatch):
    def refuse(*arguments):
        raise LookupError

    monkeypatch.setattr(ONNXRTAugment, "read_tensors", refuse)
    for config in ("static_quant", "gptq", "awq"):
        with pytest.raises(LookupError):
            quantize(networks.mlp(), config)


def test_the_forms_for_cpu_vnni_are_the_same_without_vnni(monkeypatch):
    g = GraphBuilder()
    weights = [g.const(name, g.rng.uniform(0.5, 1, (64, 64)) / 48) for name in "vw"]
    hidden = g.op("Tanh", [g.op("MatMul", ["x", weights[0]], "first")], "hidden")
    g.op("MatMul", [hidden, weights[1]], "y")
    model, _ = g.case((8, 64), {"y": (8, 64)})
    case = model, [{"x": g.rng.uniform(0.5, 1, (8, 64)).astype("f")} for _ in range(4)]
    config = {
        "static_quant": {"reduce_range": False},
        "mixed_precision": {"min_output_sqnr_db": 30},
    }
    without_vnni(monkeypatch)
    assert quantize(case, config, target="cpu").report.raised_layers
    assert not quantize(case, config, target="cpu-vnni").report.raised_layers


def test_naming_layers_keeps_the_floor():
    (model, samples), trials = planted(36, (2,)), []

    def one_more(search):
        trials.append(search.run({"static_quant": {}, "mixed_precision": {}}))
        trials.append(search.run(search.raised(trials[0], {"layer0": "fp32"})))

    nc_onnx.tune(model, data=samples, strategy=one_more)
    assert trials[1].loss < 1.1 * trials[0].loss
    model, samples = planted(5, (2,))
    assert nc_onnx.tune(model, None, WITH_SHARE, data=samples, tolerable_loss=1e-3).goal_met


def test_the_config_that_a_warning_suggests_helps():
    case = planted(5, (1, 2))
    for sample in case[1]:
        sample["x"] /= 4
    warnings = quantize(case, WITH_SHARE, verify=True).report.warnings
    (warning,) = (text for text in warnings if "inaccurate" in text)
    suggested = {**WITH_SHARE, **json.loads(warning[warning.index("{") :])}
    assert decibels(case, suggested) > decibels(case, WITH_SHARE) + 3


@pytest.mark.parametrize("other", [{"static_quant": {}}, {"awq": {"weight_bits": 8}}], ids=str)
def test_a_default_that_was_asked_for_is_not_overruled_in_silence(other):
    case, first = correlated(), nc_onnx.BaseConfig.from_dict(other)
    with pytest.raises(ConfigError, match="weight_bits=4 would have no effect"):
        quantize(case, first + GPTQConfig(weight_bits=4))
    agreeing = quantize(case, first + GPTQConfig(per_channel=True))
    assert quantize(case, agreeing.report.recipe).model == agreeing.model


@pytest.mark.parametrize("other", ["gptq", "adaround"])
def test_rounding_counts_beside_hqq(other):
    case = correlated()
    assert decibels(case, {"hqq": {}, other: {}}) > decibels(case, "hqq") + 1


def test_a_step_registered_at_start_up_replaces_the_built_in_one(tmp_path):
    onnx.save(networks.mlp()[0], tmp_path / "model.onnx")
    script = """
import nc_onnx
from nc_onnx.plugin import Stage, register_stage
register_stage("hqq", Stage.ROUND)(lambda context, config: print("my step ran"))
import nc_onnx_algorithms
nc_onnx.quantize("model.onnx", config="hqq", verify=False)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.stdout.strip() == b"my step ran", done.stderr


def test_a_target_works_as_an_object_and_by_its_registered_name(request):
    case, target = correlated(), Target("Mine", "my processor", {"reduce_range": True})
    result = quantize(case, None, target=target, verify=True)
    assert result.report.target == "Mine" and worst_sqnr_db(result.report) > 20
    register_target(target)
    request.addfinalizer(lambda: TARGETS.pop("Mine"))
    assert quantize(case, None, target="mine").model == result.model
    assert nc_onnx.tune(case[0], data=case[1], target=target).report.target == "Mine"


def test_tune_reports_the_layer_errors_that_quantize_reports():
    case, config = correlated(), {"smooth_quant": {}, "dynamic_quant": {}}
    tuned = nc_onnx.tune(case[0], None, config, data=case[1], tolerable_loss=1)
    assert tuned.report.layer_errors == quantize(case, config).report.layer_errors != []


def test_the_output_floor_acts_after_argmax():
    model, samples = planted(5, (1, 2))
    last = model.graph.output[0].name
    model.graph.node.append(onnx.helper.make_node("ArgMax", [last], ["best"], axis=1))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("best", 7, [8, 1]))
    config = {"static_quant": {}, "mixed_precision": {"min_output_sqnr_db": 25}}
    assert {"layer1", "layer2"} <= set(quantize((model, samples), config).report.raised_layers)


@pytest.mark.parametrize(("quantizer", "form"), [("static_quant", "static"), ("rtn", "weight")])
def test_the_default_recipe_takes_the_users_quantizer(quantizer, form):
    report = quantize(correlated(), {"auto": {}, quantizer: {}}).report
    assert all(layer.form.startswith(form) for layer in report.layers)


def test_one_thread_gives_the_same_model():
    case = networks.resnet()
    assert quantize(case, "static_quant", threads=1).model == quantize(case, "static_quant").model
    with pytest.raises(ConfigError, match="threads"):
        quantize(case, "rtn", threads=-1)


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.floats(1e-3, 1), min_size=1, max_size=40), st.floats(0.01, 0.99))
def test_the_ladder_meets_a_limit_with_few_trials_and_nearly_the_fewest_moves(gains, share):
    gains, total = sorted(gains, reverse=True), sum(gains)
    moves = [Move(str(index), "fp32", gain, 1) for index, gain in enumerate(gains)]
    ladder = Ladder(
        moves, lambda choice: Point(choice, sum(gains[len(choice) :])), Point({}, total)
    )
    found = ladder.climb(Budget(share * total))
    fewest = next(n for n in range(41) if sum(gains[n:]) <= share * total * (1 + 1e-9))
    assert fewest <= len(found.choice) <= fewest * 8 / 7 + 1 and len(ladder.points) <= 9
