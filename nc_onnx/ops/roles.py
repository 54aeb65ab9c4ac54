"""What a tensor is used for, where that decides whether it may be quantized."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from nc_onnx.graph.pieces import upstream
from nc_onnx.graph.values import is_op, reads
from nc_onnx.ops.layers import find_layers
from nc_onnx.ops.table import Role, operator_of

_MASK_OPS = ("Add", "Sub", "Mul", "Div", "Where", "Cast", "Max", "Min", "Expand", "Slice", "Concat")
_INTEGER_WEIGHT_OPS = {
    *("QLinearConv", "QLinearMatMul", "QGemm", "ConvInteger", "MatMulInteger", "QAttention"),
    *("MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMulNBits", "DynamicQuantizeLSTM"),
    *("QEmbedLayerNormalization", "GatherBlockQuantized", "MatMulBnb4", "DequantizeLinear"),
}


def shape_arithmetic(model: ir.Model) -> set[ir.Node]:
    """The nodes that compute from shapes and constants, and never from the inputs' values."""
    found: set[ir.Node] = set()
    for node in model.graph.all_nodes():
        independent = (v.is_initializer() or v.producer() in found for v in reads(node))
        if is_op(node, "Shape", "Size") or all(independent):
            found.add(node)
    return found


def mask_arithmetic(model: ir.Model) -> set[ir.Node]:
    """The nodes that prepare a Softmax's input, where masks of -inf or -10000 come in."""
    found: set[ir.Node] = set()
    stack = [node for node in model.graph.all_nodes() if is_op(node, "Softmax", "LogSoftmax")]
    while stack:
        node = stack.pop()
        for before in node.predecessors():
            if is_op(before, *_MASK_OPS) or operator_of(before).role is Role.MOVER:
                found.add(node)
                if before not in found:
                    found.add(before)
                    stack.append(before)
    return found


def before_last_layer(model: ir.Model) -> set[ir.Node]:
    """The nodes that lead to some weighted layer. The rest is post-processing."""
    return set(upstream([layer.output for layer in find_layers(model)], ())[0])


def integer_weight_count(model: ir.Model) -> int:
    """How many weights are already stored, or fake-quantized, as integers."""
    weights: set[ir.Value] = set()
    for node in model.graph.all_nodes():
        if is_op(node, "QuantizeLinear"):
            weights.update(_constants(node.inputs[:1]))
        elif node.op_type in _INTEGER_WEIGHT_OPS or is_op(node, "Cast", "Gather", "Reshape"):
            weights.update(
                value
                for value in _constants(node.inputs)
                if value.const_value is not None
                and value.const_value.dtype.is_integer()
                and value.const_value.dtype.bitwidth <= 16
                and len(value.const_value.shape) > 1
            )
    return sum(value.const_value.size for value in weights if value.const_value is not None)


def _constants(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [value for value in values if value is not None and value.const_value is not None]
