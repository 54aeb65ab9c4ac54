"""Take apart the attentions that onnxruntime's transformer optimizer has fused.

Its Attention holds the three projections, whose integer form has one scale for a whole batch. As
plain products they get a scale for each row, and the rules for the quantized graph apply.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nc_onnx.plugin import (
    MASK_LEVEL,
    Array,
    Context,
    GraphEditor,
    Match,
    RewriteRule,
    array_of,
    attribute,
    input_at,
    is_op,
    name_of,
)

_PLAIN_OPTIONS = {"num_heads", "scale", "mask_filter_value", "qkv_hidden_sizes"}
#: For each operator: its inputs for the bias and the mask. An added tensor follows at _ADDED.
_SLOTS = {"Attention": (2, 3), "MultiHeadAttention": (3, 4)}
_ADDED = 5


@dataclass(frozen=True, kw_only=True)
class Fused(Match):
    """One of onnxruntime's attention operators, without a cache."""

    #: The widths of the queries, the keys and the values.
    widths: list[int]


class UnfuseAttention(RewriteRule[Fused]):
    """Write com.microsoft's Attention and MultiHeadAttention in standard operators."""

    name = "unfuse_attention"

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[Fused]:
        for node in nodes:
            if node.domain == "com.microsoft" and node.op_type in _SLOTS and _is_plain(node):
                bias = array_of(input_at(node, _SLOTS[node.op_type][0]))
                if bias is not None and bias.dtype == np.float32:
                    widths = attribute(node, "qkv_hidden_sizes") or [bias.size // 3] * 3
                    yield Fused(replaced=[node], widths=list(widths))

    def check(self, context: Context, match: Fused) -> str | None:
        [node] = match.replaced
        mask = input_at(node, _SLOTS[node.op_type][1])
        if mask is not None and _mask_rank(mask) is None:
            return "its mask is neither [batch, keys] nor known to hold the sequences' lengths"
        if node.op_type == "Attention":
            return None if array_of(node.inputs[1]) is not None else "its weight is not constant"
        widths = [_width(value) for value in node.inputs[:3]]
        return None if widths == match.widths else "its operands are not known to be projections"

    def replace(self, context: Context, editor: GraphEditor, match: Fused) -> None:
        [node] = match.replaced
        result = name_of(node.outputs[0])
        heads = attribute(node, "num_heads")

        def add(op_type: str, *operands: str | Array | list[int], **attributes: object) -> str:
            names = [
                x if isinstance(x, str) else editor.constant(f"{result}_constant", x)
                for x in operands
            ]
            return editor.add(op_type, names, f"{result}_{op_type}", **attributes)

        bias_slot, mask_slot = _SLOTS[node.op_type]
        borders = np.cumsum(match.widths)[:-1]
        biases = np.split(np.asarray(array_of(node.inputs[bias_slot])), borders)
        operands = [name_of(value) for value in node.inputs[:3]]
        if node.op_type == "Attention":
            weights = np.split(np.asarray(array_of(node.inputs[1])), borders, axis=1)
            operands = [add("MatMul", operands[0], np.ascontiguousarray(w)) for w in weights]
        operands = [add("Add", *pair) for pair in zip(operands, biases, strict=True)]
        orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
        query, key, value = (
            add("Transpose", add("Reshape", operand, [0, 0, heads, width // heads]), perm=order)
            for operand, width, order in zip(operands, match.widths, orders, strict=True)
        )
        scale = attribute(node, "scale") or (match.widths[0] // heads) ** -0.5
        scores = add("Mul", add("MatMul", query, key), np.array(scale, np.float32))
        if (mask := input_at(node, mask_slot)) is not None:
            if _mask_rank(mask) == 2:
                is_real = add("Greater", name_of(mask), np.array(0, np.int32))
            else:
                # The node that gives the lengths reads [batch, keys] first.
                source = mask.producer()
                assert source is not None
                count = add("Gather", add("Shape", name_of(source.inputs[0])), np.array(1))
                places = add("Range", np.array(0), count, np.array(1))
                lengths = add("Cast", add("Unsqueeze", name_of(mask), [1]), to=ir.DataType.INT64)
                is_real = add("Less", places, lengths)
            level = np.array(attribute(node, "mask_filter_value", MASK_LEVEL), np.float32)
            hiding = add("Where", add("Unsqueeze", is_real, [1, 2]), np.zeros_like(level), level)
            scores = add("Add", scores, hiding)
        if (added := input_at(node, _ADDED)) is not None:
            scores = add("Add", scores, name_of(added))
        mixed = add("MatMul", add("Softmax", scores, axis=-1), value)
        shape = editor.constant(f"{result}_shape", [0, 0, match.widths[2]])
        editor.write("Reshape", [add("Transpose", mixed, perm=orders[0]), shape], [result])


def _is_plain(node: ir.Node) -> bool:
    """Whether the operator has no cache, no rotary embedding and no causal mask."""
    options = {name for name, each in node.attributes.items() if each.value}
    known = {*range(_SLOTS[node.op_type][1] + 1), _ADDED}
    has_cache = any(value for index, value in enumerate(node.inputs) if index not in known)
    is_read = any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
    return options <= _PLAIN_OPTIONS and not has_cache and not is_read


def _mask_rank(mask: ir.Value) -> int | None:
    """2 for a mask of [batch, keys], 1 for the sequences' lengths, or else None."""
    source = mask.producer()
    if source is not None and source.op_type == "EmbedLayerNormalization":
        return 1
    if source is not None and (operand := input_at(source, 0)) is not None:
        if is_op(source, "Cast"):
            return 2 if _mask_rank(operand) == 2 else None
        if is_op(source, "ReduceSum") and not attribute(source, "keepdims", 1):
            is_count = np.array_equal(np.asarray(array_of(input_at(source, 1))), [1])
            return 1 if is_count and _mask_rank(operand) == 2 else None
    return 2 if mask.shape is not None and len(mask.shape) == 2 and mask.shape[1] != 1 else None


def _width(operand: ir.Value | None) -> int | None:
    """The width of the product that gives `operand`, if it is one by a constant matrix."""
    node = None if operand is None else operand.producer()
    weight = array_of(node.inputs[1]) if node is not None and is_op(node, "MatMul") else None
    return weight.shape[1] if weight is not None and weight.ndim == 2 else None
