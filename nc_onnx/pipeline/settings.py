"""The settings of a whole run, which arguments and any of its configs may give."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from nc_onnx.config import BaseConfig
from nc_onnx.errors import ConfigError
from nc_onnx.runtime.session import Provider, RuntimeOptions


def single(config: BaseConfig) -> BaseConfig:
    """`config`, unless it is a search space."""
    variants = config.expand()
    if len(variants) > 1 or variants[0].to_dict() != config.to_dict():
        raise ConfigError(
            f"The {config.name} config lists alternatives for a field. Pick one, or search them "
            "with tune or expand()."
        )
    return config


def agreed(configs: list[BaseConfig], field: str, argument: Any = None) -> Any:
    """The one value that an argument and the configs' fields of the same meaning give."""
    given = [argument, *(getattr(config, field, None) for config in configs)]
    values = [list(v) if isinstance(v, tuple) else v for v in given if v is not None]
    if any(value is not values[0] and value != values[0] for value in values[1:]):
        raise ConfigError(f"{field} is set more than once, to different values. Set it once.")
    return values[0] if values else None


def is_layer_wise(configs: list[BaseConfig], runtime: RuntimeOptions) -> bool:
    """Whether each layer's result goes to disk as soon as it is made."""
    every = [c for config in configs for c in (config, *config.local_config.values())]
    wanted = any(getattr(config, "layer_wise_quant", False) for config in every)
    if wanted and runtime.in_memory:
        raise ConfigError(
            "layer_wise_quant keeps weights in temporary files, which in_memory forbids. "
            "Turn one of them off."
        )
    return wanted


def runtime_options(
    config: BaseConfig,
    providers: Sequence[Provider] | None = None,
    libraries: Sequence[str | os.PathLike[str]] = (),
    in_memory: bool = False,
) -> RuntimeOptions:
    if (only := agreed(config.parts, "execution_provider")) is not None:
        providers = providers or [only]
        if list(providers) != [only]:
            raise ConfigError("providers and execution_provider disagree. Set only one of them.")
    providers = agreed(config.parts, "providers", providers)
    providers = ("CPUExecutionProvider",) if providers is None else providers
    return RuntimeOptions(providers, libraries, in_memory=in_memory)
