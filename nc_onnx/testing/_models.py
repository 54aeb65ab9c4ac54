"""Seeded networks with the structure of real ones. Each comes with its samples."""

from __future__ import annotations

import math

import numpy as np
import onnx

from nc_onnx.numerics.grid import Array

Case = tuple[onnx.ModelProto, list[dict[str, Array]]]


class _Builder:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def normal(self, *shape: int, inputs: int = 1) -> Array:
        return (self.rng.standard_normal(shape) / math.sqrt(inputs)).astype(np.float32)

    def gain(self, size: int) -> Array:
        """Uneven channels, which give an algorithm that balances them something to do."""
        return np.exp(self.normal(size) / 2)

    def model(self, text: str, **constants: Array) -> onnx.ModelProto:
        """Each node is named after its output."""
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
        tensors = (onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
        model.graph.initializer.extend(tensors)
        for node in model.graph.node:
            node.name = node.output[0]
        return model


def mlp(samples: int = 8) -> Case:
    """A Gemm, a MatMul with its Add, and a bare MatMul."""
    b = _Builder()
    model = b.model(
        """mlp (float[N, 64] x) => (float[N, 32] y) {
            first = Gemm <transB = 1> (x, w1, b1)
            hidden = Relu(first)
            second = MatMul(hidden, w2)
            biased = Add(second, b2)
            features = Relu(biased)
            y = MatMul(features, w3)
        }""",
        w1=b.normal(64, 64, inputs=64) * b.gain(64)[:, None],
        w2=b.normal(64, 64, inputs=64),
        w3=b.normal(64, 32, inputs=64),
        b1=b.normal(64, inputs=16),
        b2=b.normal(64, inputs=16),
    )
    return model, [{"x": b.normal(32, 64)} for _ in range(samples)]


def convnet(samples: int = 8) -> Case:
    """Plain, depthwise and pointwise convolutions, with BatchNorm and a residual sum."""
    b = _Builder()
    model = b.model(
        """convnet (float[N, 4, 8, 8] x) => (float[N, 16, 4, 4] y) {
            stem = Conv <pads = [1, 1, 1, 1]> (x, w1)
            normed = BatchNormalization(stem, gain, shift, shift, gain)
            entry = Relu(normed)
            depthwise = Conv <pads = [1, 1, 1, 1], group = 16> (entry, w2, shift)
            hidden = Relu(depthwise)
            pointwise = Conv(hidden, w3)
            summed = Add(pointwise, entry)
            features = Relu(summed)
            y = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (features, w4)
        }""",
        w1=b.normal(16, 4, 3, 3, inputs=36),
        w2=b.normal(16, 1, 3, 3, inputs=9),
        w3=b.normal(16, 16, 1, 1, inputs=16),
        w4=b.normal(16, 16, 3, 3, inputs=144),
        gain=b.gain(16),
        shift=b.normal(16, inputs=16),
    )
    return model, [{"x": b.normal(4, 4, 8, 8)} for _ in range(samples)]


def transformer(samples: int = 8) -> Case:
    """An embedding, one block of attention and feed-forward behind RMS norms, and a head."""
    b = _Builder()
    norm = """
        {0}_square = Pow({1}, two)
        {0}_mean = ReduceMean <axes = [-1]> ({0}_square)
        {0}_padded = Add({0}_mean, epsilon)
        {0}_root = Sqrt({0}_padded)
        {0}_unit = Div({1}, {0}_root)
        {0} = Mul({0}_unit, {0}_gain)
    """
    model = b.model(
        f"""transformer (int64[N, T] ids) => (float[N, T, 32] y) {{
            embedded = Gather(table, ids)
            {norm.format("norm1", "embedded")}
            query = MatMul(norm1, wq)
            key = MatMul(norm1, wk)
            value = MatMul(norm1, wv)
            keys = Transpose <perm = [0, 2, 1]> (key)
            scores = MatMul(query, keys)
            attention = Softmax(scores)
            context = MatMul(attention, value)
            out = MatMul(context, wo)
            attended = Add(embedded, out)
            {norm.format("norm2", "attended")}
            up = MatMul(norm2, wu)
            hidden = Relu(up)
            down = MatMul(hidden, wd)
            stream = Add(attended, down)
            {norm.format("norm3", "stream")}
            y = MatMul(norm3, head)
        }}""",
        table=b.normal(96, 64),
        wq=b.normal(64, 64, inputs=64**2),
        head=b.normal(64, 32, inputs=64),
        two=np.array(2, np.float32),
        epsilon=np.array(1e-5, np.float32),
        **{name: b.normal(64, 64, inputs=64) for name in ("wk", "wv", "wo", "wu", "wd")},
        **{f"norm{index}_gain": b.gain(64) for index in (1, 2, 3)},
    )
    return model, [{"ids": b.rng.integers(0, 96, (2, 16))} for _ in range(samples)]
