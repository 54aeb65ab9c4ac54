"""A folder of audio clips as a data source."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import numpy as np

from nc_onnx.data._clips import opened_clip
from nc_onnx.data._extractors import HIGHEST_RATE, Extractor, declared_extractor, plain_waveform
from nc_onnx.data._folders import Listing, list_files
from nc_onnx.data._reading import Item, Reading
from nc_onnx.errors import ConfigError, DataError, check_positive, naming
from nc_onnx.files import existing
from nc_onnx.interface.audio import AudioInput, audio_input
from nc_onnx.interface.signature import check_size

#: A pattern for the names of the files.
AUDIO_NAMES = r".*\.(wave?|flac|og[ga]|opus|mp3|aif[fc]?|au|caf|w64|rf64|sph)"
#: A pattern for the transcripts and the lists that speech corpora keep beside their clips.
TRANSCRIPT_NAMES = r".*\.(txt|md|csv|tsv|jsonl?|lab|srt|vtt|textgrid|phn|wrd)"

_DEFAULT_SECONDS = 30
_LONGEST_SECONDS = 3600
# Less than this is shorter than the first frames of speech models, which then fail.
_SHORTEST_SECONDS = 0.05
# A fixed axis below this holds features, such as 80 mel bands, and no stretch of a waveform.
_SHORTEST_WAVEFORM = 256


@dataclass(frozen=True)
class AudioFolder:
    """The audio clips below a folder.

    They are mixed down, resampled and prepared as the model's `preprocessor_config.json` says. A
    model without that file gets the waveform in -1..1.

    Args:
        path: A folder of clips, or one clip.
        sampling_rate: The samples per second that the model takes, if it has no such file. By
            default it is the rate of the clips, which must then all have the same.
        max_seconds: Longer clips are split into windows of at most this length. By default it is
            the length that the model or its file fixes, or else 30.
    """

    path: str | os.PathLike[str]
    sampling_rate: int | None = None
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        if self.sampling_rate is not None:
            check_positive("sampling_rate", self.sampling_rate)
            if not 1000 <= self.sampling_rate <= HIGHEST_RATE:
                raise ConfigError(
                    f"sampling_rate is in hertz, from 1000 to {HIGHEST_RATE}, such as 16000. It "
                    f"cannot be {self.sampling_rate}."
                )
        if self.max_seconds is not None:
            check_positive("max_seconds", self.max_seconds, Real)
            if not 2 * _SHORTEST_SECONDS <= self.max_seconds <= _LONGEST_SECONDS:
                raise ConfigError(
                    f"max_seconds must be from {2 * _SHORTEST_SECONDS} to {_LONGEST_SECONDS}, not "
                    f"{self.max_seconds}."
                )


def read_audio_folder(folder: AudioFolder, reading: Reading) -> Iterator[Item]:
    """Yield a sample for each window of the clips in `folder`, prepared as its options say."""
    listing = list_files(existing(folder.path, "audio folder"))
    if listing.path.is_dir():
        listing = listing.only(AUDIO_NAMES)
    reading.notice(listing.notice("audio clip", TRANSCRIPT_NAMES))
    return read_clips(listing, reading, folder)


def read_clips(
    listing: Listing, reading: Reading, options: AudioFolder | None = None
) -> Iterator[Item]:
    """Yield a sample for each clip, or for each window of a long one.

    Args:
        listing: The clips.
        reading: The reading that they belong to.
        options: What the user said about their preprocessing, if anything.
    """
    options = options or AudioFolder(listing.path)
    if not listing.files:
        raise DataError(f"No samples: {listing.path} has no WAV, FLAC, Ogg, MP3 or AIFF files.")
    target = audio_input(reading.signature)
    extractor = _extractor(options, listing, target, reading)
    axis = _time_axis(extractor, target)
    steps = target.spec.fixed(axis) or extractor.steps
    longest = _longest_window(options, extractor, steps)
    check_size(target.spec.name, (longest,))
    for file in listing.in_turns():
        for number, window in enumerate(_windows(file, extractor.rate, longest)):
            if number and not steps and not options.max_seconds:
                reading.notice(
                    f"Clips of over {_DEFAULT_SECONDS} seconds were split into windows. If the "
                    "model gets longer ones whole, give that length as max_seconds (--max-seconds)."
                )
            yield Item(_inputs(window, extractor, steps, axis, target), origin=str(file))


def _extractor(
    options: AudioFolder, listing: Listing, target: AudioInput, reading: Reading
) -> Extractor:
    """Return the extractor that lies with the model, or else the one for a plain waveform."""
    declared = declared_extractor(reading.model_files, is_masked=target.mask is not None)
    if declared is not None:
        if options.sampling_rate not in (None, declared.rate):
            raise DataError(
                f"The model's files say that it takes {declared.rate} Hz, but sampling_rate is "
                f"{options.sampling_rate}. Leave it out."
            )
        return declared
    axis = target.waveform_axis
    if axis is None or (target.spec.fixed(axis) or math.inf) < _SHORTEST_WAVEFORM:
        raise DataError(
            f"Input {target.spec} takes no waveform, and nothing says which features it takes. Put "
            "the model's preprocessor_config.json beside it, or give prepared arrays."
        )
    if options.sampling_rate is not None:
        return plain_waveform(options.sampling_rate)
    rate = _common_rate(listing)
    reading.notice(
        f"The model has no preprocessor_config.json, so it got the clips as they are: at {rate} Hz "
        "and in -1..1. Give the rate that it takes as sampling_rate (--sampling-rate)."
    )
    return plain_waveform(rate)


def _common_rate(listing: Listing) -> int:
    """Return the sampling rate that all the clips have, or refuse them."""
    first_with: dict[int, Path] = {}
    for file in listing.files:
        with opened_clip(file) as clip:
            first_with.setdefault(clip.rate, file)
        if len(first_with) > 1:
            found = " and ".join(f"{path} has {rate} Hz" for rate, path in first_with.items())
            raise DataError(
                f"{found}, and the model has no preprocessor_config.json. Give the rate that it "
                "takes, with --sampling-rate or AudioFolder(path, sampling_rate=...)."
            )
    return next(iter(first_with))


def _time_axis(extractor: Extractor, target: AudioInput) -> int:
    """Return the axis of time in the model's input, or refuse an input of another kind."""
    axis = extractor.time_axis or target.waveform_axis
    lacks_room = extractor.time_axis is not None and len(target.spec.shape or "BTF") < 3
    if axis is None or lacks_room:
        gives = "features" if extractor.time_axis else "a waveform"
        raise DataError(
            f"By the model's preprocessor_config.json, clips become {gives}, but it expects "
            f"{target.spec}. Check that the file is this model's, or give prepared arrays."
        )
    return axis


def _longest_window(options: AudioFolder, extractor: Extractor, steps: int | None) -> int:
    """Return the most samples in a window, and refuse a limit that the model cannot take."""
    wanted = round((options.max_seconds or _DEFAULT_SECONDS) * extractor.rate)
    if steps is None:
        return wanted
    room = extractor.samples_for(steps)
    if options.max_seconds is None:
        return room
    if wanted > room:
        raise DataError(
            f"The model takes {room / extractor.rate:g} seconds at once, but max_seconds is "
            f"{options.max_seconds:g}. Leave it out."
        )
    return wanted


def _windows(file: Path, rate: int, longest: int) -> Iterator[np.ndarray]:
    """Yield the windows of one clip, and refuse a clip that has none."""
    shortest = min(_SHORTEST_SECONDS * rate, longest / 2)
    has_window = False
    with opened_clip(file) as clip, naming(f"Cannot use the clip {file}", DataError):
        for window in clip.windows(rate, longest):
            # A scrap is left over where a file's header is wrong about its length.
            if len(window) >= shortest:
                has_window = True
                yield window
        if not has_window:
            raise DataError(
                f"it holds less than {1000 * shortest / rate:g} ms of sound. Remove or replace it."
            )


def _inputs(
    window: np.ndarray, extractor: Extractor, steps: int | None, axis: int, target: AudioInput
) -> dict[str, np.ndarray]:
    """Return the model's inputs for one window, whose time lies along `axis` of the input."""
    values, real_steps = extractor.extract(window, steps)
    if values.ndim == 1 and axis == -2:
        values = values[:, None]
    rank = values.ndim + 1 if target.spec.shape is None else len(target.spec.shape)
    inputs = {target.spec.name: values.reshape((1,) * (rank - values.ndim) + values.shape)}
    if target.mask is not None:
        is_real = np.arange(values.shape[axis]) < real_steps
        inputs[target.mask.name] = is_real if len(target.mask.shape or ()) == 1 else is_real[None]
    return inputs
