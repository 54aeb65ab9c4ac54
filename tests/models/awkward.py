"""Tiny, valid float ONNX models, each built around one trap for a quantizer.

``CASES`` maps a name to a function that returns ``(model, samples)``. Models and
samples are seeded, so every call returns the same data.

On its own samples, a correct int8 quantization of each model quantizes at least one
Conv, MatMul or Gemm weight and keeps 20 dB SQNR or more on *every* output. Measure
each output separately, pooled over the samples: a large output can hide a ruined
small one.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_function, make_node, make_opsetid
from onnx.numpy_helper import from_array

from tests.models.builder import SAMPLE_COUNT, Case, GraphBuilder, Shape, value

CASES: dict[str, Callable[[], Case]] = {}

_ROWS = (8, 16)
_IMAGE = (1, 4, 8, 8)


def _case(build: Callable[[], Case]) -> Callable[[], Case]:
    CASES[build.__name__] = build
    return build


# Names


@_case
def unnamed_nodes() -> Case:
    """No node has a name, so anything keyed or derived by node name collides."""
    g = GraphBuilder()
    g.conv(g.op("Relu", [g.conv("x", "a")], "r"), "y")
    for node in g.nodes:
        node.ClearField("name")
    return g.case(_IMAGE, {"y": _IMAGE})


@_case
def colliding_names() -> Case:
    """The model already uses names such as ``w_scale`` that a quantizer would generate."""
    g = GraphBuilder()
    g.op("MatMul", ["x", g.const("w", g.matrix(16, 16))], "x_quantized", name="x_QuantizeLinear")
    g.op("Mul", ["x_quantized", g.const("w_scale", g.rng.uniform(0.5, 1.5, 16))], "x_scale")
    g.op("Add", ["x_scale", g.const("w_zero_point", g.normal(16))], "x_zero_point")
    g.op("MatMul", ["x_zero_point", g.const("w_quantized", g.matrix(16, 16))], "y")
    return g.case(_ROWS, {"y": _ROWS})


# Where the weights live


@_case
def constant_node_weights() -> Case:
    """Weight and bias come from Constant nodes; the graph has no initializers."""
    g = GraphBuilder()
    weight = g.op("Constant", [], "w", value=from_array(g.kernel(4, 4)))
    bias = g.op("Constant", [], "b", value_floats=g.normal(4, std=0.1).tolist())
    g.op("Conv", ["x", weight, bias], "y", pads=[1, 1, 1, 1])
    return g.case(_IMAGE, {"y": _IMAGE})


@_case
def initializers_as_inputs() -> Case:
    """IR version 3 lists every initializer as a graph input, though none is ever fed."""
    g = GraphBuilder()
    g.conv("x", "y")
    inputs = [value("x", _IMAGE), *(value(t.name, list(t.dims)) for t in g.initializers)]
    return g.model(inputs, [value("y", _IMAGE)], opset=13, ir_version=3), g.samples(_IMAGE)


# Sharing


@_case
def tied_embedding() -> Case:
    """One table feeds a Gather and, through a Transpose, the output MatMul."""
    g = GraphBuilder()
    table = g.const("table", g.normal(64, 16))
    hidden = g.op("Tanh", [g.op("Gather", [table, "ids"], "embedded")], "hidden")
    g.op("MatMul", [hidden, g.op("Transpose", [table], "table_t", perm=[1, 0])], "y")
    model = g.model([value("ids", [1, 8], TensorProto.INT64)], [value("y", [1, 8, 64])])
    return model, [{"ids": g.rng.integers(0, 64, (1, 8))} for _ in range(SAMPLE_COUNT)]


@_case
def shared_weight_two_axes() -> Case:
    """Two Gemms share a square weight, one transposed, so their channel axes differ."""
    g = GraphBuilder()
    weight = g.const("w", g.matrix(16, 16) * np.geomspace(0.1, 1.0, 16))
    g.op("Gemm", ["x", weight, g.const("b0", g.normal(16, std=0.1))], "y")
    g.op("Gemm", ["x", weight, g.const("b1", g.normal(16, std=0.1))], "z", transB=1)
    return g.case(_ROWS, {"y": _ROWS, "z": _ROWS})


# Numeric corners


@_case
def bias_overflows_int32() -> Case:
    """Two channels have near-zero weights, so bias / (input scale * weight scale) > 2**31."""
    g = GraphBuilder()
    kernel = g.kernel(4, 4)
    kernel[:2] *= 1e-8
    inputs = ["x", g.const("w", kernel), g.const("b", [3.0, -2.5, 0.1, -0.1])]
    g.op("Conv", inputs, "y", pads=[1, 1, 1, 1])
    return g.case(_IMAGE, {"y": _IMAGE})


@_case
def zero_ranges() -> Case:
    """A weight channel and a whole activation are exactly zero, which invites a zero scale."""
    g = GraphBuilder()
    matrix = g.matrix(16, 16)
    matrix[:, 3] = 0.0
    live = g.op("MatMul", ["x", g.const("w", matrix)], "live")
    dead = g.op("Relu", [g.op("Sub", ["x", g.const("offset", 100.0)], "negative")], "dead")
    inputs = [dead, g.const("dead_w", g.matrix(16, 16)), g.const("dead_b", g.normal(16, std=0.5))]
    g.op("Add", [live, g.op("Gemm", inputs, "bias_only")], "y")
    return g.case(_ROWS, {"y": _ROWS})


@_case
def saturating_products() -> Case:
    """Inputs and weights all sit near full scale, so uint8 x int8 pair sums overflow int16."""
    g = GraphBuilder()
    signs = g.rng.choice([-1.0, 1.0], 16)
    g.op("MatMul", ["x", g.const("w", g.rng.uniform(0.85, 1.0, (64, 16)) * signs)], "y")
    model = g.model([value("x", [8, 64])], [value("y", _ROWS)])
    batches = g.rng.uniform(0.85, 1.0, (SAMPLE_COUNT, 8, 64)).astype(np.float32)
    return model, [{"x": batch} for batch in batches]


@_case
def outlier_channels() -> Case:
    """Two LayerNorm channels are eight times the rest and use up the activation range."""
    g = GraphBuilder()
    gain = np.ones(32)
    gain[[5, 20]] = 8.0
    normed = g.op("LayerNormalization", ["x", g.const("gain", gain)], "normed")
    g.op("MatMul", [normed, g.const("w", g.matrix(32, 16) / gain[:, None])], "y")
    return g.case((8, 32), {"y": _ROWS})


@_case
def unfolded_batch_norm() -> Case:
    """Conv channels span a 300-fold range that only the following BatchNorm evens out."""
    g = GraphBuilder()
    spread = np.geomspace(0.1, 30.0, 4)
    weight = g.const("w", g.kernel(4, 4) * spread[:, None, None, None])
    raw = g.op("Conv", ["x", weight], "raw", pads=[1, 1, 1, 1])
    statistics = {"gamma": np.ones(4), "beta": np.zeros(4), "mean": np.zeros(4), "var": spread**2}
    g.op("BatchNormalization", [raw, *(g.const(k, v) for k, v in statistics.items())], "y")
    return g.case(_IMAGE, {"y": _IMAGE})


@_case
def detection_head() -> Case:
    """Pixel boxes and 0..1 scores pass through one Concat; a shared scale zeroes the scores."""
    g = GraphBuilder()
    unit_boxes = g.op("Sigmoid", [g.conv("x", "box_logits")], "unit_boxes")
    pixels = g.op("Mul", [unit_boxes, g.const("image_size", 640.0)], "pixels")
    confidence = g.op("Sigmoid", [g.conv("x", "class_logits")], "confidence")
    joined = g.op("Concat", [pixels, confidence], "joined", axis=1)
    g.nodes.append(make_node("Split", [joined], ["boxes", "scores"], name="Split_joined", axis=1))
    return g.case(_IMAGE, {"boxes": _IMAGE, "scores": _IMAGE})


# Attention


def _attention_scores(g: GraphBuilder, keys: str) -> str:
    keys_t = g.op("Transpose", [keys], "keys_t", perm=[1, 0])
    products = g.op("MatMul", [g.linear("x", "queries"), keys_t], "products")
    return g.op("Mul", [products, g.const("temperature", 0.25)], "scores")


def _attend(g: GraphBuilder, scores: str, values: str) -> str:
    return g.op("MatMul", [g.op("Softmax", [scores], "attention", axis=-1), values], "y")


@_case
def mask_negative_infinity() -> Case:
    """A causal Where writes -inf into the attention scores, so their range is not finite."""
    g = GraphBuilder()
    scores = _attention_scores(g, g.linear("x", "keys"))
    causal = g.const("causal", np.tri(8), np.bool_)
    masked = g.op("Where", [causal, scores, g.const("blocked", -np.inf)], "masked")
    _attend(g, masked, g.linear("x", "values"))
    return g.case(_ROWS, {"y": _ROWS})


# Shapes and types


@_case
def varying_shapes() -> Case:
    """Every sample has a different size, so activations cannot be stacked into one array."""
    g = GraphBuilder()
    g.conv(g.op("Relu", [g.conv("x", "a")], "r"), "y")
    shape: Shape = ["batch", 4, "height", "width"]
    model = g.model([value("x", shape)], [value("y", shape)])
    return model, [{"x": g.normal(1 + i % 2, 4, 5 + i, 12 - i)} for i in range(SAMPLE_COUNT)]


@_case
def float16_model() -> Case:
    """Everything is float16 at opset 17, where QuantizeLinear does not accept float16."""
    g = GraphBuilder()
    weight = g.const("w", g.matrix(16, 16), np.float16)
    g.op("Gemm", ["x", weight, g.const("b", g.normal(16, std=0.1), np.float16)], "y")
    half = TensorProto.FLOAT16
    model = g.model([value("x", _ROWS, half)], [value("y", _ROWS, half)])
    return model, [{"x": sample["x"].astype(np.float16)} for sample in g.samples(_ROWS)]


@_case
def contrib_op_hides_types() -> Case:
    """Shape inference stops at a com.microsoft Gelu, so the tensors after it have no type."""
    g = GraphBuilder()
    first = g.op("Gelu", ["x"], "first", domain="com.microsoft")
    second = g.op("Gelu", [g.linear(first, "hidden")], "second", domain="com.microsoft")
    g.linear(second, "y")
    return g.case(_ROWS, {"y": _ROWS})


# Old opsets


@_case
def opset9_upsample() -> Case:
    """Opset 9 has no QuantizeLinear, and its Upsample and Clip are invalid if only relabelled."""
    g = GraphBuilder()
    clipped = g.op("Clip", [g.conv("x", "a")], "clipped", min=0.0, max=6.0)
    g.conv(g.op("Upsample", [clipped, g.const("zoom", [1.0, 1.0, 2.0, 2.0])], "zoomed"), "y")
    return g.case(_IMAGE, {"y": (1, 4, 16, 16)}, opset=9, ir_version=4)


# Nested graphs


@_case
def if_branches() -> Case:
    """Both If branches use outer-scope tensors and reuse the same node and tensor names."""
    g = GraphBuilder()
    weight = g.const("w", g.matrix(16, 16))
    branches: dict[str, onnx.GraphProto] = {}
    for seed, (attribute, gain) in enumerate([("then_branch", 0.5), ("else_branch", 40.0)], 1):
        branch = GraphBuilder(seed)
        branch.op("MatMul", ["x", weight], "projected")
        branch.op("Mul", ["projected", branch.const("gain", gain)], "hidden")
        branch.op("MatMul", ["hidden", branch.const("v", branch.matrix(16, 16) / gain)], "result")
        branches[attribute] = branch.graph([], [value("result", _ROWS)])
    g.op("If", ["flag"], "y", **branches)
    inputs = [value("x", _ROWS), value("flag", [], TensorProto.BOOL)]
    samples = g.samples(_ROWS)
    for index, sample in enumerate(samples):
        sample["flag"] = np.array(index % 2 == 0)
    return g.model(inputs, [value("y", _ROWS)]), samples


@_case
def local_function() -> Case:
    """Every MatMul is hidden in a model-local function, called twice with different weights."""
    g, body = GraphBuilder(), GraphBuilder()
    body.op("Relu", [body.op("MatMul", ["source", "weight"], "product")], "result")
    g.op("Dense", ["x", g.const("w0", g.matrix(16, 16))], "hidden", domain="local")
    g.op("Dense", ["hidden", g.const("w1", g.matrix(16, 16))], "y", domain="local")
    model, samples = g.case(_ROWS, {"y": _ROWS})
    opsets = [make_opsetid("", 17)]
    dense = make_function("local", "Dense", ["source", "weight"], ["result"], body.nodes, opsets)
    model.functions.append(dense)
    return model, samples


# Operator details


@_case
def grouped_conv_transpose() -> Case:
    """A grouped ConvTranspose has 6 biases but only 3 entries on its weight's channel axis."""
    g = GraphBuilder()
    inputs = [g.conv("x", "a"), g.const("w", g.kernel(4, 3, 2)), g.const("b", g.normal(6, std=0.1))]
    g.op("ConvTranspose", inputs, "y", group=2, strides=[2, 2])
    return g.case(_IMAGE, {"y": (1, 6, 16, 16)})


@_case
def unusual_matmul_weights() -> Case:
    """MatMul weights are 3-D, 1-D or on the left, so axis 1 is never the output channel."""
    g = GraphBuilder()
    g.op("MatMul", ["x", g.const("stack", g.normal(2, 16, 12, std=0.25))], "batched")
    g.op("MatMul", ["x", g.const("vector", g.normal(16, std=0.25))], "reduced")
    g.op("MatMul", [g.const("left", g.matrix(5, 8)), "x"], "mixed")
    return g.case((2, 8, 16), {"batched": (2, 8, 12), "reduced": (2, 8), "mixed": (2, 5, 16)})


@_case
def relu_input_is_output() -> Case:
    """A Relu's input is also a graph output, so the Relu cannot be folded into its range."""
    g = GraphBuilder()
    g.conv(g.op("Relu", [g.conv("x", "features")], "rectified"), "y")
    return g.case(_IMAGE, {"features": _IMAGE, "y": _IMAGE})
