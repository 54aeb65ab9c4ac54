"""The sizes of a key/value cache that its declared shape leaves open."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

_KEEPS_WIDTH = ("Cast", "Identity", "Mul")


def cache_shape(
    declared: tuple[int | str, ...], readers: Iterable[ir.Node]
) -> tuple[int | str, ...]:
    """[batch, heads, length, head size], with the two sizes that an attention node implies."""
    attention = next((node for node in readers if "num_heads" in node.attributes), None)
    if attention is None or len(declared) != 4 or not (width := _width(attention.outputs[0])):
        return declared
    heads = attention.attributes["num_heads"].as_int()
    implied = {1: attention.attributes.get_int("kv_num_heads", heads), 3: width // heads}
    return tuple(
        implied.get(axis, size) if isinstance(size, str) else size
        for axis, size in enumerate(declared)
    )


def _width(value: ir.Value) -> int | None:
    """The last axis, as it is declared or as the layer that reads it demands."""
    if value.shape is not None and len(value.shape) and isinstance(last := value.shape[-1], int):
        return last
    for node, index in value.uses():
        weight = node.inputs[1] if len(node.inputs) > 1 and not index else None
        if node.op_type == "MatMulNBits":
            return node.attributes["K"].as_int()
        if node.op_type == "MatMul" and weight is not None and weight.const_value is not None:
            return weight.const_value.shape.numpy()[0]
        if node.op_type in _KEEPS_WIDTH and (width := _width(node.outputs[0])):
            return width
    return None
