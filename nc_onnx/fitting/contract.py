"""Check the integer weights that an algorithm has set, before they can corrupt a model."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from nc_onnx.errors import PluginError
from nc_onnx.fitting.context import Context
from nc_onnx.numerics.weights import QuantizedWeight
from nc_onnx.ops.layers import Layer
from nc_onnx.quantizer.plan import WeightKey


def check_weights(
    context: Context, algorithm: str, before: Mapping[WeightKey, QuantizedWeight], *, planned: bool
) -> None:
    """Raise PluginError if a step has set a weight that cannot be written as it is.

    Args:
        context: The context that the step ran in.
        algorithm: Its algorithm's name, for the message.
        before: The plan's weights before the step. Only the others are checked.
        planned: Whether the plan is complete, so that each weight must have the plan's spec.
    """
    fresh = {key: w for key, w in context.plan.fitted_weights.items() if before.get(key) is not w}
    sharers: dict[object, list[Layer]] = {}
    for layer in context.layers() if fresh else ():
        sharers.setdefault(layer.key, []).append(layer)
    for (matrix, spec), weight in fresh.items():
        layers = sharers.get(matrix, [])
        users = [layer for layer in layers if context.plan.weight_spec(layer) == spec]
        for layer in (users or layers)[:1]:
            fault = _fault(layer, weight)
            if planned and not users and not fault:
                fault = (
                    f"has the spec {spec}, where the plan has {context.plan.weight_spec(layer)}. "
                    "Round to context.plan.weight_spec(layer), or change the plan in ADJUST"
                )
            if fault:
                raise PluginError(
                    f"The weight that the algorithm {algorithm!r} set for {layer.name!r} {fault}."
                )


def _fault(layer: Layer, weight: QuantizedWeight) -> str:
    """What is wrong with the weight, or "" if nothing is."""
    spec = weight.spec
    groups = -(-layer.columns // spec.group_width(layer.columns))
    parameters = (layer.rows if spec.per_channel else 1, groups)
    shapes = {"levels": (layer.rows, layer.columns), "scale": parameters, "zero_point": parameters}
    for name, shape in shapes.items():
        if (found := np.shape(getattr(weight, name))) != shape:
            return f"has {name} of shape {list(found)}, where its spec needs {list(shape)}"
    if not np.isfinite(weight.scale).all():
        return "has scales that are not finite"
    for name, (low, high) in (("levels", spec.grid.limits), ("zero_point", spec.grid.type_limits)):
        values = getattr(weight, name)
        if values.dtype.kind not in "iu" and not np.array_equal(values, np.rint(values)):
            return f"has a fraction or NaN in {name}. Use round_weight"
        if values.min() < low or values.max() > high:
            return f"has {name} from {values.min()} to {values.max()}, off the grid {low} to {high}"
    return ""
