"""Let a network's first Conv use the fast integer kernel, which needs a multiple of 4 channels.

With a stride of 2, each block of 2 x 2 pixels becomes one pixel of 12 channels, and a 7 x 7 kernel
becomes one of 4 x 4 with a stride of 1. The integers only change places, so the result is exact.

It takes two steps. `plan_blocks` decides before the weights are rounded, so that the search knows
what the layer costs on integers. If the search leaves it there, `StemInBlocks` rewrites it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from nc_onnx import QuantType
from nc_onnx.plugin import (
    Array,
    Context,
    GraphEditor,
    Layer,
    Match,
    Mode,
    NodePlan,
    RewriteRule,
    Stage,
    array_of,
    is_op,
    name_of,
)

from ._pairs import channels_first, channels_last, dequantizer_of, static_form
from ._writing import Writer

# The fast kernel takes input channels in groups of the first number, and filters of the second.
_CHANNEL_GROUP = 4
_FILTER_GROUP = 8
# From this opset on, Pad and Max take integers.
_OPSET = 12
_SAME = ("SAME_UPPER", "SAME_LOWER")


def plan_blocks(context: Context, layers: list[Layer]) -> None:
    """Mark those of `layers` that are predicted to run faster in blocks of pixels."""
    plan = context.plan
    suited = [x for x in layers if _suits(context, x) and _is_usual(plan.nodes.get(x.name))]
    if not suited:
        return
    work = context.work()
    for layer in suited:
        form = plan.nodes[layer.name]
        spec = form.weight
        if spec is not None and spec.safe_pairs:
            # The usual pairs stay safe too, since a search measures the layer as it is now.
            spec = replace(spec, more_pairs=_pairs_in_blocks(layer))
        in_blocks = replace(form, weight=spec, in_blocks=True)
        if work.of_layer(layer, in_blocks, plan) < 0:
            plan.nodes[layer.name] = in_blocks


def _pairs_in_blocks(layer: Layer) -> tuple[tuple[int, int], ...]:
    """The layer's columns in the pairs that the kernel for blocks adds in 16 bits."""
    # They are numbered from 1, which tells them from the added zeros.
    numbers = np.arange(1, layer.columns + 1).reshape(1, *layer.shape[1:])
    blocked = _kernel_in_blocks(numbers, np.array(layer.node.attributes.get_ints("strides", ())))
    pairs = blocked.transpose(*channels_last(4)).reshape(-1, 2)
    return tuple((first - 1, second - 1) for first, second in pairs.tolist() if first and second)


def _suits(context: Context, layer: Layer) -> bool:
    """Whether this is a plain Conv of pictures that only its blocks of pixels give the kernel."""
    node = layer.node
    if not (context.target.onnxruntime_cpu and is_op(node, "Conv") and len(layer.shape) == 4):
        return False
    down, across = node.attributes.get_ints("strides", (1, 1))
    channels = layer.shape[1]
    return (
        node.graph is context.model.graph
        and context.model.opset_imports[""] >= _OPSET
        and layer.groups == 1
        and set(node.attributes.get_ints("dilations", (1,))) == {1}
        and channels % _CHANNEL_GROUP != 0
        and channels * down * across % _CHANNEL_GROUP == 0
        and layer.rows % _FILTER_GROUP == 0
    )


def _is_usual(form: NodePlan | None) -> bool:
    """Whether the layer is static, with the types that the fast kernel takes."""
    if form is None or form.mode is not Mode.STATIC or form.weight is None or form.pair_on_weight:
        return False
    weights = form.weight.grid
    is_symmetric_int8 = weights.dtype is QuantType.QInt8 and weights.symmetric
    return is_symmetric_int8 and form.activation.grid.dtype is QuantType.QUInt8


@dataclass(frozen=True)
class _Operand:
    """Where the integers of a Conv's input or weight are read: by its DQ, or by the Conv itself."""

    reader: ir.Node
    #: The input with the integers. Their scale and zero point follow it.
    index: int

    @property
    def inputs(self) -> Sequence[ir.Value | None]:
        return self.reader.inputs[self.index : self.index + 3]

    def replace(self, write: Writer, conv: ir.Node, slot: int, levels: ir.Value) -> None:
        """Have `conv` read other integers on the same grid. In QDQ form, its input is `slot`."""
        if self.reader is conv:
            conv.replace_input_with(self.index, levels)
            return
        # Other layers may share the DQ.
        attributes = {name: each.value for name, each in self.reader.attributes.items()}
        values = write("DequantizeLinear", levels, *self.inputs[1:], **attributes)
        conv.replace_input_with(slot, values)


@dataclass(frozen=True, kw_only=True)
class Stem(Match):
    """An integer Conv, in `kept`, that the plan has marked."""

    pixels: _Operand
    weight: _Operand


class StemInBlocks(RewriteRule[Stem]):
    """Pad the integer picture, cut it into blocks, and rearrange the kernel to match."""

    name = "stem_in_blocks"
    stage = Stage.FINISH

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[Stem]:
        for conv in (node for node in nodes if is_op(node, "Conv", "QLinearConv")):
            form = static_form(context, conv)
            if form is None or not form.in_blocks:
                continue
            if is_op(conv, "QLinearConv"):
                yield Stem(kept=[conv], pixels=_Operand(conv, 0), weight=_Operand(conv, 3))
                continue
            pixels, weight = map(dequantizer_of, conv.inputs[:2])
            if pixels is not None and weight is not None:
                yield Stem(kept=[conv], pixels=_Operand(pixels, 0), weight=_Operand(weight, 0))

    def check(self, context: Context, match: Stem) -> str | None:
        if array_of(match.weight.inputs[0]) is None:
            return "its integers are not stored in the kernel's shape"
        return None

    def replace(self, context: Context, editor: GraphEditor, match: Stem) -> None:
        (conv,) = match.kept
        write = Writer(editor, name_of(conv))
        picture, _, zero_point = (*match.pixels.inputs, None)[:3]
        assert picture is not None
        kernel = np.asarray(array_of(match.weight.inputs[0]))
        strides = np.array(conv.attributes.get_ints("strides", ()))
        blocked = _kernel_in_blocks(kernel, strides)

        size = write.sizes(picture, 2, 4)
        before, results = _padding_and_results(write, conv, size, np.array(kernel.shape[2:]))
        blocks = write("Add", results, np.array(blocked.shape[2:]) - 1)
        # This is negative if no result reads the last rows, and Pad then cuts them off.
        after = write("Sub", write("Sub", write("Mul", blocks, strides), size), before)
        pads = write("Concat", [0, 0], before, [0, 0], after, axis=0)
        picture = write("Pad", picture, pads, zero_point)
        picture = _picture_in_blocks(write, picture, blocks, kernel.shape[1], strides)

        match.pixels.replace(write, conv, 0, picture)
        match.weight.replace(write, conv, 1, write.tensor(blocked))
        for name in ("auto_pad", "kernel_shape", "pads", "strides"):
            conv.attributes.pop(name, None)
        write.finish()


def _padding_and_results(
    write: Writer, conv: ir.Node, size: ir.Value, window: Array
) -> tuple[ir.Value, ir.Value]:
    """For the two axes of a picture of `size`: the padding in front, and the result's size."""
    strides = np.array(conv.attributes.get_ints("strides", ()))
    rule = conv.attributes.get_string("auto_pad", "NOTSET")
    if rule not in _SAME:
        pads = conv.attributes.get_ints("pads") if rule != "VALID" else None
        before, after = np.reshape(pads or [0] * 4, (2, 2))
        reach = write("Add", size, before + after - window + strides)
        return write.tensor(before), write("Div", reach, strides)
    results = write("Div", write("Add", size, strides - 1), strides)
    covered = write("Add", write("Mul", results, strides), window - strides)
    total = write("Max", write("Sub", covered, size), [0])
    return write("Div", write("Add", total, [int(rule == "SAME_LOWER")]), [2]), results


def _picture_in_blocks(
    write: Writer, picture: ir.Value, blocks: ir.Value, channels: int, strides: Array
) -> ir.Value:
    """Make each block a pixel, whose values are ordered by column, then channel, then row.

    Each Transpose moves a single axis, which onnxruntime does many times as fast as any other.
    The last one cancels against that of the Conv.
    """
    down, across = strides.tolist()
    rows = write("Slice", blocks, [0], [1])
    width = write("Mul", write("Slice", blocks, [1], [2]), [across])

    def reshaped(value: ir.Value, *sizes: ir.Value | list[int]) -> ir.Value:
        return write("Reshape", value, write("Concat", [0], *sizes, axis=0))

    picture = reshaped(picture, [channels], rows, write("Mul", width, [down]))
    picture = write("Transpose", picture, perm=[0, 2, 1, 3])
    picture = reshaped(picture, rows, [channels * down], width)
    picture = write("Transpose", picture, perm=[0, 1, 3, 2])
    picture = reshaped(picture, blocks, [across * channels * down])
    return write("Transpose", picture, perm=channels_first(4))


def _kernel_in_blocks(kernel: Array, strides: Array) -> Array:
    """The kernel for `_picture_in_blocks`, filled up with zeros to whole blocks."""
    filters, channels, height, width = kernel.shape
    down, across = strides.tolist()
    kernel = np.pad(kernel, [(0, 0), (0, 0), (0, -height % down), (0, -width % across)])
    rows = kernel.shape[2] // down
    columns = kernel.shape[3] // across
    kernel = kernel.reshape(filters, channels, rows, down, columns, across)
    return kernel.transpose(0, 5, 1, 3, 2, 4).reshape(filters, -1, rows, columns).copy()
