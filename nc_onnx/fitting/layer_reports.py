"""The report's entry for each layer: its name in the user's model, and the form that it got."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from nc_onnx.fitting.user_names import replaced_layers
from nc_onnx.graph.values import name_of
from nc_onnx.ops.layers import layers_of
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan
from nc_onnx.report.model import LayerReport


def weighted_nodes(model: ir.Model) -> list[LayerReport]:
    """A blank entry for each layer. A node that a rewrite made gives those that it stands for."""
    entries: dict[str, LayerReport] = {}
    for node in model.graph.all_nodes():
        name = name_of(node)
        if originals := replaced_layers(node):
            for original in originals:
                merged_into = "" if name == original.name else name
                # Of the parts of a divided layer, the one that has its name speaks for it.
                if original.name not in entries or not merged_into:
                    entries[original.name] = LayerReport(*original, merged_into=merged_into)
        elif layers := layers_of(node):
            entries[name] = LayerReport(name, node.op_type, sum(layer.size for layer in layers))
    return list(entries.values())


def raised_layers(layers: list[LayerReport], plan: Plan) -> list[str]:
    """The names of the layers to which the plan gives a safer form than their config asks for."""
    return [x.name for x in layers if x.node in plan.nodes and plan.nodes[x.node].raised]


def with_form(layer: LayerReport, plan: Plan) -> LayerReport:
    """The entry with the form that the plan gives its layer, such as "static int8"."""
    entry = plan.nodes.get(layer.node, NodePlan(Mode.FLOAT, reason="the config does not select it"))
    if entry.weight is None:
        return replace(layer, form=entry.mode.value, reason=entry.reason)
    form = f"{entry.mode.value} {entry.weight.grid.dtype.value}"
    groups = f", groups of {entry.weight.group_size}" if entry.weight.group_size else ""
    return replace(layer, form=form + groups, reason=entry.reason)
