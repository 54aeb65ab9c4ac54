"""Generated networks that, between them, exercise every kind in the table of costs."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper, numpy_helper

Network = tuple[str, onnx.ModelProto, dict[str, np.ndarray]]


class _Chain:
    """Each call adds nodes that read `last`, and makes their result the new `last`."""

    def __init__(self, *shape: int) -> None:
        self.random = np.random.default_rng(0)
        self.sample = {"x": self.random.standard_normal(shape, np.float32)}
        self.last, self.width = "x", shape[1 if len(shape) == 4 else -1]
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def constant(self, data: object, dtype: type = np.float32) -> str:
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(data, dtype), name))
        return name

    def weight(self, fan_in: int, *shape: int) -> str:
        return self.constant(self.random.standard_normal(shape, np.float32) / math.sqrt(fan_in))

    def op(self, op_type: str, *others: str, **attributes: object) -> str:
        inputs, self.last = [self.last, *others], f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [self.last], **attributes))
        return self.last

    def conv(self, width: int, side: int = 1, stride: int = 1, groups: int = 1) -> str:
        depth, self.width = self.width // groups, width
        operands = self.weight(depth * side**2, width, depth, side, side), self.weight(99, width)
        return self.op("Conv", *operands, pads=[side // 2] * 4, strides=[stride] * 2, group=groups)

    def linear(self, width: int) -> str:
        self.op("MatMul", self.weight(self.width, self.width, width))
        self.width = width
        return self.op("Add", self.weight(99, width))

    def activate(self, name: str) -> str:
        source = self.last
        if name == "Gelu":
            self.op("Div", self.constant(math.sqrt(2)))
            self.op("Erf")
            self.op("Add", self.constant(1))
            self.op("Mul", source)
            return self.op("Mul", self.constant(0.5))
        self.op("Sigmoid" if name == "SiLU" else name)
        return self.op("Mul", source) if name == "SiLU" else self.last

    def network(self, name: str) -> Network:
        shape, real = self.sample["x"].shape, onnx.TensorProto.FLOAT
        inputs = [helper.make_tensor_value_info("x", real, shape)]
        outputs = [helper.make_tensor_value_info(self.last, real, [None] * len(shape))]
        graph = helper.make_graph(self.nodes, name, inputs, outputs, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return name, model, self.sample


def _plain(width: int, size: int, activation: str, depth: int = 4) -> Network:
    net = _Chain(1, width, size, size)
    for _ in range(depth):
        net.conv(width, 3)
        net.activate(activation)
    return net.network(f"3x3 {width} {size} {activation} x{depth}")


def _single(width: int, size: int, outputs: int, side: int = 1, stride: int = 1) -> Network:
    """One Conv, so that conversions take much of the time."""
    net = _Chain(1, width, size, size)
    net.conv(outputs, side, stride)
    return net.network(f"single {width} {size} {outputs} {side}")


def _projection(rows: int, width: int, outputs: int) -> Network:
    net = _Chain(1, rows, width)
    net.linear(outputs)
    return net.network(f"dense {rows} {width} to {outputs}")


def _repeated(op_type: str) -> Network:
    """One operator eight times over, between two Convs."""
    net = _Chain(1, 64, 40, 40)
    first = net.conv(64)
    for _ in range(8):
        if op_type in ("MaxPool", "AveragePool"):
            net.op(op_type, kernel_shape=[3, 3], pads=[1] * 4)
        elif op_type == "GlobalAveragePool":
            whole, _ = net.last, net.op(op_type)
            net.op("Add", whole)
        else:
            net.op(op_type, *([first] if op_type in ("Add", "Mul") else []))
    net.conv(64)
    return net.network(f"repeated {op_type}")


def _inverted(width: int, inner: int, size: int, side: int, activation: str) -> Network:
    """Without a `side` there is no depthwise Conv. With one of 5 there is a squeeze-excite."""
    net = _Chain(1, width, size, size)
    for _ in range(3):
        skip = net.last
        net.conv(inner)
        wide = net.activate(activation)
        if side:
            net.conv(inner, side, groups=inner)
            wide = net.activate(activation)
        if side == 5:
            net.op("GlobalAveragePool")
            net.conv(inner // 4)
            net.activate("Relu")
            net.conv(inner)
            net.op("HardSigmoid")
            net.op("Mul", wide)
        net.conv(width)
        net.op("Add", skip)
    net.conv(width)
    return net.network(f"inverted {width} {inner} {size} {side} {activation}")


def _joined(width: int, size: int) -> Network:
    net = _Chain(1, width, size, size)
    for _ in range(3):
        first = net.conv(width)
        net.op("Slice", *(net.constant([n], np.int64) for n in (0, width // 2, 1)))
        net.width //= 2
        second = net.conv(width // 2, 3)
        net.op("Concat", first, second, axis=1)
        net.width = 2 * width
    net.conv(width)
    return net.network(f"joined {width} {size}")


def _dense(rows: int, width: int, depth: int, activation: str, heads: int = 0) -> Network:
    net = _Chain(1, rows, width)
    for _ in range(depth):
        skip = net.last
        if heads:
            net.linear(width)
            net.op("Reshape", net.constant([1, rows, heads, -1], np.int64))
            values = net.op("Transpose", perm=[0, 2, 1, 3])
            keys, net.last = net.op("Transpose", perm=[0, 1, 3, 2]), values
            net.op("MatMul", keys)
            net.op("Div", net.constant(width))
            net.op("Softmax")
            net.op("MatMul", values)
            net.op("Transpose", perm=[0, 2, 1, 3])
            net.op("Reshape", net.constant([1, rows, width], np.int64))
        net.linear(4 * width)
        net.activate(activation)
        net.linear(width)
        net.op("Add", skip)
        net.op("LayerNormalization", net.constant(np.ones(width)), net.weight(99, width))
    return net.network(f"dense {rows} {width} x{depth} {activation} {heads}")


def product(rows: int, inputs: int, outputs: int) -> Network:
    """One matrix product with its bias."""
    chain = _Chain(rows, inputs)
    chain.linear(outputs)
    return chain.network(f"product {rows}x{inputs}x{outputs}")


def yardstick() -> Network:
    return _plain(64, 28, "Relu")


def networks() -> Iterator[Network]:
    for width, size in ((8, 8), (16, 80), (32, 56), (64, 56), (128, 28), (256, 14), (512, 7)):
        yield _plain(width, size, "Relu")
    for width, size, activation in ((16, 80, "SiLU"), (64, 40, "SiLU"), (32, 56, "Tanh")):
        yield _plain(width, size, activation)
    yield _plain(32, 56, "Relu", depth=1)
    stems = ((3, 192, 16, 3, 2), (3, 192, 32, 3, 2), (3, 192, 64, 7, 2), (3, 224, 256, 16, 16))
    for single in (*stems, (128, 48, 16), (16, 48, 128), (512, 14, 16), (16, 14, 512)):
        yield _single(*single)
    for op_type in ("Add", "Mul", "Sigmoid", "HardSwish", "MaxPool", "AveragePool"):
        yield _repeated(op_type)
    yield _repeated("GlobalAveragePool")
    for projection in ((256, 1024, 16), (256, 16, 1024), (256, 1024, 128), (256, 128, 1024)):
        yield _projection(*projection)
    for width, size in ((64, 56), (128, 28), (256, 14), (512, 7)):
        yield _inverted(width, 4 * width, size, 0, "Relu")
    blocks = (
        (16, 96, 56, 3),
        (24, 72, 56, 3),
        (40, 120, 28, 5),
        (48, 288, 28, 5),
        (96, 576, 14, 3),
    )
    for block in (*blocks, (192, 1152, 7, 5), (16, 32, 8, 3)):
        for activation in ("Relu", "HardSwish", "SiLU", "Tanh"):
            yield _inverted(*block, activation)
    yield from (_joined(32, 64), _joined(128, 20))
    for rows, width, depth in ((1, 32, 4), (1, 256, 4), (1, 1024, 2), (8, 512, 4), (64, 128, 3)):
        yield _dense(rows, width, depth, "Relu")
    for rows, width in ((32, 384), (128, 128), (192, 384), (64, 768), (1024, 64)):
        yield _dense(rows, width, 2, "Gelu")
        yield _dense(min(rows, 256), width, 2, "SiLU", heads=4)
