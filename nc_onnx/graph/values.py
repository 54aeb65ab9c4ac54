"""Small helpers that inspect the nodes and values of an onnx-ir graph."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from nc_onnx.numerics.grid import Array

#: A constant at or below this value is an attention mask, and not data.
MASK_LEVEL = -1e4
#: The domain of onnxruntime's own operators.
MICROSOFT = "com.microsoft"
#: The domain of the operators for classical machine learning.
ML_DOMAIN = "ai.onnx.ml"

_GRAPH = ir.AttributeType.GRAPH
_GRAPHS = ir.AttributeType.GRAPHS


def name_of(item: ir.Node | ir.Value | None) -> str:
    """Return the name of `item`, a node or a value. It is "" for None, as for an omitted input."""
    return (item.name or "") if item is not None else ""


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Return whether a node is one of some standard operators.

    Args:
        node: A node, or None, which is no operator.
        *op_types: The operator types. A node of another domain never matches.
    """
    return node is not None and not node.domain and node.op_type in op_types


def is_random(node: ir.Node) -> bool:
    """Whether the node gives other values in each run."""
    return node.op_type.startswith("Random") or is_op(node, "Bernoulli", "Multinomial")


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    """Return the node's input `index`, or None if it is omitted."""
    return node.inputs[index] if index < len(node.inputs) else None


def graph_of(node: ir.Node) -> ir.Graph:
    """Return the graph that contains the node."""
    assert isinstance(node.graph, ir.Graph)
    return node.graph


def dims_of(tensor: ir.TensorProtocol) -> tuple[int, ...]:
    """Return a constant's shape, without the checks that make `shape.numpy()` slow."""
    return cast("tuple[int, ...]", tensor.shape.dims)


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Return the value of the node's attribute `name`, or `default` if it has none."""
    return node.attributes[name].value if name in node.attributes else default


def constant_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the tensor of an initializer that no feed can override, and otherwise None."""
    if value is None or not value.is_initializer() or value.is_graph_input():
        return None
    return value.const_value


def is_used(value: ir.Value) -> bool:
    """Whether a node reads the value, or it is an output of its graph."""
    return value.is_graph_output() or bool(value.uses())


def array_of(value: ir.Value | None) -> Array | None:
    """Return a constant's data.

    Args:
        value: Any value, or None.

    Returns:
        The array of an initializer or of a Constant node's output, and otherwise None.
    """
    tensor = ir.convenience.get_const_tensor(value) if value is not None else None
    return None if tensor is None else tensor.numpy()


def stored_constant(value: ir.Value | None, through: Container[str]) -> ir.Value | None:
    """Return the constant that `value` is or is computed from, or None.

    Args:
        value: Any value, or None.
        through: The operator types whose first input is followed back.
    """
    while value is not None and ir.convenience.get_const_tensor(value) is None:
        producer = value.producer()
        value = producer.inputs[0] if producer and producer.op_type in through else None
    return value


def sole_consumer(value: ir.Value) -> ir.Node | None:
    """Return the only node that reads a value.

    Args:
        value: Any value.

    Returns:
        The node, or None if the value is not read exactly once, or is also a graph's output.
    """
    uses = value.uses()
    if len(uses) != 1 or value.is_graph_output():
        return None
    return next(iter(uses)).node


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    """Return the subgraphs of `node`, such as the bodies of an If, Loop or Scan."""
    graphs: list[ir.Graph] = []
    # Every traversal calls this, and the underlying dict is faster than its wrapper.
    for item in node.attributes.data.values():
        if item.type == _GRAPH:
            graphs.append(item.as_graph())
        elif item.type == _GRAPHS:
            graphs.extend(item.as_graphs())
    return graphs


def reads(node: ir.Node) -> list[ir.Value]:
    """Return each value that `node` reads: its inputs, and outer values that its subgraphs use."""
    values = [value for value in node.inputs if value is not None]
    for body in subgraphs_of(node):
        inner = [*(value for child in body for value in reads(child)), *body.outputs]
        values.extend(value for value in inner if value.graph is not body)
    return list(dict.fromkeys(values))


def clamp_bounds(node: ir.Node) -> tuple[float, float] | None:
    """Return the interval that a Relu or Clip keeps.

    Args:
        node: Any node.

    Returns:
        `(low, high)`, with an infinity for an open end. It is None for another operator, and if a
        bound is known only at run time.
    """
    if is_op(node, "Relu"):
        return 0.0, np.inf
    if not is_op(node, "Clip"):
        return None
    bounds = [node.attributes.get_float("min", -np.inf), node.attributes.get_float("max", np.inf)]
    for index in (0, 1):
        if (value := input_at(node, index + 1)) is not None:
            if (bound := array_of(value)) is None:
                return None
            bounds[index] = float(bound.item())
    return bounds[0], bounds[1]


def integer_pool_differs(node: ir.Node) -> bool:
    """Whether QLinearAveragePool would compute something other than this AveragePool.

    It has no dilations, and it counts the positions that `ceil_mode` adds as padding.
    """
    overhangs = attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
    return bool(overhangs) or "dilations" in node.attributes


def direct_source(value: ir.Value) -> ir.Value:
    """Return the value that `value` is a copy or a cast of, or else `value` itself."""
    while (node := value.producer()) is not None and is_op(node, "Identity", "Cast"):
        value = reads(node)[0]
    return value
