"""Run single nodes in float16 or bfloat16."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from nc_onnx.graph.editor import GraphEditor
from nc_onnx.graph.values import array_of, name_of, sole_consumer, subgraphs_of

_FLOAT = ir.DataType.FLOAT


def _data_slots(node: ir.Node, opset: int) -> tuple[list[int], list[int]]:
    """The inputs and outputs that have the type of the first input. Resize's scales do not."""
    inputs = [i for i, value in enumerate(node.inputs) if name_of(value)]
    outputs = [i for i, value in enumerate(node.outputs) if value.name]
    # A source such as RandomNormal, and a body, would go on computing in float32.
    if not inputs or subgraphs_of(node):
        return [], []
    if not node.domain and onnx.defs.has(node.op_type, opset):
        schema = onnx.defs.get_schema(node.op_type, opset)
        kind = schema.inputs[1 if node.op_type == "Where" else 0].type_str
        inputs = [
            i for i in inputs if schema.inputs[min(i, len(schema.inputs) - 1)].type_str == kind
        ]
        outputs = [
            i for i in outputs if schema.outputs[min(i, len(schema.outputs) - 1)].type_str == kind
        ]
        allowed = [c.allowed_type_strs for c in schema.type_constraints if c.type_param_str == kind]
        if not allowed or "tensor(float16)" not in allowed[0]:
            return [], []
    values = [*(node.inputs[i] for i in inputs), *(node.outputs[i] for i in outputs)]
    is_float = all(value is not None and value.dtype in (None, _FLOAT) for value in values)
    return (inputs, outputs) if is_float and outputs else ([], [])


class Caster:
    """Queues the Casts, and remembers which tensors hold half-precision values."""

    def __init__(self, editor: GraphEditor) -> None:
        self.editor = editor
        self.half_tensors: dict[str, int] = {}
        self._constants: dict[tuple[str, ir.DataType], str] = {}

    def cast(self, node: ir.Node, dtype: ir.DataType, keep_io_types: bool) -> None:
        editor = self.editor
        # onnxruntime's CPU provider has next to no bfloat16 kernels, so there the values are
        # rounded to bfloat16 and the node itself computes in float32.
        native = dtype == ir.DataType.FLOAT16
        inputs, outputs = _data_slots(node, editor.model.opset_imports[""])
        for index in inputs:
            half = self._half_input(node, index, dtype, keep_io_types)
            editor.rewire(node, index, half if native else self._cast(half, _FLOAT))
        for value in (node.outputs[index] for index in outputs):
            name = name_of(value)
            stays_half = not keep_io_types and value.is_graph_output() and not value.uses()
            if stays_half:
                value.dtype = dtype
                if not native:
                    editor.write("Cast", [editor.divert(name, "_wide")], [name], to=int(dtype))
                continue
            result = editor.divert(name, "_to_cast")
            half = result if native else self._cast(result, dtype)
            self.half_tensors[half] = int(dtype)
            editor.write("Cast", [half], [name], to=int(_FLOAT))

    def _cast(self, tensor: str, dtype: ir.DataType) -> str:
        return self.editor.add("Cast", [tensor], f"{tensor}_{dtype.short_name()}", to=int(dtype))

    def _half_input(self, node: ir.Node, index: int, dtype: ir.DataType, keep_io: bool) -> str:
        value = node.inputs[index]
        assert value is not None
        name = name_of(value)
        array = array_of(value)
        if array is not None:
            if (name, dtype) not in self._constants:
                limit = np.finfo(np.float16).max if dtype == ir.DataType.FLOAT16 else 3.38e38
                finite = np.where(np.isinf(array), array, np.clip(array, -limit, limit))
                stem = f"{name}_{dtype.short_name()}"
                self._constants[name, dtype] = self.editor.constant(stem, finite, dtype)
            return self._constants[name, dtype]
        if not keep_io and value in self.editor.model.graph.inputs and sole_consumer(value):
            value.dtype = dtype
            return name
        return self._cast(name, dtype)
