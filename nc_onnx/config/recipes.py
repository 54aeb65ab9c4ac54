"""Convert the forms in which callers give a config to a config object."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from nc_onnx.config.base import BaseConfig, from_recipe
from nc_onnx.errors import ConfigError
from nc_onnx.files import DOCUMENT_SUFFIXES

ConfigLike = BaseConfig | Mapping[str, Any] | str | os.PathLike[str]


def as_config(config: ConfigLike) -> BaseConfig:
    """Return the config for a config object, its dict form, an algorithm's name or a path."""
    if isinstance(config, BaseConfig):
        return config
    if isinstance(config, Mapping):
        return from_recipe(config)
    if isinstance(config, str) and not config.lower().endswith(DOCUMENT_SUFFIXES):
        return from_recipe({config: {}})
    if isinstance(config, str | os.PathLike):
        return BaseConfig.from_json_file(config)
    raise ConfigError(
        f"Expected a config such as StaticQuantConfig() or {{'rtn': {{}}}}, found {config!r}."
    )


def compose(parts: Sequence[BaseConfig]) -> BaseConfig:
    """Return the sum of one or more configs."""
    return sum(parts[1:], parts[0])
