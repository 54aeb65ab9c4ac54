"""Leave out padded token positions, whose values nothing reads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.interface.signature import Role, Signature
from nc_onnx.numerics.grid import Array


def token_axis(tensor: Array) -> int:
    return 2 if tensor.ndim == 4 else 1  # [batch, heads, tokens, width]


class Padding:
    """Knows a model's attention masks, and which axis of a tensor they describe."""

    def __init__(self, model: ir.Model) -> None:
        signature = Signature(model)
        self._masks = signature.with_role(Role.MASK)
        self._has_cache = bool(signature.with_role(Role.CACHE))

    def strip(self, tensor: Any, sample: Mapping[str, Any], shape: ir.Shape | None = None) -> Any:
        """`tensor` at the real tokens, if it has a token axis. `shape` is its declared shape."""
        real = self.real(tensor, sample, shape)
        return tensor if real is None else np.moveaxis(tensor, token_axis(tensor), 1)[real]

    def real(self, tensor: Any, sample: Mapping[str, Any], shape: ir.Shape | None) -> Array | None:
        """Which [sample, token] positions of `tensor` are real, or None if all are."""
        if not self._masks or not isinstance(tensor, np.ndarray) or not 2 <= tensor.ndim <= 4:
            return None
        axis = token_axis(tensor)
        size = shape[axis] if shape is not None and len(shape) == tensor.ndim else None
        found = []
        for spec in self._masks:
            length = spec.shape[1] if spec.shape and len(spec.shape) == 2 else None
            # An axis that is as long as this batch's text by chance holds something else: it is
            # fixed, or it counts a decoder's tokens where the mask counts its encoder's.
            if isinstance(size, int) and isinstance(length, str):
                continue
            if spec.name.lower().startswith("encoder_") and (size is None or size != length):
                continue
            if (real := self._real_tokens(sample.get(spec.name), tensor, axis)) is not None:
                found.append(real)
        return None if not found or (real := np.logical_or.reduce(found)).all() else real

    def _real_tokens(self, mask: Any, tensor: Array, axis: int) -> Array | None:
        # In an additive mask, zero marks the real tokens.
        if not isinstance(mask, np.ndarray) or mask.ndim != 2 or not (mask > 0).any():
            return None
        length = tensor.shape[axis]
        if self._has_cache and tensor.ndim == 3 and length:
            mask = mask[:, -length:]
        return mask > 0 if mask.shape == (len(tensor), length) else None
