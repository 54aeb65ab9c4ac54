"""A choice of forms, as a recipe holds it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nc_onnx.config import BaseConfig, as_config

MIXED = "mixed_precision"


def raised_layers(recipe: Mapping[str, Any]) -> dict[str, str]:
    fields = recipe.get(MIXED, {})
    return dict(fields.get("global", fields).get("layers") or {})


def raising(recipe: Mapping[str, Any], layers: Mapping[str, str]) -> BaseConfig:
    """The recipe's mixed_precision with exactly these layers named.

    Its floor is written out, because a config that names layers implies none.
    """
    config: Any = as_config({MIXED: recipe.get(MIXED, {"layers": {}})})
    raised: BaseConfig = config.replace(layers=dict(layers), min_layer_sqnr_db=config.layer_floor)
    return raised
