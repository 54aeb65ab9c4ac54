import io
import re
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import nc_onnx
from nc_onnx import ConfigError, QuantType
from nc_onnx.calibration import probe
from nc_onnx.cli import main
from nc_onnx.fitting.garbage import collector_paused
from nc_onnx.graph.loading import load_model
from nc_onnx.graph.pieces import leave_weights_in_place
from nc_onnx.graph.saving import to_proto
from nc_onnx.graph.spill import weight_bytes
from nc_onnx.numerics.grid import Grid
from nc_onnx.numerics.weights import QuantizedWeight, WeightSpec, round_weight, within_pair_limit
from nc_onnx.progress import show_progress
from nc_onnx.runtime import session
from nc_onnx.runtime.kernels import optimized_graph
from nc_onnx_algorithms import _solvers
from tests.models.shipped import built_decoder, divergence, logits_of, token_ids

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning")
BY_LAYER = {"gptq": {"layer_wise_quant": True}}


class KilledError(Exception):
    pass


def killed_at(when):
    def progress(step, done, total):
        if (step, done) == when:
            raise KilledError

    return progress


@pytest.fixture
def solved(monkeypatch):
    """The shapes of the matrices that GPTQ has solved."""
    from nc_onnx_algorithms import gptq

    shapes, solve = [], gptq.gptq
    monkeypatch.setattr(gptq, "gptq", lambda *a: shapes.append(a[0].shape) or solve(*a))
    return shapes


def test_a_killed_run_resumes_at_its_last_block(solved, tmp_path):
    model, options = built_decoder(), {"data": token_ids(), "verify": False}
    whole = nc_onnx.quantize(model, None, BY_LAYER, **options)
    options["work_dir"], count = tmp_path / "work", len(solved)
    with pytest.raises(KilledError):
        nc_onnx.quantize(model, None, BY_LAYER, progress=killed_at(("gptq", 5)), **options)
    assert count < len(solved) < 2 * count
    assert nc_onnx.quantize(model, None, BY_LAYER, **options).model == whole.model
    assert len(solved) == 2 * count

    damaged = next(options["work_dir"].iterdir())
    damaged.write_bytes(damaged.read_bytes()[:500])
    result = nc_onnx.quantize(model, None, BY_LAYER, **options)
    assert result.model == whole.model and len(solved) == 2 * count + 1
    assert f"{count - 1} weight(s) of gptq were resumed" in result.report.description


def test_another_runs_weights_are_not_taken(solved, tmp_path):
    options = {"verify": False, "work_dir": tmp_path}
    nc_onnx.quantize(built_decoder(), None, "gptq", data=token_ids(), **options)
    count = len(solved)
    nc_onnx.quantize(built_decoder(), None, "gptq", data=token_ids(seed=2), **options)
    nc_onnx.quantize(built_decoder(), None, {"gptq": {"percdamp": 1}}, data=token_ids(), **options)
    nc_onnx.quantize(built_decoder(centred=True), None, "gptq", data=token_ids(), **options)
    assert len(solved) == 4 * count


def test_a_work_folder_that_cannot_serve_is_refused_at_once(tmp_path, capsys):
    with pytest.raises(ConfigError, match="in_memory"):
        nc_onnx.quantize(built_decoder(), work_dir=tmp_path, in_memory=True)
    onnx.save(built_decoder(), model := tmp_path / "model.onnx")
    assert main(["quantize", str(model), "-o", f"{model}.q", "--work-dir", str(model)]) == 1
    assert "model.onnx" in capsys.readouterr().err


def test_progress_shows_the_time_left(monkeypatch):
    import tqdm

    screen, bar = io.StringIO(), tqdm.tqdm
    shown = {"delay": 0, "disable": False, "mininterval": 0, "file": screen}
    monkeypatch.setattr(tqdm, "tqdm", lambda items, **options: bar(items, **options | shown))
    with show_progress():
        nc_onnx.quantize(built_decoder(), None, BY_LAYER, data=token_ids(), verify=False)
    assert re.search(r"gptq: .* 3/\d+ \[\d+:\d\d<\d+:\d\d", screen.getvalue())


@pytest.mark.parametrize("fields", [{}, {"propagate": True}])
def test_a_head_is_solved_in_chunks_of_rows_to_the_same_effect(fields, solved, monkeypatch):
    model, options = built_decoder(tied=False), {"data": token_ids(), "verify": False}
    whole = nc_onnx.quantize(model, None, {"gptq": fields}, **options).model
    monkeypatch.setattr("nc_onnx_algorithms._solvers._SOLVED_AT_ONCE", 64 * 300)
    chunked = nc_onnx.quantize(model, None, {"gptq": fields}, **options).model
    assert solved[-4:] == [(300, 64)] * 3 + [(124, 64)]
    ids = token_ids(seed=2)
    assert divergence(whole, chunked, ids) < divergence(model, whole, ids) / 50


@pytest.mark.parametrize("propagate", [False, True])
def test_a_tied_head_of_4_bits_is_fitted_and_still_stored_once(propagate, solved):
    source, ids = built_decoder(), token_ids(seed=2)
    fitted, nearest = (
        nc_onnx.quantize(source, None, config, data=token_ids(32), verify=False).model
        for config in (
            {"gptq": {"tied_bits": 4, "propagate": propagate}},
            {"rtn": {"tied_bits": 4}},
        )
    )
    assert (1024, 64) in solved and fitted.ByteSize() < 1.01 * nearest.ByteSize()
    assert divergence(source, fitted, ids) < 0.8 * divergence(source, nearest, ids)


def test_a_huge_model_is_verified_block_by_block(monkeypatch):
    model, options = built_decoder(layers=6), {"config": "rtn", "data": token_ids()}
    whole = nc_onnx.quantize(model, **options).report
    sizes, opened = [], probe.Session
    monkeypatch.setattr("nc_onnx.graph.spill.HUGE_MODEL_BYTES", 10**6)
    monkeypatch.setattr("nc_onnx.graph.pieces._LARGE_BYTES", 10**4)
    monkeypatch.setattr("nc_onnx.calibration.sweep.STEP_BYTES", 300_000)
    monkeypatch.setattr(
        probe, "Session", lambda m, o: sizes.append(weight_bytes(m)) or opened(m, o)
    )
    monkeypatch.setattr("nc_onnx.runtime.emulation.Runtime.open_float", None)
    report = nc_onnx.quantize(model, **options).report
    assert len(sizes) > 3 and max(sizes) < 301_000
    assert report.verdict == whole.verdict and report.speedup is None
    assert "speed" in str(report.unchecked)
    figures = [[output.sqnr_db for output in each.outputs] for each in (report, whole)]
    np.testing.assert_allclose(*figures, atol=0.01)


@pytest.mark.parametrize(
    "config", [None, {"auto": {"bits_per_weight": 7}}, {"auto": {"kv_cache_bits": 8}}, "awq"]
)
def test_no_session_repacks_the_float_weights_of_a_huge_model(config, monkeypatch):
    model = built_decoder(layers=3)
    limit = weight_bytes(load_model(model)) // 2
    repacked = []
    open_session = session.open_session

    def noting(piece, *arguments):
        fixed = (v for v in piece.graph.initializers.values() if not v.is_graph_input())
        repacked.append(sum(v.const_value.nbytes for v in fixed if v.dtype == ir.DataType.FLOAT))
        assert repacked[-1] < limit
        return open_session(piece, *arguments)

    monkeypatch.setattr("nc_onnx.graph.spill.HUGE_MODEL_BYTES", limit)
    monkeypatch.setattr("nc_onnx.graph.pieces._LARGE_BYTES", 10**4)
    monkeypatch.setattr("nc_onnx.calibration.sweep.STEP_BYTES", 100_000)
    monkeypatch.setattr(session, "open_session", noting)
    result = nc_onnx.quantize(model, None, config, data=token_ids())
    assert repacked and divergence(model, result.model, token_ids(seed=2)) < 0.5


def test_no_run_of_a_huge_model_copies_its_tied_table(monkeypatch):
    monkeypatch.setattr("nc_onnx.graph.pieces._LARGE_BYTES", 10**5)
    source = built_decoder()
    model = load_model(source)
    leave_weights_in_place(model)
    assert "Transpose" not in {node.op_type for node in optimized_graph(model)}
    in_place = to_proto(model)
    del in_place.graph.input[len(source.graph.input) :]
    ids = token_ids(2)
    np.testing.assert_allclose(logits_of(in_place, ids), logits_of(source, ids), atol=1e-3)


def test_a_large_head_is_limited_and_dequantized_without_copies():
    levels = np.full((16384, 1024), 100, np.int8)
    spec = WeightSpec(Grid(QuantType.QInt8), safe_pairs=True)
    scale = np.full((len(levels), 1), 0.5, np.float32)
    weight = QuantizedWeight(spec, levels, scale, np.zeros(scale.shape, np.int8))
    tracemalloc.start()
    try:
        limited = within_pair_limit(weight)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * levels.nbytes
        values = limited.dequantize()
        assert tracemalloc.get_traced_memory()[1] < 1.5 * values.nbytes
    finally:
        tracemalloc.stop()
    assert (values == 32).all()


def test_rounding_a_tall_matrix_in_parts_keeps_no_part_alive(monkeypatch):
    monkeypatch.setattr(_solvers, "_SOLVED_AT_ONCE", 1 << 14)
    matrix = np.random.default_rng(0).standard_normal((8192, 64), np.float32)
    spec = WeightSpec(Grid(QuantType.QInt8), safe_pairs=True)
    factor = _solvers.factorize(np.eye(64, dtype=np.float32)[None], 0.01, True)

    def solve(rows, start):
        return _solvers.gptq(rows, round_weight(rows, spec), factor)

    tracemalloc.start()
    try:
        with collector_paused():
            solved = _solvers.by_rows(matrix, None, solve)
        assert tracemalloc.get_traced_memory()[1] < matrix.nbytes / 2
    finally:
        tracemalloc.stop()
    assert np.array_equal(solved.levels, round_weight(matrix, spec).levels)
