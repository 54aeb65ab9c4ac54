"""Build a case from ONNX's text syntax, with seeded weights and samples."""

from __future__ import annotations

import math

import numpy as np
import onnx
from onnx.helper import make_opsetid, tensor_dtype_to_np_dtype
from onnx.numpy_helper import from_array

from tests.models.builder import SAMPLE_COUNT, Case, all_graphs

_FREE_DIMENSION = 4


def written(text: str, opset: int = 17, *, dtype=np.float32, feed=None, **constants) -> Case:
    """A model from "(inputs) => (outputs) { nodes }".

    A constant is a shape (a tuple, filled with weights), a number or list, or an array. `feed`
    maps an input's name to a function of the sample's index. Otherwise floats are normal,
    integers are below 16 and booleans alternate.
    """
    rng = np.random.default_rng(0)
    graph = onnx.parser.parse_graph(f"written {text}")
    for name, constant in constants.items():
        graph.initializer.append(from_array(_constant(constant, dtype, rng), name))
    domains = {node.domain for body in all_graphs(graph) for node in body.node} - {""}
    opsets = [make_opsetid("", opset)]
    opsets += [make_opsetid(name, 3 if name == "ai.onnx.ml" else 1) for name in sorted(domains)]
    ir_version = max(8, onnx.helper.find_min_ir_version_for(opsets[:1]))
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)
    feed = feed or {}
    samples = [
        {v.name: feed[v.name](i) if v.name in feed else _input(v, i, rng) for v in graph.input}
        for i in range(SAMPLE_COUNT)
    ]
    return model, samples


def _constant(constant, dtype, rng) -> np.ndarray:
    if isinstance(constant, tuple):
        fan_in = math.prod(constant[1:]) if len(constant) > 3 else (16, *constant)[-2:][0]
        return rng.normal(0, max(fan_in, 4) ** -0.5, constant).astype(dtype)
    if isinstance(constant, np.ndarray):
        return constant
    array = np.asarray(constant)
    return array.astype(dtype) if array.dtype.kind == "f" else array


def _input(value: onnx.ValueInfoProto, index: int, rng) -> np.ndarray:
    tensor = value.type.tensor_type
    shape = [d.dim_value if d.HasField("dim_value") else _FREE_DIMENSION for d in tensor.shape.dim]
    dtype = tensor_dtype_to_np_dtype(tensor.elem_type)
    if dtype.kind == "b":
        return np.full(shape, index % 2 == 0)
    return (rng.integers(0, 16, shape) if dtype.kind in "iu" else rng.normal(size=shape)).astype(
        dtype
    )
