"""The part of a recipe that computes once what depends only on constants and shapes."""

from __future__ import annotations

from nc_onnx import BaseConfig
from nc_onnx.plugin import constants, costs_of

from ..precompute import PrecomputeConfig
from ..rewrites.fixed_shapes import FoldFixedShapes
from ..rewrites.usual_shapes import FoldUsualShapes
from .budget import has_budget
from .config import Task
from .language import is_language_task


def precomputing(task: Task) -> list[BaseConfig]:
    """The config that folds regions of shapes, if that saves enough time or bytes."""
    context = task.context
    target = context.target
    nodes = dict.fromkeys(context.model.graph).keys()
    fixed = list(FoldFixedShapes().find(context, nodes))
    # Runtimes other than onnxruntime may lack If. A budget has no bytes for the branches, and a
    # decoder's shapes change with every token, whatever the samples show.
    takes_branches = target.onnxruntime_cpu and target.contrib_ops
    takes_branches = takes_branches and not has_budget(task) and not is_language_task(task)
    usual = list(FoldUsualShapes().find(context, nodes)) if takes_branches else []
    folded = {node for match in fixed for node in match.kept}
    by_fixed = sum(match.time_saved for match in fixed)
    by_usual = sum(match.time_saved for match in usual if not folded.issuperset(match.kept))
    bytes_saved = sum(match.bytes_saved for match in fixed)
    if not (by_fixed or by_usual or bytes_saved):
        return []

    time = context.work().sizes.multiply_adds(context.model) * costs_of(target)["static_product"]
    size = sum(layer.size for layer in task.layers)
    least = constants.WORTH_PRECOMPUTING
    if by_usual > least * time:
        return [PrecomputeConfig()]
    pays = by_fixed > least * time or bytes_saved > least * size
    return [PrecomputeConfig(usual_shapes=False)] if pays else []
