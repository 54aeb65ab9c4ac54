"""Have the body of a Loop or Scan read from the outer graph what it only hands on unchanged.

tf2onnx carries a recurrent cell's weights through its Loop as if they were state. Inside the body
they then look like activations, and would stay float.
"""

from __future__ import annotations

import onnx_ir as ir

from nc_onnx.graph.edits import Rewriter, take_over
from nc_onnx.graph.traversal import nodes_of
from nc_onnx.graph.values import graph_of, is_op


def uncarry_invariants(rewriter: Rewriter) -> bool:
    """Remove each state that a body never changes. Returns whether there was any.

    An Identity of its first value takes its place, inside the body and after it.
    """
    changed = False
    for node in nodes_of(rewriter.model, "Loop", "Scan"):
        body = node.attributes["body"].as_graph()
        # A Loop's inputs begin with a count and a condition. Its body gives the condition first.
        first_input, first_output = (2, 1) if is_op(node, "Loop") else (0, 0)
        count = len(node.inputs) - first_input - node.attributes.get_int("num_scan_inputs", 0)
        pairs = zip(body.inputs[first_input:], body.outputs[first_output:], strict=False)
        states = [index for index, pair in enumerate(pairs) if index < count and _is_copy(*pair)]
        # A node must keep an output.
        if states and len(states) < len(node.outputs):
            _remove_states(rewriter, node, states, first_input, first_output)
            changed = True
    return changed


def _is_copy(source: ir.Value, value: ir.Value | None) -> bool:
    """Whether `value` is `source`, or comes from it through Identity nodes alone."""
    while value is not None and (node := value.producer()) and is_op(node, "Identity"):
        value = node.inputs[0]
    return value is source


def _remove_states(
    rewriter: Rewriter, node: ir.Node, states: list[int], first_input: int, first_output: int
) -> None:
    """Replace `node` by one without these states, which count from its first."""
    body = node.attributes["body"].as_graph()
    inputs = list(node.inputs)
    outputs = list(node.outputs)
    for index in reversed(states):
        start = inputs.pop(first_input + index)
        body.outputs.pop(first_output + index)
        carried = body.inputs.pop(first_input + index)
        inner = rewriter.node("Identity", [start], carried.name or "state")
        if len(body):
            body.insert_before(body[0], inner)
        else:
            body.append(inner)
        take_over(carried, inner.outputs[0])
        if (final := outputs.pop(index)).name:
            take_over(final, rewriter.before(node, "Identity", [start]))

    attributes = list(node.attributes.values())
    slim = ir.Node("", node.op_type, inputs, attributes, num_outputs=len(outputs), name=node.name)
    slim.metadata_props.update(node.metadata_props)
    node.prepend(slim)
    for old, new in zip(outputs, slim.outputs, strict=True):
        take_over(old, new)
    graph_of(node).remove(node, safe=True)
