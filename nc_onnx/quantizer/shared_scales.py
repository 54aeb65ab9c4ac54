"""Give one scale to all the tensors of an operator that the target cannot rescale in."""

from __future__ import annotations

import onnx_ir as ir

from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import name_of
from nc_onnx.numerics.grid import TensorScale
from nc_onnx.ops.table import Role, activation_indices, data_outputs, operator_of
from nc_onnx.quantizer.plan import Mode, Plan


def share_scales(model: ir.Model, plan: Plan) -> None:
    """Widen the scales of a placed plan, each group's to the range of all its members."""
    if not plan.target.shares_scale:
        return
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    groups = DisjointSet(plan.activations)
    for node in all_nodes(model):
        entry = plan.nodes.get(name_of(node))
        shares = node.op_type in plan.target.shares_scale or operator_of(node).role is Role.MOVER
        if shares and entry is not None and entry.mode is Mode.STATIC:
            values = [*(node.inputs[i] for i in activation_indices(node)), *data_outputs(node)]
            tensors = [name for name in map(name_of, values) if name in groups]
            for tensor in tensors[1:]:
                groups.merge(tensors[0], tensor)
    for group in map(sorted, groups.subsets()):
        scales = [plan.activations[tensor] for tensor in group]
        if len(set(scales)) > 1:
            lows, highs = zip(*(scale.bounds for scale in scales), strict=True)
            # From the coarsest grid, so that converting to it and back changes no scale.
            coarsest = min((scale.grid for scale in scales), key=lambda grid: grid.span)
            shared = TensorScale.covering(coarsest, min(lows), max(highs))
            for tensor, scale in zip(group, scales, strict=True):
                plan.activations[tensor] = shared.on(scale.grid)
