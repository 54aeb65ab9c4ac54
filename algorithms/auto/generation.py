"""The parts of a recipe that change a decoder's interface for generation, on the user's word."""

from __future__ import annotations

import onnx_ir as ir

from nc_onnx import BaseConfig
from nc_onnx.plugin import Settings

from ..kv_cache import KVCacheConfig, check_cache
from ..last_logits import LastLogitsConfig, check_logits
from .config import AutoConfig


def for_generation(config: AutoConfig) -> list[BaseConfig]:
    """Return the configs that `last_logits` and `kv_cache_bits` add to any kind of recipe."""
    parts: list[BaseConfig] = [LastLogitsConfig()] if config.last_logits else []
    if config.kv_cache_bits is not None:
        parts.append(KVCacheConfig(bits=config.kv_cache_bits))
    return parts


def check_for_generation(model: ir.Model, settings: Settings, config: AutoConfig) -> None:
    """Refuse a model that cannot take the options that are set."""
    if config.last_logits:
        check_logits(model, settings, config)
    if config.kv_cache_bits is not None:
        check_cache(model, settings, config)
