"""Add the nodes that dequantize a quantized model's tensors, so that they can be inspected."""

from __future__ import annotations

import re

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.editor import GraphEditor, attributes_of
from nc_onnx.graph.values import array_of, input_at, is_op, name_of, sole_consumer
from nc_onnx.ops.integer_ops import DECODING, INTEGER_OPS, integer_op
from nc_onnx.ops.quantized import (
    Encoding,
    input_encoding,
    original_tensor_name,
    run_time_source,
    upstream_encoding,
)

_PARTIAL_RESULT = re.compile(r"_output_(integer|Cast|Mul)(_\d+)?$")


def real_output(editor: GraphEditor, value: ir.Value) -> tuple[str, str]:
    """Return an output's name in the float model, and that of a float tensor with its values."""
    value = _complete(value)
    name = original_tensor_name(name_of(value))
    readers = value.consumers()
    if readers and all(is_op(reader, "QuantizeLinear") for reader in readers):
        value = readers[0].outputs[0]
    return name, _real(editor, value)


def _complete(value: ir.Value) -> ir.Value:
    """Follow an integer kernel's result through the nodes that rescale it and add the bias."""
    while _PARTIAL_RESULT.search(name_of(value)) and (reader := sole_consumer(value)):
        value = reader.outputs[0]
    return value


def _real(editor: GraphEditor, value: ir.Value) -> str:
    """The name of a float tensor for `value`. If that holds integers, a DQ is queued."""
    encoding = upstream_encoding(value)
    if encoding is not None and (producer := value.producer()) is not None:
        editor.beside(producer)
        return _dequantize(editor, value, encoding)
    decoder = next((n for n in value.consumers() if is_op(n, "DequantizeLinear")), None)
    is_levels = decoder is not None and decoder.inputs[0] is value
    return name_of(decoder.outputs[0] if decoder is not None and is_levels else value)


def real_inputs(editor: GraphEditor, node: ir.Node) -> dict[str, str]:
    """Map the original name of each activation that `node` reads to a float tensor's name."""
    found = {}
    for value in node.inputs:
        if value is None or _stored(value) is not None:
            continue
        if value is input_at(node, 2) and node.op_type == "MatMulIntegerToFloat":
            continue  # the scales of the first input
        producer = value.producer()
        quantized = producer.outputs[0] if producer is not None else value
        value = run_time_source(quantized) or value
        found[original_tensor_name(name_of(value))] = _real(editor, value)
    return found


def _stored(value: ir.Value | None) -> ir.Value | None:
    """The constant that `value` is decoded from, or None if it is an activation."""
    while value is not None and value.const_value is None:
        node = value.producer()
        if node is None or is_op(node, "Constant"):
            return None if node is None else value
        # A Gather with constant indices unpacks bytes through a table of 256 rows. With other
        # indices it is an embedding lookup, whose result is an activation.
        data = node.inputs[int(node.op_type == "Gather") :][:1]
        others = [v for v in node.inputs if v is not None and v not in data]
        if not is_op(node, *DECODING, "Gather", "Slice", "Pad", "Expand") or not data:
            return None
        if not all(v.const_value is not None or _stored(v) is not None for v in others):
            return None
        value = data[0]
    return value


def real_weights(editor: GraphEditor, node: ir.Node) -> dict[str, str]:
    """Map the original name of each constant that `node` reads to a float tensor's name."""
    found = {}
    for index, value in enumerate(node.inputs):
        if value is None or (stored := _stored(value)) is None:
            continue
        is_decoded = stored is not value and not _is_kernel(node)
        real = name_of(value) if is_decoded else _real_constant(editor, node, index)
        if real:
            found[original_tensor_name(name_of(stored))] = real
    last = _complete(node.outputs[0]).producer()
    adds_bias = last is not None and last is not node and is_op(last, "Add")
    if last is not None and adds_bias and (bias := _stored(last.inputs[1])) is not None:
        found[name_of(bias)] = name_of(bias)
    return found


def _is_kernel(node: ir.Node) -> bool:
    return node.op_type in INTEGER_OPS and node.op_type != "DequantizeLinear"


def _real_constant(editor: GraphEditor, node: ir.Node, index: int) -> str:
    """The name of a float tensor for the constant input `index`, or "" if it is no weight."""
    value = node.inputs[index]
    assert value is not None
    editor.beside(node)
    if (encoding := input_encoding(node, index)) is not None:
        decode = _dequantize if integer_op(node).scaled else _rescale
        return decode(editor, value, encoding)
    if index == 1 and node.op_type == "MatMulNBits":
        depth = node.attributes["K"].as_int()
        attributes = attributes_of(node, "accuracy_level")
        identity = editor.constant("identity", np.eye(depth, dtype=np.float32))
        inputs = [identity, *map(name_of, node.inputs[1:5])]
        return editor.add("MatMulNBits", inputs, "weight", domain=node.domain, **attributes)
    return "" if _is_kernel(node) else name_of(value)


def _rescale(editor: GraphEditor, weight: ir.Value, encoding: Encoding) -> str:
    """Queue `(weight - zero point) x scale`, for parameters of shapes that a DQ does not take."""
    to_float = int(ir.DataType.FLOAT)
    real = editor.add("Cast", [name_of(weight)], "weight", to=to_float)
    if encoding.zero_point is not None:
        zero = editor.add("Cast", [name_of(encoding.zero_point)], "weight", to=to_float)
        real = editor.add("Sub", [real, zero], "weight")
    scale = name_of(encoding.scale)
    if encoding.axis == 0 and (levels := array_of(weight)) is not None:
        shape = editor.constant("dims", np.array([-1, *[1] * (levels.ndim - 1)], np.int64))
        scale = editor.add("Reshape", [scale, shape], "weight_scale")
    return editor.add("Mul", [real, scale], "weight")


def _dequantize(editor: GraphEditor, value: ir.Value, encoding: Encoding) -> str:
    """Queue a DequantizeLinear of `value`, and return the name of its result."""
    scale = name_of(encoding.scale)
    if encoding.factor is not None:
        scale = editor.add("Mul", [scale, name_of(encoding.factor)], "bias_scale")
    inputs = [name_of(value), scale, name_of(encoding.zero_point)]
    return editor.add("DequantizeLinear", inputs, f"{name_of(value)}_real", axis=encoding.axis)
