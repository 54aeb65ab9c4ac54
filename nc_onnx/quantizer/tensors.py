"""Quantize single activations and weights, and remember what stands for each."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir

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
from nc_onnx.quantizer.rows import quantize_rows
from nc_onnx.quantizer.storage import QuantizedValue, Storage

NodeLike = onnx.NodeProto | ir.Node


class Tensors:
    """Queues nodes in `editor`. Each of Quantizer's steps puts them in the graph."""

    def __init__(self, model: ONNXModel, plan: Plan) -> None:
        self.plan = plan
        self._model = model
        self._graph_editor = GraphEditor(model.ir_model)
        self.storage = Storage(self._graph_editor, plan)
        self._original_nodes = set(self._graph_editor.nodes)
        self._writers = {
            name_of(value): name
            for name, node in self._graph_editor.nodes.items()
            for value in node.outputs[:1]
        }
        #: By float tensor name, the tensors that stand for it.
        self.quantized: dict[str, QuantizedValue] = {}
        #: The scale of each tensor that a queued DQ writes.
        self.produced: dict[str, TensorScale] = {}
        # What each input, by original node name and index, has been made to read.
        self._connected: dict[tuple[str, int], QuantizedValue] = {}
        self._paired: set[str] = set()
        # The run-time quantizers of several nodes, which the readers of a tensor share.
        self._shared: dict[Hashable, QuantizedValue] = {}
        #: By node name, the weights whose scales were widened to make room for a bias.
        self.widened: dict[str, QuantizedWeight] = {}

    @property
    def editor(self) -> GraphEditor:
        # Reading `model.model` between steps lets the caller edit the proto, which is then re-read.
        if self._graph_editor.model is not self._model.ir_model:
            self._graph_editor.attach(self._model.ir_model)
        return self._graph_editor

    def _name(self, node: NodeLike) -> str:
        """A NodeProto without a name is known by its output."""
        if node.name or isinstance(node, ir.Node) or not node.output:
            return node.name or ""
        return self._writers.get(node.output[0], "")

    def node_plan(self, node: NodeLike) -> NodePlan | None:
        name = self._graph_editor.origin(self._name(node))
        if name not in self._original_nodes and name not in self.plan.nodes:
            name = name.removesuffix("_quant")
        return self.plan.nodes.get(name)

    def enter(self, node: NodeLike) -> ir.Node:
        """The graph's own node for `node`, with the editor placed beside it."""
        editor = self.editor
        name = self._name(node)
        found = editor.nodes.get(name) or editor.nodes.get(f"{name}_quant")
        if found is None:
            raise ModelError(f"The model has no node {name!r}. {suggest(name, editor.nodes)}")
        editor.beside(found)
        return found

    def configured(self, node: ir.Node) -> NodePlan:
        plan = self.node_plan(node)
        if plan is None or plan.mode not in (Mode.STATIC, Mode.DYNAMIC):
            raise ConfigError(f"q_config has no weight or activation entry for {node.name!r}.")
        return plan

    def scale_of(self, value: ir.Value) -> TensorScale:
        name = name_of(value)
        scale = self.produced.get(name) or self.plan.activations.get(name)
        if scale is None:
            raise ConfigError(
                f"quantization_params has no [zero_point, scale] for the tensor {name!r}. Add its "
                "node's type to dump_op_types, or set the node to 'fp32' if its range is infinite."
            )
        return scale

    def scale_for(self, node: ir.Node, value: ir.Value) -> TensorScale:
        """The scale at which `node` reads `value`: converted, if a node there has but one type."""
        scale = self.scale_of(value)
        if (
            self.plan.target.wide_activations
            and name_of(value) not in self.plan.activation_overrides
        ):
            return scale.on(self.configured(node).activation.grid)
        return scale

    def _pair(self, name: str, source: str, scale: TensorScale) -> QuantizedValue:
        parameters = self.storage.activation(name, scale)
        levels = self.editor.add("QuantizeLinear", [source, *parameters], f"{name}_quantized")
        return QuantizedValue(name, levels, *parameters)

    def _at_run_time(self, node: ir.Node, name: str, plan: NodePlan) -> QuantizedValue:
        """Quantize the tensor `name` for a dynamic node."""
        if plan.rows is None:
            return self._dynamic_pair(name, plan.activation.grid)
        axis = 0 if node.attributes.get_int("transA", 0) else -1
        key = node.graph, name, plan.rows, axis
        if key not in self._shared:
            self._shared[key] = quantize_rows(self.storage, name, plan.rows, axis)
        return self._shared[key]

    def _dynamic_pair(self, name: str, grid: Grid) -> QuantizedValue:
        editor = self.editor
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

    def connect(self, node: ir.Node, index: int, value: QuantizedValue) -> None:
        name = name_of(node.inputs[index])
        if name not in self.produced:
            self.quantized[name] = value
        self._connected[self.editor.origin(name_of(node)), index] = value
        if self._lacks_kernel_in_body(node, value):
            # onnxruntime would fuse it with its weight alone, and not find that in the outer graph.
            self.editor.beside(None)
            real = self.storage.dequantize(value)
            self.editor.beside(node)
        else:
            real = self.storage.dequantize(value)
        self.editor.rewire(node, index, real)

    def _lacks_kernel_in_body(self, node: ir.Node, value: QuantizedValue) -> bool:
        if node.graph is self.editor.model.graph or node.op_type not in ("MatMul", "Gemm"):
            return False
        plan = self.node_plan(node)
        is_stored = value.q_name in self.editor.model.graph.initializers
        return is_stored and plan is not None and plan.activation.grid.dtype.bits > 8

    def operand(self, node: ir.Node, index: int) -> QuantizedValue | None:
        """What an input is read from, if it has been quantized."""
        return self._connected.get((self.editor.origin(name_of(node)), index))

    def weight(self, layer: Layer, spec: WeightSpec, pair: bool) -> QuantizedValue:
        widened = self.widened.get(layer.name) if layer.index == 1 else None
        if widened is not None and widened.spec == spec:
            return self.storage.private_weight(layer, widened, pair, shareable=False)
        return self.storage.weight(layer, spec, pair)

    def quantize_inputs(
        self, node: ir.Node, indices: Iterable[int], as_weights: bool = True, shared: bool = False
    ) -> None:
        plan = self.configured(node)
        for index in indices:
            value = input_at(node, index)
            if value is None or value.dtype not in (None, ir.DataType.FLOAT):
                continue
            if self.operand(node, index) is not None:
                continue
            name = name_of(value)
            if (layer := layer_at(node, index)) is not None:
                grid = _constant_grid(plan, as_weights)
                quantized = self.weight(layer, WeightSpec(grid, False), plan.pair_on_weight)
            elif array_of(value) is not None:
                continue
            elif plan.mode is Mode.DYNAMIC:
                quantized = self._at_run_time(node, name, plan)
            else:
                reference = node.inputs[0] if shared else value
                quantized = self._pair(name, name, self.scale_for(node, reference or value))
            self.connect(node, index, quantized)

    def quantize_outputs(
        self, node: ir.Node, as_weights: bool = True, shared: bool = False
    ) -> None:
        self.editor.beside(node)
        plan = self.node_plan(node)
        origin = self.editor.origin(name_of(node))
        if origin in self._paired or (plan is not None and plan.mode is Mode.DYNAMIC):
            return
        for value in data_outputs(node):
            name = name_of(value)
            scale = self._input_scale(node, as_weights) if shared else self.scale_of(value)
            quantized = self._pair(name, self.editor.divert(name, "_QuantizeInput"), scale)
            self.editor.write("DequantizeLinear", quantized.inputs, [name])
            self.quantized[name] = quantized
            self.produced[name] = scale
        self._paired.add(origin)

    def _input_scale(self, node: ir.Node, as_weights: bool) -> TensorScale:
        source = node.inputs[0]
        assert source is not None
        if (known := self.operand(node, 0)) is not None:
            scale = self.array(known.scale_name)
            zero_point = self.array(known.zp_name)
            grid = Grid(QuantType(zero_point.dtype.name.replace("_", "")))
            return TensorScale(grid, scale.item(), int(zero_point.item()))
        if (constant := array_of(source)) is None:
            return self.scale_of(source)
        grid = _constant_grid(self.configured(node), as_weights)
        return TensorScale.covering(grid, constant.min(), constant.max())

    def array(self, name: str) -> Array:
        array = array_of(self.editor.values.get(name))
        if array is None:
            raise ModelError(f"{name!r} is not an initializer of the model.")
        return array

    def expressible(self, node: ir.Node, spec: WeightSpec) -> WeightSpec:
        """Below opset 13, a DQ has only one scale per tensor."""
        has_axis = self.editor.model.opset_imports[""] >= 13
        has_channels = has_axis or self.configured(node).operator_form
        return spec if has_channels else replace(spec, per_channel=False)

    def quantize_channels(self, node: ir.Node, index: int, spec: WeightSpec, axis: int) -> None:
        spec = self.expressible(node, spec)
        pair = self.configured(node).pair_on_weight
        if self.operand(node, index) is not None:
            return
        if (layer := layer_at(node, index)) is None:
            raise ModelError(f"Input {index} of {node.name!r} is not a float32 initializer.")
        self.connect(node, index, self.weight(along(layer, axis), spec, pair))

    def dequantize(self, node: NodeLike, name: str) -> None:
        editor = self.editor
        editor.beside(editor.nodes.get(self._name(node)))
        value = self.quantized.get(name)
        if value is None:
            parameters = self.storage.activation(name, self.scale_of(ir.Value(name=name)))
            value = QuantizedValue(name, f"{name}_quantized", *parameters)
        editor.write("DequantizeLinear", value.inputs, [name], **value.attributes)


def _constant_grid(plan: NodePlan, as_weight: bool) -> Grid:
    return plan.weight.grid if as_weight and plan.weight else plan.activation.grid


def along(layer: Layer, axis: int) -> Layer:
    if not -len(layer.shape) <= axis < len(layer.shape):
        raise ConfigError(f"{layer.source.name!r} has shape {layer.shape}, so no axis {axis}.")
    return replace(layer, axis=axis)
