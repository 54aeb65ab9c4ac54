"""Extract the part of a model that computes some tensors, as a model that can run."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.default_inputs import default_inputs
from nc_onnx.graph.edits import Rewriter
from nc_onnx.graph.sharing import turn_tables
from nc_onnx.graph.values import constant_of, is_op, is_random, name_of, reads

_LARGE_BYTES = 2**22


def upstream(
    values: Iterable[ir.Value], known: Container[str]
) -> tuple[list[ir.Node], list[ir.Value]]:
    """Find the nodes that compute some values.

    Args:
        values: The values to compute.
        known: The names of tensors that are available, at which the search stops.

    Returns:
        The nodes in topological order, and the inputs, constants and known tensors that they read.
    """
    nodes: dict[ir.Node, None] = {}
    sources: dict[ir.Value, None] = {}
    stack: list[ir.Value | ir.Node] = [*reversed(list(values))]
    entered: set[ir.Node] = set()
    while stack:
        item = stack.pop()
        if isinstance(item, ir.Node):
            nodes[item] = None
        elif name_of(item) in known or (producer := item.producer()) is None:
            sources[item] = None
        elif producer not in entered:
            entered.add(producer)
            stack.append(producer)
            stack.extend(reversed(reads(producer)))
    return list(nodes), list(sources)


def extract(model: ir.Model, outputs: list[ir.Value], feed: Mapping[str, Any]) -> ir.Model:
    """Return a model that computes only some tensors. It shares the weights of `model`.

    Args:
        model: The whole model.
        outputs: The tensors to compute.
        feed: Values of the available tensors, by name. Those that are needed become the inputs.
    """
    nodes, sources = upstream(outputs, feed)
    recomputed = {output for node in nodes for output in node.outputs}
    defaults = default_inputs(model)
    fed = [value for value in sources if not value.is_initializer() or value in defaults]
    view = ir.GraphView(
        [value for value in fed if value not in recomputed],
        outputs,
        nodes=nodes,
        initializers=[value for value in sources if value.is_initializer()],
        opset_imports=dict(model.opset_imports),
        name="piece",
    )
    graph = view.clone()
    for value in graph.inputs:
        given = feed.get(name_of(value))
        if isinstance(given, np.ndarray) and not isinstance(value.type, ir.OptionalType):
            is_text = given.dtype.kind in "OUS"
            dtype = ir.DataType.STRING if is_text else ir.DataType.from_numpy(given.dtype)
            value.type = ir.TensorType(dtype)
            # Inferred dimensions are not always true, but the rank is what fusions need.
            if value.shape is not None:
                value.shape = ir.Shape([None] * given.ndim) if value.shape.rank() else None
        elif isinstance(given, list) and given and value.type is None:
            value.type = ir.SequenceType(ir.TensorType(ir.DataType.from_numpy(given[0].dtype)))
    functions = list(model.functions.values())
    return ir.Model(graph, ir_version=max(model.ir_version, 4), functions=functions)


def leave_weights_in_place(model: ir.Model) -> None:
    """Declare the large weights as inputs too, so that onnxruntime neither folds nor repacks them.

    It then computes from the mapped file, whose pages the system can drop when memory is short.
    """
    # Unfolded, the Transpose before a lookup would copy the whole table in every run.
    turn_tables(Rewriter(model))
    graph = model.graph
    model.ir_version = max(model.ir_version, 4)
    for value in graph.initializers.values():
        tensor = value.const_value
        if tensor is not None and tensor.nbytes >= _LARGE_BYTES and not value.is_graph_input():
            value.type = ir.TensorType(tensor.dtype)
            value.shape = ir.Shape(tensor.shape.numpy())
            graph.inputs.append(value)


def constant_nodes(nodes: Iterable[ir.Node], *also: str) -> set[ir.Node]:
    """Return the nodes whose results do not depend on the model's inputs.

    Args:
        nodes: The nodes to examine, in topological order.
        *also: Operator types that count as constant whatever they read, such as "Shape".
    """
    constant: set[ir.Node] = set()
    for node in nodes:
        fixed = (constant_of(v) is not None or v.producer() in constant for v in reads(node))
        if is_op(node, *also) or (all(fixed) and not is_random(node)):
            constant.add(node)
    return constant
