"""Divide a tensor's channels by positive factors, and multiply them back in the next weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from nc_onnx.plugin import (
    Array,
    Context,
    GraphEditor,
    Layer,
    LayerKind,
    Need,
    array_of,
    is_op,
    layers_of,
    name_of,
)

# f(x / s) = f(x) / s holds for these, channel by channel.
_POINTWISE = ("Relu", "LeakyRelu", "Identity")
_SPATIAL = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_LAST_AXIS_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_CHANNEL_NORMS = ("BatchNormalization", "InstanceNormalization")


def channel_need(layer: Layer) -> Need:
    return Need(name_of(layer.input), "channels", layer.input_axis)


def is_private(layer: Layer) -> bool:
    """Whether the layer is a Conv or matrix product that shares its weight with nothing."""
    is_product = layer.kind in (LayerKind.CONV, LayerKind.LINEAR) and layer.input_axis != 0
    return is_product and not layer.transposed and len(layer.source.uses()) == 1


def private_layer(node: ir.Node) -> Layer | None:
    return next((layer for layer in layers_of(node) if is_private(layer)), None)


def by_input_channel(layer: Layer) -> Array:
    """The weight as [groups, outputs per group, inputs per group, kernel positions]."""
    positions = int(np.prod(layer.shape[2:]))
    return layer.matrix().reshape(layer.groups, layer.rows // layer.groups, -1, positions)


def input_channel_peaks(layer: Layer) -> Array:
    weight = by_input_channel(layer)
    peaks: Array = np.maximum(weight.max(axis=(1, 3)), -weight.min(axis=(1, 3))).ravel()
    return peaks


def _trailing_axes(layer: Layer) -> int:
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


def find_region(layer: Layer) -> Region | None:
    """The region around a layer's input, or None if rescaling it would change the model."""
    region, channels = Region(), len(input_channels(layer))
    stack = [(layer.input, _trailing_axes(layer))]
    while stack:
        value, trailing = stack.pop()
        if value in region.tensors:
            continue
        region.tensors[value] = trailing
        sources = None if value.is_graph_output() else _absorb(region, value, trailing, channels)
        if sources is None:
            return None
        stack.extend(sources)
        for node, index in value.uses():
            reader = private_layer(node)
            if reader is not None and index == 0 and _trailing_axes(reader) == trailing:
                region.readers.append(reader)
            elif (after := _passes_through(node, index, trailing)) is not None:
                stack.append((node.outputs[0], after))
            elif not is_op(node, "Shape"):
                return None
    # Both sides of a product cannot take the factor, and broadcasting would mix channels.
    products = (value.producer() for value in region.tensors)
    if any(is_op(p, "Mul") and p and all(v in region.tensors for v in p.inputs) for p in products):
        return None
    return region if all(len(input_channels(r)) == channels for r in region.readers) else None


def input_channels(layer: Layer) -> range:
    return range(layer.shape[1] * layer.groups if layer.kind is LayerKind.CONV else layer.columns)


def _passes_through(node: ir.Node, index: int, trailing: int) -> int | None:
    """The output's trailing axes, if scaling this input scales the output alike."""
    if is_op(node, "Add", "Sub", "Mul"):
        return trailing
    if index:
        return None
    if is_op(node, *_POINTWISE) or (trailing and is_op(node, *_SPATIAL) and len(node.outputs) == 1):
        return trailing
    source = node.inputs[0].producer() if node.inputs[0] is not None else None
    if is_op(node, "Flatten") and is_op(source, "GlobalAveragePool", "GlobalMaxPool"):
        return 0 if node.attributes.get_int("axis", 1) == 1 else None
    if (
        is_op(node, "Pad")
        and len(node.inputs) <= 3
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


def _absorb(
    region: Region, value: ir.Value, trailing: int, channels: int
) -> list[tuple[ir.Value, int]] | None:
    """Record how `value`'s producer takes the factor. Returns the inputs that must take it."""
    node = value.producer()
    if node is None:
        return None
    constants = [i for i, operand in enumerate(node.inputs) if array_of(operand) is not None]
    if (writer := private_layer(node)) is not None:
        has_bias = len(node.inputs) > 2 and node.inputs[2] is not None
        if (_trailing_axes(writer), writer.rows) != (trailing, channels) or (
            has_bias and 2 not in constants
        ):
            return None
        region.writers.append(writer)
        region.constants.extend([(node, 2, 0)] * has_bias)
        return []
    if is_op(node, *_CHANNEL_NORMS) if trailing else is_op(node, *_LAST_AXIS_NORMS):
        affine = [index for index in (1, 2) if index < len(node.inputs) and node.inputs[index]]
        if node.attributes.get_int("axis", -1) != -1 or not set(affine) <= set(constants):
            return None
        region.constants.extend((node, index, 0) for index in affine)
        return []
    if is_op(node, "Add", "Sub", "Mul"):
        return _absorb_arithmetic(region, node, constants, trailing, channels)
    source = node.inputs[0] if node.inputs else None
    if source is None:
        return None
    for before in (
        [region.tensors[source]] if source in region.tensors else (trailing, _rank(source) - 2)
    ):
        if before >= 0 and _passes_through(node, 0, before) == trailing:
            return [(source, before)]
    return None


def _rank(value: ir.Value) -> int:
    return 0 if value.shape is None else len(value.shape)


def _absorb_arithmetic(
    region: Region, node: ir.Node, constants: list[int], trailing: int, channels: int
) -> list[tuple[ir.Value, int]] | None:
    operands = [v for i, v in enumerate(node.inputs) if v is not None and i not in constants]
    if node.op_type != "Mul":
        region.constants.extend((node, index, trailing) for index in constants)
        return [(value, trailing) for value in operands]
    if joined := [value for value in operands if value in region.tensors]:
        return [(joined[0], trailing)]
    # A scalar factor is left alone: onnxruntime's fusions, such as Gelu, recognise it.
    gain = array_of(node.inputs[constants[0]]) if constants else None
    if gain is not None and gain.size == channels:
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


class Rescaler:
    """Applies factors to a model, and keeps the calibration statistics true."""

    def __init__(self, context: Context) -> None:
        self._context, self._editor = context, GraphEditor(context.model)

    def fold(self, region: Region, factors: Array) -> None:
        factors = factors.astype(np.float32)
        for layer in region.writers:
            self._context.set_constant(
                layer.node, 1, layer.from_matrix(layer.matrix() / factors[:, None])
            )
        for node, index, trailing in region.constants:
            divided = array_of(node.inputs[index]) / factors.reshape(-1, *[1] * trailing)
            self._context.set_constant(node, index, divided)
        self._multiply_inputs(region.readers, factors)
        for value in region.tensors:
            self._context.calibrator.rescaled(name_of(value), 1 / factors)

    def insert(self, layers: list[Layer], factors: Array) -> None:
        """Put one Mul before layers that read the same tensor in the same scope."""
        factors, editor, source = factors.astype(np.float32), self._editor, name_of(layers[0].input)
        inverse = (1 / factors).reshape(-1, *[1] * _trailing_axes(layers[0]))
        editor.beside(layers[0].node)
        smoothed = editor.add(
            "Mul",
            [source, editor.constant(f"{source}_smooth_scale", inverse)],
            f"{source}_smooth_output",
            name=f"{source}_smooth_mul",
        )
        for layer in layers:
            editor.rewire(layer.node, 0, smoothed)
        self._multiply_inputs(layers, factors)
        self._context.calibrator.rescaled(smoothed, 1 / factors, source)

    def _multiply_inputs(self, layers: list[Layer], factors: Array) -> None:
        for layer in layers:
            scaled = by_input_channel(layer) * factors.reshape(layer.groups, 1, -1, 1)
            self._context.set_constant(
                layer.node, 1, layer.from_matrix(scaled.reshape(layer.rows, -1))
            )

    def finish(self) -> None:
        self._editor.commit()


#: Given layers that take the same factors, and their region unless a Mul is added: the factors.
ChooseFactors = Callable[[list[Layer], Region | None], Array | None]


def rescale_inputs(
    context: Context,
    layers: list[Layer],
    choose: ChooseFactors,
    folding: bool,
    per_layer: bool = False,
) -> None:
    """Rescale the layers' inputs: in the operators before where that is exact, else with a Mul."""
    rescaler, waiting = Rescaler(context), dict.fromkeys(layer.node for layer in layers)
    by_node = {layer.node: layer for layer in layers}
    unfolded: dict[object, list[Layer]] = {}
    for layer in layers:
        if layer.node not in waiting:
            continue
        region = find_region(layer) if folding else None
        if region is None or any(reader.node not in waiting for reader in region.readers):
            key = layer if per_layer else (layer.input, layer.input_axis, layer.node.graph)
            unfolded.setdefault(key, []).append(layer)
            continue
        for reader in region.readers:
            del waiting[reader.node]
        if (
            factors := choose([by_node[reader.node] for reader in region.readers], region)
        ) is not None:
            rescaler.fold(region, factors)
    for group in unfolded.values():
        if (factors := choose(group, None)) is not None:
            rescaler.insert(group, factors)
    rescaler.finish()


def tamed(factors: Array, live: Array) -> Array:
    """Factors centred on 1 and within a safe spread. Channels that are not `live` keep 1."""
    if not live.any():
        return np.ones(len(factors))
    centred = factors / np.exp(np.log(factors[live]).mean())
    return np.where(live, np.clip(centred, 1e-3, 1e3), 1.0)
