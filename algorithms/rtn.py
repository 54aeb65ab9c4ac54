"""Round to nearest: weight-only quantization that needs no data."""

from nc_onnx import ConfigError, RTNConfig
from nc_onnx.plugin import (
    Context,
    Stage,
    plan_weight_only,
    register_stage,
    require_effect,
    round_weight,
    search_scales,
    track,
)

register_stage("rtn", Stage.PLAN)(plan_weight_only)


@register_stage("rtn", Stage.ADJUST)
def adjust_scales(context: Context, config: RTNConfig) -> None:
    """With `scale_search`, search each group's scale. From 7 bits on that gains nothing."""
    require_effect(context, config)
    layers = [
        layer
        for layer, local in context.select(config)
        if local.scale_search and context.owner(layer.name) == config.name
    ]
    if layers and not (context.target.onnxruntime_cpu and context.target.contrib_ops):
        raise ConfigError(
            f"scale_search gives negative scales, which the target {context.target.name!r} may "
            "refuse. Leave it off."
        )
    for layer in track(layers, "Searching scales") if layers else ():
        spec = context.plan.weight_spec(layer)
        if spec and spec.grid.span < 100 and not context.plan.has_weight(layer, spec):
            matrix = layer.matrix()
            context.set_weight(layer, round_weight(matrix, spec, search_scales(matrix, spec)))
