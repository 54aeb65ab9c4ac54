"""Every entry point opens a model and verifies it in the same way, as a file and as a folder."""

import json
import warnings

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.cli import main
from nc_onnx.compat import neural_compressor, quark
from nc_onnx.ops.targets import TARGETS
from nc_onnx.plugin import Runtime, Target, register_target
from nc_onnx.tuning import Experiment
from tests.models.applications import build, normal, session, weight

WIDE = "g (float[b, 64] x) => (float[b, 64] y) { h = MatMul(x, W) y = Tanh(h) }"
BRANCHING = """g (float[b, 64] x) => (float[b, 64] y) {
    peak = ReduceMax<keepdims = 0>(x)
    is_loud = Greater(peak, limit)
    y = If(is_loud) <then_branch = t () => (float[b, 64] p) { p = MatMul(x, V) },
                     else_branch = e () => (float[b, 64] q) { q = MatMul(x, W) }> }"""


class Refusing(Runtime):
    product = "the device"
    stands_in = False

    def open(self, model):
        raise nc_onnx.ModelError("It has no kernel for this.")


def plain():
    return build(WIDE, W=weight(0))


def overfitting():
    """Far more inputs than samples, so that fitted rounding is good on the samples alone."""
    return build(WIDE.replace("64", "512"), W=normal(3, 512, 512) / 512**0.5)


def branching():
    return build(BRANCHING, V=weight(0), W=weight(1), limit=np.float32(100))


SAMPLES = normal(0, 32, 64)
COARSE = {"static_quant": {"weight_range_bits": 2}}
# The model, its samples, the config, the target, the verdict, and words of a warning.
SCENES = {
    "good": (plain, SAMPLES, "static_quant", "cpu", "accurate", ""),
    "ruined": (plain, SAMPLES, COARSE, "cpu", "inaccurate", "The most error"),
    "repeats": (plain, np.repeat(SAMPLES[:1], 16, 0), "static_quant", "cpu", "unverified", ""),
    "branch": (branching, SAMPLES, "static_quant", "cpu", "accurate", "then branch"),
    "refused": (plain, SAMPLES, "static_quant", "refusing", "unverified", "no kernel"),
}


@pytest.fixture
def refusing_target():
    register_target(Target("refusing", "runs nothing", {"reduce_range": True}, runtime=Refusing))
    yield
    TARGETS.pop("refusing")


def told(report):
    """The verdict and the warnings, but for those about speed, which depend on the clock."""
    if not isinstance(report, dict):
        report = report.to_dict()
    return report["verdict"], [text for text in report["warnings"] if "slower" not in text]


def command(capsys, *words):
    capsys.readouterr()
    main([*map(str, words), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("as_folder", [False, True], ids=["file", "folder"])
@pytest.mark.parametrize("scene", SCENES)
def test_all_entry_points_give_one_verdict(scene, as_folder, tmp_path, capsys, refusing_target):
    make, samples, config, target, verdict, words = SCENES[scene]
    (tmp_path / "float").mkdir()
    onnx.save(make(), file := tmp_path / "float/model.onnx")
    np.save(data := tmp_path / "x.npy", samples)
    nc_onnx.config.as_config(config).to_json_file(recipe := tmp_path / "recipe.json")
    model, output = (file.parent, tmp_path / "out") if as_folder else (file, tmp_path / "out.onnx")
    options = {"data": data, "target": target}
    any_loss = {"tolerable_loss": 1e6, "strategy": "grid"}
    flags = "--data", data, "--target", target
    writing = *flags, "--config", recipe, "-o"

    expected = told(nc_onnx.quantize(file, None, config, **options).report)
    assert expected[0] == verdict and words in " ".join(expected[1])
    reports = {
        "quantize": nc_onnx.quantize(model, output, config, **options).report,
        "tune": nc_onnx.tune(model, None, config, **options, **any_loss).report,
        "Experiment": Experiment(model, **options).build(config, verify=True).report,
        "the quantize command": command(capsys, "quantize", model, *writing, output),
        "the tune command": command(
            capsys, "tune", model, *writing, output, "--tolerable-loss=1e6"
        ),
        "batch": command(capsys, "batch", model, *writing, tmp_path / "many")["models"][0][
            "report"
        ],
    }
    assert {name: told(report) for name, report in reports.items()} == dict.fromkeys(
        reports, expected
    )

    # compare knows neither the recipe, which its advice would extend, nor what calibration saw.
    def without_advice(found):
        return found[0], [text.partition("; 32 samples")[0] for text in found[1]]

    for report in (
        nc_onnx.compare(model, output, **options),
        command(capsys, "compare", model, output, *flags),
    ):
        assert without_advice(told(report)) == without_advice(expected)

    if target == "cpu":
        with_data = nc_onnx.config.as_config(config).parts[0]
        with warnings.catch_warnings(record=True) as issued:
            warnings.simplefilter("always")
            reader = {"calibration_data_reader": samples}
            neural_compressor.quantize(model, output, with_data.replace(**reader))
        assert told({"verdict": verdict, "warnings": [str(w.message) for w in issued]}) == expected


@pytest.mark.parametrize("as_folder", [False, True], ids=["file", "folder"])
def test_tune_holds_out_the_samples_that_quantize_holds_out(as_folder, tmp_path):
    onnx.save(overfitting(), file := tmp_path / "model.onnx")
    model, samples = tmp_path if as_folder else file, normal(0, 32, 512)
    config = {"gptq": {"weight_bits": 3}}
    direct = nc_onnx.quantize(model, None, config, data=samples).report
    tuned = nc_onnx.tune(model, None, config, data=samples, strategy="grid").report
    built = Experiment(model, samples).build(config, verify=True).report
    assert direct.verdict != "accurate" and "held out" in str(direct)
    assert {(r.verdict, r.reason) for r in (tuned, built)} == {(direct.verdict, direct.reason)}


def test_quark_reports_what_quantize_reports(tmp_path):
    onnx.save(branching(), file := tmp_path / "model.onnx")
    np.save(data := tmp_path / "x.npy", normal(0, 32, 64))
    config = quark.QuantizationConfig(print_summary=False)
    quantizer = quark.ModelQuantizer(quark.Config(global_quant_config=config))
    quantizer.quantize_model(file, calibration_data_path=data)
    report = quantizer.report
    again = nc_onnx.quantize(file, None, report.recipe, data=data, target=report.target).report
    assert told(report) == told(again) and report.warnings


def by_tune(model, data, **options):
    return nc_onnx.tune(model, None, "static_quant", data=data, strategy="grid", **options)


def by_experiment(model, data, **options):
    experiment = Experiment(model, data, **options)
    result = experiment.build("static_quant", verify=True)
    assert 0 < experiment.judge(result) < 0.05
    return result


@pytest.mark.parametrize("entry", [by_tune, by_experiment])
@pytest.mark.parametrize(
    "options",
    [{"min_runtime": "1.17"}, {"axes": {"b": 2}}, {"integer_io": True}, {"in_memory": True}],
    ids=lambda options: next(iter(options)),
)
def test_an_option_gives_the_same_model_everywhere(entry, options, tmp_path):
    onnx.save(plain(), file := tmp_path / "model.onnx")
    samples = normal(0, 32, 64)
    direct = nc_onnx.quantize(file, None, "static_quant", data=samples, **options)
    in_folder = nc_onnx.quantize(tmp_path, None, "static_quant", data=samples, **options)
    other = entry(file, samples, **options)
    assert other.model == direct.model == in_folder.parts["model.onnx"].model
    assert other.report.reason == direct.report.reason


def test_an_evaluation_runs_a_trial_with_integer_inputs_as_it_runs_the_float_model():
    model, samples = plain(), normal(0, 32, 64)
    want = session(model).run(None, {"x": samples})[0]

    def score(path):
        got = session(onnx.load(path)).run(None, {"x": samples})[0]
        return 1 - np.square(got - want).sum() / np.square(want).sum()

    result = by_tune(model, samples, eval_fn=score, integer_io=True)
    assert result.goal_met and 0.99 < result.best.score < 1
    assert result.model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
    assert result.best.bytes == result.model.ByteSize()


def test_tuning_in_memory_writes_no_temporary_file(monkeypatch):
    monkeypatch.setattr("tempfile.gettempdir", None)
    monkeypatch.setattr("nc_onnx.runtime.spool.MEMORY_BUDGET", 0)
    assert nc_onnx.tune(plain(), data=normal(0, 32, 64), in_memory=True).goal_met
    with pytest.raises(nc_onnx.ConfigError, match="eval_fn needs models on disk"):
        nc_onnx.tune(plain(), eval_fn=len, in_memory=True)


def test_compare_doubts_a_model_that_the_named_release_cannot_load():
    model, samples = plain(), normal(0, 32, 64)
    quantized = nc_onnx.quantize(model, None, {"rtn": {"weight_bits": 8}}, verify=False).model
    assert nc_onnx.compare(model, quantized, data=samples).verdict == "accurate"
    report = nc_onnx.compare(model, quantized, data=samples, min_runtime="1.17")
    assert report.verdict == "unverified" and "1.17 must run it" in report.reason
    with pytest.raises(nc_onnx.ModelError, match="float model first"):
        nc_onnx.compare(quantized, model, data=samples)


def test_stated_kinds_alone_mean_the_default_recipe_everywhere():
    config, samples = {"judge": {"output_kinds": {"y": "numbers"}}}, normal(0, 16, 64)
    direct = nc_onnx.quantize(plain(), None, config, data=samples)
    assert nc_onnx.tune(plain(), None, config, data=samples, strategy="grid").model == direct.model
    assert Experiment(plain(), samples).build(config).model == direct.model


@pytest.mark.parametrize("extra", [{"integer_io": True}, {"bias_correction": {}}], ids=str)
def test_a_budget_leaves_room_for_what_is_added_after_its_search(extra, tmp_path):
    text = (
        "g (float[b, 64] x) => (float[b, 64] y) { h = MatMul(x, V) r = Relu(h) y = MatMul(r, W) }"
    )
    model, samples = build(text, V=weight(0), W=weight(1)), normal(0, 16, 64)
    first = nc_onnx.quantize(model, None, {"auto": {"max_bytes": 8000}}, data=samples, verify=False)
    budget = first.model.ByteSize()
    in_config = {} if "integer_io" in extra else extra
    options = extra if "integer_io" in extra else {}
    config = {"auto": {"max_bytes": budget}, **in_config}
    result = nc_onnx.quantize(model, tmp_path / "out.onnx", config, data=samples, **options)
    assert 0.7 * budget < result.path.stat().st_size <= budget


def test_a_dry_run_takes_every_word_for_data(tmp_path, capsys):
    onnx.save(plain(), file := tmp_path / "model.onnx")
    line = ["batch", str(file), "-o", str(tmp_path / "out"), "--dry-run", "--data"]
    assert [main([*line, data]) for data in ("random", "generated", "missing.npy")] == [0, 0, 1]


@pytest.mark.parametrize("sides", ["inputs", "outputs"])
def test_compare_refuses_integers_whose_scale_it_cannot_know(sides):
    quantized = nc_onnx.quantize(
        plain(), None, "static_quant", data=SAMPLES, integer_io=sides
    ).model
    with pytest.raises(nc_onnx.ModelError, match="does not say their scale"):
        nc_onnx.compare(plain(), quantized, data=SAMPLES)


def test_an_experiment_shares_statistics_only_among_equal_samples():
    experiment = Experiment(plain(), SAMPLES)
    for fields in ({"calibration_sampling_size": 1}, {}, {"calibration_sampling_size": 2}):
        config = {"static_quant": fields}
        direct = nc_onnx.quantize(plain(), None, config, data=SAMPLES, verify=False)
        assert experiment.build(config).model == direct.model


def test_a_job_writes_a_folder_again_and_a_dry_run_checks_the_options(tmp_path):
    (tmp_path / "float").mkdir()
    onnx.save(plain(), tmp_path / "float/model.onnx")
    (job := tmp_path / "job.json").write_text('{"models": [{"input": "float", "output": "out"}]}')
    extras = [], [], ["--skip-existing"], ["--dry-run", "--min-runtime", "banana"]
    assert [main(["job", str(job), *extra]) for extra in extras] == [0, 0, 0, 1]
