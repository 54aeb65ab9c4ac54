"""Read a decoder's int8 key/value cache, and have such a model stand in for the float one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.editor import GraphEditor
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.normalize import name_everything
from nc_onnx.graph.values import array_of, input_at, name_of
from nc_onnx.numerics.grid import Array

# GroupQueryAttention's past input, present output and scale input, for keys and for values.
_PARTS = ((3, 1, 12), (4, 2, 13))
_ATTRIBUTES = ("k_quant_type", "v_quant_type", "kv_cache_bit_width")
_INT8 = np.iinfo(np.int8)


@dataclass(frozen=True)
class IntegerCache:
    """The keys or the values of one attention node, which the model takes and gives as int8."""

    #: The names of the model's input and of its output.
    past: str
    present: str
    #: It broadcasts against [batch, heads, tokens, channels].
    scale: Array


def integer_caches(model: ir.Model) -> list[IntegerCache]:
    """Return the int8 caches of a model from any tool, as far as their scales are constants."""
    found = []
    for node in _attention_nodes(model):
        for past_at, present_at, scale_at in _PARTS:
            past = input_at(node, past_at)
            scale = array_of(input_at(node, scale_at))
            if past is None or scale is None or past.dtype != ir.DataType.INT8:
                continue
            present = node.outputs[present_at]
            if past.is_graph_input() and present.is_graph_output():
                heads = node.attributes["kv_num_heads"].as_int() if scale.size > 1 else 1
                scale = scale.astype(np.float32).reshape(heads, 1, -1)
                found.append(IntegerCache(name_of(past), name_of(present), scale))
    return found


def with_integer_caches(feed: Mapping[str, Any], caches: list[IntegerCache]) -> dict[str, Any]:
    """Return the float model's `feed` with these `caches` rounded to their levels."""
    converted = dict(feed)
    for cache in caches:
        levels = np.rint(feed[cache.past] / cache.scale)
        converted[cache.past] = np.clip(levels, _INT8.min, _INT8.max).astype(np.int8)
    return converted


def with_float_cache_io(model: ir.Model, reference: ir.Model) -> ir.Model:
    """Return a model that keeps its int8 cache, but takes and gives it as `reference` does.

    A cache that is fed back comes to the same levels again, so the results are the model's own.
    Without such a cache, the result is `model` itself.

    Args:
        model: The quantized model, which is not changed.
        reference: The float model.
    """
    types = _float_inputs(reference)
    caches = [cache for cache in integer_caches(model) if cache.past in types]
    if not caches:
        return model
    model = copy_model(model)
    name_everything(model)
    editor = GraphEditor(model)
    low = editor.constant("lowest_level", np.float32(_INT8.min))
    high = editor.constant("highest_level", np.float32(_INT8.max))
    for cache in caches:
        past = editor.value(cache.past)
        scale = editor.constant(f"{cache.past}_outer_scale", cache.scale)
        stem = f"{cache.past}_levels"
        real = editor.add("Cast", [cache.past], stem, to=int(ir.DataType.FLOAT))
        rounded = editor.add("Round", [editor.add("Div", [real, scale], stem)], stem)
        clipped = editor.add("Clip", [rounded, low, high], stem)
        levels = editor.add("Cast", [clipped], stem, to=int(ir.DataType.INT8))
        for reader, index in past.uses():
            editor.rewire(reader, index, levels)
        past.type = ir.TensorType(types[cache.past])

        editor.value(cache.present).type = ir.TensorType(types[cache.past])
        levels = editor.divert(cache.present, "_levels")
        real = editor.add("Cast", [levels], levels, to=int(ir.DataType.FLOAT))
        real = editor.add("Mul", [real, scale], levels)
        editor.write("Cast", [real], [cache.present], to=int(types[cache.past]))
    editor.commit()
    return model


def with_float_cache(model: ir.Model, reference: ir.Model) -> ir.Model:
    """Return a copy of a quantized `model` whose cache is float again, as that of `reference`."""
    types = _float_inputs(reference)
    model = copy_model(model)
    for node in _attention_nodes(model):
        for past_at, present_at, scale_at in _PARTS:
            past = input_at(node, past_at)
            if past is not None and past.name in types and input_at(node, scale_at) is not None:
                past.type = ir.TensorType(types[name_of(past)])
                node.outputs[present_at].type = ir.TensorType(types[name_of(past)])
                node.replace_input_with(scale_at, None)
        for name in _ATTRIBUTES:
            node.attributes.pop(name, None)
    return model


def _attention_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if node.op_type == "GroupQueryAttention"]


def _float_inputs(model: ir.Model) -> dict[str, ir.DataType]:
    types = {name_of(value): value.dtype for value in model.graph.inputs}
    return {name: dtype for name, dtype in types.items() if dtype and dtype.is_floating_point()}
