"""Tiny models that have what other runtimes are particular about."""

import numpy as np
import onnx

from tests.models.builder import GraphBuilder, value
from tests.models.pairs import Pairs


def branches(gate="Relu", batch=1):
    """Two branches of different range, joined and pooled twice, then a classifier."""
    g = GraphBuilder()

    def block(source, name, inputs, outputs):
        conv = g.conv(source, name, inputs, outputs)
        if gate == "SiLU":
            return g.op("Mul", [conv, g.op("Sigmoid", [conv], f"{name}_gate")], f"{name}_out")
        return g.op(gate, [conv], f"{name}_out")

    stem = block("x", "stem", 3, 16)
    small = g.op("Sigmoid", [g.conv(stem, "side", 16, 16)], "small")
    joined = g.op("Concat", [block(stem, "main", 16, 16), small], "joined", axis=1)
    halved = g.op("AveragePool", [joined], "halved", kernel_shape=[2, 2], strides=[2, 2])
    pooled = g.op("GlobalAveragePool", [block(halved, "last", 32, 32)], "pooled")
    weight = g.const("head_w", g.matrix(32, 64))
    g.op("Gemm", [g.op("Flatten", [pooled], "flat"), weight], "y")
    model = g.model([value("x", [batch, 3, 8, 8])], [value("y", [batch, 64])])
    return model, g.samples([1, 3, 8, 8]) + g.samples([1, 3, 8, 8])


def feed_forward(dtype=np.float32, rows=16):
    g, kind = GraphBuilder(), onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    first, second = (g.const(name, g.matrix(256, 256), dtype) for name in ("w0", "w1"))
    hidden = g.op("Relu", [g.op("MatMul", ["x", first], "up")], "hidden")
    g.op("Add", [g.op("MatMul", [hidden, second], "down"), "x"], "y")
    model = g.model([value("x", [1, rows, 256], kind)], [value("y", [1, rows, 256], kind)])
    return model, [{"x": sample["x"].astype(dtype)} for sample in g.samples([1, 16, 256])]


def scales_around(model, op_type):
    """The scale and zero point at each input and output of the first node of this type."""
    pairs = Pairs(model)
    node = pairs.of(op_type)[0]
    sources = [pairs.producers[name] for name in node.input if name in pairs.producers]
    around = [n for n in sources if n.op_type == "DequantizeLinear"]
    around += [n for n in pairs.readers(node) if n.op_type == "QuantizeLinear"]
    return [tuple(pairs.constants[name].item() for name in n.input[1:]) for n in around]


def decibels(want, got):
    want, got = np.float64(want), np.float64(got)
    return 10 * np.log10(np.sum(want**2) / np.sum((want - got) ** 2))
