"""A choice of forms, as a recipe holds it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nc_onnx.config import BaseConfig, as_config

MIXED = "mixed_precision"


def _model_level_fields(recipe: Mapping[str, Any]) -> Mapping[str, Any]:
    fields: Mapping[str, Any] = recipe.get(MIXED, {})
    return dict(fields.get("global", fields))


def raised_layers(recipe: Mapping[str, Any]) -> dict[str, str]:
    return dict(_model_level_fields(recipe).get("layers") or {})


def searches_for_a_loss(recipe: Mapping[str, Any]) -> bool:
    return _model_level_fields(recipe).get("min_output_sqnr_db") is not None


def has_size_budget(recipe: Mapping[str, Any]) -> bool:
    """Whether a search has spent a size, within which no layer can get more precision."""
    return bool(_model_level_fields(recipe).get("max_bytes"))


def raising(recipe: Mapping[str, Any], layers: Mapping[str, str]) -> BaseConfig:
    """The recipe's mixed_precision with exactly these layers named.

    Its floor is written out, because a config that names layers implies none.
    """
    config: Any = as_config({MIXED: recipe.get(MIXED, {"layers": {}})})
    raised: BaseConfig = config.replace(layers=dict(layers), min_layer_sqnr_db=config.layer_floor)
    return raised
