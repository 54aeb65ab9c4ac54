"""Turn biases into int32. A bias is summed onto integer products, so it must have their scale."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from nc_onnx.errors import ConfigError, ModelError
from nc_onnx.graph.editor import GraphEditor
from nc_onnx.graph.values import array_of, input_at, name_of
from nc_onnx.numerics.grid import Grid
from nc_onnx.numerics.weights import WeightSpec
from nc_onnx.ops.layers import Layer, layer_at
from nc_onnx.quantizer.storage import QuantizedValue, Storage
from nc_onnx.quantizer.tensors import Tensors

# Half of int32's range, leaving the rest for the products that are summed onto the bias.
_BIAS_LIMIT = 2**30


def make_room_for_bias(tensors: Tensors, layer: Layer, spec: WeightSpec) -> None:
    """Widen the weight's scale wherever the bias would otherwise overflow int32."""
    assert layer.bias is not None
    smallest = np.abs(layer.bias) / (tensors.scale_for(layer.node, layer.input).scale * _BIAS_LIMIT)
    weight = tensors.plan.weight(layer, tensors.expressible(layer.node, spec))
    widened = weight.with_smallest_scale(layer.matrix(), smallest)
    if widened is not weight:
        tensors.widened[layer.name] = widened


def narrow_bias(tensors: Tensors, node: ir.Node, index: int, grid: Grid, pair: bool) -> None:
    """For accelerators without int32: the bias in the weight's type, with its own scale."""
    if bias := layer_at(node, index):
        spec = WeightSpec(replace(grid, reduced=False, steps=None), per_channel=False)
        tensors.connect(node, index, tensors.weight(bias, spec, pair))


def quantize_bias_of(tensors: Tensors, node: ir.Node) -> None:
    layer = layer_at(node, 1)
    owner, index = (layer.bias_slot if layer else None) or (node, 2)
    bias = input_at(owner, index)
    if bias is None or array_of(bias) is None or tensors.operand(owner, index) is not None:
        return
    if (weight := tensors.operand(node, 1)) is None:
        raise ConfigError(f"Quantize the weight of {node.name!r} before its bias.")
    source = tensors.operand(node, 0) or input_form(tensors, name_of(node.inputs[0]))
    tensors.connect(owner, index, int32_bias(tensors, name_of(bias), source, weight, 1.0))


def input_form(tensors: Tensors, name: str) -> QuantizedValue | float:
    """The input as it was quantized, or else the scale that it will get."""
    return tensors.quantized.get(name) or tensors.scale_of(tensors.editor.value(name)).scale


def int32_bias(
    tensors: Tensors,
    bias_name: str,
    source: QuantizedValue | float,
    weight: QuantizedValue,
    beta: float,
) -> QuantizedValue:
    editor = tensors.editor
    bias = tensors.array(bias_name)
    weight_scale = tensors.array(weight.scale_name) * np.float32(beta)
    if weight_scale.ndim and bias.shape != weight_scale.shape:
        raise ModelError(
            f"The bias {bias_name!r} has shape {bias.shape}, and its weight has "
            f"{weight_scale.size} scales. Leave it in float."
        )
    axis = 0 if weight_scale.ndim else None
    zeros = np.zeros_like(weight_scale, np.int32)
    zero_point = editor.constant(f"{bias_name}_zero_point", zeros)
    if isinstance(source, QuantizedValue) and source.scale_name in editor.model.graph.initializers:
        source = tensors.array(source.scale_name).item()
    if isinstance(source, QuantizedValue):
        factor = editor.constant(f"{bias_name}_weight_scale", weight_scale)
        scale_name = editor.add("Mul", [source.scale_name, factor], f"{bias_name}_scale")
        levels = _round_at_run_time(editor, bias_name, scale_name)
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
    tensors.quantized[bias_name] = value
    return value


def _round_at_run_time(editor: GraphEditor, name: str, scale: str) -> str:
    levels = editor.add(
        "Round", [editor.add("Div", [name, scale], f"{name}_steps")], f"{name}_rounded"
    )
    bounds = [editor.constant("bias_limit", np.float32(s * _BIAS_LIMIT)) for s in (-1, 1)]
    levels = editor.add("Clip", [levels, *bounds], f"{name}_clipped")
    return editor.add("Cast", [levels], f"{name}_quantized", to=int(ir.DataType.INT32))


def add_conv_bias(storage: Storage, stem: str, rank: int, tensor: str, bias: str) -> str:
    """Queue a Reshape of `bias` to [1, -1, 1, ...] and its Add to `tensor`. Returns the sum."""
    shape = storage.integers(1, -1, *[1] * (rank - 2))
    bias = storage.editor.add("Reshape", [bias, shape], f"{bias}_reshape")
    return storage.editor.add("Add", [tensor, bias], f"{stem}_bias_add")
