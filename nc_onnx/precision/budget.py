"""The budget: how much error and how many bytes a quantized model may have."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nc_onnx.errors import ConfigError
from nc_onnx.precision.constants import FLOAT_WEIGHT_SHARE

# 1 - 0.99 is a little over 0.01 in floating point.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Budget:
    """The limits that a search for forms keeps to. None means that there is no such limit."""

    #: The most loss at the model's outputs.
    max_loss: float | None = None
    max_bytes: int | None = None
    #: The names of the layers whose forms the search may change.
    scope: frozenset[str] = frozenset()
    #: Layers whose rounded input adds more noise than this get a safer form...
    max_input_noise: float | None = None
    #: ...until they hold this share of the multiply-adds.
    max_share: float = 1.0
    #: The share of the weights that may return to float32 to meet `max_loss`.
    max_float_share: float = FLOAT_WEIGHT_SHARE
    #: Whether to also take the precision that is worth its cost, though no limit asks for it.
    weigh: bool = False

    @property
    def needs_samples(self) -> bool:
        return self.max_input_noise is not None or self.max_loss is not None or self.weigh

    def fits(self, size: int | None) -> bool:
        return size is not None and (self.max_bytes is None or size <= self.max_bytes)

    def is_met(self, loss: float | None, size: int | None) -> bool:
        limit = math.inf if self.max_loss is None else self.max_loss
        return loss is not None and self.fits(size) and bool(loss <= limit + _ROUNDING * abs(limit))


class NoRoomError(ConfigError):
    """Even the narrowest forms are larger than the budget."""


class OverBudgetError(ConfigError):
    """A finished model is larger than its budget, by `excess` bytes."""

    excess = 0
