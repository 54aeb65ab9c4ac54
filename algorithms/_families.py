"""Group the layers whose input channels can only be transformed together.

Layers that read one weight must agree, as the two branches of a merged decoder or a tied table and
its head do. So must the products that read one tensor, if they are to share its quantizer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable

import onnx_ir as ir

from nc_onnx.plugin import Layer, LayerKind, is_op


def by_weight(layers: Iterable[Layer]) -> dict[ir.Value, list[Layer]]:
    """The layers that read each initializer."""
    readers = defaultdict(list)
    for layer in layers:
        readers[layer.source].append(layer)
    return dict(readers)


def products_of(layers: Iterable[Layer]) -> list[Layer]:
    """The matrix products among `layers`."""
    return [layer for layer in layers if layer.kind is LayerKind.LINEAR]


def can_transform(readers: Collection[Layer]) -> bool:
    """Whether a weight's input channels may be transformed in place, if these readers undo it.

    They must be its only readers and agree on its axes. Some may be lookups, but not all.
    """
    source = next(iter(readers)).source
    turned = [node.outputs[0] for node in source.consumers() if is_op(node, "Transpose")]
    uses = sum(len(value.uses()) + value.is_graph_output() for value in (source, *turned))
    kinds = {layer.kind for layer in readers}
    return (
        uses == len(readers) + len(turned)
        and kinds - {LayerKind.TABLE} == {LayerKind.LINEAR}
        and len({layer.key for layer in readers}) == 1
        and all(layer.input_axis == -1 for layer in readers)
    )


def stored_input_axis(layer: Layer) -> int:
    """The axis of the layer's initializer, a matrix, that indexes its input channels."""
    _, (output_axis,) = layer.key
    return 1 - output_axis


def families(layers: Collection[Layer]) -> list[list[Layer]]:
    """Split layers into the groups that are connected by a common weight or a common input."""

    def links(layer: Layer) -> list[Hashable]:
        is_lookup = layer.kind is LayerKind.TABLE
        return [layer.source] if is_lookup else [layer.source, (layer.input, layer.node.graph)]

    linked = defaultdict(list)
    for layer in layers:
        for link in links(layer):
            linked[link].append(layer)
    found = []
    placed = set()
    for layer in layers:
        if layer in placed:
            continue
        family = [layer]
        placed.add(layer)
        for member in family:
            for link in links(member):
                family.extend(other for other in linked.pop(link, ()) if other not in placed)
                placed.update(family)
        found.append(family)
    return found
