"""Keep tied weights tied."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from nc_onnx.config import WeightFormat
from nc_onnx.ops.layers import LayerKind, find_layers
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan


def keep_tied(model: ir.Model, plan: Plan) -> None:
    """An embedding table follows the layer that shares its weight, so that one copy is stored."""
    layers, nodes = find_layers(model), plan.nodes
    heads = {
        layer.key: layer for layer in layers if layer.is_tied and layer.kind is LayerKind.LINEAR
    }
    for layer in layers:
        if layer.kind is LayerKind.TABLE and layer.key in heads and plan.weight_spec(layer):
            head = nodes.get(heads[layer.key].name)
            if head is None or head.weight is None or head.pair_on_weight:
                nodes[layer.name] = NodePlan(Mode.FLOAT, reason="tied to a weight stored in float")
                continue
            storage = (
                head.storage if head.mode is Mode.WEIGHT_ONLY else WeightFormat.DequantizeLinear
            )
            nodes[layer.name] = replace(nodes[layer.name], weight=head.weight, storage=storage)
