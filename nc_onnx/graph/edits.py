"""Single edits to nodes and values, which take effect at once."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from nc_onnx.graph.values import constant_of, graph_of, is_used


def set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    if index >= len(node.inputs):
        node.resize_inputs(index + 1)
    node.replace_input_with(index, value)


def pop_attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes.pop(name).value if name in node.attributes else default


def set_attributes(node: ir.Node, **values: Any) -> None:
    for converted in ir.convenience.convert_attributes(values):
        node.attributes[converted.name] = converted


def set_constant(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    tensor.name = value.name
    value.const_value = tensor
    value.type = ir.TensorType(tensor.dtype)
    value.shape = ir.Shape(tensor.shape.numpy())


def drop_if_unused(value: ir.Value | None) -> None:
    """Remove an initializer that nothing reads, so that its memory can go."""
    if value is not None and constant_of(value) is not None and not is_used(value):
        assert value.graph is not None and value.name is not None
        del value.graph.initializers[value.name]


def remove_node(node: ir.Node) -> None:
    inputs = node.inputs
    graph_of(node).remove(node, safe=True)
    for value in inputs:
        drop_if_unused(value)


def take_over(old: ir.Value, new: ir.Value) -> None:
    """Put ``new`` wherever ``old`` is read, under its name and with its declared type."""
    new.name, new.type, new.shape = old.name, old.type, old.shape
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def bypass(node: ir.Node) -> None:
    """Remove a node that hands its first input on, unless a graph output needs it."""
    source, result = node.inputs[0], node.outputs[0]
    assert source is not None
    producer = source.producer()
    if not result.is_graph_output():
        result.replace_all_uses_with(source)
    elif producer is not None and producer.graph is node.graph and not source.is_graph_output():
        take_over(result, source)
    else:
        return
    remove_node(node)
