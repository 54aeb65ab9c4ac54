"""The default recipe: choose algorithms from the graph, the data and the target."""

from __future__ import annotations

import contextlib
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
    Role,
    Stage,
    activation_specs,
    is_op,
    operator_of,
    register_stage,
)

from .gptq import GPTQConfig
from .mixed_precision import MixedPrecisionConfig
from .smooth_quant import SmoothQuantConfig
from .static_quant import plan_static
from .streamline import StreamlineConfig, has_effect

_Config = TypeVar("_Config", bound=LayerConfig)

# Measured on samples that the weights were fitted to, so unseen ones come out a little lower.
_OUTPUT_FLOOR_DB = 18.0
_MOBILE_FLOOR_DB = 24.0
_LAYER_FLOOR_DB = 25.0
_SMALLEST_VOCABULARY = 1000
# Integer convolutions pay off only if this share of them hands integers straight to the next.
_CHAINED_SHARE = 0.75


@register_config(algo_name="auto", priority=100)
@dataclass(kw_only=True)
class AutoConfig(LayerConfig):
    """The default: a recipe chosen from the graph, the data and the target."""

    holds_out_samples: ClassVar[bool] = True

    def derive(self, cls: type[_Config], **fields: Any) -> _Config:
        """A config of another class that selects the same nodes."""
        own = self.to_dict()
        derived = cls(**own.get("global", own), **fields)
        for selector, local in self.local_config.items():
            derived.set_local(selector, local if isinstance(local, str) else {})
        return derived


def _predicts_tokens(layers: list[Layer]) -> bool:
    vocabularies = {layer.rows for layer in layers if layer.kind is LayerKind.TABLE}
    products = [layer for layer in layers if layer.kind is LayerKind.LINEAR]
    # A hidden width, which some layer reads, may equal the length of a position table by chance.
    widths = {layer.rows for layer in products} - {layer.columns for layer in products}
    return max(vocabularies & widths, default=0) >= _SMALLEST_VOCABULARY


def _convolutions_chain(model: ir.Model, convs: list[Layer]) -> bool:
    """Whether only operators with integer kernels lie between most Convs and those before."""
    after_conv: set[ir.Node] = set()
    broken: set[ir.Node] = set()
    # Depthwise kernels gain so little from integers that any gating around them undoes the gain.
    gated = ("Mul",) if any(layer.is_depthwise for layer in convs) else ()
    for node in model.graph.all_nodes():
        operator = operator_of(node)
        before = node.predecessors()
        if is_op(node, "Conv") or not after_conv.isdisjoint(before):
            after_conv.add(node)
        if node in after_conv and not is_op(node, "Conv", "Shape"):
            is_float = operator.role is Role.WEIGHTED or not operator.fuses(node)
            data = [
                v.producer() for v in node.inputs[: 1 if operator.role is Role.MOVER else None] if v
            ]
            if is_float or is_op(node, *gated) or not broken.isdisjoint(data):
                broken.add(node)
        elif is_op(node, "Shape"):
            after_conv.discard(node)
    chained = sum(layer.input.producer() not in broken for layer in convs)
    return chained >= _CHAINED_SHARE * len(convs)


def _fitted(config: AutoConfig, *quantizers: BaseConfig) -> BaseConfig:
    has_static = any(isinstance(each, StaticQuantConfig) for each in quantizers)
    op_types = ("Conv", "MatMul", "Gemm") if has_static else ("MatMul", "Gemm")
    smoothing = config.derive(SmoothQuantConfig, alpha="per_channel", op_types=op_types)
    guard = MixedPrecisionConfig(
        min_layer_sqnr_db=_LAYER_FLOOR_DB, min_output_sqnr_db=_OUTPUT_FLOOR_DB
    )
    return sum((*quantizers, config.derive(GPTQConfig), guard), smoothing)


def _streamlined(context: Context, config: AutoConfig, recipe: BaseConfig) -> BaseConfig:
    """This wins back the time that smoothing's multiplications cost."""
    streamline = config.derive(StreamlineConfig)
    target = context.target
    helps = target.onnxruntime_cpu and target.contrib_ops and has_effect(context, streamline)
    return recipe + streamline if helps else recipe


def _static_from_statistics(context: Context, config: AutoConfig) -> StaticQuantConfig | None:
    """The best static config that needs nothing but the statistics that the user gave."""
    for method in ("mse", "minmax") if context.calibrator.summaries else ():
        static = config.derive(StaticQuantConfig, calibrate_method=method)
        plan_static(scratch := context.scratch(), static)
        with contextlib.suppress(DataError):
            context.calibrator.thresholds(activation_specs(scratch.model, scratch.plan))
            return static
    return None


def _choose(context: Context, config: AutoConfig) -> tuple[BaseConfig, str]:
    layers = [layer for layer, _ in context.select(config)]
    convs = [layer for layer in layers if layer.kind is LayerKind.CONV]
    products = [
        x for x in layers if x.kind is LayerKind.LINEAR or x.node.op_type in ("Attention", "LSTM")
    ]
    static = config.derive(StaticQuantConfig, calibrate_method="mse")
    dynamic = config.derive(DynamicQuantConfig, safe_pairs=context.target.contrib_ops)
    if not context.target.dynamic:
        reason = "The target needs scales fixed in advance."
        if context.samples is None:
            return _static_from_statistics(context, config) or static, reason
        return _fitted(config, static), reason
    if _predicts_tokens(layers) and context.target.contrib_ops:
        reason = "A language model has outlier tokens, so every block of values gets its own scale."
        return config.derive(RTNConfig, weight_bits=8), reason
    mostly_convs = bool(convs) and len(convs) >= len(products)
    if context.samples is None:
        suits_static = mostly_convs and _convolutions_chain(context.model, convs)
        if suits_static and (calibrated := _static_from_statistics(context, config)):
            return calibrated, "Its convolutions get fixed scales from the statistics."
        hint = " With data, convolutions get integer kernels." if suits_static else ""
        if context.calibrator.summaries:
            why = "lack ranges of the unchanged model" if suits_static else "would not help it"
            hint += f" The statistics were not used: they {why}."
        return dynamic, f"Without data, scales are measured at run time.{hint}"

    if (len(convs) > 1 or mostly_convs) and _convolutions_chain(context.model, convs):
        if mostly_convs and len(products) <= 3:
            return _fitted(config, static), "Its convolutions can pass integers on."
        dynamic.set_local(op_type="Conv", config="fp32")
        reason = "Its convolutions get fixed scales, and its matrix products run-time ones."
        return _fitted(config, dynamic, static), reason
    if mostly_convs:
        # rtn holds the format, so that a gptq of the user's changes only the rounding.
        stored = config.derive(RTNConfig, weight_bits=8, weight_group_size=-1)
        guard = MixedPrecisionConfig(min_output_sqnr_db=_MOBILE_FLOOR_DB)
        reason = "Float operators divide its convolutions, so integer kernels would be slower."
        return stored + config.derive(GPTQConfig) + guard, reason
    reason = "Its matrix products keep most accuracy with scales measured at run time."
    return _streamlined(context, config, _fitted(config, dynamic)), reason


@register_stage("auto", Stage.RECIPE)
def choose_recipe(context: Context, config: AutoConfig) -> BaseConfig:
    recipe, reason = _choose(context, config)
    context.notes.append(reason)
    return recipe
