"""The recipe for a budget of size."""

from __future__ import annotations

from nc_onnx import (
    BaseConfig,
    RTNConfig,
    StaticQuantConfig,
)
from nc_onnx.plugin import (
    Context,
    array_of,
    is_op,
)

from ..centring import CentringConfig
from ..gptq import GPTQConfig
from ..mixed_precision import MixedPrecisionConfig
from .config import Task
from .language import channel_mixing, is_language_task
from .regions import best_static, needs_fixed_scales


def has_budget(task: Task) -> bool:
    return bool(task.config.max_bytes or task.config.bits_per_weight)


def budget_recipe(task: Task) -> list[BaseConfig]:
    """Search each layer's width for the least loss within the size.

    Only weights take bytes, so activations stay float wherever the target allows that.
    """
    context = task.context
    config = task.config
    weights = _weight_count(context)
    size = config.max_bytes or max(1, int((config.bits_per_weight or 0) * weights / 8))
    context.notes.append(f"Each layer's width is chosen for the least loss in {size:,} bytes.")
    first: BaseConfig = config.derive(RTNConfig, weight_bits=8)
    if needs_fixed_scales(task):
        first = best_static(task) or config.derive(StaticQuantConfig)
    search = MixedPrecisionConfig(max_bytes=size)
    if context.samples is None:
        return [first, search]
    centring = config.derive(CentringConfig)
    if is_language_task(task):
        # `propagate` takes a second sweep, and the recipe measured better without it.
        return [centring, *channel_mixing(task), first, config.derive(GPTQConfig), search]
    is_under_8_bits = size < weights
    return [centring, first, config.derive(GPTQConfig, propagate=is_under_8_bits), search]


def _weight_count(context: Context) -> int:
    """The model's weights, each counted once, with those that training has made integers."""
    sizes = {layer.source: layer.size for layer in context.layers()}
    for node in context.model.graph.all_nodes():
        source = node.inputs[0] if is_op(node, "DequantizeLinear") else None
        if source is not None and (levels := array_of(source)) is not None and levels.ndim > 1:
            sizes[source] = levels.size
    return sum(sizes.values())
