"""A hypothesis strategy for valid float graphs whose values all stay near unit size."""

from __future__ import annotations

import numpy as np
from hypothesis import strategies as st

from tests.models.builder import Case, GraphBuilder, value

_ACTIVATIONS = ("Relu", "LeakyRelu", "Tanh", "Sigmoid", "HardSigmoid", "Identity", "Dropout")


class _Network:
    """A growing graph of [2, channels, 6, 6] images or of [8, channels] rows."""

    def __init__(self, draw) -> None:
        self.draw = draw
        self.g = GraphBuilder(draw(st.integers(0, 2**16)))
        self.opset = self.pick(9, 11, 13, 17, 18, 21)
        self.images = draw(st.booleans())
        self.channels = {"x": self.pick(4, 8, 16)}

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def shape(self, name: str) -> tuple[int, ...]:
        return (2, self.channels[name], 6, 6) if self.images else (8, self.channels[name])

    def per_channel(self, name: str, data: np.ndarray) -> str:
        return self.g.const(name, data.reshape(-1, 1, 1) if self.images else data)

    def weighted(self, source: str, name: str) -> int:
        g, inputs, outputs = self.g, self.channels[source], self.pick(4, 8, 16)
        bias = [g.const(f"{name}_b", g.normal(outputs, std=0.2))]
        if self.images:
            size, group = self.pick(1, 3), self.pick(1, 1, 2, 4)
            op_type = self.pick("Conv", "Conv", "ConvTranspose")
            sides = (outputs, inputs // group) if op_type == "Conv" else (inputs, outputs // group)
            kernel = g.normal(*sides, size, size, std=(inputs // group) ** -0.5 / size)
            operands = [source, g.const(f"{name}_w", kernel), *bias[: self.pick(0, 1)]]
            g.op(op_type, operands, name, pads=[size // 2] * 4, group=group)
        elif self.pick("Gemm", "MatMul") == "Gemm":
            matrix, turned = g.matrix(inputs, outputs), self.pick(0, 1)
            operands = [source, g.const(f"{name}_w", matrix.T if turned else matrix), *bias]
            factors = {"alpha": self.pick(1.0, 0.75), "beta": self.pick(1.0, 1.5)}
            g.op("Gemm", operands, name, transB=turned, **factors)
        else:
            g.op("Add", [g.linear(source, f"{name}_product", inputs, outputs), *bias], name)
        return outputs

    def activation(self, source: str, name: str) -> int:
        self.g.op(self.pick(*_ACTIVATIONS), [source], name)
        return self.channels[source]

    def clip(self, source: str, name: str) -> int:
        g, low, high = self.g, self.pick(0.0, -1.0), self.pick(1.0, 6.0)
        if self.opset < 11:
            g.op("Clip", [source], name, min=low, max=high)
        else:
            g.op("Clip", [source, g.const(f"{name}_min", low), g.const(f"{name}_max", high)], name)
        return self.channels[source]

    def batch_norm(self, source: str, name: str) -> int:
        g, count = self.g, self.channels[source]
        arrays = [g.rng.uniform(0.7, 1.3, count), g.normal(count, std=0.2)]
        arrays += [g.normal(count, std=0.2), g.rng.uniform(0.7, 1.3, count)]
        statistics = [g.const(f"{name}_{index}", array) for index, array in enumerate(arrays)]
        g.op("BatchNormalization", [source, *statistics], name)
        return count

    def arithmetic(self, source: str, name: str) -> int:
        size = self.pick(1, self.channels[source])
        operands = [source, self.per_channel(f"{name}_c", self.g.rng.uniform(0.5, 1.2, size))]
        self.g.op(self.pick("Add", "Mul"), operands[:: self.pick(1, -1)], name)
        return self.channels[source]

    def residual(self, source: str, name: str) -> int:
        count = self.channels[source]
        other = self.pick(*(key for key, size in self.channels.items() if size == count))
        self.g.op("Add", [source, other], name)
        return count

    def concat(self, source: str, name: str) -> int:
        other = self.pick(*self.channels)
        self.g.op("Concat", [source, other], name, axis=1)
        return self.channels[source] + self.channels[other]

    def pool(self, source: str, name: str) -> int:
        op_type = self.pick("MaxPool", "AveragePool")
        self.g.op(op_type, [source], name, kernel_shape=[3, 3], pads=[1] * 4)
        return self.channels[source]


@st.composite
def graphs(draw, max_layers: int = 6) -> Case:
    """``(model, samples)`` with at least one Conv, ConvTranspose, Gemm or MatMul weight."""
    net = _Network(draw)
    kinds = ["weighted", "activation", "clip", "batch_norm", "arithmetic", "residual", "concat"]
    kinds += ["weighted", "pool"] if net.images else ["weighted"]
    layers = draw(st.lists(st.sampled_from(kinds), max_size=max_layers - 1))
    layers.insert(draw(st.integers(0, len(layers))), "weighted")
    last = "x"
    for index, kind in enumerate(layers):
        name = f"{kind}{index}"
        net.channels[name] = getattr(net, kind)(last, name)
        last = name
    names = dict.fromkeys([last, net.pick(*reversed(list(net.channels)[1:]))])
    outputs = [value(name, net.shape(name)) for name in names]
    model = net.g.model([value("x", net.shape("x"))], outputs, net.opset, ir_version=10)
    return model, net.g.samples(net.shape("x"))
