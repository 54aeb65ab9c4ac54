"""Provenance: which of the user's nodes a node that a rewrite made stands for.

The record lies in `Node.meta`, which onnx-ir copies with a graph and never saves.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from nc_onnx.graph.values import name_of

_ORIGINALS = "nc_onnx.originals"
_WEIGHT_COUNT = "nc_onnx.weight_count"


class Original(NamedTuple):
    """A node as it was before any rewrite."""

    name: str
    op_type: str
    #: How many weights it had, if it was a layer.
    weights: int = 0


def is_replacement(node: ir.Node) -> bool:
    """Whether a rewrite put this node in the place of others."""
    return _ORIGINALS in node.meta


def originals_of(*nodes: ir.Node) -> tuple[Original, ...]:
    """The user's nodes that these nodes stand for, each once, through any number of rewrites.

    Args:
        nodes: Nodes of the float graph. One that replaces no other stands for itself.
    """
    found: list[Original] = []
    for node in nodes:
        itself = Original(name_of(node), node.op_type, node.meta.get(_WEIGHT_COUNT, 0))
        found.extend(node.meta.get(_ORIGINALS, [itself]))
    return tuple(dict.fromkeys(found))


def set_originals(node: ir.Node, originals: Iterable[Original]) -> None:
    """Record that `node` stands for `originals`."""
    node.meta[_ORIGINALS] = tuple(originals)


def set_weight_count(node: ir.Node, count: int) -> None:
    """Record that `node` is a layer with `count` weights, for the nodes that may replace it."""
    node.meta[_WEIGHT_COUNT] = count


def forget_originals(model: ir.Model) -> None:
    """Have every node stand for itself again."""
    for node in model.graph.all_nodes():
        node.meta.pop(_ORIGINALS, None)
