"""Log-mel features of a waveform, in Whisper's convention and in Kaldi's.

Both cut the waveform into overlapping frames, take each frame's power spectrum, sum it in
triangular bands that are evenly spaced in pitch (mels), and take the logarithm.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

#: Kaldi's frames are 25 ms long and 10 ms apart. These are samples at 16 kHz.
KALDI_FRAME = 400
KALDI_HOP = 160
_KALDI_FFT = 512
_KALDI_LOWEST_HERTZ = 20
_PREEMPHASIS = 0.97

_WHISPER_HIGHEST_HERTZ = 8000
# Slaney's mel scale is linear up to 1 kHz, which is 15 mels. Above, 27 mels are a factor of 6.4.
_KNEE_HERTZ = 1000
_KNEE_MELS = 15
_LOG_PER_MEL = np.log(6.4) / 27


def whisper_features(
    waveform: np.ndarray, rate: int, bands: int, frame: int, hop: int
) -> np.ndarray:
    """Return Whisper's features as [bands, frames], with a frame for each whole hop.

    Args:
        waveform: The samples, in -1..1.
        rate: Samples per second.
        bands: The number of mel bands.
        frame: The samples in a frame.
        hop: The samples from one frame to the next.
    """
    centred = np.pad(waveform, frame // 2, mode="reflect")
    frames = sliding_window_view(centred, frame)[::hop][: len(waveform) // hop]
    periodic_hann = np.hanning(frame + 1)[:-1].astype(np.float32)
    energies = _slaney_bands(rate, bands, frame) @ _power(frames * periodic_hann, frame).T
    logs = np.log10(np.maximum(energies, 1e-10))
    # Whisper keeps the top 80 dB, and moves them to about -1..1.
    features: np.ndarray = (np.maximum(logs, logs.max() - 8) + 4) / 4
    return features


def kaldi_features(waveform: np.ndarray, rate: int, bands: int, *, povey: bool) -> np.ndarray:
    """Return Kaldi's filter bank features as [frames, bands], for the frames that fit whole.

    Args:
        waveform: The samples, of which there are at least `KALDI_FRAME`.
        rate: Samples per second.
        bands: The number of mel bands.
        povey: Whether to use Kaldi's own window, which is a little wider than Hann's.
    """
    frames = sliding_window_view(waveform.astype(np.float64), KALDI_FRAME)[::KALDI_HOP]
    frames = frames - frames.mean(1, keepdims=True)
    frames[:, 1:] -= _PREEMPHASIS * frames[:, :-1]
    frames[:, 0] *= 1 - _PREEMPHASIS
    frames *= np.hanning(KALDI_FRAME) ** (0.85 if povey else 1)
    energies = _power(frames, _KALDI_FFT) @ _kaldi_bands(rate, bands).T
    features: np.ndarray = np.log(np.maximum(energies, np.finfo(np.float32).eps))
    return features


def _power(frames: np.ndarray, length: int) -> np.ndarray:
    # scipy's transform stays in float32, and its import is too slow for the start of every run.
    from scipy.fft import rfft

    spectrum = rfft(frames, length)
    power: np.ndarray = spectrum.real**2 + spectrum.imag**2
    return power


@lru_cache(maxsize=1)
def _slaney_bands(rate: int, bands: int, frame: int) -> np.ndarray:
    """Return bands that are triangles in hertz, and have equal areas."""
    highest = _KNEE_MELS + np.log(_WHISPER_HIGHEST_HERTZ / _KNEE_HERTZ) / _LOG_PER_MEL
    mels = np.linspace(0, highest, bands + 2)
    above_knee = np.exp((mels - _KNEE_MELS) * _LOG_PER_MEL)
    corners = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above_knee)
    triangles = _triangles(corners, np.linspace(0, rate // 2, frame // 2 + 1))
    half_widths = (corners[2:] - corners[:-2]) / 2
    weights: np.ndarray = (triangles / half_widths[:, None]).astype(np.float32)
    return weights


@lru_cache(maxsize=1)
def _kaldi_bands(rate: int, bands: int) -> np.ndarray:
    """Return bands that are triangles in mels, and have equal heights."""
    lowest, highest = _kaldi_mels(np.array([_KALDI_LOWEST_HERTZ, rate // 2]))
    bins = _kaldi_mels(np.fft.rfftfreq(_KALDI_FFT, 1 / rate))
    return _triangles(np.linspace(lowest, highest, bands + 2), bins)


def _kaldi_mels(hertz: np.ndarray) -> np.ndarray:
    mels: np.ndarray = 1127 * np.log1p(hertz / 700)
    return mels


def _triangles(corners: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Return each band's weight at `bins`. A band rises and falls over three `corners` in a row."""
    return np.array([np.interp(bins, band, (0, 1, 0)) for band in sliding_window_view(corners, 3)])
