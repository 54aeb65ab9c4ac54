"""What a graph's structure guarantees about a tensor's values, whatever the model is fed."""

from __future__ import annotations

import onnx_ir as ir

from nc_onnx.plugin import array_of, clamp_bounds, is_op, layers_of

_SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
_NORMS = (
    *("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
    *("EmbedLayerNormalization", *_SKIP_NORMS),
)
_VIEWS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_SELECTIONS = ("Slice", "Gather", "MaxPool", "GlobalMaxPool", "GlobalAveragePool", "ReduceMean")
_NEVER_NEGATIVE = ("Sigmoid", "HardSigmoid", "Softmax", "Softplus", "Exp", "Abs")


def _variables(node: ir.Node) -> list[ir.Value]:
    """The node's inputs that are not constant."""
    return [value for value in node.inputs if value is not None and array_of(value) is None]


def _operand(value: ir.Value | None, *op_types: str) -> ir.Value | None:
    """The one input that is not constant, if one of `op_types` writes `value` from it."""
    node = value.producer() if value is not None else None
    variables = _variables(node) if node is not None and is_op(node, *op_types) else []
    return variables[0] if len(variables) == 1 else None


def is_never_negative(value: ir.Value) -> bool:
    """Whether the tensor comes from a Relu or the like, through nodes that keep its sign."""
    while (node := value.producer()) is not None:
        if is_op(node, "Relu", "Clip"):
            bounds = clamp_bounds(node)
            return bounds is not None and min(bounds) >= 0
        if is_op(node, "Transpose", *_VIEWS, *_SELECTIONS) and node.inputs[0] is not None:
            value = node.inputs[0]
        elif (source := _operand(value, "Mul")) is not None:
            if any((factor := array_of(v)) is not None and factor.min() < 0 for v in node.inputs):
                return False
            value = source
        else:
            return is_op(node, *_NEVER_NEGATIVE)
    return False


def _is_last_axis(axes: list[int], of: ir.Value | None) -> bool:
    return axes == [-1] or (of is not None and of.shape is not None and axes == [len(of.shape) - 1])


def _inverted(value: ir.Value | None) -> ir.Value | None:
    """The tensor that `value` is a constant divided by."""
    divisor = _operand(value, "Reciprocal", "Div")
    node = value.producer() if value is not None else None
    return divisor if node is not None and divisor is node.inputs[-1] else None


def _is_root_mean_square(value: ir.Value | None, of: ir.Value | None) -> bool:
    """Whether `value` is sqrt(mean(of ** 2) + epsilon), along the last axis."""
    mean = _operand(_operand(value, "Sqrt"), "Add")
    squares = _operand(mean, "ReduceMean")
    node = squares.producer() if squares is not None else None
    reduction = mean.producer() if mean is not None else None
    if node is None or reduction is None or node.inputs[0] is not of:
        return False
    axes = array_of(reduction.inputs[-1])
    listed = reduction.attributes.get_ints("axes", []) if axes is None else axes.tolist()
    if not _is_last_axis(list(listed), of):
        return False
    if is_op(node, "Pow"):
        exponent = array_of(node.inputs[1])
        return exponent is not None and bool((exponent == 2).all())
    return is_op(node, "Mul") and node.inputs[1] is of


def _norm_input(value: ir.Value) -> ir.Value | None:
    """The tensor that `value` is the layer norm or RMS norm of, as one operator or in parts."""
    node = value.producer()
    if node is None:
        return None
    if node.op_type in _NORMS:
        is_by_rows = _is_last_axis([node.attributes.get_int("axis", -1)], node.inputs[0])
        return node.inputs[0] if is_by_rows and value is node.outputs[0] else None
    source = None
    if is_op(node, "Div") and _is_root_mean_square(node.inputs[1], node.inputs[0]):
        source = node.inputs[0]
    elif is_op(node, "Mul"):
        for factor, other in (node.inputs, node.inputs[::-1]):
            if _is_root_mean_square(_inverted(factor), other):
                source = other
    centring = source.producer() if source is not None else None
    return centring.inputs[0] if centring is not None and is_op(centring, "Sub") else source


def _is_added_later(value: ir.Value, norm: ir.Node | None) -> bool:
    """Whether a node other than `norm` adds the tensor to another one."""
    readers = (node for node in value.consumers() if node is not norm)
    return any(node.op_type in ("Add", *_SKIP_NORMS) and _variables(node)[1:] for node in readers)


class Bounds:
    """Answers questions about the tensors of one float model, as its graph stands now."""

    def __init__(self, model: ir.Model) -> None:
        graphs = (model.graph, *model.graph.subgraphs())
        self._raw = {value for graph in graphs for value in graph.inputs if _may_be_float(value)}
        for node in model.graph.all_nodes():
            if self._raw.isdisjoint(node.inputs) or any(not x.loose for x in layers_of(node)):
                continue
            self._raw.update(v for v in node.outputs if _may_be_float(v) and not _norm_input(v))

    def is_raw(self, value: ir.Value) -> bool:
        """Whether a float input reaches the tensor with no layer or norm in between.

        Only then can a caller set single values of a row. A layer or norm spreads one over the row.
        """
        return value in self._raw

    def is_normalized_stream(self, value: ir.Value) -> bool:
        """Whether the tensor is the norm of a residual stream, as before a transformer's layers.

        All its rows then have the same length, up to the norm's gains. The residual connection also
        carries a NaN past the layers that read it.
        """
        passed = [value]
        while (stream := _norm_input(value)) is None:
            node = value.producer()
            is_view = node is not None and is_op(node, *_VIEWS)
            source = node.inputs[0] if node and is_view else _operand(value, "Mul", "Add")
            if source is None:
                return False
            value = source
            passed.append(value)
        norm = value.producer()
        assert norm is not None
        is_skip = norm.op_type in _SKIP_NORMS
        if self.is_raw(stream) or (is_skip and norm.inputs[1] in self._raw):
            return False
        # A fused norm of a sum gives that sum as its fourth output.
        carriers = [*passed, *(norm.outputs[3:] if is_skip else [stream])]
        return any(_is_added_later(each, norm) for each in carriers)


def _may_be_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()
