"""Replace exact GELU by its tanh form, which onnxruntime runs as one faster kernel.

The two differ by at most 0.0005, far less than one step of an 8-bit activation.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nc_onnx.plugin import (
    GraphEditor,
    array_of,
    is_op,
    name_of,
    sole_consumer,
)

_GELU_OPSET = 20


@dataclass(frozen=True)
class Gelu:
    """The nodes that compute GELU of `source`. The last one writes the result."""

    source: ir.Value
    nodes: list[ir.Node]


def _beside(node: ir.Node | None, op_type: str, number: float) -> ir.Value | None:
    """The other operand, if `node` is this operator with the scalar `number`."""
    if node is None or not is_op(node, op_type):
        return None
    tolerance = 0 if number in (0.5, 1) else 1e-3  # a float16 model's root of two is that far off
    for index in (1,) if op_type == "Div" else (1, 0):
        constant = array_of(node.inputs[index])
        is_scalar = constant is not None and constant.shape == () and constant.dtype == np.float32
        if is_scalar and math.isclose(float(np.asarray(constant)), number, rel_tol=tolerance):
            return node.inputs[1 - index]
    return None


def _around_erf(erf: ir.Node) -> Gelu | None:
    """x * 0.5 * (1 + erf(x / sqrt(2))), with its two products in any order."""
    argument = erf.inputs[0]
    gate = sole_consumer(erf.outputs[0])
    scaling = argument.producer() if argument is not None else None
    source = _beside(scaling, "Div", 2**0.5) or _beside(scaling, "Mul", 2**-0.5)
    if scaling is None or source is None or gate is None or not _beside(gate, "Add", 1):
        return None
    first = sole_consumer(gate.outputs[0])
    if first is None or not is_op(first, "Mul"):
        return None
    head = [scaling, erf, gate]
    second = sole_consumer(first.outputs[0])
    for half in first.predecessors():
        if _beside(half, "Mul", 0.5) is source:
            return Gelu(source, [*head, half, first])
    if second is None or not is_op(second, "Mul"):
        return None
    for by_source, by_half in ((first, second), (second, first)):
        if source in by_source.inputs and _beside(by_half, "Mul", 0.5):
            return Gelu(source, [*head, first, second])
    return None


def exact_gelus(model: ir.Model) -> Iterator[Gelu]:
    for node in model.graph.all_nodes():
        if is_op(node, "Erf") and (found := _around_erf(node)):
            yield found
        elif node.op_type == "Gelu" and node.domain in ("", "com.microsoft"):
            source = node.inputs[0]
            is_exact = node.attributes.get_string("approximate", "none") == "none"
            if is_exact and source is not None and source.dtype == ir.DataType.FLOAT:
                yield Gelu(source, [node])


def join_gelus(model: ir.Model) -> None:
    """Write each GELU in parts as the one operator, if the opset has it."""
    editor = GraphEditor(model)
    for gelu in list(exact_gelus(model)) if model.opset_imports[""] >= _GELU_OPSET else ():
        if len(gelu.nodes) > 1:
            editor.beside(gelu.nodes[-1])
            editor.write("Gelu", [name_of(gelu.source)], [name_of(gelu.nodes[-1].outputs[0])])
    editor.commit()
    editor.prune()


def write_tanh_form(editor: GraphEditor, gelu: Gelu) -> None:
    source = name_of(gelu.source)
    result = name_of(gelu.nodes[-1].outputs[0])
    editor.beside(gelu.nodes[-1])
    if editor.model.opset_imports[""] >= _GELU_OPSET:
        editor.write("Gelu", [source], [result], approximate="tanh")
        return

    def apply(op_type: str, tensor: str, number: float) -> str:
        constant = editor.constant(f"{result}_constant", np.float32(number))
        return editor.add(op_type, [tensor, constant], f"{result}_{op_type}")

    # Standard operators, in the very order that onnxruntime fuses into FastGelu.
    cubic = apply("Mul", apply("Pow", source, 3), 0.044715)
    argument = apply("Mul", editor.add("Add", [source, cubic], cubic), math.sqrt(2 / math.pi))
    gate = apply("Add", editor.add("Tanh", [argument], f"{result}_Tanh"), 1)
    editor.write("Mul", [apply("Mul", source, 0.5), gate], [result])
