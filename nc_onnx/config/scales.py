"""The format of activations' scales, which a result exports and `tensor_scales` takes."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

from nc_onnx.config._fields import coerce
from nc_onnx.config.enums import QuantType
from nc_onnx.errors import ConfigError, check_choice, naming
from nc_onnx.files import read_document, upgraded

FORMAT_VERSION = 1
#: For each tensor: its "scale", and optionally its "zero_point" and "type".
Scales = dict[str, dict[str, Any]]

_KEYS = {"scale": float, "zero_point": int, "type": QuantType}


def scales_document(scales: Scales) -> dict[str, Any]:
    """Return the content of a scale file."""
    return {"version": FORMAT_VERSION, "tensors": scales}


def read_scales(given: Any) -> Scales:
    """Return checked scales, from a mapping by tensor name or from the path of a scale file."""
    if isinstance(given, str | os.PathLike):
        with naming(os.fspath(given), ConfigError):
            document = upgraded(read_document(given), "a file of scales", ConfigError)
            return read_scales(coerce(document.get("tensors"), dict))
    with naming("tensor_scales", ConfigError):
        entries = coerce(given, dict)
    scales = {}
    for tensor, entry in entries.items():
        with naming(f"tensor_scales[{tensor!r}]", ConfigError):
            scales[tensor] = _checked(entry if isinstance(entry, Mapping) else {"scale": entry})
    return scales


def _checked(entry: Mapping[str, Any]) -> dict[str, Any]:
    for key in entry:
        check_choice("key", key, tuple(_KEYS))
    checked = {key: coerce(value, _KEYS[key]) for key, value in entry.items()}
    if not 0 < checked.get("scale", 0) < math.inf:
        raise ConfigError(f"the scale must be a positive number, not {checked.get('scale')}.")
    return checked
