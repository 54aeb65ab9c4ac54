"""Find the oldest onnxruntime that loads a model.

releases.json lists what each release added. benchmarks/releases.py makes that table from the
releases themselves, and checks this module against them.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from importlib import resources

import onnx
import onnx_ir as ir
from packaging.version import InvalidVersion, Version

from nc_onnx.errors import ConfigError
from nc_onnx.graph.values import array_of, attribute, input_at, is_op

#: Older releases were not tried.
OLDEST = "1.17"
#: The release from which MatMulNBits takes each width.
NBITS_SINCE = {4: OLDEST, 8: "1.22", 2: "1.24"}
# The types and values that kernels came to take after their first release. No schema shows these.
_LATER = {
    **{f"{bits}-bit MatMulNBits": release for bits, release in NBITS_SINCE.items()},
    "4-bit Q/DQ": "1.19",
    "Q/DQ in blocks": "1.19",
    "4-bit Cast": "1.23",
    "GatherBlockQuantized of bytes": "1.23",
    "a cubic Resize between pairs": "1.22",
    "ConvInteger of int8": "1.24",
    "QuantizeLinear-23": "1.24",
    "an integer Conv with a zero point for each channel": "1.27",
    "an integer cache": "1.27",
    "an integer cache under float16": "1.29",
}
_FOUR_BITS = (ir.DataType.INT4, ir.DataType.UINT4)
_SMALL_TYPES = {"FLOAT8": 9, "INT4": 10, "FLOAT4": 11, "E8M0": 12, "INT2": 13}


def checked_release(release: object) -> str:
    """Return `release` without its patch number, such as "1.17", or raise ConfigError."""
    try:
        version = Version(release) if isinstance(release, str) else None
    except InvalidVersion:
        version = None
    if version is None:
        raise ConfigError(
            f"min_runtime is a release of onnxruntime as text, like '1.20', not {release!r}."
        )
    if version < Version(OLDEST):
        raise ConfigError(
            f"min_runtime={release} is older than {OLDEST}, the oldest that is known."
        )
    return f"{version.major}.{version.minor}"


def is_newer(release: str, than: str | None) -> bool:
    """Whether `release` came after `than`. None stands for no limit."""
    return than is not None and Version(release) > Version(than)


@functools.cache
def _first_release() -> dict[str, str]:
    table = json.loads(resources.files(__package__).joinpath("releases.json").read_bytes())
    return {name: first for first, names in table.items() for name in names.split(" | ")} | _LATER


def first_release(feature: str) -> str:
    """Return the oldest release that has a feature of releases.json, such as "opset 23"."""
    return _first_release().get(feature, OLDEST)


def _features(model: ir.Model) -> Iterator[str]:
    """Yield the name of each thing in the model that some release may lack, or "" for nothing.

    Operators come first, since of several equal causes the first is named.
    """
    opset = model.opset_imports.get("", 0)
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    for node in (node for graph in graphs for node in graph.all_nodes()):
        if node.domain:
            operator = f"{node.domain}.{node.op_type}"
            yield operator
            # onnxruntime adds attributes and inputs to its own operators without a new version.
            yield from (f"{name} of {operator}" for name in node.attributes)
            yield from (f"input {i} of {operator}" for i in range(len(node.inputs)))
        elif opset and onnx.defs.has(node.op_type, opset):
            yield f"{node.op_type}-{onnx.defs.get_schema(node.op_type, opset).since_version}"
        if node.op_type == "MatMulNBits":
            yield f"{attribute(node, 'bits', 4)}-bit MatMulNBits"
        elif (
            node.op_type == "GatherBlockQuantized" and _type_of(node.inputs[0]) == ir.DataType.UINT8
        ):
            yield "GatherBlockQuantized of bytes"
        elif node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            yield "Q/DQ in blocks" * bool(attribute(node, "block_size"))
            yield "4-bit Q/DQ" * any(_type_of(value) in _FOUR_BITS for value in node.inputs)
        elif node.op_type == "Resize" and attribute(node, "mode") == "cubic":
            yield "a cubic Resize between pairs" * is_op(_source(node, 0), "DequantizeLinear")
        elif node.op_type == "GroupQueryAttention" and attribute(node, "kv_cache_bit_width"):
            yield "an integer cache"
            yield "an integer cache under float16" * _takes_float16(node)
        elif node.op_type == "ConvInteger":
            yield "ConvInteger of int8" * (_type_of(node.inputs[1]) == ir.DataType.INT8)
        elif node.op_type in ("Conv", "QLinearConv") and _has_zero_points(node):
            yield "an integer Conv with a zero point for each channel"
        elif node.op_type == "Cast" and _type_of(node.inputs[0]) in _FOUR_BITS:
            yield "4-bit Cast"
    for domain, version in model.opset_imports.items():
        yield f"{domain} opset {version}".strip()
    yield f"IR {model.ir_version}"


def _source(node: ir.Node, index: int) -> ir.Node | None:
    value = input_at(node, index)
    return None if value is None else value.producer()


def _takes_float16(node: ir.Node) -> bool:
    """Whether an input of the node is declared as float16, or is cast to that."""
    casts = (each for each in node.predecessors() if is_op(each, "Cast"))
    types = [*map(_type_of, node.inputs), *(attribute(cast, "to") for cast in casts)]
    return ir.DataType.FLOAT16 in types


def _has_zero_points(conv: ir.Node) -> bool:
    """Whether an integer Conv's weight has several different zero points."""
    zero_points = input_at(conv, 5)
    if (weight := _source(conv, 1)) and is_op(_source(conv, 0), "DequantizeLinear"):
        zero_points = input_at(weight, 2) if is_op(weight, "DequantizeLinear") else None
    levels = array_of(zero_points)
    return levels is not None and bool((levels != levels.flat[0]).any())


def _type_of(value: ir.Value | None) -> ir.DataType | None:
    if value is None:
        return None
    return value.dtype if value.const_value is None else value.const_value.dtype


def oldest_runtime(model: ir.Model) -> tuple[str, str]:
    """Return the oldest release that loads the model, and what the one before it lacks."""
    table = _first_release()
    needs = [
        (table[name], name) for name in dict.fromkeys(_features(model)) if name and name in table
    ]
    return max([(OLDEST, ""), *needs], key=lambda need: Version(need[0]))


def lower_ir_version(model: ir.Model) -> None:
    """Declare the IR version that the model needs. Exporters declare the newest that they know."""
    opsets = [onnx.helper.make_opsetid(*item) for item in model.opset_imports.items()]
    stored = {_type_of(v) for graph in model.graphs() for v in graph.initializers.values()}
    names = {dtype.name for dtype in stored if dtype}
    by_type = (since for part, since in _SMALL_TYPES.items() if any(part in n for n in names))
    needed = max(onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True), *by_type, 9)
    if not model.functions:  # whose overloads and value_info came with version 10
        model.ir_version = min(model.ir_version, needed)
