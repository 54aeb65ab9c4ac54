"""Remove, merge and split Q/DQ and Cast pairs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import onnx_ir as ir

from nc_onnx.graph.editor import GraphEditor, attributes_of
from nc_onnx.graph.traversal import all_nodes, nodes_of
from nc_onnx.graph.values import array_of, input_at, is_op, name_of
from nc_onnx.ops.integer_ops import PAIR
from nc_onnx.ops.table import Role, activation_indices, operator_of

_PROPAGATING = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")
# onnxruntime first removes these where they do nothing, and so sees through them.
_MAY_VANISH = ("Expand", "Identity", "Cast")
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def _identity(value: ir.Value | None) -> Hashable:
    array = array_of(value)
    if array is None or array.size > 1:
        return value
    return array.dtype.name, array.tobytes()


def parameters_of(node: ir.Node) -> Hashable:
    """Equal for Q or DQ nodes with the same scale, zero point and attributes."""
    return tuple(map(_identity, node.inputs[1:])), tuple(sorted(attributes_of(node).items()))


def _bypass(editor: GraphEditor, node: ir.Node, sources: list[ir.Value]) -> None:
    if not any(output.is_graph_output() for output in node.outputs):
        for output, source in zip(node.outputs, sources, strict=True):
            output.replace_all_uses_with(source)
        editor.remove(node)


def remove_round_trips(editor: GraphEditor, half_tensors: Mapping[str, int]) -> None:
    """Drop each Q that undoes a DQ, and each Cast that undoes a Cast to float32."""
    for node in nodes_of(editor.model, "QuantizeLinear", "Cast"):
        before = node.inputs[0].producer() if node.inputs[0] is not None else None
        if before is None or (source := before.inputs[0] if before.inputs else None) is None:
            continue
        if node.op_type == "QuantizeLinear":
            dequantizes = is_op(before, "DequantizeLinear")
            undoes = dequantizes and parameters_of(before) == parameters_of(node)
        else:
            widened = is_op(before, "Cast") and before.attributes["to"].value == ir.DataType.FLOAT
            undoes = widened and half_tensors.get(name_of(source)) == node.attributes["to"].value
        if undoes:
            _bypass(editor, node, [source])


def merge_siblings(editor: GraphEditor) -> None:
    """Keep one of each set of equal Q or DQ nodes that read the same activation."""
    first: dict[Hashable, ir.Node] = {}
    for node in nodes_of(editor.model, *PAIR, "DynamicQuantizeLinear"):
        if array_of(node.inputs[0]) is None:
            key = node.graph, node.op_type, node.inputs[0], parameters_of(node)
            if (kept := first.setdefault(key, node)) is not node:
                _bypass(editor, node, list(kept.outputs))


def _moved_input(node: ir.Node) -> ir.Value | None:
    """The input whose values the node hands on unchanged, if any."""
    if node.op_type == "Cast" and node.attributes["to"].value != ir.DataType.FLOAT:
        return None
    if node.op_type not in _NEUTRAL:
        return node.inputs[0]
    for index in (1, 0) if node.op_type in ("Add", "Mul") else (1,):
        operand = array_of(node.inputs[index])
        if operand is not None and operand.size == 1 and operand.item() == _NEUTRAL[node.op_type]:
            return node.inputs[1 - index]
    return None


def pair_moved_int8(editor: GraphEditor) -> None:
    """Repeat an int8 pair after each node that only moves its values, which changes none of them.

    onnxruntime adds these pairs if they are missing, and from opset 21 cannot load its own.
    """
    parameters: dict[ir.Value, list[str]] = {}
    for node in nodes_of(editor.model, "DequantizeLinear", *_PROPAGATING, *_MAY_VANISH, *_NEUTRAL):
        source = _moved_input(node)
        result = node.outputs[0]
        if node.op_type == "DequantizeLinear":
            zero_point = array_of(input_at(node, 2))
            is_int8 = zero_point is not None and zero_point.size == 1 and zero_point.dtype == "int8"
            if is_int8 and array_of(source) is None:
                parameters[result] = list(map(name_of, node.inputs[1:]))
        elif source in parameters:
            is_paired = all(is_op(reader, "QuantizeLinear") for reader in result.consumers())
            if result.is_graph_output() or not is_paired:
                name = name_of(result)
                shared = parameters.setdefault(result, parameters[source])
                editor.beside(node)
                moved = editor.divert(name, "_QuantizeInput")
                levels = editor.add("QuantizeLinear", [moved, *shared], f"{name}_quantized")
                editor.write("DequantizeLinear", [levels, *shared], [name])
    editor.commit()


def keep_float_pools(editor: GraphEditor) -> None:
    """Put a copy between a MaxPool of floats and the Q that reads it.

    onnxruntime would move the Q before the pool. Its integer MaxPool is quick only after an integer
    Conv, and over ten times slower than float elsewhere. It removes an Identity, but not a Sum.
    """
    for pool in nodes_of(editor.model, "MaxPool"):
        source = pool.inputs[0]
        result = pool.outputs[0]
        before = source.producer() if source is not None else None
        is_rounded = any(is_op(reader, "QuantizeLinear") for reader in result.consumers())
        if is_rounded and not (before is not None and is_op(before, *PAIR)):
            editor.beside(pool)
            name = name_of(result)
            editor.write("Sum", [editor.divert(name, "_pooled")], [name])
    editor.commit()


def dedicate_pairs(editor: GraphEditor) -> None:
    """Give each consumer of a quantized activation a Q and a DQ of its own."""
    for quantize in nodes_of(editor.model, "QuantizeLinear"):
        readers = [n for n in quantize.outputs[0].consumers() if is_op(n, "DequantizeLinear")]
        uses = [(reader, use) for reader in readers for use in reader.outputs[0].uses()]
        feeds_output = any(reader.outputs[0].is_graph_output() for reader in readers)
        for reader, use in uses[0 if feeds_output else 1 :]:
            editor.beside(use.node)
            inputs = list(map(name_of, quantize.inputs))
            name = name_of(quantize.outputs[0])
            levels = editor.add("QuantizeLinear", inputs, name, **attributes_of(quantize))
            inputs = [levels, *map(name_of, reader.inputs[1:])]
            name = name_of(reader.outputs[0])
            real = editor.add("DequantizeLinear", inputs, name, **attributes_of(reader))
            editor.rewire(use.node, use.idx, real)
    editor.commit()


def drop_carried_pairs(editor: GraphEditor) -> None:
    """Drop each pair that repeats the scale which the operator before it passes on anyway."""
    carried: dict[ir.Value | None, Hashable] = {}
    for node in all_nodes(editor.model):
        if is_op(node, "DequantizeLinear"):
            carried[node.outputs[0]] = parameters_of(node)
        elif is_op(node, "QuantizeLinear") and carried.get(node.inputs[0]) == parameters_of(node):
            for reader in node.successors():
                if is_op(reader, "DequantizeLinear") and (source := node.inputs[0]) is not None:
                    _bypass(editor, reader, [source])
        elif operator_of(node).role is Role.MOVER or is_op(node, "Concat"):
            given = {carried.get(node.inputs[index]) for index in activation_indices(node)}
            if len(given) == 1 and operator_of(node).fuses(node):
                carried.update(dict.fromkeys(node.outputs, given.pop()))
    editor.prune()
