"""Small models for the tests of loading, saving and sessions."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

node = helper.make_node
X = np.random.default_rng(0).normal(size=(2, 32)).astype(np.float32)


def weight(seed=1, shape=(32, 32)):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def info(name, shape=None, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def graph(nodes, weights=None, inputs=(), outputs=("y",)):
    tensors = [
        value if isinstance(value, TensorProto) else numpy_helper.from_array(np.array(value), name)
        for name, value in (weights or {}).items()
    ]
    return helper.make_graph(nodes, "g", list(inputs), [info(name) for name in outputs], tensors)


def model(nodes, weights=None, shape=("N", 32), outputs=("y",), functions=()):
    opsets = [helper.make_opsetid(*p) for p in (("", 21), ("com.microsoft", 1), ("local", 1))]
    body = graph(nodes, weights, [info("x", shape)], outputs)
    return helper.make_model(body, opset_imports=opsets, ir_version=10, functions=functions)


def function(name, nodes, inputs=("a",)):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs, ["b"], nodes, opsets)


def linear(seed=1):
    return model([node("MatMul", ["x", "w"], ["y"], "layer")], {"w": weight(seed)})


def constant(name, array):
    return node("Constant", [], [name], value=numpy_helper.from_array(array))


def scattered():
    """Weights in every place that can hold one, with a name that two branches share."""

    def branch(seed):
        return graph([node("MatMul", ["f", "v"], ["t"], f"m{seed}")], {"v": weight(seed)}, (), "t")

    body = [constant("k", weight(5)), node("MatMul", ["a", "k"], ["b"])]
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        constant("c", weight(2)),
        node("MatMul", ["h", "c"], ["g"]),
        node("F", ["g"], ["f"], domain="local"),
        node("ReduceMax", ["x"], ["top"], keepdims=0),
        node("Greater", ["top", "zero"], ["go"]),
        node("If", ["go"], ["y"], then_branch=branch(3), else_branch=branch(4)),
    ]
    weights = {"w": weight(1), "unused": weight(6), "zero": np.float32(0)}
    return model(nodes, weights, functions=[function("F", body)])


def save_external(proto, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    onnx.save(copy, path, save_as_external_data=True, **{"location": "w.data", **options})
    return path


def run(source, x=X):
    content = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    settings = ort.SessionOptions()
    settings.log_severity_level = 3
    return ort.InferenceSession(content, settings).run(None, {"x": x})[0]
