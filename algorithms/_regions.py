"""Find the regions of a graph in which channel factors can be folded into constants.

Smoothing and equalization divide a layer's input channels by factors. That costs nothing at run
time if the nodes that write the input can take the division in their constants, and if every
other reader can undo it in its weight. A region is the set of tensors that change in this way.

Throughout, `trailing` counts the axes after a tensor's channel axis: 0 for the input of a matrix
product, and 2 for that of a 2-D Conv.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from nc_onnx.plugin import Layer, LayerKind, array_of, is_op, layers_of

from ._attention import path_from_values, values_behind
from ._norms import gain_and_shift, is_norm

# f(x / s) = f(x) / s holds for these, channel by channel.
_POINTWISE = ("Relu", "LeakyRelu", "Identity")
_SPATIAL = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_CHANNEL_NORMS = ("BatchNormalization", "InstanceNormalization")


def owns_weight(layer: Layer) -> bool:
    """Whether only this layer reads its weight, so that the weight can be changed in place."""
    source = layer.source
    return not layer.transposed and len(source.uses()) == 1 and not source.is_graph_output()


def is_private(layer: Layer) -> bool:
    """Whether the layer is a Conv or matrix product that shares its weight with nothing."""
    is_product = layer.kind in (LayerKind.CONV, LayerKind.LINEAR) and layer.input_axis != 0
    return is_product and owns_weight(layer)


def private_layer(node: ir.Node) -> Layer | None:
    """The node as a layer, if it is a Conv or matrix product with a weight of its own."""
    return next((layer for layer in layers_of(node) if is_private(layer)), None)


def trailing_axes(layer: Layer) -> int:
    """How many axes follow the channel axis in the layer's input and output."""
    return len(layer.shape) - 2


@dataclass
class Region:
    """Tensors whose channels can be rescaled together with no node added."""

    #: Each tensor, with how many axes follow its channel axis.
    tensors: dict[ir.Value, int] = field(default_factory=dict)
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    #: The other constants to divide: node, input index and trailing axes.
    constants: list[tuple[ir.Node, int, int]] = field(default_factory=list)
    #: Tensors that change too, but whose channels are split into attention heads.
    in_heads: list[ir.Value] = field(default_factory=list)


class RegionFinder:
    """Finds the region around a layer's input.

    It remembers its searches, since all the layers on one residual stream would repeat them.

    Args:
        shared: Products that may read a region although they share their weights.
    """

    def __init__(self, shared: Iterable[Layer] = ()) -> None:
        self._shared = {layer.node: layer for layer in shared}
        self._found: dict[ir.Node, Region] = {}
        self._hopeless: set[tuple[ir.Value, int]] = set()

    def find(self, layer: Layer) -> Region | None:
        """The region around a layer's input, or None if rescaling it would change the model."""
        if layer.node not in self._found:
            region = Region()
            doomed = set[tuple[ir.Value, int]]()
            if not (self._grow(region, layer, doomed) and _is_exact(region, layer)):
                self._hopeless.update(doomed)
                return None
            self._found.update((reader.node, region) for reader in region.readers)
        return self._found[layer.node]

    def _grow(self, region: Region, layer: Layer, doomed: set[tuple[ir.Value, int]]) -> bool:
        """Add to `region` all that is connected to the layer's input. Returns whether that worked.

        `doomed` collects the tensors from which another search would fail if this one does.
        """
        channels = _input_channels(layer)
        stack = [(layer.input, trailing_axes(layer), False)]
        while stack:
            value, trailing, past_product = stack.pop()
            if region.tensors.get(value) == trailing:
                continue
            # Broadcasting between ranks lines the channels up with some other axis.
            is_misaligned = value in region.tensors or (
                trailing and value.shape is not None and len(value.shape) != trailing + 2
            )
            if is_misaligned or value.is_graph_output() or (value, trailing) in self._hopeless:
                return False
            region.tensors[value] = trailing
            if not past_product:  # from there, the product's other side might take the factor
                doomed.add((value, trailing))
            if (sources := _absorb(region, value, trailing, channels)) is None:
                return False
            stack.extend((*source, past_product) for source in sources)
            for node, index in value.uses():
                reader = self._shared.get(node) or private_layer(node)
                if reader is not None and index == 0 and trailing_axes(reader) == trailing:
                    region.readers.append(reader)
                elif (after := _passes_through(node, index, trailing)) is not None:
                    stack.append((node.outputs[0], after, past_product or is_op(node, "Mul")))
                elif index == trailing == 0 and (path := path_from_values(node, channels)):
                    region.in_heads.extend(path[:-1])
                    stack.append((path[-1], 0, past_product))
                elif not is_op(node, "Shape"):
                    return False
        return True


def _is_exact(region: Region, layer: Layer) -> bool:
    """Whether each Mul takes the factor on one side only, and all readers have equal widths."""
    divided = {(node, index) for node, index, _ in region.constants}
    for node in (value.producer() for value in region.tensors):
        if node is not None and is_op(node, "Mul"):
            sides = (v in region.tensors or (node, i) in divided for i, v in enumerate(node.inputs))
            if sum(sides) != 1:
                return False
    return all(_input_channels(reader) == _input_channels(layer) for reader in region.readers)


def _input_channels(layer: Layer) -> int:
    return layer.shape[1] * layer.groups if layer.kind is LayerKind.CONV else layer.columns


def _passes_through(node: ir.Node, index: int, trailing: int) -> int | None:
    """The trailing axes of the node's output if scaling this input scales it alike, or None."""
    if is_op(node, "Add", "Sub", "Mul"):
        return trailing
    if index:
        return None
    if is_op(node, *_POINTWISE) or (trailing and is_op(node, *_SPATIAL) and len(node.outputs) == 1):
        return trailing
    if is_op(node, "Reshape"):
        return 0 if not trailing and _feeds_only_products(node.outputs[0]) else None
    source = node.inputs[0].producer() if node.inputs[0] is not None else None
    if is_op(node, "Flatten") and is_op(source, "GlobalAveragePool", "GlobalMaxPool"):
        return 0 if node.attributes.get_int("axis", 1) == 1 else None
    if (
        is_op(node, "Pad")
        and len(node.inputs) in (2, 3)
        and (pads := array_of(node.inputs[1])) is not None
    ):
        fill = array_of(node.inputs[2]) if len(node.inputs) > 2 and node.inputs[2] else np.zeros(1)
        keeps_channels = not pads.reshape(2, -1)[:, -1 - trailing].any()
        return trailing if keeps_channels and fill is not None and not fill.any() else None
    if is_op(node, "ReduceMean") and trailing:
        listed = array_of(node.inputs[1]) if len(node.inputs) > 1 else None
        axes = node.attributes.get_ints("axes", []) if listed is None else listed.tolist()
        if sorted(axis % (trailing + 2) for axis in axes) == list(range(2, trailing + 2)):
            return trailing if node.attributes.get_int("keepdims", 1) else 0
    return None


def _feeds_only_products(value: ir.Value) -> bool:
    """Whether only matrix products read the tensor.

    A region's writers and readers have equally many channels, so a Reshape to it keeps rows whole.
    """
    readers = [node for node in value.consumers() if not is_op(node, "Shape")]
    kinds = {layer.kind for node in readers for layer in layers_of(node)}
    return kinds == {LayerKind.LINEAR} and all(map(layers_of, readers))


def _absorb(
    region: Region, value: ir.Value, trailing: int, channels: int
) -> list[tuple[ir.Value, int]] | None:
    """Record in `region` how the producer of `value` takes the factor.

    Returns the producer's inputs that must be scaled in turn, or None if it cannot take it.
    """
    node = value.producer()
    if node is None or value is not node.outputs[0]:
        return None
    constants = [i for i, operand in enumerate(node.inputs) if array_of(operand) is not None]
    if (writer := private_layer(node)) is not None:
        has_bias = len(node.inputs) > 2 and node.inputs[2] is not None
        if (trailing_axes(writer), writer.rows) != (trailing, channels) or (
            has_bias and 2 not in constants
        ):
            return None
        region.writers.append(writer)
        region.constants.extend([(node, 2, 0)] * has_bias)
        return []
    has_channel_gains = is_op(node, *_CHANNEL_NORMS) if trailing else is_norm(node)
    if has_channel_gains:
        affine = [index for index in gain_and_shift(node) if index is not None]
        if node.attributes.get_int("axis", -1) != -1 or not set(affine) <= set(constants):
            return None
        if np.shape(np.asarray(array_of(node.inputs[affine[0]])))[-1:] != (channels,):
            return None  # one channel, which a later sum broadcasts
        region.constants.extend((node, index, 0) for index in affine)
        return []
    if is_op(node, "Add", "Sub", "Mul"):
        return _absorb_arithmetic(region, node, constants, trailing, channels)
    source = node.inputs[0] if node.inputs else None
    if source is None:
        return None
    if not trailing and (values := values_behind(node, channels)) is not None:
        return [(values, 0)]
    # Flattening or averaging a feature map drops axes, so the source may have more of them.
    is_known = source in region.tensors
    for before in [region.tensors[source]] if is_known else [trailing, _rank(source) - 2]:
        if before >= 0 and _passes_through(node, 0, before) == trailing:
            return [(source, before)]
    return None


def _rank(value: ir.Value) -> int:
    return 0 if value.shape is None else len(value.shape)


def _absorb_arithmetic(
    region: Region, node: ir.Node, constants: list[int], trailing: int, channels: int
) -> list[tuple[ir.Value, int]] | None:
    """`_absorb` for Add and Sub, which scale both operands, and Mul, which scales one."""
    operands = [v for i, v in enumerate(node.inputs) if v is not None and i not in constants]
    if node.op_type != "Mul":
        region.constants.extend((node, index, trailing) for index in constants)
        return [(value, trailing) for value in operands]
    if joined := [value for value in operands if value in region.tensors]:
        return [(joined[0], trailing)]
    # A scalar factor is left alone: onnxruntime's fusions, such as Gelu, recognise it.
    gain = array_of(node.inputs[constants[0]]) if constants else None
    if gain is not None and gain.size == channels and (trailing or gain.shape[-1:] == (channels,)):
        region.constants.append((node, constants[0], trailing))
        return []
    for value in operands:
        if len(value.uses()) == 1 and _is_layer_output(value):
            return [(value, trailing)]
    return None


def _is_layer_output(value: ir.Value) -> bool:
    node = value.producer()
    nearby = [] if node is None else [node, *node.predecessors()]
    return any((layer := private_layer(other)) and layer.output is value for other in nearby)
