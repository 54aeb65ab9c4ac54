"""The feature extractors that `preprocessor_config.json` describes for sound.

Each class does what the class of its name does in transformers. tests/integration holds each row
of `EXTRACTORS` against that class.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from nc_onnx.data._mel import KALDI_FRAME, KALDI_HOP, kaldi_features, whisper_features
from nc_onnx.data._settings import (
    Settings,
    class_name,
    count,
    number,
    refuse_unknown_keys,
    stated_settings,
    unknown_class,
    wrong_value,
)
from nc_onnx.errors import DataError, naming
from nc_onnx.interface.model_files import ModelFiles

#: Samples per second. No recording format in use has more.
HIGHEST_RATE = 768_000
_MOST_BANDS = 1024
_LONGEST_FRAME = 1 << 14
_MOST_STEPS = 1 << 20
_SMALLEST_VARIANCE = 1e-7
_KALDI_RATE = 16000
# Kaldi computes on 16-bit integers.
_KALDI_FULL_SCALE = 2**15

_DEFAULTS = {
    "sampling_rate": 16000,
    "feature_size": 1,
    "padding_value": 0.0,
    "return_attention_mask": False,
}
#: Settings that are followed at this value only. Dither is random noise, for training.
_FIXED = {"padding_side": "right", "dither": 0}
_REMEDY = "Give prepared arrays, or record the program that runs the model (nc-onnx record)."


class Features(NamedTuple):
    """What a model gets for one window of sound, without a batch axis."""

    values: np.ndarray
    #: The number of steps in time that are no padding.
    real_steps: int


class Extractor(ABC):
    """Turns a window of sound into a model's input, which has a number of steps in time.

    Args:
        settings: Those of the file, over the class's `defaults`.
    """

    #: The class's own settings, with their values where the file is silent.
    defaults: ClassVar[Settings] = {}
    #: Keys that older files have, and that follow from the others.
    derived_keys: ClassVar[tuple[str, ...]] = ()
    #: The axis of time in the features. It is None for a waveform, which has no other axis.
    time_axis: ClassVar[int | None] = -2

    def __init__(self, settings: Settings) -> None:
        self.rate = count(settings, "sampling_rate", HIGHEST_RATE)
        #: The number of steps that every window is padded to, if the extractor has one.
        self.steps: int | None = None
        self._padding = number(settings, "padding_value")

    @abstractmethod
    def samples_for(self, steps: int) -> int:
        """Return the number of samples that fill `steps` steps."""

    @abstractmethod
    def extract(self, waveform: np.ndarray, steps: int | None) -> Features:
        """Return the features of `waveform`, padded to `steps` steps if that is given."""

    def _padded(self, values: np.ndarray, length: int | None) -> np.ndarray:
        """Return `values`, padded to `length` along their first axis."""
        if length is None:
            return values
        padded = np.full((length, *values.shape[1:]), self._padding, np.float32)
        padded[: len(values)] = values
        return padded


class Wav2Vec2(Extractor):
    """The waveform itself, with a mean of 0 and a variance of 1 if the settings ask for that."""

    defaults: ClassVar[Settings] = {"do_normalize": True}
    time_axis = None

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        count(settings, "feature_size", most=1)
        self._normalizes = bool(settings["do_normalize"])
        self._is_masked = bool(settings["return_attention_mask"])

    def samples_for(self, steps: int) -> int:
        return steps

    def extract(self, waveform: np.ndarray, steps: int | None) -> Features:
        values = waveform
        if not self._is_masked:
            values = self._padded(values, steps)  # Without a mask, the padding counts as sound.
        if self._normalizes:
            values = (values - values.mean()) / np.sqrt(values.var() + _SMALLEST_VARIANCE)
        return Features(self._padded(values, steps), len(waveform))


class Whisper(Extractor):
    """Log-mel features of the waveform, which is padded to a fixed length."""

    defaults: ClassVar[Settings] = {
        "feature_size": 80,
        "hop_length": 160,
        "chunk_length": 30,
        "n_fft": 400,
    }
    derived_keys = ("n_samples", "nb_max_frames", "mel_filters")
    time_axis = -1

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._bands = count(settings, "feature_size", _MOST_BANDS)
        self._frame = count(settings, "n_fft", _LONGEST_FRAME)
        self._hop = count(settings, "hop_length", _LONGEST_FRAME)
        seconds = count(settings, "chunk_length", _MOST_STEPS * self._hop // self.rate)
        self.steps = seconds * self.rate // self._hop

    def samples_for(self, steps: int) -> int:
        return steps * self._hop

    def extract(self, waveform: np.ndarray, steps: int | None) -> Features:
        padded = self._padded(waveform, steps and self.samples_for(steps))
        values = whisper_features(padded, self.rate, self._bands, self._frame, self._hop)
        return Features(values, -(-len(waveform) // self._hop))


class _Kaldi(Extractor):
    """The base of the extractors that start from Kaldi's filter bank."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        # At other rates, transformers' frames depend on whether torchaudio is installed.
        if self.rate != _KALDI_RATE:
            raise wrong_value(settings, "sampling_rate")
        self._bands = count(settings, "num_mel_bins", _MOST_BANDS)

    def samples_for(self, steps: int) -> int:
        return KALDI_FRAME + (steps - 1) * KALDI_HOP


class AST(_Kaldi):
    """Features that are padded to a fixed length, and scaled by the training set's statistics."""

    defaults: ClassVar[Settings] = {
        "num_mel_bins": 128,
        "max_length": 1024,
        "do_normalize": True,
        "mean": -4.2677393,
        "std": 4.5689974,
    }

    def __init__(self, settings: Settings) -> None:
        super().__init__({**settings, "padding_value": 0})
        self.steps = count(settings, "max_length", _MOST_STEPS)
        self._normalizes = bool(settings["do_normalize"])
        self._mean = number(settings, "mean")
        self._std = number(settings, "std", is_positive=True)

    def extract(self, waveform: np.ndarray, steps: int | None) -> Features:
        frames = kaldi_features(waveform, self.rate, self._bands, povey=False)
        values = self._padded(frames, steps)
        if self._normalizes:
            values = (values - self._mean) / (2 * self._std)
        return Features(values, len(frames))


class Speech2Text(_Kaldi):
    """Features in which each band has a mean of 0 and a variance of 1 over the window."""

    defaults: ClassVar[Settings] = {
        "num_mel_bins": 80,
        "do_ceptral_normalize": True,
        "normalize_means": True,
        "normalize_vars": True,
    }

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._centres = bool(settings["do_ceptral_normalize"] and settings["normalize_means"])
        self._scales = bool(settings["do_ceptral_normalize"] and settings["normalize_vars"])

    def extract(self, waveform: np.ndarray, steps: int | None) -> Features:
        frames = kaldi_features(waveform * _KALDI_FULL_SCALE, self.rate, self._bands, povey=True)
        if self._centres:
            frames -= frames.mean(0)
        if self._scales:
            frames /= np.sqrt(np.maximum(frames.var(0), _SMALLEST_VARIANCE))
        return Features(self._padded(frames, steps), len(frames))


class SeamlessM4T(_Kaldi):
    """Features that are normalised band by band, with two frames side by side in each step."""

    defaults: ClassVar[Settings] = {"num_mel_bins": 80, "stride": 2}

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings["stride"] != 2:
            raise wrong_value(settings, "stride")

    def samples_for(self, steps: int) -> int:
        return super().samples_for(2 * steps)

    def extract(self, waveform: np.ndarray, steps: int | None) -> Features:
        frames = kaldi_features(waveform * _KALDI_FULL_SCALE, self.rate, self._bands, povey=True)
        frames = (frames - frames.mean(0)) / np.sqrt(frames.var(0, ddof=1) + _SMALLEST_VARIANCE)
        steps = steps or -(-len(frames) // 2)
        return Features(self._padded(frames, 2 * steps).reshape(steps, -1), len(frames) // 2)


#: By the name of the class in transformers.
EXTRACTORS: dict[str, type[Extractor]] = {
    "ASTFeatureExtractor": AST,
    "SeamlessM4TFeatureExtractor": SeamlessM4T,
    "Speech2TextFeatureExtractor": Speech2Text,
    "Wav2Vec2FeatureExtractor": Wav2Vec2,
    "WhisperFeatureExtractor": Whisper,
}


def plain_waveform(rate: int) -> Extractor:
    """Return the extractor that leaves a waveform of `rate` samples per second as it is."""
    return Wav2Vec2({**_DEFAULTS, "sampling_rate": rate, "do_normalize": False})


def declared_extractor(files: ModelFiles, is_masked: bool) -> Extractor | None:
    """Return the model's feature extractor, or None if no file describes one.

    Args:
        files: The files that lie with the model.
        is_masked: Whether the model takes a mask, which the extractor is then asked for.

    Raises:
        DataError: The file has a step or an extractor that is not known here, or a wrong value.
    """
    found = stated_settings(files, "feature_extractor", "audio_processor")
    if found is None:
        return None
    file, stated = found
    try:
        with naming(file, DataError):
            return _extractor({**stated, "return_attention_mask": True} if is_masked else stated)
    except DataError as error:
        raise DataError(f"{error} {_REMEDY}") from None


def _extractor(stated: Settings) -> Extractor:
    # The first wav2vec 2.0 models were published before these files named their class.
    name = class_name(stated) or "Wav2Vec2FeatureExtractor"
    if name not in EXTRACTORS:
        raise unknown_class(name)
    kind = EXTRACTORS[name]
    refuse_unknown_keys(stated, {*_DEFAULTS, *_FIXED, *kind.defaults, *kind.derived_keys})
    for key, value in _FIXED.items():
        if stated.get(key, value) != value:
            raise wrong_value(stated, key)
    return kind({**_DEFAULTS, **kind.defaults, **stated})
