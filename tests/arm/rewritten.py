"""One small job for each rewrite and each recipe whose kernels `FORMS` does not reach."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nc_onnx.plugin import Target
from tests.models import encoders, networks, shipped
from tests.models.written import written
from tests.targets.forms import normal

#: Under these costs every rewrite pays, even in a tiny model.
EAGER = Target(
    "eager",
    "every rewrite pays",
    {"reduce_range": True},
    costs={"float_call": 0, "static_patches": 1000, "converted_silu": 44},
)
ROWS = {"dynamic_quant": {"row_scales": True}, "streamline": {}}
STATIC = {"static_quant": {}, "streamline": {}}


class Job(NamedTuple):
    #: It returns the model and its samples. The result is run on the first of them.
    build: Callable[[], Any]
    config: Any
    target: Any
    #: The rewrites that must have acted, and the operator types that the result must have.
    shows: tuple[str, ...] = ()


def encoder(style, head):
    return lambda: (encoders.encoder(style, head, width=64), encoders.right_padded(12))


def rows_with_zeros(opset):
    """Rows of very different sizes, of which the first is all zeros and so has the scale 0."""

    def build():
        text = """(float[8,64] x) => (float[8,16] y) {
            a = MatMul(x, v)  b = Relu(a)  y = MatMul(b, w) }"""
        model, samples = written(text, opset, v=(64, 64), w=(64, 16))
        for sample in samples:
            sample["x"] *= np.float32([0, 1e-30, 1e-3, 1, 1, 1, 1, 1])[:, None]
        return model, samples

    return build


def decoder():
    def feed(ids):
        caches = {x.name: normal(1, 2, 0, shipped.HEAD) for x in model.graph.input[2:]}
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), **caches}

    model = shipped.built_decoder(tied=True)
    return model, list(map(feed, shipped.token_ids(16)[:, None]))


def detector():
    """A strided first Conv, SiLUs, an upsampling, and a Softmax over the channels."""
    text = """(float[1,3,64,64] x) => (float[1,16,64,64] y) {
        a = Conv <strides=[2,2], pads=[1,1,1,1]> (x, first)  g = Sigmoid(a)  b = Mul(a, g)
        c = Conv(b, second)  d = Resize <mode="nearest"> (c, "", twice)
        e = Conv(d, third)  k = Sigmoid(e)  m = Mul(e, k)  y = Softmax <axis=1> (m) }"""
    shapes = {"first": (32, 3, 3, 3), "second": (16, 32, 1, 1), "third": (16, 16, 1, 1)}
    return written(text, twice=[1.0, 1.0, 2.0, 2.0], **shapes)


def resized_table():
    """A table of positions that is resized to the input, whose sides are free."""
    text = """(float[1,32,H,W] x) => (float[1,32,H,W] y) { shape = Shape(x)
        p = Resize <mode="cubic"> (table, "", "", shape)  a = Add(x, p)  y = Conv(a, w) }"""
    model, _ = written(text, table=normal(1, 32, 24, 24), w=(32, 32, 1, 1))
    return model, [{"x": picture} for picture in normal(8, 1, 32, 9, 9)]


REWRITTEN = {
    "Attention, packed tokens and one row": Job(
        encoder("script", "first"), None, EAGER, ("Attention", "pack_tokens", "skip_unread_rows")
    ),
    "Attention with a causal mask": Job(encoder("causal", "tokens"), ROWS, EAGER, ("Attention",)),
    "packed tokens, pooled": Job(encoder("dynamo", "mean"), ROWS, EAGER, ("pack_tokens",)),
    "short row scales": Job(rows_with_zeros(21), ROWS, EAGER, ("shorten_row_scales",)),
    "short row scales, opset 17": Job(rows_with_zeros(17), ROWS, EAGER, ("shorten_row_scales",)),
    "Convs as products": Job(
        networks.resnet, {"conv_as_matmul": {}, **ROWS}, "cpu", ("conv_as_matmul",)
    ),
    "default, language model": Job(decoder, None, "cpu", ("MatMulIntegerToFloat",)),
    "mixed channels, 4-bit blocks": Job(
        decoder, {"hadamard": {}, "rtn": {}}, "cpu", ("MatMulNBits",)
    ),
    "a branch for the usual shape": Job(resized_table, None, "cpu", ("fold_usual_shapes",)),
    "integer stem and a detector's operators": Job(
        detector,
        STATIC,
        EAGER,
        ("stem_in_blocks", "silu_in_float", "resize_by_gather", "inner_softmax"),
    ),
}
