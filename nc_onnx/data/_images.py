"""A folder of images as a data source. Its preprocessing is stated, and never guessed."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np

from nc_onnx.data._folders import Listing, list_files
from nc_onnx.data._pixels import ImageDecoder
from nc_onnx.data._preprocessing import PRESETS, RAW, Preprocessing, Scaling, Size, resize_sides
from nc_onnx.data._processors import processor_preprocessing
from nc_onnx.data._reading import Item, Reading
from nc_onnx.data._timm import timm_preprocessing
from nc_onnx.data._ultralytics import ultralytics_preprocessing
from nc_onnx.errors import ConfigError, DataError, check_choice, check_positive, naming
from nc_onnx.files import existing
from nc_onnx.interface.images import ImageInput, image_input
from nc_onnx.interface.signature import Input, check_size

if TYPE_CHECKING:
    from PIL.Image import Image

#: A pattern for the names of the files.
IMAGE_NAMES = r".*\.(jpe?g|jpe|jfif|pjpeg|a?png|avif|webp|bmp|gif|tiff?|p[pgbnf]m|jp2|tga)"
_REMEDY = (
    "Say which values the model takes, with --pixels or ImageFolder(path, pixels=...): imagenet "
    "(ImageNet's mean and std), 0..1, -1..1 or 0..255. Or give mean and std, or prepared arrays."
)


@dataclass(frozen=True)
class ImageFolder:
    """The images below a folder, and how to prepare them for the model.

    Without `pixels`, `mean` and `std`, they are prepared as the model's `preprocessor_config.json`,
    its Ultralytics metadata or timm's `config.json` says. If it has none of them, it is an error.

    Args:
        path: A folder of images, or one image.
        size: The size to resize them to, as one number or `(height, width)`. It is needed where
            neither the model nor its files give one.
        mean: With `std`, RGB pixels are scaled to 0..1 and normalised as `(x - mean) / std`. Each
            is one number, or one for each channel.
        std: See `mean`.
        max_value: The value of white in images of over 8 bits.
        pixels: The values that the model takes, in place of `mean` and `std`: "imagenet" for
            ImageNet's mean and std, or one of the ranges "0..1", "-1..1" and "0..255".
    """

    path: str | os.PathLike[str]
    size: int | Sequence[int] | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    max_value: float | None = None
    pixels: str | None = None

    def __post_init__(self) -> None:
        if self.max_value is not None:
            check_positive("max_value", self.max_value, Real)
        if self.size is not None:
            sides = list(self.size) if isinstance(self.size, Sequence) else [self.size]
            if len(sides) not in (1, 2):
                raise ConfigError(f"size must be a number or (height, width), not {self.size!r}.")
            for side in sides:
                check_positive("size", side)
        _per_channel("mean", self.mean, 0)
        if min(_per_channel("std", self.std, 1)) <= 0:
            raise ConfigError(f"std must be positive, not {self.std!r}.")
        if self.pixels is not None:
            check_choice("pixels", str(self.pixels).lower(), tuple(PRESETS))
            if self.mean is not None or self.std is not None:
                raise ConfigError("Give either pixels, or mean and std, not both.")


def read_image_folder(folder: ImageFolder, reading: Reading) -> Iterator[Item]:
    """Yield a sample for each image in `folder`, prepared as its options say."""
    listing = list_files(existing(folder.path, "image folder"))
    if listing.path.is_dir():
        listing = listing.only(IMAGE_NAMES)
    reading.notice(listing.notice("image"))
    return read_images(listing, reading, folder)


def read_images(
    listing: Listing, reading: Reading, options: ImageFolder | None = None
) -> Iterator[Item]:
    """Yield a sample for each image.

    Args:
        listing: The images.
        reading: The reading that they belong to.
        options: What the user said about their preprocessing, if anything.
    """
    options = options or ImageFolder(listing.path)
    if not listing.files:
        raise DataError(f"No samples: {listing.path} has no images.")
    target = image_input(reading.signature)
    preprocessing = _preprocessing(options, target, reading)
    keeps_depth = target.spec.is_integer and target.spec.dtype != np.uint8 and not options.max_value
    decoder = ImageDecoder(listing.files, target.channels, options.max_value, keeps_depth, reading)
    for file in listing.in_turns():
        image = decoder.decode(file)
        with naming(file, DataError):
            yield Item(_inputs(image, preprocessing, target), origin=str(file))


def _preprocessing(options: ImageFolder, target: ImageInput, reading: Reading) -> Preprocessing:
    """Return the user's preprocessing, or else that which lies with the model, or refuse."""
    spec = target.spec
    if spec.dtype == np.int8:
        raise DataError(
            f"Input {spec.name!r} takes int8, and the model does not say which value is black. "
            "Give prepared arrays."
        )
    size = _stated_size(options, target)
    scaling = _stated_scaling(options, target)
    if scaling is None and (declared := _declared(size, target, reading)) is not None:
        # A model that takes integers does the scaling itself.
        declared = replace(declared, scaling=RAW) if spec.is_integer else declared
        _check_channels(declared.scaling, target, declared.origin)
        return declared
    if scaling is None and not spec.is_integer:
        raise DataError(
            f"Nothing says how to prepare images for the input {spec.name!r}: the model has no "
            f"preprocessor_config.json, Ultralytics metadata or config.json of timm. {_REMEDY}"
        )
    height, width = size or (target.height, target.width)
    if height is None and width is None:
        raise DataError(
            f"Input {spec} leaves the size of images free. Give the one that the model is used "
            "at, with --resize or ImageFolder(path, size=...)."
        )
    step = partial(resize_sides, height=height, width=width)
    return Preprocessing("the options", (step,), scaling or RAW)


def _declared(size: Size | None, target: ImageInput, reading: Reading) -> Preprocessing | None:
    """Return the preprocessing that the model's files or its metadata declare, if any."""
    fixed_size = (target.height, target.width) if target.height and target.width else None
    try:
        return (
            processor_preprocessing(reading.model_files, size)
            or ultralytics_preprocessing(reading.model.metadata_props, size or fixed_size)
            or timm_preprocessing(reading.model_files, size or fixed_size)
        )
    except DataError as error:
        raise DataError(f"{error} {_REMEDY}") from None


def _stated_size(options: ImageFolder, target: ImageInput) -> Size | None:
    if options.size is None:
        return None
    height, width = (int(side) for side in np.broadcast_to(options.size, 2))
    if not _has_size(target, (height, width)):
        raise DataError(
            f"The model expects {target.spec}, but size is {options.size}. Leave size out."
        )
    return height, width


def _has_size(target: ImageInput, size: Size) -> bool:
    return target.height in (None, size[0]) and target.width in (None, size[1])


def _stated_scaling(options: ImageFolder, target: ImageInput) -> Scaling | None:
    """Return the scaling that the user chose, if any, and refuse one that is likely a slip."""
    if options.pixels is not None:
        scaling = PRESETS[options.pixels.lower()]
    elif options.mean is None and options.std is None:
        return None
    else:
        mean = _per_channel("mean", options.mean, 0)
        scaling = Scaling(mean=mean, std=_per_channel("std", options.std, 1))
    if target.spec.is_integer and scaling != RAW:
        raise DataError(
            f"Input {target.spec.name!r} takes raw pixels. Leave pixels, mean and std out."
        )
    _check_channels(scaling, target, options.pixels or "the options")
    if max(*scaling.mean, *scaling.std) > 1:
        raise DataError(
            "mean and std apply to pixels scaled to 0..1, but these are on the 0..255 scale. "
            "Divide both by 255."
        )
    if (options.mean is None) != (options.std is None):
        raise DataError("Give both mean and std. A mean of 0, or a std of 1, changes nothing.")
    return scaling


def _check_channels(scaling: Scaling, target: ImageInput, origin: str) -> None:
    if not {len(scaling.mean), len(scaling.std)} <= {1, target.channels}:
        raise DataError(
            f"Input {target.spec} has {target.channels} channel(s), but there are "
            f"{len(scaling.mean)} mean and {len(scaling.std)} std values in {origin}. Give mean "
            "and std one value, or one for each channel."
        )


def _per_channel(
    name: str, value: float | Sequence[float] | None, default: float
) -> tuple[float, ...]:
    try:
        numbers = np.array(default if value is None else value, np.float32).reshape(-1)
    except (TypeError, ValueError):
        numbers = np.empty(0, np.float32)
    if not numbers.size or not np.isfinite(numbers).all():
        raise ConfigError(f"{name} must be a number or one per channel, not {value!r}.")
    return tuple(numbers.tolist())


def _inputs(
    image: Image, preprocessing: Preprocessing, target: ImageInput
) -> dict[str, np.ndarray]:
    """Return the model's inputs for one decoded image."""
    for step in preprocessing.steps:
        image = step(image)
    height, width = preprocessing.pad_to or (image.height, image.width)
    if image.height > height or image.width > width or not _has_size(target, (height, width)):
        raise DataError(
            f"By {preprocessing.origin} it becomes {image.height} x {image.width} pixels, which "
            f"do not fit the input {target.spec} or the padding. Give the size to use instead, "
            "with --resize or ImageFolder(path, size=...)."
        )
    check_size(target.spec.name, (target.channels, height, width))
    values = _values(image, preprocessing, target)
    if preprocessing.pad_to:
        values = np.pad(values, ((0, height - image.height), (0, width - image.width), (0, 0)))
    if not target.is_channels_last:
        values = values.transpose(2, 0, 1)
    inputs = {target.spec.name: values[None] if target.has_batch_axis else values}
    if target.mask is not None:
        inputs[target.mask.name] = _pixel_mask(target.mask, image, (height, width))
    return inputs


def _values(image: Image, preprocessing: Preprocessing, target: ImageInput) -> np.ndarray:
    """Return an image's scaled values as [height, width, channels]."""
    pixels = np.asarray(image).reshape(image.height, image.width, -1)
    if image.mode == "F":  # A deep image is grey and opaque.
        pixels = np.repeat(pixels, target.channels, axis=-1)
        pixels[..., 3:] = 255
    if not target.spec.is_integer:
        pixels = preprocessing.scaling.apply(pixels)
    elif image.mode == "F":
        pixels = np.rint(pixels.clip(0, 255) if target.spec.dtype == np.uint8 else pixels)
    return pixels[..., ::-1] if preprocessing.is_bgr else pixels


def _pixel_mask(spec: Input, image: Image, padded: Size) -> np.ndarray:
    """Return ones over the image and zeros over its padding, at the mask's own resolution."""
    height = spec.fixed(-2) or padded[0]
    width = spec.fixed(-1) or padded[1]
    check_size(spec.name, (height, width))
    rows = np.arange(height) * padded[0] < image.height * height
    columns = np.arange(width) * padded[1] < image.width * width
    return np.outer(rows, columns)
