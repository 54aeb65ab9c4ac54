"""Layers: a node with one of its constant weights, seen as a matrix of output channels."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import (
    MASK_LEVEL,
    array_of,
    dims_of,
    input_at,
    is_op,
    name_of,
    sole_consumer,
)
from nc_onnx.numerics.grid import Array
from nc_onnx.ops.table import operator_of

# Narrower Gather tables hold coordinates, such as anchor boxes, and not embeddings.
_SMALLEST_EMBEDDING = 8
#: A key in Value.meta. It marks a constant that is to be stored as integers although the operator
#: table does not list it as a weight.
LOOSE = "nc_onnx.loose"
#: Another such key. It is true if those constants are so little of the float model that fewer than
#: 8 bits would not be worth their error.
MINOR = "nc_onnx.minor"
# At least this many values of such a constant share a scale.
_SHORTEST_ROW = 32
_HOLDS_MASK = "nc_onnx.holds_mask"


class LayerKind(Enum):
    """What a layer does with its weight."""

    CONV = auto()
    #: A MatMul or Gemm that multiplies activations by a 2-D weight on the right.
    LINEAR = auto()
    #: A Gather from an embedding table.
    TABLE = auto()
    OTHER = auto()


@dataclass(frozen=True, eq=False)
class Layer:
    """A node together with one of its constant weights.

    Attributes:
        node: The node.
        index: The input of the node that reads the weight.
        source: The initializer that holds the weight.
        transposed: Whether a 2-D Transpose lies between `source` and the node.
        axis: A channel axis that overrides the operator table's.
        loose: Whether the operator table does not list this input as a weight. Such a constant can
            be stored as integers, but the node computes in float.
    """

    node: ir.Node
    index: int
    source: ir.Value
    transposed: bool
    axis: int | None = None
    loose: bool = False

    @property
    def name(self) -> str:
        """The node's name."""
        return name_of(self.node)

    @property
    def shape(self) -> tuple[int, ...]:
        """The weight's shape as the node sees it."""
        assert self.source.const_value is not None
        stored = dims_of(self.source.const_value)
        return stored[::-1] if self.transposed else stored

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes of `shape` that index output channels. A vector has none."""
        rank = len(self.shape)
        if self.axis is not None:
            return (self.axis % rank,)
        if self.loose:
            long_enough = (a for a in range(rank) if math.prod(self.shape[a:]) >= _SHORTEST_ROW)
            return tuple(range(max(long_enough, default=0)))
        axes = operator_of(self.node).channel_axes(self.node, self.index)
        return tuple(axis % rank for axis in axes) if rank > 1 else ()

    @property
    def order(self) -> tuple[int, ...]:
        """The permutation that brings the channel axes to the front."""
        axes = self.axes
        return (*axes, *(axis for axis in range(len(self.shape)) if axis not in axes))

    @property
    def rows(self) -> int:
        """The number of output channels."""
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def columns(self) -> int:
        """The number of weights in each output channel."""
        return self.size // self.rows

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def key(self) -> tuple[str, tuple[int, ...]]:
        """Identifies the matrix. A tied embedding and output layer, for example, share a key."""
        axes = tuple(1 - axis for axis in self.axes) if self.transposed else self.axes
        return name_of(self.source), axes

    @property
    def kind(self) -> LayerKind:
        op_type = "" if self.loose else self.node.op_type
        if op_type == "Conv":
            return LayerKind.CONV
        if op_type in ("MatMul", "Gemm") and self.index == 1 and len(self.shape) == 2:
            return LayerKind.LINEAR
        return LayerKind.TABLE if op_type == "Gather" else LayerKind.OTHER

    @property
    def groups(self) -> int:
        """A Conv's number of groups, and 1 for any other layer."""
        return self.node.attributes.get_int("group", 1) if self.kind is LayerKind.CONV else 1

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.groups == self.rows and self.shape[1] == 1

    @property
    def is_tied(self) -> bool:
        """Whether the weight is both an embedding table and another operator's matrix."""
        readers = {consumer.op_type for consumer in self.source.consumers()}
        return not self.loose and "Gather" in readers and len(readers) > 1

    @property
    def in_subgraph(self) -> bool:
        return self.node.graph is not None and not self.node.graph.opset_imports

    @property
    def input(self) -> ir.Value:
        """The activation that the weight is applied to. For a table, it is the indices."""
        value = input_at(self.node, 0 if self.index else 1) or self.node.inputs[0]
        assert value is not None
        return value

    @property
    def input_axis(self) -> int:
        """The axis of `input` that holds its channels."""
        if self.kind is LayerKind.CONV:
            return 1
        return 0 if self.node.attributes.get_int("transA", 0) else -1

    @property
    def bias_slot(self) -> tuple[ir.Node, int] | None:
        """The node and input of a constant per-channel bias: this node, or a MatMul's Add."""
        slot = None
        if (index := operator_of(self.node).bias) is not None and self.index == 1:
            slot = self.node, index
        elif self.kind is LayerKind.LINEAR:
            add = sole_consumer(self.node.outputs[0])
            if add is not None and is_op(add, "Add") and add.graph is self.node.graph:
                slot = add, int(add.inputs[0] is self.node.outputs[0])
        bias = array_of(input_at(*slot)) if slot else None
        return slot if bias is not None and bias.shape == (self.rows,) else None

    @property
    def bias(self) -> Array | None:
        slot = self.bias_slot
        return array_of(input_at(*slot)) if slot else None

    @property
    def output(self) -> ir.Value:
        """The layer's result, after the bias is added."""
        slot = self.bias_slot
        return (slot[0] if slot else self.node).outputs[0]

    def matrix(self) -> Array:
        """Return the weight as [rows, columns]. It is read-only, and a view where possible."""
        stored = array_of(self.source)
        assert stored is not None
        weight = stored.T if self.transposed else stored
        return weight.transpose(self.order).reshape(self.rows, -1)

    def from_matrix(self, matrix: Array) -> Array:
        """Convert an array in the layout of `matrix()` back to the one that the node reads."""
        permuted = matrix.reshape([self.shape[axis] for axis in self.order])
        return permuted.transpose(np.argsort(self.order))


def layer_at(node: ir.Node, index: int) -> Layer | None:
    """Return the layer for input `index` of a node, or None unless it is a float32 constant."""
    value = input_at(node, index)
    producer = value.producer() if value is not None else None
    transposed = producer is not None and is_op(producer, "Transpose")
    if producer is not None and transposed:
        swaps = list(producer.attributes.get_ints("perm", [1, 0])) == [1, 0]
        value = producer.inputs[0] if swaps else None
    tensor = value.const_value if value is not None else None
    if value is None or tensor is None or tensor.dtype != ir.DataType.FLOAT:
        return None
    if 0 in (dims := dims_of(tensor)) or (transposed and len(dims) != 2):
        return None
    return Layer(node, index, value, transposed)


def layers_of(node: ir.Node) -> list[Layer]:
    """Return a layer for each of a node's quantizable weights.

    Args:
        node: Any node.

    Returns:
        The layers. Most operators have one at most, and a recurrent one has two.
    """
    layers = [layer for index in operator_of(node).weights if (layer := layer_at(node, index))]
    if node.op_type == "Gather":
        layers = [layer for layer in layers if _is_embedding(layer)]
    if layers:
        return layers[:1] if node.op_type in ("MatMul", "Gemm") else layers
    return [
        Layer(node, index, value, False, loose=True)
        for index, value in enumerate(node.inputs)
        if value is not None and value.const_value is not None and LOOSE in value.meta
    ]


def find_layers(model: ir.Model) -> list[Layer]:
    """Return every layer of the model and its subgraphs, in graph order."""
    return [layer for node in all_nodes(model) for layer in layers_of(node)]


def _is_embedding(layer: Layer) -> bool:
    is_lookup = len(layer.shape) == 2 and layer.node.attributes.get_int("axis", 0) in (0, -2)
    if not is_lookup or layer.columns < _SMALLEST_EMBEDDING:
        return False
    # Rotary sines and cosines are tables too. They only ever multiply activations.
    value = layer.node.outputs[0]
    while (mover := sole_consumer(value)) and is_op(mover, "Unsqueeze", "Reshape", "Transpose"):
        value = mover.outputs[0]
    readers = value.consumers()
    is_rotary = bool(readers) and all(
        is_op(reader, "Mul") and all(array_of(operand) is None for operand in reader.inputs)
        for reader in readers
    )
    return not is_rotary and not any(map(needs_exact_values, readers)) and not _holds_mask(layer)


def needs_exact_values(node: ir.Node) -> bool:
    """Whether a small error in the node's input can change its result by a whole step."""
    if is_op(node, "Cast"):
        return not ir.DataType(node.attributes["to"].as_int()).is_floating_point()
    return is_op(node, "Equal", "Floor", "Ceil", "Round", "Mod", "NonZero")


def _holds_mask(layer: Layer) -> bool:
    # Layers are looked up often, and a table is too big to read each time.
    meta = layer.source.meta
    tensor = layer.source.const_value
    assert tensor is not None
    if _HOLDS_MASK not in meta:
        meta[_HOLDS_MASK] = bool(tensor.numpy().min() <= MASK_LEVEL)
    return bool(meta[_HOLDS_MASK])
