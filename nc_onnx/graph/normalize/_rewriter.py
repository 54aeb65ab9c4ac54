"""New nodes and constants for the passes.

Unlike GraphEditor's, these edits go by value and are not queued, so a pass sees its own work.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.edits import set_constant, take_over
from nc_onnx.graph.names import Namer
from nc_onnx.graph.spill import stash
from nc_onnx.graph.traversal import all_nodes, all_values
from nc_onnx.graph.values import graph_of
from nc_onnx.numerics.grid import Array


class Rewriter:
    """Adds nodes and constants to a model, under names that are free in every scope."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.node_name = Namer(node.name for node in all_nodes(model))
        self.value_name = Namer(value.name for value in all_values(model))

    def tensor(self, array: Array) -> ir.TensorProtocol:
        """Wrap a newly computed array, moving it out of memory if it is big."""
        return ir.Tensor(stash(self.model, np.asarray(array, order="C")))

    def constant(self, graph: ir.Graph, stem: str, data: Array | ir.TensorProtocol) -> ir.Value:
        value = ir.Value(name=self.value_name(stem))
        set_constant(value, self.tensor(data) if isinstance(data, np.ndarray) else data)
        graph.register_initializer(value)
        return value

    def node(
        self, op_type: str, inputs: Sequence[ir.Value | None], stem: str, **attributes: Any
    ) -> ir.Node:
        """A node with one output, not yet in any graph."""
        output = ir.Value(name=self.value_name(f"{stem}_{op_type}_output"))
        name = self.node_name(f"{stem}_{op_type}")
        return ir.node(op_type, inputs, attributes, outputs=[output], name=name)

    def before(
        self, anchor: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any
    ) -> ir.Value:
        """Compute a new value just ahead of ``anchor``."""
        node = self.node(op_type, inputs, anchor.name or anchor.op_type, **attributes)
        anchor.prepend(node)
        return node.outputs[0]

    def after(
        self, value: ir.Value, op_type: str, *other_inputs: ir.Value | None, **attributes: Any
    ) -> ir.Node:
        """Pass a node's output through a new node, whose result takes its name and readers."""
        producer = value.producer()
        assert producer is not None
        node = self.node(op_type, [None, *other_inputs], producer.name or "", **attributes)
        producer.append(node)
        take_over(value, node.outputs[0])
        value.name = self.value_name(f"{value.name}_before_{op_type}")
        value.type = value.shape = None
        node.replace_input_with(0, value)
        return node

    def replace_with_constant(self, value: ir.Value, tensor: ir.TensorProtocol) -> ir.Value:
        """Move the readers of a node's output to an initializer. The caller removes the node."""
        producer = value.producer()
        assert producer is not None
        graph = graph_of(producer)
        if value.is_graph_output():
            # Runtimes want each graph output to come from a node.
            constant = self.constant(graph, f"{value.name}_value", tensor)
            for reader, index in value.uses():
                reader.replace_input_with(index, constant)
            take_over(value, self.before(producer, "Identity", [constant]))
            return constant
        constant = ir.Value(name=value.name)
        set_constant(constant, tensor)
        graph.register_initializer(constant)
        value.replace_all_uses_with(constant)
        return constant
