"""Take apart the matrix products that onnxruntime's optimizer has fused."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from nc_onnx.graph.edits import Rewriter, pop_attribute
from nc_onnx.graph.normalize._shapes import infer_shapes
from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import MICROSOFT, attribute, constant_of, graph_of

_FUSED = ("FusedMatMul", "TransposeMatMul", "FusedGemm")
_ACTIVATION_OPTIONS = ("alpha", "beta", "gamma")


def split_fused_products(rewriter: Rewriter) -> bool:
    """Make each with a float32 weight a plain MatMul or Gemm. Returns whether there are any."""
    nodes = [
        node
        for node in all_nodes(rewriter.model)
        if node.domain == MICROSOFT and node.op_type in _FUSED and _has_weight(node)
    ]
    if nodes:
        infer_shapes(rewriter.model)
    for node in nodes:
        (_split_gemm if node.op_type == "FusedGemm" else _split_matmul)(rewriter, node)
    return bool(nodes)


def _has_weight(node: ir.Node) -> bool:
    tensors = map(constant_of, node.inputs[:2])
    return any(tensor is not None and tensor.dtype == ir.DataType.FLOAT for tensor in tensors)


def _split_gemm(rewriter: Rewriter, node: ir.Node) -> None:
    activation = attribute(node, "activation", "Identity")
    if not onnx.defs.has(activation):
        return
    pop_attribute(node, "activation")
    given = {name: pop_attribute(node, f"activation_{name}") for name in _ACTIVATION_OPTIONS}
    node.domain = ""
    node.op_type = "Gemm"
    options = {name: value for name, value in given.items() if value is not None}
    rewriter.after(node.outputs[0], activation, **options)


def _split_matmul(rewriter: Rewriter, node: ir.Node) -> None:
    orders = [_order(node, index) for index in (0, 1)]
    if None in orders:
        return
    for index, order in enumerate(orders):
        if order and order != sorted(order):
            turned = rewriter.before(node, "Transpose", [node.inputs[index]], perm=order)
            node.replace_input_with(index, turned)
    alpha = attribute(node, "alpha", 1.0)
    node.domain = ""
    node.op_type = "MatMul"
    node.attributes.clear()
    if alpha != 1:
        factor = rewriter.constant(
            graph_of(node), f"{node.name}_alpha", np.array(alpha, np.float32)
        )
        rewriter.after(node.outputs[0], "Mul", factor)


def _order(node: ir.Node, index: int) -> list[int] | None:
    """The permutation that the node applies to an operand, or None if it takes an unknown rank."""
    side = "AB"[index]
    value = node.inputs[index]
    swaps = attribute(node, f"trans{side}")
    rotates = attribute(node, f"transBatch{side}")
    if not swaps and not rotates:
        return []
    if value is None or value.shape is None:
        return None
    order = list(range(len(value.shape)))
    if rotates and len(order) > 2:
        order.insert(-1, order.pop(0))
    if swaps:
        order[-2:] = order[-2:][::-1]
    return order
