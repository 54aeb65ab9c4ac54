"""Find the nodes that compute each token's row from that row alone, and run them on fewer rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import onnx_ir as ir

from nc_onnx.plugin import Probe, array_of, attribute, input_at, is_op, product

from ._attention import VIEWS
from ._writing import Writer, become_copy

Size = tuple[int, int]
_ONE = (1, 1)
# fmt: off
_ELEMENTWISE = (
    "Abs", "Add", "Cast", "Clip", "Div", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish",
    "LeakyRelu", "Log", "Max", "Min", "Mish", "Mul", "Neg", "Pow", "Reciprocal", "Relu", "Round",
    "Sigmoid", "Softplus", "Sqrt", "Sub", "Sum", "Swish", "Tanh", "Where", "Equal", "Greater",
    "Less", "Not", "IsNaN", "BiasGelu", "FastGelu", "QuickGelu",
)
# fmt: on
_PAIR = ("QuantizeLinear", "DequantizeLinear")
#: For each product with a matrix of weights, the inputs that have a row for each token.
_PRODUCTS = {
    **dict.fromkeys(("MatMul", "Gemm", "MatMulInteger", "MatMulNBits"), (0,)),
    "MatMulIntegerToFloat": (0, 2),
}
SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
#: These work along all axes from their `axis` on.
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
#: These work along one `axis`, which by default is this one.
_DEFAULT_AXES = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "LpNormalization"), -1),
    **dict.fromkeys(("Split", "Concat", "Gather", "ArgMax", "ArgMin"), 0),
}
_DOMAINS = ("", "com.microsoft")
# A Slice that ends here or later takes all that follows.
_TO_THE_END = 2**31 - 1


def is_product(node: ir.Node) -> bool:
    """Whether the node is a matrix product, in floats or in integers."""
    return node.op_type in _PRODUCTS and node.domain in _DOMAINS


def is_elementwise(node: ir.Node, probe: Probe) -> bool:
    """Whether each value of the result comes from the operands' values at its own place."""
    if node.op_type in _PAIR:
        return probe.sizes(node.inputs[1]) in ((), (_ONE,))
    return node.domain in _DOMAINS and node.op_type in _ELEMENTWISE


def worked_axes(node: ir.Node, probe: Probe) -> set[int] | None:
    """The axes of its first input along which the node combines or picks values, if known."""
    rank = len(probe.sizes(input_at(node, 0)) or ())
    if not rank or node.domain not in _DOMAINS:
        return None
    if node.op_type in _NORMS:
        return set(range(attribute(node, "axis", -1) % rank, rank))
    if is_op(node, "GlobalAveragePool"):  # tf2onnx writes a norm's means so.
        return set(range(2, rank))
    if node.op_type in _DEFAULT_AXES:
        return {attribute(node, "axis", _DEFAULT_AXES[node.op_type]) % rank}
    if (index := _axes_input(node)) is None:
        return None
    axes = attribute(node, "axes", array_of(input_at(node, index)))
    return None if axes is None or not len(axes) else {int(axis) % rank for axis in axes}


def _axes_input(node: ir.Node) -> int | None:
    return 3 if is_op(node, "Slice") else 1 if node.op_type.startswith("Reduce") else None


def row_sources(node: ir.Node, probe: Probe) -> list[ir.Value]:
    """The inputs whose rows a product, a norm or an elementwise node turns into its result's."""
    is_per_row = is_product(node) or is_op(node, "Identity") or node.op_type in _NORMS
    if is_elementwise(node, probe):
        inputs = node.inputs
    elif is_per_row and not attribute(node, "transA"):
        inputs = node.inputs[:1]
    else:
        return []
    leading = (probe.sizes(node.outputs[0]) or ())[:-1]
    return [x for x in inputs if x and leading and (probe.sizes(x) or ())[:-1] == leading]


class Rows:
    """The tensors with a row for each token of a batch, and the nodes that keep those rows apart.

    Such a tensor is [batch, tokens, width] or [batch * tokens, width].

    Args:
        probe: It has the shapes.
        leading: The sizes of the batch and of the tokens.
    """

    def __init__(self, probe: Probe, leading: tuple[Size, ...]) -> None:
        self.probe = probe
        self.leading = leading

    def width(self, value: ir.Value | None) -> int | None:
        """The length of the tensor's rows, or None if it has no row for each token."""
        sizes = self.probe.sizes(value)
        if not sizes or sizes[:-1] not in (self.leading, (product(self.leading),)):
            return None
        return sizes[-1][0] if sizes[-1][0] == sizes[-1][1] else None

    def is_flat(self, value: ir.Value | None) -> bool:
        """Whether a tensor with rows has the batch and the tokens along one axis."""
        return len(self.probe.sizes(value) or ()) == 2

    def inputs_of(self, node: ir.Node) -> list[int]:
        """The node's inputs that have rows, if it keeps them apart. Otherwise the list is empty."""
        if not all(self.width(value) for value in node.outputs if value.name):
            return []
        indices = self._candidates(node)
        with_rows = [index for index in indices if self.width(node.inputs[index])]
        others = (node.inputs[index] for index in indices if index not in with_rows)
        return with_rows if all(map(self._is_same_for_all, others)) else []

    def source_of_sizes(self, nodes: Sequence[ir.Node]) -> ir.Value | None:
        """A tensor of [batch, tokens, width] that comes before all of these nodes."""
        node = nodes[0] if nodes else None
        if node is not None and is_op(node, "Attention"):
            return node.inputs[0]
        while node is not None and (indices := self.inputs_of(node)):
            value = node.inputs[indices[0]]
            if value is None or not self.is_flat(value):
                return value
            node = value.producer()
        return None

    def _candidates(self, node: ir.Node) -> list[int]:
        """The inputs that either have rows, or must be the same for all rows."""
        given = [index for index, value in enumerate(node.inputs) if value is not None]
        if is_elementwise(node, self.probe) or node.op_type in SKIP_NORMS:
            return given
        if is_op(node, *VIEWS):
            return [0]
        if is_product(node):
            is_matrix = len(self.probe.sizes(node.inputs[1]) or ()) == 2
            if attribute(node, "transA") or not (is_matrix or node.op_type == "MatMulNBits"):
                return []
            return [*_PRODUCTS[node.op_type], *(given[2:] if is_op(node, "Gemm") else ())]
        last = len(self.probe.sizes(input_at(node, 0)) or ()) - 1
        keeps_rank = len(self.probe.sizes(node.outputs[0]) or ()) == last + 1
        if not keeps_rank or worked_axes(node, self.probe) != {last}:
            return []
        return given if is_op(node, "Concat") or node.op_type in _NORMS else [0]

    def _is_same_for_all(self, value: ir.Value | None) -> bool:
        sizes = self.probe.sizes(value)
        return sizes is not None and product(sizes[:-1]) == _ONE


class Region:
    """Rewrites nodes that keep rows apart, so that they work on a matrix of only some rows.

    Args:
        write: Writes the new nodes.
        rows: The tensors with rows.
        nodes: The nodes, in order. Any that mixes rows is left for the caller to rewrite.
    """

    def __init__(self, write: Writer, rows: Rows, nodes: Sequence[ir.Node]) -> None:
        self._write = write
        self._rows = rows
        self._nodes = nodes
        self.tensors = [value for node in nodes for value in node.outputs if value.name]
        self._widths = {value: rows.width(value) or 0 for value in self.tensors}
        source = rows.source_of_sizes(nodes)
        assert source is not None
        #: The sizes of the batch and of the tokens, at run time.
        self.leading = write.sizes(source, 0, 2)
        self._shapes = cache(self._shape)

    def shape_of(self, value: ir.Value) -> ir.Value:
        """The shape that a tensor with rows had before this rewrite, at run time."""
        return self._shapes(self._rows.width(value), self._rows.is_flat(value))

    def by_token(self, width: int | None) -> ir.Value:
        """The shape [batch, tokens, width], at run time."""
        return self._shapes(width, False)

    def rewrite(self, enter: Callable[[ir.Value], ir.Value]) -> None:
        """Edit the nodes in place. `enter` gives the chosen rows of a tensor from outside."""
        enter = cache(enter)
        inside = set(self.tensors)
        for node in self._nodes:
            if not (with_rows := self._rows.inputs_of(node)):
                continue
            has_axes = worked_axes(node, self._rows.probe) is not None
            for index, value in enumerate(node.inputs):
                if value is None or value in inside:
                    continue
                rank = len(self._rows.probe.sizes(value) or ())
                if index in with_rows:
                    node.replace_input_with(index, enter(value))
                elif rank > 2 and not is_product(node):
                    # Broadcasting would give the result as many axes.
                    node.replace_input_with(index, self._write("Reshape", value, [-1]))
            if has_axes:
                self._count_axes_from_the_end(node)
            if is_op(node, *VIEWS) and (source := node.inputs[0]) is not None:
                become_copy(node, source)

    def answer_shape_readers(self) -> None:
        """Give whatever reads the shape of one of the tensors the shape that it had."""
        for value in self.tensors:
            for reader in (node for node in value.consumers() if is_op(node, "Shape")):
                self.answer(reader, self.shape_of(value))

    def answer(self, reader: ir.Node, shape: ir.Value) -> None:
        """Have a Shape node give `shape`, or its part of that, without reading its tensor."""
        bounds = [attribute(reader, "start", 0)], [attribute(reader, "end", _TO_THE_END)]
        become_copy(reader, self._write("Slice", shape, *bounds))

    def finish(self, count: Size) -> None:
        """Note that the tensors now have `count` rows at most, and put the graph in order."""
        for value, width in self._widths.items():
            value.shape = ir.Shape([None, width])
            self._rows.probe.record(value, (count, (width, width)))
        self._write.finish()

    def _shape(self, width: int | None, is_flat: bool) -> ir.Value:
        assert width is not None
        write = self._write
        leading = write.reduce("ReduceProd", self.leading, [0], 1) if is_flat else self.leading
        return write("Concat", leading, [width], axis=0)

    def _count_axes_from_the_end(self, node: ir.Node) -> None:
        if is_op(node, "GlobalAveragePool"):
            assert node.inputs[0] is not None
            become_copy(node, self._write.reduce("ReduceMean", node.inputs[0], [-1], keepdims=1))
        elif (index := _axes_input(node)) is None:
            node.attributes["axis"] = ir.AttrInt64("axis", -1)
        elif "axes" in node.attributes:
            node.attributes["axes"] = ir.AttrInt64s("axes", [-1])
        else:
            node.replace_input_with(index, self._write.tensor([-1]))


def picked_token(node: ir.Node, probe: Probe) -> int | None:
    """The token that a Gather or Slice takes from [batch, tokens, width], if it is always one."""
    if not is_op(node, "Gather", "Slice") or len(probe.sizes(node.inputs[0]) or ()) != 3:
        return None
    arrays = [array_of(value) for value in node.inputs[1:]]
    given = [array for array in arrays if array is not None]
    if len(given) < len(arrays):
        return None
    if is_op(node, "Gather"):
        is_one = given[0].shape in ((), (1,)) and worked_axes(node, probe) == {1}
        return int(given[0].item()) if is_one else None
    starts, ends, *others = (array.tolist() for array in given)
    axes = [axis % 3 for axis in others[0]] if others else range(len(starts))
    ranges = dict(zip(axes, zip(starts, ends, strict=True), strict=True))
    start, end = ranges.pop(1, (0, 0))
    # tf2onnx lists the other axes too, each from its start to its end.
    are_whole = all(low == 0 and high >= _TO_THE_END for low, high in ranges.values())
    is_one = end >= _TO_THE_END if start == -1 else end == start + 1
    has_steps = len(others) > 1 and set(others[1]) != {1}
    return int(start) if are_whole and is_one and not has_steps else None
