"""The options of the default recipe, and what a recipe is chosen for."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from nc_onnx import (
    register_config,
)
from nc_onnx.plugin import (
    Context,
    Layer,
    LayerConfig,
)

_Config = TypeVar("_Config", bound=LayerConfig)

_BUDGET_FIELDS = ("max_bytes", "bits_per_weight")
# No file is large enough for more, and the budget in bytes could overflow.
_MOST_BITS = 1e15
#: The fields that the recipe's own configs do not inherit.
_OWN_FIELDS = (*_BUDGET_FIELDS, "last_logits", "kv_cache_bits", "skip_padding")


@register_config(algo_name="auto", priority=100)
@dataclass(kw_only=True)
class AutoConfig(LayerConfig):
    """The default: a recipe chosen from the graph, the data and the target."""

    holds_out_samples: ClassVar[bool] = True
    model_level_fields: ClassVar[tuple[str, ...]] = (
        *LayerConfig.model_level_fields,
        *_OWN_FIELDS,
    )

    #: Give the most accurate model within this many bytes.
    max_bytes: int | None = None
    #: The same for a size in bits for each weight of the float model, all bytes counted.
    bits_per_weight: float | None = None
    #: True says that nothing reads the outputs' padded positions, so that they can be left out.
    #: None leaves them out only if no output can show them, and False never does.
    skip_padding: bool | None = None
    #: Have a language model give logits for its last position only, as generation needs.
    last_logits: bool = False
    #: Store a decoder's key/value cache as integers of this width, which must be 8.
    kv_cache_bits: int | None = None

    def validate(self) -> None:
        remark = "8 or unset (a cache of 4 bits is too inaccurate)"
        self.require(self.kv_cache_bits in (None, 8), "kv_cache_bits", remark)
        for name in _BUDGET_FIELDS:
            budget = getattr(self, name)
            self.require(budget is None or 0 < budget < math.inf, name, "positive")
        is_countable = (self.bits_per_weight or 0) < _MOST_BITS
        self.require(is_countable, "bits_per_weight", f"under {_MOST_BITS:g}")
        is_single = self.max_bytes is None or self.bits_per_weight is None
        self.require(is_single, "bits_per_weight", "unset when max_bytes is set")

    def derive(self, cls: type[_Config], **fields: Any) -> _Config:
        """Make a config of the class `cls`, with `fields`, that selects the same nodes."""
        shared = {k: v for k, v in self.global_fields().items() if k not in _OWN_FIELDS}
        derived = cls(**shared, **fields)
        for selector, local in self.local_config.items():
            derived.set_local(selector, local if isinstance(local, str) else {})
        return derived


@dataclass(frozen=True)
class Task:
    """What a recipe is chosen for."""

    context: Context
    config: AutoConfig
    #: The layers that the config selects.
    layers: list[Layer]
