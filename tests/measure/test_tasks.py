"""The figures of sound, speech, detectors, embeddings and numbers, on cases with a known answer."""

import numpy as np
import pytest

import nc_onnx
from tests.measure.test_readings import compared
from tests.models import tasks
from tests.models.builder import worst_sqnr_db
from tests.models.judged import changed, finding, normal
from tests.models.tasks import TASKS, feeds
from tests.models.written import written

PITCHES = [{"x": np.float32([[pitch]])} for pitch in np.linspace(0.05, 0.3, 8)]


def tone(length=24000, gain=1.0, phase=0.0):
    text = """(float[1,1] x) => (float[1,T] y) { t = Range(zero, length, one)  a = Mul(x, t)
        b = Add(a, phase)  s = Sin(b)  y = Mul(s, gain) }"""
    return written(text, zero=0.0, one=1.0, length=float(length), gain=gain, phase=phase)[0]


@pytest.mark.parametrize(
    ("other", "word"),
    [
        ({"length": 24256}, "accurate"),
        ({"phase": 1.0}, "accurate"),
        ({"length": 24256, "gain": 0.0}, "inaccurate"),
        ({"length": 27000}, "inaccurate"),
        ({"length": 0}, "inaccurate"),
        ({"gain": np.nan}, "inaccurate"),
    ],
)
def test_sound_is_judged_by_its_spectrum_and_duration(other, word):
    found = finding(tone(), tone(**other), PITCHES)
    assert (found.kind, found.verdict) == ("audio", word)


def test_half_the_amplitude_is_six_decibels():
    figures = finding(tone(), tone(gain=0.5), PITCHES).figures
    assert figures["mel_db"].value == pytest.approx(20 * np.log10(2), abs=0.3)


def test_sound_is_aligned_in_time():
    """A burst comes a tenth of a second later, in a clip of the same length."""
    values = normal(8, 1, 24000) * np.where(np.arange(24000) // 6000 == 1, 1, 1e-4)
    models = (TASKS["sound"].model(v) for v in (values, np.roll(values, 2048, -1)))
    assert finding(*models, feeds(8)).figures["mel_db"].value < 0.01


def test_the_character_error_is_the_edit_distance():
    values = TASKS["speech recognition"].values(np.random.default_rng(0))
    other = values + 2 * normal(*values.shape)
    found = compared("speech recognition", lambda _: other).checks[0].findings[0]
    assert 1 - found.figures["agreement"].value == pytest.approx(
        tasks.character_error(values, other)
    )


def test_the_order_kept_is_the_share_of_pairs():
    values = TASKS["ranking"].values(np.random.default_rng(0))
    other = values + normal(200, 1)
    report = compared("ranking", lambda _: other, output_kinds={"y": "ranking"})
    kept = report.checks[0].findings[0].figures["agreement"].value
    assert 1 - kept == pytest.approx(tasks.swapped_pairs(values, other), abs=0.01)


def test_lists_of_scores_are_ranked_each_on_its_own():
    stated = {"output_kinds": {"y": "ranking"}}
    assert compared("flat logits", lambda v: v + 9 * normal(400, 1), **stated).verdict == "accurate"
    assert compared("flat logits", lambda v: v + normal(400, 10), **stated).verdict == "inaccurate"


@pytest.mark.parametrize(("rows", "word"), [(slice(4, None), "accurate"), (slice(4), "inaccurate")])
def test_only_the_boxes_of_rows_that_find_something_count(rows, word):
    def moved(values):
        values = values.copy()
        values[:, rows, :2] += 0.5
        return values

    assert compared("set detector", moved).verdict == word


def test_a_set_detector_s_rows_may_change_places():
    assert compared("set detector", lambda values: values[:, ::-1]).verdict == "accurate"


def test_embeddings_with_a_high_cosine_can_lose_their_neighbours():
    """Tokens differ much more than the means of sentences do, and users search by those."""
    text = """(int64[N,T] input_ids) => (float[N,T,64] y) {
        h = Gather(table, input_ids)  y = LpNormalization(h) }"""
    model = written(text, table=normal(2000, 64) + normal(64, seed=2))[0]
    other = changed(model, table=lambda table: table + 0.25 * normal(2000, 64, seed=3))
    data = [{"input_ids": ids} for ids in np.random.default_rng(0).integers(2000, size=(8, 16, 24))]
    found = finding(model, other, data)
    assert found.figures["cosine"].value > 0.99 and found.verdict == "inaccurate"


def test_a_forecast_s_level_does_not_cover_for_its_pattern():
    values = 100 * normal(200, 1) + np.sin(np.arange(24) / 4 + 9 * normal(200, 1, seed=2))
    flat = values * 0 + values.mean(1, keepdims=True)
    report = nc_onnx.compare(*map(TASKS["forecast"].model, (values, flat)), data=feeds(200))
    assert worst_sqnr_db(report) > 40 and report.verdict == "inaccurate"


def test_chance_does_not_condemn_one_of_many_columns():
    values = normal(8, 2000)
    models = map(TASKS["forecast"].model, (values, values + 0.02 * normal(8, 2000, seed=2)))
    assert finding(*models, feeds(8), output_kinds={"y": "numbers"}).verdict == "accurate"


@pytest.mark.parametrize("shape", [(40, 300), (40, 17, 2), (8, 6, 20, 20), (8, 30, 48)])
def test_one_lost_column_is_named(shape):
    values = normal(*shape)
    lost = values.copy()
    lost[:, 1] = 0
    found = finding(*map(TASKS["forecast"].model, (values, lost)), feeds(len(values)))
    assert found.verdict == "inaccurate" and "in column 1" in found.summary.replace("[", "")
