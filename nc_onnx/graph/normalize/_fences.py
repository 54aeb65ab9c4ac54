"""Keep out of integer kernels what they would get wrong.

onnxruntime fuses by pattern when it loads a model, whatever the quantizer meant. It fuses nothing
with Sum, so a Sum in place of an Add, or a Sum of one operand, keeps two nodes apart.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.edits import Rewriter, drop_if_unused, pop_attribute, set_attributes
from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import (
    MASK_LEVEL,
    attribute,
    constant_of,
    graph_of,
    input_at,
    integer_pool_differs,
    is_op,
)
from nc_onnx.numerics.grid import Array

# A mask is at least this many times larger than the true biases beside it.
_MASK_GAP = 100


def fence_kernels(rewriter: Rewriter) -> None:
    """Rewrite a model with inferred shapes. It computes the same function afterwards."""
    for node in all_nodes(rewriter.model):
        if is_op(node, "Conv", "Gemm") and _masked(input_at(node, 2)) is not None:
            _move_mask_out(rewriter, node)
        elif is_op(node, "Add") and (found := _linear_bias(node)):
            _tidy_bias(rewriter, node, *found)
        elif is_op(node, "AveragePool") and integer_pool_differs(node):
            _fence_pool(rewriter, node)
        elif is_op(node, "Softmax") and _has_one_class(node):
            _fence(rewriter, node)
        elif is_op(node, "Pad") and input_at(node, 3) is not None:
            _pad_every_axis(rewriter, node)
        elif is_op(node, "Resize") and "axes" in node.attributes:
            _resize_every_axis(rewriter, node)


def _masked(value: ir.Value | None) -> Array | None:
    """Which entries of a bias switch their channel off, if any do."""
    tensor = constant_of(value)
    if tensor is None or tensor.dtype != ir.DataType.FLOAT:
        return None
    bias = tensor.numpy()
    masked: Array = bias <= MASK_LEVEL
    if not masked.any() or (masked.all() and np.isfinite(bias).all()):
        return None
    stands_out = np.abs(bias[~masked]).max(initial=0) < -bias[masked].max() / _MASK_GAP
    return masked if stands_out else None


def _move_mask_out(rewriter: Rewriter, node: ir.Node) -> None:
    """In a bias, a mask would set the range of the output, and overflow 32 bits."""
    old = node.inputs[2]
    kernel = constant_of(node.inputs[1])
    tensor = constant_of(old)
    masked = _masked(old)
    assert tensor is not None and masked is not None
    mask = np.where(masked, tensor.numpy(), 0) * np.float32(attribute(node, "beta", 1.0))
    if node.op_type == "Conv":
        if kernel is None:
            return
        mask = mask.reshape(-1, *[1] * (len(kernel.shape) - 2))
    rewriter.give(node, 2, f"{node.name}_bias", np.where(masked, 0, tensor.numpy()))
    stored = rewriter.constant(graph_of(node), f"{node.name}_mask", mask)
    rewriter.after(node.outputs[0], "Sum", stored)


def _linear_bias(add: ir.Node) -> tuple[int, ir.TensorProtocol, ir.Node] | None:
    """The input index, contents and MatMul of a constant row that is not a plain bias."""
    for index, (bias, product) in enumerate([add.inputs, add.inputs[::-1]]):
        tensor = constant_of(bias)
        node = product.producer() if product is not None else None
        if tensor is None or node is None or not is_op(node, "MatMul", "Gemm"):
            continue
        shape = tensor.shape.numpy()
        is_row = tensor.dtype == ir.DataType.FLOAT and tensor.size > 1 and tensor.size == shape[-1]
        width = _width(node)
        if is_row and width and (shape != (width,) or _masked(bias) is not None):
            return index, tensor, node
    return None


def _width(node: ir.Node) -> int | None:
    weight = constant_of(node.inputs[1])
    if weight is None or len(weight.shape) < 2:
        return None
    return weight.shape.numpy()[0 if attribute(node, "transB") else -1]


def _tidy_bias(
    rewriter: Rewriter, add: ir.Node, index: int, bias: ir.TensorProtocol, product: ir.Node
) -> None:
    """Kernels take any row as their bias, even one that should broadcast the product."""
    old = add.inputs[index]
    shape = product.outputs[0].shape
    keeps_shape = shape is not None and len(shape) >= len(bias.shape)
    if keeps_shape and bias.size == _width(product) and _masked(old) is None:
        rewriter.give(add, index, f"{add.name}_bias", bias.numpy().reshape(-1))
    else:
        add.op_type = "Sum"


def _fence_pool(rewriter: Rewriter, node: ir.Node) -> None:
    if all(step == 1 for step in attribute(node, "dilations", ())):
        node.attributes.pop("dilations", None)
    is_padded = any(attribute(node, "pads", ())) or "SAME" in attribute(node, "auto_pad", "")
    if not is_padded:
        set_attributes(node, count_include_pad=0)
    if integer_pool_differs(node):
        _fence(rewriter, node)


def _fence(rewriter: Rewriter, node: ir.Node) -> None:
    if [reader.op_type for reader in node.outputs[0].consumers()] != ["Sum"]:
        rewriter.after(node.outputs[0], "Sum")


def _has_one_class(softmax: ir.Node) -> bool:
    """Before onnxruntime 1.32, QLinearSoftmax gives such a one zeros."""
    shape = softmax.outputs[0].shape
    return shape is not None and len(shape) > 0 and shape[attribute(softmax, "axis", -1)] == 1


def _pad_every_axis(rewriter: Rewriter, node: ir.Node) -> None:
    """Integer Convs run channels last, and onnxruntime reorders their neighbours' axes wrongly."""
    old = node.inputs[3]
    rank = _rank(node)
    if rank and (listed := constant_of(old)) is not None:
        axes = listed.numpy() % rank
        _spread(rewriter, node, 1, np.zeros(2 * rank, np.int64), np.append(axes, axes + rank))
        node.resize_inputs(3)
        drop_if_unused(old)
    else:
        _fence_layout(rewriter, node)


def _resize_every_axis(rewriter: Rewriter, node: ir.Node) -> None:
    rank = _rank(node)
    if not rank or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        _fence_layout(rewriter, node)
        return
    axes = np.array(pop_attribute(node, "axes")) % rank
    if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        whole = np.array([0] * rank + [1] * rank, np.float32)
        _spread(rewriter, node, 1, whole, np.append(axes, axes + rank))
    if input_at(node, 3) is None:
        _spread(rewriter, node, 2, np.ones(rank, np.float32), axes)
    else:
        _spread(rewriter, node, 3, rewriter.before(node, "Shape", node.inputs[:1]), axes)


def _fence_layout(rewriter: Rewriter, node: ir.Node) -> None:
    """A change of layout passes through Sum, but not through Einsum."""
    source = node.inputs[0]
    producer = source.producer() if source is not None else None
    if source and source.dtype == ir.DataType.FLOAT and producer and not is_op(producer, "Einsum"):
        node.replace_input_with(0, rewriter.before(node, "Einsum", [source], equation="...->..."))


def _rank(node: ir.Node) -> int | None:
    source = node.inputs[0]
    return None if source is None or source.shape is None else len(source.shape)


def _spread(
    rewriter: Rewriter, node: ir.Node, index: int, defaults: Array | ir.Value, positions: Array
) -> None:
    """Lengthen an input: its entries go to `positions`, and `defaults` fill the rest."""
    graph = graph_of(node)
    stem = f"{node.name}_axes"
    if not isinstance(defaults, ir.Value):
        defaults = rewriter.constant(graph, stem, defaults)
    operands = [defaults, rewriter.constant(graph, stem, positions), node.inputs[index]]
    node.replace_input_with(index, rewriter.before(node, "ScatterElements", operands))
