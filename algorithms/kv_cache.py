"""An int8 key/value cache for GroupQueryAttention, with a calibrated scale for each channel."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import onnx_ir as ir
from packaging.version import Version

from nc_onnx import BaseConfig, ConfigError, DataError, register_config
from nc_onnx.plugin import Array, Context, Settings, Stage, first_release, name_of, register_stage

from ._rotary import Rotation, rotation_of

_ATTENTION = "GroupQueryAttention"
_WIDTH = "kv_cache_bit_width"
_KEYS = 0
_VALUES = 1
# The operator's inputs and outputs, for the keys and then for the values.
_PASTS = (3, 4)
_PRESENTS = (1, 2)
_SCALES = (12, 13)
_TOP_LEVEL = 127
# For the keys and for the values, as chosen on SmolLM2's calibration text. Other text has higher
# peaks than the samples. A key's peak already allows for its rotation, so it needs less room.
_HEADROOMS = (1.05, 1.25)
# Most attention goes to the first token. Its error counts this many times that of all the others.
_FIRST_TOKEN_WEIGHTS = (0.5, 2.0)
# A scale may grow by one of these factors, to bring the first token closer to a level.
_STRETCHES = np.linspace(1, 1.6, 48, dtype=np.float32)
_MOST_FIRST_TOKENS = 32
# The peaks are taken from about this many tokens, and from at least this many batches.
_TOKENS = 8192
_FEWEST_BATCHES = 8
# What a scale's name and header, and its share of the new attributes, add to the file.
_OVERHEAD_BYTES = 100
# The key in the graph's `meta` under which the scales wait, by the name of the cache's input.
_CALIBRATED = "nc_onnx.kv_cache_scales"


# The highest priority finishes last. Other steps probe the graph with samples whose cache is float.
@register_config(algo_name="kv_cache", priority=99)
@dataclass(kw_only=True)
class KVCacheConfig(BaseConfig):
    """Store a decoder's key/value cache as integers. Add it to a quantizing config."""

    holds_out_samples: ClassVar[bool] = True
    model_level_fields: ClassVar[tuple[str, ...]] = ("white_list", "bits")

    bits: int = 8

    def validate(self) -> None:
        self.require(self.bits == 8, "bits", "8 (a cache of 4 bits is too inaccurate)")
        # onnxruntime-genai allocates every layer's cache with one type.
        self.require(self.white_list == "*", "white_list", "unset: all layers share one type")


def check_cache(model: ir.Model, settings: Settings, config: BaseConfig) -> None:
    """Raise ConfigError unless exactly one model has the operator, and its kernel may be used."""
    siblings = settings.siblings
    count = siblings.models_with.get(_ATTENTION, 0) if siblings else bool(_attention_nodes(model))
    if not count:
        subject = "no model of the folder has" if siblings else "this model lacks"
        raise ConfigError(
            f"An int8 cache is a feature of the operator {_ATTENTION}, which {subject}. Export the "
            "model with onnxruntime-genai's builder, or leave kv_cache_bits unset."
        )
    if count > 1:
        raise ConfigError(
            f"{count} models of the folder have {_ATTENTION}. If they hand a cache to each other, "
            "their scales would not agree. If they do not, quantize each file by itself."
        )
    if any(node.attributes.get_int(_WIDTH, 0) for node in _attention_nodes(model)):
        raise ConfigError("The model's cache holds integers already. Leave kv_cache_bits unset.")
    target = settings.target
    if not (target.onnxruntime_cpu and target.contrib_ops):
        raise ConfigError(
            f"The target {target.name!r} has no kernel for an int8 cache. Choose 'cpu', or leave "
            "kv_cache_bits unset."
        )
    is_float16 = any(value.dtype == ir.DataType.FLOAT16 for value in model.graph.inputs)
    is_float16 &= not settings.float32
    needed = first_release("an integer cache under float16" if is_float16 else "an integer cache")
    if (allowed := target.min_runtime) and Version(allowed) < Version(needed):
        raise ConfigError(
            f"An int8 cache needs onnxruntime {needed}, and min_runtime is {allowed}. Raise that, "
            "or leave kv_cache_bits unset."
        )
    if settings.integer_io:
        raise ConfigError("integer_io and an int8 cache both decide the cache's type. Drop one.")


@register_stage("kv_cache", Stage.ADJUST, check=check_cache)
def calibrate_cache(context: Context, config: KVCacheConfig) -> None:
    """Find each channel's scale, once the rewrites have settled what the keys and values are."""
    check_cache(context.model, context.settings, config)
    nodes = _checked_nodes(context.model)
    if not nodes:
        context.notes.append(f"It has no {_ATTENTION}, and so no cache to make int8.")
        context.withdraw(config)
        return
    if context.samples is None:
        # A DataError would have a folder's file quantized without this config.
        raise ConfigError(
            "An int8 cache needs samples to calibrate it, and the model has written no text of its "
            "own. Pass data= (--data)."
        )
    observers = [_Observer(node, part) for node in nodes for part in (_KEYS, _VALUES)]
    sweep = context.sweep("kv_cache", samples=context.few_samples("kv_cache", _batches(context)))
    for readings in sweep.advance([observer.present for observer in observers]):
        for observer in observers:
            observer.update(readings[name_of(observer.present)][0])
    sweep.close()
    scales = {observer.past_name: observer.scales() for observer in observers}
    for name, scale in scales.items():
        context.finishing_bytes += scale.nbytes + 2 * len(name) + _OVERHEAD_BYTES
    context.model.graph.meta[_CALIBRATED] = scales
    context.notes.append("The key/value cache is int8, with a scale for each channel.")


@register_stage("kv_cache", Stage.FINISH)
def store_cache_as_integers(context: Context, config: KVCacheConfig) -> None:
    """Give the operators their scales, and make the cache's inputs and outputs int8."""
    scales = context.model.graph.meta.get(_CALIBRATED)
    if scales is None:
        return
    with context.editing() as editor:
        for node in _checked_nodes(context.model):
            node.resize_inputs(max(len(node.inputs), _SCALES[-1] + 1))
            for past_at, present_at, scale_at in zip(_PASTS, _PRESENTS, _SCALES, strict=True):
                past = editor.value(name_of(node.inputs[past_at]))
                scale = editor.constant(f"{past.name}.scale", scales[past.name])
                node.replace_input_with(scale_at, editor.value(scale))
                past.type = ir.TensorType(ir.DataType.INT8)
                node.outputs[present_at].type = ir.TensorType(ir.DataType.INT8)
            node.attributes.add(ir.AttrString("k_quant_type", "PER_CHANNEL"))
            node.attributes.add(ir.AttrString("v_quant_type", "PER_CHANNEL"))
            node.attributes.add(ir.AttrInt64(_WIDTH, config.bits))


def _batches(context: Context) -> int:
    """Return how many batches hold enough tokens to calibrate on."""
    first = context.require_samples("kv_cache")[0]
    # The first two axes of a cache count heads, and not tokens.
    shapes = (np.shape(value) for value in first.values() if np.ndim(value) < 4)
    tokens = max((math.prod(shape[:2]) for shape in shapes), default=1)
    return max(_FEWEST_BATCHES, _TOKENS // max(1, tokens))


class _Observer:
    """Collects what the scales of one node's keys or values depend on.

    Args:
        node: The attention node.
        part: `_KEYS` or `_VALUES`.
    """

    def __init__(self, node: ir.Node, part: int) -> None:
        self.past_name = name_of(node.inputs[_PASTS[part]])
        self.present = node.outputs[_PRESENTS[part]]
        self._part = part
        self._rotation = rotation_of(node) if part == _KEYS else Rotation()
        self._extremes: Array = np.zeros((), np.float32)
        self._first_tokens: list[Array] = []

    def update(self, cache: Array) -> None:
        """Add one batch's cache, as [batch, heads, tokens, channels]."""
        cache = cache.astype(np.float32, copy=False)
        self._extremes = np.maximum(self._extremes, self._rotation.extremes(cache))
        room = _MOST_FIRST_TOKENS - len(self._first_tokens)
        self._first_tokens.extend(cache[:room, :, 0].copy())

    def scales(self) -> Array:
        """Return the scales as [1, heads, 1, channels].

        In deep layers the first token is nearly the same in any text, so a scale that is a little
        coarser than the peak demands can have it fall on a level.
        """
        peaks = self._rotation.peaks(self._extremes)
        if not np.isfinite(peaks).all():
            raise DataError(f"The cache {self.present.name!r} is not finite on the samples.")
        finest = np.maximum(peaks * _HEADROOMS[self._part] / _TOP_LEVEL, np.finfo(np.float32).eps)
        steps = finest.astype(np.float32) * _STRETCHES[:, None, None]
        first = np.stack(self._first_tokens)[:, None]
        first_error = np.square(np.rint(first / steps) * steps - first).mean(0)
        error = _FIRST_TOKEN_WEIGHTS[self._part] * first_error + np.square(steps) / 12
        best = np.take_along_axis(steps, error.argmin(0)[None], 0)
        return best[:, :, None]


def _attention_nodes(model: ir.Model) -> list[ir.Node]:
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    return [node for graph in graphs for node in graph.all_nodes() if node.op_type == _ATTENTION]


def _checked_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the attention nodes, or raise ConfigError if one's cache cannot become int8."""
    nodes = _attention_nodes(model)
    for node in nodes:
        if not _owns_cache(node):
            raise ConfigError(
                f"The cache of {node.name!r} cannot become int8: it must come straight from the "
                "model's inputs and go straight to its outputs, and no other node may read it. "
                "Leave kv_cache_bits unset."
            )
    return nodes


def _owns_cache(node: ir.Node) -> bool:
    """Whether the node alone reads and writes the values of its cache."""
    if len(node.inputs) <= _PASTS[-1] or len(node.outputs) <= _PRESENTS[-1]:
        return False
    for past_at, present_at in zip(_PASTS, _PRESENTS, strict=True):
        past = node.inputs[past_at]
        present = node.outputs[present_at]
        if past is None or not past.is_graph_input() or past.graph is not node.graph:
            return False
        readers = {*past.consumers(), *present.consumers()} - {node}
        if not present.is_graph_output() or any(each.op_type != "Shape" for each in readers):
            return False
    return True
