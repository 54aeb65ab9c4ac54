"""Read a quantized model's tensors as real numbers, under the float model's names."""

from __future__ import annotations

import re
from collections.abc import Container

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.editor import GraphEditor, attributes_of
from nc_onnx.graph.values import array_of, input_at, is_op, name_of, sole_consumer
from nc_onnx.ops.integer_ops import DECODING, INTEGER_OPS, integer_op
from nc_onnx.ops.roles import integer_weight_count
from nc_onnx.ops.table import Role, is_listed, operator_of

_TENSOR_SUFFIX = re.compile(r"(_quantized|_dequantized|_QuantizeInput|_Q\dG\d+)(_\d+)?$")
_PARTIAL_RESULT = re.compile(r"_output_(integer|Cast|Mul)(_\d+)?$")


def is_quantized(model: ir.Model) -> bool:
    has_marker = any(node.op_type in INTEGER_OPS for node in model.graph.all_nodes())
    return has_marker or integer_weight_count(model) > 0


def original_node_name(name: str, candidates: Container[str]) -> str:
    """`name`, or the one among `candidates` that a quantizer made it from."""
    stem = re.sub(r"(_quant|_Q\d)(_\d+)?$", "", name)
    return stem if name not in candidates and stem in candidates else name


def original_tensor_name(name: str) -> str:
    return _TENSOR_SUFFIX.sub("", name)


def real_output(editor: GraphEditor, value: ir.Value) -> tuple[str, str]:
    """The original name of a node's output, and a float tensor with its content."""
    value = _complete(value)
    name = original_tensor_name(name_of(value))
    readers = value.consumers()
    if readers and all(is_op(reader, "QuantizeLinear") for reader in readers):
        value = readers[0].outputs[0]
    return name, _real(editor, value)


def _complete(value: ir.Value) -> ir.Value:
    """An integer kernel's result, after the nodes that rescale it and add the bias."""
    while _PARTIAL_RESULT.search(name_of(value)) and (reader := sole_consumer(value)):
        value = reader.outputs[0]
    return value


def _real(editor: GraphEditor, value: ir.Value) -> str:
    """Queue a DQ if `value` holds integers, with the scale of whichever node last set one."""
    producer = value.producer()
    while producer is not None and is_listed(producer) and operator_of(producer).role is Role.MOVER:
        source = producer.inputs[0]
        keeps_scale = source is not None and operator_of(producer).outputs != 0
        producer = source.producer() if source is not None and keeps_scale else None
    index = integer_op(producer).output_scale
    if producer is not None and index is not None and input_at(producer, index) is not None:
        return _dequantize(editor, value, producer, index, 1)
    decoder = next((n for n in value.consumers() if is_op(n, "DequantizeLinear")), None)
    is_levels = decoder is not None and decoder.inputs[0] is value
    return name_of(decoder.outputs[0] if decoder is not None and is_levels else value)


def real_inputs(editor: GraphEditor, node: ir.Node) -> dict[str, str]:
    """For each activation that `node` reads: its original name, and a float tensor for it."""
    found = {}
    for value in node.inputs:
        if value is None or _stored(value) is not None:
            continue
        producer = value.producer()
        if producer is not None and is_op(producer, "DynamicQuantizeLinear"):
            value = producer.inputs[0] or value
        found[original_tensor_name(name_of(value))] = _real(editor, value)
    return found


def _stored(value: ir.Value | None) -> ir.Value | None:
    """The constant that `value` is decoded from, if it is a weight."""
    while value is not None and value.const_value is None:
        node = value.producer()
        if node is None or is_op(node, "Constant"):
            return None if node is None else value
        # A Gather unpacks bytes through a table of 256 rows. With other indices it is a lookup.
        data = node.inputs[int(node.op_type == "Gather") :][:1]
        others = [v for v in node.inputs if v is not None and v not in data]
        if not is_op(node, *DECODING, "Gather", "Slice", "Pad") or not data:
            return None
        if not all(v.const_value is not None or _stored(v) is not None for v in others):
            return None
        value = data[0]
    return value


def real_weights(editor: GraphEditor, node: ir.Node) -> dict[str, str]:
    """For each constant that `node` reads: its original name, and a float tensor that holds it."""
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
    value = node.inputs[index]
    assert value is not None
    if index in integer_op(node).scaled:
        by_rows = node.op_type == "QLinearConv" or bool(node.attributes.get_int("transB"))
        return _dequantize(editor, value, node, index + 1, 0 if by_rows else -1)
    editor.beside(node)
    if index == integer_op(node).bias:
        scale = editor.add("Mul", [name_of(node.inputs[1]), name_of(node.inputs[4])], "bias_scale")
        return editor.add("DequantizeLinear", [name_of(value), scale], "bias", axis=0)
    if index == 1 and is_op(node, "MatMulInteger", "ConvInteger"):
        return _rescaled_weight(editor, node)
    if index == 1 and node.op_type == "MatMulNBits":
        depth = node.attributes["K"].as_int()
        attributes = attributes_of(node, "accuracy_level")
        identity = editor.constant("identity", np.eye(depth, dtype=np.float32))
        inputs = [identity, *map(name_of, node.inputs[1:5])]
        return editor.add("MatMulNBits", inputs, "weight", domain=node.domain, **attributes)
    return "" if _is_kernel(node) else name_of(value)


def _weight_scale(kernel: ir.Node) -> ir.Value | None:
    """The weight's factor in the Mul that follows the kernel's Cast."""
    node: ir.Node | None = kernel
    for op_type in ("Cast", "Mul"):
        node = sole_consumer(node.outputs[0]) if node is not None else None
        node = node if is_op(node, op_type) else None
    scales = input_at(node, 1) if node is not None else None
    product = scales.producer() if scales is not None else None
    return product.inputs[1] if product is not None and is_op(product, "Mul") else None


def _rescaled_weight(editor: GraphEditor, kernel: ir.Node) -> str:
    scale = name_of(_weight_scale(kernel))
    zero_point = name_of(input_at(kernel, 3))
    if not scale:
        return ""
    real = editor.add("Cast", [name_of(kernel.inputs[1])], "weight", to=int(ir.DataType.FLOAT))
    if zero_point:
        zero = editor.add("Cast", [zero_point], "weight", to=int(ir.DataType.FLOAT))
        real = editor.add("Sub", [real, zero], "weight")
    if kernel.op_type == "ConvInteger" and (levels := array_of(kernel.inputs[1])) is not None:
        shape = editor.constant("dims", np.array([-1, *[1] * (levels.ndim - 1)], np.int64))
        scale = editor.add("Reshape", [scale, shape], "weight_scale")
    return editor.add("Mul", [real, scale], "weight")


def _dequantize(editor: GraphEditor, value: ir.Value, node: ir.Node, scale: int, axis: int) -> str:
    inputs = [name_of(value), name_of(node.inputs[scale]), name_of(input_at(node, scale + 1))]
    per_channel = (scales := array_of(node.inputs[scale])) is not None and scales.size > 1
    editor.beside(node)
    attributes = {"axis": axis} if per_channel else {}
    return editor.add("DequantizeLinear", inputs, f"{name_of(value)}_real", **attributes)
