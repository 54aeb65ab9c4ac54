"""Latencies on a simulated machine, on which other programs take the processor away."""

from types import SimpleNamespace

import numpy as np
import pytest

from nc_onnx.measure import timing


def latencies(monkeypatch, seconds, waiting, threads=1):
    """The result for models that take `seconds`, and wait for `waiting(model)` times as long."""
    now = {"wall": 0.0, "processor": 0.0}

    def session(model):
        def run(feed, names):
            now["wall"] += seconds[model] * (1 + waiting(model))
            now["processor"] += seconds[model] * threads

        return SimpleNamespace(run=run)

    clocks = SimpleNamespace(
        perf_counter=lambda: now["wall"], process_time=lambda: now["processor"]
    )
    monkeypatch.setattr(timing, "time", clocks)
    return timing.latencies([session(0), session(1)], {}, rounds=1)


@pytest.mark.parametrize("threads", [0, 1, 4])
@pytest.mark.parametrize("seconds", [(0.2, 0.1), (0.1, 0.2)])
def test_an_idle_machine_gives_the_wall_time(seconds, threads, monkeypatch):
    found = latencies(monkeypatch, seconds, lambda model: 0, threads)
    assert found == pytest.approx([1000 * each for each in seconds])


@pytest.mark.parametrize("seed", range(30))
def test_a_busy_machine_does_not_make_a_faster_model_slower(seed, monkeypatch):
    """The quantized model is unlucky, and waits longer on the whole."""
    rng = np.random.default_rng(seed)
    before, after = latencies(monkeypatch, (0.13, 0.1), lambda model: rng.uniform(0, 2) + model)
    assert before / after >= 0.9


def test_a_model_that_is_slower_is_found_so_on_a_busy_machine(monkeypatch):
    rng = np.random.default_rng(0)
    before, after = latencies(monkeypatch, (0.1, 0.2), lambda model: rng.uniform(0, 1))
    assert before / after == pytest.approx(0.5)
