"""Parse the "weight" and "activation" entries of Neural Compressor's per-node `q_config`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from nc_onnx.config import QuantType, coerce
from nc_onnx.errors import ConfigError, check_choice
from nc_onnx.numerics.grid import Grid

_CHOICES = {
    "scheme": ("asym", "sym"),
    "granularity": ("per_tensor", "per_channel"),
    "quant_mode": ("static", "dynamic"),
}


def quant_type(dtype: Any) -> QuantType:
    """Return the QuantType for an ONNX type number, a type's name or a QuantType."""
    if isinstance(dtype, int | np.integer) and dtype in onnx.TensorProto.DataType.values():
        dtype = onnx.TensorProto.DataType.Name(int(dtype))
    try:
        result: QuantType = coerce(dtype, QuantType)
    except ConfigError as error:
        raise ConfigError(f"The type {error}") from None
    return result


def choice(entry: Mapping[str, Any], key: str, default: str) -> str:
    """Return the entry's checked value for `key` in lower case, or `default` if it has none."""
    value = str(entry.get(key, default)).lower()
    check_choice(key, value, _CHOICES[key])
    return value


def grid_of(entry: Mapping[str, Any], default: QuantType, reduced: bool = False) -> Grid:
    """Return the grid of a "weight" or "activation" entry.

    Args:
        entry: Its "dtype" and "scheme" are read. Without a scheme, signed types are symmetric.
        default: The type for an entry that names none.
        reduced: Whether an 8-bit type uses half of its levels.
    """
    dtype = quant_type(entry.get("dtype", default))
    symmetric = choice(entry, "scheme", "sym" if dtype.signed else "asym") == "sym"
    return Grid(dtype, symmetric, reduced and dtype.bits == 8)


def grid_spanning(dtype: Any, scheme: str, span: int) -> Grid:
    """Return the grid of a type and scheme with `span` steps from its lowest to its top level."""
    grid = grid_of({"dtype": dtype, "scheme": scheme}, QuantType.QUInt8)
    if not isinstance(span, int | np.integer) or not 0 < span < 1 << grid.dtype.bits:
        raise ConfigError(
            f"quantize_range must be one integer below {1 << grid.dtype.bits}, not {span!r}. "
            "Get it from get_qrange_for_qType."
        )
    return replace(grid, steps=int(span))
