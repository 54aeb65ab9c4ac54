"""HardSigmoid and HardSwish, written with operators that have integer kernels.

A HardSigmoid is an Add: alpha goes into the scale that its input is read with, and the
QuantizeLinear after it saturates at 0 and 1. A HardSwish multiplies that by its input.
"""

from __future__ import annotations

import onnx_ir as ir

from nc_onnx.graph.gates import hard_gate
from nc_onnx.graph.values import array_of, is_op, name_of
from nc_onnx.numerics.grid import TensorScale
from nc_onnx.ops.targets import Target
from nc_onnx.quantizer.plan import NodePlan
from nc_onnx.quantizer.storage import QuantizedValue, onnx_type
from nc_onnx.quantizer.tensors import Tensors


def has_integer_gate(node: ir.Node, plan: NodePlan, target: Target) -> bool:
    """Accelerators have kernels of their own for these operators, so there they stay."""
    grid = plan.activation.grid
    if hard_gate(node) is None or not (target.onnxruntime_cpu and plan.foldable):
        return False
    return grid.dtype.bits == 8 and TensorScale.covering(grid, 0, 1).saturates_within(0, 1)


def insert_gate(tensors: Tensors, node: ir.Node, plan: NodePlan) -> bool:
    """Queue the integer form of a static node in its place, if it has one."""
    source = node.inputs[0]
    line = hard_gate(node)
    if not plan.quantize_output or not has_integer_gate(node, plan, tensors.plan.target):
        return False
    assert source is not None and line is not None
    if plan.float_inputs or array_of(source) is not None:
        return False
    editor = tensors.editor
    output = name_of(node.outputs[0])
    (alpha, beta) = line
    before = tensors.scale_of(source)
    after = tensors.scale_of(node.outputs[0])
    is_swish = is_op(node, "HardSwish")
    gate = TensorScale.covering(plan.activation.grid, 0, 1) if is_swish else after
    if not gate.saturates_within(0, 1) or before.grid.dtype is not gate.grid.dtype:
        return False

    def pair(name: str, tensor: str, scale: TensorScale) -> QuantizedValue:
        parameters = tensors.storage.activation(name, scale)
        levels = editor.add("QuantizeLinear", [tensor, *parameters], f"{name}_quantized")
        return QuantizedValue(name, levels, *parameters)

    def read(levels: str, stem: str, scale: float, zero_point: int) -> str:
        name = editor.unique(f"{output}_{stem}")
        parameters = tensors.storage.activation(name, TensorScale(gate.grid, scale, zero_point))
        editor.write("DequantizeLinear", [levels, *parameters], [name])
        return name

    def compute(op_type: str, *operands: str) -> str:
        name = editor.unique(f"{output}_QuantizeInput")
        editor.write(op_type, operands, [name], stands_for=node)
        return name

    x = pair(name_of(source), name_of(source), before)
    level = editor.constant(f"{output}_beta_quantized", int(beta > 0), onnx_type(gate.grid))
    result = compute(
        "Add",
        read(x.q_name, "slope", before.scale * alpha, before.zero_point),
        read(level, "beta", abs(beta) or 1.0, int(beta < 0)),
    )
    if is_swish:
        factor = pair(editor.unique(f"{output}_gate"), result, gate)
        result = compute("Mul", *map(tensors.storage.dequantize, (x, factor)))
    y = pair(output, result, after)
    editor.write("DequantizeLinear", y.inputs, [output])
    tensors.quantized[output] = y
    tensors.produced[output] = after
    return True
