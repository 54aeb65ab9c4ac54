"""Choose the static nodes that keep their whole range, where calibration would clip it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import onnx_ir as ir

from nc_onnx.choosing.climbing import is_clearly_better
from nc_onnx.graph.traversal import reachable
from nc_onnx.graph.values import is_op, name_of, reads, subgraphs_of
from nc_onnx.measure.origins import is_normalization
from nc_onnx.measure.verdict import Verdict
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan

Forms = dict[str, NodePlan]


def unclipped_forms(plan: Plan) -> Forms:
    """For each static node whose calibration may clip, the form that keeps its whole range."""
    return {
        name: replace(form, activation=replace(form.activation, method="minmax", percentile=None))
        for name, form in plan.nodes.items()
        if form.mode is Mode.STATIC and form.activation.method == "mse"
    }


def sizing_the_outputs(model: ir.Model) -> set[str]:
    """The nodes whose values reach an output with their size, so that clipping would cap a score.

    A layer norm keeps only the direction of each token. Before one, clipping is noise like any
    other, and the samples show how much.
    """

    def sources(node: ir.Node) -> list[ir.Node]:
        if is_normalization(node) or is_op(node, "Shape", "Size"):
            return []
        inner = [each for body in subgraphs_of(node) for each in body]
        return [*filter(None, (value.producer() for value in reads(node))), *inner]

    last = filter(None, (value.producer() for value in model.graph.outputs))
    return set(map(name_of, reachable(last, sources)))


def better_unclipped(unclipped: Forms, judge: Callable[[Forms], Verdict], trials: int) -> Forms:
    """Those of the `unclipped` forms that clearly give a better model.

    All are tried together. If that decides nothing, they are tried in runs, the last run first.

    Args:
        unclipped: The forms to choose from, in the graph's order.
        judge: Gives the verdict on the model with some of them.
        trials: The most models to judge, besides the one that has none.
    """
    if not unclipped:
        return {}
    whole = judge(unclipped)
    verdict = judge({})
    if is_clearly_better(whole, verdict):
        return unclipped
    if is_clearly_better(verdict, whole) or trials < 3:
        return {}
    items = list(unclipped.items())
    step = -(-len(items) // (trials - 1))
    chosen: Forms = {}
    for start in reversed(range(0, len(items), step)):
        more = chosen | dict(items[start : start + step])
        if is_clearly_better(other := judge(more), verdict):
            chosen = more
            verdict = other
    return chosen
