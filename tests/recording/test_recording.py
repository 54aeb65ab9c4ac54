"""What a recording holds, and that the program does not notice it."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.capi import _pybind_state as native
from onnxruntime.capi import onnxruntime_inference_collection as sessions

import nc_onnx
from nc_onnx.data import load_samples
from nc_onnx.graph.loading import load_model
from nc_onnx.recording.reading import read_recording
from nc_onnx.recording.tap.seen import Seen
from tests.models import applications as apps
from tests.models.applications import build, linear, normal, session, weight
from tests.paths import ROOT

CPU = native.OrtDevice(native.OrtDevice.cpu(), native.OrtDevice.default_memory(), 0)


def recorded(folder, model):
    return list(load_samples(folder, load_model(model)))


def assert_same(got, want):
    assert [sorted(feed) for feed in got] == [sorted(feed) for feed in want]
    for ours, theirs in zip(got, want, strict=True):
        for name, value in theirs.items():
            np.testing.assert_array_equal(ours[name], value, strict=True)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def by_run(runner, x):
    return runner.run(output_names=["y"], input_feed={"x": x})[0]


def by_list(runner, x):
    return runner.run(None, {"x": x.tolist()})[0]


def by_value_in_run(runner, x):
    return runner.run(None, {"x": ort.OrtValue.ortvalue_from_numpy(x)})[0]


def by_values(runner, x):
    return runner.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(x)})[0].numpy()


def by_vectors(runner, x):
    feeds, fetches = native.OrtValueVector(), native.OrtValueVector()
    feeds.push_back(native.OrtValue.ortvalue_from_numpy(x, CPU))
    runner.run_with_ortvaluevector(ort.RunOptions(), ["x"], feeds, ["y"], fetches, [CPU])
    return fetches[0].numpy().copy()


def by_callback(runner, x):
    done, feed = threading.Event(), {"x": x}
    runner.run_async(None, feed, lambda y, into, _: (into.extend(y), done.set()), outputs := [])
    assert done.wait(30)
    return outputs[0]


def bound(bind):
    def call(runner, x):
        binding = runner.io_binding()
        bind(binding, x)
        binding.bind_output("y")
        runner.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]

    return call


WAYS = [
    by_run,
    by_list,
    by_value_in_run,
    by_values,
    by_vectors,
    by_callback,
    bound(lambda b, x: b.bind_cpu_input("x", x)),
    bound(lambda b, x: b.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(x))),
    bound(lambda b, x: b.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)),
    bound(lambda b, x: b.bind_input("x", "cpu", 0, 1, shape=x.shape, buffer_ptr=x.ctypes.data)),
]


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_run_is_noted_with_its_link_and_gives_the_same_result(tmp_path, way):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2  # which run_async needs
    runner, x = ort.InferenceSession(linear().SerializeToString(), options), normal(0, 3, 64)
    want = way(runner, x)
    with nc_onnx.record(tmp_path):
        y = way(runner, x)
        by_run(runner, y)
    np.testing.assert_array_equal(y, want)
    assert_same(recorded(tmp_path, linear()), [{"x": x}, {"x": y}])
    assert read_recording(tmp_path).calls[1].inputs["x"].link.call == 0


def test_nothing_stays_patched_and_errors_pass_through(tmp_path):
    classes = sessions.Session, sessions.InferenceSession, sessions.IOBinding
    before, runner = [dict(vars(cls)) for cls in classes], session(linear())
    with pytest.raises(ValueError, match="Required inputs"), nc_onnx.record(tmp_path):
        kept = runner.run
        kept(None, {"x": normal(0, 1, 64)})
        runner.run(None, {})
    kept(None, {"x": normal(1, 1, 64)})
    assert [dict(vars(cls)) for cls in classes] == before
    assert len(recorded(tmp_path, linear())) == 1


def test_buffers_that_change_in_place_are_noted_as_they_were(tmp_path):
    runner, x, want = session(linear()), normal(0, 50, 64), []
    binding = runner.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    with nc_onnx.record(tmp_path):
        for step in range(3):
            x[17, 5] = step
            want.append({"x": x.copy()})
            runner.run_with_iobinding(binding)
        y = by_run(runner, x)
        y[17, 5] += 1
        by_run(runner, y)
    assert_same(recorded(tmp_path, linear()), [*want, want[-1], {"x": y}])


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(1, 5000), st.data())
def test_arrays_are_known_again_only_if_every_value_is_the_same(size, data):
    seen, array = Seen(), normal(size, size)
    first = seen.content(array)
    assert seen.content(array.copy()[None]) is first
    array[data.draw(st.integers(0, size - 1))] += 1
    assert seen.content(array).name != first.name


def test_a_decoder_gets_its_feeds_back_though_its_caches_are_not_stored(tmp_path):
    folder, clips = apps.export(tmp_path / "app"), normal(0, 4, 1, 300, 64)
    with nc_onnx.record(tmp_path / "calls"):
        feeds = apps.transcribe(folder, clips)[2]
    assert_same(recorded(tmp_path / "calls", folder / apps.DECODER), feeds)
    assert size_of(tmp_path / "calls") < 2.1 * clips.nbytes  # each clip, and its encoding


def test_streams_in_threads_stay_apart(tmp_path):
    model = apps.stream_model()
    with nc_onnx.record(tmp_path), ThreadPoolExecutor(4) as pool:
        streams = list(pool.map(lambda seed: apps.run_stream(model, 30, seed)[0], range(4)))
    got = recorded(tmp_path, model)
    by_start = {feeds[0]["x"].tobytes(): feeds for feeds in streams}
    assert len(got) == 120
    for start in range(0, 120, 30):
        assert_same(got[start : start + 30], by_start[got[start]["x"].tobytes()])


def test_text_and_sequences_are_stored(tmp_path):
    text = """g (string[n] words, seq(float[n]) parts) => (string[n] same, float[n] y) {
        same = Identity(words) y = ConcatFromSequence<axis = 0>(parts) }"""
    feed = {"words": np.array(["naïve", "a\nb"], object), "parts": [normal(0, 500), normal(1, 2)]}
    with nc_onnx.record(tmp_path):
        session(build(text)).run(None, feed)
    (got,) = recorded(tmp_path, build(text))
    assert got["words"].tolist() == ["naïve", "a\nb"]
    assert all(map(np.array_equal, got["parts"], feed["parts"]))


@pytest.mark.parametrize("limit", [{"max_calls": 100}, {"max_bytes": 65_000}])
def test_a_long_run_is_sampled_evenly_and_a_rare_branch_is_kept(tmp_path, limit):
    model = build(
        "g (float[b, 64] x, bool[1] on) => (float[b, 64] y) {y = MatMul(x, W)}", W=weight(0)
    )
    runner, x = session(model), normal(0, 1, 64)
    with nc_onnx.record(tmp_path, **limit):
        for number in range(3000):
            x[0, 0] = number
            runner.run(None, {"x": x, "on": np.array([number in (1234, 2001, 2777)])})
    feeds = recorded(tmp_path, model)
    numbers = np.array([feed["x"][0, 0] for feed in feeds if not feed["on"]], int)
    assert 100 <= len(feeds) <= 130 and size_of(tmp_path) < 66_000
    assert len(feeds) - len(numbers) == 3
    assert np.diff([*numbers, 3000]).max() < 70
    assert 0.4 < np.mean(numbers % 2) < 0.6


def test_a_long_stream_is_kept_in_stretches_from_all_over(tmp_path):
    model = apps.stream_model()
    with nc_onnx.record(tmp_path, max_calls=160):
        feeds = apps.run_stream(model, 1500)[0]
    numbers = [call.number for call in read_recording(tmp_path).calls]
    assert numbers[:40] == list(range(40)) and 140 < len(numbers) <= 160 and numbers[-1] > 1300
    assert_same(recorded(tmp_path, model), [feeds[number] for number in numbers])


def test_a_stream_of_large_frames_keeps_to_the_bytes(tmp_path):
    with nc_onnx.record(tmp_path, max_bytes=20_000):
        apps.run_stream(apps.stream_model(), 500)
    assert size_of(tmp_path) < 21_000


def test_a_recording_without_the_model_says_why(tmp_path):
    with nc_onnx.record(tmp_path):
        by_run(session(linear()), normal(0, 1, 64))
    with pytest.raises(nc_onnx.DataError, match=r"no call of this model.*other weights"):
        recorded(tmp_path, linear(seed=1))
    with pytest.raises(nc_onnx.DataError, match=r"no call of this model.*ran only"):
        recorded(tmp_path, apps.encoder())


def test_a_new_recording_replaces_an_earlier_one_once_it_has_a_call(tmp_path):
    for seed in (0, 1):
        with nc_onnx.record(tmp_path):
            by_run(session(linear()), normal(seed, 1, 64))
    with pytest.warns(nc_onnx.NcOnnxWarning, match="No call"), nc_onnx.record(tmp_path):
        pass
    assert_same(recorded(tmp_path, linear()), [{"x": normal(1, 1, 64)}])


def test_a_folder_of_other_files_and_a_second_recording_are_refused(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(nc_onnx.OutputError, match="no recording"), nc_onnx.record(tmp_path):
        pass
    first, second = nc_onnx.record(tmp_path / "a"), nc_onnx.record(tmp_path / "b")
    with first, pytest.raises(nc_onnx.ConfigError, match="already"), second:
        pass
    assert sorted(os.listdir(tmp_path)) == ["a", "thesis.txt"]


def test_a_failure_to_write_does_not_reach_the_program(tmp_path):
    runner, x = session(linear()), normal(0, 9, 64)
    with nc_onnx.record(tmp_path / "calls"):
        shutil.rmtree(tmp_path / "calls")
        y = by_run(runner, x)
    np.testing.assert_array_equal(y, by_run(runner, x))


FIXTURE = ROOT / "tests/fixtures/recording-v1"


@pytest.mark.parametrize("version", [1, 2])
def test_every_version_opens(version):
    """Made by `transcribe` on the first two of `clips`, with three steps."""
    folder = FIXTURE.with_name(f"recording-v{version}")
    feeds = recorded(folder, apps.decoder())
    assert [feed["past_key_values.0.decoder.key"].shape[2] for feed in feeds] == [0, 1, 2] * 2
    assert_same(recorded(folder, apps.encoder()), [{"input_features": x} for x in apps.clips(2)])


def test_a_cut_line_is_skipped_and_damage_is_named(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "calls")
    last = max(folder.glob("*/*.jsonl"))
    last.write_bytes(last.read_bytes()[:-20])
    assert len(recorded(folder, apps.decoder())) == 5
    next(folder.glob("*/*.bin")).write_bytes(b"short")
    with pytest.raises(nc_onnx.DataError, match="damaged"):
        recorded(folder, apps.decoder())
    (folder / "recording.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(nc_onnx.DataError, match="Upgrade"):
        recorded(folder, apps.decoder())
