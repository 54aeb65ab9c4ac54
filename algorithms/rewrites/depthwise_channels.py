"""Add idle channels around a depthwise Conv, until its fast integer kernel takes it.

The new channels have zero weights on both sides, so the model computes the same.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from nc_onnx.plugin import (
    Context,
    GraphEditor,
    Layer,
    Match,
    RewriteRule,
    array_of,
    constants,
    is_op,
    layers_of,
    name_of,
)

# These operators keep channels apart, and give finite values for zeros.
_BY_CHANNEL = (
    *("Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Add", "Mul"),
    *("MaxPool", "AveragePool", "GlobalAveragePool"),
)


@dataclass
class _Stretch:
    """The tensors that have the same channels, from the Convs that write them to their readers."""

    channels: int
    tensors: dict[ir.Value, None] = field(default_factory=dict)
    #: Every node that writes or reads one of the tensors.
    nodes: dict[ir.Node, None] = field(default_factory=dict)
    depthwise: set[ir.Node] = field(default_factory=set)
    #: The constants with an axis of these channels: node, input index and axis.
    constants: dict[tuple[ir.Node, int, int], None] = field(default_factory=dict)

    def grow(self, start: ir.Value) -> bool:
        """Collect all that shares channels with `start`. Returns whether it can be widened."""
        stack = [start]
        while stack:
            if (value := stack.pop()) in self.tensors:
                continue
            self.tensors[value] = None
            if value.is_graph_output() or (producer := value.producer()) is None:
                return False
            for node, index in ((producer, None), *value.uses()):
                self.nodes[node] = None
                if (more := self._take(node, index)) is None:
                    return False
                stack += more
        return True

    def _take(self, node: ir.Node, read_at: int | None) -> list[ir.Value] | None:
        """Note the node's constants. Returns its other tensors that have the channels.

        `read_at` is the input through which the node was reached, or None for its output. The
        result is None if the node cannot take more channels.
        """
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
        self.constants[node, 1, 0] = None
        if has_bias:
            self.constants[node, 2, 0] = None
        if not layer.is_depthwise:
            return []
        self.depthwise.add(node)
        return [layer.input, layer.output]


@dataclass(frozen=True, kw_only=True)
class OddChannels(Match):
    """The tensors around a depthwise Conv whose channels do not fill the kernel's lanes."""

    stretch: _Stretch

    @property
    def widened(self) -> int:
        """The next number of channels that does."""
        return self.stretch.channels + -self.stretch.channels % constants.CONV_LANES


class WidenDepthwise(RewriteRule[OddChannels]):
    """Pad the channels of every constant in the stretch with zeros."""

    name = "widen_depthwise"

    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterator[OddChannels]:
        seen: set[ir.Value] = set()
        for layer in context.layers():
            if layer.is_depthwise and layer.rows % constants.CONV_LANES and layer.input not in seen:
                stretch = _Stretch(layer.rows)
                if stretch.grow(layer.input):
                    yield OddChannels(kept=list(stretch.nodes), stretch=stretch)
                seen.update(stretch.tensors)

    def check(self, context: Context, match: OddChannels) -> str | None:
        if match.widened > 2 * match.stretch.channels:
            return "it would have more idle channels than real ones"
        return None

    def replace(self, context: Context, editor: GraphEditor, match: OddChannels) -> None:
        stretch = match.stretch
        for node, index, axis in stretch.constants:
            constant = np.asarray(array_of(node.inputs[index]))
            widths = np.zeros((constant.ndim, 2), int)
            widths[axis, 1] = match.widened - stretch.channels
            context.set_constant(node, index, np.pad(constant, widths))
        for node in stretch.depthwise:
            node.attributes["group"] = ir.AttrInt64("group", match.widened)
        for value in stretch.tensors:
            if value.shape is not None:
                value.shape = ir.Shape([value.shape[0], match.widened, *value.shape[2:]])

    def update_statistics(self, context: Context, matches: Sequence[OddChannels]) -> None:
        for match in matches:
            tensors = map(name_of, match.stretch.tensors)
            context.calibrator.changed(f"{match.widened} channels", tensors)
