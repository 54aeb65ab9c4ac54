"""Write Convs as matrix products, which can take a run-time scale for each patch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from nc_onnx import BaseConfig, ConfigError, register_config
from nc_onnx.plugin import (
    Context,
    LayerKind,
    Stage,
    apply_rules,
    infer_shapes,
    register_stage,
    suggest,
)

from .rewrites.conv_products import ConvAsMatMul, why_no_product
from .rewrites.transposes import CancelTransposes


# It runs before every algorithm that rescales or rounds weights, so that they see the products.
@register_config(algo_name="conv_as_matmul", priority=95)
@dataclass(kw_only=True)
class ConvAsMatMulConfig(BaseConfig):
    """A float rewrite of Convs into matrix products. Add it to `dynamic_quant` or `rtn`."""

    model_level_fields: ClassVar[tuple[str, ...]] = ("white_list", "layers")

    #: The Convs to rewrite, by exact node name. By default, every one that can be.
    layers: Sequence[str] | None = None


@register_stage("conv_as_matmul", Stage.REWRITE)
def write_products(context: Context, config: ConvAsMatMulConfig) -> None:
    """Rewrite the Convs, and keep the channels last between them."""
    convs = {layer.name: layer for layer in context.layers() if layer.kind is LayerKind.CONV}
    for name in config.layers or ():
        if name not in convs:
            hint = suggest(name, convs)
            raise ConfigError(f"The model has no Conv {name!r} with a constant weight. {hint}")
        if reason := why_no_product(convs[name]):
            raise ConfigError(f"{name!r} cannot be a matrix product: {reason}. Leave it out.")
    if apply_rules(context, config, [ConvAsMatMul(config.layers), CancelTransposes()]):
        infer_shapes(context.model)
    else:
        context.warnings.append(
            "conv_as_matmul changed nothing: it needs a Conv with one group and its own weight."
        )
