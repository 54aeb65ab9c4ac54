"""Find the integers on either side of a static operator, in a quantized graph."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from nc_onnx.plugin import (
    Context,
    Mode,
    NodePlan,
    array_of,
    costs_of,
    is_op,
    name_of,
    original_node_name,
    sole_consumer,
)


def dequantizer_of(value: ir.Value | None) -> ir.Node | None:
    """The DequantizeLinear that writes `value`, if one does."""
    producer = value.producer() if value is not None else None
    return producer if is_op(producer, "DequantizeLinear") else None


def quantizer_of(value: ir.Value) -> ir.Node | None:
    """The QuantizeLinear that alone reads `value`, if one does."""
    reader = sole_consumer(value)
    return reader if is_op(reader, "QuantizeLinear") else None


def grid_of(node: ir.Node | None) -> tuple[float, int] | None:
    """The scale and zero point of a Q or DQ node, if it has one of each, for uint8 and float32."""
    if node is None or len(node.inputs) < 3:
        return None
    scale, zero_point = map(array_of, node.inputs[1:3])
    if scale is None or zero_point is None or scale.size != 1:
        return None
    is_usual = scale.dtype == np.float32 and zero_point.dtype == np.uint8
    return (float(scale.item()), int(zero_point.item())) if is_usual else None


def static_form(context: Context, node: ir.Node) -> NodePlan | None:
    """The plan by which a node was quantized, if it is static."""
    # The quantizer has added a suffix to the name of each node that it quantized.
    form = context.plan.nodes.get(original_node_name(name_of(node), context.plan.nodes))
    return form if form is not None and form.mode is Mode.STATIC else None


def channels_last(rank: int) -> list[int]:
    """The permutation to the layout in which onnxruntime's integer Convs keep their tensors.

    onnxruntime puts Transposes around those Convs. One that a rule writes cancels against them.
    """
    return [0, *range(2, rank), 1]


def channels_first(rank: int) -> list[int]:
    """The permutation that undoes `channels_last`."""
    return [0, rank - 1, *range(1, rank - 1)]


def price(context: Context, amounts: Mapping[str, float]) -> float:
    """The time that this much of each kind of work takes, by the target's table of costs."""
    costs = costs_of(context.target)
    return sum(costs[kind] * amount for kind, amount in amounts.items())
