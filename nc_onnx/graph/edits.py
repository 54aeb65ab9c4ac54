"""Basic graph edits by node and value. Unlike those of GraphEditor, they take effect at once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.names import Namer
from nc_onnx.graph.spill import stash
from nc_onnx.graph.traversal import all_nodes, all_values
from nc_onnx.graph.values import constant_of, graph_of, input_at, is_used
from nc_onnx.numerics.grid import Array


def set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    """Have input `index` of `node` read `value`, adding optional inputs as needed."""
    if index >= len(node.inputs):
        node.resize_inputs(index + 1)
    node.replace_input_with(index, value)


def redirect(uses: Iterable[tuple[ir.Node, int]], value: ir.Value) -> None:
    """Have each of `uses`, a node and an input position, read `value`."""
    for reader, index in uses:
        reader.replace_input_with(index, value)


def pop_attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Remove an attribute and return its value, or `default` if the node lacks it."""
    return node.attributes.pop(name).value if name in node.attributes else default


def set_attributes(node: ir.Node, **values: Any) -> None:
    """Add or replace a node's attributes, given as Python values."""
    for converted in ir.convenience.convert_attributes(values):
        node.attributes[converted.name] = converted


def set_constant(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    """Give an initializer new contents, and their type and shape. All its readers see them."""
    tensor.name = value.name
    value.const_value = tensor
    value.type = ir.TensorType(tensor.dtype)
    value.shape = ir.Shape(tensor.shape.numpy())


def new_tensor(model: ir.Model, array: Array) -> ir.TensorProtocol:
    """Wrap a newly computed array, moving it out of memory if it is big."""
    return ir.Tensor(np.asarray(stash(model, np.asarray(array)), order="C"))


def add_constant(graph: ir.Graph, name: str | None, tensor: ir.TensorProtocol) -> ir.Value:
    """Add an initializer to `graph`, and return its value."""
    value = ir.Value(name=name)
    set_constant(value, tensor)
    graph.register_initializer(value)
    return value


def is_private(value: ir.Value) -> bool:
    """Whether a constant can be given new contents without changing what others read."""
    return value.is_initializer() and len(value.uses()) == 1 and not value.is_graph_output()


def set_input_constant(model: ir.Model, node: ir.Node, index: int, array: Array) -> None:
    """Give a float constant of the graph new values, for this one input only."""
    old = node.inputs[index]
    tensor = new_tensor(model, np.asarray(array, np.float32))
    assert old is not None
    if is_private(old):
        set_constant(old, tensor)
    else:
        name = f"{old.name}_for_{node.name}_{index}"
        node.replace_input_with(index, add_constant(model.graph, name, tensor))


def drop_if_unused(value: ir.Value | None) -> None:
    """Remove an initializer that nothing reads, so that its memory can go."""
    if value is not None and constant_of(value) is not None and not is_used(value):
        assert value.graph is not None and value.name is not None
        del value.graph.initializers[value.name]


def remove_node(node: ir.Node) -> None:
    """Remove a node whose outputs nothing reads, and the initializers that only it read."""
    inputs = node.inputs
    graph_of(node).remove(node, safe=True)
    for value in inputs:
        drop_if_unused(value)


def take_over(old: ir.Value, new: ir.Value) -> None:
    """Put `new` wherever `old` is read, under its name and with its declared type."""
    new.name = old.name
    new.type = old.type
    new.shape = old.shape
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def bypass(node: ir.Node) -> None:
    """Remove a node that only passes its first input on, unless a graph output needs it."""
    source = node.inputs[0]
    result = node.outputs[0]
    assert source is not None
    producer = source.producer()
    if not result.is_graph_output():
        result.replace_all_uses_with(source)
    elif producer is not None and producer.graph is node.graph and not source.is_graph_output():
        take_over(result, source)
    else:
        return
    remove_node(node)


class Rewriter:
    """Adds nodes and constants to a model, under names that it has never had in any scope.

    Unlike GraphEditor's, these edits go by value and are not queued, so a pass sees its own work.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.node_name = Namer(node.name for node in all_nodes(model))
        self.value_name = Namer(value.name for value in all_values(model))

    def constant(self, graph: ir.Graph, stem: str, data: Array | ir.TensorProtocol) -> ir.Value:
        """Add an initializer to `graph`, named after `stem`."""
        tensor = new_tensor(self.model, data) if isinstance(data, np.ndarray) else data
        return add_constant(graph, self.value_name(stem), tensor)

    def give(self, node: ir.Node, index: int, stem: str, array: Array) -> None:
        """Have input `index` of `node` read a new constant, named after `stem`."""
        old = input_at(node, index)
        set_input(node, index, self.constant(graph_of(node), stem, array))
        drop_if_unused(old)

    def node(
        self, op_type: str, inputs: Sequence[ir.Value | None], stem: str, **attributes: Any
    ) -> ir.Node:
        """Make a node with one output, named after `stem`. The caller puts it in a graph."""
        output = ir.Value(name=self.value_name(f"{stem}_{op_type}_output"))
        name = self.node_name(f"{stem}_{op_type}")
        return ir.node(op_type, inputs, attributes, outputs=[output], name=name)

    def before(
        self, anchor: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any
    ) -> ir.Value:
        """Insert a node just ahead of `anchor`, and return its output."""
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
        value.type = None
        value.shape = None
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
            redirect(value.uses(), constant)
            take_over(value, self.before(producer, "Identity", [constant]))
            return constant
        constant = add_constant(graph, value.name, tensor)
        value.replace_all_uses_with(constant)
        return constant
