"""Read from a finished plan which layers mixed precision gave a safer form."""

from __future__ import annotations

from collections.abc import Iterable

from nc_onnx.config import IntegerConfig, WeightFormat, config_class
from nc_onnx.pipeline.context import Context
from nc_onnx.report.model import LayerReport

_RAISED = "raised for accuracy"


def raised_layers(context: Context, layers: Iterable[LayerReport]) -> list[str]:
    """Those that were named and those that were found by measurement, in graph order."""
    mixed = [config for config in context.configs if config.name == "mixed_precision"]
    if not mixed:
        return []
    named = {name for config in mixed for name in getattr(config, "layers", None) or ()}
    return [x.name for x in layers if x.name in named or _was_raised(context, x.name)]


def _was_raised(context: Context, name: str) -> bool:
    entry, owner = context.plan.nodes.get(name), context.owner(name)
    if entry is None or owner is None:
        return False
    # A blockwise layer keeps an integer kernel, so its plan gives no reason.
    is_blockwise = entry.storage is WeightFormat.MatMulNBits
    return entry.reason.startswith(_RAISED) or (
        is_blockwise and issubclass(config_class(owner), IntegerConfig)
    )
