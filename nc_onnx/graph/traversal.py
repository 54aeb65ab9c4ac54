"""List and sort the nodes, graphs and values of a model, including those in subgraphs.

The lists are snapshots, so a pass may edit the model while it goes through one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from nc_onnx.errors import ModelError
from nc_onnx.graph.values import is_op, subgraphs_of


def all_nodes(model: ir.Model) -> list[ir.Node]:
    """Return each node, followed by its subgraphs' nodes. It is much faster than onnx-ir's way."""
    return _nodes_in(model.graph)


def _nodes_in(graph: ir.Graph) -> list[ir.Node]:
    nodes = []
    for node in graph:
        nodes.append(node)
        for body in subgraphs_of(node):
            nodes += _nodes_in(body)
    return nodes


def nodes_of(model: ir.Model, *op_types: str) -> list[ir.Node]:
    """Return the nodes that are one of these standard operators."""
    return [node for node in all_nodes(model) if is_op(node, *op_types)]


def reachable(
    start: Iterable[ir.Node], step: Callable[[ir.Node], Iterable[ir.Node]]
) -> set[ir.Node]:
    """Return the nodes of `start`, and every node that repeated calls of `step` lead to."""
    found = set(stack := list(start))
    while stack:
        fresh = set(step(stack.pop())) - found
        found |= fresh
        stack += fresh
    return found


def all_graphs(model: ir.Model) -> list[ir.Graph]:
    """Return the main graph and every subgraph, with outer ones before inner ones."""
    return _graphs_from(model.graph)


def _graphs_from(graph: ir.Graph) -> list[ir.Graph]:
    bodies = (body for node in graph for body in subgraphs_of(node))
    return [graph, *(inner for body in bodies for inner in _graphs_from(body))]


def all_values(model: ir.Model) -> list[ir.Value]:
    """Return each value once: the model's inputs and outputs, then outer before inner graphs'."""
    values = [*model.graph.inputs, *model.graph.outputs]
    for graph in all_graphs(model):
        values += [*graph.inputs, *graph.initializers.values()]
        values += [output for node in graph for output in node.outputs]
    return list(dict.fromkeys(values))


def sort_nodes(model: ir.Model) -> None:
    """Sort the nodes topologically. They are checked first, which is far cheaper than sorting."""
    if _is_sorted(model.graph, {None}):
        return
    try:
        model.graph.sort()
    except ValueError as error:
        raise ModelError("The model's nodes form a cycle. Export the model again.") from error


def _is_sorted(graph: ir.Graph, earlier: set[ir.Node | None]) -> bool:
    for node in graph:
        for value in node.inputs:
            if value is not None and value.producer() not in earlier:
                return False
        for body in subgraphs_of(node):
            if not _is_sorted(body, earlier):
                return False
        earlier.add(node)
    return True
