"""A folder of images as a data source."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from numbers import Real
from pathlib import Path

import numpy as np

from nc_onnx.data._folders import Listing, list_files
from nc_onnx.data._pixels import MODES, Decoder
from nc_onnx.data._reading import Item, Reading
from nc_onnx.errors import (
    ConfigError,
    DataError,
    check_positive,
)
from nc_onnx.files import existing
from nc_onnx.interface.signature import Input, Signature, check_size

IMAGE_NAMES = r".*\.(jpe?g|jpe|jfif|pjpeg|a?png|avif|webp|bmp|gif|tiff?|p[pgbnf]m|jp2|tga)"
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_DEFAULT_SIZE = 224
_NEARLY_BLACK = 16
_DARK = (
    "All the images are nearly black. Colour images of over 8 bits are read by their top 8 bits; "
    "if yours use only the lower ones, give them as arrays."
)


@dataclass(frozen=True)
class ImageFolder:
    """The images below `path`, resized, scaled to 0..1 and normalised as `(x - mean) / std`.

    `size` is one number or `(height, width)`, by default the model's. With neither `mean` nor
    `std`, RGB images get ImageNet's. A model with an integer input gets the raw pixels.
    `max_value` is white in images of over 8 bits, and by default follows from their values.
    """

    path: str | os.PathLike[str]
    size: int | Sequence[int] | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    max_value: float | None = None

    def __post_init__(self) -> None:
        if self.max_value is not None:
            check_positive("max_value", self.max_value, Real)
        if self.size is not None:
            sides = list(self.size) if isinstance(self.size, Sequence) else [self.size]
            if len(sides) not in (1, 2):
                raise ConfigError(f"size must be a number or (height, width), not {self.size!r}.")
            for side in sides:
                check_positive("size", side)
        _numbers("mean", self.mean, 0)
        if (_numbers("std", self.std, 1) <= 0).any():
            raise ConfigError(f"std must be positive, not {self.std!r}.")


def _numbers(name: str, value: float | Sequence[float] | None, default: float) -> np.ndarray:
    try:
        numbers = np.array(default if value is None else value, np.float32).reshape(-1)
    except (TypeError, ValueError):
        numbers = np.empty(0, np.float32)
    if not numbers.size or not np.isfinite(numbers).all():
        raise ConfigError(f"{name} must be a number or one per channel, not {value!r}.")
    return numbers


def _image_input(signature: Signature) -> Input:
    essential = signature.essential
    if len(essential) != 1 or len(essential[0].shape or "NCHW") not in (3, 4):
        raise DataError(
            f"Images suit a model with one image input, but this one expects {signature}. "
            "Give the samples as dicts of arrays."
        )
    return essential[0]


def takes_images(signature: Signature) -> bool:
    """Return whether a model with this signature has an input that images fit."""
    try:
        _layout(_image_input(signature))
    except DataError:
        return False
    return True


def read_image_folder(source: ImageFolder, reading: Reading) -> Iterator[Item]:
    listing = list_files(existing(source.path, "image folder"))
    if listing.path.is_dir():
        listing = listing.only(IMAGE_NAMES)
    reading.notice(listing.notice("image"))
    return read_images(listing, reading, source)


def read_images(
    listing: Listing, reading: Reading, source: ImageFolder | None = None
) -> Iterator[Item]:
    source = source or ImageFolder(listing.path)
    files = list(listing.files)
    if not files:
        raise DataError(f"No samples: {listing.path} has no images.")
    spec = _image_input(reading.signature)
    channels_last, channels = _layout(spec)
    height, width = _size(source, spec, channels_last, reading)
    check_size(spec.name, (channels, height, width))
    mean, std = _normalisation(source, spec, channels, reading)
    decoder = Decoder(files, source.max_value, reading)
    brightest = 0.0
    is_raw = spec.is_integer and spec.dtype not in (np.uint8, np.int8) and not source.max_value
    reading.notice(_DARK)
    for file in _interleave(files):
        pixels = decoder.pixels(file, (height, width, channels), raw=is_raw)
        if (brightest := max(brightest, np.abs(pixels[..., :3]).max())) >= _NEARLY_BLACK:
            reading.notices.pop(_DARK, None)
        if not spec.is_integer:
            pixels = (pixels / np.float32(255) - mean) / std
        elif pixels.dtype.kind == "f":
            pixels = np.rint(pixels if is_raw else pixels.clip(0, 255))
        pixels = pixels if channels_last else pixels.transpose(2, 0, 1)
        has_batch_axis = len(spec.shape or "NCHW") == 4
        yield Item({spec.name: pixels[None] if has_batch_axis else pixels}, origin=str(file))


def _interleave(files: list[Path]) -> Iterator[Path]:
    """One file of each subfolder in turn, so that the first few cover all classes."""
    folders: dict[Path, list[Path]] = {}
    for file in files:
        folders.setdefault(file.parent, []).append(file)
    return filter(None, chain.from_iterable(zip_longest(*folders.values())))


def _layout(spec: Input) -> tuple[bool, int]:
    """Whether channels come last, and how many there are."""
    first = spec.fixed(-3)
    last = spec.fixed(-1)
    if first in MODES:
        return False, first
    if last in MODES:
        return True, last
    if first is not None and last is not None:
        raise DataError(f"Input {spec} has no axis of 1, 3 or 4 channels, so images do not fit it.")
    is_named_last = "channel" in str((spec.shape or [""])[-1]).lower()
    return first is not None or is_named_last, 3


def _size(source: ImageFolder, spec: Input, channels_last: bool, reading: Reading) -> list[int]:
    fixed = [spec.fixed(axis) for axis in ((-3, -2) if channels_last else (-2, -1))]
    if source.size is None:
        size = [side or _DEFAULT_SIZE for side in fixed]
        if None in fixed:
            reading.notice(f"Images were resized to {size[0]} x {size[1]}; set size to change it.")
        return size
    size = [int(side) for side in np.broadcast_to(source.size, 2)]
    if any(side not in (None, wanted) for side, wanted in zip(fixed, size, strict=True)):
        raise DataError(f"The model expects {spec}, but size is {source.size}. Leave size out.")
    return size


def _normalisation(
    source: ImageFolder, spec: Input, channels: int, reading: Reading
) -> tuple[np.ndarray, np.ndarray]:
    mean = source.mean
    std = source.std
    if mean is not None or std is not None:
        if spec.is_integer:
            raise DataError(f"Input {spec.name!r} takes raw pixels. Leave mean and std out.")
    elif not spec.is_integer:
        if channels == 3:
            mean, std = _IMAGENET
        applied = f" and normalised with ImageNet's mean {mean} and std {std}" if mean else ""
        reading.notice(
            f"Images were scaled to 0..1{applied}. Set mean and std if the model expects otherwise."
        )
    means = _numbers("mean", mean, 0)
    stds = _numbers("std", std, 1)
    if not {len(means), len(stds)} <= {1, channels}:
        raise DataError(f"mean and std need 1 or {channels} values each, to suit input {spec}.")
    if means.max() > 1:
        raise DataError(
            f"mean {mean} is on the 0..255 scale, but applies to pixels scaled to 0..1. Divide "
            "mean and std by 255."
        )
    return means, stds
