"""The default recipe: a first form for each region by its predicted cost, and then the search."""

from __future__ import annotations

import contextlib
import math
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
    faster_on_integers,
    is_listed,
    is_op,
    operator_of,
    register_stage,
)

from ._risks import follows_gelu, predicts_tokens, reads_mixed_units
from .gptq import GPTQConfig
from .hadamard import HadamardConfig, mixable
from .mixed_precision import MixedPrecisionConfig
from .smooth_quant import SmoothQuantConfig
from .static_quant import plan_static
from .streamline import StreamlineConfig, has_effect

_Config = TypeVar("_Config", bound=LayerConfig)

# The judge's loss at which about one answer in forty changes. Raising layers costs speed, so the
# default goes no further than that.
_OUTPUT_FLOOR_DB = 18.0
# Another model may read the output and amplify its error, so it gets a tenth of that loss.
_CHAINED_FLOOR_DB = 28.0
_LAYER_FLOOR_DB = 25.0
# Fixed scales add error, so they must save this share of the time.
_WORTH_FIXED_SCALES = 0.03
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
        """A config of another class that selects the same nodes."""
        own = self.to_dict()
        shared = {k: v for k, v in own.get("global", own).items() if k not in _BUDGET_FIELDS}
        derived = cls(**shared, **fields)
        for selector, local in self.local_config.items():
            derived.set_local(selector, local if isinstance(local, str) else {})
        return derived


def _static(context: Context, config: AutoConfig) -> StaticQuantConfig | None:
    """The best static config that the samples, or else the user's statistics, can calibrate."""
    if context.samples is not None:
        pairs = context.target.contrib_ops
        return config.derive(StaticQuantConfig, calibrate_method="mse", safe_pairs=pairs)
    for method in ("mse", "minmax") if context.calibrator.summaries else ():
        static = config.derive(StaticQuantConfig, calibrate_method=method)
        plan_static(scratch := context.scratch(), static)
        with contextlib.suppress(DataError):
            scratch.settle()
            return static
    return None


def _fixed(context: Context, config: AutoConfig, layers: list[Layer]) -> list[Layer]:
    """The convolutions whose integer regions are predicted to save time, and the products in those.

    Any other product gets its integers as cheaply at run time, which clips nothing.
    """
    convs = [layer for layer in layers if layer.kind is LayerKind.CONV]
    if not convs:
        return []
    plan_static(scratch := context.scratch(), config.derive(StaticQuantConfig))
    paying = faster_on_integers(scratch, convs, _WORTH_FIXED_SCALES)
    fed = {layer.node for layer in paying}
    for node in context.model.graph.all_nodes():
        is_passing = is_listed(node) and operator_of(node).fuses(node) and not is_op(node, "Conv")
        inputs = {
            v.producer()
            for v in node.inputs
            if v and v.dtype == ir.DataType.FLOAT and array_of(v) is None
        }
        if is_passing and inputs and inputs <= fed:
            fed.add(node)
    return [layer for layer in layers if layer.node in fed]


def _by_region(context: Context, config: AutoConfig, layers: list[Layer]) -> list[LayerConfig]:
    """The quantizers that give each layer its first form."""
    fixed = _fixed(context, config, layers)
    static = _static(context, config)
    dynamic = config.derive(DynamicQuantConfig, safe_pairs=context.target.contrib_ops)
    if context.samples is None and context.calibrator.summaries and not (fixed and static):
        why = "lack ranges of the unchanged model" if fixed else "would not help it"
        context.notes.append(f"The statistics were not used: they {why}.")
    if static is None or not fixed:
        has_convs = any(layer.kind is LayerKind.CONV for layer in layers)
        context.notes.append("Scales are measured at run time.")
        if has_convs:
            why = "integer kernels need data" if fixed else "integer kernels would not be faster"
            context.notes.append(f"Convolutions compute in float: {why}.")
        return [dynamic]
    context.notes.append(f"{len(fixed)} of {len(layers)} layers gain most from fixed scales.")
    if len(fixed) == len(layers):
        return [static]
    names = [*(config.nodes_to_exclude or ()), *dict.fromkeys(layer.name for layer in fixed)]
    return [dynamic.replace(nodes_to_exclude=names), static]


def _in_mixed_units(layers: list[Layer]) -> dict[str, Any]:
    """Such columns differ by more than smoothing balances. Some layer is left to quantize."""
    found = [x for x in layers if x.kind is LayerKind.LINEAR and reads_mixed_units(x)]
    return {layer.name: "fp32" for layer in found if len(found) < len(layers)}


def _at_risk(context: Context, layers: list[Layer]) -> list[BaseConfig]:
    """Without data nothing is measured, so the layers that often fail get a safer form."""
    products = [layer for layer in layers if layer.kind is LayerKind.LINEAR]
    forms: dict[str, Any] = {x.name: "blockwise" for x in products if follows_gelu(x)}
    forms |= _in_mixed_units(layers)
    if not forms:
        return []
    context.notes.append(f"Without data, {len(forms)} layer(s) at risk get a safer form.")
    return [MixedPrecisionConfig(layers=forms)]


def _weight_count(context: Context) -> int:
    """Each constant counts once, and so do those that training has already made integers."""
    sizes = {layer.source: layer.size for layer in context.layers()}
    for node in context.model.graph.all_nodes():
        source = node.inputs[0] if is_op(node, "DequantizeLinear") else None
        if source is not None and (levels := array_of(source)) is not None and levels.ndim > 1:
            sizes[source] = levels.size
    return sum(sizes.values())


def _within(context: Context, config: AutoConfig, layers: list[Layer]) -> list[BaseConfig]:
    """Weights alone take bytes, so only they are quantized, as far as the target allows."""
    weights = _weight_count(context)
    size = config.max_bytes or max(1, int((config.bits_per_weight or 0) * weights / 8))
    context.notes.append(f"Each layer's width is chosen for the least loss in {size:,} bytes.")
    first: BaseConfig = config.derive(RTNConfig, weight_bits=8)
    if not context.target.dynamic:
        first = _static(context, config) or config.derive(StaticQuantConfig)
    search = MixedPrecisionConfig(max_bytes=size)
    if context.samples is None:
        return [first, search]
    if _is_language_model(context, layers):
        # `propagate` takes a second sweep, and the recipe measured better without it.
        return [*_mixing(context, config), first, config.derive(GPTQConfig), search]
    return [first, config.derive(GPTQConfig, propagate=size < weights), search]


def _is_language_model(context: Context, layers: list[Layer]) -> bool:
    return predicts_tokens(layers) and context.target.dynamic and context.target.contrib_ops


def _mixing(context: Context, config: AutoConfig) -> list[BaseConfig]:
    """Not beside other models, where a shared table is to get the same integers in each file."""
    mixing = HadamardConfig(white_list=config.white_list)
    return [mixing] if not context.has_siblings and mixable(context, mixing) else []


def _parts(context: Context, config: AutoConfig) -> list[BaseConfig]:
    layers = [layer for layer, _ in context.select(config)]
    target = context.target
    if config.max_bytes or config.bits_per_weight:
        return _within(context, config, layers)
    if not target.dynamic:
        context.notes.append("The target needs scales fixed in advance.")
        quantizers: list[LayerConfig] = [
            _static(context, config) or config.derive(StaticQuantConfig)
        ]
    elif _is_language_model(context, layers):
        context.notes.append(
            "A language model has outlier tokens, so each block gets its own scale."
        )
        return [*_mixing(context, config), config.derive(RTNConfig, weight_bits=8)]
    else:
        quantizers = _by_region(context, config, layers)
    is_static = isinstance(quantizers[-1], StaticQuantConfig)
    if context.samples is None:
        return [*quantizers, *([] if is_static else _at_risk(context, layers))]
    op_types = ("Conv", "MatMul", "Gemm") if is_static else ("MatMul", "Gemm")
    smoothing = config.derive(SmoothQuantConfig, alpha="per_channel", op_types=op_types)
    search = MixedPrecisionConfig(
        layers=(_in_mixed_units(layers) or None) if target.dynamic else None,
        min_layer_sqnr_db=_LAYER_FLOOR_DB,
        min_output_sqnr_db=_CHAINED_FLOOR_DB if context.has_siblings else _OUTPUT_FLOOR_DB,
        weigh=True,
    )
    parts = [smoothing, *quantizers, config.derive(GPTQConfig), search]
    # This wins back the time that smoothing's multiplications, or odd channel counts, cost.
    streamline = config.derive(StreamlineConfig)
    if is_static:
        streamline = streamline.replace(channels=True, gelu=False, masks=False)
    helps = target.onnxruntime_cpu and target.contrib_ops
    return [*parts, streamline] if helps and has_effect(context, streamline) else parts


@register_stage("auto", Stage.RECIPE)
def choose_recipe(context: Context, config: AutoConfig) -> BaseConfig:
    first, *others = _parts(context, config)
    return sum(others, first)
