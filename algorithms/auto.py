"""The default recipe: choose the algorithms that suit the model, its data and the target.

Each kind of recipe is a case in `_CASES`: a condition, and a function that returns the configs.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import onnx_ir as ir

from nc_onnx import (
    BaseConfig,
    DataError,
    DynamicQuantConfig,
    RTNConfig,
    StaticQuantConfig,
    register_config,
)
from nc_onnx.plugin import (
    Context,
    Layer,
    LayerConfig,
    LayerKind,
    Stage,
    array_of,
    constants,
    faster_on_integers,
    is_language_model,
    is_listed,
    is_op,
    operator_of,
    register_stage,
)

from ._risks import reads_mixed_units
from .gptq import GPTQConfig
from .hadamard import HadamardConfig, mixable
from .mixed_precision import MixedPrecisionConfig
from .smooth_quant import SmoothQuantConfig
from .static_quant import plan_static
from .streamline import StreamlineConfig

_Config = TypeVar("_Config", bound=LayerConfig)

_BUDGET_FIELDS = ("max_bytes", "bits_per_weight")


@register_config(algo_name="auto", priority=100)
@dataclass(kw_only=True)
class AutoConfig(LayerConfig):
    """The default: a recipe chosen from the graph, the data and the target."""

    holds_out_samples: ClassVar[bool] = True
    model_level_fields: ClassVar[tuple[str, ...]] = (
        *LayerConfig.model_level_fields,
        *_BUDGET_FIELDS,
    )

    #: Give the most accurate model within this size...
    max_bytes: int | None = None
    #: ...or within this many bits, all bytes counted, for each weight of the float model.
    bits_per_weight: float | None = None

    def validate(self) -> None:
        for name in _BUDGET_FIELDS:
            budget = getattr(self, name)
            self.require(budget is None or 0 < budget < math.inf, name, "positive")
        is_single = self.max_bytes is None or self.bits_per_weight is None
        self.require(is_single, "bits_per_weight", "unset when max_bytes is set")

    def derive(self, cls: type[_Config], **fields: Any) -> _Config:
        """Make a config of the class `cls`, with `fields`, that selects the same nodes."""
        own = self.to_dict()
        shared = {k: v for k, v in own.get("global", own).items() if k not in _BUDGET_FIELDS}
        derived = cls(**shared, **fields)
        for selector, local in self.local_config.items():
            derived.set_local(selector, local if isinstance(local, str) else {})
        return derived


@dataclass(frozen=True)
class _Task:
    """What a recipe is chosen for."""

    context: Context
    config: AutoConfig
    #: The layers that the config selects.
    layers: list[Layer]


@dataclass(frozen=True)
class _Case:
    """A kind of task, and the recipe that it gets."""

    applies: Callable[[_Task], bool]
    recipe: Callable[[_Task], list[BaseConfig]]


# Case 1: a budget of size


def _has_budget(task: _Task) -> bool:
    return bool(task.config.max_bytes or task.config.bits_per_weight)


def _budget_recipe(task: _Task) -> list[BaseConfig]:
    """Search each layer's width for the least loss within the size.

    Only weights take bytes, so activations stay float wherever the target allows that.
    """
    context = task.context
    config = task.config
    weights = _weight_count(context)
    size = config.max_bytes or max(1, int((config.bits_per_weight or 0) * weights / 8))
    context.notes.append(f"Each layer's width is chosen for the least loss in {size:,} bytes.")
    first: BaseConfig = config.derive(RTNConfig, weight_bits=8)
    if _needs_fixed_scales(task):
        first = _static(task) or config.derive(StaticQuantConfig)
    search = MixedPrecisionConfig(max_bytes=size)
    if context.samples is None:
        return [first, search]
    if _is_language_model(task):
        # `propagate` takes a second sweep, and the recipe measured better without it.
        return [*_mixing(task), first, config.derive(GPTQConfig), search]
    is_under_8_bits = size < weights
    return [first, config.derive(GPTQConfig, propagate=is_under_8_bits), search]


def _weight_count(context: Context) -> int:
    """The model's weights, each counted once, with those that training has made integers."""
    sizes = {layer.source: layer.size for layer in context.layers()}
    for node in context.model.graph.all_nodes():
        source = node.inputs[0] if is_op(node, "DequantizeLinear") else None
        if source is not None and (levels := array_of(source)) is not None and levels.ndim > 1:
            sizes[source] = levels.size
    return sum(sizes.values())


# Case 2: a target that cannot measure scales at run time


def _needs_fixed_scales(task: _Task) -> bool:
    return not task.context.target.dynamic


def _static_recipe(task: _Task) -> list[BaseConfig]:
    """Quantize every layer statically."""
    task.context.notes.append("The target needs scales fixed in advance.")
    return _refined(task, [_static(task) or task.config.derive(StaticQuantConfig)], task.layers)


# Case 3: a language model, on a target with blockwise kernels


def _is_language_model(task: _Task) -> bool:
    target = task.context.target
    return target.dynamic and target.contrib_ops and is_language_model(task.context.model)


def _language_model_recipe(task: _Task) -> list[BaseConfig]:
    """Use 8-bit blocks. A few tokens have huge activations, which ruin a whole tensor's scale."""
    note = "A language model has outlier tokens, so each block gets its own scale."
    task.context.notes.append(note)
    return [*_mixing(task), task.config.derive(RTNConfig, weight_bits=8)]


def _mixing(task: _Task) -> list[BaseConfig]:
    """Hadamard mixing, if it can act.

    A folder's models go without, since a table that they share must get the same integers in each.
    """
    mixing = HadamardConfig(white_list=task.config.white_list)
    return [mixing] if not task.context.has_siblings and mixable(task.context, mixing) else []


# Case 4: any other model


def _regional_recipe(task: _Task) -> list[BaseConfig]:
    """Use fixed scales in the regions where they save time, and run-time scales elsewhere."""
    context = task.context
    config = task.config
    layers = task.layers
    fixed = _gaining_from_fixed_scales(task)
    static = _static(task)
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
        if any(layer.kind is LayerKind.CONV for layer in layers):
            why = "integer kernels need data" if fixed else "integer kernels would not be faster"
            context.notes.append(f"Convolutions compute in float: {why}.")
        return _refined(task, [dynamic], [])
    context.notes.append(f"{len(fixed)} of {len(layers)} layers gain most from fixed scales.")
    if len(fixed) == len(layers):
        return _refined(task, [static], fixed)
    names = [*(config.nodes_to_exclude or ()), *dict.fromkeys(layer.name for layer in fixed)]
    return _refined(task, [dynamic.replace(nodes_to_exclude=names), static], fixed)


def _gaining_from_fixed_scales(task: _Task) -> list[Layer]:
    """The convolutions whose integer regions are predicted to save time, and the products in those.

    Any other product gets its integers as cheaply at run time, which clips nothing.
    """
    convs = [layer for layer in task.layers if layer.kind is LayerKind.CONV]
    if not convs:
        return []
    scratch = task.context.scratch()
    plan_static(scratch, task.config.derive(StaticQuantConfig))
    paying = faster_on_integers(scratch, convs, constants.WORTH_FIXED_SCALES)
    on_integers = {layer.node for layer in paying}
    # A region goes on through each integer operator that reads nothing from outside it.
    for node in task.context.model.graph.all_nodes():
        is_passing = is_listed(node) and operator_of(node).fuses(node) and not is_op(node, "Conv")
        producers = {
            value.producer()
            for value in node.inputs
            if value and value.dtype == ir.DataType.FLOAT and array_of(value) is None
        }
        if is_passing and producers and producers <= on_integers:
            on_integers.add(node)
    return [layer for layer in task.layers if layer.node in on_integers]


# The parts that several cases use


def _static(task: _Task) -> StaticQuantConfig | None:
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


def _refined(task: _Task, quantizers: list[BaseConfig], fixed: list[Layer]) -> list[BaseConfig]:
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
    return [smoothing, *quantizers, rounding, search, *_streamlining(task, fixed)]


def _streamlining(task: _Task, fixed: list[Layer]) -> list[BaseConfig]:
    """The rewrites that win back the time that smoothing's Muls, or odd channel counts, cost."""
    context = task.context
    if not (context.target.onnxruntime_cpu and context.target.contrib_ops):
        return []
    streamline = task.config.derive(StreamlineConfig)
    if not fixed:
        return [streamline]
    # Widening speeds a static depthwise Conv up, and slows a float one down by less.
    odd = [x for x in task.layers if x.is_depthwise and x.rows % constants.CONV_LANES]
    if odd and 2 * sum(layer in fixed for layer in odd) >= len(odd):
        return [streamline.replace(channels=True, gelu=False, masks=False)]
    return []


def _precautions(task: _Task) -> list[BaseConfig]:
    """Safer forms for the kinds of layer that often fail, since without data none is measured."""
    if _are_all_in_mixed_units(task.layers):
        return [task.config.derive(SmoothQuantConfig, alpha=0)]
    forms = _in_mixed_units(task.layers)
    if not forms:
        return []
    task.context.notes.append(f"Without data, {len(forms)} layer(s) at risk get a safer form.")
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


#: The first case that applies gives the recipe.
_CASES = (
    _Case(_has_budget, _budget_recipe),
    _Case(_needs_fixed_scales, _static_recipe),
    _Case(_is_language_model, _language_model_recipe),
    _Case(lambda task: True, _regional_recipe),
)


@register_stage("auto", Stage.RECIPE)
def choose_recipe(context: Context, config: AutoConfig) -> BaseConfig:
    """Return the sum of configs that runs in place of `auto`."""
    task = _Task(context, config, [layer for layer, _ in context.select(config)])
    case = next(case for case in _CASES if case.applies(task))
    first, *others = case.recipe(task)
    return sum(others, first)
