"""Small transformer encoders, spelled as different exporters spell them, with different heads."""

import itertools
from functools import partial

import numpy as np
from onnx import TensorProto, helper

from tests.models.builder import GraphBuilder, value

VOCABULARY, POSITIONS, HEADS = 50, 64, 4
LEAST = np.finfo(np.float32).min

#: These only split the heads off and merge them again, so their attention can be one operator.
PLAIN_STYLES = ("script", "dynamo", "filled", "merged", "tensorflow", "operator", "joined")
#: In these the mask does more than hide the padding, or the heads are turned by their position.
OTHER_STYLES = ("biased", "window", "causal", "rotary", "stacked", "strict")
STYLES = (*PLAIN_STYLES, *OTHER_STYLES)


class Encoder:
    def __init__(self, style, width, seed):
        self.style, self.width = style, width
        self.g = GraphBuilder(seed)
        #: The mask plus a bias for each head, which T5 works out in its first block.
        self.biased = ""
        self.names = (f"t{number}" for number in itertools.count())

    def __call__(self, op_type, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        return self.g.op(op_type, names, next(self.names), **attributes)

    def constant(self, data):
        data = np.asarray(data)
        dtype = np.float32 if data.dtype.kind == "f" else data.dtype
        return self.g.const(next(self.names), data, dtype)

    def size(self, tensor, axis):
        return self("Unsqueeze", self("Gather", self("Shape", tensor), axis), [0])

    def reshape(self, tensor, like, *last):
        shape = self("Concat", self.size(like, 0), self.size(like, 1), list(last), axis=0)
        return self("Reshape", tensor, shape)

    def dense(self, x, rows, columns):
        weight, bias = self.g.matrix(rows, columns), self.g.normal(columns, std=0.3)
        if self.style != "tensorflow":
            return self("Add", self("MatMul", x, weight), bias)
        flat = self("MatMul", self("Reshape", x, [-1, rows]), weight)
        return self("Add", self.reshape(flat, x, columns), bias[None, None])

    def norm(self, x):
        gain, bias = 1 + self.g.normal(self.width, std=0.1), self.g.normal(self.width, std=0.1)
        if self.style not in ("script", "tensorflow"):
            return self("LayerNormalization", x, gain, bias, axis=2)
        mean = partial(self, "ReduceMean", axes=[2])
        mean = partial(self, "GlobalAveragePool") if self.style == "tensorflow" else mean
        centred = self("Sub", x, mean(x))
        variance = mean(self("Pow", centred, 2.0))
        spread = self("Sqrt", self("Add", variance, 1e-5))
        return self("Add", self("Mul", self("Div", centred, spread), gain), bias)

    def positions(self):
        return self("Range", 0, self("Gather", self("Shape", "ids"), 1), 1)

    def mask(self):
        keys = self("Unsqueeze", "attention_mask", [1, 2])
        if self.style == "filled":
            return self("Equal", keys, 0)
        if self.style in ("script", "tensorflow", "rotary", "biased", "stacked"):
            level = -10000.0 if self.style == "tensorflow" else LEAST
            return self("Mul", self("Sub", 1.0, self("Cast", keys, to=TensorProto.FLOAT)), level)
        distance = self("Sub", self("Unsqueeze", self.positions(), [1]), self.positions())
        # The window is longer than any sample, so that only other inputs show it.
        allowed = {
            "window": lambda: self("Less", self("Abs", distance), 20),
            "causal": lambda: self("GreaterOrEqual", distance, 0),
            # The first token sees nothing, so it gets the mean of all, the padding included.
            "strict": lambda: self("Greater", distance, 0),
        }.get(self.style, lambda: self("Equal", distance, distance))()
        visible = self("And", self("Cast", keys, to=TensorProto.BOOL), allowed)
        return self("Where", visible, 0.0, -np.inf if self.style == "dynamo" else LEAST / 2)

    def turned(self, x):
        half = self.width // HEADS // 2
        angles = np.arange(POSITIONS)[:, None] * np.tile(0.5 ** np.arange(half), 2)
        cos, sin = (self("Gather", f(angles), self.positions()) for f in (np.cos, np.sin))
        low, high = self("Slice", x, [0], [half], [3]), self("Slice", x, [half], [99], [3])
        swapped = self("Concat", self("Neg", high), low, axis=-1)
        return self("Add", self("Mul", x, cos), self("Mul", swapped, sin))

    def operands(self, x, depth):
        if self.style == "joined":
            joined = self.reshape(self.dense(x, self.width, 3 * self.width), x, 3, HEADS, depth)
            joined = self("Transpose", joined, perm=[2, 0, 3, 1, 4])
            parts = [next(self.names) for _ in range(3)]
            self.g.nodes.append(helper.make_node("Split", [joined], parts))
            sliced = self("Slice", joined, [1], [2], [0])
            value = self("Gather", joined, 2)
            return self("Squeeze", parts[0], [0]), self("Squeeze", sliced, [0]), value
        products = (self.dense(x, self.width, self.width) for _ in range(3))
        by_head = (self.reshape(each, each, -1, depth) for each in list(products))
        return [self("Transpose", each, perm=[0, 2, 1, 3]) for each in by_head]

    def attention(self, x, mask):
        depth = self.width // HEADS
        q, k, v = self.operands(x, depth)
        if self.style == "rotary":
            q, k = self.turned(q), self.turned(k)
            flat = self("Reshape", k, self("Concat", [-1], self.size(k, 2), [depth], axis=0))
            k = self("Reshape", flat, self("Shape", k))
            v = self("Expand", self("Slice", v, [0], [1], [1]), [1, HEADS, 1, 1])  # Shared by all.
        if self.style == "biased" and not self.biased:
            ends = self("Concat", self.size(q, 2), self.size(k, 2), axis=0)
            table = self.g.normal(1, HEADS, POSITIONS, POSITIONS)
            self.biased = self("Add", self("Slice", table, [0, 0], ends, [2, 3]), mask)
        mask = self.biased or mask
        if self.style == "operator":
            mixed = self("Attention", q, k, v, mask)
        elif self.style == "merged":
            whole = self("Shape", q)
            flat = self("Concat", [-1], self.size(x, 1), [depth], axis=0)
            q, k, v = (self("Reshape", each, flat) for each in (self("Mul", q, 0.3), k, v))
            scores = self("MatMul", q, self("Transpose", k, perm=[0, 2, 1]))
            square = self("Concat", self.size(x, 1), self.size(x, 1), axis=0)
            scores = self("Reshape", scores, self("Concat", [-1, HEADS], square, axis=0))
            scores = self(
                "Reshape", self("Add", scores, mask), self("Concat", [-1], square, axis=0)
            )
            mixed = self("Reshape", self("MatMul", self("Softmax", scores, axis=-1), v), whole)
        else:
            mixed = self(
                "MatMul", self.weights(q, self("Transpose", k, perm=[0, 1, 3, 2]), mask), v
            )
        merged = self.reshape(self("Transpose", mixed, perm=[0, 2, 1, 3]), x, self.width)
        return self.dense(merged, self.width, self.width)

    def weights(self, q, k, mask):
        if self.style == "dynamo":
            depth = self("Cast", self("Slice", self("Shape", q), [-1], [9]), to=TensorProto.FLOAT)
            factor = self("Sqrt", self("Div", 1.0, self("Add", 0.0, self("Sqrt", depth))))
            scores = self("MatMul", self("Mul", q, factor), self("Mul", k, factor))
            weights = self("Softmax", self("Add", scores, mask), axis=-1)
            return self("Where", self("IsNaN", weights), 0.0, weights)
        scores = self("Div", self("MatMul", q, k), (self.width // HEADS) ** 0.5)
        if self.style == "filled":
            hidden = self("Cast", self("Expand", mask, self("Shape", scores)), to=TensorProto.BOOL)
            return self("Softmax", self("Where", hidden, LEAST, scores), axis=3)
        if self.style == "stacked":
            is_later = self("Less", self("Unsqueeze", self.positions(), [1]), self.positions())
            scores = self("Where", self("Unsqueeze", is_later, [0, 1]), LEAST, scores)
        scores = self("Add", mask, scores)
        return self("Softmax", self("Add", scores, 1e-9) if self.style == "tensorflow" else scores)

    def head(self, x, kind):
        """Return the result, and its shape after the batch axis."""
        weights = self("Unsqueeze", self("Cast", "attention_mask", to=TensorProto.FLOAT), [2])
        if kind == "tokens":
            return x, ["tokens", self.width]
        if kind == "tags":
            return self("LogSoftmax", self.dense(x, self.width, 5), axis=2), ["tokens", 5]
        if kind == "mixing":
            return self("CumSum", x, 1), ["tokens", self.width]
        if kind == "first" and self.style == "tensorflow":
            pooled = self("Squeeze", self("Slice", x, [0, 0], [2**31 - 1, 1], [0, 1]), [1])
        elif kind in ("first", "last"):
            pooled = self("Gather", x, 0 if kind == "first" else -1, axis=1)
        elif kind == "mean":
            total = self("Mul", x, self("Expand", weights, self("Shape", x)))
            count = self("Clip", self("ReduceSum", weights, [1], keepdims=0), 1e-9)
            pooled = self("Div", self("ReduceSum", total, [1], keepdims=0), count)
        elif kind == "filled sum":
            pooled = self("ReduceSum", self("Where", self("Less", weights, 0.5), 1.0, x), [1])
            pooled = self("Squeeze", pooled, [1])
        elif kind == "product":
            pooled = self(
                "Squeeze", self("MatMul", self("Transpose", weights, perm=[0, 2, 1]), x), [1]
            )
        else:
            assert kind == "unmasked sum"
            pooled = self("ReduceSum", x, [1], keepdims=0)
        return self("MatMul", pooled, self.g.matrix(self.width, 3)), [3]


def encoder(style="script", head="first", *, width=32, blocks=2, seed=0, shape=("batch", "tokens")):
    """A model from `ids` and `attention_mask` to `y`."""
    e = Encoder(style, width, seed)
    x = e("Gather", e.g.normal(VOCABULARY, width), "ids")
    x = e.norm(e("Add", x, e("Gather", e.g.normal(POSITIONS, width), e.positions())))
    mask = e.mask()
    for _ in range(blocks):
        x = e.norm(e("Add", x, e.attention(x, mask)))
        hidden = e("Relu", e.dense(x, width, 2 * width))
        x = e.norm(e("Add", x, e.dense(hidden, 2 * width, width)))
    result, axes = e.head(x, head)
    e.g.op("Identity", [result], "y")
    inputs = [value(name, shape, TensorProto.INT64) for name in ("ids", "attention_mask")]
    output = value("y", [shape[0], *(shape[1] if axis == "tokens" else axis for axis in axes)])
    opset, ir_version = (23, 11) if style == "operator" else (17, 8)
    return e.g.model(inputs, [output], opset, ir_version)


def right_padded(count=8, batch=4, length=10, seed=0):
    """Batches as a tokenizer gives them."""
    rng = np.random.default_rng(seed)
    masks = (np.arange(length) < rng.integers(2, length + 1, (batch, 1)) for _ in range(count))
    return [feed_with(mask, rng) for mask in masks]


def feed_with(mask, rng):
    mask = np.asarray(mask, np.int64)
    return {"ids": rng.integers(0, VOCABULARY, mask.shape), "attention_mask": mask}


def unusual_feeds(seed=0):
    """Shapes and masks unlike those of `right_padded`."""
    rng = np.random.default_rng(seed)
    holes = rng.random((5, 13)) < 0.6
    with_empty_row = holes.copy()
    with_empty_row[2] = False
    masks = [
        np.ones((1, 1)),
        np.ones((1, 37)),
        np.ones((3, 6)),
        np.arange(45) < rng.integers(1, 46, (7, 1)),
        np.arange(9) >= rng.integers(0, 9, (6, 1)),
        holes,
        holes | (np.arange(13) % 12 == 0),
        with_empty_row,
        np.zeros((2, 3)),
    ]
    return [feed_with(mask, rng) for mask in masks]
