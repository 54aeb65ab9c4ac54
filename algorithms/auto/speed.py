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
    """The rewrites that win back the time that smoothing's Muls, or odd channel counts, cost."""
    context = task.context
    if not (context.target.onnxruntime_cpu and context.target.contrib_ops):
        return []
    streamline = task.config.derive(StreamlineConfig)
    if not fixed:
        return [streamline]
    # Widening speeds a static depthwise Conv up, and slows a float one down by less.
    odd = [x for x in task.layers if x.is_depthwise and x.rows % constants.CONV_LANES]
    if odd and 2 * sum(layer in fixed for layer in odd) >= len(odd):
        return [streamline.replace(channels=True, gelu=False, masks=False)]
    return []
