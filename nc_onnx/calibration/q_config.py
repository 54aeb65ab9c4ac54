"""Read the entries of Neural Compressor's op-wise `q_config`."""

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
    """From an ONNX type number, a name or a QuantType."""
    if isinstance(dtype, int | np.integer) and dtype in onnx.TensorProto.DataType.values():
        dtype = onnx.TensorProto.DataType.Name(int(dtype))
    try:
        result: QuantType = coerce(dtype, QuantType)
    except ConfigError as error:
        raise ConfigError(f"The type {error}") from None
    return result


def choice(entry: Mapping[str, Any], key: str, default: str) -> str:
    value = str(entry.get(key, default)).lower()
    check_choice(key, value, _CHOICES[key])
    return value


def grid_of(entry: Mapping[str, Any], default: QuantType, reduced: bool = False) -> Grid:
    """The grid of a "weight" or "activation" entry. Signed types default to symmetric."""
    dtype = quant_type(entry.get("dtype", default))
    symmetric = choice(entry, "scheme", "sym" if dtype.signed else "asym") == "sym"
    return Grid(dtype, symmetric, reduced and dtype.bits == 8)


def grid_spanning(dtype: Any, scheme: str, span: int) -> Grid:
    """The grid of this type and scheme that has `span` steps."""
    grid = grid_of({"dtype": dtype, "scheme": scheme}, QuantType.QUInt8)
    if not isinstance(span, int | np.integer) or not 0 < span < 1 << grid.dtype.bits:
        raise ConfigError(
            f"quantize_range must be one integer below {1 << grid.dtype.bits}, not {span!r}. "
            "Get it from get_qrange_for_qType."
        )
    return replace(grid, steps=int(span))
