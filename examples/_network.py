"""A small untrained Conv net and samples for it, so that the examples need no download."""

import numpy as np
import onnx
import onnx.parser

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
            tensor = onnx.numpy_helper.from_array(array.astype(np.float32), name)
            model.graph.initializer.append(tensor)
    return model


def samples(count: int = 32) -> list[dict[str, np.ndarray]]:
    rng = np.random.default_rng(1)
    return [{"x": rng.standard_normal((1, 3, 32, 32), np.float32)} for _ in range(count)]
