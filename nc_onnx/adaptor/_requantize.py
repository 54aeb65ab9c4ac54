"""Put new values into a quantized model's constants, keeping their scales."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.calibration.dequantized import original_tensor_name
from nc_onnx.errors import DataError, ModelError, suggest
from nc_onnx.graph.values import array_of, input_at, is_op, name_of
from nc_onnx.numerics.grid import Array
from nc_onnx.ops.integer_ops import integer_op


def set_constants(model: ir.Model, replacements: Mapping[str, Any]) -> None:
    """Names are those of the float model. Nothing changes unless every replacement is valid."""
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
    parameters = _parameters(value, constants) if stored.dtype.kind in "iu" else None
    if parameters is None:
        if original_tensor_name(name_of(value)) != value.name and stored.dtype.kind != "f":
            raise ModelError(
                f"The scale of {value.name!r} cannot be found. Change the float model's weight, "
                "and use recover."
            )
        return real.astype(stored.dtype)
    scale, zero_point, axis = parameters
    shape = [-1 if index == axis % real.ndim else 1 for index in range(real.ndim)]
    offset = 0 if zero_point is None else zero_point.reshape(shape)
    levels = np.rint(real.astype(np.float32) / scale.reshape(shape)).astype(np.float64) + offset
    limits = np.iinfo(stored.dtype)
    return np.asarray(np.clip(levels, limits.min, limits.max), stored.dtype)


def _parameters(
    value: ir.Value, constants: Mapping[str, ir.Value]
) -> tuple[Array, Array | None, int] | None:
    """The scale, zero point and channel axis with which the model reads these integers."""
    for node, index in value.uses():
        if index == integer_op(node).bias:
            first = array_of(node.inputs[1])
            second = array_of(node.inputs[4])
            if first is not None and second is not None:
                return first * second, None, 0
        scale = array_of(input_at(node, index + 1))
        if index in integer_op(node).scaled and scale is not None:
            is_blocked = node.attributes.get_int("block_size")
            zero_point = array_of(input_at(node, index + 2))
            return None if is_blocked else (scale, zero_point, _axis(node))
    # Elsewhere the scale is applied far from the weight, and only its name leads to it.
    stem, found, suffix = name_of(value).rpartition("_quantized")
    scale = array_of(constants.get(f"{stem}_scale{suffix}"))
    if not found or scale is None or not value.consumers():
        return None
    zero_point = array_of(constants.get(f"{stem}_zero_point{suffix}"))
    return scale, zero_point, _axis(value.consumers()[0])


def _axis(node: ir.Node) -> int:
    if is_op(node, "DequantizeLinear"):
        return node.attributes.get_int("axis", 1)
    by_rows = is_op(node, "QLinearConv", "ConvInteger", "Gather")
    return 0 if by_rows or node.attributes.get_int("transB") else -1
