"""Write a node's replacement as a chain of nodes, the last of which takes over its output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.editor import GraphEditor
from nc_onnx.graph.values import input_at, name_of


class KernelSteps:
    """Starts with the kernel that stands for `node`; each further step reads the one before."""

    def __init__(
        self,
        editor: GraphEditor,
        node: ir.Node,
        op_type: str,
        inputs: Sequence[str],
        **options: Any,
    ) -> None:
        self._editor = editor
        self._node = node
        self._output = name_of(node.outputs[0])
        self.result = editor.unique(f"{self._output}_output_integer")
        editor.write(op_type, inputs, [self.result], stands_for=node, **options)

    def then(self, op_type: str, *operands: str, **attributes: Any) -> None:
        name = f"{self._output}_output_{op_type}"
        self.result = self._editor.add(op_type, [self.result, *operands], name, **attributes)

    def apply_gemm_terms(self, bias: str | None = None) -> None:
        """Multiply by a Gemm's alpha and add its beta times C. Does nothing for a MatMul."""
        editor = self._editor
        attributes = self._node.attributes
        bias = name_of(input_at(self._node, 2)) if bias is None else bias
        if bias and (beta := attributes.get_float("beta", 1.0)) != 1:
            factor = editor.constant(f"{self._output}_beta", np.float32(beta))
            bias = editor.add("Mul", [bias, factor], f"{bias}_scaled")
        if (alpha := attributes.get_float("alpha", 1.0)) != 1:
            self.then("Mul", editor.constant(f"{self._output}_alpha", np.float32(alpha)))
        if bias:
            self.then("Add", bias)

    def finish(self) -> None:
        last = next(node for node in reversed(self._editor.queue) if node.output[0] == self.result)
        last.output[0] = self._output


def left_operand(editor: GraphEditor, node: ir.Node, tensor: str) -> str:
    """`tensor`, transposed if `node` is a Gemm with transA."""
    if node.attributes.get_int("transA", 0):
        return editor.add("Transpose", [tensor], f"{tensor}_transposed", perm=[1, 0])
    return tensor
