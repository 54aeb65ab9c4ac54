"""Keep tied weights tied."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from nc_onnx.config import WeightFormat
from nc_onnx.ops.layers import Layer, LayerKind, find_layers
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan


def tables_by_head(layers: list[Layer]) -> dict[str, list[Layer]]:
    """The embedding tables that share each matrix product's weight, by that product's name."""
    heads = {x.key: x.name for x in layers if x.is_tied and x.kind is LayerKind.LINEAR}
    tables: dict[str, list[Layer]] = {}
    for layer in layers:
        if layer.kind is LayerKind.TABLE and layer.key in heads:
            tables.setdefault(heads[layer.key], []).append(layer)
    return tables


def keep_tied(model: ir.Model, plan: Plan) -> None:
    """An embedding table follows the layer that shares its weight, so that one copy is stored."""
    nodes = plan.nodes
    for name, tables in tables_by_head(find_layers(model)).items():
        head = nodes.get(name)
        for layer in filter(plan.weight_spec, tables):
            if head is None or head.weight is None or head.pair_on_weight:
                nodes[layer.name] = NodePlan(Mode.FLOAT, reason="tied to a weight stored in float")
                continue
            nodes[layer.name] = table_form(nodes[layer.name], head)


def table_form(table: NodePlan, head: NodePlan) -> NodePlan:
    """The form in which a table reads the integers of a matrix product."""
    storage = head.storage if head.mode is Mode.WEIGHT_ONLY else WeightFormat.DequantizeLinear
    return replace(table, weight=head.weight, storage=storage)
