"""Write a Conv as a matrix product of the patches under its kernel.

A product can have a run-time scale for each patch, and a float result. An integer Conv has one
fixed scale for its whole input, and another for its result. The rewrite itself is exact.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nc_onnx.plugin import (
    Context,
    GraphEditor,
    Layer,
    LayerKind,
    Match,
    RewriteRule,
    layers_of,
    name_of,
)

from .._regions import owns_weight

#: A length: a number if the graph fixes it, and otherwise the name of an int64 scalar.
_Size = int | str

_ON_NUMBERS = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.floordiv,
    "Mod": operator.mod,
}


@dataclass(frozen=True, kw_only=True)
class Convolution(Match):
    """A Conv with a constant weight."""

    layer: Layer


class ConvAsMatMul(RewriteRule[Convolution]):
    """Move the channels last, gather the patches, multiply, and move the channels back.

    Args:
        names: The names of the Convs to rewrite, or None for all.
    """

    name = "conv_as_matmul"

    def __init__(self, names: Collection[str] | None = None) -> None:
        self._names = names

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[Convolution]:
        for layer in (layer for node in nodes for layer in layers_of(node)):
            if layer.kind is LayerKind.CONV and (self._names is None or layer.name in self._names):
                yield Convolution(replaced=[layer.node], layer=layer)

    def check(self, context: Context, match: Convolution) -> str | None:
        return why_no_product(match.layer)

    def replace(self, context: Context, editor: GraphEditor, match: Convolution) -> None:
        layer = match.layer
        output = name_of(layer.node.outputs[0])
        spatial = range(2, len(layer.shape))
        source = name_of(layer.input)
        last = editor.add("Transpose", [source], f"{output}_input", perm=[0, *spatial, 1])
        patches = _Patches(editor, layer).of(last)

        # A patch holds all channels of one kernel position, then those of the next.
        matrix = layer.matrix().reshape(layer.shape).transpose(*spatial, 1, 0)
        matrix = np.ascontiguousarray(matrix).reshape(layer.columns, layer.rows)
        weight = editor.constant(f"{name_of(layer.source)}_matrix", matrix)
        editor.value(weight).meta.update(layer.source.meta)
        result = editor.add("MatMul", [patches, weight], f"{output}_product")
        if len(layer.node.inputs) > 2 and (bias := name_of(layer.node.inputs[2])):
            result = editor.add("Add", [result, bias], f"{output}_biased")
        back = [0, len(spatial) + 1, *range(1, len(spatial) + 1)]
        editor.write("Transpose", [result], [output], perm=back)


def why_no_product(layer: Layer) -> str | None:
    """The reason why a Conv cannot be written as one matrix product, or None if it can."""
    if layer.groups > 1:
        return "its channels are in groups"
    if not owns_weight(layer):
        return "its weight is shared, and would be stored twice"
    if _pads_to_same(layer) and any(axis.stride > axis.reach for axis in _axes_of(layer)):
        return "runtimes disagree on automatic padding where a stride exceeds the kernel"
    return None


def copies_per_patch(layer: Layer) -> int:
    """How many values the product form copies for each patch, the Transposes aside."""
    axes = _axes_of(layer)
    is_padded = any(axis.before or axis.after for axis in axes) or _pads_to_same(layer)
    padded = is_padded * layer.shape[1] * int(np.prod([axis.stride for axis in axes]))
    return padded + (0 if _is_pointwise(axes) else layer.columns)


@dataclass(frozen=True)
class _Axis:
    """How a Conv moves along one spatial axis."""

    taps: int
    stride: int
    dilation: int
    #: The explicit padding at each end.
    before: int
    after: int

    @property
    def reach(self) -> int:
        """The number of positions from the first tap to the last."""
        return (self.taps - 1) * self.dilation + 1


def _axes_of(layer: Layer) -> list[_Axis]:
    attributes = layer.node.attributes
    kernel = layer.shape[2:]
    rank = len(kernel)
    strides = attributes.get_ints("strides", [1] * rank)
    dilations = attributes.get_ints("dilations", [1] * rank)
    pads = attributes.get_ints("pads", [0] * 2 * rank)
    rows = zip(kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [_Axis(*row) for row in rows]


def _pads_to_same(layer: Layer) -> bool:
    return layer.node.attributes.get_string("auto_pad", "NOTSET").startswith("SAME")


def _is_pointwise(axes: list[_Axis]) -> bool:
    return all(axis.taps == axis.stride == 1 for axis in axes)


class _Patches:
    """Queues the nodes that turn [batch, *lengths, channels] into [batch, *positions, columns].

    One Gather copies the patches, in under half the time of a Slice for each tap and a Concat.
    Whatever the graph fixes of the lengths is computed here, so that shapes can still be inferred.
    """

    def __init__(self, editor: GraphEditor, layer: Layer) -> None:
        self._editor = editor
        self._layer = layer
        self._axes = _axes_of(layer)
        self._stem = f"{name_of(layer.node.outputs[0])}_patches"

    def of(self, tensor: str) -> str:
        """Return the name of the patches of `tensor`, the Conv's input with its channels last."""
        layer = self._layer
        batch, *lengths = self._sizes(tensor)
        tensor, lengths = self._padded(tensor, lengths)
        if _is_pointwise(self._axes):
            return tensor
        points = self._add("Flatten", tensor, axis=len(lengths) + 1)
        gathered = self._add("Gather", points, self._indices(batch, lengths))
        shape = self._vector([0, *[0] * len(lengths), layer.columns])
        return self._editor.add("Reshape", [gathered, shape], f"{self._stem}_rows")

    def _sizes(self, tensor: str) -> list[_Size]:
        """The size of the batch, and the length of each spatial axis."""
        known = self._layer.input.shape
        shape = self._add("Shape", tensor)
        sizes: list[_Size] = []
        for index, axis in enumerate([0, *range(2, len(self._layer.shape))]):
            size = None if known is None else known[axis]
            if not isinstance(size, int) or size < 0:
                sizes.append(self._add("Gather", shape, index))
            else:
                sizes.append(size)
        return sizes

    def _padded(self, tensor: str, lengths: list[_Size]) -> tuple[str, list[_Size]]:
        """The tensor with the Conv's padding, and its lengths then."""
        ends = [self._padding(*pair) for pair in zip(self._axes, lengths, strict=True)]
        if all(pair == (0, 0) for pair in ends):
            return tensor, lengths
        before, after = zip(*ends, strict=True)
        padded = self._add("Pad", tensor, self._vector([0, *before, 0, 0, *after, 0]))
        grown = zip(lengths, ends, strict=True)
        return padded, [self._compute("Add", size, self._compute("Add", *e)) for size, e in grown]

    def _padding(self, axis: _Axis, length: _Size) -> tuple[_Size, _Size]:
        if not _pads_to_same(self._layer):
            return axis.before, axis.after
        # The last patch starts at the last multiple of the stride, and has to be whole.
        total: _Size = axis.reach - 1
        if axis.stride > 1:
            beyond = self._compute("Mod", self._compute("Sub", length, 1), axis.stride)
            total = self._compute("Sub", total, beyond)
        less = self._compute("Div", total, 2)
        more = self._compute("Sub", total, less)
        is_upper = self._layer.node.attributes.get_string("auto_pad") == "SAME_UPPER"
        return (less, more) if is_upper else (more, less)

    def _indices(self, batch: _Size, lengths: list[_Size]) -> str:
        """Where each tap lies in the flattened input, as [batch, *positions, *kernel]."""
        rank = len(lengths)
        indices = self._add("Range", 0, batch, 1)
        indices = self._add("Unsqueeze", indices, self._vector(range(1, 2 * rank + 1)))
        for index, (axis, length) in enumerate(zip(self._axes, lengths, strict=True)):
            stop = self._compute("Sub", length, axis.reach - 1)
            starts = self._add("Range", 0, stop, axis.stride)
            starts = self._add("Unsqueeze", starts, self._vector(range(1, 2 * rank - index)))
            taps = np.arange(0, axis.reach, axis.dilation, dtype=np.int64)
            taps = taps.reshape(-1, *[1] * (rank - 1 - index))
            along = self._add("Add", starts, self._editor.constant(f"{self._stem}_taps", taps))
            indices = self._add("Add", self._add("Mul", indices, length), along)
        return indices

    def _add(self, op_type: str, *operands: _Size, **attributes: int) -> str:
        inputs = [x if isinstance(x, str) else self._constant(x) for x in operands]
        return self._editor.add(op_type, inputs, self._stem, **attributes)

    def _constant(self, numbers: int | Sequence[_Size]) -> str:
        return self._editor.constant(self._stem, numbers, ir.DataType.INT64)

    def _compute(self, op_type: str, left: _Size, right: _Size) -> _Size:
        if isinstance(left, int) and isinstance(right, int):
            return int(_ON_NUMBERS[op_type](left, right))
        return self._add(op_type, left, right)

    def _vector(self, sizes: Sequence[_Size]) -> str:
        if all(isinstance(size, int) for size in sizes):
            return self._constant(sizes)
        parts = [
            self._constant([size])
            if isinstance(size, int)
            else self._add("Unsqueeze", size, self._constant([0]))
            for size in sizes
        ]
        return self._add("Concat", *parts, axis=0)
