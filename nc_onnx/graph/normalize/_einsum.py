"""Write an Einsum with a weight as a MatMul, which has integer kernels."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.edits import Rewriter
from nc_onnx.graph.normalize._shapes import infer_shapes
from nc_onnx.graph.traversal import nodes_of
from nc_onnx.graph.values import attribute, constant_of, dims_of, graph_of


def lower_einsums(rewriter: Rewriter) -> bool:
    """Returns whether any was rewritten. The weights' new nodes are left for folding."""
    nodes = [node for node in nodes_of(rewriter.model, "Einsum") if _weight_index(node) is not None]
    if nodes:
        infer_shapes(rewriter.model)
    return sum(_lower(rewriter, node) for node in nodes) > 0


def _weight_index(node: ir.Node) -> int | None:
    tensors = [constant_of(value) for value in node.inputs]
    found = [i for i, tensor in enumerate(tensors) if tensor is not None]
    if len(tensors) != 2 or len(found) != 1 or (weight := tensors[found[0]]) is None:
        return None
    return found[0] if weight.dtype == ir.DataType.FLOAT and weight.size else None


def _labels(node: ir.Node, index: int) -> tuple[str, str, str] | None:
    """The axes of the activation, the weight and the result, with "..." spelt out as digits."""
    operands, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    terms = operands.split(",")
    source = node.inputs[1 - index]
    if len(terms) != 2 or source is None or "." in terms[index]:
        return None
    data = terms[1 - index]
    weight = terms[index]
    if not arrow:
        once = sorted(label for label in data + weight if (data + weight).count(label) == 1)
        result = "..." * ("." in data) + "".join(once)
    if source.shape is not None:
        batch = "0123456789"[: len(source.shape) - len(data.replace("...", ""))]
    elif data[:-1] + weight.replace(data[-1], "") == result and len(weight) == 2:
        batch = "0"  # a plain product, which is the same at any rank
    elif "." in data:
        return None
    else:
        batch = ""
    return data.replace("...", batch), weight, result.replace("...", batch)


def _lower(rewriter: Rewriter, node: ir.Node) -> bool:
    index = _weight_index(node)
    if index is None or (labels := _labels(node, index)) is None:
        return False
    (data, weight, result) = labels
    x = node.inputs[1 - index]
    w = node.inputs[index]
    assert x is not None and w is not None and w.const_value is not None
    summed = [label for label in data if label in weight]
    rows = [label for label in data if label not in weight]
    columns = [label for label in weight if label not in data]
    has_diagonal = len(set(data)) < len(data) or len(set(weight)) < len(weight)
    if has_diagonal or not summed or not columns or sorted(result) != sorted(rows + columns):
        return False
    sizes = dict(zip(weight, dims_of(w.const_value), strict=True))
    given = dict(zip(data, x.shape or (), strict=False))
    if any(1 in (sizes[label], given.get(label)) for label in summed):
        return False  # onnxruntime would broadcast it
    depth, width = (math.prod(sizes[label] for label in side) for side in (summed, columns))

    def shape(*dims: int) -> ir.Value:
        return rewriter.constant(graph_of(node), f"{node.name}_shape", np.array(dims, np.int64))

    def arranged(value: ir.Value, have: str, want: list[str], *dims: int) -> ir.Value:
        if list(have) != want:
            value = rewriter.before(node, "Transpose", [value], perm=list(map(have.index, want)))
        if len(dims) < len(want):
            value = rewriter.before(node, "Reshape", [value, shape(*dims)])
        return value

    kept = [0] * len(rows)  # to Reshape, 0 means "as it is"
    node.replace_input_with(0, arranged(x, data, rows + summed, *kept, depth))
    node.replace_input_with(1, arranged(w, weight, summed + columns, depth, width))
    node.op_type = "MatMul"
    node.attributes.clear()
    last = node
    if len(columns) > 1:
        last = rewriter.after(
            last.outputs[0], "Reshape", shape(*kept, *map(sizes.__getitem__, columns))
        )
    if list(result) != (order := rows + columns):
        rewriter.after(last.outputs[0], "Transpose", perm=list(map(order.index, result)))
    return True
