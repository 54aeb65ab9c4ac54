"""Have an integer product add its bias itself, which saves a pass over its result.

Only a product with one scale for all rows can: the kernel would multiply the bias by a row's scale.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import onnx_ir as ir

from nc_onnx.plugin import (
    Context,
    GraphEditor,
    Match,
    RewriteRule,
    Stage,
    array_of,
    input_at,
    is_op,
    sole_consumer,
)

from ._writing import become_copy

_BIAS = 6


class BiasInProduct(RewriteRule[Match]):
    """Move the constant of an Add into the MatMulIntegerToFloat before it."""

    name = "bias_in_product"
    stage = Stage.FINISH

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[Match]:
        for node in nodes:
            if node.op_type != "MatMulIntegerToFloat" or input_at(node, _BIAS) is not None:
                continue
            weight, scale = map(array_of, node.inputs[1:3])
            add = sole_consumer(node.outputs[0])
            if weight is None or scale is None or add is None or not is_op(add, "Add"):
                continue
            bias = array_of(_other_operand(add, node))
            if not scale.ndim and bias is not None and bias.shape == weight.shape[1:]:
                yield Match(kept=[node, add])

    def replace(self, context: Context, editor: GraphEditor, match: Match) -> None:
        product, add = match.kept
        product.resize_inputs(_BIAS + 1)
        product.replace_input_with(_BIAS, _other_operand(add, product))
        become_copy(add, product.outputs[0])


def _other_operand(add: ir.Node, product: ir.Node) -> ir.Value | None:
    first, second = add.inputs
    return second if first is product.outputs[0] else first
