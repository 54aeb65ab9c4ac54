"""Make a model's inputs and outputs integers, as the pipelines around an NPU expect."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.edits import Rewriter, bypass, redirect
from nc_onnx.graph.normalize import finalize
from nc_onnx.graph.traversal import sort_nodes
from nc_onnx.graph.values import array_of, input_at, is_op, name_of
from nc_onnx.numerics.grid import Array

#: A scale and a zero point. The zero point's type is that of the integers.
Parameters = tuple[Array, Array]


def float_border(model: ir.Model) -> list[ir.Value]:
    """Return the float inputs that some node reads, and the float outputs that some node writes.

    An input with a default value is left out, since the default fixes its type.
    """
    inputs = (value for value in model.graph.inputs if value.uses() and not value.is_initializer())
    outputs = (value for value in dict.fromkeys(model.graph.outputs) if value.producer())
    tensors = (v for v in (*inputs, *outputs) if isinstance(v.type, ir.TensorType))
    return [value for value in tensors if value.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)]


def _converters(value: ir.Value) -> list[ir.Node]:
    """The nodes that read an input's values, or the one that writes an output."""
    if (producer := value.producer()) is not None:
        return [producer]
    return [node for node in value.consumers() if not is_op(node, "Shape", "Size")]


def border_parameters(value: ir.Value) -> Parameters | None:
    """Return the scale and zero point of the Q/DQ pairs at a model's input or output.

    The result is None if the pairs differ, or if another kind of node reads or writes the tensor.
    """
    found = {}
    for node in _converters(value):
        scale = array_of(input_at(node, 1))
        zero_point = array_of(input_at(node, 2))
        is_pair = is_op(node, "DequantizeLinear" if value.producer() else "QuantizeLinear")
        if not is_pair or scale is None or zero_point is None or scale.size > 1:
            return None
        found[scale.item(), zero_point.item(), zero_point.dtype] = scale, zero_point
    return found.popitem()[1] if len(found) == 1 else None


def add_border_pairs(model: ir.Model, wanted: Mapping[str, Parameters]) -> None:
    """Add a Q/DQ pair at inputs and outputs, which stay floats.

    Args:
        model: The model, which is edited in place.
        wanted: The scale and zero point of each pair, by the input's or output's name.
    """
    rewriter = Rewriter(model)
    graph = model.graph
    for value in [value for value in float_border(model) if value.name in wanted]:
        name = name_of(value)
        scale, zero_point = wanted[name_of(value)]
        assert value.dtype is not None
        scale = np.asarray(scale)
        zero_point = np.asarray(zero_point)
        parameters = [
            rewriter.constant(graph, f"{name}_scale", scale.astype(value.dtype.numpy())),
            rewriter.constant(graph, f"{name}_zero_point", zero_point),
        ]
        if value.producer() is not None:
            last = rewriter.after(value, "DequantizeLinear", *parameters)
            levels = rewriter.before(last, "QuantizeLinear", last.inputs)
            last.replace_input_with(0, levels)
        else:
            readers = value.uses()
            levels = rewriter.before(first := graph[0], "QuantizeLinear", [value, *parameters])
            redirect(readers, rewriter.before(first, "DequantizeLinear", [levels, *parameters]))
    sort_nodes(model)


def expose_integers(model: ir.Model, names: Container[str]) -> dict[str, dict[str, Any]]:
    """Make inputs and outputs integers, by removing the outer node of their Q/DQ pairs.

    Args:
        model: The model, which is edited in place.
        names: The inputs and outputs to convert. One without `border_parameters` stays float.

    Returns:
        The "type", "scale" and "zero_point" of each converted tensor, by name.
    """
    exposed = {}
    graph = model.graph
    for value in float_border(model):
        if value.name not in names or (parameters := border_parameters(value)) is None:
            continue
        name = name_of(value)
        scale, zero_point = parameters
        exposed[name] = {
            "type": zero_point.dtype.name,
            "scale": float(scale.item()),
            "zero_point": int(zero_point.astype(np.float64).item()),
        }
        integers = ir.TensorType(ir.DataType.from_numpy(zero_point.dtype))
        if (last := value.producer()) is None:
            value.type = integers
            for node in _converters(value):
                node.outputs[0].replace_all_uses_with(value)
                graph.remove(node, safe=True)
        else:
            graph.append(copy := ir.node("Identity", last.inputs[:1]))
            levels = copy.outputs[0]
            value.name = Rewriter(model).value_name(name)
            levels.name = name
            levels.type = integers
            levels.shape = value.shape
            for index in [i for i, output in enumerate(graph.outputs) if output is value]:
                graph.outputs[index] = levels
            bypass(copy)
    finalize(model)
    return exposed
