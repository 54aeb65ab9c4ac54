"""Precompute: what depends only on constants and on the inputs' shapes is computed once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from nc_onnx import BaseConfig, register_config
from nc_onnx.plugin import (
    Context,
    Stage,
    apply_rules,
    infer_shapes,
    mark_loose_weights,
    register_stage,
)

from .rewrites.fixed_shapes import FoldFixedShapes
from .rewrites.usual_shapes import FoldUsualShapes


# It runs first, so that the other algorithms take the results for the constants that they are.
# It finishes last, so that its branches hide no pattern from them.
@register_config(algo_name="precompute", priority=97)
@dataclass(kw_only=True)
class PrecomputeConfig(BaseConfig):
    """Fold the tensors that depend on shapes alone, such as a resized table of positions."""

    model_level_fields: ClassVar[tuple[str, ...]] = ("white_list", "usual_shapes")

    #: Where axes are free, give the shapes that the samples show a folded path behind an If.
    usual_shapes: bool = True


@register_stage("precompute", Stage.REWRITE)
def fold_fixed_shapes(context: Context, config: PrecomputeConfig) -> None:
    """Fold what the fixed axes determine."""
    if apply_rules(context, config, [FoldFixedShapes()]):
        infer_shapes(context.model)
        mark_loose_weights(context.model)


@register_stage("precompute", Stage.FINISH)
def fold_usual_shapes(context: Context, config: PrecomputeConfig) -> None:
    """Add the folded paths for free axes, if the target's runtime folds an If's branches."""
    if config.usual_shapes and context.target.onnxruntime_cpu:
        apply_rules(context, config, [FoldUsualShapes()])
    if not {FoldFixedShapes.name, FoldUsualShapes.name} & context.rewrites.keys():
        context.withdraw(config)
