"""Audio clips are mixed down, resampled, split and prepared as the model's files say."""

import json
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto as T

import nc_onnx
from nc_onnx.cli import main
from nc_onnx.data import AudioFolder, load_samples, sample_files
from nc_onnx.errors import ConfigError, DataError, MissingExtraError
from nc_onnx.graph.source import Source
from tests.data.test_data import ENCODER, load, model_of
from tests.models.written import written

WAVEFORM = model_of({"x": ["N", "T"]})
FEATURES = model_of({"x": ["N", "A", "B"]})
PLAIN = {"sampling_rate": 16000, "do_normalize": False}
WHISPER = {"feature_extractor_type": "WhisperFeatureExtractor"}


def tone(seconds=1.0, rate=16000, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


@pytest.fixture
def clips(tmp_path):
    (tmp_path / "clips").mkdir()
    return tmp_path / "clips"


def beside(clips, config, name="preprocessor_config.json"):
    (clips.parent / name).write_text(json.dumps(config))
    return Source(path=str(clips.parent / "model.onnx"))


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "tolerance"),
    [
        ("a.wav", 16000, "PCM_16", 1e-4),
        ("a.WAV", 44100, "PCM_24", 1e-4),
        ("a.wav", 8000, "PCM_U8", 0.02),
        ("a.wav", 8000, "ULAW", 0.02),
        ("a.wav", 96000, "DOUBLE", 1e-4),
        ("é 1.flac", 22050, None, 1e-4),
        ("a.aiff", 48000, None, 1e-4),
        ("a.ogg", 44100, "VORBIS", 0.05),
        ("a.ogg", 48000, "OPUS", 0.05),
        ("a.mp3", 44100, None, 0.05),
    ],
)
def test_any_format_and_rate_gives_the_same_sound(clips, name, rate, subtype, tolerance):
    stereo = np.outer(tone(rate=rate), [1.5, 0.5])
    soundfile.write(clips / name, stereo, rate, subtype)
    samples = load(clips, WAVEFORM, source=beside(clips, PLAIN))
    assert samples[0]["x"].shape == (1, 16000) and not samples.notices
    np.testing.assert_allclose(samples[0]["x"][0, 800:-800], tone()[800:-800], atol=tolerance)


def test_what_is_too_high_for_the_models_rate_is_filtered_out(clips):
    soundfile.write(clips / "a.wav", tone(rate=48000, hertz=11000), 48000)
    (feed,) = load(clips, WAVEFORM, source=beside(clips, PLAIN))
    assert abs(feed["x"][0, 800:-800]).max() < 1e-3


@pytest.mark.parametrize(("name", "rate"), [("a.mp3", 16000), ("a.wav", 11025)])
def test_a_long_clip_has_no_seams(clips, name, rate, capfd):
    soundfile.write(clips / name, tone(35, rate), rate)
    samples = load(clips, WAVEFORM, source=beside(clips, PLAIN))
    assert [feed["x"].shape for feed in samples] == [(1, 280_000)] * 2
    whole = np.concatenate([feed["x"][0] for feed in samples])
    assert abs(whole - tone(35))[2000:-2000].max() < 0.05
    assert "--max-seconds" in samples.notices[0] and not capfd.readouterr().err


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.integers(800, 9000), st.integers(1600, 4000))
def test_windows_hold_the_whole_clip_once(tmp_path_factory, length, longest):
    file = tmp_path_factory.mktemp("clip") / "a.wav"
    sound = np.random.default_rng(length).uniform(-1, 1, length).astype("f")
    soundfile.write(file, sound, 16000, "FLOAT")
    samples = load_samples(AudioFolder(file, 16000, longest / 16000), WAVEFORM)
    windows = [feed["x"][0] for feed in samples]
    assert np.array_equal(np.concatenate(windows), sound)
    assert len(windows) == -(-length // longest) and max(map(len, windows)) <= longest


def test_memory_does_not_grow_with_the_clip(clips, monkeypatch):
    monkeypatch.setattr("nc_onnx.runtime.spool.MEMORY_BUDGET", 0)
    noise = np.random.default_rng(0).integers(-999, 999, 8_000_000, np.int16)
    soundfile.write(clips / "a.wav", noise, 16000)
    tracemalloc.start()
    samples = load_samples(AudioFolder(clips, 16000, max_seconds=5), WAVEFORM)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(samples) == 100 and peak < 8_000_000


@pytest.mark.parametrize("shape", [["T"], ["N", "T"], ["N", 1, "T"], ["N", "T", 1], [1, 16000]])
def test_the_model_sets_the_layout(clips, shape):
    soundfile.write(clips / "a.wav", tone(), 16000)
    (feed,) = load(clips, model_of({"x": shape}))
    np.testing.assert_allclose(feed["x"].ravel(), tone(), atol=1e-4)


def test_a_fixed_length_is_padded_after_normalising_and_masked(clips):
    soundfile.write(clips / "a.wav", tone(0.5) + 0.2, 16000)
    model = model_of({"x": ["N", 10000], "attention_mask": (T.INT64, ["N", 10000])})
    source = beside(clips, {"feature_extractor": {"padding_value": 3}}, "processor_config.json")
    (feed,) = load(clips, model, source=source)
    np.testing.assert_allclose(feed["x"][0, :8000], tone(0.5) * 8**0.5, atol=1e-3)
    assert (feed["x"][0, 8000:] == 3).all()
    assert feed["attention_mask"].tolist() == [[1] * 8000 + [0] * 2000]


def test_whisper_gets_thirty_seconds_of_log_mel_features(clips):
    soundfile.write(clips / "1.wav", tone(2, 22050, hertz=1000), 22050)
    soundfile.write(clips / "2.wav", tone(31), 16000)
    samples = load(clips, FEATURES, source=beside(clips, WHISPER))
    assert [feed["x"].shape for feed in samples] == [(1, 80, 3000)] * 3 and not samples.notices
    features = samples[0]["x"][0]
    # 1 kHz is 15 of the 45.2 mels up to 8 kHz. The silence lies 80 dB, or 2 units, below the top.
    assert (features[:, 5:195].argmax(0) == 26).all()
    np.testing.assert_allclose(features[:, 205:], features.max() - 2, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("AST", (1, 1024, 128)), ("Speech2Text", (1, 98, 80)), ("SeamlessM4T", (1, 49, 160))],
)
def test_kaldis_features_follow_the_loudness_and_stay_finite_in_silence(clips, name, shape):
    soundfile.write(clips / "1.wav", tone() * np.linspace(0, 1, 16000), 16000)
    soundfile.write(clips / "2.wav", np.zeros(16000), 16000)
    config = {"feature_extractor_type": f"{name}FeatureExtractor"}
    rising, silent = load(clips, FEATURES, source=beside(clips, config))
    assert rising["x"].shape == silent["x"].shape == shape
    band = {"AST": 22}.get(name, 14)  # The one that holds the tone.
    assert (np.diff(rising["x"][0, :45:5, band]) > 0).all() and np.ptp(silent["x"][0, :40]) < 1e-3


def test_without_a_config_the_clips_must_agree_on_a_rate(clips):
    soundfile.write(clips / "1.wav", tone(rate=8000), 8000)
    assert "at 8000 Hz" in load(clips, WAVEFORM).notices[0]
    soundfile.write(clips / "2.wav", tone(), 16000)
    with pytest.raises(DataError, match=r"1\.wav has 8000 Hz and .*16000 Hz.*--sampling-rate"):
        load(clips, WAVEFORM)
    samples = load(AudioFolder(clips, sampling_rate=4000), WAVEFORM)
    assert [feed["x"].shape for feed in samples] == [(1, 4000)] * 2 and not samples.notices


def test_a_corpus_is_read_by_its_clips_and_its_speakers_take_turns(clips):
    for number, name in enumerate(["a/1.wav", "a/2.wav", "b/1.wav"], 1):
        (clips / name).parent.mkdir(exist_ok=True)
        soundfile.write(clips / name, tone(number / 10), 16000)
    for name in ("metadata.csv", "a/1.trans.txt", "b/._1.wav"):
        (clips / name).write_text("words")
    samples = load(clips, WAVEFORM, source=beside(clips, PLAIN))
    assert [feed["x"].size for feed in samples] == [1600, 4800, 3200] and not samples.notices
    assert clips / "a/2.wav" in sample_files(AudioFolder(clips))
    for number in range(3):
        (clips / f"cover{number}.jpg").write_text("")
    assert "3 other files skipped" in load(clips, WAVEFORM, source=beside(clips, PLAIN)).notices[0]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.wav", lambda content: b"", "damaged.*Remove it"),
        ("a.wav", lambda content: b"version https://git-lfs", "git lfs pull"),
        ("a.flac", lambda content: content[: len(content) // 2], "damaged.*Remove it"),
        ("a.wav", lambda content: content[:44], "less than 50 ms.*Remove"),
        ("a.wav", lambda content: content[:500], "less than 50 ms.*Remove"),
    ],
)
def test_a_damaged_clip_is_named(clips, name, damage, message):
    soundfile.write(clips / name, tone(), 16000)
    (clips / name).write_bytes(damage((clips / name).read_bytes()))
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        load(clips, WAVEFORM, source=beside(clips, PLAIN))


def test_a_clip_that_holds_no_numbers_or_is_a_broken_link_is_named(clips):
    soundfile.write(clips / "a.wav", np.full(1600, np.nan), 16000, "FLOAT")
    with pytest.raises(DataError, match=r"a\.wav: it holds NaN"):
        load(clips, WAVEFORM)
    (clips / "b.wav").symlink_to(clips / "gone.wav")
    with pytest.raises(DataError, match=r"b\.wav: No such file"):
        load(clips, WAVEFORM)


@pytest.mark.parametrize(
    ("config", "model", "message"),
    [
        ({"feature_extractor_type": "ClapFeatureExtractor"}, FEATURES, "Clap.*not known.*arrays"),
        ({**WHISPER, "do_trim": True}, FEATURES, "'do_trim' is not known.*arrays"),
        ({**WHISPER, "dither": 0.1}, FEATURES, "0.1 of 'dither'"),
        ({**WHISPER, "n_fft": 10**9}, FEATURES, "'n_fft'"),
        ({"sampling_rate": "16k"}, WAVEFORM, "'16k' of 'sampling_rate'"),
        ({"feature_size": 80}, FEATURES, "80 of 'feature_size'"),
        (WHISPER, model_of({"x": ["N", 128, 3000]}), r"found \[1, 80, 3000\]"),
        (WHISPER, WAVEFORM, "become features"),
        (PLAIN, model_of({"x": ["N", 80, "T"]}), "become a waveform"),
        (None, model_of({"x": ["N", 80, "T"]}), "no waveform.*preprocessor_config"),
        (None, model_of({"x": ["N", 80]}), "no waveform"),
        (PLAIN, ENCODER, "one float input"),
    ],
)
def test_what_cannot_be_prepared_is_refused(clips, config, model, message):
    soundfile.write(clips / "a.wav", tone(), 16000)
    with pytest.raises(DataError, match=message):
        load(clips, model, source=beside(clips, config) if config else Source())


def test_options_that_contradict_the_model_are_refused(clips):
    soundfile.write(clips / "a.wav", tone(), 16000)
    with pytest.raises(DataError, match="takes 16000 Hz"):
        load(AudioFolder(clips, 8000), FEATURES, source=beside(clips, WHISPER))
    with pytest.raises(DataError, match="takes 30 seconds"):
        load(AudioFolder(clips, max_seconds=40), FEATURES, source=beside(clips, WHISPER))
    for options in ({"sampling_rate": 16}, {"max_seconds": float("inf")}, {"max_seconds": "3"}):
        with pytest.raises(ConfigError, match=next(iter(options))):
            AudioFolder(clips, **options)


def test_the_missing_extra_is_named(clips, monkeypatch):
    soundfile.write(clips / "a.wav", tone(), 16000)
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(MissingExtraError, match=r"nc-onnx\[audio\]"):
        load(clips, WAVEFORM)


def test_a_folder_of_clips_is_data_for_every_entry_point(clips, tmp_path, capsys):
    model, _ = written(
        "(float[B, N] x) => (float[B, 32, T] y) { c = Unsqueeze(x, one)"
        "  y = Conv<strides=[160]>(c, w) }",
        one=[1],
        w=(32, 1, 400),
    )
    onnx.save(model, tmp_path / "model.onnx")
    random = np.random.default_rng(0)
    for number in range(8):
        soundfile.write(clips / f"{number}.wav", random.normal(0, 0.1, 8000), 8000)
    report = nc_onnx.quantize(tmp_path / "model.onnx", data=clips, threads=1).report
    assert report.verdict == "accurate"

    command = ["quantize", str(tmp_path / "model.onnx"), "-o", str(tmp_path / "out.onnx")]
    options = ["--sampling-rate", "16000", "--max-seconds", "0.5", "--threads", "1"]
    assert main([*command, "--data", str(clips), *options]) == 0
    assert "16 samples" in capsys.readouterr().out


def test_a_folder_of_another_format_is_told_what_it_has(clips):
    (clips / "memo.m4a").write_bytes(b"sound")
    with pytest.raises(DataError, match=r"which has only memo\.m4a\. Give .*WAV"):
        load(clips, WAVEFORM)
