"""Leave out padded token positions, whose values nothing reads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.numerics.grid import Array
from nc_onnx.runtime.data import Role, Signature


class Padding:
    """Knows a model's attention masks, and which axis of a tensor they describe."""

    def __init__(self, model: ir.Model) -> None:
        signature = Signature(model)
        self._masks = signature.with_role(Role.MASK)
        self._has_cache = bool(signature.with_role(Role.CACHE))

    def strip(self, tensor: Any, sample: Mapping[str, Any], shape: ir.Shape | None = None) -> Any:
        """`tensor` at the real tokens, if it has a token axis. `shape` is its declared shape."""
        if not self._masks or not isinstance(tensor, np.ndarray) or not 2 <= tensor.ndim <= 4:
            return tensor
        axis = 2 if tensor.ndim == 4 else 1  # [batch, heads, tokens, width]
        is_fixed = shape is not None and len(shape) == tensor.ndim and shape.is_static(axis)
        found = []
        for spec in self._masks:
            # A fixed axis that is as long as this batch's text by chance holds something else.
            if is_fixed and len(spec.shape or ()) == 2 and spec.fixed(1) is None:
                continue
            if (real := self._real_tokens(sample.get(spec.name), tensor, axis)) is not None:
                found.append(real)
        if not found or (real := np.logical_or.reduce(found)).all():
            return tensor
        return np.moveaxis(tensor, axis, 1)[real]

    def _real_tokens(self, mask: Any, tensor: Array, axis: int) -> Array | None:
        # In an additive mask, zero marks the real tokens.
        if not isinstance(mask, np.ndarray) or mask.ndim != 2 or not (mask > 0).any():
            return None
        length = tensor.shape[axis]
        if self._has_cache and tensor.ndim == 3 and length:
            mask = mask[:, -length:]
        return mask > 0 if mask.shape == (len(tensor), length) else None
