"""Write nodes by value, in the main graph or in the body of an If or Loop."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from nc_onnx.plugin import GraphEditor

#: An input of a node: a tensor, the contents of a constant, or None for one that is left out.
Operand = ir.Value | ArrayLike | None


class Writer:
    """Appends nodes to a graph at once. `finish` then puts them in order.

        write = Writer(editor, "doubled")
        twice = write("Mul", value, np.float32(2))

    Args:
        editor: It has the model, and gives out the names.
        stem: What the names of the new nodes and tensors begin with.
        before: A node to put the new ones right before, in its own graph.
    """

    def __init__(self, editor: GraphEditor, stem: str, before: ir.Node | None = None) -> None:
        self._before = before
        self._editor = editor
        self._stem = stem
        self._graph = editor.model.graph
        self._constants: dict[tuple[Any, ...], ir.Value] = {}

    def __call__(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """Append a standard operator with one output, and return that."""
        name = self._editor.unique(f"{self._stem}_{op_type}")
        output = ir.Value(name=self._editor.unique(f"{name}_output"))
        values = [None if x is None else self.tensor(x) for x in inputs]
        node = ir.node(op_type, values, attributes, outputs=[output], name=name)
        if self._before is None:
            self._graph.append(node)
        else:
            self._before.prepend(node)
        return output

    def tensor(self, operand: ir.Value | ArrayLike) -> ir.Value:
        """The operand itself, or a constant with its contents. Whole numbers become int64."""
        if isinstance(operand, ir.Value):
            return operand
        array = np.asarray(operand)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            name = self._editor.constant(f"{self._stem}_constant", array)
            self._constants[key] = self._editor.value(name)
        return self._constants[key]

    def reduce(self, op_type: str, value: ir.Value, axes: list[int], keepdims: int = 0) -> ir.Value:
        """Append a reduction, with its axes where the model's opset expects them."""
        if op_type == "ReduceSum" or self._editor.model.opset_imports[""] >= 18:
            return self(op_type, value, axes, keepdims=keepdims)
        return self(op_type, value, axes=axes, keepdims=keepdims)

    def sizes(self, value: ir.Value, start: int, end: int) -> ir.Value:
        """Append the nodes that give the sizes of some axes of `value`, as a vector."""
        if self._editor.model.opset_imports[""] >= 15:
            return self("Shape", value, start=start, end=end)
        return self("Slice", self("Shape", value), [start], [end])

    def branch(
        self,
        condition: ir.Value,
        then: Callable[[Writer], ir.Value],
        otherwise: Callable[[Writer], ir.Value],
    ) -> ir.Value:
        """Append an If. Each function writes one branch, and returns its float result."""
        bodies = {}
        for attribute, fill in (("then_branch", then), ("else_branch", otherwise)):
            inner = self._in_body([])
            result = fill(inner)
            result.type = ir.TensorType(ir.DataType.FLOAT)
            inner._graph.outputs.append(result)
            bodies[attribute] = inner._graph
        return self("If", condition, **bodies)

    def collect(self, count: ir.Value, step: Callable[[Writer, ir.Value], ir.Value]) -> ir.Value:
        """Append a Loop that gives the sequence of `step(writer, index)` for `count` indices."""
        tensors = ir.SequenceType(ir.TensorType(ir.DataType.FLOAT))
        index = self._input(ir.TensorType(ir.DataType.INT64), ir.Shape([]))
        goes_on = self._input(ir.TensorType(ir.DataType.BOOL), ir.Shape([]))
        earlier = self._input(tensors, None)
        inner = self._in_body([index, goes_on, earlier])
        extended = inner("SequenceInsert", earlier, step(inner, index))
        extended.type = tensors
        inner._graph.outputs.extend([goes_on, extended])
        return self("Loop", count, None, self("SequenceEmpty"), body=inner._graph)

    def finish(self) -> None:
        """Sort the graph, so that each new node stands before its readers."""
        self._graph.sort()

    def _input(self, kind: ir.TypeProtocol, shape: ir.Shape | None) -> ir.Value:
        return ir.Value(name=self._editor.unique(f"{self._stem}_input"), type=kind, shape=shape)

    def _in_body(self, inputs: Sequence[ir.Value]) -> Writer:
        inner = copy.copy(self)
        inner._before = None
        inner._graph = ir.Graph(
            inputs, [], nodes=[], name=self._editor.unique(f"{self._stem}_body")
        )
        return inner


def become_copy(node: ir.Node, source: ir.Value) -> None:
    """Turn a node into an Identity of `source`, which the runtime removes. Its readers stay."""
    node.op_type = "Identity"
    node.attributes.clear()
    node.resize_inputs(1)
    node.replace_input_with(0, source)


def hand_over(old: ir.Value, new: ir.Value, readers: Container[ir.Node]) -> None:
    """Have `readers` read `new` in place of `old`.

    If `old` is an output of the model, the two swap names, and `new` becomes that output.
    """
    for reader, index in list(old.uses()):
        if reader in readers:
            reader.replace_input_with(index, new)
    graph = old.graph
    if graph is not None and old.is_graph_output():
        old.name, new.name = new.name, old.name
        new.type = old.type
        new.shape = old.shape
        new.doc_string = old.doc_string
        for index, output in enumerate(graph.outputs):
            if output is old:
                graph.outputs[index] = new
