"""Adjust a tensor's measured range to the nodes on either side of it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.values import clamp_bounds


def effective_range(
    producer: ir.Node | None, consumer: ir.Node | None, low: float, high: float
) -> tuple[float, float]:
    """The range with zero in it, narrowed by a clamp after it, or set by a fused activation."""
    low = min(float(low), 0.0)
    high = max(float(high), 0.0)
    if consumer is not None and (bounds := clamp_bounds(consumer)):
        low, high = (float(np.clip(end, *bounds)) for end in (low, high))
    if producer is not None and producer.op_type in ("Conv", "FusedConv"):
        activation = producer.attributes.get_string("activation")
        if activation == "Relu":
            low = 0.0
        elif activation == "Clip":
            first, last = producer.attributes.get_floats("activation_params", (low, high))
            low = min(low, first)
            high = max(high, last)
    return low, high
