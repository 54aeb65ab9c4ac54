"""Decodes images of any depth, with or without transparency, to values in 0..255."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nc_onnx.data._reading import Reading
from nc_onnx.errors import DataError, import_extra

if TYPE_CHECKING:
    from PIL.Image import Image

#: Pillow's mode for each number of channels.
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_WHITE_OF_16_BITS = 2**16 - 1
# Sensors of up to 14 bits store their values in 16. A higher value shows that all 16 are in use.
_BEYOND_14_BITS = 2**14
_DEEP_COLOUR = "16-bit colour"
_TIFF_SAMPLE_FORMAT = 339
_UNSIGNED = (1,)
# What is visible on a transparent ground counts as white ink if its mean grey is above this.
_LIGHT_INK = 200


class ImageDecoder:
    """Decodes the images of one folder. Those of one number type share one scale.

    Args:
        files: All the images.
        channels: The number of channels that the model takes.
        max_value: The value of white in images of over 8 bits, if the user gave it.
        keeps_depth: Whether values of over 8 bits go to the model as they are.
        reading: The reading that the images belong to.
    """

    def __init__(
        self,
        files: Sequence[Path],
        channels: int,
        max_value: float | None,
        keeps_depth: bool,
        reading: Reading,
    ) -> None:
        self._files = files
        self._mode = MODES[channels]
        self._stated_white = 255 if keeps_depth else max_value
        self._reading = reading

    def decode(self, file: Path) -> Image:
        """Return the upright image, with 255 as white. A deep grey one has a channel of floats."""
        with _opened(file) as stored:
            from PIL import Image, ImageOps

            if _is_deep_colour(stored):
                self._check_deep_colour(file)
            image = ImageOps.exif_transpose(stored) or stored
            if not _is_deep_grey(stored):
                return self._flattened(image)
            values = _deep_values(image, stored)
        white = self._stated_white or self._evident_white(values.dtype.name, file)
        return Image.fromarray(values.astype(np.float32) * np.float32(255 / white))

    def _evident_white(self, number_type: str, file: Path) -> float:
        """Return the white that a type's values leave no doubt about. No file declares it."""
        top = self._brightest[number_type]
        if number_type == "uint16" and top >= _BEYOND_14_BITS:
            return _WHITE_OF_16_BITS
        if number_type == "float32" and top <= 1:
            return 1
        raise DataError(
            f"{file} holds {number_type} values, and such images here reach {top:g}, which does "
            "not tell what is white. Give that as max_value (--max-value), such as 4095 for 12 "
            "bits."
        )

    def _check_deep_colour(self, file: Path) -> None:
        """Pillow reads only the top 8 bits of these, which is right if all 16 are in use."""
        if self._stated_white == _WHITE_OF_16_BITS:
            return
        if self._stated_white is None and self._brightest[_DEEP_COLOUR] >= _BEYOND_14_BITS:
            return
        raise DataError(
            f"{file} has 16 bits in each colour, of which only the top 8 can be read. If "
            f"{_WHITE_OF_16_BITS} is white, give that as max_value (--max-value). Otherwise give "
            "the images as arrays."
        )

    @cached_property
    def _brightest(self) -> dict[str, float]:
        """The largest value of each deep number type in all the files, as one may just be dark."""
        tops: dict[str, float] = {}
        for file in self._files:
            with _opened(file) as image:
                if _is_deep_colour(image):
                    number_type = _DEEP_COLOUR
                    sizes = np.asarray(image.convert("RGB"), np.float32) * 256
                elif _is_deep_grey(image):
                    values = _deep_values(image, image)
                    number_type = values.dtype.name
                    sizes = np.abs(values.astype(np.float32))
                else:
                    continue
            top = tops.get(number_type, 0.0)
            tops[number_type] = float(sizes.max(initial=top, where=np.isfinite(sizes)))
        return tops

    def _flattened(self, image: Image) -> Image:
        """Convert an image to the model's channels, and put any transparent parts on a ground.

        Just dropping the transparency would show the colour beneath it, which is mostly black.
        """
        from PIL import Image

        if image.has_transparency_data or image.mode == "P":
            image = image.convert("RGBA")
        if image.mode != "RGBA" or self._mode == "RGBA":
            return image.convert(self._mode)
        grey, alpha = np.moveaxis(np.asarray(image.convert("LA"), np.float32), -1, 0)
        if alpha.min() == 255:
            return image.convert(self._mode)
        colour = "black" if (grey * alpha).sum() > _LIGHT_INK * alpha.sum() else "white"
        self._reading.notice(f"Images with transparent parts were put on a {colour} ground.")
        ground = Image.new("RGBA", image.size, colour)
        return Image.alpha_composite(ground, image).convert(self._mode)


def _is_deep_grey(image: Image) -> bool:
    return image.mode[0] in "IF"


def _is_deep_colour(image: Image) -> bool:
    """Return whether a file that is still undecoded stores 16 bits in each of several channels."""
    layouts = str(getattr(image, "tile", ""))
    return re.search(r"'(RGB[AaX]?|LA|CMYK);16[BLN]'", layouts) is not None


def _deep_values(image: Image, stored: Image) -> np.ndarray:
    values = np.asarray(image)
    tags = getattr(stored, "tag_v2", None)
    if values.dtype == np.int32 and tags and tags.get(_TIFF_SAMPLE_FORMAT, _UNSIGNED) == _UNSIGNED:
        values = values.view(np.uint32)  # Pillow has no mode for unsigned 32 bits.
    return values


@contextmanager
def _opened(file: Path) -> Iterator[Image]:
    import_extra("PIL", "images", "Reading images")
    from PIL import Image

    try:
        with Image.open(file) as image:
            yield image
    except DataError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"Cannot read the image {file}: {error}. Remove or replace it.") from error
