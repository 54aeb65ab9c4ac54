"""One small model for each operator that Quantizer converts, and the calls to quantize it."""

import copy

import numpy as np
import onnx
from onnx import TensorProto

from nc_onnx import ONNXModel, ONNXRTAugment, Quantizer
from tests.models.builder import GraphBuilder, value

IMAGE, ROWS = [2, 4, 6, 6], [4, 16]
MICROSOFT = {"domain": "com.microsoft"}


def finish(g, inputs, samples, opset, outputs=(("y", TensorProto.FLOAT),), ranks=None):
    """The model has no value_info, like most that are built by hand."""
    model = g.model(inputs, [value(name, None, dtype) for name, dtype in outputs], opset)
    for index, rank in enumerate(ranks or ()):
        name, dtype = outputs[index]
        model.graph.output[index].CopyFrom(value(name, [None] * rank, dtype))
    if not ranks:
        inferred = onnx.shape_inference.infer_shapes(model).graph.output
        del model.graph.output[:]
        model.graph.output.extend(inferred)
    return model, samples


def on(shape, build, **options):
    def case(opset=13):
        g = GraphBuilder()
        build(g, opset)
        return finish(g, [value("x", shape)], g.samples(shape), opset, **options)

    return case


def ints(g, *values):
    return g.const(f"ints{len(g.initializers)}", values, np.int64)


def after_conv(op_type, operands=lambda g: (), **attributes):
    return on(
        IMAGE, lambda g, _: g.op(op_type, [g.conv("x", "c"), *operands(g)], "y", **attributes)
    )


def two_branches(op_type, **attributes):
    return on(
        IMAGE, lambda g, _: g.op(op_type, [g.conv("x", "a"), g.conv("x", "b")], "y", **attributes)
    )


def gemm(bias_shape, **attributes):
    def build(g, opset):
        depth = ROWS[0] if attributes.get("transA") else ROWS[1]
        weight = g.matrix(depth, 8)
        inputs = ["x", g.const("w", weight.T if attributes.get("transB") else weight)]
        if bias_shape is not None or opset < 11:
            inputs.append(g.const("b", g.normal(*(bias_shape or [8]))))
        g.op("Gemm", inputs, "y", **attributes)

    return on(ROWS, build)


def weighted(op_type, shape, weight, **attributes):
    return on(
        shape, lambda g, _: g.op(op_type, ["x", g.const("w", g.normal(*weight))], "y", **attributes)
    )


def fused_conv(**attributes):
    def build(g, opset):
        inputs = ["x", g.const("w", g.kernel(4, 4)), g.const("b", g.normal(4))]
        g.op("FusedConv", inputs, "y", **MICROSOFT, **attributes)

    return on(IMAGE, build, ranks=[4])


def with_axes(op_type, axis):
    def build(g, opset):
        source = g.op("GlobalAveragePool", [g.conv("x", "c")], "pooled")
        if opset < 13:
            g.op(op_type, [source], "y", axes=[axis])
        else:
            g.op(op_type, [source, ints(g, axis)], "y")

    return on(IMAGE, build)


def pad(fill):
    def build(g, opset):
        pads = [0, 0, 1, 1, 0, 0, 1, 1]
        if opset < 11:
            g.op("Pad", [g.conv("x", "c")], "y", pads=pads, value=fill)
        else:
            g.op("Pad", [g.conv("x", "c"), ints(g, *pads), g.const("fill", fill)], "y")

    return on(IMAGE, build)


def resize(mode):
    def build(g, opset):
        region = [g.const("region", [])] if opset >= 11 else []
        scales = g.const("scales", [1, 1, 2, 2])
        g.op(
            "Resize" if opset >= 10 else "Upsample",
            [g.conv("x", "c"), *region, scales],
            "y",
            mode=mode,
        )

    return on(IMAGE, build)


def clip(g, opset):
    if opset < 11:
        g.op("Clip", [g.conv("x", "c")], "y", min=0.0, max=2.0)
    else:
        g.op("Clip", [g.conv("x", "c"), g.const("low", 0), g.const("high", 2)], "y")


def split(g, opset):
    g.conv("x", "c")
    g.nodes.append(onnx.helper.make_node("Split", ["c"], ["a", "b"], "Split_ab", axis=1))
    g.op("Add", ["a", "b"], "y")


def argmax(g, opset):
    g.op("ArgMax", [g.conv("x", "y")], "best", axis=1)


def constant_node(g, opset):
    weight = g.op("Constant", [], "w", value=onnx.numpy_helper.from_array(g.matrix(16, 8)))
    g.op("MatMul", ["x", weight], "y")


def shape_arithmetic(g, opset):
    batch = g.op("Gather", [g.op("Shape", [g.conv("x", "c")], "dims"), ints(g, 0)], "batch")
    doubled = g.op("Add", [batch, batch], "doubled")
    g.op("Reshape", ["c", g.op("Concat", [doubled, ints(g, -1)], "shape", axis=0)], "y")


def lookup(*shape, axis=0):
    def case(opset=13):
        g = GraphBuilder()
        g.op("Gather", [g.const("w", g.normal(*shape)), "x"], "y", axis=axis)
        samples = [{"x": g.rng.integers(0, shape[axis], (2, 5))} for _ in range(4)]
        return finish(g, [value("x", [2, 5], TensorProto.INT64)], samples, opset)

    return case


def attention(g, opset):
    inputs = ["x", g.const("w", g.matrix(16, 48)), g.const("b", g.normal(48, std=0.1))]
    g.op("Attention", inputs, "y", num_heads=2, **MICROSOFT)


def lstm(g, opset):
    weights = [
        g.const(name, g.normal(2, 32, depth, std=0.25)) for name, depth in (("w", 16), ("r", 8))
    ]
    g.op("LSTM", ["x", *weights], "y", hidden_size=8, direction="bidirectional")


def embed_layer_norm(opset=13):
    g = GraphBuilder()
    tables = [g.const(name, g.normal(12, 16)) for name in ("words", "positions", "segments")]
    affine = [g.const("gamma", 1 + g.normal(16, std=0.1)), g.const("beta", g.normal(16, std=0.1))]
    g.op("EmbedLayerNormalization", ["x", "x", *tables, *affine], "y", **MICROSOFT)
    g.nodes[-1].output.append("mask")
    samples = [{"x": g.rng.integers(0, 12, (2, 5), np.int32)} for _ in range(4)]
    return finish(g, [value("x", [2, 5], TensorProto.INT32)], samples, opset, ranks=[3])


#: By name: the model, its static integer operator, and its dynamic one.
CASES = {
    "Conv": (on(IMAGE, lambda g, _: g.conv("x", "y")), "QLinearConv", "ConvInteger"),
    "Conv-1d": (weighted("Conv", [2, 4, 9], [6, 2, 3], group=2), "QLinearConv", "ConvInteger"),
    "ConvTranspose": (weighted("ConvTranspose", IMAGE, [4, 3, 2, 2]), None, None),
    "FusedConv-Relu": (fused_conv(activation="Relu"), "QLinearConv", "ConvInteger"),
    "FusedConv-Clip": (
        fused_conv(activation="Clip", activation_params=[0.0, 2.0]),
        "QLinearConv",
        "ConvInteger",
    ),
    "FusedConv-Tanh": (fused_conv(activation="Tanh"), None, "ConvInteger"),
    "MatMul": (weighted("MatMul", ROWS, [16, 8]), "QLinearMatMul", "MatMulInteger"),
    "MatMul-3d": (weighted("MatMul", [3, 4, 16], [3, 16, 8]), "QLinearMatMul", "MatMulInteger"),
    "MatMul-vector": (weighted("MatMul", ROWS, [16]), "QLinearMatMul", "MatMulInteger"),
    "MatMul-Constant": (on(ROWS, constant_node), "QLinearMatMul", "MatMulInteger"),
    "MatMul-left": (
        on(ROWS, lambda g, _: g.op("MatMul", [g.const("w", g.matrix(8, 4)), "x"], "y")),
        "QLinearMatMul",
        "MatMulInteger",
    ),
    "MatMul-activations": (
        on([8, 8], lambda g, _: g.op("MatMul", ["x", "x"], "y")),
        "QLinearMatMul",
        "MatMulInteger",
    ),
    "MatMul-Add": (
        on(ROWS, lambda g, _: g.op("Add", [g.linear("x", "m"), g.const("b", g.normal(16))], "y")),
        "QLinearAdd",
        "MatMulInteger",
    ),
    "Gemm": (gemm([8], transB=1), "QGemm", "MatMulInteger"),
    "Gemm-no-bias": (gemm(None), "QGemm", "MatMulInteger"),
    "Gemm-beta": (gemm([1, 8], beta=0.5, transA=1), "QGemm", "MatMulInteger"),
    "Gemm-alpha": (gemm([8], alpha=0.5), None, "MatMulInteger"),
    "Gemm-matrix-bias": (gemm([4, 8]), None, "MatMulInteger"),
    "Add": (two_branches("Add"), "QLinearAdd", None),
    "Mul": (two_branches("Mul"), "QLinearMul", None),
    "Mul-scalar": (after_conv("Mul", lambda g: [g.const("k", -0.3)]), "QLinearMul", None),
    "Concat": (two_branches("Concat", axis=1), "QLinearConcat", None),
    "Sigmoid": (after_conv("Sigmoid"), "QLinearSigmoid", None),
    "LeakyRelu": (after_conv("LeakyRelu", alpha=0.2), "QLinearLeakyRelu", None),
    "AveragePool": (after_conv("AveragePool", kernel_shape=[2, 2]), "QLinearAveragePool", None),
    "GlobalAveragePool": (after_conv("GlobalAveragePool"), "QLinearGlobalAveragePool", None),
    "Attention": (on([2, 5, 16], attention, ranks=[3]), "QAttention", "QAttention"),
    "EmbedLayerNormalization": (
        embed_layer_norm,
        "QEmbedLayerNormalization",
        "QEmbedLayerNormalization",
    ),
    "LSTM": (on([5, 2, 16], lstm), None, "DynamicQuantizeLSTM"),
    "Gather": (lookup(20, 16), "Gather", "Gather"),
    "Gather-narrow": (lookup(20, 4), "Gather", "Gather"),
    "Gather-axis": (lookup(3, 20, 4, axis=1), "Gather", "Gather"),
    "Gather-activation": (after_conv("Gather", lambda g: [ints(g, 0, 2)], axis=1), "Gather", None),
    "Reshape": (after_conv("Reshape", lambda g: [ints(g, 2, -1)]), "Reshape", None),
    "Reshape-computed": (on(IMAGE, shape_arithmetic, ranks=[2]), "Reshape", None),
    "Transpose": (after_conv("Transpose", perm=[0, 2, 3, 1]), "Transpose", None),
    "Squeeze": (with_axes("Squeeze", 2), "Squeeze", None),
    "Unsqueeze": (with_axes("Unsqueeze", 0), "Unsqueeze", None),
    "Split": (on(IMAGE, split), "Split", None),
    "ArgMax": (
        on(IMAGE, argmax, outputs=[("y", TensorProto.FLOAT), ("best", TensorProto.INT64)]),
        "ArgMax",
        None,
    ),
    "MaxPool": (after_conv("MaxPool", kernel_shape=[2, 2]), "MaxPool", None),
    "Resize": (resize("nearest"), "Resize", None),
    "Resize-linear": (resize("linear"), "Resize", None),
    "Pad": (pad(0.5), "Pad", None),
    "Pad-out-of-range": (pad(-50.0), None, None),
    "Relu": (after_conv("Relu"), "QLinearConv", None),
    "Clip": (on(IMAGE, clip), "QLinearConv", None),
}

UINT8 = {"dtype": 2, "scheme": "asym", "granularity": "per_tensor", "algorithm": "minmax"}
INT8 = {**UINT8, "dtype": 3, "scheme": "sym"}
PER_CHANNEL = {**INT8, "granularity": "per_channel"}


def q_config(model, weight=INT8, activation=UINT8, quant_mode="static"):
    entry = {"weight": weight, "activation": {**activation, "quant_mode": quant_mode}}
    return {node.name: entry for node in model.graph.node}


def types_in(model):
    return [node.op_type for node in model.graph.node]


def calibrate(model, samples, config):
    augment = ONNXRTAugment(ONNXModel(model), [(s, 0) for s in samples], types_in(model))
    return augment.dump_calibration(config)


def quantizer_for(model, samples, mode="qdq", config=None, parameters=None, **options):
    """A Quantizer of a copy of the model. Reduced weights keep kernels without VNNI exact."""
    config = config or q_config(model)
    parameters = parameters or calibrate(model, samples, config)
    options.setdefault("reduce_range", True)
    return Quantizer(
        copy.deepcopy(model), config, mode, True, parameters, types_in(model), **options
    )
