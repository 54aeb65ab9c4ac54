"""Add idle channels around a depthwise Conv, until its fast integer kernel takes it."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from nc_onnx.plugin import Context, Layer, array_of, is_op, layers_of, name_of

# onnxruntime's quick depthwise kernel wants a multiple of this many channels.
_LANES = 16
# These keep channels apart, and make finite values of zeros.
_BY_CHANNEL = (
    *("Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Add", "Mul"),
    *("MaxPool", "AveragePool", "GlobalAveragePool"),
)


@dataclass
class _Stretch:
    """The tensors that have the same channels, from the Convs that write them to their readers."""

    channels: int
    tensors: dict[ir.Value, None] = field(default_factory=dict)
    depthwise: set[ir.Node] = field(default_factory=set)
    #: The constants with an axis of these channels: node, input index and axis.
    constants: dict[tuple[ir.Node, int, int], None] = field(default_factory=dict)

    def grow(self, start: ir.Value, covered: Container[str]) -> bool:
        """Whether every operator that touches the channels can take more of them."""
        stack = [start]
        while stack:
            if (value := stack.pop()) in self.tensors:
                continue
            self.tensors[value] = None
            if value.is_graph_output() or (producer := value.producer()) is None:
                return False
            for node, index in ((producer, None), *value.uses()):
                if name_of(node) not in covered or (more := self._take(node, index)) is None:
                    return False
                stack += more
        return True

    def _take(self, node: ir.Node, read_at: int | None) -> list[ir.Value] | None:
        """Note the node's constants. Returns its other tensors that have the channels."""
        if is_op(node, "Conv") and not read_at and (layers := layers_of(node)):
            return self._take_conv(layers[0], reads=read_at == 0)
        if not is_op(node, *_BY_CHANNEL) or len(node.outputs) > 1:
            return None
        tensors = [node.outputs[0]]
        for index, value in enumerate(node.inputs):
            if (constant := array_of(value)) is None:
                tensors += [value] if value is not None else []
            elif constant.shape[-3:] == (self.channels, 1, 1):
                self.constants[node, index, -3] = None
            elif constant.size > 1:
                return None
        return tensors

    def _take_conv(self, layer: Layer, reads: bool) -> list[ir.Value] | None:
        node = layer.node
        if len(layer.shape) != 4 or (layer.groups > 1 and not layer.is_depthwise):
            return None
        if reads and not layer.is_depthwise:
            self.constants[node, 1, 1] = None
            return []
        has_bias = len(node.inputs) > 2 and node.inputs[2] is not None
        if layer.rows != self.channels or (has_bias and layer.bias is None):
            return None
        self.constants.update(dict.fromkeys([(node, 1, 0), *[(node, 2, 0)] * has_bias]))
        if not layer.is_depthwise:
            return []
        self.depthwise.add(node)
        return [layer.input, layer.output]


def widen_depthwise(context: Context, covered: Container[str]) -> None:
    """The new channels have zero weights on both sides, so the model computes the same."""
    seen: set[ir.Value] = set()
    for layer in context.layers():
        is_odd = layer.is_depthwise and layer.rows % _LANES and layer.rows >= _LANES // 2
        if is_odd and layer.input not in seen:
            stretch = _Stretch(layer.rows)
            if stretch.grow(layer.input, covered):
                _widen(context, stretch, -layer.rows % _LANES)
            seen.update(stretch.tensors)


def _widen(context: Context, stretch: _Stretch, extra: int) -> None:
    channels = stretch.channels + extra
    for node, index, axis in stretch.constants:
        constant = np.asarray(array_of(node.inputs[index]))
        widths = np.zeros((constant.ndim, 2), int)
        widths[axis, 1] = extra
        context.set_constant(node, index, np.pad(constant, widths))
    for node in stretch.depthwise:
        node.attributes["group"] = ir.AttrInt64("group", channels)
    for value in stretch.tensors:
        if value.shape is not None:
            value.shape = ir.Shape([value.shape[0], channels, *value.shape[2:]])
    context.calibrator.changed(f"{channels} channels", map(name_of, stretch.tensors))
