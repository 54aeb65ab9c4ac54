"""Float edits that a plan calls for before any Q/DQ pair goes in."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from nc_onnx.graph.editor import GraphEditor
from nc_onnx.graph.edits import Rewriter
from nc_onnx.graph.fused import split_fused_conv
from nc_onnx.graph.normalize import infer_shapes, lift_constants
from nc_onnx.graph.values import array_of, clamp_bounds, input_at, name_of, sole_consumer
from nc_onnx.numerics.grid import Array
from nc_onnx.ops.layers import Layer, layers_of
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan


def expose_constants_and_types(model: ir.Model) -> None:
    """The least normalisation that tells weights, activations and integer tensors apart."""
    if model.ir_version < 4:  # where every initializer had to be a graph input too
        RemoveInitializersFromInputsPass()(model)
        model.ir_version = 4
    lift_constants(Rewriter(model))
    infer_shapes(model)


def prepare(editor: GraphEditor, plan: Plan) -> None:
    fused = []
    for name, node in list(editor.nodes.items()):
        if name not in plan.nodes or plan.nodes[name].mode not in (Mode.STATIC, Mode.DYNAMIC):
            continue
        if node.op_type == "FusedConv":
            split_fused_conv(editor, node)
            fused.append(node)
        elif node.op_type == "Gemm" and (bias := array_of(input_at(node, 2))) is not None:
            # QGemm has no beta, and takes its bias as a vector.
            beta = node.attributes.get_float("beta", 1.0)
            if beta != 1 or (bias.ndim == 2 and len(bias) == 1):
                folded = (bias[0] if bias.ndim == 2 and len(bias) == 1 else bias) * np.float32(beta)
                editor.rewire(node, 2, editor.constant(f"{name_of(node.inputs[2])}_folded", folded))
                node.attributes.pop("beta", None)
    editor.commit()
    for node in fused:
        _plan_split_conv(node, plan)
    for name, shift in plan.bias_shifts.items():
        if name in editor.nodes:
            add_to_bias(editor, layers_of(editor.nodes[name])[0], shift)
    editor.commit()


def _plan_split_conv(conv: ir.Node, plan: Plan) -> None:
    """The fused node's scale describes the activation's output, which suits a clamp's input."""
    after = sole_consumer(conv.outputs[0])
    name = name_of(conv)
    assert after is not None
    scale = plan.activations.get(name_of(after.outputs[0]))
    if scale is not None and (clamp_bounds(after) or after.op_type == "Identity"):
        plan.activations[name_of(conv.outputs[0])] = scale
        if after.op_type != "Identity":
            plan.nodes[name_of(after)] = NodePlan(plan.nodes[name].mode, optional=True)
    else:
        plan.nodes[name] = replace(plan.nodes[name], quantize_output=False)


def add_to_bias(editor: GraphEditor, layer: Layer, shift: Array) -> None:
    """Queue the addition of `shift` to a Conv, Gemm or MatMul's output channels."""
    node = layer.node
    slot = layer.bias_slot
    bias = layer.bias
    if slot is not None and slot[0].attributes.get_float("beta", 1.0) == 1 and bias is not None:
        name = name_of(input_at(*slot))
        editor.rewire(*slot, editor.constant(f"{name}_shifted", (bias + shift).astype(np.float32)))
        return
    constant = f"{layer.name}_bias"
    if node.op_type != "MatMul" and input_at(node, 2) is None:
        node.attributes.pop("beta", None)
        editor.rewire(node, 2, editor.constant(constant, shift.astype(np.float32)))
        return
    output = name_of(node.outputs[0])
    spatial = [1] * (len(layer.shape) - 2)
    constant = editor.constant(constant, shift.astype(np.float32).reshape(-1, *spatial))
    editor.beside(node)
    editor.write("Add", [editor.divert(output, "_unbiased"), constant], [output])
