"""Clips come out as transformers' own feature extractors prepare them."""

import json
import math

import numpy as np
import pytest
import soundfile
import soxr
import transformers
from huggingface_hub import hf_hub_download
from onnx import TensorProto

from nc_onnx.data import load_samples
from nc_onnx.data._extractors import EXTRACTORS
from nc_onnx.graph.source import Source
from tests.data.test_data import model_of

#: The name, the rate, the channels and the seconds of each clip. The last spans several blocks.
CLIPS = [
    ("0.wav", 16000, 1, 1.0),
    ("1.flac", 44100, 2, 2.317),
    ("2.wav", 8000, 1, 0.71),
    ("3.mp3", 48000, 2, 7.003),
]
REPOSITORIES = {
    "openai/whisper-tiny": "WhisperFeatureExtractor",
    "facebook/wav2vec2-base-960h": "Wav2Vec2FeatureExtractor",
}


def decoded(file, rate):
    """What `transformers.audio_utils.load_audio` gives. Release 4 would need librosa for it."""
    sound, stored_rate = soundfile.read(file, dtype="float32", always_2d=True)
    length = math.ceil(len(sound) * rate / stored_rate)
    return np.pad(soxr.resample(sound.mean(1), stored_rate, rate), (0, 1))[:length]


def assert_same_as(extractor, folder, time_size="T", **arguments):
    (folder / "clips").mkdir()
    random = np.random.default_rng(0)
    wanted = []
    for name, rate, channels, seconds in CLIPS:
        time = np.arange(int(rate * seconds))[:, None] / rate
        chirp = 0.4 * np.sin(900 * time**2) + random.normal(0.01, 0.05, (len(time), channels))
        soundfile.write(folder / "clips" / name, chirp, rate)
        sound = decoded(folder / "clips" / name, extractor.sampling_rate)
        wanted.append(extractor(sound, sampling_rate=extractor.sampling_rate, **arguments))
    shapes = {name: ["N", time_size, "F"][: np.ndim(v)] for name, v in wanted[0].items()}
    if "attention_mask" in shapes:
        shapes["attention_mask"] = (TensorProto.INT64, ["N", "M"])
    source = Source(path=str(folder / "onnx/model.onnx"))
    samples = load_samples(folder / "clips", model_of(shapes), source=source)
    for feed, want in zip(samples, wanted, strict=True):
        for name, value in want.items():
            np.testing.assert_allclose(feed[name], np.asarray(value), atol=1e-3)


@pytest.mark.parametrize(("repository", "name"), REPOSITORIES.items())
def test_published_files(repository, name, tmp_path):
    hf_hub_download(repository, "preprocessor_config.json", local_dir=tmp_path)
    assert_same_as(getattr(transformers, name).from_pretrained(tmp_path), tmp_path)


@pytest.mark.parametrize("name", EXTRACTORS)
def test_files_that_transformers_saves(name, tmp_path):
    extractor = getattr(transformers, name)()
    extractor.save_pretrained(tmp_path)
    assert_same_as(extractor, tmp_path)


@pytest.mark.parametrize(
    ("name", "settings", "arguments"),
    [
        *((name, {}, {}) for name in EXTRACTORS),
        ("WhisperFeatureExtractor", {"feature_size": 128}, {"return_attention_mask": True}),
        ("WhisperFeatureExtractor", {"sampling_rate": 24000, "n_fft": 512, "chunk_length": 9}, {}),
        ("Wav2Vec2FeatureExtractor", {"sampling_rate": 8000, "do_normalize": False}, {}),
        ("ASTFeatureExtractor", {"num_mel_bins": 64, "mean": -6.8, "max_length": 800}, {}),
        ("Speech2TextFeatureExtractor", {"normalize_vars": False}, {}),
        ("SeamlessM4TFeatureExtractor", {"padding_value": 1}, {}),
    ],
)
def test_defaults_and_other_settings(name, settings, arguments, tmp_path):
    config = {"feature_extractor_type": name, **settings}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    assert_same_as(getattr(transformers, name).from_pretrained(tmp_path), tmp_path, **arguments)


@pytest.mark.parametrize(
    ("name", "steps", "is_masked"),
    [
        ("Wav2Vec2FeatureExtractor", 120_000, False),
        ("Wav2Vec2FeatureExtractor", 120_000, True),
        ("Speech2TextFeatureExtractor", 800, True),
    ],
)
def test_padding_to_the_models_fixed_length(name, steps, is_masked, tmp_path):
    extractor = getattr(transformers, name)()
    extractor.save_pretrained(tmp_path)
    padding = {"padding": "max_length", "max_length": steps, "return_attention_mask": is_masked}
    assert_same_as(extractor, tmp_path, steps, **padding)
