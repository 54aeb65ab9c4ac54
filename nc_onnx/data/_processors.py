"""The preprocessing that `preprocessor_config.json` describes, read as transformers reads it."""

from __future__ import annotations

import re
from functools import partial

from nc_onnx.data._preprocessing import (
    BICUBIC,
    BILINEAR,
    IMAGENET_MEAN,
    IMAGENET_STD,
    ImageStep,
    Preprocessing,
    Scaling,
    Size,
    center_crop,
    resize,
    resize_longest,
    resize_shortest,
    resize_to_multiple,
    resize_within,
)
from nc_onnx.data._settings import (
    Settings,
    class_name,
    count,
    number,
    numbers,
    refuse_unknown_keys,
    stated_settings,
    unknown_class,
    wrong_value,
)
from nc_onnx.errors import DataError, naming
from nc_onnx.interface.model_files import ModelFiles

_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}
_OPENAI = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_BY_SHORTER_SIDE = {"default_to_square": False}
_CROPPED = {"do_center_crop": True, "crop_size": 224}
_CLIP = {**_OPENAI, **_BY_SHORTER_SIDE, **_CROPPED, "size": 224, "resample": BICUBIC}
_DETR = {**_IMAGENET, **_BY_SHORTER_SIDE, "size": 800, "max_size": 1333, "do_pad": True}
_MOBILENET = {**_HALVES, **_BY_SHORTER_SIDE, **_CROPPED, "size": 256}

#: What every processor assumes where the file is silent.
_DEFAULTS = {
    "do_resize": True,
    "default_to_square": True,
    "resample": BILINEAR,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
}
#: The processors whose every step is known, with their own defaults. Others may do things that
#: the file does not mention. tests/integration holds each row against the class in transformers.
#: A key that starts with an underscore stands for something that is fixed in the class.
PROCESSORS: dict[str, Settings] = {
    "Beit": {**_HALVES, "size": 224, "crop_size": 224, "resample": BICUBIC},
    "Bit": _CLIP,
    "Blip": {**_OPENAI, "size": 384, "resample": BICUBIC},
    "CLIP": _CLIP,
    "ConditionalDetr": _DETR,
    "ConvNext": {
        **_HALVES,
        **_BY_SHORTER_SIDE,
        "size": 384,
        "crop_pct": 224 / 256,
        "resample": BICUBIC,
    },
    "DeformableDetr": _DETR,
    "DeiT": {**_HALVES, **_CROPPED, "size": 256, "resample": BICUBIC},
    "Detr": _DETR,
    "DPT": {
        **_HALVES,
        "size": 384,
        "resample": BICUBIC,
        "ensure_multiple_of": 1,
        "keep_aspect_ratio": False,
    },
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": {
        **_BY_SHORTER_SIDE,
        **_CROPPED,
        "size": 224,
        "crop_size": 256,
        "resample": BICUBIC,
        "do_normalize": False,
        "do_flip_channel_order": True,
    },
    "Pvt": {**_IMAGENET, "size": 224, "resample": BICUBIC},
    "RTDetr": {**_IMAGENET, **_BY_SHORTER_SIDE, "size": (640, 640), "do_normalize": False},
    "Sam": {
        **_IMAGENET,
        "_by_longer_side": True,
        "size": {"longest_edge": 1024},
        "do_pad": True,
        "pad_size": 1024,
    },
    "Segformer": {**_IMAGENET, "size": 512},
    "Siglip": {**_HALVES, "size": 224, "resample": BICUBIC},
    "ViT": {**_HALVES, "size": 224},
    "Yolos": {**_DETR, "_multiple": 16},
}
_FOLLOWED_KEYS = {
    *_DEFAULTS,
    *("size", "max_size", "crop_pct", "do_center_crop", "crop_size", "image_mean", "image_std"),
    *("do_pad", "pad_size", "do_flip_channel_order", "do_flip_channels"),
}
# These concern labels and the form of the arrays. The model sets the channels.
_HARMLESS_KEYS = {
    *("format", "do_convert_annotations", "do_reduce_labels", "reduce_labels"),
    *("return_segmentation_masks", "pad_and_return_pixel_mask", "do_convert_rgb"),
    *("mask_size", "mask_pad_size"),
    *("data_format", "input_data_format", "return_tensors", "device", "disable_grouping"),
}
# ConvNeXt crops below this size, and stretches from it on.
_SMALLEST_UNCROPPED = 384
_PILLOW_FILTERS = range(6)


def processor_preprocessing(files: ModelFiles, size: Size | None) -> Preprocessing | None:
    """Return what a model's image processor does, or None if no file describes one.

    Args:
        files: The files that lie with the model.
        size: A size that the user demands. It replaces the file's resizing, cropping and padding.

    Raises:
        DataError: The file has a step or a processor that is not known here, or a wrong value.
    """
    found = stated_settings(files, "image_processor")
    if found is None:
        return None
    file, stated = found
    with naming(file, DataError):
        settings = _with_defaults(stated)
        is_padded = size is None and settings.get("do_pad") and "pad_size" in settings
        return Preprocessing(
            origin=file.name,
            steps=_steps(settings) if size is None else (_stretch(size, settings),),
            scaling=_scaling(settings),
            is_bgr=bool(settings.get("do_flip_channel_order", settings.get("do_flip_channels"))),
            pad_to=_height_and_width(settings, "pad_size") if is_padded else None,
        )


def _with_defaults(stated: Settings) -> Settings:
    """Add the processor's defaults, and refuse whatever could be a step that we do not take."""
    name = class_name(stated)
    processor = re.sub("(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", name)
    if name and processor not in PROCESSORS:
        raise unknown_class(name)
    # A file that names no processor has no default size.
    own_defaults = PROCESSORS.get(processor, {"do_resize": "size" in stated})
    refuse_unknown_keys(stated, {*_FOLLOWED_KEYS, *_HARMLESS_KEYS, *own_defaults})
    return {**_DEFAULTS, **own_defaults, **stated}


def _steps(settings: Settings) -> tuple[ImageStep, ...]:
    steps = _resizing(settings) if settings["do_resize"] else []
    if settings.get("do_center_crop"):
        steps.append(partial(center_crop, size=_height_and_width(settings, "crop_size")))
    return tuple(steps)


def _resizing(settings: Settings) -> list[ImageStep]:
    sides = _sides(settings, "size", is_square=settings["default_to_square"])
    resample = _filter(settings)
    if sides.keys() == {"height", "width"}:
        size = (sides["height"], sides["width"])
        if "ensure_multiple_of" not in settings:
            return [_stretch(size, settings)]
        multiple = count(settings, "ensure_multiple_of", most=min(size))
        keeps_aspect = bool(settings["keep_aspect_ratio"])
        return [
            partial(
                resize_to_multiple,
                size=size,
                multiple=multiple,
                keeps_aspect=keeps_aspect,
                resample=resample,
            )
        ]
    if sides.keys() == {"longest_edge"} and settings.get("_by_longer_side"):
        return [partial(resize_longest, longest=sides["longest_edge"], resample=resample)]
    if sides.keys() == {"max_height", "max_width"}:
        bounds = (sides["max_height"], sides["max_width"])
        return [partial(resize_within, bounds=bounds, resample=resample)]
    if sides.keys() - {"longest_edge"} != {"shortest_edge"}:
        raise wrong_value(settings, "size")
    shortest = sides["shortest_edge"]
    shrink = partial(resize_shortest, longest=sides.get("longest_edge"), resample=resample)
    if "crop_pct" not in settings:
        return [partial(shrink, shortest=shortest, multiple=settings.get("_multiple", 1))]
    if shortest >= _SMALLEST_UNCROPPED:
        return [_stretch((shortest, shortest), settings)]
    share = number(settings, "crop_pct", is_positive=True)
    crop = partial(center_crop, size=(shortest, shortest))
    return [partial(shrink, shortest=int(shortest / share)), crop]


def _stretch(size: Size, settings: Settings) -> ImageStep:
    return partial(resize, size=size, resample=_filter(settings))


def _filter(settings: Settings) -> int:
    resample = settings["resample"]
    if not isinstance(resample, int) or resample not in _PILLOW_FILTERS:
        raise wrong_value(settings, "resample")
    return resample


def _scaling(settings: Settings) -> Scaling:
    divisor = 1.0
    if settings["do_rescale"]:
        divisor /= number(settings, "rescale_factor", is_positive=True)
    if not settings["do_normalize"]:
        return Scaling(divisor)
    mean = numbers(settings, "image_mean")
    return Scaling(divisor, mean, numbers(settings, "image_std", is_positive=True))


def _sides(settings: Settings, key: str, *, is_square: bool) -> dict[str, int]:
    """Return a size by the names of its sides. Older files give a number or a pair instead."""
    size = settings.get(key)
    if isinstance(size, int) and is_square:
        size = {"height": size, "width": size}
    elif isinstance(size, int):
        size = {"shortest_edge": size, "longest_edge": settings.get("max_size")}
    elif isinstance(size, list | tuple) and len(size) == 2:
        size = {"height": size[0], "width": size[1]}
    if not isinstance(size, dict):
        raise wrong_value(settings, key)
    sides = {side: length for side, length in size.items() if length is not None}
    if not all(type(length) is int and length > 0 for length in sides.values()):
        raise wrong_value(settings, key)
    return sides


def _height_and_width(settings: Settings, key: str) -> Size:
    sides = _sides(settings, key, is_square=True)
    if sides.keys() != {"height", "width"}:
        raise wrong_value(settings, key)
    return sides["height"], sides["width"]
