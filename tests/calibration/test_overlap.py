"""Work that runs in the background, or is skipped for speed, gives the plain results."""

import gc
import threading
import weakref
from functools import partial

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nc_onnx
from nc_onnx.calibration import overlap
from nc_onnx.calibration.probe import Probe
from nc_onnx.fitting import garbage
from nc_onnx.graph.loading import load_model
from nc_onnx.numerics.weights import pack_bits, split_groups
from nc_onnx.quantizer import lookahead
from nc_onnx.runtime.session import RuntimeOptions
from nc_onnx_algorithms._solvers import factorize
from tests.models.builder import GraphBuilder, value


def wide_model(layers=4):
    g, x = GraphBuilder(), "x"
    for index in range(layers):
        x = g.linear(x, "y" if index == layers - 1 else f"h{index}", 256, 256)
    return g.model([value("x", ["N", 256])], [value("y", ["N", 256])])


def probe_maker(model=None):
    model = load_model(model or wide_model())
    return partial(Probe, model, model.graph.outputs)


FEEDS = [{"x": np.full((rows, 256), rows, "f")} for rows in (512, 2, 300, 1, 1, 64) * 3]
TWO_THREADS = RuntimeOptions(threads=2)


@pytest.mark.parametrize("largest", [1, 1 << 28], ids=["one by one", "overlapped"])
def test_runs_come_in_order_and_read_the_feeds_in_the_callers_thread(monkeypatch, largest):
    monkeypatch.setattr(overlap, "_LARGEST_READINGS", largest)
    make_probe, threads = probe_maker(), set()
    feeds = (threads.add(threading.current_thread()) or feed for feed in FEEDS)
    readings, alone = overlap.run_each(make_probe, TWO_THREADS, feeds, len(FEEDS)), make_probe()
    for got, feed in zip(readings, FEEDS, strict=True):
        np.testing.assert_allclose(got["y"][0], alone.run(feed)["y"][0], rtol=1e-5)
    assert threads == {threading.current_thread()}


def test_a_failure_in_an_overlapped_run_reaches_the_caller_and_leaves_no_thread():
    feeds, before = [*FEEDS, {"x": np.zeros((1, 3), "f")}], threading.active_count()
    with pytest.raises(nc_onnx.ModelError, match="cannot run"):
        list(overlap.run_each(probe_maker(), TWO_THREADS, feeds, len(feeds)))
    assert threading.active_count() == before


@pytest.mark.parametrize("is_random", [True, False])
def test_a_seeded_random_operator_is_never_run_twice_at_once(monkeypatch, is_random):
    g, threads, run = GraphBuilder(), set(), Probe.run
    other = g.op("RandomNormalLike", ["x"], "noise", seed=1.0) if is_random else "x"
    g.op("Add", ["x", other], "y")
    make_probe = probe_maker(g.model([value("x", ["N", 256])], [value("y", ["N", 256])]))
    monkeypatch.setattr(Probe, "run", lambda *a: threads.add(threading.get_ident()) or run(*a))
    assert len(list(overlap.run_each(make_probe, TWO_THREADS, FEEDS, len(FEEDS)))) == len(FEEDS)
    assert (threads == {threading.get_ident()}) == is_random


@pytest.mark.parametrize("config", ["rtn", "dynamic_quant"])
def test_rounding_ahead_changes_no_byte(monkeypatch, config):
    model = wide_model()
    monkeypatch.setattr(lookahead, "_WINDOW", 2 * 256 * 256)
    ahead = nc_onnx.quantize(model, None, config, verify=False).model
    monkeypatch.setattr(lookahead, "_SMALLEST", 1 << 40)
    assert nc_onnx.quantize(model, None, config, verify=False).model == ahead


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_packing_does_not_depend_on_the_memory_order(bits):
    levels = np.random.default_rng(0).integers(0, 1 << bits, (7, 32 * 19), np.uint8)
    by_row, by_column = (
        pack_bits(split_groups(np.array(levels, order=order), 32), bits) for order in "CF"
    )
    assert by_column.flags.c_contiguous
    np.testing.assert_array_equal(by_column, by_row)


@settings(derandomize=True, max_examples=15, deadline=None)
@given(columns=st.integers(1, 300), rows=st.integers(1, 400))
def test_the_blocked_factorisation_is_lapacks(columns, rows):
    inputs = np.random.default_rng(rows).normal(size=(rows, columns)).astype("f")
    hessian = inputs.T @ inputs
    factor = factorize(hessian[None], 0.01, by_activation=True)
    ordered = hessian[np.ix_(factor.order, factor.order)].astype(np.float64)
    expected = np.linalg.cholesky(ordered + factor.damping * np.eye(columns))
    np.testing.assert_allclose(factor.lower[0], expected / np.diag(expected), atol=2e-3)


def test_of_two_weights_with_one_name_a_file_gives_the_same_as_its_proto(tmp_path):
    model = wide_model(layers=1)
    name = next(tensor.name for tensor in model.graph.initializer if len(tensor.dims) == 2)
    model.graph.initializer.append(onnx.helper.make_tensor(name, 1, (256, 256), [1.0] * 256**2))
    onnx.save(model, tmp_path / "model.onnx")
    loaded = load_model(tmp_path / "model.onnx").graph.initializers[name]
    assert loaded.const_value.numpy().sum() == 256**2


def test_a_run_frees_the_models_of_earlier_ones(monkeypatch):
    monkeypatch.setattr(garbage, "_WORTH_COLLECTING", 1)
    result = nc_onnx.quantize(wide_model(), None, "rtn", verify=False)
    weights = result.one_model().model.graph.initializers.values()
    largest = weakref.ref(max((v.const_value.raw for v in weights), key=lambda array: array.size))
    gc.collect()  # which makes the survivors old, and so unlikely to be collected by chance
    del result, weights
    nc_onnx.quantize(wide_model(), None, "rtn", verify=False)
    assert largest() is None


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was_found_even_after_an_error(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(nc_onnx.MissingFileError):
            nc_onnx.quantize("missing.onnx")
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_a_long_graph_gets_fewer_full_collections_only_while_it_is_worked_on():
    usual = gc.get_threshold()
    with pytest.raises(KeyError), garbage.collector_paced(20_000, 1 << 20):
        assert gc.get_threshold()[2] > 10 * usual[2]
        with garbage.collector_paced(40_000, 1 << 20):
            raise KeyError
    assert gc.get_threshold() == usual
    with garbage.collector_paced(20_000, 1 << 30):
        assert gc.get_threshold() == usual
