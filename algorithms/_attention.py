"""Find the path from an attention's values to its result.

Attention mixes tokens and never channels, so a factor on a channel of the values passes through.
"""

from __future__ import annotations

import onnx_ir as ir

from nc_onnx.plugin import is_op

# Each operator on the way, and which of its inputs the values come through.
_STEPS = (("Reshape", 0), ("Transpose", 0), ("MatMul", 1), ("Transpose", 0), ("Reshape", 0))
_SWAP_TOKENS_AND_HEADS = (0, 2, 1, 3)


def _keeps_channels(split: ir.Shape | None, merged: ir.Shape | None, channels: int) -> bool:
    """Whether splitting into heads and merging again leaves each channel in its place.

    An unknown merged width is no risk: the layer that reads the result has `channels` inputs.
    """
    if split is None or merged is None or len(split) != 4 or not len(merged):
        return False
    heads, width = split.dims[2:]
    if isinstance(merged[-1], int) and merged[-1] != channels:
        return False
    if not (isinstance(heads, int) and isinstance(width, int)):
        return False  # the split might move channels into the token axis
    return heads > 1 and heads * width == channels


def path_from_values(split: ir.Node, channels: int) -> list[ir.Value]:
    """The tensors from `split`, a Reshape into heads, to the attention's merged result.

    The list is empty if `split` starts no such path, or if another node reads a tensor on it.
    """
    path: list[ir.Value] = []
    node = split
    for op_type, index in _STEPS:
        if path:
            uses = [use for use in path[-1].uses() if not is_op(use.node, "Shape")]
            if len(uses) != 1 or uses[0].idx != index or path[-1].is_graph_output():
                return []
            node = uses[0].node
        order = tuple(node.attributes.get_ints("perm", ()))
        if not is_op(node, op_type) or (op_type == "Transpose" and order != _SWAP_TOKENS_AND_HEADS):
            return []
        path.append(node.outputs[0])
    return path if _keeps_channels(path[0].shape, path[-1].shape, channels) else []


def averages_values(path: list[ir.Value]) -> bool:
    """Whether the weights of the attention on a `path_from_values` come straight from a Softmax."""
    product = path[2].producer()
    weights = product.inputs[0] if product is not None else None
    softmax = weights.producer() if weights is not None else None
    if softmax is None or not is_op(softmax, "Softmax"):
        return False
    return softmax.attributes.get_int("axis", -1) in (-1, 3)


def values_behind(merge: ir.Node, channels: int) -> ir.Value | None:
    """The value tensor of the attention that ends in the Reshape `merge`, if there is one."""
    node: ir.Node | None = merge
    for op_type, index in _STEPS[:0:-1]:
        source = node.inputs[index] if node is not None and is_op(node, op_type) else None
        node = source.producer() if source is not None else None
    return node.inputs[0] if node is not None and path_from_values(node, channels) else None
