"""The part of Quantizer that quantizes single activations and weights."""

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


class TensorQuantizer:
    """Its methods queue nodes in `new_nodes`. Each of Quantizer's steps puts them in the graph."""

    model: ONNXModel
    opset_version: int
    reduce_range: bool | None = None
    _plan: Plan

    def _attach(self) -> None:
        self._graph_editor = GraphEditor(self.model.ir_model)
        self._storage = Storage(self._graph_editor, self._plan)
        self._original_nodes = set(self._graph_editor.nodes)
        self._writers = {
            name_of(value): name
            for name, node in self._graph_editor.nodes.items()
            for value in node.outputs[:1]
        }
        #: By float tensor name, the tensors that stand for it.
        self.quantized_value_map: dict[str, QuantizedValue] = {}
        self._produced: dict[str, TensorScale] = {}
        # What each input, by original node name and index, has been made to read.
        self._connected: dict[tuple[str, int], QuantizedValue] = {}
        self._paired: set[str] = set()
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

    @new_nodes.setter
    def new_nodes(self, nodes: Iterable[onnx.NodeProto]) -> None:
        self._graph_editor.queue[:] = nodes

    def _name(self, node: NodeLike) -> str:
        """A NodeProto without a name is known by its output."""
        if node.name or isinstance(node, ir.Node) or not node.output:
            return node.name or ""
        return self._writers.get(node.output[0], "")

    def _node_plan(self, node: NodeLike) -> NodePlan | None:
        name = self._graph_editor.origin(self._name(node))
        if name not in self._original_nodes and name not in self._plan.nodes:
            name = name.removesuffix("_quant")
        return self._plan.nodes.get(name)

    def _enter(self, node: NodeLike) -> ir.Node:
        """The graph's own node for `node`, with the editor placed beside it."""
        editor, name = self._editor, self._name(node)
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
        self._connected[self._editor.origin(name_of(node)), index] = value
        self._editor.rewire(node, index, self._storage.dequantize(value))

    def _operand(self, node: ir.Node, index: int) -> QuantizedValue | None:
        """What an input is read from, if it has been quantized."""
        return self._connected.get((self._editor.origin(name_of(node)), index))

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
            if self._operand(node, index) is not None:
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
        origin = self._editor.origin(name_of(node))
        if origin in self._paired or (plan is not None and plan.mode is Mode.DYNAMIC):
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
        self._paired.add(origin)

    def _input_scale(self, node: ir.Node, use_weight_type: bool) -> TensorScale:
        source = node.inputs[0]
        assert source is not None
        if (known := self._operand(node, 0)) is not None:
            scale, zero_point = self._array(known.scale_name), self._array(known.zp_name)
            grid = Grid(QuantType(zero_point.dtype.name))
            return TensorScale(grid, scale.item(), int(zero_point.item()))
        if (constant := array_of(source)) is None:
            return self._scale_of(source)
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
        unplanned = replace(asked, reduced=bool(self.reduce_range))
        base = plan.weight if plan and plan.weight else WeightSpec(unplanned)
        grid = replace(base.grid, dtype=asked.dtype, symmetric=asked.symmetric)
        return replace(base, grid=grid, per_channel=True)

    def quantize_weights_per_channel(
        self, node: NodeLike, indices: Iterable[int], weight_qType: Any, scheme: str, axis: int
    ) -> None:
        """Queue a DQ with a scale per channel. Below opset 13, QDQ has only one per tensor."""
        node = self._enter(node)
        plan, spec = self._configured(node), self._channel_spec(node, weight_qType, scheme)
        if self.opset_version < 13 and not plan.operator_form:
            spec = replace(spec, per_channel=False)
        for index in indices:
            if self._operand(node, index) is not None:
                continue
            if (layer := layer_at(node, index)) is None:
                raise ModelError(f"Input {index} of {node.name!r} is not a float32 initializer.")
            weight = self._weight(_along(layer, axis), spec, plan.pair_on_weight)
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
        stored = self._storage.weight(_along(layer, channel_axis), spec)
        self.quantized_value_map[weight_name] = stored
        return stored.q_name, stored.zp_name, stored.scale_name

    def is_valid_quantize_weight(self, weight_name: str) -> bool:
        """Whether the tensor is a float32 initializer, or has been quantized already."""
        array = array_of(self._editor.values.get(weight_name))
        if array is not None:
            return bool(array.dtype == np.float32)
        return weight_name in self.quantized_value_map

    def dequantize_tensor(self, node: NodeLike, value_name: str) -> None:
        """Queue a DQ beside `node` that writes `value_name` from its quantized form."""
        editor = self._editor
        editor.beside(editor.nodes.get(self._name(node)))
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


def _along(layer: Layer, axis: int) -> Layer:
    if not -len(layer.shape) <= axis < len(layer.shape):
        raise ConfigError(f"{layer.source.name!r} has shape {layer.shape}, so no axis {axis}.")
    return replace(layer, axis=axis)
