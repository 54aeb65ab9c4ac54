"""State that a model gives out and is fed again: a recurrent cell's, or a decoder's cache."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.values import direct_source, is_op, name_of
from nc_onnx.interface.signature import Role, Signature

_CACHE_NAME = re.compile(r"present(s?[._]?\d.*|[._].*(key|value|\d).*)?", re.IGNORECASE)
_AFFIXES = re.compile(r"^(in|out|new|next|prev)_|[._]?(in|out|input|output|new|next|prev|n|0)$")


def state_inputs(model: ir.Model, signature: Signature) -> list[str]:
    """The inputs that look like earlier outputs: caches, and namesakes of the same shape."""

    def stem(name: str) -> str:
        return _AFFIXES.sub("", name.lower())

    def sizes(value: ir.Value) -> list[int | None]:
        return [size if isinstance(size, int) else None for size in value.shape or ()]

    outputs = [(stem(name_of(value)), sizes(value)) for value in model.graph.outputs]
    return [
        name
        for value in model.graph.inputs
        if (spec := signature.inputs.get(name := name_of(value))) and len(outputs) > 1
        if spec.role is Role.CACHE
        or (len(signature.inputs) > 1 and stem(name) and (stem(name), sizes(value)) in outputs)
    ]


def fed_back(feed: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, str]:
    """For each input that holds one of the `earlier` outputs, that output's name."""
    links = {}
    for name, given in feed.items():
        if isinstance(given, np.ndarray) and given.dtype.kind == "f" and given.size > 1:
            same = (key for key, output in earlier.items() if _is_same(given, output))
            if (output := next(same, None)) is not None:
                links[name] = output
    return links


def _is_same(given: np.ndarray, output: Any) -> bool:
    if not isinstance(output, np.ndarray) or (output.shape, output.dtype) != (
        given.shape,
        given.dtype,
    ):
        return False
    # The user's run may have summed in another order. A glance at the end rules most pairs out.
    for a, b in ((given.flat[-8:], output.flat[-8:]), (given, output)):
        if not np.abs(a - b).max() <= 1e-3 * np.abs(a).max():
            return False
    return bool(given.any())


def is_cache(output: ir.Value) -> bool:
    """Whether an output is named as a key/value cache, or is an input grown for the next step."""
    if output.shape is not None and len(output.shape) < 3:
        return False
    if _CACHE_NAME.fullmatch(name_of(output)):
        return True
    node = direct_source(output).producer()
    if node is None or not is_op(node, "Concat") or (past := node.inputs[0]) is None:
        return False
    axis = node.attributes.get_int("axis", 0)
    grows = past.is_graph_input() and bool(past.shape and axis and past.shape.is_dynamic(axis))
    return grows and any(not is_op(n, "Identity") for n in node.outputs[0].consumers())
