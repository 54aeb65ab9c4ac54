"""The half of Quantizer that quantizes single tensors: activations, weights and biases."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from nc_onnx.calibration.q_config import grid_of
from nc_onnx.config import QuantType
from nc_onnx.errors import ConfigError, ModelError, suggest
from nc_onnx.graph.editor import GraphEditor
from nc_onnx.graph.model import ONNXModel
from nc_onnx.graph.values import array_of, input_at, name_of
from nc_onnx.numerics.grid import Array, Grid, TensorScale
from nc_onnx.numerics.weights import QuantizedWeight, WeightSpec
from nc_onnx.ops.layers import Layer, layer_at
from nc_onnx.ops.table import data_outputs
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan
from nc_onnx.quantizer.storage import QuantizedValue, Storage

NodeLike = onnx.NodeProto | ir.Node

# Half of int32's range, leaving the rest for the products that are summed onto the bias.
_BIAS_LIMIT = 2**30


class TensorQuantizer:
    """Its methods queue nodes in `new_nodes`. Each of Quantizer's steps puts them in the graph."""

    model: ONNXModel
    opset_version: int
    _plan: Plan

    def _attach(self) -> None:
        self._graph_editor = GraphEditor(self.model.ir_model)
        self._storage = Storage(self._graph_editor, self._plan)
        self._original_nodes = set(self._graph_editor.nodes)
        #: By float tensor name, the tensors that stand for it.
        self.quantized_value_map: dict[str, QuantizedValue] = {}
        self._produced: dict[str, TensorScale] = {}
        self._widened: dict[str, QuantizedWeight] = {}

    @property
    def _editor(self) -> GraphEditor:
        # Reading `model.model` between steps lets the caller edit the proto, which is then re-read.
        if self._graph_editor.model is not self.model.ir_model:
            self._graph_editor.attach(self.model.ir_model)
        return self._graph_editor

    @property
    def new_nodes(self) -> list[onnx.NodeProto]:
        """The nodes that are queued for insertion."""
        return self._graph_editor.queue

    def _node_plan(self, node: NodeLike) -> NodePlan | None:
        name = self._graph_editor.origin(node.name or "")
        if name not in self._original_nodes and name not in self._plan.nodes:
            name = name.removesuffix("_quant")
        return self._plan.nodes.get(name)

    def _enter(self, node: NodeLike) -> ir.Node:
        """The graph's own node for `node`, with the editor placed beside it."""
        editor, name = self._editor, node.name or ""
        found = editor.nodes.get(name) or editor.nodes.get(f"{name}_quant")
        if found is None:
            raise ModelError(f"The model has no node {name!r}. {suggest(name, editor.nodes)}")
        editor.beside(found)
        return found

    def _configured(self, node: ir.Node) -> NodePlan:
        plan = self._node_plan(node)
        if plan is None or plan.mode not in (Mode.STATIC, Mode.DYNAMIC):
            raise ConfigError(f"q_config has no weight or activation entry for {node.name!r}.")
        return plan

    def _scale_of(self, value: ir.Value) -> TensorScale:
        name = name_of(value)
        scale = self._produced.get(name) or self._plan.activations.get(name)
        if scale is None:
            raise ConfigError(
                f"quantization_params has no [zero_point, scale] for the tensor {name!r}. Add its "
                "node's type to dump_op_types, or set the node to 'fp32' if its range is infinite."
            )
        return scale

    def _pair(self, name: str, source: str, scale: TensorScale) -> QuantizedValue:
        parameters = self._storage.activation(name, scale)
        levels = self._editor.add("QuantizeLinear", [source, *parameters], f"{name}_quantized")
        return QuantizedValue(name, levels, *parameters)

    def _dynamic_pair(self, name: str, grid: Grid) -> QuantizedValue:
        editor = self._editor
        if grid.dtype is QuantType.QUInt8 and not grid.symmetric:
            outputs = [
                editor.unique(f"{name}_{end}") for end in ("quantized", "scale", "zero_point")
            ]
            editor.write("DynamicQuantizeLinear", [name], outputs)
            return QuantizedValue(name, outputs[0], outputs[1], outputs[2])
        if grid.dtype is not QuantType.QInt8 or not grid.symmetric:
            raise ConfigError("Dynamic activations must be uint8 and asym, or int8 and sym.")
        peak = editor.add("Abs", [name], f"{name}_magnitude")
        peak = editor.add("ReduceMax", [peak], f"{name}_peak", keepdims=0)
        peak = editor.add("Max", [peak, editor.constant("least_peak", np.float32(1e-30))], peak)
        scale = editor.add(
            "Div", [peak, editor.constant("levels", np.float32(127))], f"{name}_scale"
        )
        zero_point = editor.constant(f"{name}_zero_point", np.int8(0))
        levels = editor.add("QuantizeLinear", [name, scale, zero_point], f"{name}_quantized")
        return QuantizedValue(name, levels, scale, zero_point)

    def _connect(self, node: ir.Node, index: int, value: QuantizedValue) -> None:
        name = name_of(node.inputs[index])
        if name not in self._produced:
            self.quantized_value_map[name] = value
        self._editor.rewire(node, index, self._storage.dequantize(value))

    def _weight(self, layer: Layer, spec: WeightSpec, pair: bool) -> QuantizedValue:
        widened = self._widened.get(layer.name) if layer.index == 1 else None
        if widened is not None and widened.spec == spec:
            return self._storage.private_weight(layer, widened, pair, shareable=False)
        return self._storage.weight(layer, spec, pair)

    def quantize_inputs(
        self,
        node: NodeLike,
        indices: Iterable[int] | None = None,
        initializer_use_weight_qType: bool = True,
        direct_int8: bool = False,
    ) -> None:
        """Queue a Q/DQ pair for each float input, with one scale per tensor.

        Constants get the weight's type, or else the activation's. With `direct_int8`, every
        activation gets the scale of input 0.
        """
        node = self._enter(node)
        plan = self._configured(node)
        for index in range(len(node.inputs)) if indices is None else indices:
            value = input_at(node, index)
            if value is None or value.dtype not in (None, ir.DataType.FLOAT):
                continue
            name = name_of(value)
            if (layer := layer_at(node, index)) is not None:
                use_weight = initializer_use_weight_qType and plan.weight is not None
                grid = plan.weight.grid if use_weight and plan.weight else plan.activation.grid
                quantized = self._weight(layer, WeightSpec(grid, False), plan.pair_on_weight)
            elif array_of(value) is not None:
                continue
            elif plan.mode is Mode.DYNAMIC:
                quantized = self._dynamic_pair(name, plan.activation.grid)
            else:
                reference = node.inputs[0] if direct_int8 else value
                quantized = self._pair(name, name, self._scale_of(reference or value))
            self._connect(node, index, quantized)

    def quantize_outputs(
        self, node: NodeLike, initializer_use_weight_qType: bool = True, direct_int8: bool = False
    ) -> None:
        """Queue a Q/DQ pair for each float output, unless the node is dynamic.

        With `direct_int8` the outputs get the scale of input 0. If that input is a constant not
        yet quantized, `initializer_use_weight_qType` picks its type as in `quantize_inputs`.
        """
        node = self._enter(node)
        plan = self._node_plan(node)
        if plan is not None and plan.mode is Mode.DYNAMIC:
            return
        for value in data_outputs(node):
            name = name_of(value)
            if direct_int8:
                scale = self._input_scale(node, initializer_use_weight_qType)
            else:
                scale = self._scale_of(value)
            quantized = self._pair(name, self._editor.divert(name, "_QuantizeInput"), scale)
            self._editor.write("DequantizeLinear", quantized.inputs, [name])
            self.quantized_value_map[name], self._produced[name] = quantized, scale

    def _input_scale(self, node: ir.Node, use_weight_type: bool) -> TensorScale:
        source = node.inputs[0]
        assert source is not None
        if (constant := array_of(source)) is None:
            return self._scale_of(source)
        if (known := self.quantized_value_map.get(name_of(source))) is not None:
            scale, zero_point = self._array(known.scale_name), self._array(known.zp_name)
            grid = Grid(QuantType(zero_point.dtype.name))
            return TensorScale(grid, float(scale), int(zero_point))
        plan = self._configured(node)
        grid = plan.weight.grid if use_weight_type and plan.weight else plan.activation.grid
        return TensorScale.covering(grid, constant.min(), constant.max())

    def _array(self, name: str) -> Array:
        array = array_of(self._editor.values.get(name))
        if array is None:
            raise ModelError(f"{name!r} is not an initializer of the model.")
        return array

    def _channel_spec(self, node: ir.Node | None, dtype: Any, scheme: str) -> WeightSpec:
        plan = self._node_plan(node) if node is not None else None
        asked = grid_of({"dtype": dtype, "scheme": scheme}, QuantType.QInt8)
        reduced = bool(getattr(self, "reduce_range", False))
        base = plan.weight.grid if plan and plan.weight else replace(asked, reduced=reduced)
        return WeightSpec(replace(base, dtype=asked.dtype, symmetric=asked.symmetric))

    def quantize_weights_per_channel(
        self, node: NodeLike, indices: Iterable[int], weight_qType: Any, scheme: str, axis: int
    ) -> None:
        """Queue a DQ with a scale per channel. Below opset 13, QDQ has only one per tensor."""
        node = self._enter(node)
        plan, spec = self._configured(node), self._channel_spec(node, weight_qType, scheme)
        if self.opset_version < 13 and not plan.operator_form:
            spec = replace(spec, per_channel=False)
        for index in indices:
            if (layer := layer_at(node, index)) is None:
                raise ModelError(f"Input {index} of {node.name!r} is not a float32 initializer.")
            weight = self._weight(replace(layer, axis=axis), spec, plan.pair_on_weight)
            self._connect(node, index, weight)

    def quantize_weight_per_channel(
        self, weight_name: str, weight_qType: Any, scheme: str, channel_axis: int
    ) -> tuple[str, str, str]:
        """Store an initializer as integers. Returns the names of levels, zero point and scale."""
        value = self._editor.values.get(weight_name)
        use = next(iter(value.uses()), None) if value is not None else None
        layer = layer_at(use.node, use.idx) if use is not None else None
        if layer is None:
            raise ModelError(f"{weight_name!r} is not a float32 initializer that a node reads.")
        spec = self._channel_spec(layer.node, weight_qType, scheme)
        stored = self._storage.weight(replace(layer, axis=channel_axis), spec)
        self.quantized_value_map[weight_name] = stored
        return stored.q_name, stored.zp_name, stored.scale_name

    def _make_room_for_bias(self, layer: Layer, spec: WeightSpec) -> None:
        """Widen the weight's scale wherever the bias would otherwise overflow int32."""
        assert layer.bias is not None
        smallest = np.abs(layer.bias) / (self._scale_of(layer.input).scale * _BIAS_LIMIT)
        if self.opset_version < 13 and not self._configured(layer.node).operator_form:
            spec = replace(spec, per_channel=False)
        weight = self._plan.weight(layer, spec)
        widened = weight.with_smallest_scale(layer.matrix(), smallest)
        if widened is not weight:
            self._widened[layer.name] = widened

    def quantize_bias_tensor(self, node: NodeLike) -> None:
        """Queue an int32 bias behind a DQ. The node's input and weight must be quantized first."""
        node = self._enter(node)
        layer = layer_at(node, 1)
        owner, index = (layer.bias_slot if layer else None) or (node, 2)
        if (bias := input_at(owner, index)) is not None:
            operands = name_of(node.inputs[0]), name_of(node.inputs[1])
            self._connect(owner, index, self.quantize_bias(name_of(bias), *operands)[1])

    def quantize_bias(
        self, bias_name: str, input_name: str, weight_name: str, beta: float = 1.0
    ) -> tuple[str, QuantizedValue]:
        """Store a bias as int32, with zero point 0, at input scale x weight scale x beta."""
        editor, bias = self._editor, self._array(bias_name)
        if weight_name not in self.quantized_value_map:
            raise ConfigError(f"Quantize the weight {weight_name!r} before its bias.")
        weight_scale = self._array(self.quantized_value_map[weight_name].scale_name)
        weight_scale = weight_scale * np.float32(beta)
        axis = 0 if weight_scale.ndim else None
        zero_point = editor.constant(
            f"{bias_name}_zero_point", np.zeros_like(weight_scale, np.int32)
        )
        known = self.quantized_value_map.get(input_name)
        if known is not None and known.scale_name not in editor.model.graph.initializers:
            factor = editor.constant(f"{bias_name}_weight_scale", weight_scale)
            scale_name = editor.add("Mul", [known.scale_name, factor], f"{bias_name}_scale")
            levels = self._round_at_run_time(bias_name, scale_name)
        else:
            input_scale = (
                self._array(known.scale_name)
                if known is not None
                else np.float32(self._scale_of(editor.value(input_name)).scale)
            )
            scale = input_scale * weight_scale
            rounded = np.rint(bias.astype(np.float64) / scale)
            if np.abs(rounded).max() >= 2**31:
                raise ModelError(
                    f"The bias {bias_name!r} overflows int32 at this scale. quantize_model() "
                    "avoids that by widening the weight's scale."
                )
            scale_name = editor.constant(f"{bias_name}_scale", scale)
            levels = editor.constant(f"{bias_name}_quantized", rounded.astype(np.int32))
        value = QuantizedValue(bias_name, levels, scale_name, zero_point, axis)
        self.quantized_value_map[bias_name] = value
        return levels, value

    def _round_at_run_time(self, name: str, scale: str) -> str:
        editor = self._editor
        levels = editor.add(
            "Round", [editor.add("Div", [name, scale], f"{name}_steps")], f"{name}_rounded"
        )
        bounds = [editor.constant("bias_limit", np.float32(s * _BIAS_LIMIT)) for s in (-1, 1)]
        levels = editor.add("Clip", [levels, *bounds], f"{name}_clipped")
        return editor.add("Cast", [levels], f"{name}_quantized", to=int(ir.DataType.INT32))

    def get_bias_add_nodes(
        self, node: NodeLike, weight_name: str, last_output: str, quantized_bias_name: str
    ) -> str:
        """Queue a Reshape of a Conv's bias to [1, -1, 1, ...] and its Add. Returns the sum."""
        editor, rank = self._editor, self._array(weight_name).ndim
        output = name_of(node.outputs[0]) if isinstance(node, ir.Node) else node.output[0]
        shape = self._storage.integers(1, -1, *[1] * (rank - 2))
        bias = editor.add("Reshape", [quantized_bias_name, shape], f"{quantized_bias_name}_reshape")
        return editor.add("Add", [last_output, bias], f"{output}_bias_add")

    def is_valid_quantize_weight(self, weight_name: str) -> bool:
        """Whether the tensor is a float32 initializer, or has been quantized already."""
        array = array_of(self._editor.values.get(weight_name))
        if array is not None:
            return bool(array.dtype == np.float32)
        return weight_name in self.quantized_value_map

    def dequantize_tensor(self, node: NodeLike, value_name: str) -> None:
        """Queue a DQ beside `node` that writes `value_name` from its quantized form."""
        editor = self._editor
        editor.beside(editor.nodes.get(node.name or ""))
        value = self.quantized_value_map.get(value_name)
        if value is None:
            parameters = self._storage.activation(
                value_name, self._scale_of(ir.Value(name=value_name))
            )
            value = QuantizedValue(value_name, f"{value_name}_quantized", *parameters)
        editor.write("DequantizeLinear", value.inputs, [value_name], **value.attributes)

    @staticmethod
    def tensor_proto_to_array(initializer: onnx.TensorProto) -> Array:
        if initializer.data_type != onnx.TensorProto.FLOAT:
            found = onnx.TensorProto.DataType.Name(initializer.data_type)
            raise ModelError(
                f"Only float32 weights are supported; {initializer.name!r} is {found}."
            )
        return onnx.numpy_helper.to_array(initializer)
