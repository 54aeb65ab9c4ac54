"""Write scales and integer weights as initializers, each only once."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.editor import GraphEditor
from nc_onnx.graph.normalize import FROM_FLOAT16, storable_as_float16
from nc_onnx.graph.values import name_of
from nc_onnx.numerics.grid import Array, Grid, TensorScale
from nc_onnx.numerics.weights import QuantizedWeight, WeightSpec, pack_bits, split_groups
from nc_onnx.ops.layers import Layer
from nc_onnx.quantizer.plan import Plan


@dataclass(frozen=True, eq=False)
class QuantizedValue:
    """The tensors that together stand for the float tensor `name`."""

    name: str
    q_name: str
    scale_name: str
    zp_name: str
    axis: int | None = None
    block_size: int | None = None

    @property
    def inputs(self) -> list[str]:
        return [self.q_name, self.scale_name, self.zp_name]

    @property
    def attributes(self) -> dict[str, Any]:
        return {"axis": self.axis, "block_size": self.block_size}


@dataclass(frozen=True, eq=False)
class Blocks:
    """A weight stored as bytes of shape [rows, blocks, bytes per block], as MatMulNBits has it."""

    data: str
    scale_name: str
    scale_shape: tuple[int, ...]
    zero_point: Array
    count: int
    width: int
    bits: int


def onnx_type(grid: Grid) -> ir.DataType:
    return ir.DataType[grid.dtype.value.upper()]


def is_blocked(layer: Layer, spec: WeightSpec) -> bool:
    return spec.group_width(layer.columns) < layer.columns


def needs_matrix_layout(layer: Layer, spec: WeightSpec) -> bool:
    """Whether DequantizeLinear cannot express the scales in the weight's own shape."""
    if is_blocked(layer, spec):
        return len(layer.shape) != 2
    return spec.per_channel and len(layer.axes) > 1


class Storage:
    """The initializers written so far. A weight is stored once per channel axis and spec."""

    def __init__(self, editor: GraphEditor, plan: Plan) -> None:
        self.editor = editor
        self.plan = plan
        self._constants: dict[Hashable, str] = {}
        self._weights: dict[Hashable, QuantizedValue] = {}
        self._blocks: dict[Hashable, Blocks] = {}

    def _once(self, name: str, key: Hashable, data: Any, dtype: ir.DataType | None = None) -> str:
        if key not in self._constants:
            self._constants[key] = self.editor.constant(name, np.asarray(data, order="C"), dtype)
        return self._constants[key]

    def integers(self, *values: int) -> str:
        """A small int64 constant, such as a shape."""
        return self._once("dims", values, values, ir.DataType.INT64)

    def scalar(self, value: np.generic) -> str:
        """A constant that holds one number, of the type that `value` has."""
        return self._once("scalar", (value.dtype, value.item()), value)

    def byte_table(self, bits: int) -> str:
        """The levels packed in each possible byte. Gathering from it unpacks at any opset."""
        table = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) & ((1 << bits) - 1)
        return self._once(f"unpack_{bits}", bits, table, ir.DataType.FLOAT)

    def scales(self, name: str, weight: QuantizedWeight, shape: tuple[int, ...]) -> str:
        """Those of groups are rounded to 16 bits, if the runtime widens them as it loads."""
        scale = np.ascontiguousarray(weight.scale).reshape(shape)
        is_short = weight.scale.shape[1] > 1 and self.plan.target.onnxruntime_cpu
        name = self.editor.constant(name, storable_as_float16(scale) if is_short else scale)
        self.editor.values[name].meta[FROM_FLOAT16] = is_short
        return name

    def activation(self, tensor: str, scale: TensorScale) -> tuple[str, str]:
        """The names of an activation's scale and zero point."""
        step = f"{tensor}_scale"
        zero = f"{tensor}_zero_point"
        return (
            self._once(step, (step, scale), scale.scale, ir.DataType.FLOAT),
            self._once(zero, (zero, scale), scale.zero_point, onnx_type(scale.grid)),
        )

    def weight(self, layer: Layer, spec: WeightSpec, pair: bool = False) -> QuantizedValue:
        """The weight as DequantizeLinear takes it. With `pair`, it is quantized in the graph."""
        key = (layer.key, layer.order, spec, pair)
        if key not in self._weights or layer.is_tied or pair:
            self._weights[key] = self.private_weight(layer, self.plan.weight(layer, spec), pair)
        return self._weights[key]

    def private_weight(
        self, layer: Layer, weight: QuantizedWeight, pair: bool = False, shareable: bool = True
    ) -> QuantizedValue:
        """Like `weight`, for integers that may be this layer's alone."""
        editor = self.editor
        spec = weight.spec
        stem = name_of(layer.source)
        as_matrix = needs_matrix_layout(layer, spec)
        channel = 0 if as_matrix or not layer.axes else layer.axes[0]
        axis = None
        block_size = None
        parameters = [weight.scale, weight.zero_point]
        if is_blocked(layer, spec):
            axis = 1 - channel
            block_size = spec.group_size
            parameters = [np.ascontiguousarray(p.T) if channel else p for p in parameters]
        elif len(weight.scale) > 1:
            axis = channel
            parameters = [p.reshape(-1) for p in parameters]
        else:
            parameters = [p.reshape(()) for p in parameters]
        scale = editor.constant(f"{stem}_scale", parameters[0])
        shares_table = layer.is_tied and shareable and not pair and len(layer.shape) == 2
        # onnxruntime cannot transpose 2-bit integers, so those are widened at load.
        widen = shares_table and layer.axes != (0,) and spec.grid.dtype.bits == 2
        dtype = ir.DataType.INT8 if widen else onnx_type(spec.grid)
        zero_point = editor.constant(f"{stem}_zero_point", parameters[1], dtype)

        def layout(matrix: Array) -> Array:
            return np.asarray(matrix if as_matrix else layer.from_matrix(matrix), order="C")

        if pair:
            real = name_of(layer.node.inputs[layer.index])
            if as_matrix or not shareable or self.plan.has_weight(layer, spec):
                real = editor.constant(f"{stem}_rounded", layout(weight.dequantize()))
            inputs = [real, scale, zero_point]
            levels = editor.add(
                "QuantizeLinear", inputs, f"{stem}_quantized", axis=axis, block_size=block_size
            )
        elif shares_table:
            levels = self.table(layer, weight)
            if widen:
                levels = editor.add("Cast", [levels], f"{stem}_bytes", to=int(dtype))
            if layer.axes != (0,):
                levels = editor.add("Transpose", [levels], f"{stem}_transposed", perm=[1, 0])
        else:
            levels = editor.constant(
                f"{stem}_quantized", layout(weight.levels), onnx_type(spec.grid)
            )
        return QuantizedValue(stem, levels, scale, zero_point, axis, block_size)

    def table(self, layer: Layer, weight: QuantizedWeight) -> str:
        """The levels as [rows, columns], the form that an embedding and its tied layer share."""
        name = f"{name_of(layer.source)}_quantized"
        spec = weight.spec
        return self._once(name, (layer.key, spec), weight.levels, onnx_type(spec.grid))

    def blocks(self, layer: Layer, spec: WeightSpec, width: int) -> Blocks:
        """The levels, made unsigned, padded to whole blocks of `width` and packed into bytes."""
        key = (layer.key, spec, width)
        if key not in self._blocks:
            weight = self.plan.weight(layer, spec)
            bits = spec.grid.dtype.bits
            offset = np.uint8(-spec.grid.type_limits[0])
            levels = weight.levels.view(np.uint8) + offset if offset else weight.levels
            packed = pack_bits(split_groups(levels, width), bits)
            stem = f"{name_of(layer.source)}_Q{bits}G{width}"
            self._blocks[key] = Blocks(
                data=self.editor.constant(stem, packed),
                scale_name=self.scales(f"{stem}_scale", weight, weight.scale.shape),
                scale_shape=weight.scale.shape,
                zero_point=weight.zero_point.view(np.uint8) + offset,
                count=packed.shape[1],
                width=width,
                bits=bits,
            )
        return self._blocks[key]

    def dequantize(self, value: QuantizedValue) -> str:
        """Queue a DequantizeLinear of `value`."""
        name = f"{value.name}_dequantized"
        return self.editor.add("DequantizeLinear", value.inputs, name, **value.attributes)

    def to_node_layout(self, layer: Layer, matrix: str) -> str:
        """Queue the nodes that turn a [rows, columns] tensor into the shape that the node reads."""
        editor = self.editor
        stem = name_of(layer.source)
        permuted = [layer.shape[axis] for axis in layer.order]
        if permuted != [layer.rows, layer.columns]:
            matrix = editor.add("Reshape", [matrix, self.integers(*permuted)], f"{stem}_reshaped")
        if list(layer.order) != sorted(layer.order):
            perm = np.argsort(layer.order).tolist()
            matrix = editor.add("Transpose", [matrix], f"{stem}_transposed", perm=perm)
        return matrix
