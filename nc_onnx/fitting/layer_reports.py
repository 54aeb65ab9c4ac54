"""The report's entry for each layer: its name in the user's model, and the form that it got."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from nc_onnx.graph.values import name_of
from nc_onnx.ops.layers import layers_of
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan
from nc_onnx.report.model import LayerReport


def weighted_nodes(model: ir.Model) -> list[LayerReport]:
    """A blank entry for each node with a constant weight."""
    return [
        LayerReport(name_of(node), node.op_type, sum(layer.size for layer in layers))
        for node in model.graph.all_nodes()
        if (layers := layers_of(node))
    ]


def with_form(layer: LayerReport, plan: Plan) -> LayerReport:
    """The entry with the form that the plan gives its layer, such as "static int8"."""
    entry = plan.nodes.get(layer.name, NodePlan(Mode.FLOAT, reason="the config does not select it"))
    if entry.weight is None:
        return replace(layer, form=entry.mode.value, reason=entry.reason)
    form = f"{entry.mode.value} {entry.weight.grid.dtype.value}"
    groups = f", groups of {entry.weight.group_size}" if entry.weight.group_size else ""
    return replace(layer, form=form + groups, reason=entry.reason)
