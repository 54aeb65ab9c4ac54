"""Small untrained models and samples, so that the examples need no download."""

import numpy as np
import onnx
import onnx.parser
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info
from onnx.numpy_helper import from_array

_GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
network (float[N, 3, 32, 32] x) => (float[N, 10] y) {
    [conv1] a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
    [relu1] b = Relu (a)
    [conv2] c = Conv <strides = [2, 2]> (b, w2, b2)
    [relu2] d = Relu (c)
    [pool] e = GlobalAveragePool (d)
    [flatten] f = Flatten (e)
    [head] y = Gemm <transB = 1> (f, w3, b3)
}
"""


def network() -> onnx.ModelProto:
    model, rng = onnx.parser.parse_model(_GRAPH), np.random.default_rng(0)
    for index, shape in enumerate([(64, 3, 3, 3), (128, 64, 3, 3), (10, 128)], 1):
        weight = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        for name, array in ((f"w{index}", weight), (f"b{index}", rng.normal(0, 0.1, shape[0]))):
            model.graph.initializer.append(from_array(array.astype(np.float32), name))
    return model


def samples(count: int = 32) -> list[dict[str, np.ndarray]]:
    rng = np.random.default_rng(1)
    return [{"x": rng.standard_normal((1, 3, 32, 32), np.float32)} for _ in range(count)]


def classifier(rng: np.random.Generator) -> onnx.ModelProto:
    """Six layers. One input channel of layer3 is 300 times larger than the others."""
    nodes, weights, x = [], [], "x"
    for index in range(6):
        name, weight = f"layer{index}", rng.normal(0, 0.125, (64, 64))
        if index == 3:
            scales = np.array([300.0] + [1.0] * 63)
            weights.append(from_array(scales.astype(np.float32), "scales"))
            nodes.append(make_node("Mul", [x, "scales"], ["scaled"], "scale"))
            x, weight = "scaled", weight / scales[:, None]
        weights.append(from_array(weight.astype(np.float32), f"{name}_weight"))
        nodes.append(make_node("MatMul", [x, f"{name}_weight"], [x := f"{name}_out"], name))
    ends = [[make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["N", 64])] for n in ("x", x)]
    graph = make_graph(nodes, "classifier", *ends, weights)
    return make_model(graph, opset_imports=[make_opsetid("", 17)], ir_version=8)
