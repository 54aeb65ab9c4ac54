"""Harm of three times the tolerance is never accurate, and a fifth of it is never inaccurate."""

import numpy as np
import pytest

from nc_onnx.data import load_samples
from nc_onnx.graph.loading import load_model
from nc_onnx.measure.criteria import Criteria
from nc_onnx.measure.judge import Judge
from nc_onnx.runtime.emulation import Runtime
from nc_onnx.runtime.session import RuntimeOptions
from tests.models.tasks import HARMS, TASKS, feeds, harmed

STRENGTHS = np.geomspace(1e-4, 1, 42)
# Some tasks are blind to a gain or an offset. An output that keeps nothing of float's values is
# inaccurate all the same, unless its kind is known.
MOST_SLIGHT_STRENGTH = 0.1


def border(harm_at, limit):
    """The place of the first strength whose harm exceeds the limit, found by bisection."""
    low = -1
    high = len(STRENGTHS)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if harm_at(STRENGTHS[middle]) > limit else (middle, high)
    return high


def verdicts(name, seed, tolerance):
    """Yield each planted harm's name, whether it is grave, and the judge's check."""
    task = TASKS[name]
    rng = np.random.default_rng(seed)
    values = task.values(rng)
    noise = rng.normal(size=values.shape)
    reference = load_model(task.model(values))
    samples = load_samples(feeds(len(values)), reference)
    runtime = Runtime(RuntimeOptions(threads=1))
    judge = Judge(reference, samples, runtime, Criteria(tolerance=tolerance))
    want = task.outputs(values)
    for harm in HARMS:

        def harm_at(strength, harm=harm):
            return task.harm(want, task.outputs(harmed(task, harm, values, strength, noise)))

        slight = min(STRENGTHS[max(0, border(harm_at, tolerance / 5) - 1)], MOST_SLIGHT_STRENGTH)
        strengths = {False: slight} if harm_at(slight) <= tolerance / 5 else {}
        if (place := border(harm_at, 3 * tolerance)) < len(STRENGTHS):
            strengths[True] = STRENGTHS[place]
        for is_grave, strength in strengths.items():
            other = load_model(task.model(harmed(task, harm, values, strength, noise)))
            yield harm, is_grave, judge.verdict(other).check()
    ruined = load_model(task.model(harmed(task, "noise", values, 1, noise)))
    yield "ruin", True, judge.verdict(ruined).check()


@pytest.mark.parametrize(("seed", "tolerance"), [(0, 0.05), (1, 0.02)])
@pytest.mark.parametrize("name", TASKS)
def test_the_verdict_is_never_wrong_about_a_planted_harm(name, seed, tolerance):
    found = list(verdicts(name, seed, tolerance))
    wrong = [
        (harm, check.reason)
        for harm, is_grave, check in found
        if check.verdict == ("accurate" if is_grave else "inaccurate")
    ]
    assert not wrong
    # A judge that left everything open would pass the above.
    assert found[-1][2].verdict == "inaccurate"
    assert any(not is_grave and check.verdict == "accurate" for _, is_grave, check in found)
