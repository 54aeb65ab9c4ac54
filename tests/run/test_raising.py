"""The default recipe writes an accurate model or none, and verifies on rows that it never saw."""

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.choosing import effort
from nc_onnx.cli import main
from nc_onnx.run import raising
from tests.models.applications import build, normal, session, weight


def layers(*matrices, between="Relu", batch="b"):
    steps, last = [], "x"
    for number in range(len(matrices) - 1):
        steps.append(f"h{number} = MatMul({last}, W{number}) r{number} = {between}(h{number})")
        last = f"r{number}"
    steps.append(f"y = MatMul({last}, W{len(matrices) - 1})")
    ends = f"(float[{batch}, {len(matrices[0])}] x) => (float[{batch}, {matrices[-1].shape[1]}] y)"
    weights = {f"W{number}": np.float32(matrix) for number, matrix in enumerate(matrices)}
    return build(f"g {ends} {{ {' '.join(steps)} }}", **weights)


def error(model, quantized, x):
    want, got = (session(each).run(None, {"x": x})[0] for each in (model, quantized))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def rotation(seed, size=64):
    return np.linalg.qr(normal(seed, size, size))[0]


def whitening(seed=0):
    """The first layer, over a third of the weights, undoes a mixing that no scale can balance."""
    axes, sizes = rotation(seed), np.logspace(0, -3, 64)
    model = layers(axes.T / sizes, normal(1, 64, 96) / 8, normal(2, 96, 8) / 8)
    return model, np.float32((normal(3, 300, 64) * sizes) @ axes)


def hopeless():
    """The second layer undoes the first, so that rounding either of them ruins the result."""
    matrix = (rotation(0) * np.geomspace(1, 0.0005, 64)) @ rotation(1)
    return layers(0.2 * matrix, np.linalg.inv(matrix), between="Tanh"), normal(2, 64, 64)


@pytest.mark.parametrize("verify", [True, False])
def test_precision_is_raised_past_the_usual_cap_and_the_recipe_says_so(verify):
    model, x = whitening()
    result = nc_onnx.quantize(model, data=x[:200], verify=verify)
    assert result.report.verdict == ("accurate" if verify else "unverified")
    assert error(model, result.model, x[200:]) < 0.05 and result.report.shrink > 1.7
    again = nc_onnx.quantize(model, None, result.report.recipe, data=x[:200], verify=False)
    assert again.model == result.model


@pytest.mark.parametrize("kinds", [None, {"y": "numbers"}], ids=["assumed", "stated"])
def test_a_costly_fallback_says_if_the_task_was_a_guess(kinds):
    model, x = whitening()
    report = nc_onnx.quantize(model, data=x[:200], output_kinds=kinds).report
    [row] = [line for line in str(report).splitlines() if line.startswith("Fallback")]
    assert ("--output-kind" in row) == (kinds is None)


@pytest.mark.parametrize("verify", [True, False])
def test_without_an_accurate_model_nothing_is_written(tmp_path, verify):
    model, x = hopeless()
    (output := tmp_path / "out.onnx").write_bytes(b"earlier")
    with pytest.raises(nc_onnx.AccuracyError, match=r"nothing was written.*--tolerance"):
        nc_onnx.quantize(model, output, data=x, verify=verify)
    assert output.read_bytes() == b"earlier"


def test_the_error_gives_the_figure_of_the_best_attempt_wherever_it_came(monkeypatch):
    model, x = whitening()
    attempts = []
    plain = raising._attempts

    def best_first(*arguments):
        attempts.extend(plain(*arguments))
        return reversed(attempts)

    monkeypatch.setattr(raising, "_attempts", best_first)
    with pytest.raises(nc_onnx.AccuracyError) as raised:
        nc_onnx.quantize(model, data=x, tolerance=1e-4)
    assert attempts[-1].reason in str(raised.value)
    assert attempts[0].reason not in str(raised.value)


@pytest.mark.parametrize("command", ["quantize", "batch"])
def test_the_command_then_fails(tmp_path, command, capsys):
    model, x = hopeless()
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", x)
    words = command, tmp_path / "m.onnx", "-o", tmp_path / "out", "--data", tmp_path / "x.npy"
    assert main(list(map(str, words))) == 1
    assert "no accurate model" in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("config", ["dynamic_quant", {"auto": {"bits_per_weight": 9}}], ids=str)
def test_the_users_own_choice_is_written_with_its_verdict(tmp_path, config):
    model, x = hopeless()
    result = nc_onnx.quantize(model, tmp_path / "out.onnx", config, data=x)
    assert result.report.verdict == "inaccurate" and result.path.exists()


def test_a_slow_model_gives_up_no_speed_for_a_verdict_that_chance_decides(monkeypatch):
    model = layers(*(weight(seed) for seed in range(4)))
    data = normal(0, 44, 64)
    close_call = session(model).run(None, {"x": data[:1]})[0]
    room = 0.8 * error(model, nc_onnx.quantize(model, data=data, tolerance=0.5).model, data[:1])

    def agrees(want, got):
        """One answer of the 44 changes, unless the model gets more precise than it starts."""
        is_off = np.linalg.norm(got[0] - want[0]) > room * np.linalg.norm(want[0])
        return not (is_off and np.allclose(want[0], close_call, atol=1e-3))

    quick = nc_onnx.quantize(model, data=data, agreement_fn=agrees).report
    assert quick.verdict == "accurate" and quick.raised_layers
    monkeypatch.setattr(effort, "LEAST_RANKING_WORK", 0)
    slow = nc_onnx.quantize(model, data=data, agreement_fn=agrees).report
    assert slow.verdict == "unverified" and not slow.raised_layers
    model, x = whitening()
    assert nc_onnx.quantize(model, data=x[:200]).report.verdict == "accurate"


def test_random_inputs_stop_no_model():
    assert nc_onnx.quantize(hopeless()[0], data="random").report.verdict == "unverified"


def test_a_folder_keeps_its_hopeless_file_in_float(tmp_path):
    (source := tmp_path / "float").mkdir()
    model, x = hopeless()
    onnx.save(model, source / "hard.onnx")
    onnx.save(layers(weight(0), weight(1), weight(2)), source / "easy.onnx")
    report = nc_onnx.quantize(source, tmp_path / "out", data=x).report
    assert report.verdict == "accurate" and report.parts["easy.onnx"].shrink > 2
    assert (tmp_path / "out/hard.onnx").read_bytes() == (source / "hard.onnx").read_bytes()


def test_a_tighter_tolerance_gives_a_closer_model():
    model = layers(*(weight(seed) for seed in range(6)))
    x, fresh = normal(0, 64, 64), normal(1, 200, 64)
    usual, tight = (nc_onnx.quantize(model, data=x, tolerance=t) for t in (0.05, 0.015))
    assert tight.report.recipe["judge"]["tolerance"] == 0.015
    floors = (r.report.recipe["mixed_precision"]["min_output_sqnr_db"] for r in (usual, tight))
    assert np.diff(list(floors)) > 10
    assert error(model, tight.model, fresh) <= error(model, usual.model, fresh)


@pytest.mark.parametrize("sizes", [[64], [32, 32], [40, 20, 4]], ids=str)
def test_rows_are_held_out_of_a_few_large_batches(sizes):
    model = layers(normal(0, 256, 256) / 16, normal(1, 256, 256) / 16)
    data = [normal(seed, size, 256) for seed, size in enumerate(sizes, 2)]
    result = nc_onnx.quantize(model, None, {"gptq": {"weight_bits": 3}}, data=data)
    counts = {check.group: check.samples for check in result.report.checks}
    assert counts["all"] == 64 and 8 <= counts["held out"] <= 10
    assert error(model, result.model, normal(9, 200, 256)) > 0.2
    assert result.report.verdict == "inaccurate"


def test_a_model_that_was_fitted_to_all_its_samples_is_not_accurate():
    model, config = layers(weight(0), batch=32), {"gptq": {"weight_bits": 8}}
    report = nc_onnx.quantize(model, None, config, data=[normal(0, 32, 64)]).report
    assert report.verdict == "unverified" and "calibrated on all" in report.reason
    data = [normal(seed, 32, 64) for seed in range(2)]
    assert nc_onnx.quantize(model, None, config, data=data).report.verdict == "accurate"


def test_a_repeat_of_a_fitted_row_is_not_held_out():
    data = np.tile(normal(0, 12, 64), (5, 1))
    report = nc_onnx.quantize(
        layers(weight(0)), None, {"gptq": {"weight_bits": 8}}, data=data
    ).report
    assert report.verdict == "unverified" and "calibrated on all" in report.reason


def test_what_no_search_has_measured_is_checked_even_without_verify():
    """One scale cannot serve outputs of such different sizes."""
    model = layers(weight(0), weight(1) * np.geomspace(1, 1e-5, 64)[::-1])
    options = {"data": normal(0, 64, 64), "verify": False, "output_kinds": {"y": "numbers"}}
    nc_onnx.quantize(model, **options)
    with pytest.raises(nc_onnx.AccuracyError):
        nc_onnx.quantize(model, integer_io="outputs", **options)


def test_two_small_layers_that_cause_nearly_all_the_error_both_keep_their_precision():
    """With only one of them raised, the spectrum is just within the tolerance, at 8 dB of SQNR."""
    near = normal(2, 64, 8)
    model = build(
        """g (float[1, 50, 256] x) => (float[N] y) {
        a = MatMul(x, A) h = MatMul(a, B) p = MatMul(h, P) q = MatMul(h, Q) frames = Sub(p, q)
        tiled = Tile(frames, REPEATS) y = Reshape(tiled, FLAT) }""",
        A=normal(0, 256, 256) / 16,
        B=normal(1, 256, 64) / 16,
        P=near,
        Q=near + normal(3, 64, 8) / 100,
        REPEATS=np.int64([1, 100, 1]),
        FLAT=np.int64([-1]),
    )
    data = [{"x": normal(seed, 1, 50, 256)} for seed in range(10, 18)]
    result = nc_onnx.quantize(model, data=data)
    assert error(model, result.model, normal(20, 1, 50, 256)) < 0.05 and result.report.shrink > 3.5


@pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")
def test_with_integer_io_an_inaccurate_result_is_written_with_its_verdict():
    model = layers(weight(0), weight(1))
    x = normal(2, 64, 64)
    result = nc_onnx.quantize(model, data=x, target="npu", integer_io=True, tolerance=0.002)
    assert result.report.verdict == "inaccurate" and result.report.integer_io
    with pytest.raises(nc_onnx.AccuracyError):
        nc_onnx.quantize(model, data=x, target="npu", tolerance=0.002)


@pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")
def test_after_a_tight_budget_the_advice_is_a_larger_one():
    model = layers(*(weight(seed) for seed in range(3)))
    config = {"auto": {"bits_per_weight": 4}}
    report = nc_onnx.quantize(model, None, config, data=normal(9, 64, 64)).report
    assert report.verdict == "inaccurate"
    assert any("Allow a larger size" in warning for warning in report.warnings)
    assert "red layers at higher precision" not in report.to_html()


@pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")
def test_a_tiny_model_does_not_cost_its_folder_the_budget(tmp_path):
    source, output = tmp_path / "source", tmp_path / "output"
    source.mkdir()
    onnx.save(layers(normal(0, 256, 256), normal(1, 256, 256)), source / "main.onnx")
    onnx.save(layers(normal(2, 8, 8)), source / "gate.onnx")
    nc_onnx.quantize(source, output, {"auto": {"bits_per_weight": 6}})
    assert (output / "main.onnx").stat().st_size <= 2 * 256 * 256 * 6 / 8
    assert onnx.load(output / "gate.onnx").graph == onnx.load(source / "gate.onnx").graph
    with pytest.raises(nc_onnx.ConfigError, match=r"main\.onnx: No model fits"):
        nc_onnx.quantize(source, tmp_path / "other", {"auto": {"bits_per_weight": 1}})
