"""What the graph says about an output: what made it, and whether its order means anything."""

from __future__ import annotations

import re

import onnx_ir as ir

from nc_onnx.graph.values import is_op, reads, subgraphs_of
from nc_onnx.ops.table import Role, operator_of

#: Stands for every spelling of LayerNormalization and its kin.
NORMALIZATION = "Normalization"
PRODUCTS = frozenset(("MatMul", "Gemm", "FusedMatMul", "FusedGemm", "Einsum"))
LINEAR = PRODUCTS | {"Conv", "ConvTranspose"}

_KEEPS_MEANING = (
    *("Identity", "Cast", "Dropout", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten"),
    *("Slice", "Split", "Gather", "Expand", "Resize", "ReduceMean", "GlobalAveragePool", "ZipMap"),
)
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_SELECTIONS = ("NonMaxSuppression", "NonZero", "Unique", "Compress", "TopK")


def _is_constant(value: ir.Value | None) -> bool:
    return value is None or ir.convenience.get_const_tensor(value) is not None


def _sources(value: ir.Value, node: ir.Node) -> list[ir.Value | None]:
    """The tensors that `value` only moves, scales or shifts."""
    if node.op_type == "If":
        return [body.outputs[node.outputs.index(value)] for body in subgraphs_of(node)]
    if node.op_type in ("Concat", "Where"):
        return list(node.inputs[node.op_type == "Where" :])
    if node.op_type in _ARITHMETIC and any(map(_is_constant, node.inputs)):
        return list(node.inputs)
    return [node.inputs[0]] if node.op_type in _KEEPS_MEANING else []


def _is_normalization(node: ir.Node) -> bool:
    if is_op(node, "Div") and (divisor := node.inputs[1]) is not None:
        return is_op(divisor.producer(), "Sqrt")
    return bool(re.search("(Layer|RMS|Lp)Normalization", node.op_type))


def origins_of(output: ir.Value) -> frozenset[str]:
    """The types of the last operators that gave the output its meaning."""
    found = set()
    seen = {output}
    pending = [output]
    while pending:
        if (node := (value := pending.pop()).producer()) is None:
            continue
        sources = [v for v in _sources(value, node) if v is not None and not _is_constant(v)]
        if not sources:
            found.add(NORMALIZATION if _is_normalization(node) else node.op_type)
        pending.extend(source for source in sources if source not in seen)
        seen.update(sources)
    return frozenset(found)


def selected_tensors(graph: ir.Graph) -> set[ir.Value]:
    """The tensors that list items picked by computed values, as a detector's boxes do."""
    computed: set[ir.Value] = set()
    selected: set[ir.Value] = set()
    for node in graph:
        inner = [node, *(n for body in subgraphs_of(node) for n in body.all_nodes())]
        sources = computed.intersection(reads(node))
        is_weighted = any(operator_of(n).role is Role.WEIGHTED for n in inner)
        if is_op(node, "Shape", "Size") or not (sources or is_weighted):
            continue
        computed.update(node.outputs)
        # Pooling forgets the order, and adding to an unselected tensor restores it.
        ends = node.op_type.startswith("Reduce") or is_op(node, "OneHot", "Einsum")
        ends |= is_op(node, *_ARITHMETIC, "Where", "MatMul") and not sources <= selected
        ends |= node.op_type.startswith("Scatter") and node.op_type != "ScatterND"
        if any(is_op(n, *_SELECTIONS) for n in inner) or (sources & selected and not ends):
            selected.update(node.outputs)
    return selected
