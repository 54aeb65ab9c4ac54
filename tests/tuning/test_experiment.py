"""An Experiment gives what quantize gives, and repeats as little work as it can."""

import numpy as np
import pytest

import nc_onnx
from nc_onnx import testing
from nc_onnx.plugin import Stage, register_stage
from nc_onnx.tuning import Experiment


@pytest.fixture
def rounded():
    """The layers that each run of the ROUND stage was given."""
    seen = []

    @register_stage("watch", Stage.ROUND)
    def watch(context, config):
        seen.append([layer.name for layer, _ in context.select(config)])

    yield seen
    del nc_onnx.algos_mapping["watch"]


def alone(config):
    model, samples = testing.mlp()
    return nc_onnx.quantize(model, config=config, data=samples, verify=False).model


def test_only_layers_on_a_new_grid_are_rounded_again(rounded):
    experiment = Experiment(*testing.mlp())
    overrides = [
        {},
        {"y": {"weight_bits": 8}},
        {"y": {"weight_bits": 8}, "first": {"weight_bits": 2}},
    ]
    configs = [{"hqq": {"local": local}, "watch": {}} for local in (*overrides, overrides[1])]
    models = [experiment.build(config).model for config in configs]
    assert rounded == [["first", "second", "y"], ["y"], ["first"]]
    assert models == [alone(config) for config in configs]


def test_raised_layers_build_on_an_earlier_fit():
    steps = []
    experiment = Experiment(*testing.mlp(), progress=lambda step, *_: steps.append(step))
    first = experiment.build({"dynamic_quant": {}, "smooth_quant": {}})
    steps.clear()
    second = experiment.build(first.report.recipe | {"mixed_precision": {"layers": {"y": "fp32"}}})
    assert "smooth_quant: rewrite" not in steps
    assert second.report.raised_layers == ["y"]
    assert experiment.judge(second) < experiment.judge(first)


@pytest.mark.parametrize(
    "then",
    [
        {"gptq": {"percdamp": 0.5}},
        {"gptq": {"local": {"y": "fp32"}}},
        {"gptq": {"local": {"y": {"actorder": False}}}},
        {"gptq": {}, "awq": {}},
    ],
    ids=str,
)
def test_any_other_change_is_fitted_anew(then):
    experiment = Experiment(*testing.mlp())
    experiment.build("gptq")
    assert experiment.build(then).model == alone(then)


def test_calibration_is_not_repeated():
    steps = []
    experiment = Experiment(*testing.mlp(), progress=lambda step, *_: steps.append(step))
    experiment.build({"static_quant": {"calibrate_method": "mse"}})
    assert "Calibrating" in steps
    steps.clear()
    experiment.build({"static_quant": {"calibrate_method": "entropy", "per_channel": False}})
    assert "Calibrating" not in steps


def test_the_judge_uses_the_evaluation_samples_and_takes_any_model():
    model, samples = testing.mlp(12)
    experiment = Experiment(model, samples[:8], eval_data=samples[8:])
    result = experiment.build("gptq")
    (found,) = nc_onnx.compare(model, result.model, data=samples[8:]).checks[0].findings
    expected = found.figures["loss"].value
    assert experiment.judge(result) == experiment.judge(result.model) == pytest.approx(expected)
    assert experiment.judge(result) > Experiment(model, samples[:8]).judge(result)
    assert experiment.judge(model) == 0


def test_the_judge_follows_a_function_of_the_callers():
    def agreement(wanted, found):
        return 1.0 if np.array_equal(wanted[0], found[0]) else 0.75

    strict, plain = Experiment(*testing.mlp(), agreement_fn=agreement), Experiment(*testing.mlp())
    result = plain.build({"rtn": {"weight_bits": 8}})
    assert strict.judge(result) > 100 * plain.judge(result) > 0


def test_refusals():
    model, samples = testing.mlp()
    with pytest.raises(nc_onnx.DataError, match="accuracy needs samples"):
        Experiment(model).judge(model)
    with pytest.raises(nc_onnx.ConfigError, match="alternatives"):
        Experiment(model).build({"rtn": {"weight_bits": [4, 8]}})
    with pytest.raises(nc_onnx.ConfigError, match="calibration_data_reader"):
        Experiment(model).build(nc_onnx.StaticQuantConfig(samples))
