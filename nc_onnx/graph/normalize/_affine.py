"""Fold per-channel scales and shifts into the weight and bias of the node that they follow."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.edits import (
    Rewriter,
    bypass,
    is_private,
    new_tensor,
    pop_attribute,
    set_constant,
)
from nc_onnx.graph.normalize._shapes import infer_shapes
from nc_onnx.graph.traversal import all_nodes, nodes_of
from nc_onnx.graph.values import (
    MASK_LEVEL,
    attribute,
    constant_of,
    input_at,
    is_op,
    sole_consumer,
)
from nc_onnx.numerics.grid import Array


class _Affine(NamedTuple):
    """``scale * x + shift``, with one entry per channel."""

    scale: Array
    shift: Array


def fold_gemm_factors(rewriter: Rewriter) -> None:
    """Integer kernels need alpha and beta to be 1, and the bias to be a vector."""
    for node in nodes_of(rewriter.model, "Gemm"):
        weight = _float32(node.inputs[1])
        bias = _float32(input_at(node, 2))
        if weight is not None and (alpha := pop_attribute(node, "alpha", 1.0)) != 1:
            _write(rewriter, node, 1, weight.numpy() * np.float32(alpha))
        if input_at(node, 2) is None:
            pop_attribute(node, "beta")
        elif bias is not None:
            beta = pop_attribute(node, "beta", 1.0)
            folded = bias.numpy() * np.float32(beta)
            if folded.ndim == 2 and len(folded) == 1:
                folded = folded[0]
            if folded.size == 1 and weight is not None:
                folded = np.full(_channels(node, weight), folded.item(), np.float32)
            if beta != 1 or folded.shape != bias.shape.numpy():
                _write(rewriter, node, 2, folded)


def fold_affine_followers(rewriter: Rewriter, *, fold_batch_norm: bool) -> None:
    nodes = all_nodes(rewriter.model)
    for node in nodes:
        if is_op(node, "Conv", "ConvTranspose", "Gemm"):
            _fold_followers(rewriter, node, fold_batch_norm)
    if fold_batch_norm:
        pairs = [(node, norm) for node in nodes if (norm := _batch_norm_after_matmul(node))]
        if pairs:
            infer_shapes(rewriter.model)
        for node, norm in pairs:
            _fold_into_matmul(rewriter, node, norm)


def _fold_followers(rewriter: Rewriter, node: ir.Node, fold_batch_norm: bool) -> None:
    weight = _float32(node.inputs[1])
    bias = _float32(input_at(node, 2))
    if weight is None or (bias is None and input_at(node, 2) is not None):
        return
    channels = _channels(node, weight)
    total = _Affine(np.ones(channels), np.zeros(1) if bias is None else bias.numpy())
    followers: list[ir.Node] = []
    while follower := _only_reader(followers[-1] if followers else node):
        if is_op(follower, "BatchNormalization"):
            step = _batch_norm(follower, channels) if fold_batch_norm else None
        elif is_op(follower, "Mul") and _is_embedding(node.inputs[1]):
            step = None  # Not worth a second copy of the table.
        else:
            step = _arithmetic(follower, channels, len(weight.shape))
        if step is None:
            break
        total = _Affine(total.scale * step.scale, total.shift * step.scale + step.shift)
        followers.append(follower)
    if not followers:
        return
    if (total.scale != 1).any():
        _write(rewriter, node, 1, _scaled(node, weight, total.scale))
    if bias is not None or total.shift.any():
        _write(rewriter, node, 2, total.shift.astype(np.float32))
    # Statistics are kept by tensor name, so a name must go on meaning the same values.
    name = followers[-1].outputs[0].name
    for follower in followers:
        follower.replace_input_with(0, node.outputs[0])
        bypass(follower)
    node.outputs[0].name = name


def _batch_norm_after_matmul(node: ir.Node) -> ir.Node | None:
    follower = _only_reader(node) if is_op(node, "MatMul") else None
    if follower is not None and is_op(follower, "Add"):
        follower = _only_reader(follower)
    return follower if follower is not None and is_op(follower, "BatchNormalization") else None


def _fold_into_matmul(rewriter: Rewriter, node: ir.Node, norm: ir.Node) -> None:
    """MatMul, an optional Add, and BatchNormalization become MatMul and Add."""
    weight = _float32(node.inputs[1])
    shape = node.outputs[0].shape
    # At any other rank, the normalised axis is not the weight's column axis.
    if weight is None or len(weight.shape) != 2 or shape is None or len(shape) != 2:
        return
    channels = _channels(node, weight)
    add = _only_reader(node)
    assert add is not None
    bias = _arithmetic(add, channels, 2) if add is not norm else _Affine(np.ones(1), np.zeros(1))
    step = _batch_norm(norm, channels)
    if step is None or bias is None:
        return
    _write(rewriter, node, 1, _scaled(node, weight, step.scale))
    if add is norm:
        norm.op_type = "Add"
        norm.attributes.clear()
        norm.resize_inputs(2)
        norm.resize_outputs(1)
    else:
        name = norm.outputs[0].name
        bypass(norm)
        add.outputs[0].name = name
    node.outputs[0].name = rewriter.value_name(f"{node.outputs[0].name}_scaled")
    bias_index = 1 - add.inputs.index(node.outputs[0])
    _write(rewriter, add, bias_index, (bias.shift * step.scale + step.shift).astype(np.float32))


def _float32(value: ir.Value | None) -> ir.TensorProtocol | None:
    tensor = constant_of(value)
    return tensor if tensor is not None and tensor.dtype == ir.DataType.FLOAT else None


def _is_embedding(value: ir.Value | None) -> bool:
    return value is not None and any(is_op(reader, "Gather") for reader in value.consumers())


def _only_reader(node: ir.Node) -> ir.Node | None:
    reader = sole_consumer(node.outputs[0])
    return reader if reader is not None and reader.graph is node.graph else None


def _channel_axis(node: ir.Node) -> int:
    return 0 if node.op_type == "Conv" or attribute(node, "transB") else 1


def _channels(node: ir.Node, weight: ir.TensorProtocol) -> int:
    groups: int = attribute(node, "group", 1) if node.op_type == "ConvTranspose" else 1
    return weight.shape.numpy()[_channel_axis(node)] * groups


def _scaled(node: ir.Node, weight: ir.TensorProtocol, scale: Array) -> Array:
    array = weight.numpy()
    groups = attribute(node, "group", 1)
    if _channel_axis(node) == 0:
        factors = scale.reshape(-1, 1)
    elif groups == 1:
        factors = scale.reshape(1, -1)
    else:
        # A ConvTranspose weight is [input channels, output channels of one group, ...].
        factors = np.repeat(scale.reshape(groups, -1), len(array) // groups, axis=0)
    factors = factors.reshape(factors.shape + (1,) * (array.ndim - 2))
    scaled: Array = array * factors.astype(np.float32)
    return scaled


def _batch_norm(node: ir.Node, channels: int) -> _Affine | None:
    if attribute(node, "training_mode") or any(output.name for output in node.outputs[1:]):
        return None
    tensors = [constant_of(value) for value in node.inputs[1:]]
    arrays = [t.numpy() for t in tensors if t is not None and t.shape.numpy() == (channels,)]
    if len(arrays) != 4:
        return None
    gain, offset, mean, variance = (array.astype(np.float64) for array in arrays)
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        shift = offset - mean * scale
    return _Affine(scale, shift) if np.isfinite([scale, shift]).all() else None


def _arithmetic(node: ir.Node, channels: int, rank: int) -> _Affine | None:
    """A Mul or Add by a constant that varies along nothing but axis 1 of a ``rank``-D value."""
    if not is_op(node, "Mul", "Add"):
        return None
    tensor = next((t for value in node.inputs if (t := _float32(value)) is not None), None)
    if tensor is None or len(tensor.shape) > rank:
        return None
    shape = (1,) * (rank - len(tensor.shape)) + tuple(tensor.shape.numpy())
    if tensor.size != shape[1] or shape[1] not in (1, channels):
        return None
    operand = np.broadcast_to(tensor.numpy().reshape(-1), channels).astype(np.float64)
    if not np.isfinite(operand).all() or (operand <= MASK_LEVEL).any():
        return None
    if node.op_type == "Mul":
        return _Affine(operand, np.zeros(channels))
    return _Affine(np.ones(channels), operand)


def _write(rewriter: Rewriter, node: ir.Node, index: int, array: Array) -> None:
    """Give one input new constant contents, leaving its other readers with the old ones."""
    old = input_at(node, index)
    if old is not None and is_private(old):
        set_constant(old, new_tensor(rewriter.model, array))
    else:
        stem = f"{node.name}_bias" if old is None else f"{old.name}_folded"
        rewriter.give(node, index, stem, np.asarray(array))
