"""Decodes an audio file to windows of one channel at one rate, a block at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from nc_onnx.errors import DataError, import_extra
from nc_onnx.files import reason

#: The samples that are decoded at once, over all channels.
_BLOCK = 1 << 18


class Clip:
    """An open audio file. `opened_clip` makes one."""

    def __init__(self, sound: Any) -> None:
        self._sound = sound
        #: Samples per second, as it is stored.
        self.rate: int = sound.samplerate

    def length_at(self, rate: int) -> int:
        """Return the number of samples that the file declares, at `rate` samples per second."""
        return -(-int(self._sound.frames) * rate // self.rate)

    def windows(self, rate: int, longest: int) -> Iterator[np.ndarray]:
        """Yield the sound in equal parts. Memory is needed for one part, not for the whole file.

        Args:
            rate: The samples per second to resample to.
            longest: The most samples in a part.
        """
        total = max(self.length_at(rate), 1)
        parts = -(-total // longest)
        size = -(-total // parts)
        waiting = np.empty(0, np.float32)
        for block in self._resampled(rate):
            waiting = np.concatenate([waiting, block])
            while len(waiting) >= size:
                yield waiting[:size]
                waiting = waiting[size:]
        if len(waiting):
            yield waiting

    def _resampled(self, rate: int) -> Iterator[np.ndarray]:
        if rate == self.rate:
            yield from self._mixed_down()
            return
        # This is the resampler of librosa and of transformers, at the quality that they use.
        soxr = import_extra("soxr", "audio", "Resampling audio")
        stream = soxr.ResampleStream(self.rate, rate, num_channels=1, quality="HQ")
        read = 0
        written = 0
        for block in self._mixed_down():
            resampled = stream.resample_chunk(block)
            read += len(block)
            written += len(resampled)
            yield resampled
        rest = stream.resample_chunk(np.empty(0, np.float32), last=True)
        # They round the length up, where soxr rounds to the nearest sample.
        missing = -(-read * rate // self.rate) - written - len(rest)
        yield np.pad(rest, (0, max(missing, 0)))

    def _mixed_down(self) -> Iterator[np.ndarray]:
        channels = self._sound.channels
        shares = np.full(channels, 1 / channels, np.float32)
        while len(block := self._sound.read(_BLOCK // channels, dtype="float32")):
            if not np.isfinite(block).all():
                raise DataError("it holds NaN or infinity. Remove or replace it.")
            yield block if channels == 1 else block @ shares


@contextmanager
def opened_clip(file: Path) -> Iterator[Clip]:
    """Open the audio file `file`, and turn a failure to decode it into a DataError."""
    soundfile = import_extra("soundfile", "audio", "Reading audio")
    try:
        # Python opens it, because libsndfile gives no cause for an error of the system.
        with file.open("rb") as stream, _forward_only(soundfile.SoundFile)(stream) as sound:
            yield Clip(sound)
    except OSError as error:
        raise DataError(f"Cannot read the clip {file}: {reason(error)}.") from error
    except soundfile.LibsndfileError as error:
        raise DataError(
            f"Cannot read the clip {file}: it is damaged, or in an encoding that libsndfile lacks "
            f"({error.error_string.rstrip('.')}). Remove it, or convert it to WAV or FLAC; if it "
            "comes from Git LFS, run `git lfs pull`."
        ) from error


@cache
def _forward_only(sound_file: type) -> Any:
    """Return a subclass of `sound_file`, which is soundfile's SoundFile, that never seeks.

    soundfile seeks after each block. In an MP3 file that drops the bits that a frame borrows from
    earlier ones, which garbles the sound there and makes the decoder print errors.
    """
    return type("ForwardReader", (sound_file,), {"seekable": lambda self: False})
