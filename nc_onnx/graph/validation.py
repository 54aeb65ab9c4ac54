"""Check a model's structure and declared sizes, without reading any weight."""

from __future__ import annotations

import functools
import math
from collections import ChainMap
from collections.abc import Iterable, Sequence

import onnx
import onnx_ir as ir

from nc_onnx.errors import ModelError
from nc_onnx.graph.skeleton import subgraph_protos, tensor_protos

# Protobuf's parsers fail on graphs that are nested a level or two deeper than this.
MAX_SUBGRAPH_DEPTH = 30
MAX_CALL_DEPTH = 64
MAX_EXPANDED_NODES = 1_000_000
MAX_TENSOR_BYTES = 64 * 2**30
MAX_RANK = 64

_Body = onnx.GraphProto | onnx.FunctionProto


def check_structure(model: onnx.ModelProto) -> None:
    """Raise ModelError for a model that is malformed or beyond a limit.

    This is more lenient than onnx.checker, which refuses models that onnxruntime runs.
    """
    if not model.HasField("graph") or not model.ir_version or not model.opset_import:
        raise ModelError(
            "This is not an ONNX model, or it is truncated: it lacks a graph, an IR version or "
            "an opset. Export or copy it again."
        )
    if not model.graph.output:
        raise invalid("its graph has no outputs")
    _Expansion(model).measure(model.graph.node, 0, 0)
    for tensor in tensor_protos(model):
        check_tensor_size(tensor.name, tensor.dims, tensor.data_type)
    for value in model.graph.input:
        declared = value.type.tensor_type
        if declared.elem_type:
            # Some exporters write -1 for a dynamic dimension.
            dims = [max(dim.dim_value, 1) for dim in declared.shape.dim]
            check_tensor_size(value.name, dims, declared.elem_type)
    _check_body(model.graph, ChainMap(), _opset(model.opset_import))
    for function in model.functions:
        _check_body(function, ChainMap(), _opset(function.opset_import))


def check_tensor_size(name: str, dims: Sequence[int], data_type: int) -> int:
    """Return the bytes that a declared tensor takes, or raise ModelError if it exceeds a limit."""
    if len(dims) > MAX_RANK:
        raise ModelError(f"The tensor {name!r} has {len(dims)} axes; the limit is {MAX_RANK}.")
    if any(dim < 0 for dim in dims):
        raise invalid(f"the tensor {name!r} has a negative dimension in {list(dims)}")
    try:
        dtype = ir.DataType(data_type)
        bits = 8 if dtype == ir.DataType.STRING else dtype.bitwidth
    except (TypeError, ValueError):
        raise invalid(f"the tensor {name!r} has the unknown data type {data_type}") from None
    if math.prod(max(dim, 1) for dim in dims) * bits > 8 * MAX_TENSOR_BYTES:
        raise ModelError(
            f"The tensor {name!r} declares the shape {list(dims)}, too large for the limit of "
            f"{MAX_TENSOR_BYTES >> 30} GiB a tensor. The model is probably damaged."
        )
    return -(-math.prod(dims) * bits // 8)


def invalid(cause: str) -> ModelError:
    """Return the error for a malformed model. `cause` completes "The model is invalid: ..."."""
    return ModelError(f"The model is invalid: {cause}. Export it again.")


class _Expansion:
    """Measures the size and depth that a model has once its functions are inlined."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._measured: dict[tuple[str, str, str], tuple[int, int, int] | None] = {}
        self._written = 0

    def measure(
        self, nodes: Sequence[onnx.NodeProto], depth: int, calls: int
    ) -> tuple[int, int, int]:
        """Return how many nodes `nodes` expand to, and how deep their subgraphs and calls nest."""
        self._check_depth(depth, calls)
        self._written += len(nodes)
        count = len(nodes)
        levels = 0
        call_levels = 0
        for node in nodes:
            for graph in subgraph_protos(node.attribute):
                inner = self.measure(graph.node, depth + 1, calls)
                count += inner[0]
                levels = max(levels, inner[1] + 1)
                call_levels = max(call_levels, inner[2])
            if (key := (node.domain, node.op_type, node.overload)) in self._functions:
                inner = self._call(key, depth, calls + 1)
                count += inner[0]
                levels = max(levels, inner[1])
                call_levels = max(call_levels, inner[2] + 1)
        self._check_depth(depth + levels, calls + call_levels)
        if count - self._written > MAX_EXPANDED_NODES:
            raise ModelError(
                f"The model's functions expand beyond the limit of {MAX_EXPANDED_NODES:,} nodes."
            )
        return count, levels, call_levels

    def _call(self, key: tuple[str, str, str], depth: int, calls: int) -> tuple[int, int, int]:
        if key not in self._measured:
            self._measured[key] = None
            self._measured[key] = self.measure(self._functions[key].node, depth, calls)
        measured = self._measured[key]
        if measured is None:
            raise invalid(f"the function {key[1]!r} is recursive, so its nesting has no end")
        return measured

    @staticmethod
    def _check_depth(depth: int, calls: int) -> None:
        if depth > MAX_SUBGRAPH_DEPTH:
            raise ModelError(
                f"The model's subgraphs are nested beyond the depth limit of {MAX_SUBGRAPH_DEPTH}."
            )
        if calls > MAX_CALL_DEPTH:
            raise ModelError(
                f"The model's function calls are nested beyond the depth limit of {MAX_CALL_DEPTH}."
            )


def _opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int:
    return next((entry.version for entry in imports if entry.domain in ("", "ai.onnx")), 0)


def _check_body(body: _Body, outer: ChainMap[str, None], opset: int) -> None:
    if isinstance(body, onnx.GraphProto):
        given = [value.name for value in body.input]
        given += [tensor.name for tensor in body.initializer]
        given += [sparse.values.name for sparse in body.sparse_initializer]
        outputs = [value.name for value in body.output]
    else:
        given = list(body.input)
        outputs = list(body.output)
    if "" in given:
        raise invalid(f"an input or initializer of {body.name!r} has no name")
    local = dict.fromkeys(given)
    for node in body.node:
        for name in filter(None, node.output):
            if name in local:
                raise invalid(f"the tensor {name!r} is defined twice")
            local[name] = None
    scope = outer.new_child(local)
    for node in body.node:
        for name in filter(None, node.input):
            if name not in local and name not in outer:
                raise invalid(f"{_describe(node)} reads {name!r}, which nothing produces")
        for attribute in node.attribute:
            if not attribute.type and not attribute.ref_attr_name:
                raise invalid(f"the attribute {attribute.name!r} of {_describe(node)} has no type")
        if node.domain in ("", "ai.onnx"):
            _check_signature(node, opset)
        for graph in subgraph_protos(node.attribute):
            _check_body(graph, scope, opset)
    for name in outputs:
        if name not in scope:
            raise invalid(f"nothing produces the output {name!r}")


def _check_signature(node: onnx.NodeProto, opset: int) -> None:
    inputs, attributes = _requirements(node.op_type, opset)
    for index in inputs:
        if index >= len(node.input) or not node.input[index]:
            raise invalid(f"{_describe(node)} lacks its required input {index}")
    for name in attributes:
        if all(attribute.name != name for attribute in node.attribute):
            raise invalid(f"{_describe(node)} lacks its required attribute {name!r}")
    if not node.output:
        raise invalid(f"{_describe(node)} has no outputs")


@functools.lru_cache(maxsize=4096)
def _requirements(op_type: str, opset: int) -> tuple[list[int], list[str]]:
    try:
        schema = onnx.defs.get_schema(op_type, opset)
    except (onnx.defs.SchemaError, TypeError):
        # onnxruntime has operators of its own in the standard domain.
        return [], []
    single = onnx.defs.OpSchema.FormalParameterOption.Single
    return (
        [index for index, formal in enumerate(schema.inputs) if formal.option == single],
        [name for name, attribute in schema.attributes.items() if attribute.required],
    )


def _describe(node: onnx.NodeProto) -> str:
    return f"the {node.op_type} node {node.name!r}" if node.name else f"a {node.op_type} node"
