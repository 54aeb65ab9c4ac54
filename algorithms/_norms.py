"""Where the operators that normalise the last axis keep their gain and shift."""

from __future__ import annotations

import onnx_ir as ir

from nc_onnx.plugin import is_op

_PLAIN = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
#: These add their first two inputs and a bias, and normalise that. The inputs of gain, shift, bias.
_FUSED = {"SkipLayerNormalization": (2, 3, 4), "SkipSimplifiedLayerNormalization": (2, None, 3)}
_SUM_OUTPUT = 3


def is_skip_norm(node: ir.Node) -> bool:
    return node.domain == "com.microsoft" and node.op_type in _FUSED


def is_norm(node: ir.Node) -> bool:
    return is_op(node, *_PLAIN) or is_skip_norm(node)


def _given(node: ir.Node, index: int | None) -> int | None:
    is_given = index is not None and index < len(node.inputs) and node.inputs[index] is not None
    return index if is_given else None


def gain_and_shift(norm: ir.Node) -> tuple[int, int | None]:
    gain, shift = _FUSED[norm.op_type][:2] if is_skip_norm(norm) else (1, 2)
    return gain, _given(norm, shift)


def addends(skip_norm: ir.Node) -> list[int]:
    bias = _given(skip_norm, _FUSED[skip_norm.op_type][2])
    return [0, 1] if bias is None else [0, 1, bias]


def sum_of(skip_norm: ir.Node) -> ir.Value | None:
    """The output that carries the residual stream on."""
    return skip_norm.outputs[_SUM_OUTPUT] if len(skip_norm.outputs) > _SUM_OUTPUT else None
