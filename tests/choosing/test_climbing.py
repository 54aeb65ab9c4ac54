"""How many moves a limit needs, on losses that are made up."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nc_onnx.choosing.climbing import Climb, is_clearly_better
from nc_onnx.precision.ladder import Move
from nc_onnx.precision.ranking import LayerSensitivity, measured_where_costly

SAMPLES = 16
WEIGHTINGS = np.random.default_rng(0).dirichlet(np.ones(SAMPLES), 1000)


def verdict(by_sample):
    by_sample = np.broadcast_to(by_sample, SAMPLES)
    return SimpleNamespace(loss=by_sample.mean(), loss_draws=WEIGHTINGS @ by_sample)


def climb(gains, loss_on_rung, cost=0.02, **options):
    judged = []

    def judge(choice):
        judged.append(len(choice))
        return verdict(loss_on_rung(len(choice)))

    moves = [Move(str(number), "fp32", gain, cost) for number, gain in enumerate(gains)]
    return Climb(moves, judge, spare_trials=3, **options), judged


GAINS = st.lists(st.floats(1e-3, 1), min_size=1, max_size=60).map(lambda x: sorted(x)[::-1])


@settings(derandomize=True, max_examples=50)
@given(GAINS, st.floats(0.01, 0.99))
def test_a_right_ranking_needs_one_trial(gains, share):
    ladder, judged = climb(gains, lambda rung: 7 * sum(gains[rung:]))
    limit = 7 * sum(gains) * share
    rung = ladder.lowest_within(limit)
    assert 7 * sum(gains[rung:]) <= limit
    assert 7 * sum(gains[rung - 1 :]) > 0.89 * limit
    assert len(judged) == 2


@settings(derandomize=True, max_examples=50)
@given(GAINS, st.floats(0.01, 0.99), st.integers(0, 1000))
def test_a_wrong_ranking_still_meets_the_limit_in_a_few_trials(gains, share, seed):
    real = np.random.default_rng(seed).lognormal(0, 2, len(gains))
    ladder, judged = climb(gains, lambda rung: real[rung:].sum())
    rung = ladder.lowest_within(real.sum() * share)
    assert real[rung:].sum() <= real.sum() * share
    assert len(judged) <= 10


def test_a_limit_that_is_out_of_reach_gives_the_top():
    ladder, _ = climb([3, 2, 1], lambda rung: 10 - rung)
    assert ladder.lowest_within(1) == 3


ONE_MISS = np.r_[9.0, np.full(SAMPLES - 1, 0.6)]
ANOTHER_MISS = np.r_[np.full(SAMPLES - 1, 0.6), 5.0]


@pytest.mark.parametrize(
    ("before", "after", "is_taken"),
    [(ONE_MISS, ANOTHER_MISS, False), (ONE_MISS, 0.75 * ONE_MISS, True)],
    ids=["another sample misses", "all samples gain"],
)
def test_a_step_counts_only_if_it_beats_the_chance_in_the_samples(before, after, is_taken):
    assert is_clearly_better(verdict(after), verdict(before)) == is_taken
    ladder, _ = climb([1.0], lambda rung: after if rung else before, cost=0.3)
    assert ladder.lowest_within(1.0) == 1
    assert ladder.without_chance_gains(1, 1.0) == is_taken


def test_a_model_that_is_surely_over_the_limit_is_never_kept():
    ladder, _ = climb([1.0], lambda rung: np.r_[15.0, np.zeros(SAMPLES - 1)] if rung else 1.05, 0.3)
    assert ladder.without_chance_gains(ladder.lowest_within(1.0), 1.0) == 1


@pytest.mark.parametrize(("cost", "expected"), [(0.01, 2), (0.05, 2), (0.07, 1)])
def test_precision_beyond_the_limit_is_taken_only_if_it_is_cheap(cost, expected):
    ladder, _ = climb([1.0, 0.01], lambda rung: [1.01, 0.01, 0.0][rung], cost)
    assert ladder.with_cheap_precision(ladder.lowest_within(0.016)) == expected


def test_measurements_go_where_both_harm_and_cost_are():
    """The cheap layers can be raised together. Among the dear ones, it pays to find the culprit."""
    names = [str(number) for number in range(200)]
    costs = {name: 1.0 if int(name) >= 180 else 0.001 for name in names}
    harm = {name: 0.01 if int(name) < 180 else 0.0 for name in names} | {"191": 1.0}
    groups = []

    def measure(group):
        groups.append(group)
        return sum(harm[name] for name in group)

    layers = [LayerSensitivity(name, 1.0, 1) for name in names]
    ranking = measured_where_costly(layers, measure, 16, costs, dict.fromkeys(names))
    assert (ranking[0].name, ranking[0].error) == ("191", 1.0)
    assert len(groups) <= 16
    assert sum(layer.error for layer in ranking) == pytest.approx(sum(harm.values()))


@pytest.mark.parametrize(
    ("loss", "spread", "takes", "rung"),
    [(1.05, 0.5, True, 1), (1.05, 0.5, False, 2), (1.05, 0.01, True, 2), (1.3, 1.2, True, 2)],
    ids=["by chance", "a strict limit", "surely over", "far over"],
)
def test_only_a_near_miss_that_chance_explains_meets_a_limit(loss, spread, takes, rung):
    losses = [4, loss + spread * np.resize([1, -1], SAMPLES), 0.1]
    ladder, _ = climb([4, 1], losses.__getitem__, cost=0.2, takes_near_misses=takes)
    assert ladder.lowest_within(1) == rung
