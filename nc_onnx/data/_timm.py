"""The preprocessing of a model of timm, from the `pretrained_cfg` in its `config.json`."""

from __future__ import annotations

from functools import partial

from nc_onnx.data._preprocessing import (
    BICUBIC,
    BILINEAR,
    ImageStep,
    Preprocessing,
    Scaling,
    Size,
    center_crop,
    resize,
    resize_shortest,
)
from nc_onnx.data._settings import Settings, number, numbers, wrong_value
from nc_onnx.errors import DataError, naming
from nc_onnx.interface.model_files import ModelFiles

_FILE = "config.json"
#: What timm assumes where the file is silent.
_DEFAULTS = {"interpolation": "bicubic", "crop_pct": 0.875, "crop_mode": "center"}
#: Pillow's numbers for the filters, by timm's names.
_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": BILINEAR, "bicubic": BICUBIC}


def timm_preprocessing(files: ModelFiles, size: Size | None) -> Preprocessing | None:
    """Return what timm's transform for evaluation does, or None if the model is not one of timm.

    Args:
        files: The files that lie with the model.
        size: The size that the model or the user demands. By default it is the trained one.

    Raises:
        DataError: The file has a way of cropping that is not known here, or a wrong value.
    """
    stated = files.settings(_FILE).get("pretrained_cfg")
    if not isinstance(stated, dict):
        return None
    settings = {**_DEFAULTS, **{key: value for key, value in stated.items() if value is not None}}
    with naming(files.find(_FILE), DataError):
        mean = numbers(settings, "mean")
        std = numbers(settings, "std", is_positive=True)
        steps = _steps(settings, size or _trained_size(settings))
    return Preprocessing(_FILE, steps, Scaling(mean=mean, std=std))


def _trained_size(settings: Settings) -> Size:
    shape = numbers(settings, "input_size", is_positive=True)
    if len(shape) != 3:
        raise wrong_value(settings, "input_size")
    return int(shape[1]), int(shape[2])


def _steps(settings: Settings, size: Size) -> tuple[ImageStep, ...]:
    resample = _FILTERS.get(str(settings["interpolation"]))
    if resample is None:
        raise wrong_value(settings, "interpolation")
    share = number(settings, "crop_pct", is_positive=True)
    height, width = (int(side / share) for side in size)
    crop = partial(center_crop, size=size, rounds=True)
    if settings["crop_mode"] == "squash":
        return partial(resize, size=(height, width), resample=resample), crop
    if settings["crop_mode"] != "center":
        raise wrong_value(settings, "crop_mode")
    if height != width:
        raise DataError("timm's cropping to a size that is no square is not known to nc_onnx.")
    return partial(resize_shortest, shortest=height, longest=None, resample=resample), crop
