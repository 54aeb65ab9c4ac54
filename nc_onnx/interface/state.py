"""State that a model gives out and is fed again: a recurrent cell's, or a decoder's cache."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.values import name_of
from nc_onnx.interface.caches import is_cache
from nc_onnx.interface.signature import InputRole, Signature

__all__ = ["fed_back", "is_cache", "state_inputs"]

_AFFIXES = re.compile(r"^(in|out|new|next|prev)_|[._]?(in|out|input|output|new|next|prev|n|0)$")
# The user's run may have summed in another order, so equal values differ by up to this share.
_ROUNDING = 1e-3


def state_inputs(model: ir.Model, signature: Signature) -> list[str]:
    """Return the inputs that seem to take earlier outputs, going by the model alone.

    These are the caches, and the inputs that an output resembles in name and shape, such as `h0`
    and `hn`.

    Args:
        model: Any model.
        signature: That model's signature.
    """
    if len(model.graph.outputs) < 2:
        return []
    outputs = [_stem_and_sizes(value) for value in model.graph.outputs]
    found = []
    for value in model.graph.inputs:
        spec = signature.inputs.get(name_of(value))
        if spec is None:
            continue
        stem, sizes = _stem_and_sizes(value)
        has_namesake = len(signature.inputs) > 1 and bool(stem) and (stem, sizes) in outputs
        if spec.role is InputRole.CACHE or has_namesake:
            found.append(spec.name)
    return found


def fed_back(feed: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, str]:
    """Return, for each input that holds the values of an earlier output, that output's name.

    Args:
        feed: The inputs of one run, by name.
        earlier: The outputs of the run before it, by name.
    """
    links = {}
    for name, given in feed.items():
        if isinstance(given, np.ndarray) and given.dtype.kind == "f" and given.size > 1:
            same = (key for key, output in earlier.items() if _is_same(given, output))
            if (output := next(same, None)) is not None:
                links[name] = output
    return links


def _stem_and_sizes(value: ir.Value) -> tuple[str, list[int | None]]:
    stem = _AFFIXES.sub("", name_of(value).lower())
    return stem, [size if isinstance(size, int) else None for size in value.shape or ()]


def _is_same(given: np.ndarray, output: Any) -> bool:
    if not isinstance(output, np.ndarray):
        return False
    if output.shape != given.shape or output.dtype != given.dtype:
        return False
    # The last few values rule most pairs out, before all of them are compared.
    for a, b in ((given.flat[-8:], output.flat[-8:]), (given, output)):
        if not np.abs(a - b).max() <= _ROUNDING * np.abs(a).max():
            return False
    return bool(given.any())
