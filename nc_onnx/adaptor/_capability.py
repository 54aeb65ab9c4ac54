"""The quantization options of each node, in the layout of Neural Compressor's capabilities."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from nc_onnx.graph.values import name_of
from nc_onnx.ops.layers import Layer, LayerKind, layers_of
from nc_onnx.ops.roles import before_last_layer, mask_arithmetic, shape_arithmetic
from nc_onnx.ops.table import Role, activation_indices, is_listed, operator_of

Option = dict[str, dict[str, Any]]
_PRODUCTS = (LayerKind.CONV, LayerKind.LINEAR)


def capability(
    model: ir.Model, modes: tuple[str, ...], *, signed: bool, skip_first: bool, skip_last: bool
) -> dict[str, dict[Any, list[Option]]]:
    """List each node's options, with the most quantized first and float last.

    Args:
        model: The normalised float model.
        modes: "static", "dynamic" or both.
        signed: Whether static activations are int8, as TensorRT needs, and not uint8.
        skip_first: Whether the first Conv or MatMul has to stay float.
        skip_last: Whether the last Conv or MatMul has to stay float.

    Returns:
        The options by operator type ("optypewise") and by `(name, type)` ("opwise").
    """
    unsafe = mask_arithmetic(model) | shape_arithmetic(model)
    inner = before_last_layer(model)
    nodes = [node for node in model.graph.all_nodes() if is_listed(node) and node not in unsafe]
    products = [node for node in nodes if any(x.kind in _PRODUCTS for x in layers_of(node))]
    skipped = {*products[: int(skip_first)], *(products[-1:] if skip_last else ())}
    by_node: dict[Any, list[Option]] = {}
    by_type: dict[Any, list[Option]] = {}
    for node in nodes:
        layer = next(iter(layers_of(node)), None)
        usable = [mode for mode in modes if _can_run(node, layer, mode)]
        if not usable or (layer is None and node not in inner):
            continue
        options = [_option(layer, mode, signed) for mode in usable if node not in skipped]
        sides = ("weight", "activation") if layer else ("activation",)
        options.append({side: {"dtype": "fp32"} for side in sides})
        by_node[name_of(node), node.op_type] = options
        known = by_type.setdefault(node.op_type, [])
        known.extend(option for option in options if option not in known)
    for options in by_type.values():
        options.sort(key=lambda option: option["activation"]["dtype"] == "fp32")
    return {"optypewise": by_type, "opwise": by_node}


def _can_run(node: ir.Node, layer: Layer | None, mode: str) -> bool:
    operator = operator_of(node)
    if layer is not None:
        has_form = operator.static_form if mode == "static" else operator.dynamic_form
        return layer.kind is LayerKind.TABLE or bool(has_form and operator.convertible(node))
    inputs = [node.inputs[index] for index in activation_indices(node)]
    is_float = all(value is None or value.dtype == ir.DataType.FLOAT for value in inputs)
    weightless = operator.role is not Role.WEIGHTED
    return mode == "static" and weightless and is_float and operator.fuses(node)


def _option(layer: Layer | None, mode: str, signed: bool) -> Option:
    """One option of a node. A list in it holds alternatives, with the recommended one first."""
    signed = signed and mode == "static"
    activation = {
        "dtype": "int8" if signed else "uint8",
        "scheme": ["sym" if signed else "asym"],
        "granularity": ["per_tensor"],
        "algorithm": ["minmax", "percentile", "kl"] if mode == "static" else ["minmax"],
        "quant_mode": mode,
    }
    if layer is None:
        return {"activation": activation}
    weight = {
        "dtype": "int8",
        "scheme": ["sym"],
        "granularity": ["per_channel", "per_tensor"] if layer.kind in _PRODUCTS else ["per_tensor"],
        "algorithm": ["minmax"],
    }
    return {"weight": weight, "activation": activation}
