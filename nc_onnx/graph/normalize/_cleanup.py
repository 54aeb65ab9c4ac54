"""Remove the nodes that do nothing."""

from __future__ import annotations

import onnx_ir as ir

from nc_onnx.graph.edits import bypass, drop_if_unused
from nc_onnx.graph.traversal import all_graphs, nodes_of
from nc_onnx.graph.values import constant_of, input_at, is_op, is_used, subgraphs_of


def remove_dead_code(model: ir.Model) -> None:
    """Remove unread nodes and initializers from a sorted model."""
    # onnx-ir's pass leaves subgraph initializers behind, and the reads made by a removed subgraph.
    _remove_dead_nodes(model.graph)
    for graph in all_graphs(model):
        for value in list(graph.initializers.values()):
            drop_if_unused(value)


def _remove_dead_nodes(graph: ir.Graph) -> None:
    for node in reversed(graph):
        alive = any(map(is_used, node.outputs))
        for subgraph in subgraphs_of(node):
            if not alive:
                subgraph.outputs.clear()
            _remove_dead_nodes(subgraph)
        if not alive:
            graph.remove(node, safe=True)


def remove_pass_throughs(model: ir.Model) -> None:
    # onnx-ir's IdentityEliminationPass fails on a stale declared shape, which runtimes put up with.
    for node in nodes_of(model, "Dropout", "Identity"):
        if _is_inference_dropout(node):
            node.op_type = "Identity"  # It may have to stay, between two graph outputs.
            node.attributes.clear()
            node.resize_inputs(1)
            node.resize_outputs(1)
        if is_op(node, "Identity"):
            bypass(node)


def _is_inference_dropout(node: ir.Node) -> bool:
    if not is_op(node, "Dropout") or any(is_used(mask) for mask in node.outputs[1:]):
        return False
    training = input_at(node, 2)
    flag = constant_of(training)
    return training is None or (flag is not None and not flag.numpy().any())
