"""Make, change and describe the configs that trials run."""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nc_onnx.config import BaseConfig, as_config, compose, fields_of, to_plain
from nc_onnx.errors import ConfigError
from nc_onnx.fitting.stages import jobs_for, stages_of
from nc_onnx.precision.recipes import MIXED, raised_layers, raising

# Trials share statistics only if they agree on these, which change what calibration sees.
_CALIBRATION_FIELDS = ("calibration_sampling_size", "providers", "execution_provider")


def given_configs(configs: Any) -> list[BaseConfig]:
    """Every alternative of one config or several, each in any form that `quantize` takes."""
    several = isinstance(configs, Iterable) and not isinstance(configs, str | Mapping)
    listed = [as_config(config) for config in (configs if several else [configs])]
    if not listed:
        raise ConfigError("The list of configs is empty. Give one, or None for the defaults.")
    return [alternative for config in listed for alternative in config.expand()]


def without_readers(config: BaseConfig) -> BaseConfig:
    """The config without its data, which the tuner reads once for all trials."""
    field = "calibration_data_reader"
    return compose(
        [
            p.replace(**{field: None}) if getattr(p, field, None) is not None else p
            for p in config.parts
        ]
    )


def check_same_interface(config: BaseConfig) -> None:
    """Refuse a config that changes the model's inputs, which all the trials on it share."""
    for name in ("convert_nchw_to_nhwc", "convert_fp16_to_fp32"):
        if any(getattr(part, name, False) for part in config.parts):
            raise ConfigError(
                f"{name} changes the model's inputs, so one evaluation cannot score both it and "
                "the float model. Tune without it, and add it to the saved recipe."
            )


def key_of(config: BaseConfig) -> str:
    """The config as JSON, by which a journal knows its trial."""
    try:
        return json.dumps(config.to_recipe())
    except TypeError as error:
        raise ConfigError(
            f"A tuned config must have a JSON form ({error}). Put live objects in the class's "
            "transient_fields."
        ) from None


def is_staged(config: BaseConfig) -> bool:
    """Whether every part fills the plan, as opposed to being a function from model to model."""
    return all(stages_of(algorithm) for algorithm, _ in jobs_for(config))


def precision_cost(recipe: Mapping[str, Any]) -> int:
    """How many steps up the recipe's layers have taken: one to a safer form, two to float."""
    local = [form for fields in recipe.values() for form in fields.get("local", {}).values()]
    forms = list(raised_layers(recipe).values())
    return len(forms) + forms.count("fp32") + 2 * local.count("fp32")


def with_raised(config: BaseConfig, layers: Mapping[str, str]) -> BaseConfig:
    """A copy in which `layers` take the given safer forms."""
    if not is_staged(config):
        return with_float(config, layers)
    recipe = config.to_recipe()
    parts = [part for part in config.parts if part.name != MIXED]
    return compose([*parts, raising(recipe, {**raised_layers(recipe), **layers})])


def fit_key(config: BaseConfig) -> str:
    """Equal for configs that differ only in the layers that they name, and so can share a fit."""
    recipe = config.to_recipe()
    floors = raising(recipe, {}).to_dict()
    return json.dumps([[item for item in recipe.items() if item[0] != MIXED], floors])


def with_float(config: BaseConfig, names: Iterable[str]) -> BaseConfig:
    """A copy that excludes the named nodes: all that a plain function can be asked for."""
    parts = [part.replace() for part in config.parts]
    for name, part in itertools.product(names, parts):
        part.set_local(f"{re.escape(name)}$", "fp32")
    return compose(parts)


def describe(config: BaseConfig) -> str:
    """The algorithms' names, each with the fields that differ from its defaults."""
    return " + ".join(
        f"{part.name}({changes})" if (changes := ", ".join(_changes(part))) else part.name
        for part in config.parts
    )


def _changes(config: BaseConfig) -> Iterator[str]:
    for name in fields_of(config):
        value = getattr(config, name)
        if name in config.transient_fields or value == getattr(type(config), name, None):
            continue
        if config.name == MIXED and name == "layers":
            forms = list(value.values())
            yield from (f"{forms.count(form)} {form}" for form in dict.fromkeys(forms))
        else:
            yield f"{name}={to_plain(value)}"
    if config.local_config:
        yield f"{len(config.local_config)} override(s)"


def statistics_scope(config: BaseConfig) -> str:
    """A name that is the same for configs which may share their statistics."""
    settings = {
        f"{name}={value!r}"
        for part in config.parts
        for name in _CALIBRATION_FIELDS
        if (value := getattr(part, name, None)) is not None
    }
    return hashlib.sha256(repr(sorted(settings)).encode()).hexdigest()[:16]
