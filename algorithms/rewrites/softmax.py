"""Give a Softmax over an inner axis, such as the channels of a feature map, a faster form.

onnxruntime swaps that axis with the last one, works on each row, and swaps back. The swap is quick
only between neighbouring axes, and a short row takes nearly as long as one of 20 values.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from nc_onnx.plugin import Context, GraphEditor, Match, RewriteRule, Stage, is_op, name_of

from ._pairs import dequantizer_of, price, quantizer_of
from ._writing import Writer, hand_over

# Before this opset, a Softmax works on all the axes from its own on.
_ONE_AXIS_OPSET = 13
# From this opset on, a Reshape can be told that a size of 0 means no values.
_ALLOW_ZERO_OPSET = 14
# The small nodes that work out shapes.
_SHAPE_NODES = 7


@dataclass(frozen=True, kw_only=True)
class InnerSoftmax(Match):
    """A Softmax, with its input's shape in one run, and its axis counted from the front."""

    shape: tuple[int, ...]
    axis: int

    def times(self, context: Context) -> dict[str, float]:
        """The predicted time of each form. Of equal ones, the first is to be taken."""
        values = math.prod(self.shape)
        rows = values / max(self.shape[self.axis], 1)
        lines = math.prod(self.shape[: self.axis + 1])
        kernel = {"float_curve": values, "softmax_row": rows}
        swap = "float_copy" if self.axis == len(self.shape) - 2 else "strided_copy"
        forms: dict[str, dict[str, float]] = {
            "unchanged": {**kernel, swap: 2 * values},
            "merged": {**kernel, "float_copy": 2 * values, "static_call": _SHAPE_NODES},
            # Each of its passes works along the axes behind, one line at a time.
            "in parts": {"softmax_in_parts": values, "row_pass": 8 * lines, "static_call": 4},
        }
        return {name: price(context, amounts) for name, amounts in forms.items()}

    def fastest(self, context: Context) -> str:
        times = self.times(context)
        return min(times, key=times.__getitem__)


class FlattenSoftmax(RewriteRule[InnerSoftmax]):
    """Merge the axes behind the Softmax's or, if its axis is short, spell the Softmax out."""

    name = "inner_softmax"
    stage = Stage.FINISH

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[InnerSoftmax]:
        model = context.model
        if not context.target.onnxruntime_cpu or model.opset_imports[""] < _ONE_AXIS_OPSET:
            return
        for node in model.graph:
            if node in nodes and _may_be_inner(node):
                sizes = context.probe().sizes(node.inputs[0]) or ()
                axis = node.attributes.get_int("axis", -1) % max(len(sizes), 1)
                if axis < len(sizes) - 1:
                    shape = tuple(first for first, _ in sizes)
                    yield InnerSoftmax(replaced=[node], shape=shape, axis=axis)

    def check(self, context: Context, match: InnerSoftmax) -> str | None:
        (node,) = match.replaced
        if dequantizer_of(node.inputs[0]) and quantizer_of(node.outputs[0]):
            return "it has an integer kernel"
        return "no other form is faster" if match.fastest(context) == "unchanged" else None

    def replace(self, context: Context, editor: GraphEditor, match: InnerSoftmax) -> None:
        (node,) = match.replaced
        source = node.inputs[0]
        result = node.outputs[0]
        assert source is not None
        write = Writer(editor, name_of(result))
        if match.fastest(context) == "merged":
            shares = _merged(context, write, source, match)
        else:
            shares = _in_parts(write, source, match.axis)
        context.probe().record(shares, context.probe().sizes(result))
        hand_over(result, shares, result.consumers())
        write.finish()


def _merged(context: Context, write: Writer, source: ir.Value, match: InnerSoftmax) -> ir.Value:
    """Append the Softmax with one axis behind its own, so that the two are quick to swap."""
    has_allow_zero = context.model.opset_imports[""] >= _ALLOW_ZERO_OPSET
    literally = {"allowzero": 1} if has_allow_zero else {}
    # A size of -1 cannot be worked out for an empty batch.
    behind = write("ReduceProd", write.sizes(source, match.axis + 1, len(match.shape)))
    merged_shape = write("Concat", write.sizes(source, 0, match.axis + 1), behind, axis=0)
    shares = write("Softmax", write("Reshape", source, merged_shape, **literally), axis=match.axis)
    return write("Reshape", shares, write("Shape", source), **literally)


def _in_parts(write: Writer, source: ir.Value, axis: int) -> ir.Value:
    """Append the Softmax as five passes, which swap no axes."""
    peaks = write.reduce("ReduceMax", source, [axis], keepdims=1)
    powers = write("Exp", write("Sub", source, peaks))
    return write("Div", powers, write.reduce("ReduceSum", powers, [axis], keepdims=1))


def _may_be_inner(node: ir.Node) -> bool:
    """Whether this is a float32 Softmax whose axis is not known to be the last."""
    if not is_op(node, "Softmax") or node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    shape = node.outputs[0].shape
    axis = node.attributes.get_int("axis", -1)
    return axis != -1 and (shape is None or axis < len(shape) - 1)
