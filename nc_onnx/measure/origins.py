"""What the graph says about an output: what made it, and whether its order means anything."""

from __future__ import annotations

import re

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.traversal import reachable
from nc_onnx.graph.values import MICROSOFT, array_of, dims_of, is_op, reads, subgraphs_of
from nc_onnx.ops.table import Role, operator_of

#: Stands for every spelling of LayerNormalization and its kin.
NORMALIZATION = "Normalization"
LINEAR = frozenset(
    ("MatMul", "Gemm", "FusedMatMul", "FusedGemm", "Einsum", "Conv", "ConvTranspose")
)

_KEEPS_MEANING = (
    *("Identity", "Cast", "Dropout", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten"),
    *("Slice", "Split", "Gather", "Expand", "Resize", "ReduceMean", "GlobalAveragePool", "ZipMap"),
    *("QuantizeLinear", "DequantizeLinear"),
)
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_POOLING = ("Div", "Mul", "ReduceSum", "ReduceMax")
_SELECTIONS = ("NonMaxSuppression", "NonZero", "Unique", "Compress", "TopK")
_CHOICES = (*_SELECTIONS, "ArgMax", "ArgMin", "Hardmax", "Multinomial")
# These make digits of a layer's result, and the next ones can put each digit in a place of its own.
_DIGITS = (
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "Sign"),
    *("Round", "Floor", "Ceil", "ArgMax", "ArgMin"),
)
_PLACING = ("Mul", "MatMul", "Gemm", "Einsum", "BitShift", "Where", "Gather", "Add", "BitwiseOr")


def _is_constant(value: ir.Value | None) -> bool:
    return value is None or ir.convenience.get_const_tensor(value) is not None


def _sources(value: ir.Value, node: ir.Node) -> list[ir.Value | None]:
    """Return the tensors that `value` only moves, scales or shifts."""
    if node.op_type == "If":
        return [body.outputs[node.outputs.index(value)] for body in subgraphs_of(node)]
    if node.op_type in ("Concat", "Where"):
        return list(node.inputs[node.op_type == "Where" :])
    if node.op_type in _ARITHMETIC and any(map(_is_constant, node.inputs)):
        return list(node.inputs)
    return [node.inputs[0]] if node.op_type in _KEEPS_MEANING else []


def is_normalization(node: ir.Node) -> bool:
    """Return whether the node divides each vector by its own size, as a layer norm does."""
    if is_op(node, "Div") and (divisor := node.inputs[1]) is not None:
        return is_op(divisor.producer(), "Sqrt")
    return bool(re.search("(Layer|RMS|Lp)Normalization", node.op_type))


def _last_nodes(output: ir.Value) -> set[ir.Node]:
    """Return the last nodes before the output that do more than move, scale or shift values."""
    found = set()
    seen = {output}
    pending = [output]
    while pending:
        value = pending.pop()
        if (node := value.producer()) is None:
            continue
        sources = [v for v in _sources(value, node) if v is not None and not _is_constant(v)]
        if not sources:
            found.add(node)
        pending.extend(source for source in sources if source not in seen)
        seen.update(sources)
    return found


def origins_of(output: ir.Value) -> frozenset[str]:
    """Return the types of the last operators that gave the output its meaning."""
    nodes = _last_nodes(output)
    return frozenset(NORMALIZATION if is_normalization(node) else node.op_type for node in nodes)


def head_widths(output: ir.Value, *, through_sigmoid: bool = False) -> set[int | None]:
    """Return the numbers of channels of the linear layers that give the output.

    The set is empty if anything else gives it, and holds None where the graph does not say.
    """
    nodes = _last_nodes(output)
    # Two heads may be added up, as a distilled classifier's are.
    passed = ("Add", "Sigmoid") if through_sigmoid else ("Add",)
    for node in [node for node in nodes if is_op(node, *passed)]:
        nodes.remove(node)
        nodes.update(last for value in node.inputs if value for last in _last_nodes(value))
    return set(map(_width, nodes)) if all(node.op_type in LINEAR for node in nodes) else set()


def _width(node: ir.Node) -> int | None:
    weight = node.inputs[1] if len(node.inputs) > 1 else None
    tensor = None if weight is None else ir.convenience.get_const_tensor(weight)
    if tensor is None or len(sizes := dims_of(tensor)) < 2:
        return None
    if node.op_type == "ConvTranspose":
        return sizes[1] * node.attributes.get_int("group", 1)
    is_transposed = node.attributes.get_int("transB", 0) == 1
    return sizes[0 if node.op_type == "Conv" or is_transposed else -1]


def is_pooled_normalization(output: ir.Value) -> bool:
    """Return whether the output pools the tokens of a normalisation's result, as encoders do."""
    # A masked mean is Div(ReduceSum(Mul(tokens, mask)), count).
    nodes = _last_nodes(output)
    is_pooled = False
    while len(nodes) == 1 and not is_normalization(node := nodes.pop()):
        if not is_op(node, *_POOLING) or node.inputs[0] is None:
            return False
        is_pooled |= node.op_type.startswith("Reduce")
        if is_pooled and origins_of(node.inputs[0]) == {NORMALIZATION}:
            return True
        nodes = _last_nodes(node.inputs[0])
    return False


def selected_tensors(graph: ir.Graph) -> set[ir.Value]:
    """Return the tensors that list items picked by computed values, as a detector's boxes do."""
    computed: set[ir.Value] = set()
    selected: set[ir.Value] = set()
    # The largest values in order move smoothly, whichever items they belong to.
    smooth: set[ir.Value] = set()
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
        is_smooth = sources & selected <= smooth
        ends |= is_weighted and is_smooth
        if any(map(_selects, inner)):
            selected.update(node.outputs)
            smooth.update(node.outputs[:1] if is_op(node, "TopK") and is_smooth else ())
        elif sources & selected and not ends:
            selected.update(node.outputs)
            smooth.update(node.outputs if is_smooth else ())
    return selected


def _selects(node: ir.Node) -> bool:
    """Return whether a node picks a list of items. A TopK of one is an ArgMax, with a label."""
    if is_op(node, "TopK") and len(node.inputs) > 1 and node.inputs[1] is not None:
        count = ir.convenience.get_const_tensor(node.inputs[1])
        return count is None or count.numpy().item() != 1
    return is_op(node, *_SELECTIONS)


def may_be_a_code(output: ir.Value) -> bool:
    """Return whether the graph packs decisions into the output, or looks an id up by them.

    The bits of a hash and the digits of a codebook's index are packed so. A plain count is not.
    """
    graph = output.graph
    assert graph is not None
    computed = {value for value in graph.inputs if not _is_constant(value)}
    digits: set[ir.Value] = set()
    codes: set[ir.Value] = set()
    for node in graph:
        sources = computed.intersection(reads(node))
        if not sources or is_op(node, "Shape", "Size"):
            continue
        computed.update(node.outputs)
        if is_op(node, *_DIGITS):
            digits.update(node.outputs)
        elif sources <= digits:
            others = [array_of(value) for value in node.inputs if value and value not in sources]
            # Fractions are the weights of a layer that makes plain numbers again.
            if any(a is not None and a.dtype.kind == "f" and (a % 1).any() for a in others):
                continue
            digits.update(node.outputs)
            # Gather's constant may be the indices, and then it only slices.
            is_placing = is_op(node, *_PLACING) and not (
                is_op(node, "Gather") and node.inputs[0] in sources
            )
            has_places = len(sources) > 1 or any(a is None or np.unique(a).size > 1 for a in others)
            if sources & codes or (is_placing and has_places):
                codes.update(node.outputs)
    return output in codes


def may_be_chosen(output: ir.Value) -> bool:
    """Return whether any operator before the output can pick a class or an item."""
    last = output.producer()
    nodes = reachable([last] if last else [], ir.Node.predecessors)
    return any(
        node.domain not in ("", MICROSOFT) or is_op(node, *_CHOICES) or any(subgraphs_of(node))
        for node in nodes
    )
