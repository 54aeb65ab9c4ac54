"""The steps that turn a decoded image into a model's input: its geometry, then its values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nc_onnx.interface.signature import check_size

if TYPE_CHECKING:
    from PIL.Image import Image

#: (height, width)
Size = tuple[int, int]
#: Resizes, crops or pads an image.
ImageStep = Callable[["Image"], "Image"]

#: Pillow's numbers for its filters, which `preprocessor_config.json` uses too.
BILINEAR = 2
BICUBIC = 3
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Scaling:
    """Maps pixels in 0..255 to `(pixels / divisor - mean) / std`."""

    divisor: float = 255
    #: One value for all channels, or one for each.
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """Return the scaled `pixels`, whose channels lie along the last axis."""
        mean = np.array(self.mean, np.float32)
        std = np.array(self.std, np.float32)
        scaled: np.ndarray = (pixels / np.float32(self.divisor) - mean) / std
        return scaled


RAW = Scaling(divisor=1)
#: The values of `ImageFolder(pixels=...)` and `--pixels`.
PRESETS = {
    "imagenet": Scaling(mean=IMAGENET_MEAN, std=IMAGENET_STD),
    "0..1": Scaling(),
    "-1..1": Scaling(mean=(0.5,), std=(0.5,)),
    "0..255": RAW,
}


@dataclass(frozen=True)
class Preprocessing:
    """How a model's images are prepared. The fields apply in their order."""

    #: Who says so, for messages.
    origin: str
    steps: tuple[ImageStep, ...]
    scaling: Scaling
    #: Whether the model takes blue first.
    is_bgr: bool = False
    #: The size to which zeros fill the scaled image, below it and on its right.
    pad_to: Size | None = None


def resize(image: Image, size: Size, resample: int = BILINEAR) -> Image:
    """Stretch `image` to `size`, with the Pillow filter `resample`."""
    height, width = size
    check_size("image", (len(image.getbands()), height, width))
    return image.resize((max(width, 1), max(height, 1)), resample)


def resize_sides(image: Image, height: int | None, width: int | None) -> Image:
    """Resize `image` to a `height` and a `width`. A missing one follows from the aspect ratio."""
    scale = height / image.height if height else (width or image.width) / image.width
    size = (height or round(image.height * scale), width or round(image.width * scale))
    return resize(image, size)


def resize_shortest(
    image: Image, shortest: int, longest: int | None, resample: int, multiple: int = 1
) -> Image:
    """Resize an image by its shorter side, and keep its aspect ratio. Rounds as transformers does.

    Args:
        image: The image.
        shortest: The new length of the shorter side.
        longest: If given, the image is made smaller where its longer side would exceed this.
        resample: A Pillow filter.
        multiple: Both sides are rounded down to a multiple of this.
    """
    short = min(image.size)
    long = max(image.size)
    exact: float = shortest
    if longest is not None and long / short * shortest > longest:
        exact = longest * short / long
    sides = (round(exact), int(exact * long / short))
    # YOLOS, which alone has a multiple, keeps the size of wide images only.
    if round(exact) == short and (multiple == 1 or image.height <= image.width):
        sides = (short, long)
    height, width = sides if image.height <= image.width else sides[::-1]
    return resize(image, (height - height % multiple, width - width % multiple), resample)


def resize_longest(image: Image, longest: int, resample: int) -> Image:
    """Resize `image` so that its longer side is `longest`, and keep its aspect ratio."""
    scale = longest / max(image.size)
    return resize(
        image, (int(image.height * scale + 0.5), int(image.width * scale + 0.5)), resample
    )


def resize_to_multiple(
    image: Image, size: Size, multiple: int, keeps_aspect: bool, resample: int
) -> Image:
    """Resize an image towards a size, to sides that a number of patches fills, as DPT does.

    Args:
        image: The image.
        size: The size to aim for.
        multiple: Both sides are rounded to the nearest multiple of this.
        keeps_aspect: Whether both sides are scaled alike, as the one that changes less.
        resample: A Pillow filter.
    """
    vertical = size[0] / image.height
    horizontal = size[1] / image.width
    if keeps_aspect:
        vertical = min(vertical, horizontal, key=lambda scale: abs(1 - scale))
        horizontal = vertical
    height = round(vertical * image.height / multiple) * multiple
    width = round(horizontal * image.width / multiple) * multiple
    return resize(image, (height, width), resample)


def resize_within(image: Image, bounds: Size, resample: int) -> Image:
    """Resize `image` to the largest size within `bounds` that keeps its aspect ratio."""
    scale = min(bounds[0] / image.height, bounds[1] / image.width)
    return resize(image, (int(image.height * scale), int(image.width * scale)), resample)


def center_crop(image: Image, size: Size, rounds: bool = False) -> Image:
    """Cut a size out of the middle of an image. What lies outside the image is black.

    Args:
        image: The image.
        size: The size to cut.
        rounds: Whether an odd margin is halved as in torchvision. transformers rounds it down.
    """
    height, width = size
    check_size("image", (len(image.getbands()), height, width))
    margins = (image.height - height, image.width - width)
    top, left = (round(margin / 2) if rounds else margin // 2 for margin in margins)
    return image.crop((left, top, left + width, top + height))


def resize_as_opencv(image: Image, size: Size) -> Image:
    """Stretch `image` to `size` bilinearly, without the smoothing that Pillow's resize adds."""
    from PIL.Image import Resampling, Transform

    height, width = size
    check_size("image", (len(image.getbands()), height, width))
    whole = (0, 0, *image.size)
    return image.transform((width, height), Transform.EXTENT, whole, Resampling.BILINEAR)


def letterbox(image: Image, size: Size, grey: int) -> Image:
    """Fit `image` into `size` with its aspect ratio, and centre it on a ground of this `grey`."""
    from PIL.Image import new

    height, width = size
    check_size("image", (len(image.getbands()), height, width))
    scale = min(height / image.height, width / image.width)
    inner = (max(round(image.height * scale), 1), max(round(image.width * scale), 1))
    colour = (grey,) * len(image.getbands())
    boxed = new(image.mode, (width, height), colour if len(colour) > 1 else grey)
    boxed.paste(resize_as_opencv(image, inner), ((width - inner[1]) // 2, (height - inner[0]) // 2))
    return boxed
