"""Keep OpenVINO from fusing a chain of integer matrix products into one kernel.

On processors with VNNI, its CPU plugin compiles small products of rank 2, with the element-wise
operators between them, into one kernel (TokenizeMLPSeqSnippets). In release 2026.5 that kernel
returns noise when a product's sums are rounded again with no bias in between, and it fails to
compile with Mish. A LeakyRelu ends the chain. With a slope of 1 it changes no value, and OpenVINO
folds it into the product before it.
"""

from __future__ import annotations

import onnx_ir as ir

from nc_onnx.graph.edits import Rewriter
from nc_onnx.graph.normalize import infer_shapes
from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import is_op, stored_constant
from nc_onnx.ops.integer_ops import DECODING


def separate_layers(model: ir.Model) -> None:
    """Put a LeakyRelu of slope 1 between each product of rank 2 and the next.

    It goes before the next product's QuantizeLinear, or before that product if it is float.

    OpenVINO fuses only up to 8 rows and 256 columns. Sizes are not considered here, because users
    can set the number of rows after loading, and the limits may move with a release.
    """
    if sum(map(_is_linear_layer, all_nodes(model))) < 2:
        return
    infer_shapes(model)
    rewriter = Rewriter(model)
    in_chain: set[ir.Value | None] = set()
    for node in all_nodes(model):
        is_layer = _is_linear_layer(node)
        if (is_layer or is_op(node, "QuantizeLinear")) and node.inputs[0] in in_chain:
            unchanged = rewriter.before(node, "LeakyRelu", node.inputs[:1], alpha=1.0)
            node.replace_input_with(0, unchanged)
        follows_layer = not in_chain.isdisjoint(node.inputs)
        if is_layer or (follows_layer and not is_op(node, "LeakyRelu", "PRelu")):
            in_chain.update(value for value in node.outputs if _may_be_float_matrix(value))


def _is_linear_layer(node: ir.Node) -> bool:
    return is_op(node, "MatMul", "Gemm") and stored_constant(node.inputs[1], DECODING) is not None


def _may_be_float_matrix(value: ir.Value) -> bool:
    is_float = value.dtype is None or value.dtype.is_floating_point()
    return is_float and (value.shape is None or len(value.shape) <= 2)
