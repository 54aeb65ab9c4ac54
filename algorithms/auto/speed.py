"""The part of a recipe that rewrites the graph for speed."""

from __future__ import annotations

from nc_onnx import (
    BaseConfig,
)
from nc_onnx.plugin import (
    Layer,
    constants,
)

from ..streamline import StreamlineConfig
from .config import Task


def streamlining(task: Task, fixed: list[Layer]) -> list[BaseConfig]:
    """The rewrites for speed, if the target has the kernels that they aim at.

    Args:
        task: What the recipe is chosen for.
        fixed: The layers that the recipe gives fixed scales.
    """
    context = task.context
    if not (context.target.onnxruntime_cpu and context.target.contrib_ops):
        return []
    # Widening speeds a static depthwise Conv up, and slows a float one down by less.
    odd = [x for x in task.layers if x.is_depthwise and x.rows % constants.CONV_LANES]
    widens = bool(odd) and 2 * sum(layer in fixed for layer in odd) >= len(odd)
    return [task.config.derive(StreamlineConfig, channels=widens)]
