"""Sound, judged by its spectrum over time. Its phase and a slight change of pace go unheard."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np

from nc_onnx.measure.figures import Figure, Word
from nc_onnx.measure.origins import head_widths
from nc_onnx.measure.rules.base import (
    MAX_LOSS,
    TOLERANCE,
    Measurements,
    Output,
    OutputRule,
    Pair,
    word_for,
)
from nc_onnx.measure.rules.numbers import LOSS_PER_ERROR
from nc_onnx.numerics.grid import Array

# By convention, this log-mel distance meets the default tolerance. A search aims for a tenth less.
_TOLERATED_DB = 2.0
_LOSS_PER_SQUARED_DB = MAX_LOSS / (0.9 * _TOLERATED_DB) ** 2
# The usual spectrogram of speech synthesis. Nothing in a graph gives the sampling rate, and at
# another rate the same bands cover proportionally other frequencies.
_RATE = 22050
_HIGHEST_HZ = 8000
_WINDOW = 1024
_HOP = 256
_BANDS = 80
# What lies 60 dB under a clip's loudest band is not heard, nor is a clip 80 dB under the others.
_FLOOR = 1e-6
_SILENCE = 1e-8
_SHORTEST = 4 * _WINDOW
_MOST_CHANNELS = 2
# The alignment may stray this many frames from an even pace, which is about 0.7 seconds.
_MOST_DRIFT = 64


def _clips(tensor: Array) -> Array:
    """Return the tensor as [clips, time]. Time is its longest axis, and each channel is a clip."""
    if not tensor.size:
        return np.zeros((0, 1))
    time = int(np.argmax(tensor.shape))
    return np.moveaxis(tensor, time, -1).reshape(-1, tensor.shape[time]).astype(np.float64)


def is_waveform(output: Output) -> bool:
    """Return whether each sample is one or two long series of values that swing about zero."""
    dtype = output.examples[0].dtype
    lengths = [max(example.shape) for example in output.examples]
    if not (dtype.kind == "f" or dtype == np.int16) or np.median(lengths) < _SHORTEST:
        return False
    if output.ndim > 1 and output.examples[0][:1].size > _MOST_CHANNELS * lengths[0]:
        return False
    values = output.values().astype(np.float64)
    is_along_batch = output.ndim > 1 and output.shape[0] == lengths[0]
    return not is_along_batch and bool(abs(values.mean()) < values.std() / 2)


class Audio(OutputRule):
    """The log-mel distance along the best alignment in time, and the change of duration."""

    kind = "audio"
    loss_limit = _LOSS_PER_SQUARED_DB * _TOLERATED_DB**2
    aligns = True

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        clips = (clip for example in output.examples[:4] for clip in _clips(example))
        loudest = np.nanmax([0, *(_mel_power(clip).max() for clip in clips)])
        self._least_power = max(_SILENCE * float(loudest), 1e-20)

    @property
    def task(self) -> str:
        return "sound"

    @classmethod
    def recognizes(cls, output: Output) -> bool:
        """A waveform that is as long as an input, or as a layer is wide, may be any signal."""
        if not is_waveform(output):
            return False
        length = max(output.shape)
        sizes = [size for value in output.feeds[0].values() for size in getattr(value, "shape", ())]
        return max(sizes, default=0) < length / 4 and length not in head_widths(output.value)

    def measure(self, pair: Pair) -> Measurements:
        wanted = _clips(pair.want)
        given = _clips(pair.got)
        if not len(wanted):
            return {}
        if len(given) != len(wanted):
            given = np.zeros((len(wanted), 1))
        distances = [
            _aligned_distance(self._log_mel(want), self._log_mel(got))
            for want, got in zip(wanted, given, strict=True)
        ]
        owners = np.arange(len(wanted)) * pair.samples // len(wanted)
        counts = np.bincount(owners, minlength=pair.samples).astype(np.float64)
        change = abs(given.shape[1] / wanted.shape[1] - 1)
        return {
            "mel_db": (np.bincount(owners, distances, pair.samples), counts),
            "duration_change": (change * counts, counts),
        }

    def _log_mel(self, clip: Array) -> Array:
        power = _mel_power(clip)
        floor = np.maximum(_FLOOR * power.max(), self._least_power)
        decibels: Array = 10 * np.log10(np.maximum(power, floor))
        return decibels.astype(np.float32)

    def derive(self, means: dict[str, Array]) -> dict[str, Array]:
        of_sound = _LOSS_PER_SQUARED_DB * means["mel_db"] ** 2
        return {
            **means,
            "loss": np.maximum(of_sound, LOSS_PER_ERROR * means["duration_change"] ** 2),
        }

    def describe(self, figures: Mapping[str, Figure]) -> str:
        limit = _TOLERATED_DB * self.tolerance / TOLERANCE
        return (
            f"the spectrum differs by {figures['mel_db']:.2f} dB, where {limit:.2g} dB may, and "
            f"the duration by {figures['duration_change'].value:.1%}"
        )

    def decide(self, figures: Mapping[str, Figure]) -> Word:
        limits = {
            "mel_db": _TOLERATED_DB * self.tolerance / TOLERANCE,
            "duration_change": self.tolerance,
        }
        words = [word_for(figures[name], x, x / 2, 1.5 * x) for name, x in limits.items()]
        if "inaccurate" in words:
            return "inaccurate"
        return "unverified" if "unverified" in words else "accurate"


@functools.cache
def _mel_filters() -> Array:
    """Return triangular filters that are evenly spaced on the mel scale, as [bins, bands]."""
    corners = 700 * np.expm1(np.linspace(0, np.log1p(_HIGHEST_HZ / 700), _BANDS + 2))
    hertz = np.fft.rfftfreq(_WINDOW, 1 / _RATE)[:, None]
    rising = (hertz - corners[:-2]) / np.diff(corners)[:-1]
    falling = (corners[2:] - hertz) / np.diff(corners)[1:]
    filters: Array = np.minimum(rising, falling).clip(min=0)
    return filters


def _mel_power(clip: Array) -> Array:
    """Return the power of a clip as [frames, bands]."""
    padded = np.pad(clip, _WINDOW // 2)
    frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW)[::_HOP]
    power: Array = np.square(np.abs(np.fft.rfft(frames * np.hanning(_WINDOW)))) @ _mel_filters()
    return power


def _aligned_distance(want: Array, got: Array) -> float:
    """Return the mean distance between the frames of two spectrograms, by dynamic time warping.

    A step in one clip costs the distance once, and a step in both costs it twice. So every path
    has the same total weight, which is the sum of the two lengths.
    """
    pace = len(got) / len(want)
    reach = _MOST_DRIFT + int(pace)
    # costs[j] is that of the best path that has used this many frames of `got`.
    costs = np.full(len(got) + 1, np.inf)
    costs[0] = 0
    for index, frame in enumerate(want):
        start = max(0, int(index * pace) - reach)
        end = min(len(got), int((index + 1) * pace) + reach)
        distances = np.abs(got[start:end] - frame).mean(1, dtype=np.float64)
        arriving = np.minimum(costs[start + 1 : end + 1], costs[start:end] + distances) + distances
        # A path may go on through further frames of `got`, which a running minimum finds at once.
        onward = np.cumsum(distances)
        costs[start + 1 : end + 1] = np.minimum.accumulate(arriving - onward) + onward
        costs[start] = np.inf
    return float(costs[-1] / (len(want) + len(got)))
