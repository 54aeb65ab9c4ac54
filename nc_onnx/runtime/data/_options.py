"""Checks on the options of data sources."""

from __future__ import annotations

from numbers import Integral

from nc_onnx.errors import ConfigError


def check_integer(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ConfigError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
