"""The recipes that give layers fixed scales: all of them, or the regions that gain by it."""

from __future__ import annotations

import contextlib
from typing import Any

from nc_onnx import (
    BaseConfig,
    DataError,
    DynamicQuantConfig,
    StaticQuantConfig,
)
from nc_onnx.plugin import (
    Layer,
    LayerKind,
    constants,
    faster_on_integers,
)

from .._risks import reads_mixed_units
from ..centring import CentringConfig
from ..conv_as_matmul import ConvAsMatMulConfig
from ..gptq import GPTQConfig
from ..mixed_precision import MixedPrecisionConfig
from ..smooth_quant import SmoothQuantConfig
from ..static_quant import plan_static
from .config import Task
from .products import better_as_products, integer_region
from .speed import streamlining


def needs_fixed_scales(task: Task) -> bool:
    return not task.context.target.dynamic


def static_recipe(task: Task) -> list[BaseConfig]:
    """Quantize every layer statically."""
    task.context.notes.append("The target needs scales fixed in advance.")
    return _refined(task, [best_static(task) or task.config.derive(StaticQuantConfig)], task.layers)


def regional_recipe(task: Task) -> list[BaseConfig]:
    """Use fixed scales in the regions where they save time, and run-time scales elsewhere."""
    fixed = _gaining_from_fixed_scales(task)
    products = better_as_products(task, fixed)
    recipe = _by_region(task, [layer for layer in fixed if layer not in products], products)
    if not products:
        return recipe
    return [*recipe, ConvAsMatMulConfig(layers=[layer.name for layer in products])]


def _by_region(task: Task, fixed: list[Layer], products: list[Layer]) -> list[BaseConfig]:
    """The recipe in which the `fixed` layers are static, and the Convs in `products` dynamic."""
    context = task.context
    config = task.config
    layers = task.layers
    static = best_static(task)
    dynamic = config.derive(
        DynamicQuantConfig,
        safe_pairs=context.target.contrib_ops,
        row_scales=True,
        float_where_faster=True,
    )
    if context.samples is None and context.calibrator.summaries and not (fixed and static):
        why = "lack ranges of the unchanged model" if fixed else "would not help it"
        context.notes.append(f"The statistics were not used: they {why}.")
    if static is None or not fixed:
        context.notes.append("Scales are measured at run time.")
        if any(layer.kind is LayerKind.CONV and layer not in products for layer in layers):
            why = "integer kernels need data" if fixed else "integer kernels would not be faster"
            context.notes.append(f"Convolutions compute in float: {why}.")
        return _refined(task, [dynamic], [])
    context.notes.append(f"{len(fixed)} of {len(layers)} layers gain most from fixed scales.")
    if len(fixed) == len(layers):
        return _refined(task, [static], fixed)
    names = [*(config.nodes_to_exclude or ()), *dict.fromkeys(layer.name for layer in fixed)]
    return _refined(task, [dynamic.replace(nodes_to_exclude=names), static], fixed)


def _gaining_from_fixed_scales(task: Task) -> list[Layer]:
    """The convolutions whose integer regions are predicted to save time, and the products in those.

    Any other product gets its integers as cheaply at run time, which clips nothing.
    """
    convs = [layer for layer in task.layers if layer.kind is LayerKind.CONV]
    if not convs:
        return []
    scratch = task.context.scratch()
    plan_static(scratch, task.config.derive(StaticQuantConfig))
    paying = faster_on_integers(scratch, convs, constants.WORTH_FIXED_SCALES)
    on_integers = integer_region(task.context.model, paying)
    return [layer for layer in task.layers if layer.node in on_integers]


def best_static(task: Task) -> StaticQuantConfig | None:
    """The best static config that the samples, or else the user's statistics, can calibrate."""
    context = task.context
    if context.samples is not None:
        pairs = context.target.contrib_ops
        return task.config.derive(StaticQuantConfig, calibrate_method="mse", safe_pairs=pairs)
    for method in ("mse", "minmax") if context.calibrator.summaries else ():
        static = task.config.derive(StaticQuantConfig, calibrate_method=method)
        scratch = context.scratch()
        plan_static(scratch, static)
        with contextlib.suppress(DataError):
            scratch.settle()
            return static
    return None


def _refined(task: Task, quantizers: list[BaseConfig], fixed: list[Layer]) -> list[BaseConfig]:
    """The quantizers, with smoothing and fitted rounding, and a search for layers to raise.

    `fixed` holds the layers that the quantizers give fixed scales.
    """
    context = task.context
    config = task.config
    is_static = isinstance(quantizers[-1], StaticQuantConfig)
    if context.samples is None:
        return quantizers if is_static else [*quantizers, *_precautions(task)]
    op_types = ("Conv", "MatMul", "Gemm") if is_static else ("MatMul", "Gemm")
    alpha = 0 if _are_all_in_mixed_units(task.layers) else "per_channel"
    smoothing = config.derive(SmoothQuantConfig, alpha=alpha, op_types=op_types)
    floor = context.accurate_db + (constants.CHAINED_MARGIN_DB if context.has_siblings else 0)
    search = MixedPrecisionConfig(
        layers=(_in_mixed_units(task.layers) or None) if context.target.dynamic else None,
        min_layer_sqnr_db=constants.LAYER_FLOOR_DB,
        min_output_sqnr_db=floor,
        weigh=True,
    )
    rounding = config.derive(GPTQConfig)
    return [
        config.derive(CentringConfig),
        smoothing,
        *quantizers,
        rounding,
        search,
        *streamlining(task, fixed),
    ]


def _precautions(task: Task) -> list[BaseConfig]:
    """Safer forms for the kinds of layer that often fail, since without data none is measured."""
    if _are_all_in_mixed_units(task.layers):
        return [task.config.derive(SmoothQuantConfig, alpha=0)]
    forms = _in_mixed_units(task.layers)
    if not forms:
        return []
    task.context.notes.append(f"Without data, {len(forms)} layer(s) at risk get higher precision.")
    return [MixedPrecisionConfig(layers=forms)]


def _in_mixed_units(layers: list[Layer]) -> dict[str, Any]:
    """Keep in float the products whose input columns differ by more than smoothing can balance.

    If those are all the layers, none is kept, so that something is left to quantize.
    """
    if _are_all_in_mixed_units(layers):
        return {}
    return {layer.name: "fp32" for layer in layers if reads_mixed_units(layer)}


def _are_all_in_mixed_units(layers: list[Layer]) -> bool:
    """Whether this is a linear model on raw columns. Its weights alone show how to balance them."""
    return bool(layers) and all(map(reads_mixed_units, layers))
