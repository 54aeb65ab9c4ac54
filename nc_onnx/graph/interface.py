"""Change the type or layout of a model's inputs and outputs, keeping their names."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from nc_onnx.errors import ModelError
from nc_onnx.graph.edits import Rewriter, redirect
from nc_onnx.graph.normalize import name_everything
from nc_onnx.graph.values import name_of

TO_NHWC = (0, 2, 3, 1)
TO_NCHW = (0, 3, 1, 2)


def _border(model: ir.Model) -> tuple[list[ir.Value], list[ir.Value]]:
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    return inputs, [v for v in dict.fromkeys(model.graph.outputs) if v.producer() is not None]


def _adapt(rewriter: Rewriter, value: ir.Value, op_type: str, **options: Any) -> ir.Value:
    """Put a node between a model's input or output and the rest. Returns that input or output."""
    graph = rewriter.model.graph
    name = name_of(value)
    readers = value.uses()
    node = ir.node(op_type, [value], options, name=rewriter.node_name(f"{name}_{op_type}"))
    result = node.outputs[0]
    result.name = rewriter.value_name(f"{name}_inner")
    result.type = value.type
    result.shape = value.shape
    if value.is_graph_input():
        graph.insert_before(graph[0], node)
        redirect(readers, result)
        return value
    graph.append(node)
    value.name = result.name
    result.name = name
    for index in [index for index, output in enumerate(graph.outputs) if output is value]:
        graph.outputs[index] = result
    return result


def use_float32(model: ir.Model) -> None:
    """Make the model's float16 inputs and outputs float32, by adding Casts."""
    name_everything(model)
    rewriter = Rewriter(model)
    (inputs, outputs) = _border(model)
    for values, to in ((inputs, ir.DataType.FLOAT16), (outputs, ir.DataType.FLOAT)):
        for value in values:
            if value.type == ir.TensorType(ir.DataType.FLOAT16):
                _adapt(rewriter, value, "Cast", to=int(to)).type = ir.TensorType(ir.DataType.FLOAT)


def use_channels_last(model: ir.Model) -> list[str]:
    """Make the model's 4-D inputs and outputs NHWC, and return the names of those inputs."""
    name_everything(model)
    rewriter = Rewriter(model)
    inputs, outputs = ([v for v in side if len(v.shape or ()) == 4] for side in _border(model))
    if not inputs and not outputs:
        raise ModelError(
            "convert_nchw_to_nhwc finds no input or output of rank 4 in the model. Turn it off."
        )
    for values, perm in ((inputs, TO_NCHW), (outputs, TO_NHWC)):
        for value in values:
            shape = ir.Shape([(value.shape or ())[axis] for axis in TO_NHWC])
            _adapt(rewriter, value, "Transpose", perm=list(perm)).shape = shape
    return [name_of(value) for value in inputs]
