"""Divide a tensor's channels by positive factors, and multiply them back in the next weights."""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import partial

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
    changed_by_rows,
    name_of,
)

from ._families import products_of, stored_input_axis
from ._regions import Region, RegionFinder, trailing_axes


def channel_need(layer: Layer) -> Need:
    """The request for per-channel statistics of the layer's input."""
    return Need(name_of(layer.input), "channels", layer.input_axis)


def by_input_channel(layer: Layer) -> Array:
    """The weight as [groups, outputs per group, inputs per group, kernel positions]."""
    positions = int(np.prod(layer.shape[2:]))
    return layer.matrix().reshape(layer.groups, layer.rows // layer.groups, -1, positions)


def input_channel_peaks(layer: Layer) -> Array:
    """The largest weight magnitude that multiplies each input channel."""
    weight = by_input_channel(layer)
    peaks: Array = np.maximum(weight.max(axis=(1, 3)), -weight.min(axis=(1, 3))).ravel()
    return peaks


def _times(factors: Array, axis: int, part: Array, rows: slice) -> Array:
    """Multiply some rows of a stored matrix by a factor for each place along `axis`."""
    product: Array = part * (factors if axis else factors[rows, None])
    return product


class Rescaler:
    """Applies channel factors to a model, and updates the calibration statistics to match.

    Args:
        context: Holds the model to edit.
        shared: Weights that several layers read. Each is multiplied once, for all those layers.
    """

    def __init__(self, context: Context, shared: Container[ir.Value] = ()) -> None:
        self._context = context
        self._editor = GraphEditor(context.model)
        self._shared = shared
        self._multiplied: set[ir.Value] = set()

    def fold(self, region: Region, factors: Array) -> None:
        """Divide the region's channels by `factors` in its constants, with no node added."""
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
        if region.in_heads:
            self._context.calibrator.changed(factors.tobytes().hex(), map(name_of, region.in_heads))

    def insert(self, layers: list[Layer], factors: Array) -> None:
        """Put one Mul before layers that read the same tensor in the same scope."""
        factors = factors.astype(np.float32)
        editor = self._editor
        source = name_of(layers[0].input)
        inverse = (1 / factors).reshape(-1, *[1] * trailing_axes(layers[0]))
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
        """Multiply the layers' input channels in their weights."""
        for layer in layers:
            if layer.kind is LayerKind.CONV:
                scaled = by_input_channel(layer) * factors.reshape(layer.groups, 1, -1, 1)
                matrix = scaled.reshape(layer.rows, -1)
                self._context.set_constant(layer.node, 1, layer.from_matrix(matrix))
            elif layer.source not in self._multiplied:
                if layer.source in self._shared:
                    self._multiplied.add(layer.source)
                change = partial(_times, factors, stored_input_axis(layer))
                weight = np.asarray(array_of(layer.source))
                product = changed_by_rows(self._context.model, weight, change)
                layer.source.const_value = ir.Tensor(product, name=layer.source.name)

    def restore(self, lookup: Layer, factors: Array) -> None:
        """Divide the rows that a lookup reads from a table whose columns were multiplied."""
        editor = self._editor
        rows = name_of(lookup.node.outputs[0])
        inverse = editor.constant(f"{rows}_smooth_scale", 1 / factors.astype(np.float32))
        editor.beside(lookup.node)
        editor.write("Mul", [editor.divert(rows, "_smoothed"), inverse], [rows])

    def finish(self) -> None:
        """Add the Muls that `insert` queued to the graph."""
        self._editor.commit()


#: Chooses the factors of layers that must share them, or None to leave the layers alone. The
#: second argument is their region, or None if the factors would cost a Mul.
ChooseFactors = Callable[[list[Layer], Region | None], Array | None]


#: Layers that would get one Mul, and its factors.
Proposal = tuple[list[Layer], Array]


def rescale_inputs(
    context: Context,
    layers: list[Layer],
    choose: ChooseFactors,
    folding: bool,
    per_layer: bool = False,
    instead: Callable[[list[Proposal]], list[Proposal]] = list,
) -> None:
    """Rescale the layers' inputs: in the operators before where that is exact, else with a Mul.

    Args:
        context: Holds the model to edit.
        layers: The layers whose inputs may be rescaled.
        choose: Gives the factors for each group of layers.
        folding: Whether factors may be folded into constants. If not, each group gets a Mul.
        per_layer: Give each layer its own Mul, even where several read one tensor.
        instead: Sees the proposed Muls, and returns those that it has not made unnecessary.
    """
    rescaler = Rescaler(context)
    finder = RegionFinder()
    waiting = {layer.node: layer for layer in layers}
    refused: set[ir.Node] = set()
    for layer in layers if folding else ():
        if layer.node not in waiting or layer.node in refused:
            continue
        if (region := finder.find(layer)) is None:
            continue
        if any(reader.node not in waiting for reader in region.readers):
            refused.update(reader.node for reader in region.readers)
            continue
        readers = [waiting.pop(reader.node) for reader in region.readers]
        if (factors := choose(readers, region)) is not None:
            rescaler.fold(region, factors)
    unfolded: dict[object, list[Layer]] = {}
    for layer in waiting.values():
        key = layer if per_layer else (layer.input, layer.input_axis, layer.node.graph)
        unfolded.setdefault(key, []).append(layer)
    proposed = [(g, f) for g in unfolded.values() if (f := choose(g, None)) is not None]
    remaining = instead(proposed)
    rescaler = Rescaler(context)  # `instead` may have edited the graph
    for group, factors in remaining:
        rescaler.insert(group, factors)
    rescaler.finish()


def rescale_families(
    context: Context, families: list[list[Layer]], choose: ChooseFactors, folding: bool
) -> None:
    """Rescale layers that share weights, with one set of factors for each family.

    Args:
        context: Holds the model to edit.
        families: The groups of layers that common weights or inputs connect.
        choose: Gives the factors for the matrix products of a family.
        folding: Whether factors may be folded into constants. If not, each input gets a Mul.
    """
    rescaler = Rescaler(context, {layer.source for family in families for layer in family})
    for family in families:
        products = products_of(family)
        finder = RegionFinder(products)
        regions: list[Region] = []
        unfolded: dict[object, list[Layer]] = {}
        nodes = {layer.node for layer in products}
        for layer in products:
            region = finder.find(layer) if folding else None
            if region is None or any(reader.node not in nodes for reader in region.readers):
                unfolded.setdefault((layer.input, layer.node.graph), []).append(layer)
            elif all(region is not other for other in regions):
                regions.append(region)
        factors = choose(products, None if unfolded else regions[0])
        if factors is None:
            continue
        for region in regions:
            rescaler.fold(region, factors)
        for group in unfolded.values():
            rescaler.insert(group, factors)
        for lookup in (layer for layer in family if layer.kind is LayerKind.TABLE):
            rescaler.restore(lookup, factors)
    rescaler.finish()


def tamed(factors: Array, live: Array) -> Array:
    """Centre the factors on 1 and limit their spread. Channels that are not `live` get 1."""
    if not live.any():
        return np.ones(len(factors))
    centred = factors / np.exp(np.log(factors[live]).mean())
    return np.where(live, np.clip(centred, 1e-3, 1e3), 1.0)
