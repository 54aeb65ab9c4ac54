"""Read a quantized model's tensors as real numbers, under the float model's names."""

from __future__ import annotations

import re
from collections.abc import Container

import onnx_ir as ir

from nc_onnx.graph.editor import GraphEditor
from nc_onnx.graph.values import array_of, input_at, is_op, name_of
from nc_onnx.ops.table import Role, is_listed, operator_of

# Where each integer operator has the scale of an input, by that input's index. The zero point
# follows the scale.
_INPUT_SCALES = {
    "DequantizeLinear": {0: 1},
    "QLinearConv": {0: 1, 3: 4},
    "QLinearMatMul": {0: 1, 3: 4},
    "QGemm": {0: 1, 3: 4},
}
_OUTPUT_SCALE = {
    "QuantizeLinear": 1,
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), 3),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), 3),
    "QLinearConcat": 0,
    "QGemm": 7,
}
_TENSOR_SUFFIX = re.compile(r"(_quantized|_dequantized|_QuantizeInput|_output_integer)(_\d+)?$")


def is_quantized(model: ir.Model) -> bool:
    markers = {*_INPUT_SCALES, *_OUTPUT_SCALE, "DynamicQuantizeLinear", "MatMulNBits"}
    return any(node.op_type in markers for node in model.graph.all_nodes())


def original_node_name(name: str, candidates: Container[str]) -> str:
    """`name`, or the one among `candidates` that a quantizer made it from."""
    stem = re.sub(r"(_quant|_Q\d)(_\d+)?$", "", name)
    return stem if name not in candidates and stem in candidates else name


def original_tensor_name(name: str) -> str:
    return _TENSOR_SUFFIX.sub("", name)


def real_output(editor: GraphEditor, value: ir.Value) -> str:
    """The name of a float tensor with `value`'s content, queueing a node for it if necessary."""
    readers = value.consumers()
    if readers and all(is_op(reader, "QuantizeLinear") for reader in readers):
        value = readers[0].outputs[0]
    producer = value.producer()
    if producer is not None and is_op(producer, "MatMulInteger", "ConvInteger"):
        return name_of(_after_rescaling(value))
    while producer is not None and is_listed(producer) and operator_of(producer).role is Role.MOVER:
        source = producer.inputs[0]
        producer = (
            source.producer() if source is not None and operator_of(producer).outputs != 0 else None
        )
    index = _OUTPUT_SCALE.get(producer.op_type) if producer is not None else None
    if producer is None or index is None or input_at(producer, index) is None:
        return name_of(value)
    return _dequantize(editor, value, producer, index, 1)


def _after_rescaling(value: ir.Value) -> ir.Value:
    while "_output_" in name_of(value) and len(readers := value.consumers()) == 1:
        value = readers[0].outputs[0]
    return value


def real_weights(editor: GraphEditor, node: ir.Node) -> dict[str, str]:
    """For each constant that `node` reads: its original name, and a float tensor that holds it."""
    found = {}
    scales = _INPUT_SCALES.get(node.op_type, {})
    for index, value in enumerate(node.inputs):
        producer = value.producer() if value is not None else None
        if value is None:
            continue
        if producer is not None and is_op(producer, "DequantizeLinear"):
            stored = producer.inputs[0]
            if stored is not None and is_op(inner := stored.producer(), "QuantizeLinear") and inner:
                stored = inner.inputs[0]
            if array_of(stored) is not None:
                found[original_tensor_name(name_of(stored))] = name_of(value)
        elif array_of(value) is not None and (real := _real_constant(editor, node, index, scales)):
            found[original_tensor_name(name_of(value))] = real
    return found


def _real_constant(editor: GraphEditor, node: ir.Node, index: int, scales: dict[int, int]) -> str:
    value = node.inputs[index]
    assert value is not None
    if index in scales:
        by_rows = node.op_type == "QLinearConv" or bool(node.attributes.get_int("transB"))
        return _dequantize(editor, value, node, scales[index], 0 if by_rows else -1)
    editor.beside(node)
    if (node.op_type, index) in (("QLinearConv", 8), ("QGemm", 6)):
        scale = editor.add("Mul", [name_of(node.inputs[1]), name_of(node.inputs[4])], "bias_scale")
        return editor.add("DequantizeLinear", [name_of(value), scale], "bias", axis=0)
    if is_op(node, "MatMulInteger", "ConvInteger"):
        stem = name_of(value).rpartition("_quantized")
        scale = f"{stem[0]}_scale{stem[2]}"
        if index != 1 or scale not in editor.values:
            return ""
        inputs = [name_of(value), scale, name_of(input_at(node, 3))]
        axis = 0 if node.op_type == "ConvInteger" else -1
        return editor.add("DequantizeLinear", inputs, "weight", axis=axis)
    return "" if node.op_type in _OUTPUT_SCALE else name_of(value)


def _dequantize(editor: GraphEditor, value: ir.Value, node: ir.Node, scale: int, axis: int) -> str:
    inputs = [name_of(value), name_of(node.inputs[scale]), name_of(input_at(node, scale + 1))]
    per_channel = (scales := array_of(node.inputs[scale])) is not None and scales.size > 1
    editor.beside(node)
    attributes = {"axis": axis} if per_channel else {}
    return editor.add("DequantizeLinear", inputs, f"{name_of(value)}_real", **attributes)
