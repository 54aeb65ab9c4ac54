"""A folder's verdict has the doubts of its files, and the checks of those beside its chain."""

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.plugin import Target
from nc_onnx.tuning import Experiment
from tests.models.applications import build, normal, session, weight
from tests.run.test_entry_points import Refusing


def dense(source, result, seed):
    text = "g (float[b, 64] {0}) => (float[b, 64] {1}) {{ p = MatMul({0}, W) {1} = Tanh(p) }}"
    model = build(text.format(source, result), W=weight(seed))
    for node in model.graph.node:
        node.name = ""
    return model


@pytest.fixture
def pair(tmp_path):
    """A folder of two models, and a function that records the second reading the first."""
    (folder := tmp_path / "app").mkdir()
    onnx.save(dense("x", "hidden", 1), folder / "first.onnx")
    onnx.save(dense("hidden", "y", 2), folder / "second.onnx")

    def recorded(samples):
        with nc_onnx.record(tmp_path / "calls"):
            first, second = session(folder / "first.onnx"), session(folder / "second.onnx")
            for x in samples:
                second.run(None, {"hidden": first.run(None, {"x": x[None]})[0]})
        return tmp_path / "calls"

    return folder, recorded


@pytest.mark.parametrize("bits", [8, 2])
def test_one_repeated_input_neither_passes_nor_condemns_a_chain(pair, bits):
    folder, recorded = pair
    calls = recorded(np.repeat(normal(0, 1, 64), 16, 0))
    report = nc_onnx.quantize(folder, None, {"rtn": {"weight_bits": bits}}, data=calls).report
    assert report.verdict == "unverified" and "differ" in report.reason.partition(", but ")[2]


def test_a_chain_that_its_target_refuses_is_unverified(pair):
    folder, recorded = pair
    target = Target("refusing", "runs nothing", {"reduce_range": True}, runtime=Refusing)
    calls = recorded(normal(0, 16, 64))
    report = nc_onnx.quantize(folder, None, "dynamic_quant", data=calls, target=target).report
    assert report.verdict == "unverified" and "does not run the model" in report.reason
    assert sum("no kernel" in text for text in report.warnings) == 2


def test_a_file_beside_the_chain_has_a_say(tmp_path):
    onnx.save(dense("x", "last_hidden_state", 1), tmp_path / "encoder.onnx")
    onnx.save(dense("encoder_hidden_states", "y", 2), tmp_path / "decoder.onnx")
    onnx.save(dense("z", "score", 3), tmp_path / "other.onnx")
    data = {"encoder.onnx": normal(0, 16, 64), "other.onnx": normal(1, 16, 64)}
    config = {"other.onnx": {"rtn": {"weight_bits": 2}}}
    report = nc_onnx.quantize(tmp_path, None, config, data=data).report
    assert report.checks[0].verdict == "accurate"
    assert report.verdict == "inaccurate" and report.reason.startswith("other.onnx")
    # Our own generation says nothing of whether the user's program runs that file.
    del data["other.onnx"]
    assert nc_onnx.quantize(tmp_path, None, config, data=data).report.verdict == "unverified"


@pytest.mark.parametrize("config", [None, {"first.onnx": "auto"}], ids=["one config", "by file"])
def test_several_models_get_the_higher_floor_whatever_their_nodes_are_called(pair, config):
    folder, recorded = pair
    calls = recorded(normal(0, 16, 64))
    recipe = nc_onnx.quantize(folder, None, config, data=calls, verify=False).report.recipe
    assert recipe["first.onnx"]["mixed_precision"]["min_output_sqnr_db"] == 28


def test_kinds_that_a_recipe_states_reach_the_chain(pair):
    folder, recorded = pair
    calls = recorded(normal(0, 16, 64))
    config = {"dynamic_quant": {}, "judge": {"output_kinds": {"y": "logits"}}}
    first = nc_onnx.quantize(folder, None, config, data=calls).report
    again = nc_onnx.quantize(folder, None, first.recipe, data=calls).report
    assert {report.checks[0].findings[0].kind for report in (first, again)} == {"logits"}


def test_a_tuned_folder_is_a_tuning_result(pair):
    folder, recorded = pair
    figures = {"top1": 1.0, "top5": 2.0}
    options = {"eval_fn": lambda path: figures, "score": "top1"}
    result = nc_onnx.tune(
        folder, None, "dynamic_quant", data=recorded(normal(0, 16, 64)), **options
    )
    assert isinstance(result, nc_onnx.TuningResult) and result.baseline_figures == figures


def test_an_experiment_judges_a_folder_as_a_chain(pair, tmp_path):
    folder, recorded = pair
    experiment = Experiment(folder, recorded(normal(0, 16, 64)))
    good, bad = (experiment.build({"rtn": {"weight_bits": bits}}) for bits in (8, 2))
    good.save(tmp_path / "good")
    assert experiment.judge(tmp_path / "good") == experiment.judge(good)
    assert 0 < 100 * experiment.judge(good) < experiment.judge(bad)


def test_a_quantized_folder_that_lacks_a_model_is_unverified(pair, tmp_path):
    folder, _ = pair
    samples = normal(0, 16, 64)
    nc_onnx.quantize(folder, out := tmp_path / "out", "dynamic_quant")
    assert nc_onnx.compare(folder, out, data=samples).verdict == "accurate"
    (out / "second.onnx").unlink()
    report = nc_onnx.compare(folder, out, data=samples)
    assert report.verdict == "unverified" and "has no second.onnx" in report.reason


def test_an_axis_need_be_in_one_file_only(pair):
    folder, _ = pair
    other = dense("z", "score", 3)
    for value in (*other.graph.input, *other.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "rows"
    onnx.save(other, folder / "other.onnx")
    parts = nc_onnx.quantize(folder, None, "rtn", axes={"rows": 4}).parts
    sizes = {n: p.model.graph.input[0].type.tensor_type.shape.dim[0] for n, p in parts.items()}
    assert sizes["other.onnx"].dim_value == 4 and sizes["first.onnx"].dim_param == "b"
    with pytest.raises(nc_onnx.ConfigError, match="no free axis"):
        nc_onnx.quantize(folder, None, "rtn", axes={"nowhere": 4})


@pytest.mark.parametrize("entry", ["tune", "Experiment"])
def test_a_chain_that_only_eval_data_shows_is_verified_as_a_chain(pair, entry):
    folder, recorded = pair
    calls, config = recorded(normal(0, 16, 64)), {"rtn": {"weight_bits": 8}}
    if entry == "tune":
        report = nc_onnx.tune(folder, None, config, eval_data=calls, strategy="grid").report
    else:
        report = Experiment(folder, eval_data=calls).build(config, verify=True).report
    assert report.reason == nc_onnx.quantize(folder, None, config, data=calls).report.reason
    assert "as a chain" in report.reason


def test_a_folder_resumes_with_a_goal_that_changes_its_first_file(pair, tmp_path):
    folder, _ = pair
    samples = normal(0, 16, 64)

    def run(place):
        hidden = session(place / "first.onnx").run(None, {"x": samples})[0]
        return session(place / "second.onnx").run(None, {"hidden": hidden})[0]

    def score(place):
        return 1 - np.square(run(type(folder)(place)) - run(folder)).mean()

    options = {"eval_fn": score, "strategy": "grid", "work_dir": tmp_path / "work"}
    widths = nc_onnx.RTNConfig(weight_bits=[2, 8])
    assert nc_onnx.tune(folder, None, widths, tolerable_loss=0.9, **options).best.loss > 0.01
    result = nc_onnx.tune(folder, tmp_path / "out", widths, tolerable_loss=0.001, **options)
    assert result.goal_met and result.best.score == pytest.approx(score(tmp_path / "out"))


def test_a_copied_file_is_held_to_the_target_and_gets_the_axes(pair, tmp_path):
    folder, _ = pair
    quantized = nc_onnx.quantize(dense("z", "score", 3), None, {"rtn": {"weight_bits": 8}}).model
    onnx.save(quantized, folder / "other.onnx")
    options = {"config": "dynamic_quant", "data": normal(0, 16, 64)}
    assert nc_onnx.quantize(folder, **options).report.verdict == "accurate"
    report = nc_onnx.quantize(folder, min_runtime="1.17", **options).report
    assert report.verdict == "unverified" and report.reason.startswith("other.onnx")
    nc_onnx.quantize(folder, tmp_path / "out", axes={"b": 4}, **options)
    assert session(tmp_path / "out/other.onnx").get_inputs()[0].shape == [4, 64]

    class RefusingBlocks(Refusing):
        def open(self, model):
            has_blocks = any(node.op_type == "MatMulNBits" for node in model.graph)
            return super().open(model) if has_blocks else self.open_plain(model)

    target = Target("picky", "has no blocks", {"reduce_range": True}, runtime=RefusingBlocks)
    assert "does not run it" in nc_onnx.quantize(folder, target=target, **options).report.reason


def test_an_output_that_is_fed_back_counts_in_a_chain(tmp_path):
    text = """g (float[b, 64] x, float[b, 64] before) => (float[b, 64] y, float[b, 64] total) {
        y = MatMul(x, A) step = MatMul(x, B) total = Add(before, step) }"""
    for name, gain in (("float", 1), ("out", 1.1)):
        (tmp_path / name).mkdir()
        onnx.save(build(text, A=weight(0), B=gain * weight(1)), tmp_path / name / "sum.onnx")
        onnx.save(dense("x", "z", 2), tmp_path / name / "other.onnx")
    with nc_onnx.record(tmp_path / "calls"):
        adder, other = (session(tmp_path / "float" / n) for n in ("sum.onnx", "other.onnx"))
        total = np.zeros((1, 64), np.float32)
        for x in normal(0, 32, 1, 64):
            total = adder.run(None, {"x": x, "before": total})[1]
            other.run(None, {"x": x})
    folders = tmp_path / "float", tmp_path / "out"
    report = nc_onnx.compare(*folders, data=tmp_path / "calls")
    assert report.verdict == "unverified" and "--output-kind total=" in report.reason
    for kind, verdict in (("state", "accurate"), ("numbers", "inaccurate")):
        report = nc_onnx.compare(*folders, data=tmp_path / "calls", output_kinds={"total": kind})
        assert report.verdict == verdict
