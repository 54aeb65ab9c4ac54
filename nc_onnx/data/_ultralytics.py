"""The preprocessing of a model that Ultralytics exported, from the metadata in the model."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from functools import partial

from nc_onnx.data._preprocessing import (
    BILINEAR,
    ImageStep,
    Preprocessing,
    Scaling,
    Size,
    center_crop,
    letterbox,
    resize,
    resize_as_opencv,
    resize_shortest,
)
from nc_onnx.errors import DataError

_LETTERBOXED_TASKS = ("detect", "segment", "semantic", "pose", "obb")
_LETTERBOX_GREY = 114


def ultralytics_preprocessing(
    metadata: Mapping[str, str], size: Size | None
) -> Preprocessing | None:
    """Return what Ultralytics' predictor does to an image, or None if it did not make the model.

    Args:
        metadata: The model's `metadata_props`.
        size: The size that the model or the user demands. By default it is the exported one.
    """
    if metadata.get("author") != "Ultralytics" or "task" not in metadata:
        return None
    steps = _steps(metadata, size or _exported_size(metadata))
    return Preprocessing("the model's Ultralytics metadata", steps, Scaling())


def _steps(metadata: Mapping[str, str], size: Size) -> tuple[ImageStep, ...]:
    task = metadata["task"]
    if task == "classify":
        if size[0] != size[1]:
            return (partial(resize, size=size),)
        shrink = partial(resize_shortest, shortest=size[0], longest=None, resample=BILINEAR)
        return shrink, partial(center_crop, size=size)
    # RT-DETR is exported for the task "detect" too. Only newer exports name their head.
    architecture = f"{metadata.get('head')} {metadata.get('description')}"
    if task == "depth" or re.search("rt-?detr", architecture, re.IGNORECASE):
        return (partial(resize_as_opencv, size=size),)
    if task in _LETTERBOXED_TASKS:
        return (partial(letterbox, size=size, grey=_LETTERBOX_GREY),)
    raise DataError(f"The model's metadata names the Ultralytics task {task!r}, which is unknown.")


def _exported_size(metadata: Mapping[str, str]) -> Size:
    try:
        height, width = (int(side) for side in json.loads(metadata["imgsz"]))
    except (KeyError, TypeError, ValueError, OverflowError):
        height = 0
        width = 0
    if min(height, width) <= 0:
        raise DataError("The model's Ultralytics metadata gives no image size as imgsz.")
    return height, width
