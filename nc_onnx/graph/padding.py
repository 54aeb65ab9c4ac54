"""Fold a Pad that adds zeros into the Convs that read it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.edits import remove_node, set_attributes
from nc_onnx.graph.traversal import nodes_of
from nc_onnx.graph.values import array_of, attribute, input_at, is_op, is_used
from nc_onnx.numerics.grid import Array


def fold_zero_pads(model: ir.Model) -> None:
    """Fold each Pad that adds zeros into the `pads` of its Convs, in place.

    No integer kernel pads, so a Pad between two Convs would cost a round trip through floats.
    """
    for pad in reversed(nodes_of(model, "Pad")):
        for conv, index in list(pad.outputs[0].uses()):
            if is_op(conv, "Conv") and index == 0:
                _fold(pad, conv)
        if not is_used(pad.outputs[0]):
            remove_node(pad)


def foldable_pads(model: ir.Model) -> list[ir.Node]:
    """Return the Pads that a Conv reads, and that add only zeros."""
    return [
        pad
        for pad in nodes_of(model, "Pad")
        if attribute(pad, "mode", "constant") == "constant"
        and any(is_op(node, "Conv") for node in pad.outputs[0].consumers())
        and not (attribute(pad, "value", 0.0) or np.any(array_of(input_at(pad, 2))))
    ]


def _fold(pad: ir.Node, conv: ir.Node) -> None:
    weight = conv.inputs[1]
    if weight is None or weight.shape is None:
        return
    added = _zeros_added(pad, len(weight.shape))
    own = _own_pads(conv, weight.shape)
    if added is None or own is None or added[:, :2].any() or (added < 0).any():
        return
    conv.attributes.pop("auto_pad", None)
    set_attributes(conv, pads=(own + added[:, 2:]).ravel().tolist())
    conv.replace_input_with(0, pad.inputs[0])


def _zeros_added(pad: ir.Node, rank: int) -> Array | None:
    """The zeros that a Pad adds before and after each axis, as [2, rank], if that is constant."""
    amounts = array_of(input_at(pad, 1))
    fill = np.zeros(1) if input_at(pad, 2) is None else array_of(pad.inputs[2])
    axes = np.arange(rank) if input_at(pad, 3) is None else array_of(pad.inputs[3])
    if amounts is None or fill is None or axes is None or amounts.size != 2 * axes.size:
        return None
    if attribute(pad, "mode", "constant") != "constant" or fill.any():
        return None
    added = np.zeros((2, rank), np.int64)
    added[:, axes] = amounts.reshape(2, -1)
    return added


def _own_pads(conv: ir.Node, weight: ir.Shape) -> Array | None:
    """The Conv's padding as [2, spatial axes], or None if it depends on a dynamic size."""
    count = len(weight) - 2
    rule = attribute(conv, "auto_pad", "NOTSET")
    if not rule.startswith("SAME"):
        pads = attribute(conv, "pads") if rule != "VALID" else None
        return np.reshape(pads or [0] * 2 * count, (2, count))
    source = conv.inputs[0]
    sizes = source.shape[2:] if source is not None and source.shape is not None else [None] * count
    strides, dilations = (attribute(conv, name, [1] * count) for name in ("strides", "dilations"))
    totals = []
    for size, kernel, stride, dilation in zip(sizes, weight[2:], strides, dilations, strict=True):
        size = 1 if stride == 1 else size
        if not isinstance(size, int) or size < 1 or not isinstance(kernel, int):
            return None
        totals.append(max((kernel - 1) * dilation - (size - 1) % stride, 0))
    less = np.array(totals) // 2
    return np.array([less, totals - less])[:: 1 if rule == "SAME_UPPER" else -1]
