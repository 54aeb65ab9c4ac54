"""The input and output positions of the normalisation operators that work on the last axis."""

from __future__ import annotations

import onnx_ir as ir

from nc_onnx.plugin import is_op

_PLAIN = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
# A skip norm adds its first two inputs and a bias, and normalises the sum. Each entry holds the
# input positions of the gain, the shift and that bias.
_FUSED = {"SkipLayerNormalization": (2, 3, 4), "SkipSimplifiedLayerNormalization": (2, None, 3)}
_SUM_OUTPUT = 3


def is_skip_norm(node: ir.Node) -> bool:
    """Whether the node is one of onnxruntime's fusions of a residual sum and a norm."""
    return node.domain == "com.microsoft" and node.op_type in _FUSED


def is_norm(node: ir.Node) -> bool:
    """Whether the node is a layer norm or an RMS norm, with or without a fused sum."""
    return is_op(node, *_PLAIN) or is_skip_norm(node)


def _given(node: ir.Node, index: int | None) -> int | None:
    """`index` if the node has that optional input, and otherwise None."""
    is_given = index is not None and index < len(node.inputs) and node.inputs[index] is not None
    return index if is_given else None


def gain_and_shift(norm: ir.Node) -> tuple[int, int | None]:
    """The input positions of a norm's gain and of its shift, which it may lack."""
    gain, shift = _FUSED[norm.op_type][:2] if is_skip_norm(norm) else (1, 2)
    return gain, _given(norm, shift)


def bias_of_sum(skip_norm: ir.Node) -> int | None:
    """The input position of the bias that a skip norm adds to its sum, if it has one."""
    return _given(skip_norm, _FUSED[skip_norm.op_type][2])


def addends(skip_norm: ir.Node) -> list[int]:
    """The input positions of the tensors that a skip norm sums."""
    bias = bias_of_sum(skip_norm)
    return [0, 1] if bias is None else [0, 1, bias]


def sum_of(skip_norm: ir.Node) -> ir.Value | None:
    """A skip norm's output of the sum itself, which carries the residual stream on."""
    return skip_norm.outputs[_SUM_OUTPUT] if len(skip_norm.outputs) > _SUM_OUTPUT else None
