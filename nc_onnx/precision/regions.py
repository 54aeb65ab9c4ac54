"""Integer regions: static nodes that hand integers to each other, and whether that pays."""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir
from scipy.cluster.hierarchy import DisjointSet

from nc_onnx.graph.values import name_of
from nc_onnx.ops.layers import layers_of
from nc_onnx.precision.costs import Work
from nc_onnx.quantizer.placement import Placement
from nc_onnx.quantizer.plan import Plan


def regions_that_pay(work: Work, plan: Plan) -> set[str]:
    """The static layers whose region is faster, with its conversions, than it is in float."""
    placement = Placement(work.model, plan)
    regions = DisjointSet(placement.nodes)
    holders: dict[ir.Value, ir.Node] = {}
    for node in placement.nodes:
        for value in (*placement.inputs[node], *placement.outputs[node]):
            if name_of(value) in placement.range_of:
                regions.merge(node, holders.setdefault(value, node))

    planned = work.by_node(plan)
    floats = work.in_float
    gains: dict[ir.Node, float] = defaultdict(float)
    # A float node that no longer fuses into its Conv counts against that Conv's region.
    owners = {node: regions[node] for node in placement.nodes}
    for node in planned:
        if node not in owners and not layers_of(node):
            owners.update((node, owners[n]) for n in node.predecessors() if n in owners)
        if node in owners:
            gains[owners[node]] += floats[node] - planned[node]
    layers = {name_of(node): regions[node] for node in placement.nodes if layers_of(node)}
    return {name for name, region in layers.items() if gains[region] > 0}
