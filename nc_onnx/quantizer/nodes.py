"""The part of Quantizer that knows which of a node's tensors to quantize."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from nc_onnx.config import WeightFormat
from nc_onnx.graph.values import array_of, clamp_bounds, input_at, is_op, name_of
from nc_onnx.ops.layers import Layer, layer_at, layers_of
from nc_onnx.ops.table import Role, activation_indices, data_outputs, operator_of
from nc_onnx.quantizer.biases import BiasQuantizer
from nc_onnx.quantizer.plan import Mode, NodePlan
from nc_onnx.quantizer.weight_only import write_weight_only

# The opsets from which these operators take integers.
_INTEGER_SINCE = {"MaxPool": 12, "Pad": 11, "Resize": 11}


class NodeQuantizer(BiasQuantizer):
    """`_insert` queues one node's pairs, and returns whether the node is now a quantized one."""

    def _insert(self, node: ir.Node, plan: NodePlan) -> bool:
        operator, layers = operator_of(node), layers_of(node)
        if plan.mode is Mode.WEIGHT_ONLY:
            return self._store_weights(layers, plan)
        if node.op_type == "Gather" and plan.weight and (table := layer_at(node, 0)):
            # Only the rows of an embedding table can have scales of their own.
            weight = plan.weight if layers else replace(plan.weight, per_channel=False)
            plan = replace(plan, weight=weight, storage=WeightFormat.DequantizeLinear)
            return self._store_weights([table], plan)
        if operator.role is Role.WEIGHTED:
            return self._insert_weighted(node, plan, layers)
        if plan.mode is Mode.DYNAMIC or not activation_indices(node):
            return False
        if operator.role is Role.CLAMP:
            return self._insert_clamp(node, plan)
        if operator.role is Role.MOVER and not self._can_move_integers(node):
            return False
        indices = [index for index in activation_indices(node) if index not in plan.float_inputs]
        self.quantize_inputs(node, indices, initializer_use_weight_qType=False)
        if plan.quantize_output:
            self.quantize_outputs(node, direct_int8=operator.role is Role.MOVER)
        return True

    def _store_weights(self, layers: list[Layer], plan: NodePlan) -> bool:
        for layer in layers:
            write_weight_only(self._storage, layer, plan)
        return bool(layers)

    def _insert_weighted(self, node: ir.Node, plan: NodePlan, layers: list[Layer]) -> bool:
        operator = operator_of(node)
        if is_op(node, "LSTM", "GRU", "RNN"):
            return _has_recurrent_kernel(node, plan) or self._store_weights(layers, plan)
        if plan.mode is Mode.DYNAMIC and not operator.dynamic_form:
            return False
        if node.op_type == "EmbedLayerNormalization":
            self.quantize_inputs(node, range(2, 7))
            return True
        # Kernels take the left operand in the activations' type, and with one scale.
        layer = next((layer for layer in layers if layer.index == 1), None)
        self.quantize_inputs(node, [0] if layer else [0, 1], initializer_use_weight_qType=False)
        if layer is not None:
            self._insert_weight(layer, plan)
        elif self._operand(node, 1) and plan.mode is Mode.STATIC and node.op_type == "Conv":
            self.quantize_bias_tensor(node)
        if plan.mode is Mode.STATIC and plan.quantize_output:
            # The Add after a MatMul is its bias, unless that Add has a plan of its own.
            last = layer.output.producer() if layer and self._owns_bias(layer) else node
            self.quantize_outputs(last or node)
        return True

    def _insert_weight(self, layer: Layer, plan: NodePlan) -> None:
        assert plan.weight is not None
        node, grid = layer.node, plan.weight.grid
        slot = layer.bias_slot
        integer_bias = (
            plan.mode is Mode.STATIC
            and plan.quantize_bias
            and not plan.narrow_bias
            and slot is not None
            and (slot[0] is node or (self._owns_bias(layer) and not plan.operator_form))
            and node.op_type != "ConvTranspose"
            and self._scale_of(layer.input).grid.dtype.bits <= 8 >= grid.dtype.bits
        )
        if integer_bias:
            self._make_room_for_bias(layer, plan.weight)
        if plan.weight.per_channel and layer.axes:
            scheme = "sym" if grid.symmetric else "asym"
            self.quantize_weights_per_channel(node, [1], grid.dtype, scheme, layer.axes[0])
        else:
            self.quantize_inputs(node, [1])
        if integer_bias:
            self.quantize_bias_tensor(node)
        elif plan.narrow_bias and slot and (slot[0] is node or self._owns_bias(layer)):
            self._narrow_bias(*slot, grid, plan.pair_on_weight)

    def _owns_bias(self, layer: Layer) -> bool:
        slot = layer.bias_slot
        if slot is None or slot[0] is layer.node:
            return False
        has_scale = name_of(layer.node.outputs[0]) in self._plan.activations
        return not has_scale and self._node_plan(slot[0]) is None

    def _insert_clamp(self, node: ir.Node, plan: NodePlan) -> bool:
        source, output = name_of(node.inputs[0]), name_of(node.outputs[0])
        scale, bounds = self._produced.get(source), clamp_bounds(node)
        if plan.foldable and scale is not None and bounds and scale.saturates_within(*bounds):
            value = self.quantized_value_map[source]
            self._editor.write("DequantizeLinear", value.inputs, [output])
            self.quantized_value_map[output] = replace(value, name=output)
            self._produced[output] = scale
        elif not plan.optional and plan.quantize_output:
            self.quantize_outputs(node)
        return False

    def _can_move_integers(self, node: ir.Node) -> bool:
        source = node.inputs[0]
        if self.opset_version < _INTEGER_SINCE.get(node.op_type, 0) or source is None:
            return False
        if self._operand(node, 0) is not None:
            return True
        if layer_at(node, 0) is not None:
            return (
                bool(data_outputs(node)) and array_of(source) is not None and node.op_type != "Pad"
            )
        if source.name not in self._produced and source.name not in self._plan.activations:
            return False
        if node.op_type == "Pad" and (fill := input_at(node, 2)) is not None:
            scale, constant = self._scale_of(source), array_of(fill)
            if constant is None:
                return False
            stored = (scale.level(constant.item()) - scale.zero_point) * scale.scale
            return bool(np.abs(stored - constant.item()) <= scale.scale)
        return True


def _has_recurrent_kernel(node: ir.Node, plan: NodePlan) -> bool:
    operator, weight = operator_of(node), plan.weight
    if plan.mode is not Mode.DYNAMIC or weight is None or len(layers_of(node)) < 2:
        return False
    # DynamicQuantizeLSTM takes one zero point per weight, which for int8 must be 0.
    fits = weight.grid.symmetric or not (weight.per_channel or weight.grid.dtype.signed)
    return fits and bool(operator.dynamic_form) and operator.convertible(node)
