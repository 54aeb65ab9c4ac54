"""The part of Quantizer that turns biases into int32."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import ConfigError, ModelError
from nc_onnx.graph.values import array_of, input_at, name_of
from nc_onnx.numerics.grid import Grid
from nc_onnx.numerics.weights import WeightSpec
from nc_onnx.ops.layers import Layer, layer_at
from nc_onnx.quantizer.storage import QuantizedValue
from nc_onnx.quantizer.tensors import NodeLike, TensorQuantizer

# Half of int32's range, leaving the rest for the products that are summed onto the bias.
_BIAS_LIMIT = 2**30


class BiasQuantizer(TensorQuantizer):
    """A bias is summed onto integer products, so it must have their scale."""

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

    def _narrow_bias(self, node: ir.Node, index: int, grid: Grid, pair: bool) -> None:
        """For accelerators without int32: the bias in the weight's type, with its own scale."""
        if bias := layer_at(node, index):
            spec = WeightSpec(replace(grid, reduced=False, steps=None), per_channel=False)
            self._connect(node, index, self._weight(bias, spec, pair))

    def quantize_bias_tensor(self, node: NodeLike) -> None:
        """Queue an int32 bias behind a DQ. The node's input and weight must be quantized first."""
        node = self._enter(node)
        layer = layer_at(node, 1)
        owner, index = (layer.bias_slot if layer else None) or (node, 2)
        bias = input_at(owner, index)
        if bias is None or array_of(bias) is None or self._operand(owner, index) is not None:
            return
        if (weight := self._operand(node, 1)) is None:
            raise ConfigError(f"Quantize the weight of {node.name!r} before its bias.")
        source = self._operand(node, 0) or self._source(name_of(node.inputs[0]))
        self._connect(owner, index, self._bias(name_of(bias), source, weight, 1.0))

    def quantize_bias(
        self, bias_name: str, input_name: str, weight_name: str, beta: float = 1.0
    ) -> tuple[str, QuantizedValue]:
        """Store a bias as int32, with zero point 0, at input scale x weight scale x beta."""
        if weight_name not in self.quantized_value_map:
            raise ConfigError(f"Quantize the weight {weight_name!r} before its bias.")
        weight = self.quantized_value_map[weight_name]
        value = self._bias(bias_name, self._source(input_name), weight, beta)
        return value.q_name, value

    def _source(self, name: str) -> QuantizedValue | float:
        """The input as it was quantized, or else the scale that it will get."""
        return self.quantized_value_map.get(name) or self._scale_of(self._editor.value(name)).scale

    def _bias(
        self, bias_name: str, source: QuantizedValue | float, weight: QuantizedValue, beta: float
    ) -> QuantizedValue:
        editor, bias = self._editor, self._array(bias_name)
        weight_scale = self._array(weight.scale_name) * np.float32(beta)
        if weight_scale.ndim and bias.shape != weight_scale.shape:
            raise ModelError(
                f"The bias {bias_name!r} has shape {bias.shape}, and its weight has "
                f"{weight_scale.size} scales. Leave it in float."
            )
        axis = 0 if weight_scale.ndim else None
        zeros = np.zeros_like(weight_scale, np.int32)
        zero_point = editor.constant(f"{bias_name}_zero_point", zeros)
        if (
            isinstance(source, QuantizedValue)
            and source.scale_name in editor.model.graph.initializers
        ):
            source = self._array(source.scale_name).item()
        if isinstance(source, QuantizedValue):
            factor = editor.constant(f"{bias_name}_weight_scale", weight_scale)
            scale_name = editor.add("Mul", [source.scale_name, factor], f"{bias_name}_scale")
            levels = self._round_at_run_time(bias_name, scale_name)
        else:
            scale = np.float32(source) * weight_scale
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
        return value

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
