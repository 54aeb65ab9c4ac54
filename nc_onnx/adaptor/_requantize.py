"""Replace the constants of a quantized model, and quantize the new values with the old scales."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import DataError, ModelError, suggest
from nc_onnx.graph.values import array_of, name_of
from nc_onnx.numerics.grid import Array
from nc_onnx.ops.quantized import Encoding, channel_axis, downstream_encoding, original_tensor_name


def set_constants(model: ir.Model, replacements: Mapping[str, Any]) -> None:
    """Replace constants in place. Nothing changes unless every replacement is valid.

    Args:
        model: The model, float or quantized.
        replacements: The new real values, by the constants' names in the float model.
    """
    constants = {name: v for graph in model.graphs() for name, v in graph.initializers.items()}
    by_origin: dict[str, list[ir.Value]] = {}
    for name, value in constants.items():
        for key in {name, original_tensor_name(name)}:
            by_origin.setdefault(key, []).append(value)
    arrays = {}
    for name, replacement in replacements.items():
        if name not in by_origin:
            raise ModelError(f"The model has no constant {name!r}. {suggest(name, by_origin)}")
        for value in by_origin[name]:
            arrays[value] = _stored_form(value, np.asarray(replacement), constants)
    for value, array in arrays.items():
        value.const_value = ir.tensor(array, name=value.name)


def _stored_form(value: ir.Value, real: Array, constants: Mapping[str, ir.Value]) -> Array:
    stored = array_of(value)
    assert stored is not None
    if real.shape != stored.shape or real.dtype.kind not in "fiub" or not np.isfinite(real).all():
        raise DataError(
            f"{value.name!r} takes finite numbers of shape {list(stored.shape)}, and was given "
            f"{real.dtype} of shape {list(real.shape)}."
        )
    encoding = _fixed_encoding(value, constants) if stored.dtype.kind in "iu" else None
    parameters = encoding.constants() if encoding is not None else None
    if encoding is None or parameters is None:
        if original_tensor_name(name_of(value)) != value.name and stored.dtype.kind != "f":
            raise ModelError(
                f"The scale of {value.name!r} cannot be found. Change the float model's weight, "
                "and use recover."
            )
        return real.astype(stored.dtype)
    scale, zero_point = parameters
    shape = [-1 if index == encoding.axis % real.ndim else 1 for index in range(real.ndim)]
    offset = 0 if zero_point is None else zero_point.reshape(shape)
    levels = np.rint(real.astype(np.float32) / scale.reshape(shape)).astype(np.float64) + offset
    limits = np.iinfo(stored.dtype)
    return np.asarray(np.clip(levels, limits.min, limits.max), stored.dtype)


def _fixed_encoding(value: ir.Value, constants: Mapping[str, ir.Value]) -> Encoding | None:
    """The constant encoding, per tensor or per channel, that the model reads `value` with."""
    encoding = downstream_encoding(value)
    if encoding is not None and encoding.constants() is not None:
        return None if encoding.is_blocked else encoding
    # An embedding table's scale is applied far from the table, and only its name leads to it.
    stem, found, suffix = name_of(value).rpartition("_quantized")
    scale = constants.get(f"{stem}_scale{suffix}")
    if not found or scale is None or not value.consumers():
        return None
    zero_point = constants.get(f"{stem}_zero_point{suffix}")
    return Encoding(scale, zero_point, channel_axis(value.consumers()[0]))
