"""Padded token positions, which measurements leave out because nothing reads their values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.interface.signature import InputRole, Signature
from nc_onnx.numerics.grid import Array


def token_axis(tensor: Array) -> int:
    """Return the axis of `tensor` along which the tokens would lie."""
    return 2 if tensor.ndim == 4 else 1  # Four axes are [batch, heads, tokens, width].


class Padding:
    """Finds the padded positions in a model's tensors, by the attention masks of a sample."""

    def __init__(self, model: ir.Model) -> None:
        signature = Signature(model)
        self._masks = signature.with_role(InputRole.MASK)
        self._has_cache = bool(signature.with_role(InputRole.CACHE))

    def strip(self, tensor: Any, sample: Mapping[str, Any], shape: ir.Shape | None = None) -> Any:
        """Return a tensor's real tokens along one axis, or the tensor itself if none is padding.

        Args:
            tensor: An output or an activation of the model.
            sample: The feed that gave it.
            shape: The tensor's declared shape, if it is known.
        """
        real = self.real(tensor, sample, shape)
        return tensor if real is None else np.moveaxis(tensor, token_axis(tensor), 1)[real]

    def real(self, tensor: Any, sample: Mapping[str, Any], shape: ir.Shape | None) -> Array | None:
        """Return which [sample, token] positions of a tensor are real, or None if all are.

        Args:
            tensor: An output or an activation of the model.
            sample: The feed that gave it.
            shape: The tensor's declared shape, if it is known.
        """
        if not self._masks or not isinstance(tensor, np.ndarray) or not 2 <= tensor.ndim <= 4:
            return None
        axis = token_axis(tensor)
        size = shape[axis] if shape is not None and len(shape) == tensor.ndim else None
        found = []
        for spec in self._masks:
            length = spec.shape[1] if spec.shape and len(spec.shape) == 2 else None
            # An axis may be as long as this batch's text by chance. It holds something else if it
            # is fixed, or if it counts a decoder's tokens where the mask counts its encoder's.
            if isinstance(size, int) and isinstance(length, str):
                continue
            if spec.describes_encoder and (size is None or size != length):
                continue
            if (real := self._real_tokens(sample.get(spec.name), tensor, axis)) is not None:
                found.append(real)
        if not found:
            return None
        in_any_mask: Array = np.logical_or.reduce(found)
        return None if in_any_mask.all() else in_any_mask

    def _real_tokens(self, mask: Any, tensor: Array, axis: int) -> Array | None:
        # A mask without a positive value is additive, and there zero marks the real tokens.
        if not isinstance(mask, np.ndarray) or mask.ndim != 2 or not (mask > 0).any():
            return None
        length = tensor.shape[axis]
        if self._has_cache and tensor.ndim == 3 and length:
            mask = mask[:, -length:]  # The mask covers the cached tokens too.
        return mask > 0 if mask.shape == (len(tensor), length) else None
