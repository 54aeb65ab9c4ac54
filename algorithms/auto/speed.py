"""The part of a recipe that rewrites the graph for speed."""

from __future__ import annotations

from nc_onnx import (
    BaseConfig,
    ConfigError,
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
    if not _has_kernels(task):
        return []
    # Widening speeds a static depthwise Conv up, and slows a float one down by less.
    odd = [x for x in task.layers if x.is_depthwise and x.rows % constants.CONV_LANES]
    widens = bool(odd) and 2 * sum(layer in fixed for layer in odd) >= len(odd)
    return [_streamline(task, channels=widens)]


def exact_streamlining(task: Task, recipe: list[BaseConfig]) -> list[BaseConfig]:
    """For a recipe without any rewrites for speed: those that need no samples to check them."""
    config = task.config
    target = task.context.target
    if any(isinstance(part, StreamlineConfig) for part in recipe):
        return []
    if config.skip_padding and not target.onnxruntime_cpu:
        raise ConfigError(
            f"skip_padding contradicts the target {target.name!r}: packed tokens have shapes that "
            "depend on the data. Leave it out, or choose a target on onnxruntime's CPU provider."
        )
    # A budget spends its bytes on weights, unless the user asks for a rewrite.
    if config.skip_padding or (
        _has_kernels(task) and not (config.max_bytes or config.bits_per_weight)
    ):
        return [_streamline(task, gelu=False)]
    return []


def _has_kernels(task: Task) -> bool:
    return task.context.target.onnxruntime_cpu and task.context.target.contrib_ops


def _streamline(task: Task, **fields: bool) -> StreamlineConfig:
    # The operator needs opset 23, which other runtimes and older browsers' builds lack.
    fuses = _has_kernels(task) and task.context.target.runtime is None
    skips = task.config.skip_padding
    return task.config.derive(StreamlineConfig, attention=fuses, skip_padding=skips, **fields)
