"""The input of a model that takes sound, as a waveform or as features of one."""

from __future__ import annotations

from dataclasses import dataclass

from nc_onnx.errors import DataError
from nc_onnx.interface.signature import Input, InputRole, Signature


@dataclass(frozen=True)
class AudioInput:
    """Where a model takes sound."""

    spec: Input
    #: The input that tells the sound from its padding.
    mask: Input | None

    @property
    def waveform_axis(self) -> int | None:
        """The axis along which a waveform would lie, or None if the input has no room for one.

        A waveform comes as [time], [batch, time], [batch, 1, time] or [batch, time, 1].
        """
        if len(self.spec.shape or ()) < 3:
            return -1
        if self.spec.fixed(-1) == 1:
            return -2
        is_one_channel = self.spec.fixed(-2) == 1 or "channel" in str((self.spec.shape or ())[-2])
        return -1 if is_one_channel else None


def audio_input(signature: Signature) -> AudioInput:
    """Return the audio input of the model with this `signature`, or refuse a model without one."""
    if not takes_audio(signature):
        raise DataError(
            "Audio clips suit a model with one float input for a waveform or its features, but "
            f"this one expects {signature}. Give the samples as dicts of arrays, or record the "
            "program that runs the model (nc-onnx record)."
        )
    masks = signature.with_role(InputRole.MASK)
    return AudioInput(signature.essential[0], masks[0] if masks else None)


def takes_audio(signature: Signature) -> bool:
    """Return whether the model with this `signature` has an input that sound could fit."""
    if len(signature.essential) != 1:
        return False
    (spec,) = signature.essential
    is_float = spec.dtype is not None and spec.dtype.kind == "f" and not spec.is_sequence
    return is_float and (spec.shape is None or 1 <= len(spec.shape) <= 3)
