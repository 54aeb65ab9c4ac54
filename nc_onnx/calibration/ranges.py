"""Adjust a tensor's measured range to the nodes on either side of it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.values import clamp_bounds


def effective_range(
    producer: ir.Node | None, consumer: ir.Node | None, low: float, high: float
) -> tuple[float, float]:
    """Return the range that a tensor's scale has to cover. It always includes zero.

    Args:
        producer: The node that writes the tensor. A Relu or Clip fused into a Conv sets the range.
        consumer: The only node that reads the tensor. A Relu or Clip narrows the range.
        low: The measured minimum.
        high: The measured maximum.
    """
    low = min(float(low), 0.0)
    high = max(float(high), 0.0)
    if consumer is not None and (bounds := clamp_bounds(consumer)):
        low = float(np.clip(low, *bounds))
        high = float(np.clip(high, *bounds))
    if producer is not None and producer.op_type in ("Conv", "FusedConv"):
        activation = producer.attributes.get_string("activation")
        if activation == "Relu":
            low = 0.0
        elif activation == "Clip":
            first, last = producer.attributes.get_floats("activation_params", (low, high))
            low = min(low, first)
            high = max(high, last)
    return low, high
