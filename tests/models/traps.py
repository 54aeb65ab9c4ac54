"""More models built around one trap each, on the same terms as those in ``awkward``."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto
from onnx.helper import make_function, make_node, make_opsetid, make_sparse_tensor
from onnx.numpy_helper import from_array

from tests.models.builder import SAMPLE_COUNT, Case, GraphBuilder, newest_opset, value

CASES: dict[str, Callable[[], Case]] = {}

_ROWS = (8, 16)
_IMAGE = (1, 4, 8, 8)
_BOOL, _INT64 = TensorProto.BOOL, TensorProto.INT64


def _case(build: Callable[[], Case]) -> Callable[[], Case]:
    CASES[build.__name__] = build
    return build


# Nested graphs


def _loop(g: GraphBuilder, body: GraphBuilder) -> Case:
    """Run ``body``, which turns ``state`` into ``next``, three times."""
    body.op("Identity", ["going"], "still_going")
    inputs = [value("step", [], _INT64), value("going", [], _BOOL), value("state", _ROWS)]
    graph = body.graph(inputs, [value("still_going", [], _BOOL), value("next", _ROWS)])
    operands = [g.const("steps", 3, np.int64), g.const("go", True, np.bool_), "x"]
    g.op("Loop", operands, "y", body=graph)
    return g.case(_ROWS, {"y": _ROWS})


@_case
def loop_body() -> Case:
    """One weight lives in the Loop's body and one outside it."""
    g, body = GraphBuilder(), GraphBuilder(1)
    outer = g.const("w", g.matrix(16, 16))
    hidden = body.op("Tanh", [body.op("MatMul", ["state", outer], "product")], "hidden")
    body.op("Add", [body.linear(hidden, "update"), "state"], "next")
    return _loop(g, body)


@_case
def if_in_loop() -> Case:
    """The MatMuls are two scopes down, and take turns."""
    g, body = GraphBuilder(), GraphBuilder(1)
    then, otherwise = GraphBuilder(2), GraphBuilder(3)
    then.op("MatMul", ["state", g.const("w", g.matrix(16, 16))], "result")
    otherwise.linear("state", "result")
    branches = {
        "then_branch": then.graph([], [value("result", _ROWS)]),
        "else_branch": otherwise.graph([], [value("result", _ROWS)]),
    }
    second = body.op("Equal", ["step", body.const("one", 1, np.int64)], "second")
    body.op("If", [second], "next", **branches)
    return _loop(g, body)


def _scan(opset: int) -> Case:
    """A recurrent cell in a Scan. At opset 8, Scan also has a batch axis."""
    g, body = GraphBuilder(), GraphBuilder(1)
    carried = body.op("MatMul", ["state", g.const("w", g.matrix(16, 16) / 2)], "carried")
    body.op("Tanh", [body.op("Add", [body.linear("row", "fresh"), carried], "sum")], "next")
    body.op("Identity", ["next"], "emitted")
    inputs = [value("state", _ROWS), value("row", _ROWS)]
    graph = body.graph(inputs, [value("next", _ROWS), value("emitted", _ROWS)])
    batch, lengths, order = ((2,), [""], "directions") if opset == 8 else ((), [], "")
    operands = [*lengths, g.const("start", np.zeros((*batch, *_ROWS))), "x"]
    options = {order or "scan_input_directions": [1], "num_scan_inputs": 1, "body": graph}
    g.nodes.append(make_node("Scan", operands, ["last", "y"], name="Scan_y", **options))
    shape = (*batch, 4, *_ROWS)
    return g.case(shape, {"last": (*batch, *_ROWS), "y": shape}, opset)


CASES["scan_body"] = partial(_scan, 17)
CASES["scan_opset8"] = partial(_scan, 8)


@_case
def nested_functions() -> Case:
    """A function calls another, and hands an attribute down by reference."""
    g, outer, inner = GraphBuilder(), GraphBuilder(), GraphBuilder()

    def refer(node: onnx.NodeProto, name: str, to: str) -> None:
        node.attribute.add(name=name, ref_attr_name=to, type=AttributeProto.FLOAT)

    inner.op("LeakyRelu", [inner.op("MatMul", ["a", "w"], "product")], "b")
    refer(inner.nodes[-1], "alpha", "slope")
    outer.op("Dense", ["a", "w"], "dense", domain="local")
    refer(outer.nodes[-1], "slope", "leak")
    outer.op("Mul", ["dense", outer.op("Constant", [], "gain", value_float=1.5)], "b")
    g.op("Block", ["x", g.const("w0", g.matrix(16, 16))], "hidden", domain="local", leak=0.1)
    g.op("Block", ["hidden", g.const("w1", g.matrix(16, 16))], "y", domain="local", leak=0.6)
    model, samples = g.case(_ROWS, {"y": _ROWS})
    opsets = [make_opsetid("", 17), make_opsetid("local", 1)]
    for name, body, attribute in [("Dense", inner, "slope"), ("Block", outer, "leak")]:
        function = make_function("local", name, ["a", "w"], ["b"], body.nodes, opsets, [attribute])
        model.functions.append(function)
    return model, samples


# Opsets


def at_opset(opset: int) -> Case:
    """A small classifier whose Clip, ReduceMean and Softmax are written as ``opset`` wants."""
    g = GraphBuilder()
    x = g.conv("x", "a")
    if opset < 11:
        x = g.op("Clip", [x], "clipped", min=0.0, max=6.0)
    else:
        x = g.op("Clip", [x, g.const("low", 0.0), g.const("high", 6.0)], "clipped")
    if opset < 18:
        x = g.op("ReduceMean", [x], "mean", axes=[3], keepdims=0)
    else:
        x = g.op("ReduceMean", [x, g.const("axes", [3], np.int64)], "mean", keepdims=0)
    weights = [g.const("w", g.matrix(32, 16)), g.const("b", g.normal(16, std=0.1))]
    g.op("Softmax", [g.op("Gemm", [g.op("Flatten", [x], "flat"), *weights], "logits")], "y")
    ir_version = max(4, onnx.helper.find_min_ir_version_for([make_opsetid("", opset)]))
    return g.case(_IMAGE, {"y": (1, 16)}, opset, ir_version)


for _opset in (7, 8, 10, 11, 12, 13, 18, 19, 21, 23):
    CASES[f"opset{_opset}"] = partial(at_opset, _opset)
CASES["opset_newest"] = lambda: at_opset(newest_opset())


# Attention


def _attend(g: GraphBuilder, keys: str, values: str, mask: str | None = None) -> None:
    keys = g.op("Transpose", [keys], "keys_t", perm=[1, 0])
    scores = g.op("MatMul", [g.linear("x", "queries"), keys], "products")
    scores = g.op("Mul", [scores, g.const("temperature", 0.25)], "scores")
    if mask:
        scores = g.op("Add", [scores, mask], "masked")
    g.op("MatMul", [g.op("Softmax", [scores], "attention", axis=-1), values], "y")


def _additive_mask(level: float) -> Case:
    """A padding mask adds a huge negative number to the scores."""
    g = GraphBuilder()
    padding = g.op("Sub", [g.const("one", 1.0), "visible"], "padding")
    mask = g.op("Mul", [padding, g.const("blocked", level)], "mask")
    _attend(g, g.linear("x", "keys"), g.linear("x", "values"), mask)
    samples = g.samples(_ROWS)
    for index, sample in enumerate(samples):
        sample["visible"] = (np.arange(8) < 3 + index).astype(np.float32)
    return g.model([value("x", _ROWS), value("visible", [8])], [value("y", _ROWS)]), samples


CASES["mask_minus_10000"] = partial(_additive_mask, -10000.0)
CASES["mask_lowest_float"] = partial(_additive_mask, float(np.finfo(np.float32).min))


@_case
def empty_kv_cache() -> Case:
    """The cache has no rows in any sample, so it has no minimum or maximum."""
    g = GraphBuilder()
    keys = g.op("Concat", ["past", g.linear("x", "keys")], "present", axis=0)
    _attend(g, keys, g.linear(keys, "values"))
    inputs = [value("x", _ROWS), value("past", ["cached", 16])]
    model = g.model(inputs, [value("y", _ROWS), value("present", ["total", 16])])
    return model, [sample | {"past": g.normal(0, 16)} for sample in g.samples(_ROWS)]


# Tensors that are not data


@_case
def shape_arithmetic() -> Case:
    """A size is computed in float; rounding it a little would change a shape."""
    g = GraphBuilder()
    hidden = g.linear("x", "hidden")
    sizes = g.op("Cast", [g.op("Shape", [hidden], "shape")], "sizes", to=TensorProto.FLOAT)
    sizes = g.op("Mul", [sizes, g.const("factors", [2.0, 0.5])], "new_sizes")
    shape = g.op("Cast", [sizes], "new_shape", to=_INT64)
    g.linear(g.op("Reshape", [hidden, shape], "folded"), "y", 8, 16)
    model = g.model([value("x", ["rows", 16])], [value("y", ["twice", 16])])
    return model, [{"x": g.normal(3 + 37 * index, 16)} for index in range(SAMPLE_COUNT)]


@_case
def omitted_optional_inputs() -> Case:
    """Empty names stand for a Conv's bias, a Clip's minimum and a Resize's region."""
    g = GraphBuilder()
    x = g.op("Conv", ["x", g.const("w", g.kernel(4, 4)), ""], "a", pads=[1, 1, 1, 1])
    x = g.op("Clip", [x, "", g.const("high", 1.5)], "clipped")
    g.conv(g.op("Resize", [x, "", g.const("zoom", [1, 1, 2, 2])], "zoomed"), "y")
    return g.case(_IMAGE, {"y": (1, 4, 16, 16)})


@_case
def computed_clip_bounds() -> Case:
    """The Clip's maximum depends on the input, so no fixed range can replace it."""
    g = GraphBuilder()
    high = g.op("ReduceMean", [g.op("Abs", ["x"], "size")], "high", keepdims=0)
    g.conv(g.op("Clip", [g.conv("x", "a"), g.const("low", 0.0), high], "clipped"), "y")
    return g.case(_IMAGE, {"y": _IMAGE})


@_case
def nms_post_processing() -> Case:
    """Boxes pass through NonMaxSuppression; priors keep the choice of boxes stable."""
    g = GraphBuilder()
    corners = np.arange(8)[:, None] * 80.0 + [0, 0, 60, 60]
    offsets = g.op("Mul", [g.linear("x", "offsets", 16, 4), g.const("reach", 2.0)], "moves")
    boxes = g.op("Add", [offsets, g.const("anchors", corners[None])], "all_boxes")
    logits = g.op("Transpose", [g.linear("x", "logits", 16, 1)], "by_class", perm=[0, 2, 1])
    logits = g.op("Mul", [g.op("Tanh", [logits], "bounded"), g.const("weight", 0.3)], "evidence")
    logits = g.op("Add", [logits, g.const("priors", np.arange(8) - 4.0)], "posterior")
    scores = g.op("Sigmoid", [logits], "all_scores")
    limits = [g.const("most", [4], np.int64), g.const("overlap", [0.5])]
    chosen = g.op("NonMaxSuppression", [boxes, scores, *limits], "chosen")
    indices = g.op("Gather", [chosen, g.const("column", 2, np.int64)], "indices", axis=1)
    g.op("Gather", [boxes, indices], "boxes", axis=1)
    g.op("Gather", [scores, indices], "scores", axis=2)
    return g.case((1, *_ROWS), {"boxes": (1, "found", 4), "scores": (1, 1, "found")})


# Where the weights live


@_case
def weights_behind_cast_and_transpose() -> Case:
    """The weight is stored transposed in float16, and the bias in float64."""
    g = GraphBuilder()
    weight = g.op("Cast", [g.const("w", g.matrix(16, 16), np.float16)], "wide", to=1)
    weight = g.op("Identity", [g.op("Transpose", [weight], "turned")], "weight")
    bias = g.op("Cast", [g.const("b", g.normal(16, std=0.1), np.float64)], "bias", to=1)
    g.op("Gemm", ["x", weight, bias], "y")
    return g.case(_ROWS, {"y": _ROWS})


@_case
def weight_norm() -> Case:
    """The kernel is computed from a direction and a length."""
    g = GraphBuilder()
    direction = g.const("v", g.normal(4, 4, 3, 3))
    norm = g.op("ReduceL2", [direction], "norm", axes=[1, 2, 3])
    length = g.const("g", g.rng.uniform(0.5, 1.5, (4, 1, 1, 1)))
    weight = g.op("Mul", [g.op("Div", [direction, norm], "unit"), length], "w")
    g.op("Conv", ["x", weight], "y", pads=[1, 1, 1, 1])
    return g.case(_IMAGE, {"y": _IMAGE})


@_case
def sparse_initializer() -> Case:
    """The weight is stored as indices and values."""
    g = GraphBuilder()
    g.op("MatMul", ["x", "w"], "y")
    model, samples = g.case(_ROWS, {"y": _ROWS})
    indices = np.sort(g.rng.choice(256, 128, replace=False))
    entries = from_array(g.normal(128, std=0.35), "w")
    sparse = make_sparse_tensor(entries, from_array(indices, "w_indices"), [16, 16])
    model.graph.sparse_initializer.append(sparse)
    return model, samples


@_case
def shared_bias() -> Case:
    """Two Convs share a bias, though their inputs differ thirtyfold in range."""
    g = GraphBuilder()
    bias = g.const("b", g.normal(4))
    loud = g.op("Mul", ["x", g.const("gain", 30.0)], "loud")
    g.op("Conv", ["x", g.const("w0", g.kernel(4, 4)), bias], "y", pads=[1, 1, 1, 1])
    g.op("Conv", [loud, g.const("w1", g.kernel(4, 4) / 5), bias], "z", pads=[1, 1, 1, 1])
    return g.case(_IMAGE, {"y": _IMAGE, "z": _IMAGE})


# Operator details


@_case
def gemm_options() -> Case:
    """Gemms with factors, a transposed input, no bias, and biases of every shape."""
    g = GraphBuilder()
    shared = g.const("w", g.matrix(16, 16))
    g.op("Gemm", ["x", shared, g.const("row", g.normal(1, 16))], "scaled", alpha=0.5, beta=2.0)
    g.op("Gemm", ["x", shared], "unbiased", beta=0.0)
    g.op("Gemm", ["x", g.const("tall", g.matrix(8, 16))], "turned", transA=1)
    g.op("Gemm", ["x", g.const("w1", g.matrix(16, 16)), g.const("all", g.normal(*_ROWS))], "full")
    g.op("Gemm", ["x", g.const("w2", g.matrix(16, 16)), g.const("one", 0.5)], "scalar", transB=1)
    outputs = dict.fromkeys(["scaled", "unbiased", "full", "scalar"], _ROWS)
    return g.case(_ROWS, outputs | {"turned": (16, 16)})


@_case
def float64_model() -> Case:
    """No quantization operator accepts float64."""
    g = GraphBuilder()
    weights = [g.const("w0", g.matrix(16, 16), np.float64), g.const("b", g.normal(16), np.float64)]
    hidden = g.op("Relu", [g.op("Gemm", ["x", *weights], "a")], "r")
    g.op("MatMul", [hidden, g.const("w1", g.matrix(16, 16), np.float64)], "y")
    double = TensorProto.DOUBLE
    model = g.model([value("x", _ROWS, double)], [value("y", _ROWS, double)])
    return model, [{"x": sample["x"].astype(np.float64)} for sample in g.samples(_ROWS)]


def _conv_of_rank(axes: int) -> Case:
    """The kernel is not 4-D."""
    g = GraphBuilder()
    weight = g.const("w", g.normal(4, 4, *[3] * axes, std=(4 * 3**axes) ** -0.5))
    g.op("Conv", ["x", weight, g.const("b", g.normal(4, std=0.1))], "y", pads=[1] * 2 * axes)
    shape = (2, 4, *[6] * axes)
    return g.case(shape, {"y": shape})


CASES["conv1d"] = partial(_conv_of_rank, 1)
CASES["conv3d"] = partial(_conv_of_rank, 3)


@_case
def depthwise_conv() -> Case:
    """Each input channel has two filters of its own, of very different sizes."""
    g = GraphBuilder()
    weight = g.const("w", g.kernel(8, 1) * np.geomspace(0.05, 2.0, 8)[:, None, None, None])
    g.op("Conv", ["x", weight], "y", group=4, pads=[1, 1, 1, 1])
    return g.case(_IMAGE, {"y": (1, 8, 8, 8)})


def _recurrent(op_type: str, gates: int) -> Case:
    """A recurrent layer with its first output omitted, between two MatMuls."""
    g = GraphBuilder()
    weights = [g.const(name, g.normal(1, gates * 16, 16, std=0.25)) for name in ("w", "r")]
    inputs = [g.linear("x", "a"), *weights, g.const("b", g.normal(1, gates * 32, std=0.1))]
    g.nodes.append(make_node(op_type, inputs, ["", "last"], name=op_type, hidden_size=16))
    g.linear("last", "y")
    return g.case((5, *_ROWS), {"y": (1, *_ROWS)})


CASES["lstm"] = partial(_recurrent, "LSTM", 4)
CASES["gru"] = partial(_recurrent, "GRU", 3)


# Outputs


@_case
def output_is_input() -> Case:
    """The input is handed straight back as an output."""
    g = GraphBuilder()
    g.linear("x", "y")
    return g.case(_ROWS, {"x": _ROWS, "y": _ROWS})


@_case
def output_listed_twice() -> Case:
    """The same value is the first and the second output."""
    g = GraphBuilder()
    g.conv("x", "y")
    return g.model([value("x", _IMAGE)], [value("y", _IMAGE)] * 2), g.samples(_IMAGE)
