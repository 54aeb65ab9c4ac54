"""The benchmark does each job once, and again only when something that it depends on changes."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("fcntl", reason="the benchmark runs on Linux")

from benchmarks import plan, runner, setting
from benchmarks.results import SOURCE, Job, Results


def jobs_for(source="a", peer="1.0"):
    made = [Job("make", "m", "peer", {"peer": peer}), Job("make", "m", "ours", {SOURCE: source})]
    return [
        *made,
        Job("score", "m", "peer", needs=("make/m/peer",)),
        Job("speed", "m", "ours", needs=("make/m/peer", "make/m/ours")),
    ]


def performed(jobs, results, outcomes=None):
    names = []

    def perform(job):
        names.append(job.name)
        outcome = (outcomes or {}).get(job.name, {"seconds": 1})
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    runner.run(jobs, results, perform)
    return names


@pytest.fixture
def results(tmp_path):
    return Results(tmp_path / "results")


def test_a_change_repeats_only_what_depends_on_it(results):
    assert performed(jobs_for(), results) == [job.name for job in jobs_for()]
    assert performed(jobs_for(), results) == []
    assert list(results.current(jobs_for(source="b"))) == ["make/m/peer", "score/m/peer"]
    assert performed(jobs_for(source="b"), results) == ["make/m/ours", "speed/m/ours"]
    newer = jobs_for(source="b", peer="2.0")
    assert performed(newer, results) == ["make/m/peer", "score/m/peer", "speed/m/ours"]


def test_a_model_that_is_made_again_is_measured_again(results):
    jobs = jobs_for()
    performed(jobs, results)
    results.forget(jobs[1])
    assert performed(jobs, results) == ["make/m/ours", "speed/m/ours"]


def test_an_interrupted_job_leaves_no_result_for_its_old_files(results):
    performed(jobs_for(), results)
    with pytest.raises(KeyboardInterrupt):
        performed(jobs_for(source="b"), results, {"make/m/ours": KeyboardInterrupt()})
    assert performed(jobs_for(), results) == ["make/m/ours", "speed/m/ours"]


def test_a_failure_is_kept_and_stops_only_what_needs_it(results):
    jobs = jobs_for()
    crash = {"make/m/peer": {"failure": "KeyError: x"}}
    assert performed(jobs, results, crash) == ["make/m/peer", "make/m/ours"]
    assert performed(jobs, results) == []
    assert results.current(jobs)["make/m/peer"]["figures"] == {"failure": "KeyError: x"}


def test_two_runs_share_the_jobs_and_leave_a_lone_job_alone(results, monkeypatch):
    monkeypatch.setattr(runner, "PAUSE_SECONDS", 0.001)
    jobs = jobs_for()
    jobs[-1] = dataclasses.replace(jobs[-1], runs_alone=True)
    both_making = threading.Barrier(2, timeout=60)
    events = []

    def perform(job):
        events.append(f"start {job.name}")
        if job.step == "make":
            both_making.wait()
        threading.Event().wait(0.02)
        events.append(f"end {job.name}")
        return {}

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: runner.run(jobs, results, perform), range(2)))
    assert sorted(events) == sorted(f"{e} {job.name}" for job in jobs for e in ("start", "end"))
    before = events[: events.index("start speed/m/ours")]
    assert sum(event.startswith("start") for event in before) == len(before) / 2
    assert events[len(before) + 1] == "end speed/m/ours"


def test_the_hash_follows_code_and_not_prose(tmp_path):
    (tmp_path / "algorithms").mkdir()
    (tmp_path / "nc_onnx").mkdir()

    def hashed(text):
        (tmp_path / "nc_onnx" / "a.py").write_text(text)
        return setting.source_hash(tmp_path)

    plain = hashed("def f():\n    return 1\n")
    assert hashed('"""Module."""\ndef f():\n    """Doc."""\n    return 1  # why\n') == plain
    assert hashed("def f():\n    return 2\n") != plain


def test_the_plan_repeats_no_peer_for_a_change_of_our_code(tmp_path, results, monkeypatch):
    def planned(source, processor="Zen"):
        monkeypatch.setattr(setting, "source_hash", lambda: source)
        monkeypatch.setattr(setting, "processor", lambda: processor)
        return plan.all_jobs(setting.Folders(tmp_path / "data", tmp_path, tmp_path))

    jobs = planned("a")
    results.folder.mkdir()
    current = {}
    for job in jobs:
        results.save(job, {}, current)
        current |= results.current(runner.with_needs(jobs, [job]))
    assert results.pending(jobs) == []
    assert results.current(planned("a", "Xeon")) == {}
    kept = results.current(planned("b"))
    assert {"answer/vit/float", "score/resnet18/aimet-adaround", "speed/genai/builder"} < {*kept}
    assert [name for name in kept if "default" in name or name.startswith("verdict")] == []
