"""Replace exact GELU by its tanh form, which onnxruntime runs as one faster kernel.

The two differ by at most 0.0005, far less than one step of an 8-bit activation.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nc_onnx.plugin import (
    Context,
    GraphEditor,
    Match,
    Mode,
    RewriteRule,
    array_of,
    constants,
    is_op,
    layers_of,
    name_of,
    sole_consumer,
)


@dataclass(frozen=True, kw_only=True)
class Gelu(Match):
    """The nodes that compute `result`, the exact GELU of `source`."""

    source: ir.Value
    result: ir.Value


class GeluTanhForm(RewriteRule[Gelu]):
    """Write the tanh form: as one operator if the opset has it, and otherwise in parts."""

    name = "gelu_tanh_form"

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[Gelu]:
        return exact_gelus(nodes)

    def check(self, context: Context, match: Gelu) -> str | None:
        if match.result.is_graph_output():
            return "onnxruntime does not fuse a tanh form that writes a graph's output"
        if not _has_gelu_operator(context.model) and _follows_static_conv(context, match.source):
            return "onnxruntime does not fuse a tanh form that reads a DequantizeLinear"
        return None

    def replace(self, context: Context, editor: GraphEditor, match: Gelu) -> None:
        source = name_of(match.source)
        result = name_of(match.result)
        if _has_gelu_operator(context.model):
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

    def update_statistics(self, context: Context, matches: Sequence[Gelu]) -> None:
        # Every later tensor changes a little.
        names = [match.replaced[-1].name for match in matches]
        context.calibrator.changed(f"tanh form of {names}")


def join_gelus(context: Context) -> None:
    """Write each exact GELU that is spelled out with Erf as one operator, if the opset has it."""
    if not _has_gelu_operator(context.model):
        return
    with context.editing() as editor:
        for gelu in exact_gelus(node for node in editor.nodes.values() if is_op(node, "Erf")):
            editor.in_place_of(*gelu.replaced)
            editor.write("Gelu", [name_of(gelu.source)], [name_of(gelu.result)])


def _has_gelu_operator(model: ir.Model) -> bool:
    return model.opset_imports[""] >= constants.GELU_OPSET


def _follows_static_conv(context: Context, value: ir.Value) -> bool:
    producer = value.producer()
    layers = layers_of(producer) if producer is not None and is_op(producer, "Conv") else []
    return any(context.form(layer).mode is Mode.STATIC for layer in layers)


def exact_gelus(nodes: Iterable[ir.Node]) -> Iterator[Gelu]:
    """The exact GELUs whose Erf or Gelu node is among `nodes`."""
    for node in nodes:
        if is_op(node, "Erf") and (found := _around_erf(node)):
            yield found
        elif node.op_type == "Gelu" and node.domain in ("", "com.microsoft"):
            source = node.inputs[0]
            is_exact = node.attributes.get_string("approximate", "none") == "none"
            if is_exact and source is not None and source.dtype == ir.DataType.FLOAT:
                yield _match(source, [node])


def _operand_beside(node: ir.Node | None, op_type: str, number: float) -> ir.Value | None:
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
    """Match x * 0.5 * (1 + erf(x / sqrt(2))), with its two products in any order."""
    argument = erf.inputs[0]
    gate = sole_consumer(erf.outputs[0])
    scaling = argument.producer() if argument is not None else None
    source = _operand_beside(scaling, "Div", 2**0.5) or _operand_beside(scaling, "Mul", 2**-0.5)
    if scaling is None or source is None or gate is None or not _operand_beside(gate, "Add", 1):
        return None
    first = sole_consumer(gate.outputs[0])
    if first is None or not is_op(first, "Mul"):
        return None
    head = [scaling, erf, gate]
    second = sole_consumer(first.outputs[0])
    for half in first.predecessors():
        if _operand_beside(half, "Mul", 0.5) is source:
            return _match(source, [*head, half, first])
    if second is None or not is_op(second, "Mul"):
        return None
    for by_source, by_half in ((first, second), (second, first)):
        if source in by_source.inputs and _operand_beside(by_half, "Mul", 0.5):
            return _match(source, [*head, first, second])
    return None


def _match(source: ir.Value, nodes: list[ir.Node]) -> Gelu:
    """The match of `nodes`, the last of which writes the result."""
    # A part that other nodes read too, such as x / sqrt(2), has to stay.
    kept = [node for node in nodes[:-1] if sole_consumer(node.outputs[0]) is None]
    replaced = [node for node in nodes if node not in kept]
    return Gelu(replaced=replaced, kept=kept, source=source, result=nodes[-1].outputs[0])
