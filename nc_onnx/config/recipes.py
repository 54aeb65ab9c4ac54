"""Turn a recipe, which names algorithms, into configs of their classes."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

from nc_onnx.config.base import FORMAT_VERSION, BaseConfig, ComposableConfig
from nc_onnx.errors import ConfigError
from nc_onnx.files import upgraded
from nc_onnx.registry import algos_mapping, config_classes

ConfigLike = BaseConfig | Mapping[str, Any] | str | os.PathLike[str]


def config_class(algorithm: str) -> type[BaseConfig]:
    """The config class of an algorithm.

    One that registered none gets the fields of the class that its function's second parameter is
    annotated with, or else no fields.
    """
    name = algorithm if algorithm in config_classes else algos_mapping.find(algorithm)
    found: type[BaseConfig] = config_classes.get(name) or _derived(name, _annotated(name))
    return found


def _annotated(algorithm: str) -> type:
    function = algos_mapping[algorithm]
    for parameter in list(inspect.signature(function).parameters.values())[1:2]:
        annotation = parameter.annotation
        if isinstance(annotation, str):
            by_name = {cls.__name__: cls for cls in config_classes.values()}
            annotation = by_name.get(annotation.rpartition(".")[2])
        if isinstance(annotation, type) and issubclass(annotation, BaseConfig):
            return annotation
    return BaseConfig


@functools.cache
def _derived(name: str, base: type) -> type[BaseConfig]:
    return type(f"The config of {name}", (base,), {"name": name})


def from_recipe(recipe: Mapping[str, Any]) -> BaseConfig:
    entries = upgraded({"version": FORMAT_VERSION, **recipe}, "a recipe", ConfigError)
    if not entries:
        raise ConfigError('The config names no algorithm. An example: {"static_quant": {}}.')
    configs = [
        config_class(str(name)).from_dict({} if fields is None else fields)
        for name, fields in entries.items()
    ]
    return configs[0] if len(configs) == 1 else ComposableConfig(configs)


def as_config(config: ConfigLike) -> BaseConfig:
    """A config from an object, its dict form, an algorithm's name or a JSON file's path."""
    if isinstance(config, BaseConfig):
        return config
    if isinstance(config, Mapping):
        return from_recipe(config)
    if isinstance(config, str) and not config.lower().endswith(".json"):
        return from_recipe({config: {}})
    if isinstance(config, str | os.PathLike):
        return BaseConfig.from_json_file(config)
    raise ConfigError(
        f"Expected a config such as StaticQuantConfig() or {{'rtn': {{}}}}, found {config!r}."
    )


def compose(parts: Sequence[BaseConfig]) -> BaseConfig:
    """The sum of one or more configs."""
    return sum(parts[1:], parts[0])
