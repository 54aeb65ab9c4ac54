"""Small seeded networks with the structure of real ones. Each returns ``(model, samples)``."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from tests.models.builder import SAMPLE_COUNT, Case, GraphBuilder, value

HIDDEN = 64
HEADS = 4
VOCABULARY = 128
_LAYERS = 2
_LENGTH = 16


def _ints(g: GraphBuilder, name: str, data) -> str:
    return g.const(name, data, np.int64)


def _conv_bn(g, source, name, inputs, outputs, size=3, stride=1, group=1) -> str:
    weight = g.const(f"{name}_w", g.kernel(outputs, inputs // group, size) * 2**0.5)
    options = {"pads": [size // 2] * 4, "strides": [stride] * 2, "group": group}
    raw = g.op("Conv", [source, weight], name, **options)
    statistics = [
        g.const(f"{name}_gamma", g.rng.uniform(0.7, 1.3, outputs)),
        g.const(f"{name}_beta", g.normal(outputs, std=0.2)),
        g.const(f"{name}_mean", g.normal(outputs, std=0.2)),
        g.const(f"{name}_var", g.rng.uniform(0.7, 1.3, outputs)),
    ]
    return g.op("BatchNormalization", [raw, *statistics], f"{name}_bn")


def _gemm(g, source, name, inputs, outputs) -> str:
    weight = g.const(f"{name}_w", g.matrix(inputs, outputs).T)
    bias = g.const(f"{name}_b", g.normal(outputs, std=0.1))
    return g.op("Gemm", [source, weight, bias], name, transB=1)


def _classifier(g, features, channels, side=16) -> Case:
    pooled = g.op("GlobalAveragePool", [features], "pooled")
    _gemm(g, g.op("Flatten", [pooled], "flat"), "y", channels, 10)
    model = g.model([value("x", ["N", 3, side, side])], [value("y", ["N", 10])])
    return model, g.samples((2, 3, side, side))


def resnet(side=16, width=16) -> Case:
    """A stem and two residual blocks, with their BatchNormalization unfolded."""
    g = GraphBuilder(1)
    x = g.op("Relu", [_conv_bn(g, "x", "stem", 3, width)], "stem_relu")
    x = g.op("MaxPool", [x], "stem_pool", kernel_shape=[2, 2], strides=[2, 2])
    blocks = [("block1", width, width, 1), ("block2", width, 2 * width, 2)]
    for name, inputs, outputs, stride in blocks:
        inner = _conv_bn(g, x, f"{name}_conv1", inputs, outputs, stride=stride)
        inner = g.op("Relu", [inner], f"{name}_relu1")
        inner = _conv_bn(g, inner, f"{name}_conv2", outputs, outputs)
        if stride > 1:
            x = _conv_bn(g, x, f"{name}_shortcut", inputs, outputs, 1, stride)
        x = g.op("Relu", [g.op("Add", [inner, x], f"{name}_sum")], f"{name}_relu2")
    return _classifier(g, x, 2 * width, side)


def wide_resnet() -> Case:
    """One with enough channels that integer convolutions are faster than float ones."""
    return resnet(side=32, width=64)


def _squeeze_excite(g, source, name, channels) -> str:
    def pointwise(x, output, inputs, outputs):
        weight = g.const(f"{output}_w", g.kernel(outputs, inputs, 1))
        return g.op("Conv", [x, weight, g.const(f"{output}_b", g.normal(outputs, std=0.1))], output)

    x = g.op("GlobalAveragePool", [source], f"{name}_pool")
    x = g.op("Relu", [pointwise(x, f"{name}_reduce", channels, channels // 4)], f"{name}_relu")
    x = pointwise(x, f"{name}_restore", channels // 4, channels)
    return g.op("Mul", [source, g.op("HardSigmoid", [x], f"{name}_gate", alpha=1 / 6)], name)


def mobilenet() -> Case:
    """Inverted residuals with depthwise Conv, Relu6, hard-swish and squeeze-excite."""
    g = GraphBuilder(2)
    bounds = [g.const("zero", 0.0), g.const("six", 6.0)]
    x = g.op("HardSwish", [_conv_bn(g, "x", "stem", 3, 16, stride=2)], "stem_act")
    for name, activation, extra in [("block1", "Clip", bounds), ("block2", "HardSwish", [])]:
        inner = _conv_bn(g, x, f"{name}_expand", 16, 32, 1)
        inner = g.op(activation, [inner, *extra], f"{name}_act1")
        inner = _conv_bn(g, inner, f"{name}_depthwise", 32, 32, group=32)
        inner = g.op(activation, [inner, *extra], f"{name}_act2")
        if activation == "HardSwish":
            inner = _squeeze_excite(g, inner, f"{name}_se", 32)
        x = g.op("Add", [x, _conv_bn(g, inner, f"{name}_project", 32, 16, 1)], f"{name}_sum")
    return _classifier(g, x, 16)


def mlp() -> Case:
    """Two Gemms and a MatMul with its Add."""
    g = GraphBuilder(3)
    x = g.op("Relu", [_gemm(g, "x", "fc1", 32, 64)], "relu1")
    x = g.op("Relu", [_dense(g, x, "fc2", g.matrix(64, 64))], "relu2")
    _gemm(g, x, "y", 64, 10)
    return g.model([value("x", ["N", 32])], [value("y", ["N", 10])]), g.samples((16, 32))


def _dense(g, source, name, matrix) -> str:
    product = g.op("MatMul", [source, g.const(f"{name}_w", matrix)], name)
    bias = g.const(f"{name}_b", g.normal(matrix.shape[1], std=0.1))
    return g.op("Add", [product, bias], f"{name}_biased")


def _attention_constants(g) -> None:
    _ints(g, "split_heads", [0, 0, HEADS, HIDDEN // HEADS])
    _ints(g, "merge_heads", [0, 0, HIDDEN])
    g.const("temperature", (HIDDEN // HEADS) ** -0.5)
    g.const("one", 1.0)


def _heads(g, source) -> str:
    split = g.op("Reshape", [source, "split_heads"], f"{source}_split")
    return g.op("Transpose", [split], f"{source}_heads", perm=[0, 2, 1, 3])


def _attention(g, name, queries, keys, values) -> str:
    keys = g.op("Transpose", [keys], f"{name}_keys_t", perm=[0, 1, 3, 2])
    x = g.op("MatMul", [queries, keys], f"{name}_products")
    x = g.op("Mul", [x, "temperature"], f"{name}_scores")
    x = g.op("Softmax", [g.op("Add", [x, "mask"], f"{name}_masked")], f"{name}_attention", axis=-1)
    x = g.op("MatMul", [x, values], f"{name}_context")
    x = g.op("Transpose", [x], f"{name}_context_t", perm=[0, 2, 1, 3])
    return g.op("Reshape", [x, "merge_heads"], f"{name}_merged")


def _gelu(g, source) -> str:
    x = g.op("Erf", [g.op("Div", [source, "root_two"], f"{source}_scaled")], f"{source}_erf")
    x = g.op("Mul", [source, g.op("Add", [x, "one"], f"{source}_gate")], f"{source}_gated")
    return g.op("Mul", [x, "half"], f"{source}_gelu")


def encoder() -> Case:
    """BERT-like: embeddings, a padding mask, and two outlier channels after each LayerNorm."""
    g = GraphBuilder(4)
    outliers = np.ones(HIDDEN, np.float32)
    outliers[[7, 40]] = 6.0

    def norm(source, name):
        # Each norm boosts other channels; boosting the same ones again would drown the rest.
        outliers[:] = np.roll(outliers, 3)
        gain = g.const(f"{name}_gain", g.rng.uniform(0.8, 1.2, HIDDEN) * outliers)
        shift = g.const(f"{name}_shift", g.normal(HIDDEN, std=0.1))
        return g.op("LayerNormalization", [source, gain, shift], name)

    def after_norm(source, name, columns=HIDDEN):
        return _dense(g, source, name, g.matrix(HIDDEN, columns) / outliers[:, None])

    _attention_constants(g)
    g.const("root_two", 2**0.5)
    g.const("half", 0.5)
    visible = g.op("Cast", ["attention_mask"], "visible", to=TensorProto.FLOAT)
    visible = g.op("Unsqueeze", [visible, _ints(g, "mask_axes", [1, 2])], "visible_4d")
    g.op("Mul", [g.op("Sub", ["one", visible], "padding"), g.const("blocked", -10000.0)], "mask")

    words = g.const("word_table", g.normal(VOCABULARY, HIDDEN))
    length = g.op("Shape", ["input_ids"], "length", start=1)
    places = g.const("position_table", g.normal(64, HIDDEN, std=0.3))
    places = g.op("Slice", [places, _ints(g, "start", [0]), length], "positions")
    x = g.op("Add", [g.op("Gather", [words, "input_ids"], "words"), places], "embedded")
    x = norm(x, "embedding_norm")
    for layer in range(_LAYERS):
        name = f"layer{layer}"
        heads = [_heads(g, after_norm(x, f"{name}_{role}")) for role in ("query", "key", "value")]
        inner = _dense(g, _attention(g, name, *heads), f"{name}_out", g.matrix(HIDDEN, HIDDEN))
        x = norm(g.op("Add", [x, inner], f"{name}_sum1"), f"{name}_norm1")
        inner = _gelu(g, after_norm(x, f"{name}_up", 2 * HIDDEN))
        inner = _dense(g, inner, f"{name}_down", g.matrix(2 * HIDDEN, HIDDEN))
        output = "y" if layer == _LAYERS - 1 else f"{name}_norm2"
        x = norm(g.op("Add", [x, inner], f"{name}_sum2"), output)

    tokens = ["batch", "sequence"]
    inputs = [value(name, tokens, TensorProto.INT64) for name in ("input_ids", "attention_mask")]
    samples = [
        {
            "input_ids": g.rng.integers(0, VOCABULARY, (2, _LENGTH)),
            "attention_mask": (np.arange(_LENGTH) < [[_LENGTH], [6 + index]]).astype(np.int64),
        }
        for index in range(SAMPLE_COUNT)
    ]
    return g.model(inputs, [value("y", [*tokens, HIDDEN])]), samples


def _rms_norm(g, source, name) -> str:
    x = g.op("Pow", [source, "two"], f"{name}_square")
    x = g.op("ReduceMean", [x], f"{name}_mean", axes=[-1])
    x = g.op("Sqrt", [g.op("Add", [x, "epsilon"], f"{name}_padded")], f"{name}_root")
    x = g.op("Mul", [source, g.op("Div", ["one", x], f"{name}_inverse")], f"{name}_unit")
    return g.op("Mul", [g.const(f"{name}_gain", g.rng.uniform(0.7, 1.3, HIDDEN)), x], name)


def _causal_mask(g, cache: bool) -> None:
    """Lowest-float above the diagonal, which the cached positions move to the right."""
    length = total = g.op("Shape", ["input_ids"], "length", start=1)
    if cache:
        past = g.op("Shape", ["past_key_values.0.key"], "past_length", start=2, end=3)
        total = g.op("Add", [length, past], "total_length")
    else:
        past = _ints(g, "past_length", [0])
    shape = g.op("Concat", [length, total], "mask_shape", axis=0)
    blocked = g.op("Expand", [g.const("lowest", np.finfo(np.float32).min), shape], "blocked")
    offset = g.op("Add", [g.op("Squeeze", [past], "offset"), _ints(g, "step", 1)], "diagonal")
    g.op("Trilu", [blocked, offset], "mask", upper=1)


def decoder(cache: bool = False) -> Case:
    """Llama-like: decomposed RMSNorm, SwiGLU and a tied embedding.

    With ``cache``, keys and values go in and out, and every other sample's cache is empty.
    """
    g = GraphBuilder(5)
    _attention_constants(g)
    g.const("two", 2.0)
    g.const("epsilon", 1e-5)
    _causal_mask(g, cache)
    table = g.const("table", g.normal(VOCABULARY, HIDDEN, std=0.5))
    x = g.op("Gather", [table, "input_ids"], "embedded")
    inputs = [value("input_ids", ["batch", "sequence"], TensorProto.INT64)]
    outputs = [value("logits", ["batch", "sequence", VOCABULARY])]
    size = HIDDEN // HEADS
    for layer in range(_LAYERS):
        name = f"layer{layer}"
        normed = _rms_norm(g, x, f"{name}_norm1")
        heads = {
            role: _heads(g, g.linear(normed, f"{name}_{role}", HIDDEN, HIDDEN))
            for role in ("query", "key", "value")
        }
        for role in ("key", "value") if cache else ():
            past, present = f"past_key_values.{layer}.{role}", f"present.{layer}.{role}"
            heads[role] = g.op("Concat", [past, heads[role]], present, axis=2)
            inputs.append(value(past, ["batch", HEADS, "past", size]))
            outputs.append(value(present, ["batch", HEADS, "total", size]))
        inner = g.linear(_attention(g, name, *heads.values()), f"{name}_out", HIDDEN, HIDDEN)
        x = g.op("Add", [x, inner], f"{name}_sum1")
        normed = _rms_norm(g, x, f"{name}_norm2")
        gate = g.linear(normed, f"{name}_gate", HIDDEN, 2 * HIDDEN)
        gate = g.op("Mul", [gate, g.op("Sigmoid", [gate], f"{name}_sigmoid")], f"{name}_silu")
        up = g.linear(normed, f"{name}_up", HIDDEN, 2 * HIDDEN)
        inner = g.op("Mul", [gate, up], f"{name}_swiglu")
        x = g.op("Add", [x, g.linear(inner, f"{name}_down", 2 * HIDDEN, HIDDEN)], f"{name}_sum2")
    x = _rms_norm(g, x, "final_norm")
    g.op("MatMul", [x, g.op("Transpose", [table], "table_t", perm=[1, 0])], "logits")

    samples = [
        {"input_ids": g.rng.integers(0, VOCABULARY, (1, _LENGTH))}
        | {past.name: g.normal(1, HEADS, 5 * (index % 2), size) for past in inputs[1:]}
        for index in range(SAMPLE_COUNT)
    ]
    return g.model(inputs, outputs), samples
