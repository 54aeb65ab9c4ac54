"""Key/value caches: which inputs and outputs hold one, and which output feeds which input."""

from __future__ import annotations

import re
from collections.abc import Iterable

import onnx_ir as ir

from nc_onnx.graph.values import direct_source, is_op, name_of

_INPUT_NAME = re.compile(r"past(.*(\d|key).*)?", re.IGNORECASE)
_OUTPUT_NAME = re.compile(r"present(s?[._]?\d.*|[._].*(key|value|\d).*)?", re.IGNORECASE)
_PREFIX = re.compile(r"^(past|presents?)(_key_values)?", re.IGNORECASE)
_KEEPS_WIDTH = ("Cast", "Identity", "Mul")


def is_cache(value: ir.Value) -> bool:
    """Return whether an input or an output of a model holds a key/value cache.

    A cache is a tensor of real numbers with at least three axes. Either it has the name that
    exporters give one, or the graph appends to it, reads the result, and gives that out.

    Args:
        value: One of `model.graph.inputs` or `model.graph.outputs`.
    """
    if value.dtype is not None and value.dtype.is_integer():
        return False
    if value.shape is not None and len(value.shape) < 3:
        return False
    if not value.is_graph_input():
        return _is_named_cache(value) or _grown_input(value) is not None
    if value.shape is None or value.graph is None:
        return False
    if _INPUT_NAME.fullmatch(name_of(value)):
        return True
    is_appended_to = any(is_op(node, "Concat") for node in value.consumers())
    return is_appended_to and any(_grown_input(output) is value for output in value.graph.outputs)


def _is_named_cache(output: ir.Value) -> bool:
    """Return whether an output is named like a cache, beside another that is, or such an input."""
    if not _OUTPUT_NAME.fullmatch(name_of(output)) or output.graph is None:
        return False
    others = (name_of(value) for value in output.graph.outputs if value is not output)
    inputs = map(name_of, output.graph.inputs)
    return any(map(_OUTPUT_NAME.fullmatch, others)) or any(map(_INPUT_NAME.fullmatch, inputs))


def cache_sources(reader: ir.Model, writer: ir.Model) -> dict[str, str]:
    """Return the name of the output that feeds each cache input in the next decoding step.

    Inputs that no output feeds are left out. So it is with the cache of cross-attention in a
    model that runs the later steps only.

    Args:
        reader: The model that runs the next step.
        writer: The model that ran the step before. It may be `reader` itself.
    """
    inputs = [value for value in reader.graph.inputs if is_cache(value)]
    outputs = [value for value in writer.graph.outputs if is_cache(value)]
    by_structure = {name_of(_grown_input(output)): name_of(output) for output in outputs}
    by_layer = {_layer_and_part(output): name_of(output) for output in outputs}
    sources = {}
    for value in inputs:
        source = by_structure.get(name_of(value)) or by_layer.get(_layer_and_part(value))
        if source is not None:
            sources[name_of(value)] = source
    if sources:
        return sources
    # Exporters list the caches in one order on both sides, and put them after the logits.
    in_order = outputs or list(writer.graph.outputs[1:])
    if len(in_order) != len(inputs):
        return {}
    return dict(zip(map(name_of, inputs), map(name_of, in_order), strict=True))


def cache_shape(
    declared: tuple[int | str, ...], readers: Iterable[ir.Node]
) -> tuple[int | str, ...]:
    """Return a cache's shape, with the head count and head size that an attention node implies.

    Args:
        declared: [batch, heads, length, head size] as the model declares it. Strings are free axes.
        readers: The nodes that read the cache.
    """
    attention = next((node for node in readers if "num_heads" in node.attributes), None)
    if attention is None or len(declared) != 4:
        return declared
    width = _width(attention.outputs[0])
    if not width:
        return declared
    heads = attention.attributes["num_heads"].as_int()
    implied = {1: attention.attributes.get_int("kv_num_heads", heads), 3: width // heads}
    return tuple(
        implied.get(axis, size) if isinstance(size, str) else size
        for axis, size in enumerate(declared)
    )


def _grown_input(output: ir.Value) -> ir.Value | None:
    """Return the input that `output` is a longer copy of, if the graph also computes with it."""
    node = direct_source(output).producer()
    if node is None or not is_op(node, "Concat"):
        return None
    past = node.inputs[0]
    axis = node.attributes.get_int("axis", 0)
    if past is None or not past.is_graph_input():
        return None
    grows = bool(past.shape and axis and past.shape.is_dynamic(axis))
    is_read = any(not is_op(reader, "Identity") for reader in node.outputs[0].consumers())
    return past if grows and is_read else None


def _layer_and_part(value: ir.Value) -> tuple[str, ...]:
    """Return what `past_key_values.0.key` and `present.0.key` have in common."""
    return tuple(re.findall(r"[a-z]+|\d+", _PREFIX.sub("", name_of(value)).lower()))


def _width(value: ir.Value) -> int | None:
    """Return the size of the last axis, as it is declared or as the layer that reads it demands."""
    if value.shape is not None and len(value.shape) and isinstance(last := value.shape[-1], int):
        return last
    for node, index in value.uses():
        weight = node.inputs[1] if len(node.inputs) > 1 and not index else None
        if node.op_type == "MatMulNBits":
            return node.attributes["K"].as_int()
        if node.op_type == "MatMul" and weight is not None and weight.const_value is not None:
            return weight.const_value.shape.numpy()[0]
        if node.op_type in _KEEPS_WIDTH and (width := _width(node.outputs[0])):
            return width
    return None
