"""Keep a residual sum and the norm after it apart.

On onnxruntime 1.32 the fused kernel takes three to seven times as long as its two parts. The
runtime would fuse an Add with the norm again, but it fuses nothing with a Sum.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import onnx_ir as ir

from nc_onnx.plugin import (
    Context,
    GraphEditor,
    Match,
    RewriteRule,
    Stage,
    array_of,
    attribute,
    can_raise_opset,
    input_at,
    is_op,
    name_of,
    raise_opset,
)

from ._rows import SKIP_NORMS

_NORM_OPSET = 17
_DEFAULT_EPSILON = 1e-12


class SplitSkipNorm(RewriteRule[Match]):
    """Write a fused norm of a sum as its parts, and an Add that would be fused as a Sum."""

    name = "split_skip_norm"
    stage = Stage.FINISH

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[Match]:
        fused = [node for node in nodes if node.op_type in SKIP_NORMS and _is_splittable(node)]
        if fused and not can_raise_opset(context.model, context.target, _NORM_OPSET):
            fused = []
        # The builder of onnxruntime-genai writes this norm, which is no standard operator.
        has_plain_rms = any(node.op_type == "SimplifiedLayerNormalization" for node in nodes)
        for node in fused:
            if has_plain_rms or node.op_type == "SkipLayerNormalization":
                yield Match(replaced=[node])
        yield from (Match(kept=[node]) for node in nodes if _would_be_fused(node))

    def replace(self, context: Context, editor: GraphEditor, match: Match) -> None:
        if match.kept:
            match.kept[0].op_type = "Sum"
            return
        [node] = match.replaced
        raise_opset(context.model, context.target, _NORM_OPSET)
        is_centred = node.op_type == "SkipLayerNormalization"
        first, second, *parameters = (name_of(input_at(node, i)) for i in range(4 + is_centred))
        result = name_of(node.outputs[0])
        if bias := parameters.pop():
            first = editor.add("Add", [first, bias], f"{result}_biased")
        total = "".join(map(name_of, node.outputs[3:])) or editor.unique(f"{result}_sum")
        editor.write("Sum", [first, second], [total])
        op_type = "LayerNormalization" if is_centred else "SimplifiedLayerNormalization"
        epsilon = attribute(node, "epsilon", _DEFAULT_EPSILON)
        editor.write(op_type, [total, *parameters], [result], epsilon=epsilon)


def _is_splittable(node: ir.Node) -> bool:
    """Whether it computes in float32, and nothing reads its mean or its deviation."""
    gain = array_of(node.inputs[2])
    is_float = gain is not None and gain.dtype == "float32"
    return is_float and not any(x.uses() or x.is_graph_output() for x in node.outputs[1:3])


def _would_be_fused(node: ir.Node) -> bool:
    """Whether the node adds two float tensors of three axes for a LayerNormalization."""
    if not is_op(node, "Add") or node.outputs[0].dtype not in (None, ir.DataType.FLOAT):
        return False
    for value in node.inputs:
        if value is None or array_of(value) is not None:
            return False
        if is_op(value.producer(), "DequantizeLinear") or len(value.shape or range(3)) != 3:
            return False
    readers = {reader.op_type for reader in node.successors()}
    return "LayerNormalization" in readers or {"ReduceMean", "Sub"} <= readers
