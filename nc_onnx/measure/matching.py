"""Find the node of a quantized graph that does each float layer's work, for any quantizer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

import onnx_ir as ir

from nc_onnx.graph.values import input_at, name_of, stored_constant
from nc_onnx.ops.integer_ops import DECODING, integer_op
from nc_onnx.ops.layers import Layer, layers_of
from nc_onnx.ops.quantized import original_node_name, original_tensor_name
from nc_onnx.ops.table import operator_of

_FLOAT_FAMILIES = {"FusedConv": "Conv", "Gemm": "MatMul"}


def _family(node: ir.Node) -> str:
    return integer_op(node).family or _FLOAT_FAMILIES.get(node.op_type, node.op_type)


def _weight(node: ir.Node) -> ir.Value | None:
    indices = integer_op(node).weights or operator_of(node).weights or (1,)
    return stored_constant(input_at(node, indices[0]), DECODING)


def _weight_count(node: ir.Node) -> int:
    if integer_op(node).is_packed:
        return node.attributes.get_int("K", 0) * node.attributes.get_int("N", 0)
    weight = _weight(node)
    tensor = ir.convenience.get_const_tensor(weight) if weight is not None else None
    return 0 if tensor is None else tensor.size


def first_layers(model: ir.Model) -> list[Layer]:
    """Return the first layer of each node that has a constant weight."""
    return [layers[0] for node in model.graph.all_nodes() if (layers := layers_of(node))]


def match_layers(
    layers: list[Layer], quantized: ir.Model, origins: Mapping[str, str] | None = None
) -> dict[str, ir.Node]:
    """Find the quantized node of each float layer.

    Args:
        layers: The float model's layers.
        quantized: The quantized model.
        origins: The original name of each renamed node, which is known for our own models. Without
            it, nodes are matched by name, then by their weight's name, then by size and order.

    Returns:
        The nodes by layer name. A layer without a match is left out.
    """
    names = {layer.name for layer in layers}
    families = {_family(layer.node) for layer in layers}
    nodes = [node for node in quantized.graph.all_nodes() if _family(node) in families]
    if origins is not None:
        known = {origins.get(name_of(node), name_of(node)): node for node in nodes}
        return {name: node for name, node in known.items() if name in names}
    clues: list[tuple[Callable[[Layer], Hashable], Callable[[ir.Node], Hashable]]] = [
        (lambda layer: layer.name, lambda node: original_node_name(name_of(node), names)),
        (lambda layer: layer.source.name, lambda n: original_tensor_name(name_of(_weight(n)))),
        (lambda layer: layer.size, _weight_count),
    ]
    matches: dict[str, ir.Node] = {}
    for of_layer, of_node in clues:
        taken = set(matches.values())
        wanted = _grouped(
            ((_family(layer.node), of_layer(layer)), layer.node)
            for layer in layers
            if layer.name not in matches
        )
        offered = _grouped(((_family(n), of_node(n)), n) for n in nodes if n not in taken)
        for key, originals in wanted.items():
            if len(originals) == len(found := offered.get(key, [])):
                matches.update(zip(map(name_of, originals), found, strict=True))
    return matches


def _grouped(pairs: Iterable[tuple[Hashable, ir.Node]]) -> Mapping[Hashable, list[ir.Node]]:
    groups = defaultdict(list)
    for key, node in pairs:
        groups[key].append(node)
    return groups
