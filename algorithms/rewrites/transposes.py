"""Keep the channels last between Convs that became matrix products.

Each such product has a Transpose on either side. Two of them cancel if only elementwise operators
lie between, since those work in any layout. The result is exact.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nc_onnx.plugin import (
    Context,
    GraphEditor,
    Match,
    RewriteRule,
    array_of,
    is_op,
    layers_of,
    name_of,
    originals_of,
)

_Order = tuple[int, ...]

_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Sum", "Max", "Min", "Neg", "Abs", "Reciprocal", "Sqrt"),
    *("Relu", "LeakyRelu", "PRelu", "Clip", "Elu", "Selu", "Celu", "Gelu", "Mish", "Softplus"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Exp", "Log", "Sin", "Cos", "Identity"),
)


@dataclass(frozen=True, kw_only=True)
class RoundTrips(Match):
    """Transposes by `order`, the Transposes that undo them, and the operators between."""

    order: _Order
    #: The elementwise nodes that move to the other layout, in the graph's order.
    between: list[ir.Node]
    #: The Transposes that undo `order`.
    ends: list[ir.Node]
    #: For each tensor that exists in both layouts already, the one in the other layout.
    twins: dict[ir.Value, ir.Value]


class CancelTransposes(RewriteRule[RoundTrips]):
    """Compute the elementwise operators before the first Transpose, and drop the second."""

    name = "cancel_transposes"

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[RoundTrips]:
        # Each product ends with the Transpose that moves its channels to axis 1.
        ranks = {len(_order_of(node)) for node in nodes if _was_conv(node)} - {0}
        for rank in sorted(ranks):
            match = _round_trips(nodes, (0, rank - 1, *range(1, rank - 1)))
            if match.ends:
                yield match

    def replace(self, context: Context, editor: GraphEditor, match: RoundTrips) -> None:
        twins = {value: name_of(twin) for value, twin in match.twins.items()}

        def turned(value: ir.Value | None) -> str:
            if value in twins:
                return twins[value]
            constant = array_of(value)
            if constant is None or constant.size == 1:
                return name_of(value)
            full = constant.reshape((1,) * (len(match.order) - constant.ndim) + constant.shape)
            moved = np.ascontiguousarray(full.transpose(_inverse(match.order)))
            return editor.constant(f"{name_of(value)}_turned", moved)

        for node in match.between:
            editor.in_place_of(node)
            output = node.outputs[0]
            inputs = [turned(value) for value in node.inputs]
            attributes = {name: item.value for name, item in node.attributes.items()}
            twins[output] = editor.add(node.op_type, inputs, f"{output.name}_turned", **attributes)
            # This stays only if some other node reads the tensor in its old layout.
            editor.write("Transpose", [twins[output]], [name_of(output)], perm=match.order)
        for node in match.ends:
            editor.in_place_of(node)
            editor.substitute(node.outputs[0], turned(node.inputs[0]))


def _round_trips(nodes: Collection[ir.Node], order: _Order) -> RoundTrips:
    """Follow each Transpose by `order` through elementwise nodes, to those that undo it."""
    back = _inverse(order)
    twins: dict[ir.Value, ir.Value] = {}
    # The tensors that come from such a Transpose, each with whether a product wrote one of them.
    from_product: dict[ir.Value | None, bool] = {}
    movable: list[ir.Node] = []
    ends: list[ir.Node] = []
    for node in nodes:
        source = node.inputs[0] if node.inputs else None
        if source is None:
            continue
        output = node.outputs[0]
        if _order_of(node) == back and source in from_product:
            if from_product[source] or _was_conv(node):
                ends.append(node)
        elif _order_of(node) in (order, back):
            # With three axes, the two orders are the same.
            if _order_of(node) == order:
                twins[output] = source
                from_product[output] = _was_conv(node)
            # The skip connection around a product can be read from that product's own input.
            if _order_of(node) == back and source.graph is node.graph:
                twins.setdefault(source, output)
        elif is_op(node, *_ELEMENTWISE) and not layers_of(node):
            operands = [value for value in node.inputs if not _fits_any_layout(value, len(order))]
            following = [value for value in operands if value in from_product]
            if following and all(value in from_product or value in twins for value in operands):
                movable.append(node)
                from_product[output] = any(from_product[value] for value in following)

    wanted = {node.inputs[0] for node in ends}
    between: list[ir.Node] = []
    for node in reversed(movable):
        if node.outputs[0] in wanted:
            between.insert(0, node)
            wanted.update(node.inputs)
    replaced = [*between, *ends]
    return RoundTrips(replaced=replaced, order=order, between=between, ends=ends, twins=twins)


def _fits_any_layout(value: ir.Value | None, rank: int) -> bool:
    """Whether an operand is left out, or is a constant that can be transposed ahead of time."""
    constant = array_of(value)
    return value is None or (constant is not None and constant.ndim <= rank)


def _order_of(node: ir.Node) -> _Order:
    """A Transpose's permutation. It is empty for any other node, and if it is not spelled out."""
    return tuple(node.attributes.get_ints("perm", ())) if is_op(node, "Transpose") else ()


def _inverse(order: _Order) -> _Order:
    return tuple(np.argsort(order).tolist())


def _was_conv(node: ir.Node) -> bool:
    return any(original.op_type == "Conv" for original in originals_of(node))
