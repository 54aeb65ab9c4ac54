"""What a target changes in a plan before its activations are placed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

import onnx_ir as ir

from nc_onnx.graph.traversal import all_nodes, reachable
from nc_onnx.graph.values import array_of, is_op, name_of
from nc_onnx.ops.layers import layers_of
from nc_onnx.ops.roles import before_last_layer
from nc_onnx.ops.table import Role, activation_indices, operator_of
from nc_onnx.ops.targets import POOLING
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan


def arrange(model: ir.Model, plan: Plan) -> None:
    static = {
        node: entry
        for node in all_nodes(model)
        if (entry := plan.nodes.get(name_of(node))) and entry.mode is Mode.STATIC
    }
    if plan.target.carries_scales:
        _quantize_at_the_source(static, plan)
    if plan.target.wide_activations:
        _widen_regions(model, static, plan)


def _readers(node: ir.Node) -> list[ir.Node]:
    return [reader for reader in node.successors() if not is_op(reader, "Shape", "Size")]


def _quantize_at_the_source(static: dict[ir.Node, NodePlan], plan: Plan) -> None:
    """For a runtime that folds activation functions and the rounding into the layer before them.

    Pairs go as far upstream as values are only moved, joined, pooled or summed, and nowhere else.
    """
    integer = {node for node, entry in static.items() if not entry.optional}
    convs = [node for node in integer if is_op(node, "Conv")]
    after_conv = reachable(convs, lambda n: [r for r in _readers(n) if not layers_of(r)])
    for node, entry in reversed(static.items()):
        if not entry.optional:
            continue
        readers = _readers(node)
        if is_op(node, "Add"):  # through its clamp
            readers = [r for n in readers for r in (_readers(n) if is_op(n, "Relu") else [n])]
        carries = operator_of(node).role is Role.MOVER or is_op(node, "Add", "Concat", *POOLING)
        is_data = all(array_of(node.inputs[i]) is None for i in activation_indices(node))
        # A transformer's residual stream also feeds float nodes, and is too wide for 8 bits.
        is_wanted = bool(readers) and integer.issuperset(readers)
        if carries and is_data and is_wanted and node in after_conv:
            integer.add(node)
            plan.nodes[name_of(node)] = replace(entry, optional=False)
        elif operator_of(node).role is not Role.CLAMP:
            del plan.nodes[name_of(node)]


def _widen_regions(model: ir.Model, static: dict[ir.Node, NodePlan], plan: Plan) -> None:
    """A tensor has 16 bits only if both its ends do, and a node has one type on both sides.

    So a raised layer takes along all that leads to it, up to and including the layers before.
    """
    wide = plan.target.wide_activations
    raised = [n for n, e in static.items() if e.raised and e.activation.grid.dtype is wide]
    if not raised:
        return

    def region(step: Callable[[ir.Node], Iterable[ir.Node]]) -> set[ir.Node]:
        first = [neighbour for node in raised for neighbour in step(node)]
        return reachable(first, lambda node: () if layers_of(node) else step(node))

    ending = region(_readers) - before_last_layer(model)
    widened = region(ir.Node.predecessors) | ending
    results = (layer.output for node in (*raised, *widened) for layer in layers_of(node))
    after = {
        *(r for v in results for r in v.consumers()),
        *(r for n in widened for r in _readers(n)),
    }
    # A clamp runs as a part of the node before it.
    widened |= {node for node in after if operator_of(node).role is Role.CLAMP}
    for node in widened & static.keys():
        activation = static[raised[0]].activation
        plan.nodes[name_of(node)] = replace(static[node], activation=activation)
