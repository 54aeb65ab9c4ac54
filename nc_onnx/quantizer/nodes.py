"""Which of a node's tensors to quantize."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from nc_onnx.config import WeightFormat
from nc_onnx.graph.values import array_of, clamp_bounds, input_at, is_op, name_of
from nc_onnx.ops.layers import Layer, layer_at, layers_of
from nc_onnx.ops.table import Role, activation_indices, data_outputs, operator_of
from nc_onnx.quantizer.biases import make_room_for_bias, narrow_bias, quantize_bias_of
from nc_onnx.quantizer.experts import write_experts
from nc_onnx.quantizer.gates import insert_gate
from nc_onnx.quantizer.plan import Mode, NodePlan
from nc_onnx.quantizer.tensors import Tensors
from nc_onnx.quantizer.weight_only import write_weight_only

# The opsets from which these operators take integers.
_INTEGER_SINCE = {"MaxPool": 12, "Pad": 11, "Resize": 11}


def insert_pairs(tensors: Tensors, node: ir.Node, plan: NodePlan) -> bool:
    """Queue one node's pairs. Returns whether the node is now a quantized one."""
    operator = operator_of(node)
    layers = layers_of(node)
    if plan.mode is Mode.WEIGHT_ONLY:
        return _store_weights(tensors, layers, plan)
    if node.op_type == "Gather" and plan.weight and (table := layer_at(node, 0)):
        # Only the rows of an embedding table can have scales of their own.
        is_table = bool(layers) and not layers[0].loose
        weight = plan.weight if is_table else replace(plan.weight, per_channel=False)
        plan = replace(plan, weight=weight, storage=WeightFormat.DequantizeLinear)
        return _store_weights(tensors, [table], plan)
    if operator.role is Role.WEIGHTED:
        return _insert_weighted(tensors, node, plan, layers)
    if plan.mode is Mode.DYNAMIC or not activation_indices(node):
        return False
    if operator.role is Role.CLAMP:
        return _insert_clamp(tensors, node, plan)
    if insert_gate(tensors, node, plan):
        return True
    if operator.role is Role.MOVER and not _can_move_integers(tensors, node):
        return False
    indices = [index for index in activation_indices(node) if index not in plan.float_inputs]
    tensors.quantize_inputs(node, indices, as_weights=False)
    if plan.quantize_output:
        tensors.quantize_outputs(node, shared=operator.role is Role.MOVER)
    return True


def _store_weights(tensors: Tensors, layers: list[Layer], plan: NodePlan) -> bool:
    if layers and layers[0].node.op_type == "MoE" and plan.storage is WeightFormat.MatMulNBits:
        write_experts(tensors.storage, layers, plan)
        return True
    for layer in layers:
        write_weight_only(tensors.storage, layer, plan)
    return bool(layers)


def _insert_weighted(tensors: Tensors, node: ir.Node, plan: NodePlan, layers: list[Layer]) -> bool:
    operator = operator_of(node)
    if is_op(node, "LSTM", "GRU", "RNN"):
        return _has_recurrent_kernel(node, plan) or _store_weights(tensors, layers, plan)
    if plan.mode is Mode.DYNAMIC and not operator.dynamic_form:
        return False
    if node.op_type == "EmbedLayerNormalization":
        tensors.quantize_inputs(node, range(2, 7))
        return True
    # Kernels take the left operand in the activations' type, and with one scale.
    layer = next((layer for layer in layers if layer.index == 1), None)
    operands = [0] if layer or 1 in plan.float_inputs else [0, 1]
    tensors.quantize_inputs(node, operands, as_weights=False)
    if layer is not None:
        _insert_weight(tensors, layer, plan)
    elif tensors.operand(node, 1) and plan.mode is Mode.STATIC and node.op_type == "Conv":
        quantize_bias_of(tensors, node)
    if plan.mode is Mode.STATIC and plan.quantize_output:
        # The Add after a MatMul is its bias, unless that Add has a plan of its own.
        last = layer.output.producer() if layer and _owns_bias(tensors, layer) else node
        tensors.quantize_outputs(last or node)
    return True


def _insert_weight(tensors: Tensors, layer: Layer, plan: NodePlan) -> None:
    assert plan.weight is not None
    node = layer.node
    grid = plan.weight.grid
    slot = layer.bias_slot
    input_type = plan.activation.grid.dtype
    if plan.mode is Mode.STATIC:
        input_type = tensors.scale_for(node, layer.input).grid.dtype
    integer_bias = (
        plan.mode is Mode.STATIC
        and plan.quantize_bias
        and not plan.narrow_bias
        and slot is not None
        and (slot[0] is node or (_owns_bias(tensors, layer) and not plan.operator_form))
        and node.op_type != "ConvTranspose"
        and grid.dtype.bits <= 8
        and (input_type.bits <= 8 or not tensors.plan.target.onnxruntime_cpu)
    )
    if integer_bias:
        make_room_for_bias(tensors, layer, plan.weight)
    if plan.weight.per_channel and layer.axes:
        tensors.quantize_channels(node, 1, plan.weight, layer.axes[0])
    else:
        tensors.quantize_inputs(node, [1])
    if integer_bias:
        quantize_bias_of(tensors, node)
    elif plan.narrow_bias and slot and (slot[0] is node or _owns_bias(tensors, layer)):
        narrow_bias(tensors, *slot, grid, plan.pair_on_weight)


def _owns_bias(tensors: Tensors, layer: Layer) -> bool:
    slot = layer.bias_slot
    if slot is None or slot[0] is layer.node:
        return False
    has_scale = name_of(layer.node.outputs[0]) in tensors.plan.activations
    return not has_scale and tensors.node_plan(slot[0]) is None


def _insert_clamp(tensors: Tensors, node: ir.Node, plan: NodePlan) -> bool:
    source = name_of(node.inputs[0])
    output = name_of(node.outputs[0])
    scale = tensors.produced.get(source)
    bounds = clamp_bounds(node)
    if plan.foldable and scale is not None and bounds and scale.saturates_within(*bounds):
        value = tensors.quantized[source]
        tensors.editor.write("DequantizeLinear", value.inputs, [output])
        tensors.quantized[output] = replace(value, name=output)
        tensors.produced[output] = scale
    elif not plan.optional and plan.quantize_output:
        tensors.quantize_outputs(node)
    return False


def _can_move_integers(tensors: Tensors, node: ir.Node) -> bool:
    source = node.inputs[0]
    opset = tensors.editor.model.opset_imports[""]
    if opset < _INTEGER_SINCE.get(node.op_type, 0) or source is None:
        return False
    if tensors.operand(node, 0) is not None:
        return True
    if layer_at(node, 0) is not None:
        return bool(data_outputs(node)) and array_of(source) is not None and node.op_type != "Pad"
    if source.name not in tensors.produced and source.name not in tensors.plan.activations:
        return False
    if node.op_type == "Pad" and (fill := input_at(node, 2)) is not None:
        scale = tensors.scale_of(source)
        constant = array_of(fill)
        if constant is None:
            return False
        stored = (scale.level(constant.item()) - scale.zero_point) * scale.scale
        return bool(np.abs(stored - constant.item()) <= scale.scale)
    return True


def _has_recurrent_kernel(node: ir.Node, plan: NodePlan) -> bool:
    operator = operator_of(node)
    weight = plan.weight
    if plan.mode is not Mode.DYNAMIC or weight is None or len(layers_of(node)) < 2:
        return False
    # DynamicQuantizeLSTM takes one zero point per weight, which for int8 must be 0.
    fits = weight.grid.symmetric or not (weight.per_channel or weight.grid.dtype.signed)
    return fits and bool(operator.dynamic_form) and operator.convertible(node)
