import itertools
import json
import platform
import shutil

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nc_onnx
from nc_onnx import ConfigError, DataError, NcOnnxWarning, Report, RTNConfig, TuningError, tune
from nc_onnx.cli import main
from nc_onnx.tuning import Goal, Trial
from nc_onnx.tuning.goal import pareto_front
from nc_onnx.tuning.speed import Timing
from tests.models.tuning_models import Clock, as_stored, planted, scripted
from tests.paths import ROOT

WIDTHS = RTNConfig(weight_bits=[2, 4, 8])
FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture(scope="module")
def model():
    return planted(2, ())[0]


def grid(model, *scores, **options):
    return tune(model, None, WIDTHS, eval_fn=scripted(*scores), strategy="grid", **options)


def test_the_fastest_model_that_meets_the_goal_wins(model, monkeypatch):
    Clock(monkeypatch, {2: 2, 4: 4, 8: 5})
    result = grid(model, 1, 0.5, 0.995, 0.999, objective="fastest")
    assert result.best.number == 2 and result.goal_met
    assert [t.speedup for t in result.trials] == pytest.approx([5, 2.5, 2])
    assert [t.latency_ms for t in result.report.trials] == pytest.approx([2, 4, 5])


def test_of_two_equally_fast_models_the_more_accurate_wins(model, monkeypatch):
    Clock(monkeypatch, {2: 9, 4: 4, 8: 4.05})
    assert grid(model, 1, 1, 0.995, 0.999, objective="fastest").best.number == 3


@pytest.mark.parametrize("seed", range(3))
def test_stalls_and_a_changing_load_do_not_decide(model, monkeypatch, seed):
    random, ticks = np.random.default_rng(seed), itertools.count()

    def noise(bits):
        return (1 + next(ticks) / 100) * random.choice([1, 8], p=[0.85, 0.15])

    Clock(monkeypatch, {2: 60, 4: 50, 8: 40, 32: 100}, noise)
    result = grid(model, 1, 1, 1, 0.995, objective="fastest")
    assert result.best.number == 3
    assert [t.latency_ms for t in result.trials] == sorted(t.latency_ms for t in result.trials)[
        ::-1
    ]


def test_min_speedup_limits_the_smallest(model, monkeypatch):
    Clock(monkeypatch, {2: 9, 4: 8, 8: 4})
    assert grid(model, 1, 1, 1, 1, objective="smallest").best.number == 1
    result = grid(model, 1, 1, 1, 1, objective="smallest", min_speedup=2)
    assert result.best.number == 3 and [t.met for t in result.trials] == [False, False, True]
    with pytest.warns(NcOnnxWarning, match="2.50 times float's speed where 3 is needed"):
        assert not grid(model, 1, 1, 1, 1, min_speedup=3).goal_met


@pytest.mark.filterwarnings("ignore:The goal was not met")
def test_a_speed_too_close_to_call_is_timed_longer_and_warned_of(model, monkeypatch):
    turns = itertools.cycle([0.9, 1.1])
    clock = Clock(monkeypatch, {2: 50, 32: 100}, lambda bits: next(turns) if bits == 2 else 1)
    options = {"eval_fn": lambda path: 1, "max_trials": 1}
    tune(model, None, WIDTHS, min_speedup=1.5, **options)
    clear, clock.runs = clock.runs, 0
    with pytest.warns(NcOnnxWarning, match="between 1.82 and 2.22"):
        tune(model, None, WIDTHS, min_speedup=2, **options)
    assert clock.runs > 3 * clear


def test_layers_are_raised_for_as_long_as_the_speed_allows(monkeypatch):
    model, samples = planted(8, ())
    Clock(monkeypatch, {4: 2, 8: 10})
    options = {"objective": "most_accurate", "tolerable_loss": None, "min_speedup": 1.9}
    result = tune(model, None, RTNConfig(weight_bits=4), data=samples, **options)
    assert result.goal_met and result.best.speedup == pytest.approx(2)
    assert len(result.report.raised_layers) == 3


def test_a_fast_model_that_misses_is_mended_if_it_stays_the_faster(monkeypatch):
    model, samples = planted(8, (2,))
    Clock(monkeypatch, {4: 2, 8: 8})

    def evaluate(path):
        bits = {
            n.name: a.i for n in onnx.load(path).graph.node for a in n.attribute if a.name == "bits"
        }
        return 0.5 if "layer2_Q4" in bits else 1

    space = RTNConfig(weight_bits=[4, 8])
    result = tune(model, None, space, data=samples, eval_fn=evaluate, objective="fastest")
    assert result.report.raised_layers == ["layer2"] and result.best.speedup > 3


def test_without_a_config_faster_recipes_are_tried(monkeypatch):
    model, samples = planted(2, ())
    Clock(monkeypatch, {4: 2})
    result = tune(model, data=samples, objective="fastest", tolerable_loss=0.5)
    assert result.best.speedup == pytest.approx(5) and result.trials[0].speedup < 2


def test_the_front_has_recipes_and_is_on_the_page(model, monkeypatch, tmp_path):
    Clock(monkeypatch, {2: 2, 4: 6, 8: 5})
    result = grid(model, 1, 0.9, 0.8, 0.999, objective="smallest")
    assert [t.number for t in result.pareto] == [3, 1]
    result.report.save(tmp_path / "report.json")
    report = Report.load(tmp_path / "report.json")
    assert report.trials == result.report.trials
    assert [t.pareto for t in report.trials] == [True, False, True]
    again = nc_onnx.quantize(model, None, report.trials[0].recipe, verify=False)
    assert again.report.quantized_bytes == result.trials[0].bytes
    page = report.to_html()
    assert page.count('class="beaten"') == 2 and page.count("Unbeaten: its recipe") == 2
    assert "Loss against speed" in page and "5.00\N{MULTIPLICATION SIGN}" in page


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.integers(1, 4)] * 3), min_size=1, max_size=8))
def test_the_front_is_what_nothing_beats_and_has_the_winner(points):
    trials = [
        Trial(n, "", {}, 1, loss, size, True, speedup=speed, speedup_range=(speed - 1.5, speed))
        for n, (loss, size, speed) in enumerate(points)
    ]
    unbeaten = {
        p
        for p in points
        if not any(q != p and q[0] <= p[0] and q[1] <= p[1] and q[2] >= p[2] for q in points)
    }
    front = pareto_front(trials)
    assert sorted(points[t.number] for t in front) == sorted(unbeaten)
    assert Goal(objective="fastest").best_of(trials) in front


def test_the_interval_is_the_sign_tests():
    assert Timing("", 1, [*range(1, 7)]).interval == (1, 6)
    assert Timing("", 1, [*range(1, 31)]).interval == (10, 21)


def test_named_figures(model, tmp_path):
    figures = [{"top1": x, "ms": np.float32(2), "odd": np.nan} for x in (1, 0.5, 0.995)]
    result = grid(model, *figures, score="top1", work_dir=tmp_path)
    assert result.best.figures == {"top1": 0.995, "ms": 2, "odd": None}
    assert result.baseline_figures["top1"] == 1 and "top1 0.995" in result.report.to_html()
    resumed = grid(model, figures[0], figures[2], score="top1", work_dir=tmp_path)
    assert (resumed.trials, resumed.baseline_figures) == (result.trials, result.baseline_figures)
    with pytest.raises(ConfigError, match="different metric"):
        grid(model, score="ms", work_dir=tmp_path)
    assert grid(model, {"only": 1}, {"only": 1}).best.score == 1


@pytest.mark.parametrize(
    ("returned", "score", "words"),
    [
        ({"a": 1, "b": 2}, None, r"\['a', 'b'\]. Say which"),
        ({"a": 1}, "b", "in place of 'b'"),
        (1, "a", "not a dict"),
        ({"a": np.inf}, "a", "finite"),
    ],
)
def test_an_unclear_score_is_refused_before_any_trial(model, returned, score, words):
    with pytest.raises(TuningError, match=words):
        grid(model, returned, score=score)


@pytest.mark.parametrize("options", [{"min_speedup": 0}, {"min_speedup": "2"}, {"score": "top1"}])
def test_bad_arguments(model, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        tune(model, data="random", **options)


def test_ctrl_c_keeps_the_best_so_far(model, tmp_path):
    evaluate = scripted(1, 0.5, 0.995, KeyboardInterrupt())
    with pytest.warns(NcOnnxWarning, match="interrupted"):
        result = tune(model, tmp_path / "o.onnx", WIDTHS, eval_fn=evaluate, objective="smallest")
    assert result.interrupted and result.goal_met and len(result.trials) == 2
    assert (
        onnx.load(result.path)
        == nc_onnx.quantize(model, None, result.recipe_path, verify=False).model
    )
    with pytest.raises(KeyboardInterrupt):
        grid(model, 1, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        nc_onnx.autotune(model, nc_onnx.TuningConfig(WIDTHS), scripted(1, 0, KeyboardInterrupt()))


def test_a_resumed_run_times_again_only_on_another_machine(model, monkeypatch, tmp_path):
    ms = {2: 2, 4: 4, 8: 5}
    clock, options = Clock(monkeypatch, ms), {"objective": "fastest", "work_dir": tmp_path}
    first = grid(model, 1, 1, 1, 1, **options)
    ms[8], clock.runs = 1, 0
    assert grid(model, 1, 1, **options).trials == first.trials and not clock.runs
    monkeypatch.setattr(platform, "uname", lambda: ("elsewhere",))
    assert grid(model, 1, 1, **options).best.number == 3


@pytest.mark.parametrize("version", [1, 2, 3])
def test_stored_runs_resume_with_a_goal_about_speed(version, monkeypatch, tmp_path):
    Clock(monkeypatch, {2: 2, 4: 4, 8: 5})
    shutil.copy(FIXTURES / f"tuning_v{version}.json", tmp_path / "tuning.json")
    options = {"eval_fn": as_stored, "objective": "fastest", "strategy": "grid"}
    result = tune(FIXTURES / "tuning_v1.onnx", None, WIDTHS, work_dir=tmp_path, **options)
    assert result.baseline == 1 and all(trial.speedup for trial in result.trials)
    state = json.loads((tmp_path / "tuning.json").read_text())
    next(iter(state["trials"].values()))["timing"]["ratios"] = []
    (tmp_path / "tuning.json").write_text(json.dumps(state))
    with pytest.raises(DataError, match="not the state"):
        tune(FIXTURES / "tuning_v1.onnx", None, WIDTHS, work_dir=tmp_path, **options)


def test_the_command(model, monkeypatch, tmp_path, capsys):
    Clock(monkeypatch, {2: 9, 4: 4})
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    onnx.save(model, "model.onnx")
    (tmp_path / "space.json").write_text(json.dumps(WIDTHS.to_recipe()))
    (tmp_path / "figures.py").write_text(
        "calls = []\n"
        "def both(path):\n"
        "    calls.append(path)\n"
        "    if len(calls) > 3:\n"
        "        raise KeyboardInterrupt\n"
        "    return {'top1': 1, 'top5': 0}\n"
    )
    command = "tune model.onnx -o out.onnx --config space.json --eval figures:both --score top1"
    assert main([*command.split(), "--objective", "fastest", "--min-speedup", "2"]) == 130
    assert "2.50x float's speed" in capsys.readouterr().out
    assert json.loads((tmp_path / "out.recipe.json").read_text())["rtn"]["weight_bits"] == 4
