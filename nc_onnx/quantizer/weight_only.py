"""Write the layers that store integer weights and take float activations."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from nc_onnx.config import WeightFormat
from nc_onnx.graph.editor import attributes_of
from nc_onnx.graph.values import MICROSOFT, name_of
from nc_onnx.numerics.grid import Array
from nc_onnx.numerics.weights import WeightSpec, pack_bits
from nc_onnx.ops.layers import Layer, LayerKind
from nc_onnx.quantizer.kernel_steps import KernelSteps, left_operand
from nc_onnx.quantizer.plan import NodePlan
from nc_onnx.quantizer.storage import Blocks, Storage, is_blocked, needs_matrix_layout

NBITS_BLOCK_SIZES = (16, 32, 64, 128, 256)
_FLOAT = int(ir.DataType.FLOAT)
# The accuracy level at which a kernel rounds its input to int8.
_INTEGER_LEVEL = 4
# KleidiAI takes blocks whose size is a multiple of this.
_KLEIDIAI_BLOCK = 32


def write_weight_only(storage: Storage, layer: Layer, plan: NodePlan) -> None:
    """Queue the nodes that give `layer` an integer weight, in the format that `plan` names."""
    assert plan.weight is not None
    if layer.kind is LayerKind.TABLE:
        _write_lookup(storage, layer, plan.weight, plan.storage)
        return
    if plan.storage is WeightFormat.MatMulNBits:
        _write_matmul_nbits(storage, layer, plan.weight, plan.accuracy_level)
        return
    if plan.storage is WeightFormat.DequantizeLinear:
        if layer.in_subgraph and layer.node.op_type in ("MatMul", "Gemm"):
            # In a body, onnxruntime would fuse the two and then not find the outer graph's weight.
            storage.editor.beside(None)
        real = storage.dequantize(storage.weight(layer, plan.weight, plan.pair_on_weight))
        if needs_matrix_layout(layer, plan.weight):
            real = storage.to_node_layout(layer, real)
    else:
        # onnxruntime folds this arithmetic once at load. DequantizeLinear would run every time.
        real = storage.to_node_layout(layer, _decode(storage, layer, plan.weight, plan.storage))
    storage.editor.rewire(layer.node, layer.index, real)


def _nbits_width(layer: Layer, spec: WeightSpec) -> int:
    if is_blocked(layer, spec):
        return spec.group_width(layer.columns)
    # One scale serves the whole row, so take the widest block that pads least.
    return min(NBITS_BLOCK_SIZES[:4], key=lambda size: (-layer.columns % size, -size))


def _write_matmul_nbits(storage: Storage, layer: Layer, spec: WeightSpec, level: int) -> None:
    editor = storage.editor
    node = layer.node
    blocks = storage.blocks(layer, spec, _nbits_width(layer, spec))
    scale = blocks.scale_name
    shape = (layer.rows, blocks.count)
    if blocks.scale_shape != shape:
        scale = editor.add("Expand", [scale, storage.integers(*shape)], f"{scale}_expanded")
    zero_point = packed_zero_points(storage, blocks, shape, level)
    steps = KernelSteps(
        editor,
        node,
        "MatMulNBits",
        [left_operand(editor, node, name_of(layer.input)), blocks.data, scale, zero_point],
        name=f"{layer.name}_Q{blocks.bits}",
        domain=MICROSOFT,
        K=layer.columns,
        N=layer.rows,
        bits=blocks.bits,
        block_size=blocks.width,
        accuracy_level=level,
    )
    steps.apply_gemm_terms()
    steps.finish()


def packed_zero_points(storage: Storage, blocks: Blocks, shape: tuple[int, ...], level: int) -> str:
    """Return the name of a kernel's input of zero points, or "" if it can do without.

    Args:
        storage: Where the constants and nodes go.
        blocks: The weight.
        shape: The shape of the kernel's scales, whose last axis counts the blocks of a row.
        level: The kernel's accuracy level.
    """
    editor = storage.editor
    name = f"{blocks.data}_zero_point"
    centre = 1 << (blocks.bits - 1)
    if (blocks.zero_point != centre).any():
        packed = pack_bits(np.broadcast_to(blocks.zero_point, shape), blocks.bits)
        return editor.constant(name, packed)
    # On Arm, onnxruntime gives 4-bit weights without zero points to a KleidiAI kernel that rounds
    # a whole input row with one scale, so that one outlier ruins the row. With zero points, each
    # block has a scale of its own, as on x86.
    if blocks.bits != 4 or level != _INTEGER_LEVEL or blocks.width % _KLEIDIAI_BLOCK:
        return ""
    # They are all equal, so the file holds one byte, which the runtime expands as it loads.
    two_centres = editor.constant(name, np.uint8(centre << 4 | centre))
    packed_shape = storage.integers(*shape[:-1], math.ceil(shape[-1] / 2))
    return editor.add("Expand", [two_centres, packed_shape], f"{name}_expanded")


def _write_lookup(storage: Storage, layer: Layer, spec: WeightSpec, form: WeightFormat) -> None:
    """Gather integers and dequantize those rows alone, not the whole table on every run."""
    editor = storage.editor
    output = name_of(layer.node.outputs[0])
    if form is WeightFormat.DequantizeLinear and not spec.per_channel and spec.grid.dtype.bits == 8:
        table = storage.weight(layer, spec)
        rows = editor.unique(f"{output}_quantized")
        inputs = [table.q_name, name_of(layer.input)]
        node = layer.node
        editor.write("Gather", inputs, [rows], stands_for=node, **attributes_of(node))
        editor.write("DequantizeLinear", [rows, *table.inputs[1:]], [output])
    else:
        _decode(storage, layer, spec, form, name_of(layer.input))
        editor.queue[-1].output[0] = output


def _decode(
    storage: Storage, layer: Layer, spec: WeightSpec, form: WeightFormat, indices: str = ""
) -> str:
    """Queue standard operators that compute the float matrix, or only its rows at `indices`."""
    editor = storage.editor
    stem = name_of(layer.source)

    def rows_of(tensor: str) -> str:
        return editor.add("Gather", [tensor, indices], f"{tensor}_rows") if indices else tensor

    def reshape(tensor: str, *shape: int) -> str:
        return editor.add("Reshape", [tensor, storage.integers(*shape)], f"{stem}_grouped")

    width = spec.group_width(layer.columns)
    bits = spec.grid.dtype.bits
    blocks = None
    if form is WeightFormat.MatMulNBits:
        blocks = storage.blocks(layer, spec, _nbits_width(layer, spec))
    elif form is WeightFormat.Cast and (bits < 8 or layer.columns % width):
        blocks = storage.blocks(layer, spec, width)

    if blocks is not None:
        data = blocks.data
        scale = blocks.scale_name
        zero_point = blocks.zero_point
        shape = (*blocks.scale_shape, 1, *[1] * (bits < 8))
    else:
        weight = storage.plan.weight(layer, spec)
        data = storage.table(layer, weight)
        zero_point = weight.zero_point
        if bits < 8:
            data = editor.add("Cast", [data], f"{stem}_bytes", to=int(ir.DataType.INT8))
        if padding := -layer.columns % width:
            data = editor.add("Pad", [data, storage.integers(0, 0, 0, padding)], f"{stem}_padded")
        shape = weight.scale.shape
        if width < layer.columns:
            data = reshape(data, layer.rows, -1, width)
            shape = (*shape, 1)
        scale = storage.scales(f"{stem}_scale", weight, shape)

    if indices:
        rows = editor.unique(f"{stem}_rows")
        editor.write("Gather", [data, indices], [rows], stands_for=layer.node)
        data = rows
    real = _to_float(storage, data, bits if blocks else 8)
    if zero_point.any():
        real = editor.add(
            "Sub", [real, _zero(storage, stem, zero_point, shape, indices)], f"{stem}_centred"
        )
    if shape[0] == 1:
        scale = reshape(scale, *shape[1:])
    else:
        scale = rows_of(reshape(scale, *shape) if blocks else scale)
    real = editor.add("Mul", [real, scale], f"{stem}_dequantized")
    return real if len(shape) == 2 else _join_groups(storage, layer, real, blocks, width, indices)


def _to_float(storage: Storage, data: str, bits: int) -> str:
    editor = storage.editor
    if bits >= 8:
        return editor.add("Cast", [data], f"{data}_float", to=_FLOAT)
    codes = editor.add("Cast", [data], f"{data}_codes", to=int(ir.DataType.INT32))
    return editor.add("Gather", [storage.byte_table(bits), codes], f"{data}_float")


def _zero(
    storage: Storage, stem: str, zero_point: Array, shape: tuple[int, ...], indices: str
) -> str:
    editor = storage.editor
    name = f"{stem}_zero_point"
    if zero_point.min() == zero_point.max():
        return editor.constant(name, np.float32(zero_point.min()))
    stored = editor.constant(name, np.ascontiguousarray(zero_point).reshape(shape))
    if indices:
        stored = editor.add("Gather", [stored, indices], f"{name}_rows")
    return _to_float(storage, stored, 8)


def _join_groups(
    storage: Storage, layer: Layer, real: str, blocks: Blocks | None, width: int, indices: str
) -> str:
    """Queue the reshaping of `real` from [..., groups, padded width] to [..., columns]."""
    editor = storage.editor

    def reshape(tensor: str, *trailing: int) -> str:
        shape = storage.integers(*(() if indices else (layer.rows,)), *trailing)
        if indices:
            leading = editor.add("Shape", [indices], f"{indices}_shape")
            shape = editor.add("Concat", [leading, shape], f"{real}_shape", axis=0)
        return editor.add("Reshape", [tensor, shape], f"{real}_joined")

    def keep(tensor: str, count: int) -> str:
        bounds = [storage.integers(0), storage.integers(count), storage.integers(-1)]
        return editor.add("Slice", [tensor, *bounds], f"{real}_unpadded")

    width = blocks.width if blocks else width
    count = -(-layer.columns // width)
    if blocks and (padding := -width % (8 // blocks.bits)):
        real = keep(reshape(real, count, width + padding), width)
    real = reshape(real, count * width)
    return real if count * width == layer.columns else keep(real, layer.columns)
