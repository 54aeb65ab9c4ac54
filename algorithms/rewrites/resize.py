"""Have a nearest Resize of integers copy whole pixels, where onnxruntime looks up each value.

The Resize itself then runs on a picture of the pixels' numbers, so that every way of mapping and
rounding coordinates stays as it was. A Gather fetches the pixels that it names.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nc_onnx.plugin import (
    Context,
    GraphEditor,
    Match,
    RewriteRule,
    Stage,
    array_of,
    is_op,
    name_of,
)

from ._pairs import (
    channels_first,
    channels_last,
    dequantizer_of,
    grid_of,
    price,
    quantizer_of,
    static_form,
)
from ._rows import Size
from ._writing import Writer, hand_over

# From this opset on, a Resize may leave out the inputs that it does not use.
_OPSET = 13
_SCALES = 2
_SIZES = 3
# The small nodes that number the pixels.
_SHAPE_NODES = 12


@dataclass(frozen=True, kw_only=True)
class PixelResize(Match):
    """A Resize of the height and width of the integers `source`, which gives those of `result`."""

    resize: ir.Node
    source: ir.Value
    result: ir.Value
    #: 1 or 3. Only the two axes that are neither this one nor the batch's change their size.
    channel_axis: int
    #: The shape of `result` in one run.
    shape: tuple[int, ...]


class ResizeByGather(RewriteRule[PixelResize]):
    """Replace a static Resize by a Gather of pixels, with the channels last."""

    name = "resize_by_gather"
    stage = Stage.FINISH

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[PixelResize]:
        if not context.target.onnxruntime_cpu or context.model.opset_imports[""] < _OPSET:
            return
        for node in context.model.graph:
            ends = _integer_ends(context, node) if node in nodes and _only_copies(node) else None
            if ends is None:
                continue
            source, result = ends
            before = context.probe().sizes(source) or ()
            after = context.probe().sizes(result) or ()
            if len(before) != 4 or len(after) != 4:
                continue
            for axis in (1, 3):
                if _keeps_axes(node, axis, before, after):
                    shape = tuple(first for first, _ in after)
                    yield PixelResize(
                        replaced=[node],
                        resize=node,
                        source=source,
                        result=result,
                        channel_axis=axis,
                        shape=shape,
                    )
                    break

    def check(self, context: Context, match: PixelResize) -> str | None:
        values = math.prod(match.shape)
        pixels = values / max(match.shape[match.channel_axis], 1)
        gathered = {"static_copy": values, "gathered_pixel": pixels, "static_call": _SHAPE_NODES}
        if price(context, gathered) >= price(context, {"static_resize": values}):
            return "with so few channels or pixels, a Gather is no faster"
        return None

    def replace(self, context: Context, editor: GraphEditor, match: PixelResize) -> None:
        write = Writer(editor, name_of(match.result))
        is_turned = match.channel_axis == 1
        picture = match.source
        if is_turned:
            picture = write("Transpose", picture, perm=channels_last(4))
        area = write.sizes(picture, 1, 3)
        count = write("ReduceProd", area)
        numbers = write("Range", np.int64(0), write("ReduceProd", area, keepdims=0), np.int64(1))
        numbers = write("Cast", numbers, to=ir.DataType.INT32)  # Resize takes no int64.
        numbers = write("Reshape", numbers, _one_plane(write, area, match.channel_axis))
        chosen = _resized(write, numbers, match)
        chosen = write("Squeeze", chosen, [0, match.channel_axis])
        in_a_row = write("Concat", [0], count, write.sizes(picture, 3, 4), axis=0)
        picture = write("Gather", write("Reshape", picture, in_a_row), chosen, axis=1)
        if is_turned:
            picture = write("Transpose", picture, perm=channels_first(4))
        context.probe().record(picture, context.probe().sizes(match.result))
        hand_over(match.result, picture, match.result.consumers())
        write.finish()


def _one_plane(write: Writer, area: ir.Value, channel_axis: int) -> ir.Value:
    """The shape of one picture with one channel, given its height and width."""
    parts = ([1, 1], area) if channel_axis == 1 else ([1], area, [1])
    return write("Concat", *parts, axis=0)


def _resized(write: Writer, numbers: ir.Value, match: PixelResize) -> ir.Value:
    """Append the matched Resize, for one picture with one channel."""
    node = match.resize
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    if (sizes := _sizes_of(node)) is None:
        return write("Resize", numbers, None, node.inputs[_SCALES], **attributes)
    first = 2 if match.channel_axis == 1 else 1
    area = write("Slice", sizes, [first], [first + 2])
    shape = _one_plane(write, area, match.channel_axis)
    return write("Resize", numbers, None, None, shape, **attributes)


def _only_copies(node: ir.Node) -> bool:
    """Whether this is a Resize that takes each value of its result from one place of its input."""
    attributes = node.attributes
    return (
        is_op(node, "Resize")
        and attributes.get_string("mode", "nearest") == "nearest"
        and attributes.get_string("coordinate_transformation_mode") != "tf_crop_and_resize"
        and attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
        and "axes" not in attributes
    )


def _integer_ends(context: Context, node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """The integers that a Resize reads and writes, itself or through a pair on either side."""
    source = node.inputs[0]
    form = static_form(context, node)
    if source is not None and form is not None and form.operator_form:
        return source, node.outputs[0]
    before = dequantizer_of(source)
    after = quantizer_of(node.outputs[0])
    if before is None or after is None or before.inputs[0] is None:
        return None
    is_same_grid = grid_of(before) is not None and grid_of(before) == grid_of(after)
    return (before.inputs[0], after.outputs[0]) if is_same_grid else None


def _sizes_of(node: ir.Node) -> ir.Value | None:
    """The input with the result's sizes. It is None if the Resize has scales instead."""
    return node.inputs[_SIZES] if len(node.inputs) > _SIZES else None


def _keeps_axes(
    node: ir.Node, channel_axis: int, before: Sequence[Size], after: Sequence[Size]
) -> bool:
    """Whether the Resize leaves the batch and the channels alone, for inputs of every size.

    Sizes are often computed, and then the probe's sizes `before` and `after` it have to tell.
    """
    if _sizes_of(node) is not None:
        # A free axis, such as a height, may keep its size in the probe's runs by chance.
        channels = {*before[channel_axis], *after[channel_axis]}
        return before[0] == after[0] and len(channels) == 1
    scales = array_of(node.inputs[_SCALES])
    return scales is not None and scales[0] == scales[channel_axis] == 1
