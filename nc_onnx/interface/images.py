"""The input of a model that takes images, and how its axes are laid out."""

from __future__ import annotations

from dataclasses import dataclass

from nc_onnx.errors import DataError
from nc_onnx.interface.signature import PIXEL_MASK, Input, Signature

_CHANNEL_COUNTS = (1, 3, 4)


@dataclass(frozen=True)
class ImageInput:
    """Where and in what layout a model takes an image."""

    spec: Input
    has_batch_axis: bool
    is_channels_last: bool
    channels: int
    #: The sides that the model demands. None stands for a free one.
    height: int | None
    width: int | None
    #: The input that tells an image from its padding, as DETR has.
    mask: Input | None


def image_input(signature: Signature) -> ImageInput:
    """Return the image input of the model with this `signature`, or refuse a model without one."""
    specs = [spec for spec in signature.essential if spec.name != PIXEL_MASK]
    rank = len(specs[0].shape or "NCHW") if len(specs) == 1 else None
    if rank not in (3, 4):
        raise DataError(
            f"Images suit a model with one image input, but this one expects {signature}. "
            "Give the samples as dicts of arrays."
        )
    (spec,) = specs
    is_channels_last, channels = _channels(spec)
    return ImageInput(
        spec=spec,
        has_batch_axis=rank == 4,
        is_channels_last=is_channels_last,
        channels=channels,
        height=spec.fixed(-3 if is_channels_last else -2),
        width=spec.fixed(-2 if is_channels_last else -1),
        mask=signature.inputs.get(PIXEL_MASK),
    )


def takes_images(signature: Signature) -> bool:
    """Return whether the model with this `signature` has an input that images fit."""
    try:
        image_input(signature)
    except DataError:
        return False
    return True


def _channels(spec: Input) -> tuple[bool, int]:
    """Return whether the channels come last, and how many there are."""
    first = spec.fixed(-3)
    last = spec.fixed(-1)
    if first is not None and first in _CHANNEL_COUNTS:
        return False, first
    if last is not None and last in _CHANNEL_COUNTS:
        return True, last
    if first is not None and last is not None:
        raise DataError(f"Input {spec} has no axis of 1, 3 or 4 channels, so images do not fit it.")
    # The model's first layer fixes what its input leaves free, so a mistake here fails loudly.
    is_named_last = "channel" in str((spec.shape or [""])[-1]).lower()
    return first is not None or is_named_last, 3
