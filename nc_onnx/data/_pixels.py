"""Decodes images of any depth, with or without transparency, to values in 0..255."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nc_onnx.data._reading import Reading
from nc_onnx.errors import DataError, import_extra

if TYPE_CHECKING:
    from PIL.Image import Image

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_DEPTHS = (1, 8, 10, 12, 16, 24, 32)
_TIFF_SAMPLE_FORMAT = 339
_UNSIGNED = (1,)
_LIGHT_INK = 200


class Decoder:
    """Reads the images of one folder, those of one number type on the same scale."""

    def __init__(self, files: list[Path], max_value: float | None, reading: Reading) -> None:
        self._files = files
        self._max_value = max_value
        self._context = reading

    def pixels(self, file: Path, shape: tuple[int, int, int], *, raw: bool) -> np.ndarray:
        """[height, width, channels], where white is 255. `raw` leaves deeper values as they are."""
        height, width, channels = shape
        with _opened(file) as stored:
            from PIL import Image, ImageOps

            image = ImageOps.exif_transpose(stored) or stored
            if _is_deep(stored):
                values = _deep_values(image, stored)
                image = Image.fromarray(values.astype(np.float32))
            else:
                image = self._flattened(image, MODES[channels])
            array = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
        array = array.reshape(height, width, -1)
        if image.mode != "F":
            return array
        white = 255 if raw else self._max_value or self._whites[values.dtype.name]
        array = np.repeat(array * np.float32(255 / white), channels, axis=-1)
        array[..., 3:] = 255
        return array

    @cached_property
    def _whites(self) -> dict[str, float]:
        """Files do not say how many of their bits are used, and one image may just be dark."""
        tops: dict[str, float] = {}
        for file in self._files:
            with _opened(file) as image:
                if _is_deep(image):
                    values = _deep_values(image, image)
                    sizes = np.abs(values.astype(np.float32))
                    top = tops.get(values.dtype.name, 0.0)
                    tops[values.dtype.name] = sizes.max(initial=top, where=np.isfinite(sizes))
        return {kind: self._white(top) for kind, top in tops.items()}

    def _white(self, top: float) -> float:
        usual = (2**bits - 1 for bits in _DEPTHS if 2 ** (bits - 4) <= top < 2**bits)
        white = next(usual, float(top) or 1)
        self._context.notice(
            f"The images with over 8 bits reach {top:g}, so {white:g} was taken as white. Set "
            "max_value if the model expects otherwise."
        )
        return white

    def _flattened(self, image: Image, mode: str) -> Image:
        """Dropping the transparency would show the colour beneath it, which is mostly black."""
        from PIL import Image

        if image.has_transparency_data or image.mode == "P":
            image = image.convert("RGBA")
        if image.mode != "RGBA" or mode == "RGBA":
            return image.convert(mode)
        grey, alpha = np.moveaxis(np.asarray(image.convert("LA"), np.float32), -1, 0)
        if alpha.min() == 255:
            return image.convert(mode)
        ground = "black" if (grey * alpha).sum() > _LIGHT_INK * alpha.sum() else "white"
        self._context.notice(f"Images with transparent parts were put on a {ground} ground.")
        return Image.alpha_composite(Image.new("RGBA", image.size, ground), image).convert(mode)


def _is_deep(image: Image) -> bool:
    return image.mode[0] in "IF"


def _deep_values(image: Image, stored: Image) -> np.ndarray:
    values = np.asarray(image)
    tags = getattr(stored, "tag_v2", None)
    if values.dtype == np.int32 and tags and tags.get(_TIFF_SAMPLE_FORMAT, _UNSIGNED) == _UNSIGNED:
        values = values.view(np.uint32)  # Pillow has no mode for them.
    return values


@contextmanager
def _opened(file: Path) -> Iterator[Image]:
    import_extra("PIL", "images", "Reading images")
    from PIL import Image

    try:
        with Image.open(file) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"Cannot read the image {file}: {error}. Remove or replace it.") from error
